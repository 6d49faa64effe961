"""The approximate index: FAISS inverted lists over a partition, with vectors replaced in place."""

from typing import Any

import faiss
import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.rows import regrown
from nextwatch.index_updater.partition import Partition
from nextwatch.index_updater.search import Found, exact, nothing, threads_for_pairs

_SAMPLE_EVERY = 31  # rows, to estimate how many of each list a filter allows; a prime, as rows may follow a pattern
_MARGIN = 4  # A filtered query meets at least so many vectors for each result.
_SKIPS_PER_SCORE = 8  # To score a vector costs about as much as to pass over so many.


class InvertedLists:
    """An IVF-Flat index: each vector is in one list, and a query scans only its `nprobe` most promising lists.

    `list_of` [items] is each row's list, or -1. If it is given, the first `put` of a row need not search for its list.
    """

    def __init__(self, partition: Partition, list_of: Array | None = None) -> None:
        self.partition = partition
        count, dimension = partition.centroids.shape
        quantiser = faiss.IndexFlatIP(dimension)
        quantiser.add(partition.centroids)
        self._lists = faiss.IndexIVFFlat(quantiser, dimension, count, faiss.METRIC_INNER_PRODUCT)
        self._lists.set_direct_map_type(faiss.DirectMap.Hashtable)
        self.list_of = np.zeros(0, np.int32) if list_of is None else list_of.copy()
        self._present = np.zeros(len(self.list_of), bool)
        self._sizes = np.zeros(count, np.int64)

    def __len__(self) -> int:
        return len(self._sizes)

    def put(self, rows: Array, vectors: Array) -> None:
        """Add or replace the vectors of these rows, which must be distinct."""
        self._make_room(rows)
        self.remove(rows[self._present[rows]])
        lists = self.list_of[rows].astype(np.int64)
        lists[lists < 0] = self.partition.assign(vectors[lists < 0]).clip(min=0)
        rows, vectors = np.ascontiguousarray(rows, np.int64), np.ascontiguousarray(vectors, np.float32)
        with threads_for_pairs(len(rows)):
            self._lists.add_core(len(rows), *map(faiss.swig_ptr, (vectors, rows, lists)))
        self.list_of[rows], self._present[rows] = lists, True
        self._sizes += np.bincount(lists, minlength=len(self))

    def remove(self, rows: Array) -> None:
        self._make_room(rows)
        present = np.ascontiguousarray(rows[self._present[rows]], np.int64)
        self._lists.remove_ids(faiss.IDSelectorArray(len(present), faiss.swig_ptr(present)))
        self._sizes -= np.bincount(self.list_of[present], minlength=len(self))
        self.list_of[rows], self._present[rows] = -1, False

    def _make_room(self, rows: Array) -> None:
        size = len(self.list_of)
        if (needed := rows.max(initial=-1) + 1) > size:
            self.list_of, self._present = (regrown(a, needed * 9 // 8, 0, size) for a in (self.list_of, self._present))
            self.list_of[size:] = -1

    def search(self, queries: Array, k: int, nprobe: int, selector: Any = None) -> Found:
        options = faiss.SearchParametersIVF(nprobe=min(nprobe, len(self)), sel=selector)
        with threads_for_pairs(len(queries) * nprobe * len(self)):
            return Found(*self._lists.search(queries, k, params=options))

    def search_among(self, queries: Array, k: int, nprobe: int, allowed: Array) -> Found:
        """Each query probes lists until it has met as many `allowed` [items] vectors as its `nprobe` best lists hold.

        So a filter that leaves nothing near a query sends it further. A query finds nothing if it would go so far that
        an exact search of the allowed vectors is cheaper.
        """
        sample = self.list_of[: len(allowed) : _SAMPLE_EVERY].compress(allowed[: len(self.list_of) : _SAMPLE_EVERY])
        counts = np.bincount(sample[sample >= 0], minlength=len(self)) * _SAMPLE_EVERY
        bits = np.packbits(allowed, bitorder="little")
        selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
        found = nothing(len(queries), k)
        for i, order in enumerate(exact(queries, self.partition.centroids, len(self)).rows):
            passed, met = self._sizes[order].cumsum(), counts[order].cumsum()
            usual = min(nprobe, len(self)) - 1
            last = min(max(int(met.searchsorted(max(passed[usual], _MARGIN * k))), usual), len(self) - 1)
            if passed[last] / _SKIPS_PER_SCORE + met[last] <= met[-1]:
                found.scores[i], found.rows[i] = self.search(queries[i : i + 1], k, last + 1, selector)
        return found

    def nprobe_to_find(self, queries: Array, rows: Array) -> Array:
        """For each of `rows` [queries, k] that is not -1, the least `nprobe` with which its query would find it."""
        order = exact(queries, self.partition.centroids, len(self)).rows
        nprobe: Array = np.take_along_axis(order.argsort(axis=1), self.list_of[rows], axis=1)[rows >= 0] + 1
        return nprobe

    def scanned_share(self, queries: Array, nprobe: int) -> float:
        """The mean share of all vectors that one of these queries scans."""
        probed = exact(queries, self.partition.centroids, min(nprobe, len(self))).rows
        return float(self._sizes[probed].sum() / len(queries) / max(int(self._sizes.sum()), 1))
