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
from nextwatch.models.x import X

MAX_LOGIT = 15


import torch
class Ens(Network):
    def __init__(self, i, layers, o, seed):
        super().__init__(i, layers, o, seed)
        self.n = len(self)
        self.skip = torch.nn.Linear(i, o); torch.nn.init.zeros_(self.skip.weight); torch.nn.init.zeros_(self.skip.bias)
        self.flat = torch.nn.utils.parameters_to_vector(self.parameters()).detach()
        torch.nn.utils.vector_to_parameters(self.flat, self.parameters())
    def forward(self, x):
        h = x
        for m in list(self)[: self.n]: h = m(h)
        return h * X("deep", 1.0) + self.skip(x) * X("ens", 0)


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
        if X("ens", 0):
            return Ens(self.embedded_width + 4 * self.inputs.impression_values, self.settings.layers, 2, seed)
        return Network(self.embedded_width + (POWERS + X("log", 1)) * self.inputs.impression_values, self.settings.layers, 2, seed)

    def numbers(self, values):
        out = self.quantiles(values)
        if X("off", 0):
            out[:, 3 * 9 + 3 * X("off", 0) - 3 : 3 * 9 + 3 * X("off", 0)] = 0
        if X("log", 1):
            k = self.quantiles._knots
            f = lambda v: np.log(np.abs(v) + 0.05)
            lo, mid, hi = f(k[:, 2]), f(k[:, 16]), f(k[:, 30])
            out = np.hstack([out, np.nan_to_num((f(values) - mid) / (np.abs(hi - lo) + 0.3) * 2).clip(-3, 3)])
        return out

    def look_up(self, keys: Array) -> Lookup:
        return self.embeddings.pool(keys, self._bags)

    def logits(self, embedded: Array, numbers: Array) -> Array:
        """Before calibration."""
        logits: Array = self.network.predict(np.hstack([embedded, numbers])) + self.base
        if X("fac", 3):
            logits[:, 1] += np.log(sigmoid(logits[:, 0]) / sigmoid(self.base[0]))
        return logits.clip(-MAX_LOGIT, MAX_LOGIT)

    def calibrated(self, logits: Array) -> tuple[Array, Array]:
        """The chance of a watch, and the expected seconds as e^z."""
        watch, time = self.calibration.shifts
        return sigmoid(logits[:, 0] + watch), np.exp(logits[:, 1] + (time if self.settings.loss == "corrected" else 0))

    def predict(self, pairs: Rows) -> tuple[Array, Array]:
        return self.calibrated(self.logits(self.look_up(pairs.keys).pooled, self.numbers(pairs.values)))
