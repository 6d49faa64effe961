"""Keeps an index at the recall asked of it: sets `nprobe`, and retrains centroids that have gone stale."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.index_updater.index import DEPTH, ItemIndex
from nextwatch.index_updater.partition import train_partition
from nextwatch.index_updater.search import REMOVED, exact
from nextwatch.index_updater.settings import IndexSettings

TRAINING_QUERIES, FIRST_SAMPLE, SAMPLE = 512, 96, 24
SAMPLES_KEPT = 8
STALE = 2  # Centroids are stale when the catalogue, or the effort of a search, has grown so many times.
CHEAP = 0.02  # An effort below this is not worth new centroids.


class Tuner:
    """Measures the index's recall against exact search, on real queries. `queries(n)` draws [n, dimension] of them.

    `effort` is the share of all vectors that a query must scan to reach the target recall.
    """

    def __init__(self, index: ItemIndex, settings: IndexSettings, queries: Callable[[int], Array]) -> None:
        self._index, self._settings, self._queries = index, settings, queries
        self._nprobes: deque[Array] = deque(maxlen=SAMPLES_KEPT)
        self._built_size, self._built_effort = 0, 0.0
        self.recall, self.effort = 1.0, 1.0

    def finish_rebuild(self, wait: bool = False) -> bool:
        """Put new centroids to use if they are ready. Returns whether they were."""
        if ready := self._index.finish_rebuild(wait):
            self._nprobes.clear()
            self._measure(FIRST_SAMPLE)
            self._built_size, self._built_effort = len(self._index), self.effort
        return ready

    def tune(self) -> None:
        if len(self._index) <= self._settings.exact_up_to or self._index.building:
            return
        if self._index.lists:
            self._measure(SAMPLE)
        if len(self._index) > STALE * self._built_size or self.effort > max(STALE * self._built_effort, CHEAP):
            queries = self._queries(TRAINING_QUERIES)
            alive = np.count_nonzero(self._index.vectors[:, -1] > REMOVED / 2)
            if np.isfinite(queries).all() and alive > self._settings.exact_up_to // 2:
                self._index.rebuild(lambda vectors: train_partition(vectors, queries))

    def _measure(self, count: int) -> None:
        """Find some queries' true neighbours, and probe as many lists as it takes to reach enough of them."""
        index, queries = self._index, self._queries(count)
        assert index.lists
        nprobes = index.lists.nprobe_to_find(queries, exact(queries, index.vectors, DEPTH).rows)
        if len(nprobes):
            in_use = index.nprobe if self._nprobes else None
            self._nprobes.append(nprobes)
            index.nprobe = math.ceil(np.quantile(np.concatenate(self._nprobes), self._settings.recall))
            self.recall = float((nprobes <= (in_use or index.nprobe)).mean())
            self.effort = index.lists.scanned_share(queries, index.nprobe)
