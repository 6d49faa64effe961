"""Refuses logs of which too much would be lost, before anything is learned from them."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.core.team import Team
from nextwatch.stream.schema import FILTERED, REJECTED
from nextwatch.stream.screening.clock import Clock, timing_of
from nextwatch.stream.screening.counts import MIN_DOUBTED, commonest, is_too_bad, nearly_all_bad
from nextwatch.stream.screening.dead_letters import TOO_LATE_REASON
from nextwatch.stream.settings import InputSettings
from nextwatch.stream.sources.files.logs import LogFile

STRAGGLERS = 1 / 3  # Late events are traffic, and no stragglers, if they come at this share of their log's usual rate.


@dataclass
class Tally:
    file: LogFile
    judged: int = 0
    rejected: int = 0
    periods: Counter[int] = field(default_factory=Counter)  # the events in each of `Clock.periods`
    reason: str = ""  # for rejections

    def add(self, events: pl.DataFrame, clock: Clock | None) -> None:
        """Logs are sorted, so an event is too late only if it is so for the model's `clock` as that stands."""
        rejected = int((events["_fate"] == REJECTED).sum())
        if rejected > self.rejected:
            self.reason = commonest(events["_problem"].drop_nulls())
        self.judged += int((events["_fate"] != FILTERED).sum())
        self.rejected += rejected
        if clock:
            periods, counts = np.unique(clock.periods(timing_of(events)), return_counts=True)
            self.periods.update(dict(zip(periods.tolist(), counts.tolist(), strict=True)))

    @property
    def late(self) -> int:
        return sum(count for period, count in self.periods.items() if period < 0)

    @property
    def is_of_passed_hours(self) -> bool:
        """Whether most of it is too late, or its usual traffic reaches back to where events are too late."""
        usual = np.median([count for period, count in self.periods.items() if period >= 0] or [0])
        return self.late >= MIN_DOUBTED and (2 * self.late > self.judged or self.periods[-1] > STRAGGLERS * usual)


def summed(team: Team, tallies: Sequence[Tally]) -> list[Tally]:
    """From each rank's tallies of its share of the rows, those of the whole files."""
    own = [(one.rejected, one.reason, one.judged, list(one.periods.items()), one.file.columns) for one in tallies]
    wholes = []
    for tally, *shares in zip(tallies, *team.all_gather(own), strict=True):
        rejected, reasons, judged, periods, columns = zip(*shares, strict=True)
        tally.file.columns = max(columns)  # Only a rank that has read the file's first block knows them.
        all_periods = sum((Counter(dict(one)) for one in periods), Counter[int]())
        wholes.append(Tally(tally.file, sum(judged), sum(rejected), all_periods, reasons[np.argmax(rejected)]))
    return wholes


def check(tallies: Sequence[Tally], settings: InputSettings, optional_maps: Collection[str]) -> None:
    for tally in tallies:
        if tally.is_of_passed_hours and settings.max_bad_share < 1:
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
