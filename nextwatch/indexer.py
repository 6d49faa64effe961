"""Keeps an index in step with the towers and the catalogue. The trainer and each server have one.

An item whose own row, attributes or popularity has been touched is replaced at once. The others drift, through the
rows that they share and as popularity fades, and a sweep comes by each of them once in `index.sweep`.
"""

import math
from functools import partial

import numpy as np

from nextwatch.core.changes import Changes, distinct
from nextwatch.core.jit import Array
from nextwatch.core.rows import regrown
from nextwatch.core.schedule import Schedule
from nextwatch.core.settings import NO_TIME, micros
from nextwatch.core.state import Stateful, stored
from nextwatch.index_updater.index import ItemIndex
from nextwatch.index_updater.search import GONE, Found
from nextwatch.index_updater.settings import IndexSettings
from nextwatch.index_updater.tuning import Tuner
from nextwatch.models.retrieval.towers import Towers
from nextwatch.stream.features.store import FeatureStore

TUNE_EVERY = 5  # seconds
STRIDE = 32768  # the rows that are swept in one go; a catalogue no larger is swept whole at each refresh


class Indexer(Stateful):
    """Row `n` of the index is row `n` of the catalogue."""

    index: ItemIndex = stored("index")

    def __init__(self, towers: Towers, features: FeatureStore, settings: IndexSettings) -> None:
        self._towers, self._features, self._sweep = towers, features, micros(settings.sweep)
        self.index = ItemIndex(towers.settings.dimension)
        self.tuner = Tuner(self.index, settings, partial(_some_queries, towers, features, np.random.default_rng(0)))
        self.keys, self.popularity = np.zeros(0, np.int64), np.zeros(0, np.float32)  # as the index has them
        self.refreshed_at = NO_TIME
        self._touched, self._learned = Changes(features.catalogue.table.log), Changes(towers.items.table.log)
        self._hand = self._owed = 0
        self._exact_up_to, self._tuning, self._tuned_at = settings.exact_up_to, Schedule(TUNE_EVERY, 0.05), NO_TIME

    def refresh(self, briefly: bool = False) -> None:
        """`briefly` leaves all but one stride of the sweep for later calls."""
        size, now = len(self._features.catalogue), self._features.now
        if self._touched or self._learned or now != self.refreshed_at:
            share = 1 if size <= STRIDE else abs(now - self.refreshed_at) / self._sweep
            self._owed, self.refreshed_at = min(self._owed + math.ceil(size * share), size), now
        count = min(self._owed, STRIDE) if briefly else self._owed
        swept = (self._hand + np.arange(count)) % max(size, 1)
        self._hand, self._owed = (self._hand + count) % max(size, 1), self._owed - count
        rows = distinct(np.concatenate([self._changed(), swept, np.arange(len(self.index), size)]))
        for start in range(0, len(rows), STRIDE):
            self._put(rows[start : start + STRIDE])

    @property
    def large(self) -> bool:
        return len(self._features.catalogue) > self._exact_up_to

    def maintain(self, briefly: bool) -> bool:
        """For the trainer: refresh, and now and then tune. Returns whether new centroids came into use."""
        self.refresh(briefly)
        if self._tuned_at != self.refreshed_at:
            self._tuning.run_if_due(self._tune)
        return self.tuner.finish_rebuild()

    def _tune(self) -> None:
        self._tuned_at = self.refreshed_at
        self.tuner.tune()

    def finish(self) -> None:
        """Wait until a large catalogue has centroids that fit it."""
        if self.large:
            self.refresh()
            self.tuner.finish_rebuild(wait=True)
            self.tuner.tune()
            self.tuner.finish_rebuild(wait=True)

    def begin(self) -> None:
        """Follow the tables from here, on an index that was just restored and whose cells are right as of now."""
        self._changed()

    def fill(self) -> None:
        """The first refresh after `begin`."""
        self.index.finish_rebuild(wait=True)
        if self.index.lists:
            self.index.lists.remove(self._changed())
        self.refresh()
        self._owed = 0

    def _changed(self) -> Array:
        catalogue, embeddings = self._features.catalogue.table, self._towers.items.table
        learned = catalogue.find(embeddings.owners[self._learned.take(len(embeddings))])
        return distinct(np.concatenate([self._touched.take(len(catalogue)), learned[learned >= 0]]))

    def _put(self, rows: Array) -> None:
        table = self._features.catalogue.table
        if len(self.keys) < len(table):
            self.keys, self.popularity = (
                regrown(array, len(table) * 3 // 2, 0, len(array)) for array in (self.keys, self.popularity)
            )
        keys, self.popularity[rows] = self._features.items(rows)
        self.keys[rows] = keys[:, 0]
        vectors = self._towers.item_vectors(keys, self.popularity[rows])
        gone = table["items"]["withdrawn"][rows] | ~np.isfinite(vectors.sum(axis=1))
        self.index.remove(rows[gone])
        self.index.put(rows[~gone], vectors[~gone])

    def unchanged(self) -> Array | None:
        """For an index that is not kept fresh: which of its items are still available. None if all are."""
        table, size = self._features.catalogue.table, len(self.index)
        allowed: Array = ~table["items"]["withdrawn"][:size] & (table.owners[:size] == self.keys[:size])
        return None if allowed.all() else allowed

    def vectors(self, rows: Array) -> Array:
        """As they are now, wherever the sweep is."""
        return self._towers.item_vectors(*self._features.items(rows))

    def search(self, queries: Array, k: int, allowed: Array | None = None) -> Found:
        """The index only nominates: the scores are those of the present towers and popularity."""
        scores, rows = self.index.search(queries, k, allowed)
        if len(self.index) <= STRIDE or not rows.size:
            return Found(scores, rows)
        step = max(STRIDE // k, 1)
        for some in (slice(start, start + step) for start in range(0, len(rows), step)):
            vectors = self.vectors(rows[some].clip(min=0).ravel()).reshape(*rows[some].shape, -1)
            scores[some] = np.where(rows[some] >= 0, np.einsum("qkd,qd->qk", vectors, queries[some]), GONE)
        order = np.argsort(-scores, axis=1, kind="stable")
        return Found(np.take_along_axis(scores, order, axis=1), np.take_along_axis(rows, order, axis=1))


def _some_queries(towers: Towers, features: FeatureStore, random: np.random.Generator, count: int) -> Array:
    """Not a method: with a cycle of references, a replaced model's gigabytes would wait for the collector."""
    users, requests = features.users.table.owners, features.schema.blank_events(count)
    if len(users):
        requests.head["user"] = users[random.integers(len(users), size=count)]
    return towers.user_vectors(features.queries(requests))
