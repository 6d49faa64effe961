"""Keeps an index in step with the towers and the catalogue. The trainer and each server have one.

An item's vector is replaced at once if its own embedding, its attributes or its popularity has changed. Other vectors
go stale slowly, as shared embeddings move and popularity decays, so a sweep replaces each once in `index.sweep`.
"""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from nextwatch.core.changes import Changes, distinct
from nextwatch.core.jit import Array
from nextwatch.core.products import products
from nextwatch.core.rows import regrown
from nextwatch.core.schedule import Schedule
from nextwatch.core.settings import NO_TIME, micros
from nextwatch.core.state import Stateful, stored
from nextwatch.index_updater.index import UNLOCKED, ItemIndex
from nextwatch.index_updater.settings import IndexSettings
from nextwatch.index_updater.tuning import Tuner
from nextwatch.models.retrieval.towers import Towers
from nextwatch.stream.features.store import FeatureStore

TUNE_EVERY = 5  # seconds
STRIDE = 32768  # the rows that are swept in one go; a catalogue no larger is swept whole at each refresh


class Indexer(Stateful):
    """Computes item vectors [items, dimension] and writes them to the index. Its row `n` is row `n` of the catalogue.

    The sweep is a round robin: `_cursor` is its next row, and `_backlog` the number of rows that are due.
    """

    index: ItemIndex = stored("index")

    def __init__(self, towers: Towers, features: FeatureStore, settings: IndexSettings) -> None:
        self._towers, self._features, self._sweep = towers, features, micros(settings.sweep)
        self.index = ItemIndex(towers.settings.dimension)
        self.tuner = Tuner(self.index, settings, partial(_some_queries, towers, features, np.random.default_rng(0)))
        self.keys, self.popularity = np.zeros(0, np.int64), np.zeros(0, np.float32)  # by row, as last indexed
        self.refreshed_at = NO_TIME
        self._touched, self._learned = Changes(features.catalogue.table.log), Changes(towers.items.table.log)
        self._cursor = self._backlog = 0
        self._waiting = np.zeros(0, np.int64)  # changed rows that `refresh_members` has left for `refresh`
        self._exact_up_to, self._tuning, self._tuned_at = settings.exact_up_to, Schedule(TUNE_EVERY, 0.05), NO_TIME

    def refresh(self, briefly: bool = False, lock: AbstractContextManager[Any] = UNLOCKED) -> None:
        """Replace the vectors that have changed or are due. With `briefly`, this call sweeps at most STRIDE rows.

        `lock` is held only while the index is written to, and not while the vectors are computed.
        """
        size, now = len(self._features.catalogue), self._features.now
        if self._touched or self._learned or len(self._waiting) or now != self.refreshed_at:
            share = 1 if size <= STRIDE else abs(now - self.refreshed_at) / self._sweep
            self._backlog, self.refreshed_at = min(self._backlog + math.ceil(size * share), size), now
        count = min(self._backlog, STRIDE) if briefly else self._backlog
        swept = (self._cursor + np.arange(count)) % max(size, 1)
        self._cursor, self._backlog = (self._cursor + count) % max(size, 1), self._backlog - count
        rows = distinct(np.concatenate([self._changed(), swept, np.arange(len(self.index), size)]))
        self._put(rows, lock)

    def refresh_members(self) -> None:
        """The part of `refresh` that cannot wait: add the items that have come, and remove those that have gone."""
        if len(self._features.catalogue) <= STRIDE:  # Its scores are served as they are, so they cannot wait either.
            return self.refresh()
        table, self._waiting = self._features.catalogue.table, self._changed()
        rows = self._waiting[self._waiting < len(self.index)]
        gone = table["items"]["withdrawn"][rows]
        wrong = (self.index.holds(rows) == gone) | (self.keys[rows] != table.owners[rows])
        self._put(np.concatenate([rows[wrong], np.arange(len(self.index), len(table))]), UNLOCKED)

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
        """Call after a restore. Rows that change from here on may no longer belong to their stored inverted lists."""
        self._changed()

    def fill(self) -> None:
        """Compute all vectors after `begin`. Rows that have changed since then are assigned to lists anew."""
        self.index.finish_rebuild(wait=True)
        if self.index.lists:
            self.index.lists.unassign(self._changed())
        self.refresh()
        self._backlog = 0

    def _changed(self) -> Array:
        catalogue, embeddings = self._features.catalogue.table, self._towers.items.table
        learned = catalogue.find(embeddings.owners[self._learned.take(len(embeddings))])
        waiting, self._waiting = self._waiting, self._waiting[:0]
        return distinct(np.concatenate([waiting, self._touched.take(len(catalogue)), learned[learned >= 0]]))

    def _put(self, rows: Array, lock: AbstractContextManager[Any]) -> None:
        table = self._features.catalogue.table
        if len(self.keys) < len(table):
            self.keys, self.popularity = (
                regrown(array, len(table) * 3 // 2, 0, len(array)) for array in (self.keys, self.popularity)
            )
        for start in range(0, len(rows), STRIDE):
            some = rows[start : start + STRIDE]
            keys, self.popularity[some] = self._features.items(some)
            self.keys[some] = keys[:, 0]
            vectors = self._towers.item_vectors(keys, self.popularity[some])
            vectors[table["items"]["withdrawn"][some], -1] = np.nan
            self.index.put(some, vectors, lock)

    def unchanged(self) -> Array | None:
        """For an index that is not kept fresh: which of its items are still available. None if all are."""
        table, size = self._features.catalogue.table, len(self.index)
        allowed: Array = ~table["items"]["withdrawn"][:size] & (table.owners[:size] == self.keys[:size])
        return None if allowed.all() else allowed

    def vectors(self, rows: Array) -> Array:
        """The current vectors of these rows, which may be newer than those in the index."""
        return self._towers.item_vectors(*self._features.items(rows))

    def scores(self, queries: Array, rows: Array) -> Array:
        """Of each query with its row, by the current vectors. Those in a large index may be a little stale."""
        return products(queries, self.vectors(rows), np.arange(len(rows))[:, None])[:, 0]


def _some_queries(towers: Towers, features: FeatureStore, random: np.random.Generator, count: int) -> Array:
    """Not a method: with a cycle of references, a replaced model's gigabytes would wait for the collector."""
    users, requests = features.users.table.owners, features.schema.blank_events(count)
    if len(users):
        requests.head["user"] = users[random.integers(len(users), size=count)]
    return towers.user_vectors(features.queries(requests))
