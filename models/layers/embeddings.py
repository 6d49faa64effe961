"""Embedding tables with no fixed vocabulary. The cost of a step grows with the batch, and not with the table."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import draw, mix
from nextwatch.core.jit import Array, inner, kernel, prefetch, vector_kernel
from nextwatch.core.keyed import KeyedTable, Keys, claim, find, prefetch_slot, touch
from nextwatch.core.state import Role, Scope, Stateful, stored
from nextwatch.models.settings import Span

SKETCH = 2**22  # counters in the count-min sketch of the keys that have no row yet
EPSILON = 0.01  # Adagrad's, and large, so that a row that has had only faint gradients takes small steps
DECAY = 0.999  # of Adagrad's accumulator, so that its steps do not shrink to nothing in an endless stream
_AHEAD = 16  # rows that are prefetched


class Bag(NamedTuple):
    """A range of a sample's keys to mean-pool. Each key has `decay` times the weight of the one before it."""

    start: int
    stop: int
    decay: float = 1


class Bags(NamedTuple):
    """Embedding bags, as kernels take them."""

    spans: Array  # [bags, 3]: the start, the stop and the output of each
    weights: Array  # [bags, longest]
    slots: Array  # the keys that are in any bag, each once


def bags(spans: Iterable[Span | Bag], summed: bool = False) -> Bags:
    """Each bag has an output of its own, unless they are `summed`."""
    given = [Bag(*span) for span in spans]
    places = np.arange(max(bag.stop - bag.start for bag in given))
    return Bags(
        np.array([(bag.start, bag.stop, 0 if summed else n) for n, bag in enumerate(given)], np.int64),
        np.array([bag.decay**places for bag in given], np.float32),
        np.unique(np.concatenate([np.arange(bag.start, bag.stop) for bag in given])),
    )


class Lookup(NamedTuple):
    """The result of a lookup, and what its backward pass needs."""

    rows: Array  # [batch, keys]: each key's row of the table, or -1 if it has none
    bags: Bags
    pooled: Array  # [batch, outputs * dimension]


class Embeddings(Stateful):
    """A collision-free embedding table: a hash table from keys to rows, which evicts stale keys when it is full.

    `weights` [rows, dimension] are the embeddings, and `squares` [rows] are their Adagrad accumulators.
    """

    table: KeyedTable = stored("table", Scope.SHARED, Role.WEIGHTS, "embeddings")

    def __init__(self, dimension: int, budget: int) -> None:
        self.dimension = dimension
        self.table = KeyedTable(budget, weights=np.zeros((0, dimension), np.float32), squares=np.zeros(0, np.float32))

    def pool(self, keys: Array, bags: Bags) -> Lookup:
        """Mean-pool the embeddings of `keys` [batch, keys] by bag. Key 0, and a key with no row, are left out."""
        rows = np.empty((len(keys), bags.slots[-1] + 1), np.int32)
        pooled = np.zeros((len(keys), (bags.spans[-1, 2] + 1) * self.dimension), np.float32)
        _find_rows(self.table.keys, np.ascontiguousarray(keys), bags.slots, rows)
        _pool(self.table["weights"], rows, bags, pooled)
        return Lookup(rows, bags, pooled)


class EmbeddingTrainer(Stateful):
    """Gives a key its own row once it has been seen `min_count` times, and updates rows by row-wise Adagrad.

    A new row starts uniformly random between -`spread` and `spread`.
    """

    _sketch: Array = stored("sketch", Scope.LOCAL)
    _sightings: int = stored("sightings", Scope.LOCAL)

    def __init__(
        self, embeddings: Embeddings, rate: float, min_count: int, spread: float, seed: int, decay: float = DECAY
    ) -> None:
        self.embeddings, self._table = embeddings, embeddings.table
        self._rate, self._min_count, self._decay = float(rate), min_count, decay
        self.unadmitted: list[Array] | None = None  # With several ranks, it collects the keys that got no row.
        self._spread, self._seed = float(spread), seed
        self._sketch = np.zeros(min(SKETCH, 16 << embeddings.table.limit.bit_length()), np.uint8)
        self._sightings = 0
        self._places = np.zeros(0, np.int32)
        self._sums = np.zeros((0, embeddings.dimension), np.float32)

    def admit(self, keys: Array) -> None:
        table, keys = self._table, keys[keys != 0]
        table.reserve(len(keys))
        rules = self._min_count, self._spread, self._seed
        self._count(_admit(table.keys, table["weights"], table["squares"], keys, self._sketch, *rules))
        if self.unadmitted is not None:
            self.unadmitted.append(keys[table.find(keys) < 0])

    def count_remote(self, keys: Array) -> None:
        """Count the keys that another rank has seen towards `min_count`. A row is made when one is next seen here."""
        _count_remote(self._sketch, keys, self._min_count)
        self._count(len(keys))

    def _count(self, sightings: int) -> None:
        self._sightings += sightings
        if self._sightings > len(self._sketch) // 8:  # The counts are halved before collisions would admit every key.
            self._sketch >>= 1
            self._sightings = 0

    def update(self, lookup: Lookup, gradient: Array, penalty: float = 0) -> None:
        """`gradient` is that of the summed loss. It begins with the rows and columns of `lookup.pooled`.

        The rows that were looked up are also pulled towards zero, by an L2 `penalty`.
        """
        table = self._table
        if len(self._places) < len(table):
            self._places = np.zeros(len(table["squares"]), np.int32)
        if len(self._sums) < lookup.rows.size:
            self._sums = np.zeros((lookup.rows.size, self._sums.shape[1]), np.float32)
        touched = np.empty(lookup.rows.size, np.int32)
        count = _sum_by_row(lookup.rows, lookup.bags, np.ascontiguousarray(gradient), self._places, touched, self._sums)
        weights, squares = table["weights"], table["squares"]
        _adagrad(
            table.keys,
            weights,
            squares,
            touched[:count],
            self._places,
            self._sums,
            self._rate,
            float(penalty),
            self._decay,
        )


