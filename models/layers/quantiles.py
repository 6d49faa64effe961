"""Normalises numbers by their quantile in the recent stream, and feeds each with its square and square root.

A fourth form is the number's logarithm: it keeps what quantiles lose, how far out an extreme value lies.
"""

from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array, vector_kernel
from nextwatch.core.state import FeatureAxis, Role, Scope, State, Stateful, stored

KNOTS = 33
RESERVOIR = 4096
REFIT_EVERY = 32768
FORMS = 4
_BLOCK = 128  # rows


class Quantiles(Stateful):
    """Streaming quantile normalisation, from [batch, numbers] to [batch, numbers * FORMS].

    `_recent` [RESERVOIR, numbers] is a reservoir sample of the stream, and `_knots` [numbers, KNOTS] are its evenly
    spaced quantiles. A value's quantile is interpolated between the knots.
    """

    _knots: Array = stored("knots", Scope.SHARED, Role.WEIGHTS)
    _recent: Array = stored("recent", Scope.LOCAL)
    _seen: int = stored("seen", Scope.LOCAL)
    _due: int = stored("due", Scope.LOCAL)

    def __init__(self, names: Sequence[str]) -> None:
        self.names, width = names, len(names)
        self._knots = np.zeros((width, KNOTS), np.float32)
        self._recent = np.full((RESERVOIR, width), np.nan, np.float32)
        self._seen = self._due = 0

    def observe(self, values: Array, random: np.random.Generator) -> None:
        # Each row has a falling chance to enter, down to a floor: the knots settle, yet follow a drift.
        counts = self._seen + np.arange(len(values))
        places = np.where(counts < RESERVOIR, counts, random.integers(0, np.minimum(counts + 1, 32 * RESERVOIR)))
        self._recent[places[places < RESERVOIR]] = values[places < RESERVOIR]
        self._seen += len(values)
        if self._seen >= self._due:
            self._due = self._seen + min(self._seen // 4, REFIT_EVERY)
            ordered = np.sort(self._recent.T)  # NaN sorts last.
            last = np.maximum((~np.isnan(ordered)).sum(axis=1, keepdims=True) - 1, 0)
            picks = (last * np.linspace(0, 1, KNOTS)).round().astype(np.int64)
            self._knots[:] = np.nan_to_num(np.take_along_axis(ordered, picks, axis=1))

    def feature_axes(self) -> dict[str, FeatureAxis]:
        return {"knots": FeatureAxis(self.names, axis=0), "recent": FeatureAxis(self.names, np.nan)}

    def delta(self) -> State:
        return {"knots": self._knots}

    def patch(self, delta: State) -> None:
        self._knots[:] = delta["knots"]

    def __call__(self, values: Array, out: Array, first: int) -> Array:
        """Write the forms of `values` [batch, numbers] into `out`, from its column `first` on."""
        columns = np.ascontiguousarray(values.T)
        sizes, marks = _size(columns), _size(self._knots[:, [2, KNOTS // 2, -3]])
        _transform(self._knots, marks, columns, sizes, np.empty((2, _BLOCK), np.float32), out, first)
        return out


def _size(values: Array) -> Array:
    sizes: Array = np.log(np.abs(values) + np.float32(0.05))
    return sizes


@vector_kernel
def _transform(
    knots: Array, marks: Array, columns: Array, sizes: Array, scratch: Array, out: Array, first: int
) -> None:
    """All forms are centred on 0. A missing value gets a combination of them that no real value has."""
    one = np.float32(1)
    for start in range(0, len(out), _BLOCK):
        for j in range(len(columns)):
            values, logs = columns[j, start : start + _BLOCK], sizes[j, start : start + _BLOCK]
            ranks, roots = scratch[0], scratch[1]
            _rank(knots[j], values, ranks)
            for i in range(len(values)):
                roots[i] = np.sqrt(ranks[i])
            middle, scale = marks[j, 1], np.float32(2 / (abs(marks[j, 2] - marks[j, 0]) + 0.3))
            for i in range(len(values)):
                x, forms, absent = ranks[i], out[start + i, first + FORMS * j :], np.isnan(values[i])
                forms[0] = np.float32(0) if absent else x + x - one
                forms[1] = one if absent else (x + x) * x - np.float32(2 / 3)
                forms[2] = -one if absent else roots[i] + roots[i] - np.float32(4 / 3)
                spread = min(max((logs[i] - middle) * scale, np.float32(-3)), np.float32(3))
                forms[3] = np.float32(0) if absent else spread


@vector_kernel
def _rank(knots: Array, values: Array, ranks: Array) -> None:
    """From 0 to 1: how far each value has come through each gap between knots. A tied value takes the middle."""
    ranks[:], step, low = 0, np.float32(1 / (KNOTS - 1)), 0
    while low < KNOTS - 1:
        knot, high = knots[low], low + 1
        if knots[high] > knot:
            slope = np.float32(1) / (knots[high] - knot)
            for i in range(len(values)):
                part = (values[i] - knot) * slope
                ranks[i] += step if part >= 1 else step * part if part > 0 else np.float32(0)
        else:
            while high < KNOTS - 1 and knots[high + 1] == knot:
                high += 1
            half = np.float32(high - low) * step / np.float32(2)
            for i in range(len(values)):
                ranks[i] += half * (np.float32(values[i] >= knot) + np.float32(values[i] > knot))
        low = high
