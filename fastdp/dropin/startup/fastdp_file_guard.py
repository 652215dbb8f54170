"""Keeps a script under `fastdp compare` from replacing or removing a file that it did not make.

What would overwrite such a file goes to a stand-in in the run's folder, which `open` then reads in
its place. Removing one does nothing. So the file is never touched, however the run ends.

Like sitecustomize, which loads it before the script starts, it imports neither torch nor fastdp.
"""

import builtins
import contextlib
import functools
import hashlib
import io
import os
import stat
from collections.abc import Callable
from typing import Any

# In the run's folder: the stand-ins. Beside that folder: a note of each path that any run has made.
# fastdp/compare/folder.py has the same names.
_STAND_INS, _MADE = "stand-ins", "made"
# These write from native code. By module: the function, and its second parameter, the path.
_WRITERS = {
    "torch.serialization": ("save", "f"),
    "torch.jit._serialization": ("save", "f"),
    "safetensors": ("serialize_file", "filename"),
}

_open = open


class _Replacement:
    """Like a built-in function, and unlike Python's, it does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], ours: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._ours = original, ours

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._original,)


def _resolved(path: Any, folder: int | None = None, follows: bool = True) -> str | None:
    """None for a descriptor or a file object."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    whole = os.path.join("" if folder is None else f"/proc/self/fd/{folder}", os.fsdecode(path))
    parent, name = os.path.split(whole.rstrip(os.sep))
    return os.path.realpath(whole) if follows else os.path.join(os.path.realpath(parent), name)


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()


class Guard:
    """All that it knows is in files, so every process of the script knows the same."""

    def __init__(self, folder: str) -> None:
        self._scratch = os.path.realpath(os.path.dirname(folder))
        self._stand_ins = os.path.join(self._scratch, os.path.basename(folder), _STAND_INS)
        self._made = os.path.join(self._scratch, _MADE)

    def install(self) -> None:
        builtins.open = io.open = _Replacement(open, self._open)
        replacements: dict[str, Callable[..., Any]] = {
            "open": self._os_open,
            "mkdir": self._mkdir,
            "rename": self._rename,
            "replace": self._rename,
            "remove": self._remove,
            "unlink": self._remove,
            "rmdir": self._remove,
            "truncate": self._truncate,
        }
        for name, ours in replacements.items():
            original = getattr(os, name)
            setattr(os, name, replacement := _Replacement(original, ours))
            if original in os.supports_dir_fd:
                os.supports_dir_fd.add(replacement)

    def patches(self) -> dict[str, Callable[[Any], None]]:
        """By module, what to do once it has been imported."""
        return {name: functools.partial(self._guard, *how) for name, how in _WRITERS.items()}

    def _guard(self, name: str, keyword: str, module: Any) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def write(*args: Any, **kwargs: Any) -> Any:
            if len(args) > 1:
                args = (args[0], self._to_write(args[1]), *args[2:])
            elif keyword in kwargs:
                kwargs[keyword] = self._to_write(kwargs[keyword])
            return original(*args, **kwargs)

        setattr(module, name, write)

    # Which files are kept

    def _is_kept(self, path: str) -> bool:
        try:
            status = os.lstat(path)
        except (OSError, ValueError):
            return False
        # An empty file has nothing to lose, and may be a lock. Nor has a device or /proc's file.
        is_file = stat.S_ISREG(status.st_mode) and status.st_size > 0
        if not (is_file or stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return False
        while path != os.sep:
            if path == self._scratch or os.path.exists(os.path.join(self._made, _key(path))):
                return False
            path = os.path.dirname(path)
        return True

    def _note_if_new(self, path: str) -> None:
        if not os.path.lexists(path) and os.path.isdir(os.path.dirname(path)):
            # The folder is gone if this process has outlived the command.
            with (
                contextlib.suppress(OSError),
                _open(os.path.join(self._made, _key(path)), "wb") as f,
            ):
                f.write(os.fsencode(path))

    def _stand_in(self, path: str) -> str:
        return os.path.join(self._stand_ins, _key(path))

    def _to_write(self, given: Any, folder: int | None = None, follows: bool = True) -> Any:
        """Where to put what would replace this path's contents."""
        if (path := _resolved(given, folder, follows)) is None:
            return given
        self._note_if_new(path)
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        return self._stand_in(path) if self._is_kept(path) and not is_folder else given

    def _to_open(self, given: Any, creates: bool, folder: int | None = None) -> Any:
        """For any use that does not start by emptying the file."""
        if not creates and not self._has_stand_ins():  # spares a loader's reads the look-up
            return given
        if (path := _resolved(given, folder)) is None:
            return given
        if creates:
            self._note_if_new(path)
        return stand_in if os.path.exists(stand_in := self._stand_in(path)) else given

    def _has_stand_ins(self) -> bool:
        with contextlib.suppress(OSError), os.scandir(self._stand_ins) as entries:
            return any(entries)
        return False

    # Each of these runs in place of `original`

    def _open(self, original: Any, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode:
            file = self._to_write(file)
        else:
            file = self._to_open(file, creates="a" in mode or "x" in mode)
        return original(file, mode, *args, **kwargs)

    def _os_open(self, original: Any, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        folder = kwargs.get("dir_fd")
        if flags & os.O_TRUNC and not flags & os.O_EXCL:
            if (target := self._to_write(path, folder)) is not path:
                path, flags = target, flags | os.O_CREAT
        else:
            path = self._to_open(path, bool(flags & os.O_CREAT), folder)
        return original(path, flags, *args, **kwargs)

    def _mkdir(self, original: Any, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if resolved := _resolved(path, kwargs.get("dir_fd")):
            self._note_if_new(resolved)
        original(path, *args, **kwargs)

    def _remove(self, original: Any, /, path: Any, *, dir_fd: int | None = None) -> None:
        if not self._is_kept(_resolved(path, dir_fd, follows=False) or ""):
            original(path, dir_fd=dir_fd)

    def _truncate(self, original: Any, /, path: Any, length: int) -> None:
        if not self._is_kept(_resolved(path) or ""):
            original(path, length)

    def _rename(self, original: Any, /, src: Any, dst: Any, **folders: Any) -> None:
        import shutil

        source = _resolved(src, folders.get("src_dir_fd"), follows=False) or ""
        target = self._to_write(dst, folders.get("dst_dir_fd"), follows=False)
        if not self._is_kept(source):
            if target is dst:
                original(src, dst, **folders)
            else:
                shutil.move(source, target)  # perhaps to another file system
        elif os.path.isdir(source):
            raise KeptError(f"fastdp compare does not let a script move the folder {source}.")
        else:
            shutil.copyfile(source, _resolved(target, folders.get("dst_dir_fd"), False) or target)


class KeptError(RuntimeError):
    """Not an OSError, after which shutil.move would copy the folder instead."""
