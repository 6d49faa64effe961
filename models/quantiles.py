"""Normalises numbers by their quantile in the recent stream, and feeds each with its square and square root."""

import math

import numpy as np

from nextwatch.core.jit import Array, kernel
from nextwatch.core.state import Stateful

KNOTS = 33
RESERVOIR = 4096
REFIT_EVERY = 32768
POWERS = 3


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

    def __call__(self, values: Array) -> Array:
        out = np.empty((len(values), POWERS * values.shape[1]), np.float32)
        _transform(self._knots, np.ascontiguousarray(values), out)
        return out


@kernel
def _transform(knots: Array, values: Array, out: Array) -> None:
    """Quantiles are centred on 0. An absent value gets a mix of powers that no present one has."""
    for i in range(len(values)):
        for j in range(values.shape[1]):
            value, below, up_to = values[i, j], np.int32(0), np.int32(0)
            if np.isnan(value):
                out[i, 3 * j], out[i, 3 * j + 1], out[i, 3 * j + 2] = 0, 1, -1
                continue
            for k in range(KNOTS):
                below += knots[j, k] < value
                up_to += knots[j, k] <= value
            if up_to > below:  # A tied value takes the middle of its ranks.
                rank = (below + up_to - 1) / 2
            elif below == 0 or below == KNOTS:
                rank = np.float64(below - (below > 0))
            else:
                rank = below - (knots[j, below] - value) / (knots[j, below] - knots[j, below - 1])
            x = rank / (KNOTS - 1)
            out[i, 3 * j], out[i, 3 * j + 1], out[i, 3 * j + 2] = 2 * x - 1, 2 * x * x - 2 / 3, 2 * math.sqrt(x) - 4 / 3
