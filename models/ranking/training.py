"""Trains the ranker on impressions and their late corrections."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows, SampleQueue, sample_axes
from nextwatch.core.settings import SECOND
from nextwatch.core.state import FeatureAxis, Scope, record, stored
from nextwatch.models.batching import is_busy
from nextwatch.models.layers.devices import to_host
from nextwatch.models.layers.embeddings import EmbeddingTrainer
from nextwatch.models.losses import logistic_loss, watch_time_loss
from nextwatch.models.ranking.position import PositionBias
from nextwatch.models.ranking.ranker import Ranker
from nextwatch.models.training import ModelTrainer

TIME_SHARE = 0.1  # of the loss. Watch times are far noisier than whether there was a watch.
# Quantiles of only the last minutes would let the network tell a late sample from a fresh one, as by the hour of the
# day. Since corrections only add watches, it would then learn that fresh impressions go unwatched.
QUANTILES_MEMORY = 6 * 3600 * SECOND
_BASE_MEMORY = 200_000  # samples over which the base rates are averaged
_REHEARSED = record(number=np.int64, user=np.int64)


def _action_bits(head: Array, actions: int) -> Array:
    """[samples, actions]: 1 for each action that the sample adds to what was known."""
    bits: Array = (head["acted"] & ~head["earlier_acted"])[:, None] >> np.arange(actions, dtype=np.uint32) & 1
    return bits.astype(np.float32)


def _labels(head: Array, acted: Array) -> Array:
    """[samples, 3 + 2 * actions]: weighted impressions (the exposure), watches and seconds, and two for each action.

    Those are its own exposure, which is 0 in the samples from before it was an objective, and how often it was taken.
    All losses are linear in these, so a late correction is a sample whose labels are the new ones minus the old.
    """

    def outcome(prefix: str) -> Array:
        emphasis = head[f"{prefix}emphasis"]
        return np.stack([emphasis, emphasis * head[f"{prefix}watched"], emphasis * head[f"{prefix}seconds"]], axis=1)

    of_actions = np.zeros((len(head), 2 * acted.shape[1]), np.float32)
    of_actions[:, ::2], of_actions[:, 1::2] = ~head["late"][:, None], acted
    unweighted = np.hstack([outcome("") - outcome("earlier_"), head["damping"][:, None] * of_actions])
    labels: Array = head["weight"][:, None] * unweighted
    return labels


def _matches(held: Array, wanted: Array) -> tuple[Array, Array]:
    """The rows of `held` and of `wanted` that are equal, in pairs. Delayed samples leave `held` in no order."""
    marks = np.zeros(2**16, bool)  # The numbers' low bits rule out nearly all rows in one quick pass.
    marks[wanted["number"].astype(np.uint16)] = True
    near = np.flatnonzero(marks[held["number"].astype(np.uint16)])
    rows, which = np.nonzero(held["number"][near, None] == wanted["number"])
    same = held["user"][near[rows]] == wanted["user"][which]  # A forgotten user's rows must stay blank.
    return near[rows[same]], which[same]


class RankerTrainer(ModelTrainer):
    """Trains the ranker with a logistic loss for each outcome.

    The replay buffer holds each sample's inputs [samples, width], labels and `biases` [samples, 3], which are its
    position bias and priors. So rehearsal trains only the dense layers, on the embeddings as they were before the
    sample. An embedding that has been trained on a label leaks it, and the layers would learn to trust it too much.
    """

    _embeddings: EmbeddingTrainer = stored("embeddings")
    _position: PositionBias = stored("position")
    _totals: Array = stored("totals", Scope.LOCAL)  # decayed sums of the labels
    _recent: float = stored("recent", Scope.LOCAL)  # how many samples QUANTILES_MEMORY held, at `_time`
    _time: int = stored("time", Scope.LOCAL)

    def __init__(self, ranker: Ranker) -> None:
        served, settings, self._ranker = ranker.network, ranker.settings, ranker
        self._actions = ranker.layout.actions
        self._label_names = ["exposure", "watches", "seconds", *itertools.product(self._actions, ["exposure", "taken"])]
        replay = SampleQueue(
            "number",
            head=np.zeros(0, _REHEARSED),
            inputs=np.zeros((0, len(served.inputs.labels)), np.float16),
            labels=np.zeros((0, len(self._label_names)), np.float32),
            biases=np.zeros((0, 3), np.float32),
        )
        super().__init__(served, ranker.layout.blank_impressions(0), replay)
        rate, count = settings.embedding_rate, settings.min_count
        self._embeddings = EmbeddingTrainer(ranker.embeddings, rate, count, 0.01, served.seed)
        self._position = PositionBias(ranker.layout)
        self.tables, self._totals = [self._embeddings, self._position.trainer], np.zeros(len(self._label_names))
        self._recent, self._time = 0.0, 0

    def feature_axes(self) -> dict[str, FeatureAxis]:
        own = dict.fromkeys(["rehearsal.labels", "totals"], FeatureAxis(self._label_names))
        own["rehearsal.inputs"] = FeatureAxis(self._network.inputs.labels)
        return super().feature_axes() | sample_axes(self._ranker.layout.impression_axes, "batcher.pending") | own

    def _usable(self, samples: Rows) -> Rows:
        """Leave out an impression whose watch may have been lost in an outage, and one that will come again."""
        return samples.take(np.flatnonzero(~(samples.head["unheard"] | samples.head["early"])))

    def _learn_batch(self, batch: Rows, now: int, random: np.random.Generator) -> None:
        passes = float(not is_busy(batch)) if self.settings.rehearsal is None else self.settings.rehearsal
        self._credit += passes * batch.size
        if not passes:
            self.clear_rehearsal()
        self._learn_fresh(batch, random, remember=passes > 0)
        while self._credit >= self.settings.batch_size and len(self._replay):
            self._step(*self._rehearsed(self.settings.batch_size, random))

    def _forget(self, users: Array) -> None:
        """Their rows stay in the buffer, but as zeros, which add nothing to the loss."""
        head, inputs, labels, biases = self._replay.live()
        theirs = np.isin(head["user"], users)
        inputs[theirs] = labels[theirs] = biases[theirs] = head["user"][theirs] = 0

    def _learn_fresh(self, batch: Rows, random: np.random.Generator, remember: bool) -> None:
        ranker, head = self._ranker, batch.head
        new, acted = ~head["late"], _action_bits(head, len(self._actions))
        labels = _labels(head, acted)
        # Late rows are left out: they exist only for watches, so counting them would leak the label.
        elapsed, self._time = max(int(head["at"][-1]) - self._time, 0), int(head["at"][-1])
        self._recent = self._recent * math.exp(-elapsed / QUANTILES_MEMORY) + batch.size
        ranker.quantiles.observe(batch.values[new], random, self._recent)
        self._embeddings.admit(batch.keys[new, : ranker.layout.history[0]])
        inputs, (lookup,) = self._network.inputs(batch)
        positions = self._position.look_up(batch)
        self._update_base(labels)
        biases = np.column_stack([positions.pooled, ranker.priors(batch)])
        with self._precision(batch.size):
            logits = ranker.logits(inputs, biases[:, 1:])
        if np.isfinite(logits).all():
            self._calibrate(batch, logits, acted)
        # A partial batch is filled up with rehearsed samples.
        filled = fresh = [self._network.tensor(array) for array in (inputs, labels, biases)]
        if (spare := min(self.settings.batch_size - batch.size, int(self._credit), len(self._replay))) > 0:
            filled = [torch.cat(pair) for pair in zip(fresh, self._rehearsed(spare, random), strict=True)]
        gradients = self._step(filled[0].requires_grad_(), filled[1], filled[2].requires_grad_())
        if gradients is None:
            labels[:] = 0
        else:
            self._embeddings.update(lookup, gradients[0])
            self._position.trainer.update(positions, gradients[1])
            ranker.samples += int(np.count_nonzero(head["weight"][new]))
        if remember:
            self._remember(batch, to_host(fresh[0].half()), labels, biases)

    def _calibrate(self, batch: Rows, logits: Array, acted: Array) -> None:
        ranker, head = self._ranker, batch.head
        new, weights, now = ~head["late"], head["audit"], int(head["at"][-1])
        seconds = ranker.calibration.observe(logits, weights * new, head["traffic"][-1], weights @ acted, now)
        added = np.array([new, *(head[name] - 1.0 * head[f"earlier_{name}"] for name in ("watched", "seconds"))])
        ranker.watch_time.observe(logits[:, 1], ranker.layout.durations(batch.values), added, weights, seconds, now)

    def _remember(self, batch: Rows, inputs: Array, labels: Array, biases: Array) -> None:
        late, head = batch.head["late"], batch.head[["number", "user"]].astype(_REHEARSED)
        self._replay.push(*(column[~late] for column in (head, inputs, labels, biases)))
        if late.any():
            held, _, held_labels, _ = self._replay.live()
            rows, corrections = _matches(held, head[late])
            np.add.at(held_labels, rows, labels[late][corrections])
        self._replay.drop(len(self._replay) - self._ranker.settings.rehearsal_size)

    def _update_base(self, labels: Array) -> None:
        self._totals = self._totals * math.exp(-len(labels) / _BASE_MEMORY) + np.nan_to_num(labels.sum(axis=0))
        totals = np.maximum(self._totals, 0)
        (exposure, watched, seconds), (exposures, taken) = totals[:3], totals[3:].reshape(-1, 2).T
        unwatched = max(exposure - watched, 0) + 1
        per = watched + 1 if self._ranker.settings.loss == "corrected" else unwatched
        odds = (taken + 0.1) / (np.maximum(exposures - taken, 0) + 1)
        self._ranker.base[:] = np.log([(watched + 1) / unwatched, (seconds + 1) / per, *odds])

    def _rehearsed(self, size: int, random: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        self._credit -= size
        drawn = random.integers(0, max(len(self._replay), 1), size)
        inputs, labels, biases = (self._network.tensor(one.take(drawn, axis=0)) for one in self._replay.live()[1:])
        return inputs.float(), labels, biases

    def _step(self, inputs: Tensor, labels: Tensor, biases: Tensor) -> list[Array] | None:
        """Returns the gradients for `inputs` and `biases` if they need them, or None if the batch was skipped."""
        ranker = self._ranker
        with self._precision(len(labels)):
            outputs = self.optimiser.forward(inputs)
        logits = outputs + self._network.tensor(ranker.offsets)
        exposure, watched, seconds = labels.T[:3]
        negatives = watched if self._ranker.settings.loss == "corrected" else exposure - watched
        loss = logistic_loss(logits[:, 0] + biases[:, :2].sum(dim=1), exposure, watched)
        loss = loss + TIME_SHARE * watch_time_loss(logits[:, 1] + biases[:, 2], negatives, seconds)
        if self._actions:
            loss = loss + logistic_loss(logits[:, 2:] + biases[:, :1], labels[:, 3::2], labels[:, 4::2])
        gradients = self.optimiser.step(loss, len(labels), [inputs, biases] if inputs.requires_grad else [])
        if gradients is None:
            return None
        self.loss = loss.item() / len(labels)
        self._average()
        return gradients
