"""Streaming counters of the engagement that an item, a channel or a scene gets, as against what was expected.

Watch time is counted as dwell, the square of log(1 + seconds), so that no single long watch swamps a counter.
A lift is actual over expected engagement. What is expected of an impression is the baseline, its scene's average,
times the attention that its position gets.
"""

import math
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, inner
from nextwatch.core.keyed import KeyedTable, Keys, claim, find
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.state import Stateful, record, stored

HALF_LIFE = 60 * 86400 * SECOND
MEMORY = 10_000  # impressions; a busy counter forgets sooner than by its half-life
PRIOR_WATCHES = 3.0  # A lift starts at 1, with the weight of so many watches.
SITE = 1  # the key of the counter of all impressions

_SUMS = "impressions", "watches", "dwell", "expected_watches", "expected_dwell"
_COUNTER = record(at=np.int64, **dict.fromkeys(_SUMS, np.float64))  # The sums have decayed up to the time `at`.


class CounterArrays(NamedTuple):
    keys: Keys
    sums: Array


class Engagement(NamedTuple):
    """The watches and the dwell of one impression or of many, actual or expected."""

    watches: float
    dwell: float


_PRIOR = Engagement(0.2, 2.0)  # the baseline before anything has been counted


class Counters(Stateful):
    """A bounded table from a key, such as an item's, to exponentially decayed sums over its impressions."""

    table: KeyedTable = stored("table", budget="items")

    def __init__(self, budget: int) -> None:
        self.table = KeyedTable(budget, sums=np.zeros(0, _COUNTER))

    def arrays(self, new: int = 0) -> CounterArrays:
        """For a kernel that may add up to `new` counters."""
        self.table.reserve(new)
        return CounterArrays(self.table.keys, self.table["sums"])


@inner
def dwell_of(seconds: float) -> float:
    return math.log1p(np.float64(seconds)) ** 2


@inner
def scene_key(scene: int) -> int:
    return mix(5, scene)


@inner
def scaled(engagement: Engagement, factor: float) -> Engagement:
    return Engagement(engagement.watches * factor, engagement.dwell * factor)


@inner
def count(counters: CounterArrays, key: int, now: int, shown: float, actual: Engagement, baseline: Engagement) -> None:
    """Add `shown` impressions and their engagement. A late correction adds engagement only."""
    row, new = claim(counters.keys, key)
    sums = counters.sums[row]
    decay = 0.0 if new else 1.0 if sums.at == NO_TIME else math.exp2(min(sums.at - now, 0) / HALF_LIFE)
    decay *= 1 - shown / MEMORY
    sums.at = now
    sums.impressions = sums.impressions * decay + shown
    sums.watches = sums.watches * decay + actual.watches
    sums.dwell = sums.dwell * decay + actual.dwell
    sums.expected_watches = sums.expected_watches * decay + shown * baseline.watches
    sums.expected_dwell = sums.expected_dwell * decay + shown * baseline.dwell


@inner
def average(counters: CounterArrays, key: int, prior: Engagement = _PRIOR) -> Engagement:
    """The counter's engagement for each impression, smoothed towards `prior` while it has few."""
    row = find(counters.keys, key)
    if row < 0:
        return prior
    sums, weight = counters.sums[row], PRIOR_WATCHES / prior.watches
    total = sums.impressions + weight
    return Engagement((sums.watches + weight * prior.watches) / total, (sums.dwell + weight * prior.dwell) / total)


@inner
def baseline_in(counters: CounterArrays, scene: int) -> Engagement:
    return average(counters, scene_key(scene), average(counters, SITE))


@inner
def lifts(actual: Engagement, expected: Engagement, baseline: Engagement) -> Engagement:
    """Actual over expected engagement, smoothed towards 1."""
    prior_dwell = PRIOR_WATCHES * baseline.dwell / baseline.watches
    return Engagement(
        (actual.watches + PRIOR_WATCHES) / (expected.watches + PRIOR_WATCHES),
        (actual.dwell + prior_dwell) / (expected.dwell + prior_dwell),
    )


@inner
def read(counters: CounterArrays, key: int, baseline: Engagement) -> tuple[float, Engagement]:
    """The counter's impressions and lifts."""
    row = find(counters.keys, key)
    if row < 0:
        return 0.0, Engagement(1.0, 1.0)
    sums = counters.sums[row]
    expected = Engagement(sums.expected_watches, sums.expected_dwell)
    return sums.impressions, lifts(Engagement(sums.watches, sums.dwell), expected, baseline)