@inner
def _count_key(sketch: Array, key: int, min_count: int) -> bool:
    """Count the key in the sketch. Returns whether it has now been seen often enough."""
    first, second = key & (len(sketch) - 1), (key >> 32) & (len(sketch) - 1)
    seen = min(sketch[first], sketch[second]) + 1
    if seen < min_count:
        sketch[first], sketch[second] = max(sketch[first], seen), max(sketch[second], seen)
    return bool(seen >= min_count)


@kernel
def _count_remote(sketch: Array, keys: Array, min_count: int) -> None:
    for key in keys:
        _count_key(sketch, key, min_count)


@kernel
def _admit(
    table: Keys, weights: Array, squares: Array, keys: Array, sketch: Array, min_count: int, spread: float, seed: int
) -> int:
    sightings = 0
    for key in keys:
        if find(table, key) < 0 and not _count_key(sketch, key, min_count):
            sightings += 1
            continue
        row, new = claim(table, key)
        if new:
            squares[row] = 0
            for d in range(weights.shape[1]):
                weights[row, d] = spread * (2 * draw(mix(seed, d), key) - 1)
    return sightings


@kernel
def _find_rows(table: Keys, keys: Array, slots: Array, rows: Array) -> None:
    for i in range(len(keys)):
        for slot in slots:
            prefetch_slot(table, keys[min(i + 1, len(keys) - 1), slot])
            rows[i, slot] = find(table, keys[i, slot]) if keys[i, slot] else -1


@vector_kernel
def _pool(weights: Array, rows: Array, bags: Bags, pooled: Array) -> None:
    width = weights.shape[1]
    for i in range(len(rows)):
        for slot in bags.slots:
            coming = rows[min(i + 1, len(rows) - 1), slot]
            if coming >= 0:
                prefetch(weights, coming)
        for bag in range(len(bags.spans)):
            members, out = rows[i, bags.spans[bag, 0] : bags.spans[bag, 1]], pooled[i, bags.spans[bag, 2] * width :]
            scale = _scale(members, bags.weights[bag])
            for place, row in enumerate(members):
                if row >= 0:
                    share, vector = scale * bags.weights[bag, place], weights[row]
                    for d in range(width):
                        out[d] += share * vector[d]


@vector_kernel
def _scale(members: Array, weights: Array) -> np.float32:
    """What makes the weights of a bag's members sum to 1."""
    total = np.float32(0)
    for place, row in enumerate(members):
        total += weights[place] * np.float32(row >= 0)
    return np.float32(1) / total if total else total


@vector_kernel
def _sum_by_row(rows: Array, bags: Bags, gradient: Array, places: Array, touched: Array, sums: Array) -> int:
    """Add up each row's gradient in `sums[places[row] - 1]`. Returns the number of rows, listed in `touched`."""
    width, count = sums.shape[1], 0
    for i in range(len(rows)):
        for slot in bags.slots:
            prefetch(places, rows[min(i + 1, len(rows) - 1), slot])
            row = rows[i, slot]
            if row >= 0 and not places[row]:
                touched[count], sums[count] = row, 0
                count += 1
                places[row] = count
        for bag in range(len(bags.spans)):
            members, part = rows[i, bags.spans[bag, 0] : bags.spans[bag, 1]], gradient[i, bags.spans[bag, 2] * width :]
            scale = _scale(members, bags.weights[bag])
            for place, row in enumerate(members):
                if row >= 0:
                    share, total = scale * bags.weights[bag, place], sums[places[row] - 1]
                    for d in range(width):
                        total[d] += share * part[d]
    return count


@vector_kernel
def _adagrad(
    table: Keys,
    weights: Array,
    squares: Array,
    touched: Array,
    places: Array,
    sums: Array,
    rate: float,
    penalty: float,
    decay: float,
) -> None:
    width = sums.shape[1]
    for n, row in enumerate(touched):
        coming = touched[min(n + _AHEAD, len(touched) - 1)]
        prefetch(weights, coming)
        prefetch(squares, coming)
        prefetch(table.owners, coming)
        square = np.float32(0)
        for d in range(width):
            square += sums[n, d] * sums[n, d]
        squares[row] = decay * squares[row] + square / width
        step = np.float32(rate / math.sqrt(squares[row] + EPSILON))
        kept = np.float32(1 / (1 + step * penalty))
        for d in range(width):
            weights[row, d] = kept * (weights[row, d] - step * sums[n, d])
        places[row] = 0
        touch(table, row)
