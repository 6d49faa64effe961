"""Trains the ranker on impressions and their late corrections."""

import math

import numpy as np
import torch
from torch import Tensor

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows, SampleQueue, sample_axes
from nextwatch.core.state import FeatureAxis, Role, Scope, Stateful, record, stored
from nextwatch.models.batching import Batcher
from nextwatch.models.layers.dense import Network, Optimiser, mixed_precision, to_host
from nextwatch.models.layers.embeddings import EmbeddingTrainer
from nextwatch.models.losses import watch_loss, watch_time_loss
from nextwatch.models.ranking.ranker import Ranker
from nextwatch.models.settings import RankerSettings

TIME_SHARE = 0.1  # of the loss. Watch times are far noisier than whether there was a watch.
AVERAGING = 0.005
_BASE_MEMORY = 200_000
_REHEARSED = record(number=np.int64, user=np.int64)


def _labels(head: Array) -> Array:
    """Exposure, watches and seconds. Both losses are linear in these, so a correction is new less old."""

    def outcome(prefix: str) -> Array:
        emphasis = head[f"{prefix}emphasis"]
        return np.stack([emphasis, emphasis * head[f"{prefix}watched"], emphasis * head[f"{prefix}seconds"]], axis=1)

    labels: Array = head["weight"][:, None] * (outcome("") - outcome("earlier_"))
    return labels


