"""Gives freed memory back to the system."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, and only glibc needs it.


def trim_heap() -> None:
    """glibc keeps freed blocks that lie between used ones, which in a large trainer come to half a gigabyte."""
    if _trim:
        _trim(0)
