"""The changelog of a table: a ring buffer of the rows that have changed, which any number of readers can follow."""

from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.core.shared import zeros

RING = 2**20  # entries; a reader that falls further behind is told that every row has changed


def new_log() -> Array:
    """int64[RING + 1]: the ring buffer, and last the number of entries ever appended."""
    return zeros((RING + 1,), np.int64)


@inner
def log_change(log: Array, row: int) -> None:
    log[log[RING] % RING] = row
    log[RING] += 1


@kernel
def log_changes(log: Array, rows: Array) -> None:
    for row in rows:
        log_change(log, row)


def log_all_changed(log: Array) -> None:
    log[RING] += RING + 1


class Changes:
    """A reader of a changelog, with its own offset."""

    def __init__(self, log: Array) -> None:
        self._log, self._seen = log, int(log[RING])

    def __bool__(self) -> bool:
        return self._seen != int(self._log[RING])

    def take(self, size: int) -> Array:
        """In order, the rows that have changed since the last call, in a table of `size` rows."""
        entries = self._take_entries()
        return np.arange(size) if entries is None else distinct(entries)

    def take_counted(self, size: int) -> tuple[Array, Array]:
        """Like `take`, and also how often each row has changed."""
        entries = self._take_entries()
        return (np.arange(size), np.full(size, RING)) if entries is None else np.unique(entries, return_counts=True)

    def skip(self) -> None:
        self._seen = int(self._log[RING])

    def _take_entries(self) -> Array | None:
        start = self._seen
        self.skip()
        return None if self._seen - start > RING else self._log[np.arange(start, self._seen) % RING]


def distinct(rows: Array) -> Array:
    """The sorted distinct rows. `np.unique` hashes, which takes several times as long as this sort."""
    rows = np.sort(rows)
    return rows.compress(np.diff(rows, prepend=-1) != 0)


def differing(old: Sequence[Array], new: Sequence[Array]) -> Array:
    """The rows in which any array of `new` differs from its fellow in `old`, and those that only `new` has."""
    changed = np.arange(len(new[0])) >= (both := min(len(old[0]), len(new[0])))
    for pair in zip(old, new, strict=True) if both else ():
        before, after = (np.ascontiguousarray(array[:both]).view(np.uint8).reshape(both, -1) for array in pair)
        _mark_differing(before, after, changed)
    return np.flatnonzero(changed)


@kernel
def _mark_differing(old: Array, new: Array, changed: Array) -> None:
    for row in range(len(old)):
        bits = 0
        for at in range(old.shape[1]):
            bits |= old[row, at] ^ new[row, at]
        changed[row] |= bits != 0


def gather(array: Array, rows: Array) -> Array:
    """`array[rows]` for rows that `Changes.take` gave, with no copy if they are all."""
    return array[: len(rows)] if len(rows) and rows[-1] == len(rows) - 1 else array.take(rows, axis=0)
