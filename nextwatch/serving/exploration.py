"""Exploration by randomised optimism: an item that may be better than it seems gets a chance to show it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nextwatch.core.changes import Changes, distinct
from nextwatch.core.hashing import draw
from nextwatch.core.jit import Array, inner, kernel
from nextwatch.core.products import products
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.index_updater.search import Found
from nextwatch.models.retrieval.towers import Towers
from nextwatch.serving.filters import Eligible
from nextwatch.stream.features.store import FeatureStore

NEWEST, ROTATING = 2048, 2048  # items in the pool
CANDIDATES = 60  # that a request gets from the pool
PERIOD = 600 * SECOND  # The rotating items, and the random draws, change so often.
# To learn of an item pays while it has a life ahead. So the bonus fades to this share, over a day or over so many
# uploads, whichever takes longer.
OLD_SHARE, YOUTH, YOUTH_IN_UPLOADS = 0.2, 86400 * SECOND, 256
# Where few items are untried, each could get onto every page. So an item gets its bonus from a share of the users,
# which grows with the number of untried items from this least one, and is all of them at so many.
MIN_SHARE, MANY_UNTRIED, UNTRIED = 0.05, 50, 0.5  # The last is an uncertainty.
# A young ranker is unsure of every item, so its best guesses explore already. It starts with this share of the bonus,
# and has all of it after so many samples.
FIRST_STRENGTH, MATURE_SAMPLES = 0.3, 60_000


def strength_of(setting: float, samples: int) -> float:
    """What scales the bonus, given `serving.exploration` and the number of samples that the ranker has learned."""
    return setting * min(max(samples / MATURE_SAMPLES, FIRST_STRENGTH), 1) if samples else 0


class _Pool(NamedTuple):
    """The items that may be tried. Each array has a row for each, in the order of their rows in the catalogue."""

    rows: Array
    keys: Array
    vectors: Array  # without popularity, which an untried item cannot have
    priors: Array  # what popularity adds to the score
    log_appeal: Array
    uncertainty: Array


class _Draws(NamedTuple):
    salt: int
    share: float


class Explorer:
    """Adds candidates that retrieval would miss, and gives uncertain items a bonus when a page is chosen.

    The bonus multiplies an item's value by e to the power of one to two standard deviations of its log lift. The draw
    differs between users, so that they do not all try the same item. It is a hash, so a request can be repeated.
    """

    def __init__(self, features: FeatureStore, towers: Towers, seed: int) -> None:
        self._features, self._towers, self._seed = features, towers, seed
        self._state: tuple[int, ...] = ()
        self._changes, self._newest = Changes(features.catalogue.table.log), np.zeros((2, 0), np.int64)

    def candidates(self, queries: Array, users: Array, eligible: Sequence[Eligible], strength: float) -> list[Found]:
        """For each user, the most promising items of the pool that are eligible for them."""
        self.follow()
        pool, found, count = self._pool, [], min(CANDIDATES, len(self._pool.rows))
        uncertainty, promise = strength * pool.uncertainty, np.empty(len(pool.rows), np.float32)
        for lifts, user, one in zip(products(queries, pool.vectors), users.tolist(), eligible, strict=True):
            _promise(self._draws, user, pool, uncertainty, lifts, np.sort(one.excluded), promise)
            if one.allowed is not None:
                promise[~one.allowed[pool.rows]] = -np.inf
            best = np.argpartition(promise, -count)[len(promise) - count :]
            best = best[promise[best] > -np.inf]
            found.append(Found(lifts[best] + pool.priors[best], pool.rows[best]))
        return found

    def bonuses(self, users: Array, rows: Array, strengths: Array) -> Array:
        """For each pair of a user and an item, the share of its value that is added to it."""
        self.follow()
        bonuses = strengths * self._assess(rows)[1]
        _draw_bonuses(self._draws, users, self._features.catalogue.table.owners[rows], bonuses)
        return np.expm1(bonuses)

    def _assess(self, rows: Array) -> tuple[Array, Array]:
        """The appeal of these items, and how much there is to gain from knowing it better."""
        appeal, deviation = self._features.appeal(rows)
        age = np.maximum(self._features.now - self._features.catalogue.births(rows), 0)
        return appeal, (deviation * (OLD_SHARE + (1 - OLD_SHARE) * np.exp(-age / self._youth))).astype(np.float32)

    def follow(self) -> None:
        """Make the pool anew if the model has changed. It depends on the version alone, so all servers agree."""
        features, catalogue = self._features, self._features.catalogue
        tables = catalogue.table, features.counters.table, self._towers.items.table
        if (state := (features.now, *(table.tick for table in tables))) == self._state:
            return
        period, size = features.now // PERIOD, len(catalogue)
        newest, births = self._find_newest()
        self._youth = max(features.now - births[-YOUTH_IN_UPLOADS:].min(initial=features.now), YOUTH)
        rows = np.union1d(newest, (period * ROTATING + np.arange(min(ROTATING, size))) % size)
        rows = rows[~catalogue.table["items"]["withdrawn"][rows]]
        (keys, popularity), (appeal, uncertainty) = features.items(rows), self._assess(rows)
        vectors = self._towers.look_up_items(keys).pooled
        self._pool = _Pool(
            rows, keys[:, 0].copy(), vectors, self._towers.prior(popularity), np.log(appeal), uncertainty
        )
        share = min(max(np.count_nonzero(uncertainty > UNTRIED) / MANY_UNTRIED, MIN_SHARE), 1.0)
        self._state, self._draws = state, _Draws(self._seed + period, float(share))

    def _find_newest(self) -> Array:
        """[2, NEWEST]: the rows and births of the newest items, oldest first, with ties in the order of the rows."""
        catalogue, (rows, births) = self._features.catalogue, self._newest
        changed = self._changes.take(len(catalogue))
        # An item that has not changed can have become one of them only if one of them has become older.
        if len(rows) and (catalogue.births(rows) >= births).all():
            rows = distinct(np.concatenate([rows, changed]))
        else:
            births = catalogue.births(slice(len(catalogue)))
            rows = np.flatnonzero(births >= np.sort(births)[-NEWEST:].min(initial=-NO_TIME))
        births = catalogue.births(rows)
        self._newest = np.stack([rows, births])[:, np.argsort(births, kind="stable")[-NEWEST:]]
        return self._newest


@inner
def _bonus(draws: _Draws, user: int, item: int, uncertainty: float) -> float:
    random = draw(draws.salt ^ user, item) / draws.share
    return uncertainty * (1 + random if random < 1 else 0.0)


@kernel
def _draw_bonuses(draws: _Draws, users: Array, items: Array, uncertainty: Array) -> None:
    """Turn the `uncertainty` of each item into its bonus."""
    for i, item in enumerate(items):
        uncertainty[i] = _bonus(draws, users[i], item, uncertainty[i])


@kernel
def _promise(draws: _Draws, user: int, pool: _Pool, uncertainty: Array, lifts: Array, taken: Array, out: Array) -> None:
    """The log of what each item of the pool may be worth to the user. `taken` are rows to leave out, in order."""
    for i, key in enumerate(pool.keys):
        out[i] = lifts[i] + pool.log_appeal[i] + np.float32(_bonus(draws, user, key, uncertainty[i]))
    at = 0
    for row in taken:
        while at < len(out) and pool.rows[at] < row:
            at += 1
        if at < len(out) and pool.rows[at] == row:
            out[at] = -np.inf
