"""Keeps glibc from returning a step's freed memory to the system, only to fault it in again.

CPU ranks free each gradient as soon as it is packed. That empties the top of the heap in every
step, and glibc gives it back once it exceeds 64 MiB at the most.
"""

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 << 20
# Setting either threshold stops glibc from raising the other, so this is where it would have ended.
_MAPPED_BYTES = 32 << 20


@functools.cache
def keep_freed_memory() -> None:
    """For the whole process, unless the user has tuned the allocator."""
    tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys()
    if tuned or "malloc" in os.getenv("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES):
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
