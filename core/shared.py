"""Arrays that several processes share. A server's workers read the one copy of the model through these.

They are regions of one file in memory. It has no name, so it needs no room in /dev/shm and ends with its last process.
"""

import copyreg
import ctypes
import io
import math
import mmap
import os
import pickle
import threading
import weakref
from typing import Any

import numpy as np

from nextwatch.core.jit import Array

SMALL = 2**16  # bytes; an array below this is private, and other processes get a copy
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class _Region(mmap.mmap):
    start: int  # in the file


class _OwnRegion(_Region):
    def __del__(self) -> None:
        self.madvise(mmap.MADV_REMOVE)  # To unmap it would leave its pages in the file.


class _File:
    descriptor: int | None = None
    owned = False  # Otherwise this process has only attached to it.
    lock = threading.Lock()


_MAPPED = weakref.WeakValueDictionary[int, _Region]()  # another process's regions, by their start
_TYPES = dict[np.dtype[Any], np.dtype[Any]]()


def share() -> int:
    """From now on, `zeros` makes shared arrays. Returns the file descriptor with which other processes `attach`.

    A trainer must not call this: its checkpoints rely on a fork keeping the arrays as they were.
    """
    # Some builds of Python lack `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"nextwatch", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot make a file in memory")
    _File.descriptor, _File.owned = descriptor, True
    return descriptor


def attach(descriptor: int) -> None:
    """Let this process unpickle what `dumps` gives in the process that has called `share`."""
    _File.descriptor = descriptor


def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """`np.zeros`, for an array that grows with the model."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if _File.descriptor is None or not _File.owned or size < SMALL:
        return np.zeros(shape, dtype)
    with _File.lock:  # The file only grows. What is not in use is a hole, which takes no memory.
        start = os.fstat(_File.descriptor).st_size
        os.ftruncate(_File.descriptor, start + size + -size % mmap.ALLOCATIONGRANULARITY)
    return np.ndarray(shape, dtype, _map(_OwnRegion, start, size))


def copy_of(array: Array) -> Array:
    copy = zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def dumps(value: Any) -> bytes:
    """A pickle in which each shared array is a reference. It holds for as long as this process keeps those arrays."""
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {np.ndarray: _reduce}
    pickler.dump(value)
    return file.getvalue()


def _reduce(array: Array) -> Any:
    contents = array.base.start if isinstance(array.base, _Region) else bytearray(array.tobytes())
    return _rebuilt, (contents, array.shape, array.dtype)


def _rebuilt(contents: int | bytearray, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    dtype = _TYPES.setdefault(dtype, dtype)  # numba compares a new record type field by field, at each call.
    if isinstance(contents, bytearray):
        return np.ndarray(shape, dtype, contents)
    if (region := _MAPPED.get(contents)) is None:
        region = _MAPPED[contents] = _map(_Region, contents, math.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, dtype, region)


def _map(kind: type[_Region], start: int, size: int) -> _Region:
    assert _File.descriptor is not None
    region = kind(_File.descriptor, size, offset=start, trackfd=False)
    region.start = start
    return region
