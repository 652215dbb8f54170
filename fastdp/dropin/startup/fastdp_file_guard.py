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
import shutil
import stat
from collections.abc import Callable
from typing import Any

# fastdp/compare/folder.py has the same names, and says what they hold.
_STAND_INS, _MADE, _TRAINING = "stand-ins", "made", "training"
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
        self._training = os.path.join(folder, _TRAINING)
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
            "link": self._link,
            "symlink": self._symlink,
        }
        for name, ours in replacements.items():
            original = getattr(os, name)
            setattr(os, name, replacement := _Replacement(original, ours))
            for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in functions:
                    functions.add(replacement)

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
            if path == self._scratch or self._is_noted(path):
                return False
            path = os.path.dirname(path)
        return True

    def _is_noted(self, path: str) -> bool:
        return os.path.exists(os.path.join(self._made, _key(path)))

    def _note(self, path: str) -> None:
        # The folder is gone if this process has outlived the command.
        with contextlib.suppress(OSError):
            for notes in (self._made, self._training):  # which is there from the first step on
                with _open(os.path.join(notes, _key(path)), "wb") as note:
                    note.write(os.fsencode(path))

    def _note_if_new(self, path: str) -> None:
        is_new = not os.path.lexists(path) and os.path.isdir(os.path.dirname(path))
        if is_new and not path.startswith(self._scratch + os.sep):
            self._note(path)

    def _stand_in(self, path: str) -> str:
        return os.path.join(self._stand_ins, _key(path))

    def _pretend_to_remove(self, path: str) -> None:
        _open(self._stand_in(path) + ".removed", "wb").close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._stand_in(path))

    def _seems_removed(self, path: str) -> bool:
        return os.path.exists(self._stand_in(path) + ".removed")

    def _to_write(self, given: Any, folder: int | None = None, follows: bool = True) -> Any:
        """Where to put what would replace this path's contents."""
        if (path := _resolved(given, folder, follows)) is None:
            return given
        self._note_if_new(path)
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        is_replaced = not is_folder or self._seems_removed(path)
        return self._stand_in(path) if is_replaced and self._is_kept(path) else given

    def _to_open(self, given: Any, creates: bool, folder: int | None = None) -> Any:
        """For any use that does not start by emptying the file."""
        if not creates and not self._has_stand_ins():  # spares a loader's reads the look-up
            return given
        if (path := _resolved(given, folder)) is None:
            return given
        if creates:
            self._note_if_new(path)
        is_set_aside = os.path.isfile(self._stand_in(path)) or (
            creates and self._seems_removed(path)
        )
        return self._stand_in(path) if is_set_aside else given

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
            if self._seems_removed(resolved):
                return
            self._note_if_new(resolved)
        original(path, *args, **kwargs)

    def _remove(self, original: Any, /, path: Any, *, dir_fd: int | None = None) -> None:
        if self._is_kept(resolved := _resolved(path, dir_fd, follows=False) or ""):
            self._pretend_to_remove(resolved)
        else:
            original(path, dir_fd=dir_fd)

    def _truncate(self, original: Any, /, path: Any, length: int) -> None:
        if not self._is_kept(_resolved(path) or ""):
            original(path, length)

    def _symlink(self, original: Any, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        original(src, self._to_write(dst, kwargs.get("dir_fd"), follows=False), *args, **kwargs)

    def _link(self, original: Any, /, src: Any, dst: Any, **options: Any) -> None:
        """A write to a second name would reach a kept file, so that name gets a copy."""
        source = _resolved(src, options.get("src_dir_fd")) or ""
        target = self._to_write(dst, options.get("dst_dir_fd"), follows=False)
        if target is dst and not self._is_kept(source):
            original(src, dst, **options)
        else:
            _copy(source, _resolved(target, options.get("dst_dir_fd"), follows=False))

    def _rename(self, original: Any, /, src: Any, dst: Any, **folders: Any) -> None:
        source = _resolved(src, folders.get("src_dir_fd"), follows=False) or ""
        given = self._to_write(dst, folders.get("dst_dir_fd"), follows=False)
        target = _resolved(given, folders.get("dst_dir_fd"), follows=False) or ""
        if self._is_kept(source):
            if os.path.isdir(source):
                raise KeptError(f"fastdp compare does not let a script move the folder {source}.")
            _copy(source, target)
            self._pretend_to_remove(source)
        elif given is not dst:  # the stand-in may be on another file system
            if os.path.isdir(source) and not os.path.islink(source):
                shutil.rmtree(source)
            else:
                if not os.path.islink(source):
                    _copy(source, target)
                os.unlink(source)
        else:
            for folder, folders_in_it, files in os.walk(source):
                for path in (os.path.join(folder, name) for name in folders_in_it + files):
                    if self._is_noted(path):
                        self._note(target + path.removeprefix(source))
            original(src, given, **folders)


def _copy(source: str, target: Any) -> None:
    """Through our `open`, so it reads a stand-in if there is one."""
    if os.path.islink(target):
        os.unlink(target)
    shutil.copyfile(source, target)


class KeptError(RuntimeError):
    """Not an OSError, after which shutil.move would copy the folder instead."""
