"""The ranker: one network with two outputs, the logit of a watch and the log of the expected watch time."""

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.state import Stateful
from nextwatch.models.calibration import Calibration, sigmoid
from nextwatch.models.dense import Network
from nextwatch.models.embeddings import Embeddings, Lookup, bags
from nextwatch.models.quantiles import POWERS, Quantiles
from nextwatch.models.settings import Inputs, RankerSettings

MAX_LOGIT = 15


class Ranker(Stateful):
    saved = ("embeddings", "quantiles", "network", "calibration", "base", "samples")

    def __init__(self, inputs: Inputs, settings: RankerSettings, budget: int, seed: int) -> None:
        self.inputs, self.settings = inputs, settings
        self.embeddings = Embeddings(settings.dimension, budget)
        self.quantiles = Quantiles(inputs.impression_values)
        self._bags = bags([*inputs.item, *inputs.profile, inputs.history])
        self.embedded_width = len(self._bags) * settings.dimension
        self.network = self.new_network(seed)
        self.calibration = Calibration()
        self.base = np.zeros(2, np.float32)  # the logits of an average impression; the network learns the rest
        self.samples = 0

    def new_network(self, seed: int) -> Network:
        return Network(self.embedded_width + POWERS * self.inputs.impression_values, self.settings.layers, 2, seed)

    def look_up(self, keys: Array) -> Lookup:
        return self.embeddings.pool(keys, self._bags)

    def logits(self, embedded: Array, numbers: Array) -> Array:
        """Before calibration."""
        logits: Array = self.network.predict(np.hstack([embedded, numbers])) + self.base
        return logits.clip(-MAX_LOGIT, MAX_LOGIT)

    def calibrated(self, logits: Array) -> tuple[Array, Array]:
        """The chance of a watch, and the expected seconds as e^z."""
        watch, time = self.calibration.shifts
        return sigmoid(logits[:, 0] + watch), np.exp(logits[:, 1] + (time if self.settings.loss == "corrected" else 0))

    def predict(self, pairs: Rows) -> tuple[Array, Array]:
        return self.calibrated(self.logits(self.look_up(pairs.keys).pooled, self.quantiles(pairs.values)))
