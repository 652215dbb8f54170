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
_RELATED_SETTINGS = "TRIM_THRESHOLD", "MMAP_THRESHOLD", "TOP_PAD", "MMAP_MAX"


@functools.cache
def keep_freed_memory() -> None:
    """For the whole process, unless the user has tuned the allocator."""
    tuned = any(f"MALLOC_{setting}_" in os.environ for setting in _RELATED_SETTINGS)
    if tuned or "malloc" in os.getenv("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES):
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
