"""Events and samples travel as `Rows`, and wait in a `Queue`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nextwatch.core.jit import Array, kernel
from nextwatch.core.shared import zeros
from nextwatch.core.state import FeatureAxis, Resharding, State, Stateful, joined, matching


class Rows(NamedTuple):
    """A batch of events or samples, as parallel arrays. Settings change only the widths, so kernels compile once."""

    head: Array  # structured: the fields that every such row has
    keys: Array  # int64[n, width]: hashed ids and categories, 0 where absent
    values: Array  # float32[n, width]: numbers, NaN where absent

    @property
    def size(self) -> int:
        return len(self.head)

    def take(self, which: Array) -> Rows:
        return Rows(*(column.take(which, axis=0) for column in self))

    def between(self, start: int, stop: int) -> Rows:
        return Rows(*(column[start:stop] for column in self))

    def anonymise(self, which: Array) -> None:
        """Erase the user, and every feature, of these rows."""
        self.head["user"][which], self.keys[which], self.values[which] = 0, 0, np.nan


def blank_rows(size: int, head: np.dtype[Any], keys: int, values: int) -> Rows:
    return Rows(np.zeros(size, head), np.zeros((size, keys), np.int64), np.full((size, values), np.nan, np.float32))


def sample_axes(axes: dict[str, FeatureAxis], *queues: str) -> dict[str, FeatureAxis]:
    """The feature axes of stored queues of `Rows`, from those of their columns."""
    return {f"{queue}.{name}": axis for queue in queues for name, axis in axes.items()}


def regrown(array: Array, capacity: int, start: int, stop: int) -> Array:
    """A zeroed array of `capacity` rows that begins with `array[start:stop]`."""
    grown = zeros((capacity, *array.shape[1:]), array.dtype)
    assign(grown[: stop - start], array[start:stop])
    return grown


def assign(target: Array, source: Array) -> None:
    """`target[:] = source`, as plain bytes: numpy would copy a structured array field by field."""
    if source.dtype == target.dtype != object and source.flags.c_contiguous:
        target, source = _bytes(target), _bytes(source)
    target[:] = source


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def scatter(target: Array, rows: Array, source: Array) -> None:
    """`target[rows] = source`, likewise."""
    whole = np.dtype((np.void, target.itemsize))
    target.view(whole)[rows] = matching(target, source).view(whole)


BASE, FIRST, NEXT = range(3)
_SLACK = 32 * 2**20  # bytes


class Queue(Stateful):
    """First in, first out, over parallel arrays. Rows are numbered from 1, for good.

    The rows in the queue have the numbers from `span[FIRST]` up to `span[NEXT]`,
    and row `n` lies at `n - span[BASE]`. Kernels may append and drop by moving these.
    """

    def __init__(self, **columns: Array) -> None:
        self._names, self.columns = list(columns), [column[:0].copy() for column in columns.values()]
        self.row_bytes = sum(column.itemsize * int(np.prod(column.shape[1:])) for column in self.columns)
        self.span = np.ones(3, np.int64)

    def __len__(self) -> int:
        return self.next - self.first

    @property
    def first(self) -> int:
        return int(self.span[FIRST])

    @property
    def next(self) -> int:
        return int(self.span[NEXT])

    def live(self) -> list[Array]:
        """Views of the rows in the queue, oldest first. They hold until the next `reserve` or `push`."""
        base, first, end = self.span
        return [column[first - base : end - base] for column in self.columns]

    def named(self) -> State:
        """`live`, by the columns' names."""
        return dict(zip(self._names, self.live(), strict=True))

    def reserve(self, extra: int) -> None:
        """A large queue moves its rows up early, so the far end of its arrays is not touched and takes no memory."""
        base, first, end = self.span.tolist()
        wasteful = (first - base) * self.row_bytes > max(len(self) * self.row_bytes // 8, _SLACK)
        if end - base + extra > len(self.columns[0]) or wasteful:
            needed = len(self) + extra
            for i, column in enumerate(self.columns):
                if needed * 4 // 3 <= len(column) <= 6 * needed:  # Fresh pages would cost more than the move.
                    assign(column[: len(self)], column[first - base : end - base])
                    _bytes(column[len(self) : end - base])[:] = 0
                else:
                    self.columns[i] = regrown(column, needed * 2, first - base, end - base)
            self.span[BASE] = first

    def push(self, *columns: Array) -> None:
        size = len(columns[0])
        self.reserve(size)
        at = self.span[NEXT] - self.span[BASE]
        for target, source in zip(self.columns, columns, strict=True):
            assign(target[at : at + size], source)
        self.span[NEXT] += size

    def drop(self, count: int) -> None:
        self.span[FIRST] += min(max(count, 0), len(self))

    def state(self) -> State:
        return {"first": np.asarray(self.first)} | self.named()

    def restore(self, state: State) -> None:
        self.span[:] = state["first"]
        self.push(*(matching(column, state[name]) for name, column in zip(self._names, self.columns, strict=True)))

    def rows_of(self, state: State, which: Array) -> State:
        return {"first": state["first"]} | {name: state[name][which] for name in self._names}

    def merged(self, states: Sequence[State], keys: Array, first: int = 1) -> State:
        """The rows of all these states, in the order of their `keys`."""
        return self.rows_of(
            {name: joined(states, name) for name in self._names} | {"first": np.asarray(first)},
            np.argsort(keys, kind="stable"),
        )


class SampleQueue(Queue):
    """A queue whose column `head` names each row's `user`, and is in the order of the field `order`.

    If it has the field `number`, that is an impression's number in the join.
    """

    def __init__(self, order: str, **columns: Array) -> None:
        super().__init__(**columns)
        self._order = order

    def count_before(self, numbers: Array) -> Array:
        """In a queue in order of `number`, how many rows have a lower one than each of these."""
        counts = np.empty(len(numbers), np.int64)
        _bisect(self.live()[0], numbers.copy(), counts)
        return counts

    def find(self, numbers: Array) -> Array:
        """Among the `live` rows, the one with each `number`, or -1. A late label finds its sample so."""
        rows = self.count_before(numbers)
        found = rows < len(self)
        found[found] = self.live()[0]["number"][rows[found]] == numbers[found]
        return np.where(found, rows, -1)

    def select(self, state: State, old_rank: int, resharding: Resharding) -> State:
        return self.rows_of(state, resharding.is_mine(state["head"]["user"]))

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        for state, renumber in zip(selected, resharding.renumber, strict=True):
            if "number" in (state["head"].dtype.names or ()):
                state["head"]["number"] = renumber(state["head"]["number"])
        return self.merged(selected, joined(selected, "head")[self._order])


@kernel
def _bisect(heads: Array, numbers: Array, rows: Array) -> None:
    """`np.searchsorted`, without the copy that it would make of the whole strided column."""
    for i, number in enumerate(numbers):
        low, high = 0, len(heads)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if heads[middle].number < number else (low, middle)
        rows[i] = low
