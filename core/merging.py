"""How ranks keep one table between them, though each changes its own copy."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from nextwatch.core.changes import Changes, note_rows
from nextwatch.core.jit import Array, prefetch, vector_kernel
from nextwatch.core.keyed import KeyedTable
from nextwatch.core.state import State


class Shared(ABC):
    """Something that all ranks change, and agree on after each round."""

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


H = TypeVar("H", bound=_Holder)


class Touched(NamedTuple):
    rows: Array
    keys: Array
    agreed_rows: Array  # -1 for a new key
    touches: Array


class SharedTable(Shared, Generic[H]):
    """Each rank has a second copy, `agreed`, that only merging changes, so it is the same everywhere, row for row.

    A local update is the difference of the two. Once all updates is in `agreed`, the rows that changed are copied back.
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
        note_rows(self.agreed.table.log, self._rows)
        self.own.patch(self.agreed.delta())
        self._changes.skip()

    @abstractmethod
    def _differences(self, touched: Touched) -> State: ...

    @abstractmethod
    def _fold(self, updates: Sequence[State]) -> None:
        """Put all updates into `agreed`."""


def before(column: Array, agreed_rows: Array) -> Array:
    """These rows of a column of the agreed table, with zeros for new keys."""
    rows = np.zeros((len(agreed_rows), *column.shape[1:]), column.dtype)
    rows[agreed_rows >= 0] = column.take(agreed_rows[agreed_rows >= 0], axis=0)
    return rows


def shares(rows: Array, progress: Array) -> Array:
    """How much of each change to take, where several ranks have changed one row.

    Each has gone 1 - e^-progress of the way to much the same place. Together they go as far as one rank with all that
    progress would have: small changes add up, and large ones are averaged.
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
