"""The retrieval towers. An item's score is user . item, which is its log lift over popularity.

An item vector is its own row plus the rows of its attributes, so an item without a row is its cluster.
The last element of every user vector is 1, which makes the last element of an item vector a bias.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.state import Role, Scope, Stateful, stored
from nextwatch.models.layers.dense import Network, labels, threads_for, to_host
from nextwatch.models.layers.embeddings import Embeddings, Lookup, bags
from nextwatch.models.layers.quantiles import FORMS, Quantiles
from nextwatch.models.settings import Inputs, RetrievalSettings

_AGE_SCALES = np.array([600, 3600, 6 * 3600, 86400, 7 * 86400], np.float32)


class UserInputs(NamedTuple):
    history: Lookup
    tokens: Lookup
    numbers: Array


class Towers(Stateful):
    items: Embeddings = stored("items")
    history: Embeddings = stored("history")
    tokens: Embeddings = stored("tokens")
    quantiles: Quantiles = stored("quantiles")
    network: Network = stored("network", Scope.SHARED, Role.WEIGHTS)

    def __init__(
        self, inputs: Inputs, settings: RetrievalSettings, budget: int, seed: int, device: torch.device
    ) -> None:
        self.inputs, self.settings = inputs, settings
        self.items = Embeddings(settings.dimension, budget * 7 // 16)
        self.history = Embeddings(settings.dimension, budget * 7 // 16)
        self.tokens = Embeddings(settings.token_dimension, budget // 8)
        self.quantiles = Quantiles(inputs.watch_values)
        start, stop = inputs.history
        self._item_bags = bags(inputs.item.values(), summed=True)
        pools = {"history": (start, stop), "last_watch": (start, start + 1), "shown": inputs.shown}
        tokens = inputs.profile | inputs.traces
        self._history_bags, self._token_bags = bags(pools.values()), bags(tokens.values())
        self.input_labels = labels("pools", pools, settings.dimension) + labels(
            "keys", tokens, settings.token_dimension
        )
        self.input_labels += labels("values", inputs.watch_values, FORMS) + labels("age", [""], len(_AGE_SCALES))
        outputs = settings.dimension - 1 + len(pools)
        self.network = Network(self.input_labels, settings.layers, outputs, seed, device=device)

    def look_up_items(self, keys: Array) -> Lookup:
        return self.items.pool(keys, self._item_bags)

    def look_up_users(self, samples: Rows, ages: Array) -> UserInputs:
        """`ages` is the example age in seconds."""
        aged = 1 - np.exp(-ages.astype(np.float32)[:, None] * self.settings.example_age / _AGE_SCALES)
        numbers = np.hstack([self.quantiles(samples.values), aged])
        history = self.history.pool(samples.keys, self._history_bags)
        return UserInputs(history, self.tokens.pool(samples.keys, self._token_bags), numbers)

    def user_tower(self, history: Tensor, tokens: Tensor, numbers: Tensor) -> Tensor:
        # The pooled history also bypasses the layers, through gates: a new item's row then counts from its first step.
        pools = len(self._history_bags)
        out = self.network(torch.cat([history, tokens, numbers], dim=1))
        gates, learned = out[:, :pools, None] + 1, out[:, pools:]
        bypass = (gates * history.view(len(history), pools, self.settings.dimension)).sum(dim=1)
        return torch.nn.functional.pad(learned + bypass[:, :-1], (0, 1), value=1)

    def user_vectors(self, queries: Rows) -> Array:
        """For serving, where the example age is zero."""
        history, tokens, numbers = self.look_up_users(queries, np.zeros(queries.size))
        with torch.inference_mode(), threads_for(queries.size):
            return to_host(self.user_tower(*map(self.network.tensor, (history.pooled, tokens.pooled, numbers))))

    def item_vectors(self, keys: Array, popularity: Array) -> Array:
        """For serving, where popularity is part of the bias."""
        vectors = self.look_up_items(keys).pooled
        if self.settings.popularity_prior:
            vectors[:, -1] += np.log(popularity)
        return vectors
