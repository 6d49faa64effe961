"""Normalises numbers by their quantile in the recent stream, and feeds each with its square and square root.

A fourth form is the number's logarithm: it keeps what quantiles lose, how far out an extreme value lies.
"""

import math

import numpy as np

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.core.state import State, Stateful

KNOTS = 33
RESERVOIR = 4096
REFIT_EVERY = 32768
FORMS = 4


class Quantiles(Stateful):
    saved = ("_knots", "_recent", "_seen", "_due")

    def __init__(self, width: int) -> None:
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

    def delta(self) -> State:
        return {"_knots": self._knots}

    def patch(self, delta: State) -> None:
        self._knots[:] = delta["_knots"]

    def __call__(self, values: Array) -> Array:
        out = np.empty((len(values), FORMS * values.shape[1]), np.float32)
        _transform(self._knots, np.ascontiguousarray(values), out)
        return out


@kernel
def _transform(knots: Array, values: Array, out: Array) -> None:
    """All forms are centred on 0. An absent value gets a mix of them that no present one has."""
    for j in range(values.shape[1]):
        middle = _size(knots[j, KNOTS // 2])
        scale = 2 / (abs(_size(knots[j, -3]) - _size(knots[j, 2])) + 0.3)
        for i in range(len(values)):
            value, forms = values[i, j], out[i, FORMS * j :]
            if np.isnan(value):
                forms[0], forms[1], forms[2], forms[3] = 0, 1, -1, 0
            else:
                x = _rank(knots[j], value) / (KNOTS - 1)
                forms[0], forms[1], forms[2] = 2 * x - 1, 2 * x * x - 2 / 3, 2 * math.sqrt(x) - 4 / 3
                forms[3] = min(max((_size(value) - middle) * scale, -3), 3)


@inner
def _size(value: float) -> float:
    return math.log(np.float32(abs(value) + 0.05))


@inner
def _rank(knots: Array, value: float) -> float:
    below = up_to = np.int32(0)
    for k in range(KNOTS):
        below += knots[k] < value
        up_to += knots[k] <= value
    if up_to > below:  # A tied value takes the middle of its ranks.
        return float((below + up_to - 1) / 2)
    if below == 0 or below == KNOTS:
        return float(below - (below > 0))
    return float(below - (knots[below] - value) / (knots[below] - knots[below - 1]))
