"""Live counters of how the impressions of an item, a channel or a scene turn out, against what is usual."""

import math
from typing import NamedTuple

import numpy as np

from nextwatch.core.jit import Array, inner
from nextwatch.core.keyed import KeyedTable, Keys, claim, find
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.state import Stateful, record

HALF_LIFE = 60 * 86400 * SECOND
MEMORY = 10_000  # impressions; a busy counter forgets sooner than by its half-life
PRIOR_WATCHES = 3.0  # A lift starts at 1, with the weight of so many watches.

_TALLY = record(
    at=np.int64, shown=np.float64, watched=np.float64, seconds=np.float64, usual=np.float64, usual_seconds=np.float64
)


class CounterArrays(NamedTuple):
    keys: Keys
    tallies: Array


class Usual(NamedTuple):
    """What an impression yields on average."""

    watches: float
    seconds: float


class Counters(Stateful):
    saved = ("table",)

    def __init__(self, budget: int) -> None:
        self.table = KeyedTable(budget, tallies=np.zeros(0, _TALLY))

    def arrays(self, new: int = 0) -> CounterArrays:
        self.table.reserve(new)
        return CounterArrays(self.table.keys, self.table["tallies"])


@inner
def count(counters: CounterArrays, key: int, now: int, shown: float, outcome: Usual, usual: Usual) -> None:
    row, new = claim(counters.keys, key)
    tally = counters.tallies[row]
    fade = 0.0 if new else 1.0 if tally.at == NO_TIME else math.exp2((tally.at - now) / HALF_LIFE)
    fade *= 1 - shown / MEMORY
    tally.at = now
    tally.shown = tally.shown * fade + shown
    tally.watched = tally.watched * fade + outcome.watches
    tally.seconds = tally.seconds * fade + outcome.seconds
    tally.usual = tally.usual * fade + shown * usual.watches
    tally.usual_seconds = tally.usual_seconds * fade + shown * usual.seconds


@inner
def average(counters: CounterArrays, key: int, prior: Usual) -> Usual:
    """The counter's own average, drawn towards `prior` while it has few impressions."""
    row = find(counters.keys, key)
    if row < 0:
        return prior
    tally, weight = counters.tallies[row], PRIOR_WATCHES / prior.watches
    total = tally.shown + weight
    return Usual((tally.watched + weight * prior.watches) / total, (tally.seconds + weight * prior.seconds) / total)


@inner
def lifts(actual: Usual, expected: Usual, usual: Usual) -> Usual:
    """How many times more was watched than expected, in watches and in seconds."""
    prior_seconds = PRIOR_WATCHES * usual.seconds / usual.watches
    return Usual(
        (actual.watches + PRIOR_WATCHES) / (expected.watches + PRIOR_WATCHES),
        (actual.seconds + prior_seconds) / (expected.seconds + prior_seconds),
    )


@inner
def read(counters: CounterArrays, key: int, usual: Usual) -> tuple[float, Usual]:
    """The counter's impressions and lifts."""
    row = find(counters.keys, key)
    if row < 0:
        return 0.0, Usual(1.0, 1.0)
    tally = counters.tallies[row]
    return tally.shown, lifts(Usual(tally.watched, tally.seconds), Usual(tally.usual, tally.usual_seconds), usual)
