"""A bounded hash table from 64-bit keys to rows of arrays, with sampled least-recently-used eviction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nextwatch.core.changes import Changes, differing, gather, log_all_changed, log_change, log_changes, new_log
from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, inner, kernel, prefetch
from nextwatch.core.rows import regrown, scatter
from nextwatch.core.shared import zeros
from nextwatch.core.state import Diverged, Resharding, State, Stateful, joined, matching, record

_SLOT = record(key=np.int64, row=np.int32)
_OWNER = record(key=np.int64, used=np.int64)  # a row's key, and the `tick` of its last use
# `tick` counts the uses of rows. `hand` is the row at which the next search for one to evict begins.
_META = record(count=np.int64, limit=np.int64, hand=np.int64, tick=np.int64, evicted=np.int64)
_EVICTION_SAMPLE = 16  # rows
_OVERHEAD = _OWNER.itemsize + 4 * _SLOT.itemsize  # bytes for each row, at most


class Keys(NamedTuple):
    """What kernels need to find and claim rows."""

    slots: Array  # open addressing with linear probing, at most half full
    owners: Array
    meta: Array
    log: Array  # the changelog of the rows that are touched


class KeyedTable(Stateful):
    """A table of named columns, each an array [rows, ...], with one row for each key, within a `budget` of bytes.

    Once it is full, a new key takes the row of one that has long been unused. Rows are allocated in order and evicted
    inside kernels, so no result depends on when the arrays grow.
    """

    def __init__(self, budget: int, **columns: Array) -> None:
        self.columns = {name: column[:0].copy() for name, column in columns.items()}
        self.log = new_log()
        self.keys = Keys(np.zeros(2, _SLOT), np.zeros(0, _OWNER), np.zeros(1, _META), self.log)
        self._unpublished = Changes(self.log)
        payload = sum(column.itemsize * int(np.prod(column.shape[1:])) for column in columns.values())
        self.keys.meta["limit"] = max(_EVICTION_SAMPLE, budget // (payload + _OVERHEAD))

    def __len__(self) -> int:
        return int(self.keys.meta["count"][0])

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]

    @property
    def limit(self) -> int:
        return int(self.keys.meta["limit"][0])

    @property
    def tick(self) -> int:
        """It moves whenever a row changes."""
        return int(self.keys.meta["tick"][0])

    @property
    def occupancy(self) -> float:
        return len(self) / self.limit

    @property
    def owners(self) -> Array:
        """The key of each row in use."""
        return self.keys.owners["key"][: len(self)]

    def reserve(self, extra: int) -> None:
        """Make room for `extra` claims. This may replace the table's arrays, so fetch them afterwards."""
        needed = min(len(self) + extra, self.limit)
        if needed > len(self.keys.owners):
            self._resize(min(needed * 3 // 2, self.limit), self.keys.owners, self.columns)
        if 2 * needed > len(self.keys.slots):
            self._rehash(needed)

    def find(self, keys: Array) -> Array:
        """The row of each key, or -1."""
        rows = np.empty(keys.shape, np.int64)
        _find_all(self.keys, keys.flatten(), rows.reshape(-1))
        return rows

    def touch(self, keys: Array) -> Array:
        """Mark these keys as just used, which puts off their eviction. Returns the row of each, or -1."""
        rows = self.find(keys)
        _touch_all(self.keys, rows[rows >= 0])
        return rows

    def claim(self, keys: Array) -> tuple[Array, Array]:
        """The row of each key, and whether it is new and so zeroed. -1 if the table is too small to hold them all."""
        rows = self.touch(keys)
        new, evicted = rows < 0, self.keys.meta["evicted"].item()
        self.reserve(int(np.count_nonzero(new)))
        _claim_all(self.keys, keys[new])
        asked = new | (self.keys.meta["evicted"].item() != evicted)
        rows[asked] = self.find(keys[asked])
        for column in self.columns.values():
            column[rows[new & (rows >= 0)]] = 0
        return rows, new

    def _resize(self, capacity: int, owners: Array, columns: dict[str, Array]) -> None:
        for name in self.columns:  # One at a time, so that the table is never held twice.
            self.columns[name] = regrown(columns[name], capacity, 0, len(self))
        self.keys = self.keys._replace(owners=regrown(owners, capacity, 0, len(self)))

    def _rehash(self, needed: int) -> None:
        self.keys = self.keys._replace(slots=zeros((2 << needed.bit_length(),), _SLOT))
        _reindex(self.keys)

    def state(self) -> State:
        arrays = self.columns | {"owners": self.keys.owners}
        return {name: array[: len(self)] for name, array in arrays.items()} | {"meta": self.keys.meta}

    def restore(self, state: State) -> None:
        limit = self.limit
        self.keys.meta[:] = matching(self.keys.meta, state["meta"])
        self.keys.meta["limit"] = max(limit, len(self))
        columns = {name: matching(column, state[name]) for name, column in self.columns.items()}
        self._resize(min(len(self) * 9 // 8, self.limit), state["owners"], columns)
        self._rehash(len(self))
        log_all_changed(self.log)

    def select(self, state: State, old_rank: int, resharding: Resharding) -> State:
        """For a table whose keys are users."""
        mine = resharding.is_mine(state["owners"]["key"])
        return {name: array if name == "meta" else array[mine] for name, array in state.items()}

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        state = {name: joined(selected, name) for name in selected[0]}
        meta = state["meta"] = state["meta"][[state["meta"]["tick"].argmax()]]
        meta["count"], meta["hand"] = len(state["owners"]), 0
        return state

    def delta(self) -> State:
        return _rows_of(self.state(), self._unpublished.take(len(self)))

    def delta_to(self, state: State) -> State:
        own = self.state()
        names = own.keys() - {"meta"}
        if state["meta"]["count"][0] < len(self):
            raise Diverged
        return _rows_of(state, differing([own[x] for x in names], [matching(own[x], state[x]) for x in names]))

    def patch(self, delta: State) -> None:
        rows, meta = delta["rows"], delta["meta"]
        self.keys.meta["limit"] = meta["limit"]
        self.reserve(int(meta["count"][0]) - len(self))
        _reassign(self.keys, rows, delta["owners"])
        self.keys.meta[:] = meta
        for name, column in self.columns.items():
            scatter(column, rows, delta[name])
        log_changes(self.log, rows)


def _rows_of(state: State, rows: Array) -> State:
    return {name: array if name == "meta" else gather(array, rows) for name, array in state.items()} | {"rows": rows}


@inner
def _slot_of(slots: Array, key: int) -> int:
    mask = len(slots) - 1
    at = key & mask
    while slots[at].key != key and slots[at].key != 0:
        at = (at + 1) & mask
    return at


@inner
def find(keys: Keys, key: int) -> int:
    slot = keys.slots[_slot_of(keys.slots, key)]
    return np.int64(slot.row) if slot.key else -1  # type: ignore[return-value]


@inner
def prefetch_slot(keys: Keys, key: int) -> None:
    """Start to load what `find` will need, so that several lookups wait for memory at once."""
    prefetch(keys.slots, key & (len(keys.slots) - 1))


@inner
def touch(keys: Keys, row: int) -> None:
    """Mark the row as used and as changed. Whatever changes a row must touch it or claim it."""
    log_change(keys.log, row)
    keys.meta[0].tick += 1
    keys.owners[row].used = keys.meta[0].tick


@inner
def claim(keys: Keys, key: int) -> tuple[int, bool]:
    """The key's row, and whether it is new. The caller must clear a new row: it may have had another owner."""
    row = find(keys, key)
    new = row < 0
    if new:
        meta = keys.meta[0]
        if meta.count < meta.limit:
            row = meta.count
            meta.count += 1
        else:
            row = stale_row(keys)
            _unlink(keys.slots, keys.owners[row].key)
            meta.evicted += 1
        _link(keys, key, row)
    touch(keys, row)
    return row, new


@inner
def release(keys: Keys, key: int) -> int:
    """Delete the key. Returns its row for the caller to clear, or -1. The row gets a dummy key, and is reused first."""
    row = find(keys, key)
    if row >= 0:
        _unlink(keys.slots, key)
        touch(keys, row)
        _link(keys, mix(key, keys.meta[0].tick), row)
        keys.owners[row].used = 0
    return row


@inner
def stale_row(keys: Keys) -> int:
    """The least recently used of the next few rows. Successive calls go round the whole table."""
    meta = keys.meta[0]
    stalest = meta.hand
    for _ in range(_EVICTION_SAMPLE):
        if keys.owners[meta.hand].used < keys.owners[stalest].used:
            stalest = meta.hand
        meta.hand = (meta.hand + 1) % meta.count
    return stalest  # type: ignore[no-any-return]


@inner
def _link(keys: Keys, key: int, row: int) -> None:
    slot = keys.slots[_slot_of(keys.slots, key)]
    slot.key, slot.row = key, row
    keys.owners[row].key = key


@inner
def _unlink(slots: Array, key: int) -> None:
    """Empty the key's slot, and pull back the later keys whose probe ran through it."""
    mask = len(slots) - 1
    gap = _slot_of(slots, key)
    at = (gap + 1) & mask
    while slots[at].key:
        if (at - slots[at].key) & mask >= (at - gap) & mask:
            slots[gap] = slots[at]
            gap = at
        at = (at + 1) & mask
    slots[gap].key = 0


@kernel
def _find_all(keys: Keys, wanted: Array, rows: Array) -> None:
    for i in range(len(wanted)):
        prefetch_slot(keys, wanted[min(i + 16, len(wanted) - 1)])
        rows[i] = find(keys, wanted[i]) if wanted[i] else -1


@kernel
def _touch_all(keys: Keys, rows: Array) -> None:
    for row in rows:
        touch(keys, row)


@kernel
def _claim_all(keys: Keys, wanted: Array) -> None:
    for key in wanted:
        claim(keys, key)


@kernel
def _reindex(keys: Keys) -> None:
    for row in range(keys.meta[0].count):
        _link(keys, keys.owners[row].key, row)


@kernel
def _reassign(keys: Keys, rows: Array, owners: Array) -> None:
    """Give these rows new keys. All old keys are removed first, as one of them may be the new key of another row."""
    count = keys.meta[0].count
    for i, row in enumerate(rows):
        if row < count and keys.owners[row].key != owners[i].key:
            _unlink(keys.slots, keys.owners[row].key)
    for i, row in enumerate(rows):
        if row >= count or keys.owners[row].key != owners[i].key:
            _link(keys, owners[i].key, row)
        keys.owners[row].used = owners[i].used
