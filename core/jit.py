"""The one way that loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Record: TypeAlias = Any  # One element of a structured array; inside a kernel its fields read as attributes.

F = TypeVar("F", bound=Callable[..., Any])

# Kernels never allocate, so they go without numba's reference counting, which would cost more than their work.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile a loop that Python calls. The machine code is cached on disk."""
    return cast(F, numba.njit(cache=True, **_OPTIONS)(function))


def vector_kernel(function: F) -> F:
    """A kernel whose sums may be reordered, so that they use the processor's vector units."""
    return cast(F, numba.njit(cache=True, fastmath={"reassoc", "contract"}, **_OPTIONS)(function))


def inner(function: F) -> F:
    """Compile a function that only kernels call. Calling it from Python crashes the process."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))
