"""What exact and approximate search share. The score is the inner product, and every query ends in a 1."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import faiss
import numpy as np

from nextwatch.core.jit import Array

REMOVED = -1e30  # As the last element of a vector, it ranks a removed row below all others.
_PAIRS_PER_THREAD = 2**22


class Found(NamedTuple):
    """The results of a search. Both arrays are [queries, k], best first."""

    scores: Array
    rows: Array  # -1 where there are too few


def exact(queries: Array, vectors: Array, k: int) -> Found:
    if not (len(queries) and len(vectors) and k):
        return Found(np.full((len(queries), k), REMOVED, np.float32), np.full((len(queries), k), -1))
    with threads_for_pairs(len(queries) * len(vectors)):
        scores, rows = faiss.knn(queries, vectors, k, faiss.METRIC_INNER_PRODUCT)
    return Found(scores, np.where(scores > REMOVED / 2, rows, -1))


@contextlib.contextmanager
def threads_for_pairs(pairs: int) -> Iterator[None]:
    """A small search gains nothing from a second thread, and waits for it if its core is busy."""
    usual = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(min(max(pairs // _PAIRS_PER_THREAD, 1), usual))
    try:
        yield
    finally:
        faiss.omp_set_num_threads(usual)
