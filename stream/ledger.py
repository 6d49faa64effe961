"""Accounts for every event, and keeps those that were not trained on."""

import json
import logging
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.core.jit import Array
from nextwatch.core.state import State, Stateful
from nextwatch.stream.ingest.normalise import as_json
from nextwatch.stream.schema import FATES, FILTERED, TOO_LATE
from nextwatch.stream.settings import InputSettings

MIN_EVENTS = 1000  # A running stream is not stopped on fewer,
MIN_DOUBTED = 20  # but no checkpoint passes over as many as this.
MEMORY = 100_000  # A shorter burst of bad events does not stop a stream that was sound.

log = logging.getLogger(__name__)


class Ledger(Stateful):
    saved = ("_fates",)

    def __init__(self, settings: InputSettings, keep: Callable[[pl.DataFrame], None]) -> None:
        self._max_bad_share, self._keep = settings.max_bad_share, keep
        self._fates, self._checked = np.zeros((2, len(FATES)), np.int64)
        self._recent, self._recent_bad, self._reason = 0.0, 0.0, ""

    def restore(self, state: State) -> None:
        super().restore(state)
        self._checked = self._fates.copy()

    @property
    def events_read(self) -> int:
        return int(self._fates.sum())

    def counts(self) -> dict[str, int]:
        return {"events_read": self.events_read} | dict(zip(FATES, self._fates.tolist(), strict=True))

    def enter(self, frame: pl.DataFrame, fates: Array, counted: Array | slice) -> None:
        counts = np.bincount(fates[counted], minlength=len(FATES))
        self._fates += counts
        if counts[TOO_LATE:].any():
            letters = dead_letters(frame.filter(fates >= TOO_LATE))
            self._reason = commonest(letters["reason"])
            self._keep(letters)

    def check(self, at_least: int = MIN_EVENTS) -> None:
        """Raise if nearly all recent events were rejected or too late."""
        if self.is_nearly_all_bad(at_least):
            raise nearly_all_bad(self._recent_bad / self._recent, self._reason)

    def is_nearly_all_bad(self, at_least: int) -> bool:
        counts, self._checked = self._fates - self._checked, self._fates.copy()
        judged = counts.sum() - counts[FILTERED]
        fade = math.exp(-judged / MEMORY)
        self._recent, self._recent_bad = self._recent * fade + judged, self._recent_bad * fade + counts[TOO_LATE:].sum()
        return bool(self._recent >= at_least and self._recent_bad > self._max_bad_share * self._recent * (1 + 1e-9))


TOO_LATE_REASON = "too late: older than join.window plus join.horizon, against the newest events seen"


def commonest(reasons: pl.Series) -> str:
    """One reason of the commonest kind. A reason's kind is what stands before its colon."""
    kinds = reasons.str.extract("^([^:]*)")
    return str(reasons.filter(kinds == kinds.mode().min())[0])


def nearly_all_bad(share: float, reason: str) -> InputError:
    return InputError(
        f"{share:.0%} of the events cannot be used, mostly for this reason: {reason}\n"
        "To go on regardless, set input.max_bad_share = 1."
    )


def dead_letters(frame: pl.DataFrame) -> pl.DataFrame:
    absent = {name: pl.lit(None, pl.String) for name in ("_problem", "_raw") if name not in frame.columns}
    return frame.with_columns(**absent).select(
        source=pl.col("_source").cast(pl.String),
        position="_position",
        reason=pl.col("_problem").fill_null(TOO_LATE_REASON),
        event=pl.col("_raw").fill_null(as_json(frame)),
    )


class DeadLetterFile:
    """JSON Lines. When half the size is used, the file becomes `NAME.1` and a new one begins."""

    def __init__(self, path: Path, settings: InputSettings) -> None:
        self.path, self._limit = path, settings.dead_letter_size // 2
        self._announced = False

    def __call__(self, letters: pl.DataFrame) -> None:
        if not self._announced:
            self._announced = True
            log.warning("events that cannot be used go to %s, such as: %s", self.path, letters["reason"][0])
        size = self.path.stat().st_size if self.path.exists() else 0
        lines: list[str] = []
        for letter in letters.iter_rows(named=True):
            line = json.dumps(letter) + "\n"
            if size and size + len(line) > self._limit:
                self._append(lines)
                self.path.replace(f"{self.path}.1")
                size, lines = 0, []
            size += len(line)
            lines.append(line)
        self._append(lines)

    def clear(self) -> None:
        for path in (self.path, Path(f"{self.path}.1")):
            path.unlink(missing_ok=True)

    def _append(self, lines: list[str]) -> None:
        with self.path.open("a", encoding="ascii") as file:
            file.writelines(lines)
