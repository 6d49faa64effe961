"""Trains the ranker on impressions and their late corrections."""

import math
from collections.abc import Callable

import numpy as np
import torch

from nextwatch.core.jit import Array
from nextwatch.core.rows import Queue, Rows
from nextwatch.core.state import Stateful
from nextwatch.models.batching import Batcher
from nextwatch.models.dense import Optimiser, leaf
from nextwatch.models.embeddings import EmbeddingTrainer
from nextwatch.models.losses import watch_loss, watch_time_loss
from nextwatch.models.ranker import Ranker
from nextwatch.models.settings import RankerSettings
from nextwatch.models.x import X

_EXPOSURE, _WATCHED, _SECONDS = range(3)
_BASE_MEMORY = 200_000

Observer = Callable[[Array, Array, Array], None]
"""Gets the heads of a batch, and the watch chances and seconds predicted before it was learned."""


def _labels(head: Array, weight: Array, emphasised: bool) -> Array:
    """Exposure, watches and seconds. Both losses are linear in these, so a correction is new less old."""

    def outcome(prefix: str, counts: Array | bool) -> Array:
        emphasis = head[f"{prefix}emphasis"] if emphasised else np.ones(len(head), np.float32) * counts
        return np.stack([emphasis, emphasis * head[f"{prefix}watched"], emphasis * head[f"{prefix}seconds"]], axis=1)

    labels: Array = weight[:, None] * (outcome("", True) - outcome("earlier_", head["late"]))
    return labels


class RankerTrainer(Stateful):
    """Rehearsal trains only the dense layers, on the embeddings as they were before they had seen the sample.

    Embeddings that have seen a label betray it, and the layers would learn to trust them too much.
    The served network is a running average of the trained one.
    """

    saved = ("optimiser", "_network", "_batcher", "_memory", "_embeddings", "_totals", "_batches", "_credit", "loss")

    def __init__(self, ranker: Ranker, empty: Rows, seed: int, observer: Observer | None = None) -> None:
        self._ranker, self._seed, self._observer = ranker, seed, observer
        self._settings: RankerSettings = ranker.settings
        self._network = ranker.new_network(seed)
        self.optimiser = Optimiser(self._network, self._settings.learning_rate, X("rwd", 0.0))
        self._batcher = Batcher(empty, self._settings)
        rate, count = self._settings.embedding_rate, self._settings.min_count
        self._embeddings = EmbeddingTrainer(ranker.embeddings, rate, count, X("rspread", 0.01), seed, X("rfloor", 0.01))
        # Row n holds the sample whose `kept` is n, so that a late correction finds it.
        self._memory = Queue(
            np.zeros((0, ranker.embedded_width), np.float16), empty.values, np.zeros((0, 3), np.float32)
        )
        self._totals = np.zeros(3)
        self._batches, self._credit, self.loss = 0, 0.0, 0.0

    def learn(self, impressions: Rows, now: int, flush: bool = False) -> None:
        size = self._settings.batch_size
        for batch, _ in self._batcher.batches(impressions, now, flush):
            random = np.random.default_rng([self._seed, self._batches])
            self._batches += 1
            self._credit += self._settings.rehearsal * batch.size
            self._learn_fresh(batch, random)
            while self._credit >= size and len(self._memory):
                self._step(*self._rehearsed(size, random))

    def _learn_fresh(self, batch: Rows, random: np.random.Generator) -> None:
        ranker, head = self._ranker, batch.head
        new, labels = ~head["late"], _labels(head, head["weight"], emphasised=True)
        # Late rows and rows drawn only for calibration would tell the inputs something of the labels.
        ranker.quantiles.observe(batch.values[new], random)
        self._embeddings.admit(batch.keys[new, : ranker.inputs.history[0]])
        lookup, numbers = ranker.look_up(batch.keys), ranker.numbers(batch.values)
        self._follow_base(labels)
        logits = ranker.logits(lookup.pooled, numbers)
        if np.isfinite(logits).all():
            if self._observer:
                self._observer(head, *ranker.calibrated(logits))
            ranker.calibration.observe(logits, *_labels(head, head["audit"], emphasised=False).T)
        fresh = lookup.pooled, numbers, labels
        top_up = self._rehearsed(
            min(self._settings.batch_size - batch.size, int(self._credit), len(self._memory)), random
        )
        gradient = self._step(*map(np.vstack, zip(fresh, top_up, strict=True)))
        if gradient is None:
            labels[:] = 0
        else:
            self._embeddings.update(lookup, gradient[: batch.size])
            ranker.samples += int(np.count_nonzero(head["weight"][new]))
        self._memory.push(
            lookup.pooled[new].astype(np.float16), np.nan_to_num(batch.values[new], nan=np.nan), labels[new]
        )
        corrected = head["kept"][~new] - self._memory.first
        np.add.at(self._memory.live()[2], corrected[corrected >= 0], labels[~new][corrected >= 0])
        self._memory.drop(len(self._memory) - self._settings.rehearsal_size)

    def _follow_base(self, labels: Array) -> None:
        self._totals = self._totals * math.exp(-len(labels) / _BASE_MEMORY) + np.nan_to_num(labels.sum(axis=0))
        exposure, watched, seconds = np.maximum(self._totals, 0)
        unwatched = max(exposure - watched, 0) + 1
        self._ranker.base[:] = np.log([(watched + 1) / unwatched, (seconds + 1) / (exposure + 1)])

    def _rehearsed(self, size: int, random: np.random.Generator) -> tuple[Array, Array, Array]:
        self._credit -= size
        drawn = random.integers(0, max(len(self._memory), 1), size)
        embedded, values, labels = (column.take(drawn, axis=0) for column in self._memory.live())
        return torch.from_numpy(embedded).float().numpy(), self._ranker.numbers(values), labels

    def _step(self, embedded: Array, numbers: Array, labels: Array) -> Array | None:
        """Returns the gradient for `embedded`, or None if the batch was skipped."""
        ranker, inputs = self._ranker, leaf(embedded)
        x = torch.cat([inputs, torch.from_numpy(numbers)], dim=1)
        if X("rdrop", 0.0):
            x = torch.nn.functional.dropout(x, X("rdrop", 0.0))
        logits = self._network(x) + torch.from_numpy(ranker.base)
        if X("fac", 3):
            lp = torch.nn.functional.logsigmoid(logits[:, 0]) - torch.nn.functional.logsigmoid(
                torch.tensor(ranker.base[0])
            )
            logits = torch.stack([logits[:, 0], logits[:, 1] + (lp.detach() if X("fac", 3) == 1 else lp)], 1)
        exposure, watched, seconds = torch.from_numpy(labels).T
        time_exposure = exposure - watched if self._settings.loss == "paper" else exposure
        loss = watch_loss(logits[:, 0], exposure, watched)
        if X("fac", 3) == 3:
            z = logits[:, 1] - lp - torch.nn.functional.logsigmoid(torch.tensor(ranker.base[0]))
            loss = loss + X("tw", 0.3) * watch_time_loss(z, watched, seconds)
            loss = loss + X("shrink", 0.0) * (exposure.abs() * (z - ranker.base[1] + torch.nn.functional.logsigmoid(torch.tensor(ranker.base[0]))).square()).sum()
        else:
            loss = loss + X("tw", 0.3) * watch_time_loss(logits[:, 1], time_exposure, seconds)
        gradients = self.optimiser.step(loss, len(labels), [inputs])
        if gradients is None:
            return None
        self.loss = loss.item() / len(labels)
        ranker.network.flat.lerp_(self._network.flat, max(X("ema", 0.005), 5 / (self.optimiser.steps + 4)))
        return gradients[0]
