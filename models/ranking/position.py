"""The bias of an impression's position, which is learned apart from the item, as in Zhao et al. 2019."""

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import Rows
from nextwatch.core.state import Stateful, stored
from nextwatch.models.layers.embeddings import Embeddings, EmbeddingTrainer, Lookup, bags
from nextwatch.models.settings import Layout

_CROSSED = ("scene", "device")  # They have page layouts of their own.
_BAGS = bags([(n, n + 1) for n in range(1 + len(_CROSSED))], summed=True)
_RATE, _BUDGET = 0.1, 2**22


class PositionBias(Stateful):
    """A linear model of the position, alone and crossed with the scene and the device.

    Training adds it to the logits of a watch and of each action, so the ranker need not explain why the top of a page
    is watched more. Serving leaves it out. An impression with no position has a bias of 0.
    """

    _weights: Embeddings = stored("weights")
    trainer: EmbeddingTrainer = stored("trainer")

    def __init__(self, layout: Layout) -> None:
        self._slots = np.array([layout.profile[name][0] for name in _CROSSED])
        self._weights = Embeddings(1, _BUDGET)
        self.trainer = EmbeddingTrainer(self._weights, _RATE, min_count=1, spread=0, seed=0)

    def look_up(self, samples: Rows) -> Lookup:
        """The biases are its `pooled` [samples, 1]."""
        keys = np.zeros((samples.size, len(_BAGS)), np.int64)
        _cross(samples.head, samples.keys, self._slots, keys)
        self.trainer.admit(keys)
        return self._weights.pool(keys, _BAGS)


@kernel
def _cross(heads: Array, features: Array, slots: Array, keys: Array) -> None:
    for i, head in enumerate(heads):
        if head.position:
            keys[i, 0] = mix(head.position, 0)
            for n, slot in enumerate(slots):
                keys[i, 1 + n] = mix(head.position, features[i, slot]) if features[i, slot] else 0
