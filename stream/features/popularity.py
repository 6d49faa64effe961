"""The chance that the next watch goes to an item, whoever the user.

A news site forgets in minutes and a film library in months. So each item has decayed counts at eight half-lives,
of its watches, its impressions and its arrival, and online EM learns which mixture of them foretells the next watch.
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
MEMORY = 5000  # the watches over which the mixture adapts
MIN_SHARE = 1e-4  # lets a part of the mixture come back

HEAT = record(at=np.int64, counts=(np.float32, (SCALES, SIGNALS)))
MIXTURE = record(
    clock=np.int64,
    at=np.int64,  # the time since the clock first moved, which is what heat is dated by
    counts=(np.float64, (SCALES, SIGNALS)),  # summed over all items
    shares=(np.float64, (SCALES, SIGNALS)),
    uniform=np.float64,
    lessons=np.int64,
)


def new_mixture() -> Array:
    mixture = np.zeros(1, MIXTURE)
    mixture["clock"], mixture["shares"], mixture["uniform"] = NO_TIME, np.array([0.8, 0.1, 0.05]) / SCALES, 0.05
    return mixture


@inner
def _fade(since: int, now: int) -> float:
    """The decay at the slowest half-life. Its fourth power is that of the next."""
    return 1.0 if now <= since else math.exp2((since - now) / SLOWEST_HALF_LIFE)


@inner
def advance(mixture: Record, clock: int) -> None:
    if mixture.clock != NO_TIME:
        cool(mixture, mixture.at + max(clock - mixture.clock, 0))
    mixture.clock = clock


@inner
def cool(heat: Record, now: int) -> None:
    """Bring an item's heat, or the mixture's totals, up to `now`."""
    if heat.at != now:
        fade = _fade(heat.at, now)
        for scale in range(SCALES):
            for signal in range(SIGNALS):
                count = heat.counts[scale, signal] * fade
                heat.counts[scale, signal] = count if count > 1e-20 else 0  # Subnormal numbers are slow.
            fade = (fade * fade) ** 2 if fade > 1e-20 else 0.0
        heat.at = now


@inner
def warm(mixture: Record, heat: Record, signal: int, amount: float) -> None:
    cool(heat, mixture.at)
    for scale in range(SCALES):
        heat.counts[scale, signal] += amount
        mixture.counts[scale, signal] += amount


@inner
def take_back(mixture: Record, heat: Record, amount: float, watched_at: int) -> None:
    """Take back what is left by now of so much of a watch's count."""
    cool(heat, mixture.at)
    fade = _fade(watched_at, mixture.clock)
    for scale in range(SCALES):
        left = min(amount * fade, heat.counts[scale, WATCHED])
        heat.counts[scale, WATCHED] -= left
        mixture.counts[scale, WATCHED] = max(mixture.counts[scale, WATCHED] - left, 0)
        fade = (fade * fade) ** 2 if fade > 1e-20 else 0.0


@inner
def chance(mixture: Record, heat: Record, items: int) -> float:
    """The item's popularity at the mixture's time. It changes nothing, so serving may ask."""
    total, fade = mixture.uniform / items, _fade(heat.at, mixture.at)
    for scale in range(SCALES):
        for signal in range(SIGNALS):
            part = heat.counts[scale, signal] * fade / (mixture.counts[scale, signal] + 1)
            total += mixture.shares[scale, signal] * part
        fade = (fade * fade) ** 2 if fade > 1e-20 else 0.0
    return total  # type: ignore[no-any-return]


@inner
def learn(mixture: Record, heat: Record, items: int, own_impression: float, shown_at: int, parts: Array) -> float:
    """Move the mixture towards the parts that foretold a watch of this item. Returns the chance that it had.

    The watch's own impression is left out: it would foretell the watch perfectly.
    """
    cool(heat, mixture.at)
    total, fade = mixture.uniform / items, _fade(shown_at, mixture.clock)
    for scale in range(SCALES):
        for signal in range(SIGNALS):
            count = max(heat.counts[scale, signal] - (own_impression * fade if signal == SHOWN else 0), 0)
            parts[scale, signal] = mixture.shares[scale, signal] * count / (mixture.counts[scale, signal] + 1)
            total += parts[scale, signal]
        fade = (fade * fade) ** 2 if fade > 1e-20 else 0.0
    mixture.lessons += 1
    rate = 1 / min(mixture.lessons + 50, MEMORY)
    for scale in range(SCALES):
        for signal in range(SIGNALS):
            share = mixture.shares[scale, signal]
            mixture.shares[scale, signal] = max(share + rate * (parts[scale, signal] / total - share), MIN_SHARE)
    mixture.uniform = max(mixture.uniform + rate * (mixture.uniform / items / total - mixture.uniform), MIN_SHARE)
    return total  # type: ignore[no-any-return]
