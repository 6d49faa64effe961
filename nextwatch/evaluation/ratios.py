"""Every measure is a ratio of two sums over samples. That gives all of them one kind of confidence interval."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from nextwatch.core.jit import Array

CONFIDENCE = 0.95
PERIODS = 24  # stretches of the log, each with as many samples
MIN_USERS = 10  # An interval needs the weight of so many equal users.


class Ratio(NamedTuple):
    """A measure, as what each sample adds to its numerator and to its denominator. Both arrays are [samples]."""

    parts: Array
    wholes: Array
    degree: int = 1  # 2 if it counts pairs of samples, each of which then stands in the sums twice

    @property
    def sums(self) -> tuple[float, float]:
        return float(self.parts.sum(dtype=float)), float(self.wholes.sum(dtype=float))

    @property
    def value(self) -> float | None:
        part, whole = self.sums
        return part / whole if whole else None

    def shifts(self, clusters: Array) -> Array:
        """For each cluster of samples, by how much the value would fall without it. `clusters` counts from 0."""
        (part, whole), parts, wholes = self.sums, np.bincount(clusters, self.parts), np.bincount(clusters, self.wholes)
        rest = whole - wholes
        return np.asarray(self.degree * (parts - part / whole * wholes) / np.where(rest > 1e-9 * whole, rest, np.inf))


Ratios = dict[str, Ratio]


class Jackknife:
    """Paired confidence intervals, by leaving out one cluster of samples at a time. It draws nothing at random.

    A user's samples are alike, and so are those of one stretch of time, which meet the same items and the same weights.
    So it clusters both ways: the two variances add up, less that of their crossing, which is in both.
    """

    def __init__(self, users: Array) -> None:
        """`users` has the user of each sample, and the samples are in order of time."""
        self._users, periods = _numbered(users), np.arange(len(users)) * PERIODS // max(len(users), 1)
        self._clusterings = self._users, periods, _numbered(self._users * PERIODS + periods)

    def margin(self, first: Ratio, second: Ratio) -> float | None:
        """Half the width of the interval around `first.value - second.value`. None if too few users carry it."""
        if _effective_count(np.bincount(self._users, first.wholes)) < MIN_USERS:
            return None
        user, period, crossed = (first.shifts(clusters) - second.shifts(clusters) for clusters in self._clusterings)
        by_user, by_period = _margin(user), _margin(period)
        return math.sqrt(max(by_user**2, by_period**2, by_user**2 + by_period**2 - _margin(crossed) ** 2))


def _margin(shifts: Array) -> float:
    """By Student's t, whose degrees of freedom are few if few clusters make up the variance."""
    squares = shifts**2
    if not squares.any():
        return 0
    # The squares of n normal shifts have an effective count of n / 3.
    freedom = min(3 * _effective_count(squares) - 2, max(len(shifts) - 1, 1))
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(squares.sum()))


def _effective_count(weights: Array) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def _numbered(keys: Array) -> Array:
    return np.unique(keys, return_inverse=True)[1]
