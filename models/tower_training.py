"""Trains the towers on watches, with a sampled softmax."""

import numpy as np
import torch

from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import Queue, Rows
from nextwatch.core.settings import SECOND
from nextwatch.core.state import Stateful
from nextwatch.models.batching import Batcher
from nextwatch.models.dense import Optimiser, leaf
from nextwatch.models.embeddings import EmbeddingTrainer
from nextwatch.models.losses import sampled_softmax
from nextwatch.models.towers import Towers
from nextwatch.models.x import X


class TowerTrainer(Stateful):
    """A step takes a run of consecutive watches, fresh or rehearsed, and sets them against the watches of their time.

    An old watch is thus never compared with today's hits, which is why rehearsal does not drag the model backwards.
    """

    saved = ("optimiser", "_batcher", "_memory", "_items", "_history", "_tokens", "_batches", "_credit", "loss")

    def __init__(self, towers: Towers, empty: Rows, seed: int) -> None:
        self._towers, self._seed = towers, seed
        settings = self._settings = towers.settings
        self.optimiser = Optimiser(towers.network, settings.learning_rate, X("twd", 0.0))
        self._batcher, self._memory = Batcher(empty, settings), Queue(*empty)
        rate, count = settings.embedding_rate, settings.min_count
        self._items = EmbeddingTrainer(towers.items, rate, count, 0, seed, X("ifloor", 0.01))
        self._history = EmbeddingTrainer(
            towers.history, X("hrate", rate), count, X("hspread", 0.1), seed, X("hfloor", 0.01)
        )
        self._tokens = EmbeddingTrainer(
            towers.tokens, X("trate", rate), count, X("tspread", 0.1), seed, X("tfloor", 0.01)
        )
        self._batches, self._credit, self.loss = 0, 0.0, 0.0

    def learn(self, watches: Rows, now: int, flush: bool = False) -> None:
        size = self._settings.batch_size
        for batch, due in self._batcher.batches(watches, now, flush):
            random = np.random.default_rng([self._seed, self._batches])
            self._batches += 1
            self._admit(batch, random)
            self._memory.push(*batch)
            self._memory.drop(len(self._memory) - max(self._settings.rehearsal_size, size))
            memory = Rows(*self._memory.live())
            self._credit += self._settings.rehearsal * batch.size
            while self._credit >= size:
                self._credit -= size
                span = max(memory.size - size, 0)
                stop = memory.size - int(span * random.random() ** X("skew", 1))
                self._step(memory, stop, min(size, stop), due, True)
            self.loss = self._step(memory, memory.size, batch.size, due)

    def _admit(self, batch: Rows, random: np.random.Generator) -> None:
        inputs = self._towers.inputs
        self._items.admit(batch.keys[:, : inputs.item[-1][1]])
        self._history.admit(batch.keys[:, 0])
        self._tokens.admit(np.hstack([batch.keys[:, start:stop] for start, stop in (*inputs.profile, *inputs.traces)]))
        self._towers.quantiles.observe(batch.values, random)

    def _step(self, memory: Rows, stop: int, size: int, now: int, old: bool = False) -> float:
        """Learn the `size` watches before `stop`. Returns their mean loss."""
        towers, batch = self._towers, memory.between(stop - size, stop)
        keys, correction, columns = self._candidates(
            memory.between(max(stop - X("neg", self._settings.batch_size), 0), stop)
        )
        targets = columns[-size:]
        items = towers.look_up_items(keys)
        history, tokens, numbers = towers.look_up_users(batch, np.maximum(now - batch.head["ts"], 0) / SECOND)
        leaves = leaf(items.pooled), leaf(history.pooled), leaf(tokens.pooled)
        drop = X("drop", 0.0)
        h = torch.nn.functional.dropout(leaves[1], drop) if drop else leaves[1]
        t = torch.nn.functional.dropout(leaves[2], drop) if drop else leaves[2]
        users = towers.user_tower(h, t, torch.from_numpy(numbers))
        scores = users @ leaves[0].T
        corrections = np.tile(correction, (size, 1))
        if X("mask", 1):
            _hide_watched(batch.keys, *towers.inputs.history, keys[:, 0].copy(), targets, corrections)
        loss = sampled_softmax(scores, *map(torch.from_numpy, (corrections, targets, batch.head["emphasis"].copy())))
        if X("l2", 0.0):
            loss = loss + X("l2", 0.0) * leaves[0][torch.from_numpy(targets)].square().sum()
        if X("ul2", 0.0):
            loss = loss + X("ul2", 0.0) * users[:, :-1].square().sum()
        keep = self._towers.network.flat.clone() if old and X("nodense", 0) else None
        gradients = self.optimiser.step(loss, size, leaves)
        if keep is not None:
            self._towers.network.flat.copy_(keep)
        if old and gradients:
            gradients = [g * np.float32(X(n, X("rs", 1.0))) for g, n in zip(gradients, ("ri", "rh", "rt"))]
        if gradients is None:
            return self.loss
        self._items.update(items, gradients[0])
        self._history.update(history, gradients[1])
        self._tokens.update(tokens, gradients[2])
        return loss.item() / size

    def _candidates(self, watches: Rows) -> tuple[Array, Array, Array]:
        """The distinct items among these watches and their uniformly drawn rivals, in order of key.

        Also each one's log importance weight, and the place of each watch's item.
        """
        inputs, head = self._towers.inputs, watches.head
        rivals = watches.between(0, max(watches.size // X("rivals", 2), 1))
        keys = np.vstack([rivals.keys[:, inputs.rival :], watches.keys[:, : inputs.item[-1][1]]])
        popularity = np.concatenate([rivals.head["rival_popularity"], head["popularity"]])
        frequency = np.concatenate([rivals.head["rival_popularity"], head["frequency"]])
        if X("q", 1):
            frequency = popularity
        draws = np.concatenate([np.ones(rivals.size), head["emphasis"]])
        expected_draws = frequency * head["emphasis"].sum() + rivals.size / head["catalogue"].mean()
        weights = draws / expected_draws * (popularity if self._settings.popularity_prior else 1)
        if X("pure", 0):
            weights = draws.copy()
            weights[: rivals.size] = X("pure", 0)
        _, firsts, columns = np.unique(keys[:, 0], return_index=True, return_inverse=True)
        return keys[firsts], np.log(np.bincount(columns, weights)).astype(np.float32), columns[rivals.size :]


@kernel
def _hide_watched(keys: Array, start: int, stop: int, candidates: Array, targets: Array, corrections: Array) -> None:
    """Serving leaves out what a user has watched, so the towers need not learn to."""
    for i in range(len(keys)):
        for key in keys[i, start:stop]:
            if key:
                column = np.searchsorted(candidates, key)
                if column < len(candidates) and candidates[column] == key and column != targets[i]:
                    corrections[i, column] = -1e4
