"""Normalises numbers by their quantile in the recent stream, and feeds each with its square and square root.

A fourth form is the number's logarithm: it keeps what quantiles lose, how far out an extreme value lies.
"""

from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array, inlined, vector_kernel
from nextwatch.core.state import FeatureAxis, Role, Scope, State, Stateful, stored

KNOTS = 33
RESERVOIR = 4096
MIN_MEMORY = 32 * RESERVOIR
REFIT_EVERY = 32768
FORMS = 4
_BLOCK = 128  # rows
_LEAST = np.float32(0.05)  # is added to a number before its logarithm is taken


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

    def observe(self, values: Array, random: np.random.Generator, memory: float = 0) -> None:
        """The knots are those of about the last `memory` rows, or of MIN_MEMORY."""
        # Each row has a falling chance to enter, down to a floor: the knots settle, yet follow a drift.
        counts, memory = self._seen + np.arange(len(values)), max(int(memory), MIN_MEMORY)
        places = np.where(counts < RESERVOIR, counts, random.integers(0, np.minimum(counts + 1, memory)))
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
        _transform(
            self._knots, self._marks(), columns, _size(columns), np.empty((FORMS, _BLOCK), np.float32), out, first
        )
        return out

    def project(self, values: Array, spans: Array, weights: Array, out: Array) -> None:
        """For each span of rows, add to `out` [outputs, batch] about what their forms times its `weights` come to.

        `weights` is [spans, outputs, numbers * FORMS]. A number that is the same throughout a span is left out.
        """
        scratch = np.empty((FORMS + 2, np.diff(spans).max()), np.float32)
        _project(self._knots, self._marks(), values, spans, np.ascontiguousarray(weights), scratch, out)

    def _marks(self) -> Array:
        return _size(self._knots[:, [2, KNOTS // 2, -3]])


def _size(values: Array) -> Array:
    sizes: Array = np.log(np.abs(values) + _LEAST)
    return sizes


@vector_kernel
def _transform(knots: Array, marks: Array, columns: Array, sizes: Array, forms: Array, out: Array, first: int) -> None:
    for start in range(0, len(out), _BLOCK):
        for j in range(len(columns)):
            values = columns[j, start : start + _BLOCK]
            _forms(knots[j], marks[j], values, sizes[j, start : start + _BLOCK], forms)
            for i in range(len(values)):
                target = out[start + i, first + FORMS * j :]
                for form in range(FORMS):
                    target[form] = forms[form, i]


@vector_kernel
def _project(knots: Array, marks: Array, rows: Array, spans: Array, weights: Array, forms: Array, out: Array) -> None:
    for span in range(len(spans)):
        start, stop = spans[span, 0], spans[span, 1]
        some, values, sizes = rows[start:stop], forms[FORMS, : stop - start], forms[FORMS + 1]
        for j in range(len(knots)):
            first, differences = np.float32(some[0, j]).view(np.int32), np.int32(0)
            for i in range(len(values)):
                values[i] = some[i, j]
                differences |= np.float32(some[i, j]).view(np.int32) ^ first
            if not differences:
                continue
            for i in range(len(values)):
                sizes[i] = _rough_log(abs(values[i]) + _LEAST)
            _forms(knots[j], marks[j], values, sizes, forms)
            for output in range(len(out)):
                sums = out[output, start:stop]
                for form in range(FORMS):
                    weight, column = weights[span, output, FORMS * j + form], forms[form]
                    for i in range(len(sums)):
                        sums[i] += weight * column[i]


@inlined
def _rough_log(value: np.float32) -> np.float32:
    """To within 0.006, from the bits of its exponent and mantissa. numba's own would not use vector instructions."""
    bits = np.float32(value).view(np.int32)
    whole, part = np.float32(np.int32((bits >> 23) - 127)), np.float32(np.int32(bits & 0x7FFFFF)) * np.float32(2.0**-23)
    return (whole + part * (np.float32(1.346) - np.float32(0.346) * part)) * np.float32(0.693147)


@vector_kernel
def _forms(knots: Array, marks: Array, values: Array, sizes: Array, out: Array) -> None:
    """All forms are centred on 0. A missing value gets a combination of them that no real value has."""
    ranks, squares, roots, logs, one = out[0], out[1], out[2], out[3], np.float32(1)
    _rank(knots, values, ranks)
    middle, scale = marks[1], np.float32(2 / (abs(marks[2] - marks[0]) + 0.3))
    for i in range(len(values)):
        spread = min(max((sizes[i] - middle) * scale, np.float32(-3)), np.float32(3))
        logs[i] = np.float32(0) if np.isnan(values[i]) else spread
    for i in range(len(values)):
        x, root, absent = ranks[i], np.sqrt(ranks[i]), np.isnan(values[i])
        ranks[i] = np.float32(0) if absent else x + x - one
        squares[i] = one if absent else (x + x) * x - np.float32(2 / 3)
        roots[i] = -one if absent else root + root - np.float32(4 / 3)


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
