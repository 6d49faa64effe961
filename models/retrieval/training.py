"""Trains the towers on watches, with a sampled softmax."""

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows, SampleQueue, sample_axes
from nextwatch.core.settings import SECOND
from nextwatch.core.state import FeatureAxis, Scope, stored
from nextwatch.models.batching import is_busy
from nextwatch.models.layers.embeddings import EmbeddingTrainer, Lookup
from nextwatch.models.layers.optimiser import Gradients
from nextwatch.models.losses import MASKED, sampled_softmax
from nextwatch.models.retrieval.candidates import already_watched, candidates_of
from nextwatch.models.retrieval.pacing import Pacer
from nextwatch.models.retrieval.towers import Towers
from nextwatch.models.training import ModelTrainer

NEGATIVES = 256  # A smaller batch also takes the watches just before it as negatives.
PADDING = 32  # Candidates are padded to a multiple of this, so that the products have few shapes.
HISTORY_RATE = 4  # A history row is averaged with many others, so its learning rate is so many times an item row's.
ADAGRAD_DECAY = 0.99998  # Near 1, so that the rows of popular items settle over many passes.
RECENCY = 1.3  # Older watches have been rehearsed more often already. Above 1, the draws lean towards newer ones.
AT_ONCE = 2  # So many rehearsal steps take their gradients at the same weights, and so can run in parallel.
MAX_LAG = 1800 * SECOND  # of the served average. A quiet stream has few steps, and it would be hours behind.
# What keeps rehearsal from memorising. New watches are learned without any of it.
KEY_DROPOUT, DROPOUT, WEIGHT_DECAY = 0.25, 0.2, 0.3
CANDIDATE_L2, SCALE_L2, POOL_L2, TOKEN_L2 = 0.03, 0.005, 0.5, 0.03  # on the rows of each kind of lookup


class _Run(NamedTuple):
    """The `size` consecutive watches before `stop`."""

    stop: int
    size: int
    passes: float  # how often watches are being rehearsed; 0 if these are new
    random: np.random.Generator


class _RowGradients(NamedTuple):
    table: EmbeddingTrainer
    penalty: float
    lookup: Lookup
    gradient: Array


class _Step(NamedTuple):
    run: _Run
    gradients: Gradients
    rows: list[_RowGradients]
    gain: float  # see `Pacer`


