"""Calibrates the ranker's watch time, apart for short videos and for each length of long ones.

A long video's sample comes only when it could have ended. So the ranker may know clips well and films not at all, and
one shift for both would put its error for films on the clips.
"""

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.settings import LONG_VIDEO, NO_TIME, SECOND
from nextwatch.core.state import Role, Scope, Stateful, record, stored
from nextwatch.models.ranking.calibration import decay_after

# A band is a range of durations. The first has the short videos, and those whose duration is not known.
EDGES = LONG_VIDEO * 2 ** np.arange(4)  # seconds
YOUNG = 8 * 3600 * SECOND  # By this age, a model has had samples of every length that the site shows.
_FEW = 20  # watches. With so many, a band's own evidence counts for half.
_DOUBLINGS, _FITTED = 14, 4  # of the duration: how many are told apart, and to how many the curve is fitted
_RECENT = record(at=np.int64, ever=np.float64, actual=np.float64, predicted=np.float64)


def _bands(durations: Array) -> Array:
    return np.searchsorted(EDGES, np.nan_to_num(durations), "right")


class WatchTimeCalibration(Stateful):
    """A band's shift is the log of true over predicted seconds, in its recent samples.

    Long watches are not clipped: under a heavy tail they are much of the total.

    A young model has had no samples of the longest videos. For those it extrapolates a curve, on which the seconds of
    a watch grow as a power of the duration. `terms` [3, bands] has a band's shift, the weight of the curve, and the
    curve's slope times that weight.
    """

    terms: Array = stored("terms", Scope.SHARED, Role.WEIGHTS)
    _recent: Array = stored("recent", Scope.LOCAL)  # for each band: its last watch, all its watches, and recent seconds
    _by_length: Array = stored("by_length", Scope.LOCAL)  # watches; and by weight: watches, durations and seconds
    _began: int = stored("began", Scope.LOCAL)

    def __init__(self) -> None:
        self.terms, self._recent = np.zeros((3, len(EDGES) + 1), np.float32), np.zeros(len(EDGES) + 1, _RECENT)
        self._by_length, self._began = np.zeros((4, _DOUBLINGS)), NO_TIME

    def calibrated(self, log_seconds: Array, chances: Array, durations: Array) -> Array:
        """The expected seconds of impressions, from the ranker's log of them and the `chances` of a watch."""
        shift, weight, slope = self.terms[:, _bands(durations)]
        if weight.any():
            lengths = np.log(np.fmin(np.fmax(durations, 1), 2**_DOUBLINGS))
            log_seconds = (1 - weight) * log_seconds + weight * np.log(chances) + slope * lengths
        seconds: Array = np.exp(log_seconds + shift)
        return seconds

    def observe(
        self, log_seconds: Array, durations: Array, outcomes: Array, weights: Array, short_seconds: float, now: int
    ) -> None:
        """`outcomes` [3, batch] are the impressions, watches and seconds that each sample adds, before its weight.

        `short_seconds` is what the first band has gained in all traffic, which is exact. The other bands cannot use
        such totals, as those run hours ahead of their samples.
        """
        bands, recent, (shown, watches, seconds) = _bands(durations), self._recent, outcomes * weights
        added = [np.bincount(bands, one, len(recent)) for one in (outcomes[1], seconds, shown * np.exp(log_seconds))]
        added[1][0] = short_seconds
        for band, count, actual, predicted in zip(recent, *added, strict=True):
            if count > 0:
                band["ever"] += count
                decay, band["at"] = decay_after(now - band["at"], count, band["ever"]), now
                band["actual"], band["predicted"] = band["actual"] * decay, band["predicted"] * decay
            band["actual"], band["predicted"] = band["actual"] + actual, band["predicted"] + predicted
        learned = recent["ever"] > 0
        shifts = np.log(np.maximum(recent["actual"], 1e-3) / np.maximum(recent["predicted"], 1e-3)) * learned
        unknown = _FEW / (recent["ever"] + _FEW)
        unknown[0] = 0
        shifts += unknown * (shifts[0] - shifts)

        self._began = now if self._began == NO_TIME else self._began
        self.terms[0], self.terms[1:] = shifts, 0
        if now - self._began < YOUNG:
            known, durations = durations >= 1, durations.clip(max=2**_DOUBLINGS)
            doublings = np.log2(durations[known]).clip(0, _DOUBLINGS - 1).astype(np.int64)
            for sums, one in zip(self._by_length, (outcomes[1], watches, watches * durations, seconds), strict=True):
                sums += np.bincount(doublings, one[known], _DOUBLINGS)
            if curve := self._curve():
                self.terms[:] = shifts + unknown * (curve[0] - shifts), unknown, unknown * curve[1]

    def _curve(self) -> tuple[float, float] | None:
        """The intercept and slope of log seconds against log duration, among the longest videos that it knows."""
        enough = (self._by_length[0] >= _FEW) & (self._by_length[1:] > 0).all(axis=0)
        counts, watches, *sums = self._by_length[:, enough][:, -_FITTED:]
        if len(counts) < _FITTED - 1:
            return None
        lengths, seconds = np.log(sums / watches)
        slope = float(np.polyfit(lengths, seconds, 1, w=np.sqrt(counts))[0].clip(0, 1))
        return float(np.average(seconds - slope * lengths, weights=counts)), slope
