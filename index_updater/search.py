"""What exact and approximate search share. The score is the inner product, and every query ends in a 1."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import faiss
import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.products import products

REMOVED = -1e30  # As the last element of a vector, it ranks a removed row below all others.
_PAIRS_PER_THREAD = 2**22
_WORTH_A_COPY = 8  # For so many queries, it pays to gather the vectors for a matrix product.


class Found(NamedTuple):
    """The results of a search. Both arrays are [queries, k], best first; or [k], for one query."""

    scores: Array
    rows: Array  # -1 where there are too few


def nothing(queries: int, k: int) -> Found:
    return Found(np.full((queries, k), REMOVED, np.float32), np.full((queries, k), -1))


def exact(queries: Array, vectors: Array, k: int) -> Found:
    if not (len(queries) and len(vectors) and k):
        return nothing(len(queries), k)
    with threads_for_pairs(len(queries) * len(vectors)):
        scores, rows = faiss.knn(queries, vectors, k, faiss.METRIC_INNER_PRODUCT)
    return Found(scores, np.where(scores > REMOVED / 2, rows, -1))


def exact_among(queries: Array, vectors: Array, rows: Array, k: int) -> Found:
    """`exact`, over these rows only."""
    if len(queries) >= _WORTH_A_COPY or k >= len(rows) or not k:
        scores, places = exact(queries, vectors.take(rows, axis=0), k)
    else:
        scores = products(queries, vectors, rows)
        places = np.argpartition(-scores, k, axis=1)[:, :k]
        places = np.take_along_axis(places, np.argsort(-np.take_along_axis(scores, places, axis=1)), axis=1)
        scores = np.take_along_axis(scores, places, axis=1)
    return Found(scores, np.where(scores > REMOVED / 2, np.append(rows, -1)[places], -1))


def best_of(scores: Array, rows: Array, k: int) -> Found:
    """The best `k` of each query's `rows`, which may hold -1."""
    scores = np.where(rows >= 0, scores, np.float32(REMOVED))
    best = np.arange(len(rows))[:, None], np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return Found(scores[best], rows[best])


@contextlib.contextmanager
def threads_for_pairs(pairs: int) -> Iterator[None]:
    """A small search gains nothing from a second thread, and waits for it if its core is busy."""
    usual = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(min(max(pairs // _PAIRS_PER_THREAD, 1), usual))
    try:
        yield
    finally:
        faiss.omp_set_num_threads(usual)
