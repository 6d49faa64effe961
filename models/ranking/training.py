"""Trains the ranker on impressions and their late corrections."""

import math

import numpy as np
import torch
from torch import Tensor

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows, SampleQueue, sample_axes
from nextwatch.core.state import FeatureAxis, Scope, record, stored
from nextwatch.models.layers.devices import to_host
from nextwatch.models.layers.embeddings import EmbeddingTrainer
from nextwatch.models.layers.network import Network
from nextwatch.models.losses import watch_loss, watch_time_loss
from nextwatch.models.ranking.ranker import Ranker
from nextwatch.models.training import ModelTrainer

TIME_SHARE = 0.1  # of the loss. Watch times are far noisier than whether there was a watch.
AVERAGING = 0.005  # how far each step moves the served network towards the trained one
_BASE_MEMORY = 200_000  # samples over which the base rates are averaged
_REHEARSED = record(number=np.int64, user=np.int64)


def _labels(head: Array) -> Array:
    """[samples, 3]: weighted impressions (the exposure), watches and seconds.

    Both losses are linear in these, so a late correction is a sample whose labels are the new ones minus the old.
    """

    def outcome(prefix: str) -> Array:
        emphasis = head[f"{prefix}emphasis"]
        return np.stack([emphasis, emphasis * head[f"{prefix}watched"], emphasis * head[f"{prefix}seconds"]], axis=1)

    labels: Array = head["weight"][:, None] * (outcome("") - outcome("earlier_"))
    return labels


class RankerTrainer(ModelTrainer):
    """Trains a copy of the ranker's network, of which the served one is an exponential moving average.

    The replay buffer holds each sample's inputs [samples, width] and labels [samples, 3], so rehearsal trains only the
    dense layers, on the embeddings as they were before the sample. An embedding that has been trained on a label leaks
    it, and the layers would learn to trust embeddings too much.
    """

    _network: Network = stored("network", Scope.SHARED)
    _embeddings: EmbeddingTrainer = stored("embeddings")
    _totals: Array = stored("totals", Scope.LOCAL)  # decayed sums of the labels

    def __init__(self, ranker: Ranker) -> None:
        served, settings, self._ranker = ranker.network, ranker.settings, ranker
        self._network = Network(type(served.module), served.inputs, settings, served.seed, served.device)
        inputs, labels = np.zeros((0, len(served.inputs.labels)), np.float16), np.zeros((0, 3), np.float32)
        replay = SampleQueue("number", head=np.zeros(0, _REHEARSED), inputs=inputs, labels=labels)
        super().__init__(self._network, ranker.layout.blank_impressions(0), replay)
        rate, count = settings.embedding_rate, settings.min_count
        self._embeddings = EmbeddingTrainer(ranker.embeddings, rate, count, 0.01, served.seed)
        self.tables, self._totals = [self._embeddings], np.zeros(3)

    def feature_axes(self) -> dict[str, FeatureAxis]:
        layout, rehearsed = self._ranker.layout, {"rehearsal.inputs": FeatureAxis(self._network.inputs.labels)}
        pending = sample_axes(layout.impression_keys, layout.impression_values, "batcher.pending")
        return super().feature_axes() | pending | rehearsed

    def learn(self, samples: Rows, now: int, flush: bool = False) -> None:
        """An impression whose watch may have been lost in an outage is left out."""
        super().learn(samples.take(np.flatnonzero(~samples.head["unheard"])), now, flush)

    def _learn_batch(self, batch: Rows, now: int, random: np.random.Generator) -> None:
        self._learn_fresh(batch, random)
        while self._credit >= self.settings.batch_size and len(self._replay):
            self._step(*self._rehearsed(self.settings.batch_size, random))

    def _forget(self, users: Array) -> None:
        """Their rows stay in the buffer, but as zeros, which add nothing to the loss."""
        head, inputs, labels = self._replay.live()
        theirs = np.isin(head["user"], users)
        inputs[theirs] = labels[theirs] = head["user"][theirs] = 0

    def _learn_fresh(self, batch: Rows, random: np.random.Generator) -> None:
        ranker, head = self._ranker, batch.head
        new, labels = ~head["late"], _labels(head)
        # Late rows are left out: they exist only for watches, so counting them would leak the label.
        ranker.quantiles.observe(batch.values[new], random)
        self._embeddings.admit(batch.keys[new, : ranker.layout.history[0]])
        inputs, (lookup,) = self._network.inputs(batch)
        self._update_base(labels)
        with self._precision(batch.size):
            logits = ranker.logits(inputs)
        if np.isfinite(logits).all():
            ranker.calibration.observe(logits, head["audit"] * new, head["traffic"][-1])
        # A partial batch is filled up with rehearsed samples.
        spare = min(self.settings.batch_size - batch.size, int(self._credit), len(self._replay))
        fresh = self._network.tensor(inputs), self._network.tensor(labels)
        filled = [torch.cat(pair) for pair in zip(fresh, self._rehearsed(spare, random), strict=True)]
        gradients = self._step(filled[0].requires_grad_(), filled[1])
        if gradients is None:
            labels[:] = 0
        else:
            self._embeddings.update(lookup, gradients[0])
            ranker.samples += int(np.count_nonzero(head["weight"][new]))
        if self.settings.rehearsal:
            self._remember(batch, to_host(fresh[0].half()), labels)

    def _remember(self, batch: Rows, inputs: Array, labels: Array) -> None:
        late = batch.head["late"]
        self._replay.push(batch.head[["number", "user"]][~late].astype(_REHEARSED), inputs[~late], labels[~late])
        rows = self._replay.find(batch.head["number"][late])
        np.add.at(self._replay.live()[2], rows[rows >= 0], labels[late][rows >= 0])
        self._replay.drop(len(self._replay) - self.settings.rehearsal_size)

    def _update_base(self, labels: Array) -> None:
        self._totals = self._totals * math.exp(-len(labels) / _BASE_MEMORY) + np.nan_to_num(labels.sum(axis=0))
        exposure, watched, seconds = np.maximum(self._totals, 0)
        unwatched = max(exposure - watched, 0) + 1
        per = watched + 1 if self._ranker.settings.loss == "corrected" else unwatched
        self._ranker.base[:] = np.log([(watched + 1) / unwatched, (seconds + 1) / per])

    def _rehearsed(self, size: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        self._credit -= size
        drawn = random.integers(0, max(len(self._replay), 1), size)
        inputs, labels = (self._network.tensor(column.take(drawn, axis=0)) for column in self._replay.live()[1:])
        return inputs.float(), labels

    def _step(self, inputs: Tensor, labels: Tensor) -> list[Array] | None:
        """Returns the gradient for `inputs` if they need one, or None if the batch was skipped."""
        ranker = self._ranker
        with self._precision(len(labels)):
            outputs = self.optimiser.forward(inputs)
        logits = outputs + self._network.tensor(ranker.base)
        exposure, watched, seconds = labels.T
        negatives = watched if self._ranker.settings.loss == "corrected" else exposure - watched
        loss = watch_loss(logits[:, 0], exposure, watched)
        loss = loss + TIME_SHARE * watch_time_loss(logits[:, 1], negatives, seconds)
        gradients = self.optimiser.step(loss, len(labels), [inputs] if inputs.requires_grad else [])
        if gradients is None:
            return None
        self.loss = loss.item() / len(labels)
        ranker.network.flat.lerp_(self._network.flat, max(AVERAGING, 5 / (self.optimiser.steps + 4)))
        ranker.network.set_buffers(self._network.buffers())
        return gradients
