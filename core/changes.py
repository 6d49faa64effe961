"""Which rows of a table have changed: a ring that kernels append to, and that any number of readers follow."""

import numpy as np

from nextwatch.core.jit import Array, inner, kernel

RING = 2**20  # To a reader that falls further behind, every row has changed.


def new_log() -> Array:
    """The ring, then the number of entries ever made."""
    return np.zeros(RING + 1, np.int64)


@inner
def note(log: Array, row: int) -> None:
    log[log[RING] % RING] = row
    log[RING] += 1


@kernel
def note_rows(log: Array, rows: Array) -> None:
    for row in rows:
        note(log, row)


def note_everything(log: Array) -> None:
    log[RING] += RING + 1


class Changes:
    """One reader's place in a log."""

    def __init__(self, log: Array) -> None:
        self._log, self._seen = log, int(log[RING])

    def __bool__(self) -> bool:
        return self._seen != int(self._log[RING])

    def take(self, size: int) -> Array:
        """In order, the rows that have changed since the last call, in a table of `size` rows."""
        entries = self._take_entries()
        return np.arange(size) if entries is None else distinct(entries)

    def take_counted(self, size: int) -> tuple[Array, Array]:
        """Also how often each has changed."""
        entries = self._take_entries()
        return (np.arange(size), np.full(size, RING)) if entries is None else np.unique(entries, return_counts=True)

    def skip(self) -> None:
        self._seen = int(self._log[RING])

    def _take_entries(self) -> Array | None:
        start = self._seen
        self.skip()
        return None if self._seen - start > RING else self._log[np.arange(start, self._seen) % RING]


def distinct(rows: Array) -> Array:
    """`np.unique`, which hashes, takes several times as long as this sort."""
    rows = np.sort(rows)
    return rows.compress(np.diff(rows, prepend=-1) != 0)


def gather(array: Array, rows: Array) -> Array:
    """`array[rows]` for rows that `Changes.take` gave, with no copy if they are all."""
    return array[: len(rows)] if len(rows) and rows[-1] == len(rows) - 1 else array.take(rows, axis=0)
