"""Live counters of how the impressions of an item, a channel or a scene turn out, against what is usual.

Watch time is counted as dwell, the square of log(1 + seconds), so that no single long watch swamps a counter.
"""

import math
from typing import NamedTuple

import numpy as np

from nextwatch.core.jit import Array, inner
from nextwatch.core.keyed import KeyedTable, Keys, claim, find
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.state import Stateful, record, stored

HALF_LIFE = 60 * 86400 * SECOND
MEMORY = 10_000  # impressions; a busy counter forgets sooner than by its half-life
PRIOR_WATCHES = 3.0  # A lift starts at 1, with the weight of so many watches.

_TALLY = record(
    at=np.int64, shown=np.float64, watched=np.float64, dwell=np.float64, usual=np.float64, usual_dwell=np.float64
)


class CounterArrays(NamedTuple):
    keys: Keys
    tallies: Array


class Usual(NamedTuple):
    """What an impression yields on average."""

    watches: float
    dwell: float


class Counters(Stateful):
    table: KeyedTable = stored("table", budget="items")

    def __init__(self, budget: int) -> None:
        self.table = KeyedTable(budget, tallies=np.zeros(0, _TALLY))

    def arrays(self, new: int = 0) -> CounterArrays:
        self.table.reserve(new)
        return CounterArrays(self.table.keys, self.table["tallies"])


@inner
def dwell_of(seconds: float) -> float:
    return math.log1p(np.float64(seconds)) ** 2


@inner
def count(counters: CounterArrays, key: int, now: int, shown: float, outcome: Usual, usual: Usual) -> None:
    row, new = claim(counters.keys, key)
    tally = counters.tallies[row]
    fade = 0.0 if new else 1.0 if tally.at == NO_TIME else math.exp2(min(tally.at - now, 0) / HALF_LIFE)
    fade *= 1 - shown / MEMORY
    tally.at = now
    tally.shown = tally.shown * fade + shown
    tally.watched = tally.watched * fade + outcome.watches
    tally.dwell = tally.dwell * fade + outcome.dwell
    tally.usual = tally.usual * fade + shown * usual.watches
    tally.usual_dwell = tally.usual_dwell * fade + shown * usual.dwell


@inner
def average(counters: CounterArrays, key: int, prior: Usual) -> Usual:
    """The counter's own average, drawn towards `prior` while it has few impressions."""
    row = find(counters.keys, key)
    if row < 0:
        return prior
    tally, weight = counters.tallies[row], PRIOR_WATCHES / prior.watches
    total = tally.shown + weight
    return Usual((tally.watched + weight * prior.watches) / total, (tally.dwell + weight * prior.dwell) / total)


@inner
def lifts(actual: Usual, expected: Usual, usual: Usual) -> Usual:
    """How many times more was watched than expected, in watches and in dwell."""
    prior_dwell = PRIOR_WATCHES * usual.dwell / usual.watches
    return Usual(
        (actual.watches + PRIOR_WATCHES) / (expected.watches + PRIOR_WATCHES),
        (actual.dwell + prior_dwell) / (expected.dwell + prior_dwell),
    )


@inner
def read(counters: CounterArrays, key: int, usual: Usual) -> tuple[float, Usual]:
    """The counter's impressions and lifts."""
    row = find(counters.keys, key)
    if row < 0:
        return 0.0, Usual(1.0, 1.0)
    tally = counters.tallies[row]
    return tally.shown, lifts(Usual(tally.watched, tally.dwell), Usual(tally.usual, tally.usual_dwell), usual)
