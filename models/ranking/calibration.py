"""Makes the ranker's totals match the traffic, however its training samples were sampled and weighted."""

import math
from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.state import Resharding, Role, Scope, State, Stateful, stored

MEMORY = 20_000  # watches to average over; fewer while the model is young and changes fast
_LOGITS = np.linspace(-16, 16, 257)


def sigmoid(logits: Array) -> Array:
    chances: Array = 1 / (1 + np.exp(-logits))
    return chances


class Calibration(Stateful):
    """Online calibration: `shifts` [2] are added to the two logits, so that predicted totals equal the true ones.

    It uses predictions that were made before their samples were trained on. Recent watch logits are kept as a decayed
    histogram, on which the first shift is solved for. The second is the log of true over predicted watch time.
    """

    shifts: Array = stored("shifts", Scope.SHARED, Role.WEIGHTS)
    _histogram: Array = stored("histogram", Scope.LOCAL)
    _predicted: float = stored("predicted", Scope.LOCAL)
    _actual: Array = stored("actual", Scope.LOCAL)
    _traffic: Array = stored("traffic", Scope.USER, Role.STREAM)

    def __init__(self) -> None:
        self.shifts = np.zeros(2, np.float32)
        self._histogram, self._predicted = np.zeros(len(_LOGITS)), 0.0  # of the watch logits; seconds
        self._actual, self._traffic = np.zeros(3), np.zeros(3)  # impressions, watches and seconds: lately, and ever

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        return super().combine(selected, resharding) | {"traffic": np.asarray(resharding.traffic)}

    def observe(self, logits: Array, exposure: Array, traffic: Array) -> None:
        """`logits` is [batch, 2], and `exposure` [batch] is how many impressions each prediction stands for.

        `traffic` [3] is the exact total of impressions, watches and seconds so far, sampled or not.
        """
        added, self._traffic = traffic - self._traffic, traffic.copy()
        decay = math.exp(-added[1] / min(20 + traffic[1] / 4, MEMORY))
        bins = np.rint(np.interp(logits[:, 0], _LOGITS, np.arange(len(_LOGITS)))).astype(np.int64)
        self._histogram = self._histogram * decay + np.bincount(bins, exposure, len(_LOGITS))
        self._predicted = self._predicted * decay + float(exposure @ np.exp(logits[:, 1]))
        self._actual = self._actual * decay + added
        (shown, watches, seconds), drawn = self._actual, self._histogram.sum()
        if drawn and shown:
            target = drawn * min(max(watches, 0.5), shown - min(0.5, shown / 2)) / shown
            for _ in range(3):  # Newton's method, from the last answer
                chances = sigmoid(_LOGITS + self.shifts[0])
                slope = self._histogram @ (chances * (1 - chances))
                self.shifts[0] += min(max((target - self._histogram @ chances) / (slope + 1e-9), -1), 1)
            self.shifts[1] = math.log(max(seconds, 1e-3) / shown / (self._predicted / drawn))
