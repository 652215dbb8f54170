"""Keeps glibc from returning a step's freed memory to the system, only to fault it in again.

`zero_grad()` frees every gradient. That empties the top of the heap in every step, and glibc gives
it back once it exceeds 64 MiB at the most.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 << 20
# Setting either threshold stops glibc from raising them by itself, so these are where it would end.
_USUAL_MAPPED_BYTES, _USUAL_KEPT_BYTES = 32 << 20, 64 << 20
_RELATED_SETTINGS = "TRIM_THRESHOLD", "MMAP_THRESHOLD", "TOP_PAD", "MMAP_MAX"

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_is_keeping = False


def keep_freed_memory() -> None:
    """For the whole process, unless the user has tuned the allocator."""
    global _is_keeping
    tuned = any(f"MALLOC_{setting}_" in os.environ for setting in _RELATED_SETTINGS)
    if _glibc and not tuned and "malloc" not in os.getenv("GLIBC_TUNABLES", ""):
        _is_keeping = bool(_glibc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MAPPED_BYTES))
        _glibc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def stop_keeping_freed_memory() -> None:
    global _is_keeping
    if _glibc and _is_keeping:
        _is_keeping = False
        _glibc.mallopt(_M_TRIM_THRESHOLD, _USUAL_KEPT_BYTES)
        return_freed_memory()


def return_freed_memory() -> None:
    """Also what lies below blocks that are in use, which glibc would keep for good."""
    if _glibc:
        _glibc.malloc_trim(0)
