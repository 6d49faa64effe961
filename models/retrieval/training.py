"""Trains the towers on watches, with a sampled softmax."""

import numpy as np

from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import Rows, SampleQueue, sample_axes
from nextwatch.core.settings import SECOND
from nextwatch.core.state import FeatureAxis, Role, Scope, Stateful, stored
from nextwatch.models.batching import Batcher
from nextwatch.models.layers.dense import Optimiser, mixed_precision
from nextwatch.models.layers.embeddings import EmbeddingTrainer
from nextwatch.models.losses import HIDDEN, sampled_softmax
from nextwatch.models.retrieval.towers import Towers

NEGATIVES = 256  # A smaller batch is also set against the watches just before it.
PADDING = 32  # Candidates are padded to a multiple of this, so that the products have few shapes.
HISTORY_PACE = 4  # A history row is averaged with many others, so it takes longer steps than an item row.


class TowerTrainer(Stateful):
    """A step takes a run of consecutive watches, fresh or rehearsed, and sets them against the watches of their time.

    An old watch is thus never compared with today's hits. By default it trains only the dense layers: a row that sees
    its few watches twice learns them by heart.
    """

    optimiser: Optimiser = stored("optimiser", Scope.LOCAL)
    _items: EmbeddingTrainer = stored("items")
    _history: EmbeddingTrainer = stored("history")
    _tokens: EmbeddingTrainer = stored("tokens")
    _batcher: Batcher = stored("batcher", Scope.USER, Role.STREAM)
    _memory: SampleQueue = stored("rehearsal", Scope.USER, Role.STREAM)
    _batches: int = stored("batches", Scope.LOCAL)
    _credit: float = stored("credit", Scope.LOCAL)
    loss: float = stored("loss", Scope.LOCAL)

    def __init__(self, towers: Towers, empty: Rows, seed: int) -> None:
        self._towers, self._seed = towers, seed
        settings = self._settings = towers.settings
        self.optimiser = Optimiser(towers.network, settings.learning_rate)
        self._batcher, self._memory = Batcher(empty, settings, self._forget), SampleQueue("at", **empty._asdict())
        rate, count = settings.embedding_rate, settings.min_count
        self._items = EmbeddingTrainer(towers.items, rate, count, 0, seed)
        self._history = EmbeddingTrainer(towers.history, HISTORY_PACE * rate, count, 0.1, seed)
        self._tokens = EmbeddingTrainer(towers.tokens, rate, count, 0.1, seed)
        self.tables = self._items, self._history, self._tokens
        self._batches, self._credit, self.loss = 0, 0.0, 0.0

    def feature_axes(self) -> dict[str, FeatureAxis]:
        inputs = self._towers.inputs
        return super().feature_axes() | sample_axes(
            inputs.watch_keys, inputs.watch_values, "batcher.pending", "rehearsal"
        )

    def clear_rehearsal(self) -> None:
        self._memory.drop(len(self._memory))

    def learn(self, watches: Rows, now: int, flush: bool = False) -> None:
        size = self._settings.batch_size
        for batch, due in self._batcher.batches(watches, now, flush):
            self._memory.push(*batch)
            random = np.random.default_rng([self._seed, self._batches])
            self._batches += 1
            self._admit(batch, random)
            self._memory.drop(len(self._memory) - max(self._settings.rehearsal_size, size))
            memory = Rows(*self._memory.live())
            self._credit += self._settings.rehearsal * batch.size
            while self._credit >= size:
                self._credit -= size
                stop = memory.size - int(max(memory.size - size, 0) * random.random())
                self._step(memory, stop, min(size, stop), due, self._settings.rehearse_embeddings)
            self.loss = self._step(memory, memory.size, batch.size, due, embeddings=True)

    def _forget(self, users: Array) -> None:
        """Their watches stay to be rehearsed, but as those of a stranger."""
        head, keys, values = self._memory.live()
        theirs, inputs = np.isin(head["user"], users), self._towers.inputs
        head["user"][theirs], keys[theirs, inputs.item_width : inputs.negative], values[theirs] = 0, 0, np.nan

    def _admit(self, batch: Rows, random: np.random.Generator) -> None:
        inputs = self._towers.inputs
        self._items.admit(batch.keys[:, : inputs.item_width])
        self._history.admit(batch.keys[:, 0])
        spans = (inputs.profile | inputs.traces).values()
        self._tokens.admit(np.hstack([batch.keys[:, start:stop] for start, stop in spans]))
        self._towers.quantiles.observe(batch.values, random)

    def _step(self, memory: Rows, stop: int, size: int, now: int, embeddings: bool) -> float:
        """Learn the `size` watches before `stop`. Returns their mean loss."""
        towers, batch = self._towers, memory.between(stop - size, stop)
        keys, correction, columns = self._candidates(memory.between(max(stop - max(size, NEGATIVES), 0), stop))
        targets = columns[-size:]
        padding = -len(keys) % PADDING
        items = towers.look_up_items(np.pad(keys, ((0, padding), (0, 0))))
        history, tokens, numbers = towers.look_up_users(batch, np.maximum(now - batch.head["ts"], 0) / SECOND)
        tensor = towers.network.tensor
        rows = [tensor(lookup.pooled).requires_grad_(embeddings) for lookup in (items, history, tokens)]
        with mixed_precision(self._settings.mixed_precision and size == self._settings.batch_size):
            scores = towers.user_tower(rows[1], rows[2], tensor(numbers)) @ rows[0].T
        scores.detach().view(-1)[tensor(self._watched(batch, keys[:, 0], targets, scores.shape[1]))] = HIDDEN
        correction = np.pad(correction, (0, padding), constant_values=HIDDEN)
        loss = sampled_softmax(scores, *map(tensor, (correction, targets, batch.head["emphasis"].copy())))
        gradients = self.optimiser.step(loss, size, rows if embeddings else [])
        if gradients is None:
            return self.loss
        if embeddings:
            self._items.update(items, gradients[0])
            self._history.update(history, gradients[1])
            self._tokens.update(tokens, gradients[2])
        return loss.item() / size

    def _watched(self, batch: Rows, candidates: Array, targets: Array, width: int) -> Array:
        """The places among the scores of what each user had watched. Serving leaves that out anyway."""
        start, stop = self._towers.inputs.history
        places, slots = np.empty(batch.size * (stop - start), np.int64), np.zeros(16 << width.bit_length(), np.int32)
        return places[: _find_watched(batch.keys, start, stop, candidates.copy(), targets, width, slots, places)]

    def _candidates(self, watches: Rows) -> tuple[Array, Array, Array]:
        """The distinct items among these watches and their uniformly drawn negatives, in order of key.

        Also what to add to each one's score, and the place of each watch's item. Q is the chance to be among them:
        for a hot item that is 1, so an error in its popularity is learned away and not taken over.
        """
        inputs, head = self._towers.inputs, watches.head
        negatives = watches.between(0, max(watches.size // 2, 1))
        keys = np.vstack([negatives.keys[:, inputs.negative :], watches.keys[:, : inputs.item_width]])
        _, firsts, columns = np.unique(keys[:, 0], return_index=True, return_inverse=True)
        targets, emphasis = columns[negatives.size :], np.abs(head["emphasis"])
        chances = np.concatenate([negatives.head["negative_popularity"], head["popularity"]])
        popularity = np.bincount(columns, chances) / np.bincount(columns)
        # Popularity counts emphasis, but a watch is one draw whatever its emphasis.
        draws, stress = (np.bincount(targets, weights, len(firsts)) for weights in (None, emphasis))
        stress = np.where(draws, stress / np.maximum(draws, 1), emphasis.mean())
        expected_draws = popularity * emphasis.sum() / stress + negatives.size / head["catalogue"].mean()
        log_q = np.log(-np.expm1(-expected_draws))
        prior = np.log(popularity) if self._settings.popularity_prior else 0
        return keys[firsts], (prior - log_q).astype(np.float32), targets


@kernel
def _find_watched(
    keys: Array, start: int, stop: int, candidates: Array, targets: Array, width: int, slots: Array, places: Array
) -> int:
    """`slots` becomes a sparse hash table of the candidates' columns, plus 1. Returns the number of places."""
    mask, count = len(slots) - 1, 0
    for column, key in enumerate(candidates):
        at = key & mask
        while slots[at]:
            at = (at + 1) & mask
        slots[at] = column + 1
    for i in range(len(keys)):
        for key in keys[i, start:stop]:
            at = key & mask
            while slots[at] and candidates[slots[at] - 1] != key:
                at = (at + 1) & mask
            if slots[at] and slots[at] - 1 != targets[i]:
                places[count] = i * width + slots[at] - 1
                count += 1
    return count
