"""The ranking model."""

import math

import numpy as np
import torch

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.state import FeatureAxis, Role, Scope, Stateful, stored
from nextwatch.models.layers.embeddings import Embeddings
from nextwatch.models.layers.inputs import InputLayer, Shapes
from nextwatch.models.layers.mlp import MLP
from nextwatch.models.layers.network import Network, module_class
from nextwatch.models.layers.quantiles import Quantiles
from nextwatch.models.ranking.calibration import Calibration, sigmoid
from nextwatch.models.ranking.watch_time import WatchTimeCalibration
from nextwatch.models.settings import Layout, RankerSettings

MAX_LOGIT = 15
BLOCK = 96  # pairs, for `Network.predict`. What the first pass leaves of a few requests fits in one.
PRIOR_RAMP = 1_000_000  # samples over which a model that was trained without the prior takes it on
LONG_WATCH = math.log(100)  # of seconds
UNLEARNED = -MAX_LOGIT  # the logit of an action that has just been added to the objectives


class RankingMLP(MLP):
    """The built-in ranking module: an MLP over all inputs, beside a linear model of them. Returns [batch, outputs]."""

    def __init__(self, shapes: Shapes, settings: RankerSettings, generator: torch.Generator | None = None) -> None:
        super().__init__(shapes, settings.layers, settings.outputs, generator, skip=True)


class Ranker(Stateful):
    """Ranking: for pairs of a user and an item, predicts the chance of a watch, its time, and each action's chance.

    One module gives [pairs, 2 + actions]: the logit of a watch, the log of the seconds that a watch lasts, and the
    logit of each action. All are relative to `base`, the values for an average impression, and the first two also
    to the `priors`.
    """

    embeddings: Embeddings = stored("embeddings")
    quantiles: Quantiles = stored("quantiles")
    network: Network = stored("network", Scope.SHARED)
    calibration: Calibration = stored("calibration")
    watch_time: WatchTimeCalibration = stored("watch_time")
    base: Array = stored("base", Scope.SHARED, Role.WEIGHTS)
    samples: int = stored("samples", Scope.SHARED)  # how many it has been trained on
    _prior_since: int = stored("prior_since", Scope.SHARED)  # what `samples` was when the prior began to count

    def __init__(self, layout: Layout, settings: RankerSettings, budget: int, seed: int, device: torch.device) -> None:
        settings = settings.with_actions(layout.actions)
        self.layout, self.settings = layout, settings
        self.embeddings = Embeddings(settings.dimension, budget)
        self.quantiles = Quantiles(layout.impression_values)
        kind, spans = module_class(settings, RankingMLP), layout.item | layout.profile | {"history": layout.history}
        inputs = InputLayer({self.embeddings: spans}, self.quantiles, getattr(kind, "sequences", ()), {})
        self.network = Network(kind, inputs, settings, seed, device)
        self.calibration, self.watch_time = Calibration(settings.output_names), WatchTimeCalibration()
        self.base, self.samples, self._prior_since = np.zeros(settings.outputs, np.float32), 0, -PRIOR_RAMP

    def feature_axes(self) -> dict[str, FeatureAxis]:
        return super().feature_axes() | {"base": FeatureAxis(self.settings.output_names, UNLEARNED)}

    @property
    def _prior_weight(self) -> float:
        return min((self.samples - self._prior_since) / PRIOR_RAMP, 1)

    @property
    def offsets(self) -> Array:
        """[outputs]: `base`, less the part of the mean watch time that the `priors` account for."""
        offsets, log_mean = self.base.copy(), self.base[1] - self.base[0] * (self.settings.loss == "paper")
        offsets[1] -= self._prior_weight * max(log_mean - LONG_WATCH, 0)
        return offsets

    def priors(self, pairs: Rows) -> Array:
        """[pairs, 2]: what the counters add to the first two logits. The module learns only what they miss.

        They add to the seconds only beyond LONG_WATCH. The samples of long videos come hours late, which misleads the
        module, whereas it judges short ones better than the counters do.
        """
        priors = self.layout.priors(pairs.values)
        priors[:, 1] = np.maximum(priors[:, 1] - LONG_WATCH, 0)
        return self._prior_weight * priors

    def logits(self, inputs: Array, priors: Array) -> Array:
        """The module's logits before calibration, but with z, the log of the expected watch time, as the second."""
        return self._logits(self.network.predict(inputs), priors)

    def _logits(self, outputs: Array, priors: Array) -> Array:
        logits: Array = outputs + self.offsets
        logits[:, :2] += priors
        logits = logits.clip(-MAX_LOGIT, MAX_LOGIT)
        if self.settings.loss == "corrected":
            logits[:, 1] += np.log(sigmoid(logits[:, 0]))
        return logits

    def predict(self, pairs: Rows) -> Array:
        """[2 + actions, pairs]: the chance of a watch, the expected seconds as e^z, and the chance of each action."""
        return self.predictions(self.network.predict(self.network.inputs(pairs)[0], BLOCK), pairs)

    def predictions(self, outputs: Array, pairs: Rows) -> Array:
        """`predict`, from the module's `outputs` [pairs, 2 + actions]."""
        logits = self._logits(outputs, self.priors(pairs)).T
        predictions = sigmoid(logits + self.calibration.shifts[:, None])
        if self.settings.loss == "corrected":
            predictions[1] = self.watch_time.calibrated(logits[1], predictions[0], self.layout.durations(pairs.values))
        else:
            predictions[1] = np.exp(logits[1])
        return predictions
