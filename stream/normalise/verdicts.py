"""Each event's fate as it is read, and the first reason to reject it."""

import json
from typing import Any

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.formats.raw import Raw, shown
from nextwatch.stream.schema import ACCEPTED, REJECTED


class Verdicts:
    """`origins` holds the raw row of each event."""

    def __init__(self, raw: Raw, origins: Array) -> None:
        self._raw, self._origins = raw, origins
        self._problems = {int(np.searchsorted(origins, row)): problem for row, (problem, _) in raw.problems.items()}
        self.fates = np.zeros(len(origins), np.uint8)
        self.fates[list(self._problems)] = REJECTED
        self.forgetting = np.zeros(len(origins), bool)

    def reject(self, which: pl.Series | Array | None, reason: str, column: pl.Series | None = None) -> None:
        if which is not None and which.any():
            mask = which.fill_null(False).to_numpy() if isinstance(which, pl.Series) else which
            rows = np.flatnonzero(mask & (self.fates == 0))
            self.fates[rows] = REJECTED
            details = [""] * len(rows) if column is None else [f": {x!r:.80}" for x in _in_python(column.gather(rows))]
            self._problems |= {row: reason + detail for row, detail in zip(rows.tolist(), details, strict=True)}

    def reject_each(self, reasons: dict[int, str]) -> None:
        first = {row: reason for row, reason in reasons.items() if self.fates[row] == ACCEPTED}
        self.fates[list(first)] = REJECTED
        self._problems |= first

    def accept_forgets(self, has_user: Array) -> Array:
        """Undo the rejection of each `forget` whose user is certain. Returns which those are."""
        kept: Array = self.forgetting & has_user & ~np.isin(self._origins, self._raw.garbled)
        self.fates[kept] = ACCEPTED
        self._problems = {row: problem for row, problem in self._problems.items() if not kept[row]}
        return kept

    def notes(self) -> list[pl.Series]:
        """The columns `_problem` and `_raw`, if any event was rejected."""
        if not (rows := sorted(self._problems)):
            return []
        notes = {
            "_problem": [self._problems[row] for row in rows],
            "_raw": [shown(text_of(self._raw, int(self._origins[row]))) for row in rows],
        }
        blank = pl.Series([], dtype=pl.String).extend_constant(None, len(self._origins))
        return [blank.alias(name).scatter(rows, texts) for name, texts in notes.items()]


def text_of(raw: Raw, row: int) -> bytes:
    if row in raw.problems:
        return raw.problems[row][1]
    if raw.texts:
        return raw.texts[row]
    return json.dumps({column.name: _in_python(column[row : row + 1])[0] for column in raw.frame}, default=str).encode()


def _in_python(values: pl.Series) -> list[Any]:
    try:
        return values.to_list()
    except (ValueError, OverflowError, pl.exceptions.PanicException):  # a date beyond Python's years
        return values.to_physical().to_list()
