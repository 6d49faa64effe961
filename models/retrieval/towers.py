"""The two-tower retrieval model."""

from collections.abc import Mapping

import numpy as np
import torch

from nextwatch.core.jit import Array, vector_kernel
from nextwatch.core.rows import Rows
from nextwatch.core.state import Scope, Stateful, stored
from nextwatch.models.layers.embeddings import Bag, Embeddings, Lookup, bags
from nextwatch.models.layers.inputs import InputLayer
from nextwatch.models.layers.network import Network, module_class
from nextwatch.models.layers.quantiles import Quantiles
from nextwatch.models.retrieval.user_tower import POOLS, SCALES, UserTower
from nextwatch.models.settings import Layout, RetrievalSettings, Span

BLOCK = 16  # queries, for `Network.predict`
_AGE_SCALES = np.array([600, 3600, 6 * 3600, 86400, 7 * 86400], np.float32)  # seconds


class Towers(Stateful):
    """Retrieval: an item's score for a user is the dot product of their vectors, which are both [dimension].

    The score is the item's log lift over its popularity. The item tower sums the embeddings of the item's id and of
    its attributes, so a new item is placed by its attributes. The user tower is a module, and a 1 is appended to its
    output, which makes the last element of an item's vector a bias.
    """

    items: Embeddings = stored("items")
    history: Embeddings = stored("history")  # of items too, but as inputs of the user tower
    tokens: Embeddings = stored("tokens")  # of the user tower's other categorical inputs
    quantiles: Quantiles = stored("quantiles")
    network: Network = stored("network", Scope.SHARED)

    def __init__(
        self, layout: Layout, settings: RetrievalSettings, budget: int, seed: int, device: torch.device
    ) -> None:
        self.layout, self.settings = layout, settings
        self.items = Embeddings(settings.dimension, budget * 7 // 16)
        self.history = Embeddings(settings.dimension, budget * 7 // 16)
        self.tokens = Embeddings(settings.token_dimension, budget // 8)
        self.quantiles = Quantiles(layout.watch_values)
        self._item_bags = bags(layout.item.values(), summed=True)
        self.token_spans, newest = layout.profile | layout.lists, layout.history[0]
        oldest = self.token_spans.pop("earlier_watches", layout.history)[1]  # That list goes on where the history ends.
        self.item_width, self.watched_span = max(stop for _, stop in layout.item.values()), (newest, oldest)
        scales = {name: Bag(newest + a, min(newest + b, oldest), decay) for name, (a, b, decay) in SCALES.items()}
        pools = layout.history, (newest, newest + 1), self.token_spans.pop("recently_shown")
        tables: dict[Embeddings, Mapping[str, Span | Bag]] = {
            self.items: scales,
            self.history: dict(zip(POOLS, pools, strict=True)),
            self.tokens: self.token_spans,
        }
        kind = module_class(settings, UserTower)
        inputs = InputLayer(tables, self.quantiles, getattr(kind, "sequences", ()), {"example_age": _AGE_SCALES.shape})
        self.network = Network(kind, inputs, settings, seed, device)
        self._pool_columns = np.stack([inputs.columns[name][:-1] for name in ("history", "last_watch")])

    def look_up_items(self, keys: Array) -> Lookup:
        return self.items.pool(keys, self._item_bags)

    def look_up_users(self, samples: Rows, ages: Array) -> tuple[Array, list[Lookup]]:
        """The user tower's inputs. `ages` [batch] is the example age in seconds."""
        inputs, lookups = self.network.inputs(samples)
        scaled_ages = ages.astype(np.float32)[:, None] * self.settings.example_age / _AGE_SCALES
        inputs[:, -len(_AGE_SCALES) :] = 1 - np.exp(-scaled_ages)
        return inputs, lookups

    def user_vectors(self, queries: Rows) -> Array:
        """[queries, dimension] for serving, where the example age is zero."""
        return np.ascontiguousarray(self.query_vectors(queries)[:, 0])

    def query_vectors(self, queries: Rows, block: int = BLOCK) -> Array:
        """[queries, 3, dimension]: the user's vector, their pooled watch history, and their last watch."""
        inputs = self.look_up_users(queries, np.zeros(queries.size))[0]
        vectors = np.zeros((queries.size, 3, self.settings.dimension), np.float32)
        vectors[:, 0, :-1], vectors[:, 0, -1] = self.network.predict(inputs, block), 1
        vectors[:, 1:, :-1] = inputs[:, self._pool_columns]
        return vectors

    def scores(self, pairs: Rows, vectors: Array, query_of: Array) -> Array:
        """[pairs, 3]: each pair's item times the `query_vectors` of its user, which are `vectors[query_of]`.

        The first is the item's log lift over its popularity.
        """
        scores = np.empty((pairs.size, vectors.shape[1]), np.float32)
        _dots(self.look_up_items(pairs.keys).pooled, vectors, query_of, scores)
        return scores

    def item_vectors(self, keys: Array, popularity: Array) -> Array:
        """[items, dimension] for serving, where log popularity is part of the bias."""
        vectors = self.look_up_items(keys).pooled
        vectors[:, -1] += self.prior(popularity)
        return vectors

    def prior(self, popularity: Array) -> Array:
        """What an item's popularity adds to its score."""
        return np.log(popularity) if self.settings.popularity_prior else np.zeros_like(popularity)


@vector_kernel
def _dots(items: Array, vectors: Array, query_of: Array, scores: Array) -> None:
    for i, query in enumerate(query_of):
        for n in range(vectors.shape[1]):
            total = np.float32(0)
            for d in range(items.shape[1]):
                total += items[i, d] * vectors[query, n, d]
            scores[i, n] = total
