"""The decorators that compile hot loops with numba, and two processor instructions that numba lacks."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic
from numpy.typing import NDArray

from nextwatch.core.compiled import CodeCache

type Array = NDArray[Any]
type Record = Any  # One element of a structured array; inside a kernel its fields read as attributes.

LANES = 8  # the floats in one vector instruction


# Kernels never allocate, so they go without numba's reference counting, which would cost more than their work.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a loop that Python calls. The machine code is cached on disk."""
    return _cached(function)


def vector_kernel[F: Callable[..., Any]](function: F) -> F:
    """A kernel whose sums may be reordered, so that they use the processor's vector units."""
    return _cached(function, fastmath={"reassoc", "contract"})


def _cached[F: Callable[..., Any]](function: F, **options: Any) -> F:
    compiled = numba.njit(**options, **_OPTIONS)(function)
    compiled._cache = CodeCache(function)
    return cast(F, compiled)


class _OnlyLinked(JITCodeLibrary):  # type: ignore[misc]
    """The LLVM code of an inner function. Each kernel that calls it copies it, and optimises and compiles the whole.

    numba would also do that for each inner function by itself, which takes long and gives code that nothing runs.
    """

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _InnerCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing: Any, target: Any, library: None, *rest: Any) -> None:
        super().__init__(typing, target, _OnlyLinked(target.codegen(), "inner"), *rest)


def inner[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call. Calling it from Python crashes the process."""
    return cast(F, numba.njit(no_cpython_wrapper=True, pipeline_class=_InnerCompiler, **_OPTIONS)(function))


def inlined[F: Callable[..., Any]](function: F) -> F:
    """An inner function that is copied into its callers. Only such a one can return a slice of an array."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(context: Any, array: Any, row: Any) -> Any:
    """In a kernel, `prefetch(array, row)` starts to load that row. It is harmless for a row that does not exist."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        view = context.make_array(array)(context, builder, arguments[0])
        stride, word = cgutils.unpack_tuple(builder, view.strides)[0], ir.IntType(32)
        start = builder.mul(context.cast(builder, arguments[1], row, numba.intp), stride)
        hint = builder.module.declare_intrinsic(
            "llvm.prefetch", [cgutils.voidptr_t], ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        )
        with cgutils.for_range_slice(builder, stride.type(0), stride, stride.type(64)) as (offset, _):
            line = cgutils.pointer_add(builder, view.data, builder.add(start, offset), cgutils.voidptr_t)
            builder.call(hint, [line, word(0), word(3), word(1)])

    return numba.void(array, row), emit


@intrinsic  # type: ignore[untyped-decorator]
def add_where(context: Any, sums: Any, row: Any, bits: Any, amount: Any) -> Any:
    """In a kernel, add `amount` to those of the LANES floats of `sums[row]` whose bit is set, in one instruction."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        view, floats = context.make_array(sums)(context, builder, arguments[0]), ir.VectorType(ir.FloatType(), LANES)
        place = builder.gep(builder.bitcast(view.data, floats.as_pointer()), [arguments[1]])
        mask = builder.bitcast(builder.trunc(arguments[2], ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES))
        amounts, old = floats(None), builder.load(place, align=4)
        for lane in range(LANES):
            amounts = builder.insert_element(amounts, arguments[3], ir.IntType(32)(lane))
        builder.store(builder.select(mask, builder.fadd(old, amounts), old), place, align=4)

    return numba.void(sums, numba.intp, numba.int64, numba.float32), emit
