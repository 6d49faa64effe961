"""Gives freed memory back to the system. Only glibc has these calls, and only glibc needs them."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE, _SPARE = 4 * 2**20, 64 * 2**20  # bytes. From the first size on, numpy asks for huge pages.
_LIBC = ctypes.CDLL(None)


def keep_large_blocks_off_the_heap() -> None:
    """On the heap, the unused end of a table takes memory, and huge pages fill again the holes that `trim_heap` makes.

    It holds for the whole process, so it is for a command and not for a library call.
    """
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _SPARE)  # It no longer follows the other, and would stay at 128 kB.


def trim_heap() -> None:
    """glibc keeps freed blocks that lie between used ones, which in a large trainer come to half a gigabyte."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