class RankerTrainer(Stateful):
    """Rehearsal trains only the dense layers, on the embeddings as they were before they had seen the sample.

    Embeddings that have seen a label betray it, and the layers would learn to trust them too much.
    The served network is a running average of the trained one.
    """

    optimiser: Optimiser = stored("optimiser", Scope.LOCAL)
    _network: Network = stored("network", Scope.SHARED)
    _embeddings: EmbeddingTrainer = stored("embeddings")
    _totals: Array = stored("totals", Scope.LOCAL)
    _batcher: Batcher = stored("batcher", Scope.USER, Role.STREAM)
    _memory: SampleQueue = stored("rehearsal", Scope.USER, Role.STREAM)
    _batches: int = stored("batches", Scope.LOCAL)
    _credit: float = stored("credit", Scope.LOCAL)
    loss: float = stored("loss", Scope.LOCAL)

    def __init__(self, ranker: Ranker, empty: Rows, seed: int) -> None:
        self._ranker, self._seed = ranker, seed
        self._settings: RankerSettings = ranker.settings
        self._network = ranker.new_network(seed)
        self.optimiser = Optimiser(self._network, self._settings.learning_rate)
        self._batcher = Batcher(empty, self._settings, self._forget)
        rate, count = self._settings.embedding_rate, self._settings.min_count
        self._embeddings = EmbeddingTrainer(ranker.embeddings, rate, count, 0.01, seed)
        self.tables = (self._embeddings,)
        inputs = np.zeros((0, len(ranker.input_labels)), np.float16)
        self._memory = SampleQueue(
            "number", head=np.zeros(0, _REHEARSED), inputs=inputs, labels=np.zeros((0, 3), np.float32)
        )
        self._totals = np.zeros(3)
        self._batches, self._credit, self.loss = 0, 0.0, 0.0

    def feature_axes(self) -> dict[str, FeatureAxis]:
        inputs, rehearsed = self._ranker.inputs, {"rehearsal.inputs": FeatureAxis(self._ranker.input_labels)}
        return (
            super().feature_axes()
            | sample_axes(inputs.impression_keys, inputs.impression_values, "batcher.pending")
            | rehearsed
        )

    def clear_rehearsal(self) -> None:
        self._memory.drop(len(self._memory))

    def learn(self, impressions: Rows, now: int, flush: bool = False) -> None:
        size = self._settings.batch_size
        heard = impressions.take(np.flatnonzero(~impressions.head["unheard"]))
        for batch, _ in self._batcher.batches(heard, now, flush):
            random = np.random.default_rng([self._seed, self._batches])
            self._batches += 1
            self._credit += self._settings.rehearsal * batch.size
            self._learn_fresh(batch, random)
            while self._credit >= size and len(self._memory):
                self._step(*self._rehearsed(size, random))

    def _forget(self, users: Array) -> None:
        """With labels of zero, their rows teach nothing more."""
        head, inputs, labels = self._memory.live()
        theirs = np.isin(head["user"], users)
        inputs[theirs] = labels[theirs] = head["user"][theirs] = 0

    def _learn_fresh(self, batch: Rows, random: np.random.Generator) -> None:
        ranker, head = self._ranker, batch.head
        new, labels = ~head["late"], _labels(head)
        # Late rows and rows drawn only for calibration would tell the inputs something of the labels.
        ranker.quantiles.observe(batch.values[new], random)
        self._embeddings.admit(batch.keys[new, : ranker.inputs.history[0]])
        lookup, inputs = ranker.look_up(batch)
        self._follow_base(labels)
        with self._precision(batch.size):
            logits = ranker.logits(inputs)
        if np.isfinite(logits).all():
            ranker.calibration.observe(logits, head["audit"] * new, head["traffic"][-1])
        spare = min(self._settings.batch_size - batch.size, int(self._credit), len(self._memory))
        fresh = self._network.tensor(inputs), self._network.tensor(labels)
        topped_up = [torch.cat(pair) for pair in zip(fresh, self._rehearsed(spare, random), strict=True)]
        gradients = self._step(topped_up[0].requires_grad_(), topped_up[1])
        if gradients is None:
            labels[:] = 0
        else:
            self._embeddings.update(lookup, gradients[0][: batch.size, : lookup.pooled.shape[1]])
            ranker.samples += int(np.count_nonzero(head["weight"][new]))
        if self._settings.rehearsal:
            self._remember(batch, to_host(fresh[0].half()), labels)

    def _precision(self, size: int) -> torch.autocast:
        return mixed_precision(self._settings.mixed_precision and size == self._settings.batch_size)

    def _remember(self, batch: Rows, inputs: Array, labels: Array) -> None:
        late = batch.head["late"]
        self._memory.push(batch.head[["number", "user"]][~late].astype(_REHEARSED), inputs[~late], labels[~late])
        rows = self._memory.find(batch.head["number"][late])
        np.add.at(self._memory.live()[2], rows[rows >= 0], labels[late][rows >= 0])
        self._memory.drop(len(self._memory) - self._settings.rehearsal_size)

    def _follow_base(self, labels: Array) -> None:
        self._totals = self._totals * math.exp(-len(labels) / _BASE_MEMORY) + np.nan_to_num(labels.sum(axis=0))
        exposure, watched, seconds = np.maximum(self._totals, 0)
        unwatched = max(exposure - watched, 0) + 1
        per = watched + 1 if self._settings.loss == "corrected" else unwatched
        self._ranker.base[:] = np.log([(watched + 1) / unwatched, (seconds + 1) / per])

    def _rehearsed(self, size: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        self._credit -= size
        drawn = random.integers(0, max(len(self._memory), 1), size)
        inputs, labels = (self._network.tensor(column.take(drawn, axis=0)) for column in self._memory.live()[1:])
        return inputs.float(), labels

    def _step(self, inputs: Tensor, labels: Tensor) -> list[Array] | None:
        """Returns the gradient for `inputs` if they need one, or None if the batch was skipped."""
        ranker = self._ranker
        with self._precision(len(labels)):
            outputs = self._network(inputs)
        logits = outputs + self._network.tensor(ranker.base)
        exposure, watched, seconds = labels.T
        negatives = watched if self._settings.loss == "corrected" else exposure - watched
        loss = watch_loss(logits[:, 0], exposure, watched) + TIME_SHARE * watch_time_loss(
            logits[:, 1], negatives, seconds
        )
        gradients = self.optimiser.step(loss, len(labels), [inputs] if inputs.requires_grad else [])
        if gradients is None:
            return None
        self.loss = loss.item() / len(labels)
        ranker.network.flat.lerp_(self._network.flat, max(AVERAGING, 5 / (self.optimiser.steps + 4)))
        return gradients
