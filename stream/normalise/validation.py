"""Records which events of a batch are rejected, and why."""

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import DecodedBatch, nulls, to_python
from nextwatch.stream.formats.text import escaped
from nextwatch.stream.schema import ACCEPTED, REJECTED


class Validation:
    """The outcome of validating one batch: each event's fate, and the first reason for which it was rejected.

    All arrays have shape [events]. `explode` makes several events of one row, so `origins` holds each event's row.
    """

    def __init__(self, batch: DecodedBatch, origins: Array) -> None:
        self.batch, self.origins, self._reasons = batch, origins, dict[int, str]()
        self.fates, self.is_forget = np.zeros(len(origins), np.uint8), np.zeros(len(origins), bool)
        self.reject_each({int(np.searchsorted(origins, row)): error for row, error in batch.errors.items()})

    def reject(self, which: pl.Series | Array | None, reason: str, column: pl.Series | None = None) -> None:
        """Reject the events that `which` marks. Each one's value in `column` is quoted after the reason."""
        if which is not None and which.any():
            mask = which.fill_null(False).to_numpy() if isinstance(which, pl.Series) else which
            rows = np.flatnonzero(mask & (self.fates == ACCEPTED))
            self.fates[rows] = REJECTED
            details = [""] * len(rows) if column is None else [f": {x!r:.80}" for x in to_python(column.gather(rows))]
            self._reasons |= {row: reason + detail for row, detail in zip(rows.tolist(), details, strict=True)}

    def reject_each(self, reasons: dict[int, str]) -> None:
        first = {row: reason for row, reason in reasons.items() if self.fates[row] == ACCEPTED}
        self.fates[list(first)] = REJECTED
        self._reasons |= first

    def repeated(self, rows: Array) -> Validation:
        """The same outcome, once event `rows[i]` has become event `i`. A rejected event must occur just once."""
        checks = Validation(self.batch, self.origins[rows])
        checks.reject_each({int(np.searchsorted(rows, row)): reason for row, reason in self._reasons.items()})
        return checks

    def accept_forgets(self, has_user: Array) -> Array:
        """Undo the rejection of each `forget` whose user is certain. Returns which those are."""
        kept: Array = self.is_forget & has_user & ~np.isin(self.origins, self.batch.misaligned)
        self.fates[kept] = ACCEPTED
        self._reasons = {row: problem for row, problem in self._reasons.items() if not kept[row]}
        return kept

    def error_columns(self, source: str | None) -> dict[str, pl.Series]:
        """The columns `_problem` and `_raw`, if any event was rejected. Each reason names the `source`, if any."""
        if not (rows := sorted(self._reasons)):
            return {}
        reasons = [self._reasons[row] for row in rows]
        if source:
            reasons = [reason if reason.startswith(source) else f"in {source}, {reason}" for reason in reasons]
        origins, places = np.unique(self.origins[rows], return_inverse=True)  # The events of a row share its text.
        texts = pl.Series([escaped(self.batch.text_of(row)) for row in origins.tolist()], dtype=pl.String)
        size = len(self.origins)
        raw = texts.gather(nulls(size, pl.Int64).scatter(rows, places))
        return {"_problem": nulls(size).scatter(rows, reasons), "_raw": raw}
