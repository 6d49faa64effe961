"""Keeps a table replicated across ranks: each changes its own copy, and after each round all merge their updates."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nextwatch.core.changes import Changes, log_changes
from nextwatch.core.jit import Array, prefetch, vector_kernel
from nextwatch.core.keyed import KeyedTable
from nextwatch.core.state import State


class Shared(ABC):
    """State that every rank changes locally, and that is the same on all of them again after each round's merge."""

    @abstractmethod
    def local_update(self) -> State:
        """What this rank has done since the last round."""

    @abstractmethod
    def merge(self, updates: Sequence[State]) -> None:
        """Take in every rank's updates, this one's included."""


class _Holder(Protocol):
    table: KeyedTable

    def delta(self) -> State: ...
    def patch(self, delta: State) -> None: ...


class Touched(NamedTuple):
    """The rows that this rank has changed in a round. Each array has one element for each."""

    rows: Array
    keys: Array
    agreed_rows: Array  # -1 for a new key
    touches: Array  # how often it was changed


class SharedTable[H: _Holder](Shared):
    """A replicated `KeyedTable`. Beside its `own` copy, each rank has one, `agreed`, that only merges change.

    So `agreed` is the same on every rank, row for row. A local update is the difference between the two copies.
    A merge applies all ranks' updates to `agreed`, and copies the rows that changed back to `own`.
    """

    def __init__(self, own: H) -> None:
        self.own, self.agreed = own, copy.deepcopy(own)
        self.agreed.delta()
        self._changes, self._rows = Changes(own.table.log), np.zeros(0, np.int64)
        self._noted: list[tuple[Array, Array]] = []

    def note_changes(self) -> None:
        """Call often within a round: the table's log is a ring, and a whole round could overrun it."""
        self._noted.append(self._changes.take_counted(len(self.own.table)))

    def local_update(self) -> State:
        self.note_changes()
        rows, counts = map(np.concatenate, zip(*self._noted, strict=True))
        self._rows, places = np.unique(rows, return_inverse=True)
        touches, self._noted = np.bincount(places, counts), []
        keys = self.own.table.owners[self._rows]
        touched = Touched(self._rows, keys, self.agreed.table.find(keys), touches)
        return {"keys": keys, "touches": touches.astype(np.float32)} | self._differences(touched)

    def merge(self, updates: Sequence[State]) -> None:
        self._fold(updates)
        log_changes(self.agreed.table.log, self._rows)
        self.own.patch(self.agreed.delta())
        self._changes.skip()

    @abstractmethod
    def _differences(self, touched: Touched) -> State: ...

    @abstractmethod
    def _fold(self, updates: Sequence[State]) -> None:
        """Apply all ranks' updates to `agreed`."""


def before(column: Array, agreed_rows: Array) -> Array:
    """These rows of a column of the agreed table, with zeros for new keys."""
    rows = np.zeros((len(agreed_rows), *column.shape[1:]), column.dtype)
    rows[agreed_rows >= 0] = column.take(agreed_rows[agreed_rows >= 0], axis=0)
    return rows


def shares(rows: Array, progress: Array) -> Array:
    """The factor by which to scale each update, where several ranks have updated the same row.

    Each rank has moved the row 1 - e^-progress of the way towards much the same value. The scaled updates together move
    it as far as one rank with the total progress would have. So small updates add up, and large ones are averaged.
    """
    _, groups = np.unique(rows, return_inverse=True)
    together, apart = -np.expm1(-np.bincount(groups, progress)), np.bincount(groups, -np.expm1(-progress))
    taken: Array = (together / apart)[groups].astype(np.float32)
    return taken


@vector_kernel
def add_rows(target: Array, rows: Array, changes: Array, scales: Array) -> None:
    """`target[rows] += changes * scales`, where rows may repeat, and -1 is none."""
    for i, row in enumerate(rows):
        prefetch(target, rows[min(i + 8, len(rows) - 1)])
        for column in range(changes.shape[1] if row >= 0 else 0):
            target[row, column] += scales[i] * changes[i, column]


def differences(own: Array, agreed: Array, touched: Touched) -> Array:
    """By how much the touched rows of a column differ from the agreed ones."""
    out = np.empty((len(touched.rows), own.shape[1]), own.dtype)
    _subtract(own, touched.rows, agreed, touched.agreed_rows, out)
    return out


@vector_kernel
def _subtract(own: Array, rows: Array, agreed: Array, agreed_rows: Array, out: Array) -> None:
    for i, row in enumerate(rows):
        coming, old = min(i + 8, len(rows) - 1), agreed_rows[i]
        prefetch(own, rows[coming])
        prefetch(agreed, agreed_rows[coming])
        for column in range(out.shape[1]):
            out[i, column] = own[row, column] - agreed[old, column] if old >= 0 else own[row, column]
