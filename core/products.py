"""Inner products that give a query the same bits whatever other queries come with it, as a matrix product does not."""

import numpy as np

from nextwatch.core.jit import Array, inlined, prefetch, vector_kernel

_AHEAD = 8  # rows that are prefetched


def products(queries: Array, vectors: Array, rows: Array | None = None) -> Array:
    """[queries, k]: each query times all `vectors`, or times `rows` of them, which are [k] or [queries, k]."""
    rows = np.arange(len(vectors)) if rows is None else rows
    scores = np.empty((len(queries), rows.shape[-1]), np.float32)
    (_shared_rows if rows.ndim == 1 else _own_rows)(np.ascontiguousarray(queries), vectors, rows, scores)
    return scores


@vector_kernel
def _shared_rows(queries: Array, vectors: Array, rows: Array, scores: Array) -> None:
    for j, row in enumerate(rows):
        prefetch(vectors, rows[min(j + _AHEAD, len(rows) - 1)])
        for i in range(len(queries)):
            scores[i, j] = _dot(queries[i], vectors[row])


@vector_kernel
def _own_rows(queries: Array, vectors: Array, rows: Array, scores: Array) -> None:
    for i, own in enumerate(rows):
        for j, row in enumerate(own):
            prefetch(vectors, own[min(j + _AHEAD, len(own) - 1)])
            scores[i, j] = _dot(queries[i], vectors[row])


@inlined
def _dot(first: Array, second: Array) -> np.float32:
    total = np.float32(0)
    for d in range(len(first)):
        total += first[d] * second[d]
    return total
