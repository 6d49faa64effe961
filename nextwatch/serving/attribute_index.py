"""Finds the items whose attribute has given values, without reading the catalogue."""

from typing import NamedTuple

import numpy as np

from nextwatch.core.changes import Changes, distinct
from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import regrown
from nextwatch.stream.features.catalogue import Catalogue

_STALE_SHARE = 1 / 256  # of the catalogue; past it, the changed items are merged into the main postings
_DENSE_SHARE = 1 / 4  # To mark more of the catalogue, one by one, is slower than to compare a packed column.


class _Postings(NamedTuple):
    """Pairs of a value and a row that has it, in the order of the values."""

    values: Array
    rows: Array

    @classmethod
    def of(cls, values: Array, rows: Array) -> _Postings:
        order = np.argsort(values, kind="stable")  # It merges runs that are sorted already in linear time.
        return cls(values[order], rows[order].astype(np.int32))

    def spans(self, lows: Array, highs: Array) -> tuple[Array, Array]:
        return self.values.searchsorted(lows), self.values.searchsorted(highs, "right")


class AttributeIndex:
    """A sorted index of one item attribute, which follows the catalogue's changelog.

    An item whose attribute has changed is stale in the main postings, and is found through a small second set.
    """

    def __init__(self, catalogue: Catalogue, name: str) -> None:
        self._catalogue, self._name, self._changes = catalogue, name, Changes(catalogue.table.log)
        self._is_list, self._size = catalogue.kinds[name] == "list", len(catalogue)
        self._indexed = self._values(np.arange(self._size))
        self._stale = np.zeros(0, np.int64)
        self._main, self._fresh = self._postings(np.arange(self._size)), self._postings(self._stale)

    def between(self, lows: Array, highs: Array) -> Array:
        """A mask of the catalogue: the items that have a value in any of these inclusive ranges."""
        if self._changes:
            self._follow()
        mask, (starts, stops) = np.zeros(self._size, bool), self._main.spans(lows, highs)
        if len(lows) == self._indexed.shape[1] == 1 and stops[0] - starts[0] > self._size * _DENSE_SHARE:
            _compare(self._indexed.ravel(), lows[0], highs[0], self._indexed.dtype.kind == "f", mask)
        else:
            _mark(self._main.rows, starts, stops, mask)
            mask[self._stale] = False
            _mark(self._fresh.rows, *self._fresh.spans(lows, highs), mask)
        return mask

    def _follow(self) -> None:
        column = self._catalogue.column(self._name)
        if len(column) > len(self._indexed):
            self._indexed = regrown(self._indexed, len(column) * 9 // 8, 0, self._size)
        rows = self._changes.take(len(column))
        # Most have changed only in popularity. Bits are compared, so that NaN equals NaN.
        values, bits = self._values(rows), f"i{column.itemsize}"
        changed = (values.view(bits) != self._indexed[rows].view(bits)).any(axis=1) | (rows >= self._size)
        if not changed.any():
            return
        self._indexed[rows], self._size = values, len(column)
        self._stale = distinct(np.concatenate([self._stale, rows[changed]]))
        self._fresh = self._postings(self._stale)
        if len(self._stale) > self._size * _STALE_SHARE:
            current = np.ones(self._size, bool)
            current[self._stale] = False
            kept = current[self._main.rows]
            self._main = _Postings.of(*(np.append(x[kept], y) for x, y in zip(self._main, self._fresh, strict=True)))
            self._stale = self._stale[:0]
            self._fresh = self._postings(self._stale)

    def _values(self, rows: Array) -> Array:
        """What shows whether these rows have changed. A list may go on past its column, so its text is hashed too."""
        values: Array = self._catalogue.column(self._name)[rows]
        if self._is_list:
            full = values[:, -1] != 0
            values[full, -1] += hash_text(self._catalogue.texts[self._name].read(rows[full]))
        return values

    def _postings(self, rows: Array) -> _Postings:
        values = self._catalogue.column(self._name)[rows]
        present = ~np.isnan(values) if values.dtype.kind == "f" else values != 0
        more, owners = self._catalogue.overflow(self._name, rows)
        found = np.append(values[present], more.astype(values.dtype))
        return _Postings.of(found, rows[np.append(present.nonzero()[0], owners)])


@kernel
def _mark(rows: Array, starts: Array, stops: Array, mask: Array) -> None:
    for i, start in enumerate(starts):
        for row in rows[start : stops[i]]:
            mask[row] = True


@kernel
def _compare(values: Array, low: float, high: float, zero_counts: bool, mask: Array) -> None:
    for row in range(len(mask)):
        mask[row] = (low <= values[row]) & (values[row] <= high) & (zero_counts | (values[row] != 0))
