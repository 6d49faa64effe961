"""The candidates of the towers' sampled softmax."""

import numpy as np

from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import Rows
from nextwatch.models.retrieval.towers import Towers
from nextwatch.models.settings import Span


def candidates_of(watches: Rows, towers: Towers) -> tuple[Array, Array, Array]:
    """The candidates of the softmax: the distinct items among these watches and their uniform negatives.

    Returns their keys [candidates, item keys], what to add to their scores [candidates], and the column of each
    watch's own item [watches]. The Q of the logQ correction is an item's chance to be a candidate. For a very
    popular item that is 1, so the towers learn to correct an error in its popularity, and do not inherit it.
    """
    head, negatives = watches.head, watches.between(0, max(watches.size // 2, 1))
    keys = np.vstack([negatives.keys[:, -towers.item_width :], watches.keys[:, : towers.item_width]])
    _, firsts, columns = np.unique(keys[:, 0], return_index=True, return_inverse=True)
    targets, emphasis = columns[negatives.size :], np.abs(head["emphasis"])
    chances = np.concatenate([negatives.head["negative_popularity"], head["popularity"]])
    popularity = np.bincount(columns, chances) / np.bincount(columns)
    # Popularity counts emphasis, but a watch is one draw whatever its emphasis.
    draws, mean_emphasis = (np.bincount(targets, weights, len(firsts)) for weights in (None, emphasis))
    mean_emphasis = np.where(draws, mean_emphasis / np.maximum(draws, 1), emphasis.mean())
    expected_draws = popularity * emphasis.sum() / mean_emphasis + negatives.size / head["catalogue"].mean()
    log_q = np.log(-np.expm1(-expected_draws))
    return keys[firsts], (towers.prior(popularity) - log_q).astype(np.float32), targets


def already_watched(batch: Rows, history: Span, candidates: Array, targets: Array, width: int) -> Array:
    """Flat indices into the scores [batch, width], of the candidates that are in each user's history.

    Those are not used as negatives, because serving leaves out what a user has watched anyway.
    """
    start, stop = history
    places, slots = np.empty(batch.size * (stop - start), np.int64), np.zeros(16 << width.bit_length(), np.int32)
    return places[: _find_watched(batch.keys, start, stop, candidates.copy(), targets, width, slots, places)]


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
