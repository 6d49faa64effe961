"""Accounts for every event, and notices when nearly all of them are unusable."""

import zlib
from collections import Counter
from collections.abc import Callable

import numpy as np
import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.core.jit import Array, kernel
from nextwatch.core.state import Stateful, stored
from nextwatch.stream.schema import FATES, FILTERED, TOO_LATE
from nextwatch.stream.screening.dead_letters import TOO_LATE_REASON, dead_letters, mentions
from nextwatch.stream.screening.tombstones import Tombstones
from nextwatch.stream.settings import InputSettings, StreamSettings

MIN_EVENTS = 1000  # A running stream is not stopped on fewer,
MIN_DOUBTED = 20  # but no checkpoint passes over as many as this.
# The share of bad events must be too high over both of these numbers of events. So a shorter burst does not stop a
# stream that was sound, and no burst does once sound events follow it.
MEMORIES = (100_000, 1000)
_REASONS_SHOWN, _REASONS_KEPT = 8, 1000


class EventCounts(Stateful):
    """Counts the events by their fate. Those that cannot be used are handed to `keep`, as dead letters."""

    fates: Array = stored("fates")
    _recent: Array = stored("recent")  # for each of MEMORIES, a decayed count of all events and of the bad ones
    _input: int = stored("input")  # a key of where those came from, and how they were read

    def __init__(self, settings: StreamSettings, keep: Callable[[pl.DataFrame], None], tombstones: Tombstones) -> None:
        self._settings, self._keep, self._tombstones = settings.input, keep, tombstones
        self._rules = settings.model_dump_json(include={"map", "sources", "input"})
        self.fates, self._reason = np.zeros(len(FATES), np.int64), ""
        self._recent, self._input = np.zeros((len(MEMORIES), 2)), 0
        self._reasons = Counter[str]()  # It is not stored, so it starts anew with the process.

    @property
    def events_read(self) -> int:
        return int(self.fates.sum())

    @property
    def mostly_late(self) -> bool:
        """Whether the latest bad events were too late, and not rejected."""
        return self._reason == TOO_LATE_REASON

    def counts(self) -> dict[str, int]:
        return {"events_read": self.events_read} | dict(zip(FATES, self.fates.tolist(), strict=True))

    def rejections(self) -> dict[str, int]:
        """The commonest kinds of reason for which events were rejected or too late, with their counts."""
        return dict(self._reasons.most_common(_REASONS_SHOWN))

    def read_from(self, sources: list[str]) -> None:
        """A sound past excuses a burst of bad events only if that was the same input, read by the same rules."""
        if (key := zlib.crc32(repr((sources, self._rules)).encode())) != self._input:
            self._recent[:], self._input = 0, key

    def note_recent(self, events: Array) -> None:
        """Call with the events of all ranks, in order."""
        _note_recent(events, self._recent)

    def enter(self, frame: pl.DataFrame, fates: Array, counted: Array | slice) -> None:
        counts = np.bincount(fates[counted], minlength=len(FATES))
        self.fates += counts
        if counts[TOO_LATE:].any():
            letters = dead_letters(frame.filter(fates >= TOO_LATE))
            self._reason = commonest(letters["reason"])
            self._reasons.update(dict(_kinds(letters["reason"]).value_counts().sort("reason").iter_rows()))
            if len(self._reasons) > _REASONS_KEPT:
                self._reasons = Counter(dict(self._reasons.most_common(_REASONS_KEPT // 2)))
            if len(self._tombstones):  # An event whose user could not be read has got past the tombstones.
                unnamed = pl.when(pl.col("user_id").is_null()).then("event")
                letters = letters.filter(~mentions(letters.select(unnamed).to_series(), self._tombstones.has))
            if len(letters):
                self._keep(letters)

    def check(self, at_least: int = MIN_EVENTS) -> None:
        """Raise if nearly all recent events were rejected or too late."""
        if self.is_nearly_all_bad(at_least):
            raise nearly_all_bad(self._recent[0, 1] / self._recent[0, 0], self._reason)

    def is_nearly_all_bad(self, at_least: int) -> bool:
        enough = self._recent[0, 0] >= 0.99 * at_least  # The counts decay.
        return bool(enough) and all(is_too_bad(bad, events, self._settings) for events, bad in self._recent)


def is_too_bad(bad: float, events: float, settings: InputSettings) -> bool:
    """The bad-share rule, for streams and for files. `events` leaves out those that are filtered."""
    return bool(bad > settings.max_bad_share * events)


@kernel
def _note_recent(events: Array, recent: Array) -> None:
    for event in events:
        for n in range(len(MEMORIES) * (event.fate != FILTERED)):
            fade = 1 - 1 / MEMORIES[n]
            recent[n, 0], recent[n, 1] = recent[n, 0] * fade + 1, recent[n, 1] * fade + (event.fate >= TOO_LATE)


def _kinds(reasons: pl.Series) -> pl.Series:
    """A reason's kind is what stands before its colon. The value at fault, which may be personal, stands after it."""
    return reasons.str.extract("^([^:]*)")


def commonest(reasons: pl.Series) -> str:
    """One reason of the commonest kind."""
    kinds = _kinds(reasons)
    return str(reasons.filter(kinds == kinds.mode().min())[0])


def nearly_all_bad(share: float, reason: str) -> InputError:
    return InputError(
        f"{share:.0%} of the events cannot be used, mostly for this reason: {reason}\n"
        "To go on regardless, set input.max_bad_share = 1."
    )
