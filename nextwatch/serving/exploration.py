"""Exploration."""

import math
import os
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import draw, mix
from nextwatch.core.jit import Array, kernel
from nextwatch.core.settings import SECOND
from nextwatch.index_updater.search import Found
from nextwatch.models.retrieval.towers import Towers
from nextwatch.stream.features.store import FeatureStore


def X(name, default):
    return float(os.environ.get("X_" + name, default))


NEWEST, ROTATING = 2048, 2048
CANDIDATES = int(X("M", 60))
PERIOD = 600 * SECOND


class _Pool(NamedTuple):
    rows: Array
    vectors: Array
    popularity: Array
    prior: Array
    spread: Array


class Explorer:
    def __init__(self, features: FeatureStore, towers: Towers, seed: int) -> None:
        self._features, self._towers, self._seed = features, towers, seed
        self._pool_of: tuple[int, ...] = ()

    def _spread(self, rows):
        features = self._features
        appeal, spread = features.appeal(rows)
        items = features.catalogue.table["items"][rows]
        age = np.maximum(features.now - np.where(items["published"] != 0, items["published"], items["arrived"]), 0) / (86400 * SECOND)
        spread = spread * (X("OLD", 0.3) + (1 - X("OLD", 0.3)) * np.exp(-age / X("FADE", 1)))
        return spread.astype(np.float32), appeal, age

    def optimistic(self, values: Array, users: Array, rows: Array, exploration: float) -> Array:
        if not exploration:
            return values
        noise = np.empty(len(rows), np.float32)
        _noise(self._salt(), users.copy(), self._features.catalogue.table.owners[rows], noise)
        bonus = exploration * self._spread(rows)[0] * (X("A", 0.7) + X("B", 0.2) * noise)
        return values + np.abs(values) * np.expm1(bonus)

    def _salt(self) -> int:
        return self._seed + self._features.now // PERIOD

    def candidates(self, queries: Array, users: Array, taken: Array, allowed: Array | None, exploration: float) -> Found:
        pool = self._current_pool()
        lifts = queries @ pool.vectors.T
        noise = np.empty(lifts.size, np.float32)
        keys = self._features.catalogue.table.owners[pool.rows]
        _noise(self._salt(), np.repeat(users, len(keys)), np.tile(keys, len(users)), noise)
        hopes = X("LIFT", 1) * lifts + pool.prior + exploration * pool.spread * (X("A", 0.7) + X("PB", 0.5) * noise.reshape(lifts.shape))
        if allowed is not None:
            hopes[:, ~allowed[pool.rows]] = -np.inf
        places = np.searchsorted(pool.rows, taken).clip(max=len(pool.rows) - 1)
        inside = pool.rows[places] == taken
        hopes[inside.nonzero()[0], places[inside]] = -np.inf
        count = min(CANDIDATES, len(pool.rows))
        best = np.argpartition(-hopes, count - 1, axis=1)[:, :count]
        rows = np.where(np.take_along_axis(hopes, best, axis=1) > -np.inf, pool.rows[best], -1)
        return Found(np.take_along_axis(lifts, best, axis=1) + np.log(pool.popularity[best]), rows)

    def _current_pool(self) -> _Pool:
        features = self._features
        tables = features.catalogue.table, features.counters.table, self._towers.items.table
        if (state := (features.now, *(table.tick for table in tables))) != self._pool_of:
            size = len(features.catalogue)
            items = features.catalogue.table["items"][:size]
            born = np.where(items["published"] != 0, items["published"], items["arrived"])
            newest = np.argsort(born, kind="stable")[-NEWEST:]
            rows = np.union1d(newest, (self._salt() * ROTATING + np.arange(ROTATING)) % size)
            rows = rows[~items["withdrawn"][rows]]
            keys, popularity = features.items(rows)
            spread, evidence, age = self._spread(rows)
            prior = np.log(evidence)
            self._pool = _Pool(rows, self._towers.look_up_items(keys).pooled, popularity, prior.astype(np.float32), spread)
            self._pool_of = state
        return self._pool


@kernel
def _noise(salt: int, users: Array, items: Array, noise: Array) -> None:
    for i in range(len(noise)):
        u = draw(mix(salt, users[i]), items[i]) * 0.998 + 0.001
        noise[i] = 0.55 * math.log(u / (1 - u))
