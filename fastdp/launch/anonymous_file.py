"""A file in memory, through which the processes of one machine can meet.

It is in no folder, so no other user or job can find it, and it ends with the last process that has
it open.
"""

import contextlib
import multiprocessing.reduction
import os
import re
import secrets
from typing import Any


class AnonymousFile:
    """A new process gets it among its arguments. Any other process can open it by its `address`."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = os.memfd_create(f"fastdp-{secrets.token_hex(16)}")
            os.fchmod(descriptor, 0o600)
        self._descriptor = descriptor

    @property
    def path(self) -> str:
        """A path that is valid in this process."""
        return f"/proc/self/fd/{self._descriptor}"

    @property
    def address(self) -> str:
        return f"{_name_at(self.path)}:{os.getpid()}:{self._descriptor}"

    @classmethod
    def at(cls, address: str) -> "AnonymousFile | None":
        """None unless a process of this user and machine still has the file open."""
        if parts := re.fullmatch(r"(fastdp-[0-9a-f]+):(\d+):(\d+)", address):
            name, owner, descriptor = parts.groups()
            # A fork has inherited it. The name is checked since both numbers may have been reused.
            for process in ("self", owner):
                link = f"/proc/{process}/fd/{descriptor}"
                with contextlib.suppress(OSError):
                    if _name_at(link) == name:
                        return cls(os.open(link, os.O_RDWR))
        return None

    def keep_across_exec(self) -> None:
        os.set_inheritable(self._descriptor, True)

    def close(self) -> None:
        os.close(self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (multiprocessing.reduction.DupFd(self._descriptor),)


def _inherited(handle: Any) -> AnonymousFile:
    return AnonymousFile(handle.detach())


def _name_at(link: str) -> str:
    return os.readlink(link).removeprefix("/memfd:").removesuffix(" (deleted)")
