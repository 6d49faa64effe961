"""An item's popularity: the probability that the next watch is of that item, whoever the user.

A news site forgets in minutes and a film library in months. So each item has decayed counts at eight half-lives,
of its watches, its impressions and its arrival, and online EM learns which mixture of them predicts the next watch.
"""

import math

import numpy as np

from nextwatch.core.jit import Array, Record, inner
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.state import record

SCALES = 8  # Each half-life is a quarter of the one before: from 23 days down to 2 minutes.
SLOWEST_HALF_LIFE = 120 * 4 ** (SCALES - 1) * SECOND
WATCHED, SHOWN, ARRIVED = range(3)
SIGNALS = 3
MEMORY = 5000  # the number of watches over which the mixture adapts
MIN_WEIGHT = 1e-4  # EM could never raise a weight that had reached 0.

ACTIVITY = record(at=np.int64, counts=(np.float32, (SCALES, SIGNALS)))
MIXTURE = record(
    clock=np.int64,
    at=np.int64,  # the time elapsed since the clock first moved; `ACTIVITY.at` is on this scale
    counts=(np.float64, (SCALES, SIGNALS)),  # summed over all items
    weights=(np.float64, (SCALES, SIGNALS)),  # of the components, one for each count
    uniform=np.float64,  # the weight of one more component, in which all items are equally likely
    updates=np.int64,
)


def new_mixture() -> Array:
    mixture = np.zeros(1, MIXTURE)
    mixture["clock"], mixture["weights"], mixture["uniform"] = NO_TIME, np.array([0.8, 0.1, 0.05]) / SCALES, 0.05
    return mixture


@inner
def _decay_factor(since: int, now: int) -> float:
    """The decay at the slowest half-life. Its fourth power is that of the next."""
    return 1.0 if now <= since else math.exp2((since - now) / SLOWEST_HALF_LIFE)


@inner
def advance(mixture: Record, clock: int) -> None:
    if mixture.clock != NO_TIME:
        decay(mixture, mixture.at + max(clock - mixture.clock, 0))
    mixture.clock = clock


@inner
def decay(activity: Record, now: int) -> None:
    """Bring an item's activity, or the mixture's totals, up to `now`."""
    if activity.at != now:
        factor = _decay_factor(activity.at, now)
        for scale in range(SCALES):
            for signal in range(SIGNALS):
                count = activity.counts[scale, signal] * factor
                activity.counts[scale, signal] = count if count > 1e-20 else 0  # Subnormal numbers are slow.
            factor = (factor * factor) ** 2 if factor > 1e-20 else 0.0
        activity.at = now


@inner
def add(mixture: Record, activity: Record, signal: int, amount: float) -> None:
    decay(activity, mixture.at)
    for scale in range(SCALES):
        activity.counts[scale, signal] += amount
        mixture.counts[scale, signal] += amount


@inner
def retract(mixture: Record, activity: Record, amount: float, watched_at: int) -> None:
    """Subtract `amount` from the count of an earlier watch, allowing for its decay since then."""
    decay(activity, mixture.at)
    factor = _decay_factor(watched_at, mixture.clock)
    for scale in range(SCALES):
        left = min(amount * factor, activity.counts[scale, WATCHED])
        activity.counts[scale, WATCHED] -= left
        mixture.counts[scale, WATCHED] = max(mixture.counts[scale, WATCHED] - left, 0)
        factor = (factor * factor) ** 2 if factor > 1e-20 else 0.0


@inner
def probability(mixture: Record, activity: Record, items: int, own_watch: float) -> float:
    """The item's popularity at the mixture's time, without `own_watch`. It changes nothing, so serving may ask."""
    total, factor = mixture.uniform / items, _decay_factor(activity.at, mixture.at)
    for scale in range(SCALES):
        for signal in range(SIGNALS):
            count = max(activity.counts[scale, signal] * factor - own_watch * (signal == WATCHED), 0)
            part = count / (mixture.counts[scale, signal] + 1)
            total += mixture.weights[scale, signal] * part
        factor = (factor * factor) ** 2 if factor > 1e-20 else 0.0
    return total  # type: ignore[no-any-return]


@inner
def count_at(mixture: Record, activity: Record, scale: int, signal: int, own_watch: float) -> float:
    """One of the item's counts at the mixture's time, without `own_watch`. It changes nothing."""
    half_lives = max(mixture.at - activity.at, 0) / SLOWEST_HALF_LIFE * (1 << 2 * scale)
    count = activity.counts[scale, signal] * math.exp2(-half_lives)
    return max(count - own_watch * (signal == WATCHED), 0)


@inner
def learn(
    mixture: Record, activity: Record, items: int, own_impression: float, own_arrival: bool, shown_at: int, parts: Array
) -> float:
    """One step of EM, on a watch of this item. Returns the probability that the item had before it.

    The watch's own impression is left out, as it would predict the watch perfectly. So is the item's arrival, if this
    is how the item arrived. `parts` is scratch space.
    """
    decay(activity, mixture.at)
    total, factor = mixture.uniform / items, _decay_factor(shown_at, mixture.clock)
    for scale in range(SCALES):
        for signal in range(SIGNALS):
            count = max(activity.counts[scale, signal] - (own_impression * factor if signal == SHOWN else 0), 0)
            count *= not (own_arrival and signal == ARRIVED)
            parts[scale, signal] = mixture.weights[scale, signal] * count / (mixture.counts[scale, signal] + 1)
            total += parts[scale, signal]
        factor = (factor * factor) ** 2 if factor > 1e-20 else 0.0
    mixture.updates += 1
    rate = 1 / min(mixture.updates + 50, MEMORY)
    for scale in range(SCALES):
        for signal in range(SIGNALS):
            weight = mixture.weights[scale, signal]
            mixture.weights[scale, signal] = max(weight + rate * (parts[scale, signal] / total - weight), MIN_WEIGHT)
    mixture.uniform = max(mixture.uniform + rate * (mixture.uniform / items / total - mixture.uniform), MIN_WEIGHT)
    return total  # type: ignore[no-any-return]
