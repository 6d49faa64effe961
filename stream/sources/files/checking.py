"""Refuses logs of which too much would be lost, before anything is learned from them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.stream.schema import FILTERED, REJECTED
from nextwatch.stream.screening.clock import Clock, timing_of
from nextwatch.stream.screening.counts import MIN_DOUBTED, commonest, is_too_bad, nearly_all_bad
from nextwatch.stream.screening.dead_letters import TOO_LATE_REASON
from nextwatch.stream.settings import InputSettings
from nextwatch.stream.sources.files.logs import LogFile

STRAGGLERS = 0.1  # If more than this share of a log is too late, it is a log of hours that the model has passed.


@dataclass
class Tally:
    file: LogFile
    judged: int = 0
    rejected: int = 0
    late: int = 0
    reason: str = ""  # for rejections

    def add(self, events: pl.DataFrame, clock: Clock | None) -> None:
        """Logs are sorted, so an event is too late only if it is so for the model's `clock` as that stands."""
        rejected = int((events["_fate"] == REJECTED).sum())
        if rejected > self.rejected:
            self.reason = commonest(events["_problem"].drop_nulls())
        self.judged += int((events["_fate"] != FILTERED).sum())
        self.rejected += rejected
        self.late += int(clock.too_late(timing_of(events)).sum()) if clock else 0


def check(tallies: Sequence[Tally], settings: InputSettings, optional_maps: Collection[str]) -> None:
    for tally in tallies:
        if tally.late >= MIN_DOUBTED and tally.late > STRAGGLERS * tally.judged and settings.max_bad_share < 1:
            raise InputError(
                f"{tally.file.path}: {tally.late / tally.judged:.0%} of its events are too late, as this model has "
                "passed those hours. Give logs of the same hours together, in a new directory. If the model has had "
                "those events already, set input.max_bad_share = 1 to pass over them."
            )
    for catalogue in (True, False):
        group = [tally for tally in tallies if tally.file.normaliser.catalogue == catalogue]
        bad, judged = sum(tally.rejected + tally.late for tally in group), sum(tally.judged for tally in group)
        if is_too_bad(bad, judged, settings):
            worst = max(group, key=lambda tally: tally.rejected + tally.late)
            with worst.file.named_in_errors():
                if worst.late > worst.rejected:
                    raise nearly_all_bad(bad / judged, TOO_LATE_REASON)
                if worst.file.columns and worst.reason.endswith("is missing"):
                    worst.file.normaliser.check_columns(worst.file.columns, optional_maps)
                raise nearly_all_bad(bad / judged, worst.reason)
