"""Writing files so that a crash leaves either the old one or the whole new one."""

import contextlib
import os
import tempfile
from pathlib import Path

from fastdp.errors import InputError, TrainingError
from fastdp.solver.messages import printable


def write_atomically(path: Path, data: bytes) -> None:
    # A fixed name, so that the next attempt replaces what a killed process left.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        # The new name is durable only once the folder is.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise TrainingError(
            f"Cannot write {shown(path)}: {error.strerror}. Earlier files are intact."
        ) from None
    finally:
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
