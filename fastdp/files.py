"""Writing files so that a crash leaves either the old one or the whole new one."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import BinaryIO

from fastdp.errors import InputError, TrainingError
from fastdp.messages import printable

_PARTIAL = ".{}.partial"


def write_atomically(path: Path, data: bytes) -> None:
    # A fixed name, so that the next attempt replaces what a killed process left.
    partial = path.with_name(_PARTIAL.format(path.name))
    try:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            # A link cannot replace a file, so only a new one can do without the passing name.
            first = partial if os.path.lexists(path) else path
            partial.unlink(missing_ok=True)
            if not _write_unnamed(folder, first.name, data):
                first = partial
                with open(partial, "wb") as file:
                    _write_durably(file, data)
            if first is partial:
                os.replace(partial, path)
            os.fsync(folder)  # the new name is durable only once the folder is
        finally:
            os.close(folder)
    except OSError as error:
        raise TrainingError(
            f"Cannot write {shown(path)}: {error.strerror}. Earlier files are intact."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _write_unnamed(folder: int, name: str, data: bytes) -> bool:
    """The file gets its name once it is whole, so even SIGKILL leaves nothing behind.

    Returns False where the file system cannot do that, as NFS cannot.
    """
    try:
        descriptor = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder)
    except OSError:
        return False
    with open(descriptor, "wb") as file:
        _write_durably(file, data)
        try:
            os.link(f"/proc/self/fd/{descriptor}", name, dst_dir_fd=folder, follow_symlinks=True)
        except OSError:
            return False
    return True


def _write_durably(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def remove_partial(folder: Path, pattern: str) -> None:
    """Removes what killed processes left of files whose names match the glob."""
    for partial in folder.glob(_PARTIAL.format(pattern)):
        with contextlib.suppress(OSError):
            partial.unlink()


def prepare_folder(folder: Path, setting: str) -> None:
    """Makes the folder and proves that it takes a file. `setting` is what chose it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(
            f"Cannot write to the folder {shown(folder)}: {reason}. Change {setting}."
        ) from None


def read(path: Path, size: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"Cannot read {shown(path)}: {error.strerror}.") from None


def shown(path: str | os.PathLike[str]) -> str:
    return printable(os.fspath(path))
