"""The approximate index: inverted lists of 8-bit vectors over a partition, with vectors replaced in place."""

from typing import NamedTuple

import numpy as np

from nextwatch.core.jit import Array, inner, prefetch, vector_kernel
from nextwatch.core.products import products
from nextwatch.core.rows import regrown
from nextwatch.core.shared import copy_of
from nextwatch.core.state import record
from nextwatch.index_updater.partition import Partition
from nextwatch.index_updater.search import REMOVED

PAGE = 64  # entries
_MARGIN = 4  # A query meets at least so many vectors for each result.
_AHEAD = 12  # entries that are prefetched
_ENTRY = record(row=np.int32, scale=np.float32, bias=np.float32)
_POOL = record(used=np.int64, free=np.int64)  # Page 0 stands for "none".


class _Lists(NamedTuple):
    """Each list is a chain of pages from one pool, and only its newest page has free slots."""

    entries: Array  # by slot
    codes: Array  # int8[slots, dimension]: the vector over its `scale`, with 0 for its bias
    older: Array  # each page's next older one, or the next free one
    pool: Array
    newest: Array  # each list's page
    sizes: Array  # each list's number of entries
    list_of: Array  # each row's list, or -1
    slot_of: Array  # each row's slot, or 0


class InvertedLists:
    """An IVF index with scalar quantisation: each vector is in one list, and a query scans the most promising lists.

    It is plain arrays, so that processes can share it. If `list_of` [items] is given, the first `put` of a row need not
    search for its list.
    """

    def __init__(self, partition: Partition, list_of: Array | None = None) -> None:
        self.partition = Partition(*map(copy_of, partition))
        (count, dimension), none = partition.centroids.shape, np.zeros(0, np.int32)
        pool = np.zeros(0, _ENTRY), np.zeros((0, dimension), np.int8), none, np.array([(1, 0)], _POOL)
        self._lists = _Lists(*pool, np.zeros(count, np.int32), np.zeros(count, np.int64), none, none)
        self._make_room(1 if list_of is None else len(list_of))
        if list_of is not None:
            self.list_of[: len(list_of)] = list_of

    def __len__(self) -> int:
        return len(self._lists.sizes)

    @property
    def list_of(self) -> Array:
        return self._lists.list_of

    def assign(self, rows: Array, vectors: Array, stays: Array | bool = False) -> Array:
        """The list for each of these rows' new vectors, or -1 for a removed one. It changes nothing.

        A row that `stays` keeps the list that it has.
        """
        stored = (rows < len(self.list_of)) & ((self._lists.slot_of.take(rows, mode="clip") == 0) | stays)
        lists: Array = np.where(stored, self.list_of.take(rows, mode="clip"), -1)
        removed = vectors[:, -1] <= REMOVED / 2
        wanted = (lists < 0) & ~removed
        lists[wanted], lists[removed] = self.partition.assign(vectors[wanted]).clip(min=0), -1
        return lists

    def put(self, rows: Array, vectors: Array, lists: Array) -> None:
        """Add, replace or remove these rows, as `assign` has said."""
        self._make_room(int(rows.max(initial=-1)) + 1)
        _put(self._lists, np.ascontiguousarray(rows, np.int64), np.ascontiguousarray(vectors, np.float32), lists)

    def unassign(self, rows: Array) -> None:
        """Before their first `put`: forget the lists that were given for these rows."""
        self.list_of[rows[rows < len(self.list_of)]] = -1

    def _make_room(self, rows: int) -> None:
        old = self._lists
        if rows > len(old.list_of):
            rows = rows * 9 // 8
            pages = rows // PAGE + len(self) + 2
            sizes = {"entries": pages * PAGE, "codes": pages * PAGE, "older": pages, "list_of": rows, "slot_of": rows}
            arrays = old._asdict()
            self._lists = old._replace(**{x: regrown(arrays[x], n, 0, len(arrays[x])) for x, n in sizes.items()})
            self.list_of[len(old.list_of) :] = -1

    def nominate(self, queries: Array, k: int, nprobe: int, allowed: Array | None) -> Array:
        """[queries, k]: the rows that seem best, in no order, and -1 where there are too few.

        A query probes lists until it has met as many `allowed` [items] vectors as its `nprobe` best lists hold. So a
        filter that leaves nothing near a query sends it further.
        """
        scores, rows = np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), -1)
        mask = np.zeros(0, bool) if allowed is None else allowed
        _scan(self._lists, queries, self._order(queries), nprobe, mask, scores, rows)
        return rows

    def _order(self, queries: Array) -> Array:
        """[queries, lists]: the most promising first."""
        return np.argsort(-products(queries, self.partition.centroids), axis=1)

    def nprobe_to_find(self, queries: Array, rows: Array) -> Array:
        """For each of `rows` [queries, k] that is not -1, the least `nprobe` with which its query would find it."""
        places = self._order(queries).argsort(axis=1)
        nprobe: Array = np.take_along_axis(places, self.list_of[rows], axis=1)[rows >= 0] + 1
        return nprobe

    def scanned_share(self, queries: Array, nprobe: int) -> float:
        """The mean share of all vectors that one of these queries scans."""
        sizes = self._lists.sizes
        return float(sizes[self._order(queries)[:, :nprobe]].sum() / len(queries) / max(int(sizes.sum()), 1))


