"""Trains the towers on watches, with a sampled softmax."""

import numpy as np
from torch.nn.functional import pad

from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import Rows, SampleQueue, sample_axes
from nextwatch.core.settings import SECOND
from nextwatch.core.state import FeatureAxis, stored
from nextwatch.models.layers.embeddings import EmbeddingTrainer
from nextwatch.models.losses import MASKED, sampled_softmax
from nextwatch.models.retrieval.towers import Towers
from nextwatch.models.training import ModelTrainer

NEGATIVES = 256  # A smaller batch also takes the watches just before it as negatives.
PADDING = 32  # Candidates are padded to a multiple of this, so that the products have few shapes.
HISTORY_RATE = 4  # A history row is averaged with many others, so its learning rate is so many times an item row's.


class TowerTrainer(ModelTrainer):
    """Trains the towers with a sampled softmax over in-batch and uniform negatives, with the logQ correction.

    A batch is a run of consecutive watches, also in rehearsal, so an old watch is never compared with today's hits.
    By default rehearsal trains only the dense layers: an embedding that sees its few watches twice memorises them.
    """

    _items: EmbeddingTrainer = stored("items")
    _history: EmbeddingTrainer = stored("history")
    _tokens: EmbeddingTrainer = stored("tokens")

    def __init__(self, towers: Towers) -> None:
        empty, seed = towers.layout.blank_watches(0), towers.network.seed
        super().__init__(towers.network, empty, SampleQueue("at", **empty._asdict()))
        self._towers, self._layout = towers, towers.layout
        self._item_width = max(stop for _, stop in towers.layout.item.values())
        rate, count = self.settings.embedding_rate, self.settings.min_count
        self._items = EmbeddingTrainer(towers.items, rate, count, 0, seed)
        self._history = EmbeddingTrainer(towers.history, HISTORY_RATE * rate, count, 0.1, seed)
        self._tokens = EmbeddingTrainer(towers.tokens, rate, count, 0.1, seed)
        self.tables = self._items, self._history, self._tokens

    def feature_axes(self) -> dict[str, FeatureAxis]:
        return super().feature_axes() | sample_axes(self._layout.watch_axes, "batcher.pending", "rehearsal")

    def _learn_batch(self, batch: Rows, now: int, random: np.random.Generator) -> None:
        towers, size = self._towers, self.settings.batch_size
        self._items.admit(batch.keys[:, : self._item_width])
        self._history.admit(batch.keys[:, 0])
        self._tokens.admit(np.hstack([batch.keys[:, start:stop] for start, stop in towers.token_spans.values()]))
        towers.quantiles.observe(batch.values, random)
        self._replay.push(*batch)
        self._replay.drop(len(self._replay) - max(self.settings.rehearsal_size, size))
        watches = Rows(*self._replay.live())
        while self._credit >= size:
            self._credit -= size
            stop = watches.size - int(max(watches.size - size, 0) * random.random())
            self._step(watches, stop, min(size, stop), now, towers.settings.rehearse_embeddings)
        self.loss = self._step(watches, watches.size, batch.size, now, embeddings=True)

    def _forget(self, users: Array) -> None:
        """Their watches stay to be rehearsed, but as those of a stranger."""
        head, keys, values = self._replay.live()
        theirs = np.isin(head["user"], users)
        head["user"][theirs], keys[theirs, self._item_width : -self._item_width], values[theirs] = 0, 0, np.nan

    def _step(self, watches: Rows, stop: int, size: int, now: int, embeddings: bool) -> float:
        """Learn the `size` watches before `stop`, and train the `embeddings` too if asked. Returns the mean loss."""
        towers, batch = self._towers, watches.between(stop - size, stop)
        keys, correction, columns = self._candidates(watches.between(max(stop - max(size, NEGATIVES), 0), stop))
        targets, padding, tensor = columns[-size:], -len(keys) % PADDING, towers.network.tensor
        candidates = towers.look_up_items(np.pad(keys, ((0, padding), (0, 0))))
        inputs, (history, tokens) = towers.look_up_users(batch, np.maximum(now - batch.head["ts"], 0) / SECOND)
        items, users = (tensor(array).requires_grad_(embeddings) for array in (candidates.pooled, inputs))
        with self._precision(size):
            scores = pad(self.optimiser.forward(users), (0, 1), value=1) @ items.T
        scores.detach().view(-1)[tensor(self._already_watched(batch, keys[:, 0], targets, scores.shape[1]))] = MASKED
        correction = np.pad(correction, (0, padding), constant_values=MASKED)
        loss = sampled_softmax(scores, *map(tensor, (correction, targets, batch.head["emphasis"].copy())))
        gradients = self.optimiser.step(loss, size, [items, users] if embeddings else [])
        if gradients:
            self._items.update(candidates, gradients[0])
            self._history.update(history, gradients[1])
            self._tokens.update(tokens, gradients[1][:, history.pooled.shape[1] :])
        return self.loss if gradients is None else loss.item() / size

    def _already_watched(self, batch: Rows, candidates: Array, targets: Array, width: int) -> Array:
        """Flat indices into the scores [batch, width], of the candidates that are in each user's history.

        Those are not used as negatives, because serving leaves out what a user has watched anyway.
        """
        start, stop = self._layout.history
        places, slots = np.empty(batch.size * (stop - start), np.int64), np.zeros(16 << width.bit_length(), np.int32)
        return places[: _find_watched(batch.keys, start, stop, candidates.copy(), targets, width, slots, places)]

    def _candidates(self, watches: Rows) -> tuple[Array, Array, Array]:
        """The candidates of the softmax: the distinct items among these watches and their uniform negatives.

        Returns their keys [candidates, item keys], what to add to their scores [candidates], and the column of each
        watch's own item [watches]. The Q of the logQ correction is an item's chance to be a candidate. For a very
        popular item that is 1, so the towers learn to correct an error in its popularity, and do not inherit it.
        """
        head, negatives = watches.head, watches.between(0, max(watches.size // 2, 1))
        keys = np.vstack([negatives.keys[:, -self._item_width :], watches.keys[:, : self._item_width]])
        _, firsts, columns = np.unique(keys[:, 0], return_index=True, return_inverse=True)
        targets, emphasis = columns[negatives.size :], np.abs(head["emphasis"])
        chances = np.concatenate([negatives.head["negative_popularity"], head["popularity"]])
        popularity = np.bincount(columns, chances) / np.bincount(columns)
        # Popularity counts emphasis, but a watch is one draw whatever its emphasis.
        draws, mean_emphasis = (np.bincount(targets, weights, len(firsts)) for weights in (None, emphasis))
        mean_emphasis = np.where(draws, mean_emphasis / np.maximum(draws, 1), emphasis.mean())
        expected_draws = popularity * emphasis.sum() / mean_emphasis + negatives.size / head["catalogue"].mean()
        log_q = np.log(-np.expm1(-expected_draws))
        return keys[firsts], (self._towers.prior(popularity) - log_q).astype(np.float32), targets


@kernel
def _find_watched(
    keys: Array, start: int, stop: int, candidates: Array, targets: Array, width: int, slots: Array, places: Array
) -> int:
    """`slots` becomes a hash table from a candidate's key to its column + 1. Returns the number of `places` set."""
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
