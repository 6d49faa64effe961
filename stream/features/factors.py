"""A multiplicative model of the chance of a watch, which is fitted online by iterative proportional fitting.

    chance = scene x position x age x topic x channel x item x fatigue x user x user's topic x user's channel

A plain counter credits an item with the good position that it had, and with the keen users who were shown it. Here each
factor is its watches over those that all the other factors led one to expect, so each has only its own effect. This
module has the factors that all users share. Those of a user come from their history, in history_features.py.
"""

import math
from typing import NamedTuple

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, inner
from nextwatch.core.keyed import find
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.stream.features import counters
from nextwatch.stream.features.counters import CounterArrays, Engagement
from nextwatch.stream.schema import CHANNEL, FIRST_TAG

_AGE_UNIT = 7200 * SECOND  # Ages have two cells for each doubling, from about this one on.
_MOST_FATIGUE = 11
_TYPICAL_CHANCE = 0.1  # what the scene's factor is relative to


class Factors(NamedTuple):
    """A value for each shared factor, such as the key of its cell or its lift."""

    scene: float
    position: float
    age: float
    topic: float
    channel: float
    item: float
    fatigue: float


COUNT = len(Factors._fields)
# A lift starts at 1, with the weight of so many watches. The scene's is the lightest, so that it is the one to take up
# the site's overall rate. Had another done so, a cell of it that is new would be far off.
_PRIORS = (0.5, 3.0, 20.0, 10.0, 5.0, 2.0, 3.0)
ITEM_PRIOR = Factors(*_PRIORS).item


@inner
def cells(scene: int, position: int, age: int, item: int, tokens: Array, attention: float) -> tuple[int, ...]:
    """The key of each factor's counter, or 0 where the impression says nothing of it. The keys are stored.

    `attention` is the sum of what the user's earlier impressions of the item got.
    """
    return (
        _key(0, scene),
        _key(1, mix(position, scene)) if position else 0,
        _key(2, int(2 * math.log2(1 + max(age, 0) / _AGE_UNIT))) if age != NO_TIME else 0,
        _key(3, tokens[FIRST_TAG]) if tokens[FIRST_TAG] else 0,
        _key(4, tokens[CHANNEL]) if tokens[CHANNEL] else 0,
        _key(5, item),
        _key(6, min(math.ceil(attention), _MOST_FATIGUE)) if attention else 0,
    )


@inner
def _key(factor: int, cell: int) -> int:
    return mix(mix(6, factor), cell)


@inner
def age_of(ts: int, published: int, arrived: int) -> int:
    """The time since an item was published, or else first seen. NO_TIME if it came before the first event."""
    born = published or arrived
    return NO_TIME if born == NO_TIME else ts - born


@inner
def _lift(table: CounterArrays, key: int, prior: float) -> float:
    row = find(table.keys, key) if key else -1
    return (table.sums[row].watches + prior) / (table.sums[row].expected_watches + prior) if row >= 0 else 1.0


@inner
def lifts(table: CounterArrays, keys: tuple[int, ...]) -> Factors:
    return Factors(
        _lift(table, keys[0], _PRIORS[0]),
        _lift(table, keys[1], _PRIORS[1]),
        _lift(table, keys[2], _PRIORS[2]),
        _lift(table, keys[3], _PRIORS[3]),
        _lift(table, keys[4], _PRIORS[4]),
        _lift(table, keys[5], _PRIORS[5]),
        _lift(table, keys[6], _PRIORS[6]),
    )


@inner
def appeal(of: Factors) -> float:
    """The lift that the item has for any user."""
    return of.age * of.topic * of.channel * of.item


@inner
def chance(of: Factors) -> float:
    """That of a watch by an average user. As a product, it can exceed 1."""
    return _TYPICAL_CHANCE * of.scene * of.position * of.fatigue * appeal(of)


@inner
def attention(table: CounterArrays, position: int, scene: int) -> float:
    """How often this place on the page is watched, against the average place. It is 1 if the position is unknown."""
    return _lift(table, _key(1, mix(position, scene)) if position else 0, _PRIORS[1])


@inner
def item_watches(table: CounterArrays, item: int) -> float:
    """The watches on which the item's own factor rests."""
    row = find(table.keys, _key(5, item))
    return table.sums[row].watches if row >= 0 else 0.0


@inner
def count(table: CounterArrays, keys: tuple[int, ...], affinity: float, now: int, shown: float, watches: float) -> None:
    """Add `shown` impressions with their `watches`. `affinity` is the product of the user's own factors."""
    of = lifts(table, keys)
    expected = min(chance(of) * affinity, 1.0)
    for n, key in enumerate(keys):
        # The scene's factor stands for the average position too, which keeps the mean of `attention` at 1.
        without = expected / of[n] / (of.position if n == 0 else 1.0)
        if key:
            counters.count(table, key, now, shown, Engagement(watches, 0.0), Engagement(without, 0.0))
