"""How alike items are: the cosine of their vectors, without the bias."""

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.index_updater.search import Found
from nextwatch.indexer import Indexer
from nextwatch.serving.filters import Eligible

MAX_REASONS = 3
_CANDIDATES = 500  # The index goes by inner products, so it only nominates.


def nearest(indexer: Indexer, own: Array, k: int, eligible: Eligible) -> Found:
    """The items most like that in the rows `own`, which are one or none."""
    query, eligible = indexer.vectors(own), eligible.without(own)
    query = query[query[:, :-1].any(axis=1)]
    query[:, :-1], query[:, -1] = 100 * _unit_vectors(query), 1  # so long that popularity has little say
    rows = indexer.index.search(query, k + _CANDIDATES + len(eligible.excluded), eligible.allowed).rows.ravel()
    rows = rows[eligible.has(rows)]
    cosines = (_unit_vectors(indexer.vectors(rows)) @ _unit_vectors(query).T).ravel()
    best = np.argsort(-cosines, kind="stable")[:k]
    return Found(cosines[best], rows[best])


def reasons(indexer: Indexer, rows: Array, watched: Array) -> list[Array]:
    """For each row, the other `watched` row most like it, and then a few that are at least half as like it."""
    cosines = _unit_vectors(indexer.vectors(rows)) @ _unit_vectors(indexer.vectors(watched)).T
    found = []
    for row, likeness in zip(rows, cosines, strict=True):
        best = np.argsort(-likeness, kind="stable")
        best = best[watched[best] != row][:MAX_REASONS]
        found.append(watched[best[(likeness[best] >= likeness[best[:1]] / 2) | (best == best[:1])]])
    return found


def _unit_vectors(vectors: Array) -> Array:
    return np.asarray(vectors[:, :-1] / np.linalg.norm(vectors[:, :-1], axis=1, keepdims=True).clip(min=1e-12))
