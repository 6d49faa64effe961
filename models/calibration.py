"""Makes the ranker's totals match the traffic, whatever sampling and emphasis did to its training."""

import math

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.state import Stateful

MEMORY = 20_000  # watches; less while the model is young and changes fast
_LOGITS = np.linspace(-16, 16, 257)


def sigmoid(logits: Array) -> Array:
    chances: Array = 1 / (1 + np.exp(-logits))
    return chances


class Calibration(Stateful):
    """Learns, from predictions made before training on them, what to add to the two logits."""

    saved = ("shifts", "_histogram", "_totals", "_watches")

    def __init__(self) -> None:
        self.shifts = np.zeros(2, np.float32)
        self._histogram = np.zeros(len(_LOGITS))  # of the watch logits
        self._totals = np.zeros(3)  # watches, seconds and predicted seconds
        self._watches = 0.0

    def observe(self, logits: Array, exposure: Array, watched: Array, seconds: Array) -> None:
        """The last three are weighted so that they add up to the whole traffic."""
        watches = np.count_nonzero(watched)
        self._watches += watches
        fade = math.exp(-watches / min(20 + self._watches / 4, MEMORY))
        bins = np.rint(np.interp(logits[:, 0], _LOGITS, np.arange(len(_LOGITS)))).astype(np.int64)
        self._histogram = self._histogram * fade + np.bincount(bins, exposure, len(_LOGITS))
        self._totals = self._totals * fade + (watched.sum(), seconds.sum(), exposure @ np.exp(logits[:, 1]))
        shown = self._histogram.sum()
        if shown:
            target = min(max(self._totals[0], 0.5), shown - min(0.5, shown / 2))
            for _ in range(3):  # Newton's method, from the last answer
                chances = sigmoid(_LOGITS + self.shifts[0])
                slope = self._histogram @ (chances * (1 - chances))
                self.shifts[0] += min(max((target - self._histogram @ chances) / (slope + 1e-9), -1), 1)
            self.shifts[1] = math.log(max(self._totals[1], 1e-3) / self._totals[2])