class TowerTrainer(ModelTrainer):
    """Trains the towers with a sampled softmax over in-batch and uniform negatives, with the logQ correction.

    A batch is a run of consecutive watches, also in rehearsal, so an old watch is never compared with today's hits.
    """

    _items: EmbeddingTrainer = stored("items")
    _history: EmbeddingTrainer = stored("history")
    _tokens: EmbeddingTrainer = stored("tokens")
    _pacer: Pacer = stored("pacer", Scope.LOCAL)

    def __init__(self, towers: Towers) -> None:
        empty, seed = towers.layout.blank_watches(0), towers.network.seed
        super().__init__(towers.network, empty, SampleQueue("at", **empty._asdict()))
        self._towers, self._layout, self._pacer = towers, towers.layout, Pacer(towers.settings)
        rate, count = self.settings.embedding_rate, self.settings.min_count
        self._items = EmbeddingTrainer(towers.items, rate, count, 0, seed, ADAGRAD_DECAY)
        self._history = EmbeddingTrainer(towers.history, HISTORY_RATE * rate, count, 0.1, seed, ADAGRAD_DECAY)
        self._tokens = EmbeddingTrainer(towers.tokens, rate, count, 0.1, seed, ADAGRAD_DECAY)
        self.tables = self._items, self._history, self._tokens
        self._map: Callable[..., Iterator[_Step]] = map

    @contextlib.contextmanager
    def second_thread(self) -> Iterator[None]:
        """Meanwhile, another thread shares the rehearsal. The results are the same."""
        with ThreadPoolExecutor(1, "rehearsal", torch.set_num_threads, (1,)) as pool:
            self._map = pool.map
            try:
                yield
            finally:
                self._map = map

    def feature_axes(self) -> dict[str, FeatureAxis]:
        return super().feature_axes() | sample_axes(self._layout.watch_axes, "batcher.pending", "rehearsal")

    def _learn_batch(self, batch: Rows, now: int, random: np.random.Generator) -> None:
        towers, size = self._towers, self.settings.batch_size
        self._items.admit(batch.keys[:, : towers.item_width])
        self._history.admit(batch.keys[:, 0])
        self._tokens.admit(np.hstack([batch.keys[:, start:stop] for start, stop in towers.token_spans.values()]))
        towers.quantiles.observe(batch.values, random)
        passes, held = self._pacer.passes(batch.size, now, is_busy(batch)), len(self._replay)
        self._replay.push(*batch)
        self._replay.drop(len(self._replay) - max(self._pacer.buffer_size(held, passes), size, NEGATIVES))

        watches = Rows(*self._replay.live())
        steps, self._credit = divmod(self._credit + passes * batch.size, size)
        ages = (max(watches.size - size, 0) * random.random(int(steps)) ** RECENCY).astype(np.int64)
        run_size = min(size, watches.size)
        runs = [_Run(watches.size - age, run_size, passes, *random.spawn(1)) for age in ages.tolist()]
        if runs:
            self._pacer.observe_drift(watches, watches.between(runs[0].stop - run_size, runs[0].stop))
        backward = partial(self._backward, watches, now)
        # A user's module may change its own buffers as it runs.
        for first, *others in batched(runs, 1 if self.settings.module else AT_ONCE, strict=False):
            elsewhere = self._map(backward, others)
            for step in [backward(first), *elsewhere]:
                self._apply(step)
        self._apply(backward(_Run(watches.size, batch.size, 0, random)))
        self._average(-math.expm1(min(batch.head["at"][0] - now, 0) / MAX_LAG))

    def _forget(self, users: Array) -> None:
        """Their watches stay to be rehearsed, but as those of a stranger."""
        (head, keys, values), width = self._replay.live(), self._towers.item_width
        theirs = np.isin(head["user"], users)
        head["user"][theirs], keys[theirs, width:-width], values[theirs] = 0, 0, np.nan

    def _backward(self, watches: Rows, now: int, run: _Run) -> _Step:
        """The gradients of one run. It changes nothing, so several threads may call it at once."""
        towers, tensor, (stop, size, passes, _) = self._towers, self._network.tensor, run
        batch, embeddings = watches.between(stop - size, stop), not passes or self._pacer.trains_embeddings(passes)
        keys, correction, columns = candidates_of(watches.between(max(stop - max(size, NEGATIVES), 0), stop), towers)
        targets, padding, emphasis = columns[-size:], -len(keys) % PADDING, batch.head["emphasis"].copy()
        popularity_loss = emphasis @ (np.logaddexp.reduce(correction) - correction[targets])
        candidates = towers.look_up_items(np.pad(keys, ((0, padding), (0, 0))))
        inputs, lookups, kept = self._inputs(batch, now, run)
        items, users = (tensor(array).requires_grad_(embeddings) for array in (candidates.pooled, inputs))
        with self._precision(size):
            scores = pad(self.optimiser.forward(users), (0, 1), value=1) @ items.T
        watched = already_watched(batch, towers.watched_span, keys[:, 0], targets, scores.shape[1])
        scores.detach().view(-1)[tensor(watched)] = MASKED
        correction = np.pad(correction, (0, padding), constant_values=MASKED)
        loss = sampled_softmax(scores, *map(tensor, (correction, targets, emphasis)))
        gradients = self.optimiser.gradients(loss, size, [items, users] if embeddings else [])
        gain = float((popularity_loss - gradients.loss * size) / np.abs(emphasis).sum())
        if not embeddings:
            return _Step(run, gradients, [], gain)
        of_items, of_users = gradients.of_inputs
        of_users[:, : kept.shape[1]] *= kept
        parts = np.hsplit(of_users, np.cumsum([lookup.pooled.shape[1] for lookup in lookups]))[:-1]
        rows = map(_RowGradients, self.tables, (SCALE_L2, POOL_L2, TOKEN_L2), lookups, parts, strict=True)
        return _Step(run, gradients, [_RowGradients(self._items, CANDIDATE_L2, candidates, of_items), *rows], gain)

    def _inputs(self, batch: Rows, now: int, run: _Run) -> tuple[Array, list[Lookup], Array]:
        """The user tower's inputs and lookups, and what dropout multiplied the first inputs by.

        In rehearsal, it drops whole keys from the user's lists, and then single numbers of the pooled items.
        """
        ages = np.maximum(now - batch.head["ts"], 0) / SECOND
        if not run.passes:
            return *self._towers.look_up_users(batch, ages), np.ones((1, 0), np.float32)
        keys = batch.keys.copy()
        lists = keys[:, self._layout.history[0] :]
        lists *= _kept(run.random, lists.shape, KEY_DROPOUT)
        inputs, (scales, pools, tokens) = self._towers.look_up_users(batch._replace(keys=keys), ages)
        pooled = inputs[:, : scales.pooled.shape[1] + pools.pooled.shape[1]]
        kept = _kept(run.random, pooled.shape, DROPOUT) * np.float32(1 / (1 - DROPOUT))
        pooled *= kept
        return inputs, [scales, pools, tokens], kept

    def _apply(self, step: _Step) -> None:
        rehearsed = step.run.passes > 0
        # Adam would take a full step on the noisy gradient of a quiet stream's few watches.
        share = math.sqrt(step.run.size / self.settings.batch_size)
        if self.optimiser.apply(step.gradients, share, WEIGHT_DECAY * rehearsed):
            self._average()
            self._pacer.observe_gain(step.gain, step.run.size, step.run.passes)
            self.loss = self.loss if rehearsed else step.gradients.loss
            for table, penalty, lookup, gradient in step.rows:
                table.update(lookup, gradient, penalty * rehearsed)


def _kept(random: np.random.Generator, shape: tuple[int, ...], dropout: float) -> Array:
    """Bytes are far quicker to draw than floats."""
    return np.frombuffer(random.bytes(math.prod(shape)), np.uint8).reshape(shape) >= round(256 * dropout)