@vector_kernel
def _put(lists: _Lists, rows: Array, vectors: Array, targets: Array) -> None:
    for i, row in enumerate(rows):
        if lists.slot_of[row] and lists.list_of[row] != targets[i]:
            _take_out(lists, row)
        lists.list_of[row] = targets[i]
        if targets[i] < 0:
            continue
        slot = lists.slot_of[row] = lists.slot_of[row] or _append(lists, targets[i])
        vector, entry, largest = vectors[i, :-1], lists.entries[slot], np.float32(1e-20)
        for value in vector:
            largest = max(largest, abs(value))
        entry.row, entry.scale, entry.bias = row, largest / 127, vectors[i, -1]
        codes, factor = lists.codes[slot], np.float32(127) / largest
        for d in range(len(vector)):
            codes[d] = np.int8(np.rint(vector[d] * factor))


@inner
def _append(lists: _Lists, which: int) -> int:
    """Returns the new slot."""
    at, pool = lists.sizes[which] % PAGE, lists.pool[0]
    if not at:
        page = pool.free or pool.used
        pool.used, pool.free = pool.used + (not pool.free), lists.older[page] if pool.free else 0
        lists.older[page], lists.newest[which] = lists.newest[which], page
    lists.sizes[which] += 1
    return lists.newest[which] * PAGE + at  # type: ignore[no-any-return]


@inner
def _take_out(lists: _Lists, row: int) -> None:
    """The last entry of the row's list moves into its slot."""
    which, slot = lists.list_of[row], lists.slot_of[row]
    lists.sizes[which] -= 1
    page, at = lists.newest[which], lists.sizes[which] % PAGE
    lists.entries[slot] = lists.entries[page * PAGE + at]
    for d in range(lists.codes.shape[1]):
        lists.codes[slot, d] = lists.codes[page * PAGE + at, d]
    lists.slot_of[lists.entries[slot].row] = slot
    lists.slot_of[row] = 0
    if not at:
        lists.newest[which], lists.older[page], lists.pool[0].free = lists.older[page], lists.pool[0].free, page


@vector_kernel
def _scan(lists: _Lists, queries: Array, orders: Array, nprobe: int, mask: Array, scores: Array, rows: Array) -> None:
    """An empty `mask` allows all. Each query's `scores` and `rows` are a heap, with the worst first."""
    entries, codes = lists.entries, lists.codes
    for i in range(len(queries)):
        query, wanted, met = queries[i], 0, 0
        for which in orders[i, :nprobe]:
            wanted += lists.sizes[which]
        for which in orders[i]:
            if met >= max(wanted, _MARGIN * rows.shape[1]):
                break
            page, count = lists.newest[which], (lists.sizes[which] - 1) % PAGE + 1
            while page:
                first, following = page * PAGE, lists.older[page] * PAGE
                for at in range(count):
                    entry = entries[first + at]
                    if len(mask) and not mask[entry.row]:
                        continue
                    prefetch(codes, first + at + _AHEAD if at + _AHEAD < count else following + at + _AHEAD - count)
                    code, total = codes[first + at], np.float32(0)
                    for d in range(len(code)):
                        total += query[d] * np.float32(code[d])
                    score, met = total * entry.scale + query[-1] * entry.bias, met + 1
                    if score > scores[i, 0]:
                        _replace_worst(scores[i], rows[i], score, entry.row)
                page, count = lists.older[page], PAGE


@inner
def _replace_worst(scores: Array, rows: Array, score: float, row: int) -> None:
    at = 0
    while 2 * at + 1 < len(scores):
        left = 2 * at + 1
        child = left + (scores[min(left + 1, len(scores) - 1)] < scores[left])
        if scores[child] >= score:
            break
        scores[at], rows[at] = scores[child], rows[child]
        at = child
    scores[at], rows[at] = score, row
