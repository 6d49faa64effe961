"""Makes the ranker's chances add up to the traffic, however its training samples were sampled and weighted."""

import math
from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.settings import SECOND
from nextwatch.core.state import FeatureAxis, Resharding, Role, Scope, State, Stateful, stored

# Traffic changes by the clock, so the memory is a time. But it holds at least enough watches, or times that an action
# was taken, to be steady on a small site, and no more than a large one needs.
MEMORY = 1800 * SECOND
MIN_MEMORY, MAX_MEMORY = 500, 20_000
_LOGITS = np.linspace(-16, 16, 257)


def sigmoid(logits: Array) -> Array:
    chances: Array = 1 / (1 + np.exp(-logits))
    return chances


class Calibration(Stateful):
    """Online calibration: `shifts` [outputs] are added to the logits, so that predicted totals equal the true ones.

    It uses predictions that were made before their samples were trained on. The recent logits of a watch, and of each
    action, are kept as a decayed histogram, on which its shift is solved for. The second output, the watch time, is
    left to watch_time.py.

    The totals are off by about a memory's worth of each change in traffic, so the memory is short.
    """

    shifts: Array = stored("shifts", Scope.SHARED, Role.WEIGHTS)
    _histogram: Array = stored("histogram", Scope.LOCAL)
    _actual: Array = stored("actual", Scope.LOCAL)
    _traffic: Array = stored("traffic", Scope.USER, Role.STREAM)
    _action_histograms: Array = stored("action_histograms", Scope.LOCAL)
    _taken: Array = stored("taken", Scope.LOCAL)
    _time: int = stored("time", Scope.LOCAL)  # of the last batch

    def __init__(self, outputs: list[str]) -> None:
        self._outputs, self._actions = outputs, outputs[2:]
        self.shifts = np.zeros(len(outputs), np.float32)
        self._histogram = np.zeros(len(_LOGITS))  # of the watch logits
        self._actual, self._traffic = np.zeros(3), np.zeros(3)  # impressions, watches and seconds: lately, and ever
        self._action_histograms = np.zeros((len(self._actions), len(_LOGITS)))
        self._taken = np.zeros((len(self._actions), 2))  # how often each action was taken: lately, and ever
        self._time = 0

    def feature_axes(self) -> dict[str, FeatureAxis]:
        by_action = dict.fromkeys(["action_histograms", "taken"], FeatureAxis(self._actions, axis=0))
        return by_action | {"shifts": FeatureAxis(self._outputs)}

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        return super().combine(selected, resharding) | {"traffic": np.asarray(resharding.traffic)}

    def observe(self, logits: Array, exposure: Array, traffic: Array, taken: Array, now: int) -> float:
        """`logits` is [batch, outputs], and `exposure` [batch] is how many impressions each prediction stands for.

        `traffic` [3] is the exact total of impressions, watches and seconds so far, sampled or not. `taken` [actions]
        is how often each action was taken in the impressions that this batch stands for. `now` is in stream time.

        Returns the seconds that the traffic has gained.
        """
        added, self._traffic = traffic - self._traffic, traffic.copy()
        elapsed, self._time = now - self._time, now
        decay = decay_after(elapsed, added[1], traffic[1])
        self._histogram = self._histogram * decay + _histogram_of(logits[:, 0], exposure)
        self._actual = self._actual * decay + added
        shown, watches, _ = self._actual
        if shown and self._histogram.any():
            self._solve(0, self._histogram, watches, shown)
        for n, (histogram, counts) in enumerate(zip(self._action_histograms, self._taken, strict=True)):
            decay = decay_after(elapsed, taken[n], counts[1])
            histogram[:] = histogram * decay + _histogram_of(logits[:, 2 + n], exposure)
            counts[:] = counts * [decay, 1] + taken[n]
            if histogram.any():
                self._solve(2 + n, histogram, counts[0], histogram.sum())
        return float(added[2])

    def _solve(self, output: int, histogram: Array, positives: float, shown: float) -> None:
        """Shift an output so that its mean chance over the histogram is `positives` in `shown`."""
        target = histogram.sum() * min(max(positives, 0.5), shown - min(0.5, shown / 2)) / shown
        for _ in range(3):  # Newton's method, from the last answer
            chances = sigmoid(_LOGITS + self.shifts[output])
            slope = histogram @ (chances * (1 - chances))
            self.shifts[output] += min(max((target - histogram @ chances) / (slope + 1e-9), -1), 1)


def decay_after(elapsed: int, positives: float, ever: float) -> float:
    """What is left of the past after a batch that took `elapsed`, and had so many watches or actions out of `ever`."""
    # Both bounds start low, because a young model changes fast.
    shortest, longest = min(20 + ever / 16, MIN_MEMORY), min(20 + ever / 4, MAX_MEMORY)
    return math.exp(-min(max(elapsed / MEMORY, positives / longest), positives / shortest))


def _histogram_of(logits: Array, exposure: Array) -> Array:
    bins = np.rint(np.interp(logits, _LOGITS, np.arange(len(_LOGITS)))).astype(np.int64)
    return np.bincount(bins, exposure, len(_LOGITS))
