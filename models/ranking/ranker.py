"""The ranker: one network with two outputs, the logit of a watch and the log of the seconds that a watch lasts."""

import numpy as np
import torch

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.state import Role, Scope, Stateful, stored
from nextwatch.models.layers.dense import Network, labels
from nextwatch.models.layers.embeddings import Embeddings, Lookup, bags
from nextwatch.models.layers.quantiles import FORMS, Quantiles
from nextwatch.models.ranking.calibration import Calibration, sigmoid
from nextwatch.models.settings import Inputs, RankerSettings

MAX_LOGIT = 15


class Ranker(Stateful):
    embeddings: Embeddings = stored("embeddings")
    quantiles: Quantiles = stored("quantiles")
    network: Network = stored("network", Scope.SHARED, Role.WEIGHTS)
    calibration: Calibration = stored("calibration")
    base: Array = stored("base", Scope.SHARED, Role.WEIGHTS)
    samples: int = stored("samples", Scope.SHARED)

    def __init__(self, inputs: Inputs, settings: RankerSettings, budget: int, seed: int, device: torch.device) -> None:
        self.inputs, self.settings, self._device = inputs, settings, device
        self.embeddings = Embeddings(settings.dimension, budget)
        self.quantiles = Quantiles(inputs.impression_values)
        spans = inputs.item | inputs.profile | {"history": inputs.history}
        self._bags = bags(spans.values())
        self.input_labels = labels("keys", spans, settings.dimension) + labels(
            "values", inputs.impression_values, FORMS
        )
        self.network = self.new_network(seed)
        self.calibration = Calibration()
        self.base = np.zeros(2, np.float32)  # the outputs for an average impression; the network learns the rest
        self.samples = 0

    def new_network(self, seed: int) -> Network:
        return Network(self.input_labels, self.settings.layers, 2, seed, shortcut=True, device=self._device)

    def look_up(self, pairs: Rows) -> tuple[Lookup, Array]:
        """The embeddings, and the network's whole input, which begins with them."""
        lookup = self.embeddings.pool(pairs.keys, self._bags)
        inputs = np.empty((pairs.size, len(self.input_labels)), np.float32)
        inputs[:, : lookup.pooled.shape[1]] = lookup.pooled
        return lookup, self.quantiles(pairs.values, inputs)

    def logits(self, inputs: Array) -> Array:
        """The logit of a watch, and z, the log of the expected watch time. Both are before calibration."""
        logits: Array = (self.network.predict(inputs) + self.base).clip(-MAX_LOGIT, MAX_LOGIT)
        if self.settings.loss == "corrected":
            logits[:, 1] += np.log(sigmoid(logits[:, 0]))
        return logits

    def predict(self, pairs: Rows) -> tuple[Array, Array]:
        """The chance of a watch, and the expected seconds as e^z."""
        logits = self.logits(self.look_up(pairs)[1])
        watch, time = self.calibration.shifts
        return sigmoid(logits[:, 0] + watch), np.exp(logits[:, 1] + (time if self.settings.loss == "corrected" else 0))
