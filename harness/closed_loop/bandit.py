"""The baseline that one would build by hand: counters, and Thompson sampling."""

import numpy as np
import polars as pl

from harness.closed_loop.contestants import Scorer
from harness.closed_loop.world import SLOTS, World
from nextwatch.core.jit import Array
from nextwatch.simulation.site import TOPICS

MAX_REPEATS = 8  # More showings of an item to a user count as this many.
ITEM_PRIOR, TASTE_PRIOR, SHARE_PRIOR = 8, 0.25, 2  # in watches
SPREAD = 0.5  # of a draw, against the posterior's. The full spread explores more than pays here.


class _Lift:
    """For each key, watches over expected watches: a gamma posterior, whose prior has a mean of 1."""

    def __init__(self, keys: int, prior: float = 1) -> None:
        self._prior = prior
        self.watches, self.expected = np.full((2, keys), float(prior))

    @property
    def mean(self) -> Array:
        return self.watches / self.expected

    def fit(self, keys: Array, watched: Array, predicted: Array) -> Array:
        """Count again, given what the other lifts explain. Returns the new predictions."""
        others = predicted / self.mean[keys]
        self.watches, self.expected = (self._prior + np.bincount(keys, x, len(self.mean)) for x in (watched, others))
        return others * self.mean[keys]


class Bandit(Scorer):
    """Serves by watch rate times watch time, with each item's lift drawn from its posterior.

    The rate is a product of lifts: of the position, a shared language, the times that the user has been shown the item,
    the user's taste for its topic, and the item. Of the site it reads only attributes that the events carry.
    """

    def __init__(self, world: World) -> None:
        super().__init__(world)
        users, items = world.size.users, world.size.items
        self._random = np.random.default_rng([world.seed, 3])
        self._position, self._item = _Lift(SLOTS + 1), _Lift(items, ITEM_PRIOR)
        self._personal = [_Lift(2), _Lift(MAX_REPEATS + 1), _Lift(users * len(TOPICS), TASTE_PRIOR)]
        self._share = _Lift(users * len(TOPICS), SHARE_PRIOR)  # of an item's duration, against the average watch
        self._repeats, self._latest = np.zeros((2, users, items), np.int32)
        self._keys = np.zeros((5, 0), np.int64)  # for each lift and impression
        self._seconds = np.zeros(0)

    def learn(self, events: pl.DataFrame) -> None:
        self._add_impressions(events.filter(type="impression"))
        watches = events.filter(type="watch")
        np.maximum.at(self._seconds, self._latest[self.world.indices(watches)], watches["watch_seconds"].to_numpy())
        if self._seconds.any():
            self._fit()

    def scores(self, users: Array) -> Array:
        keys = self._personal_keys(users[:, None], self.world.items)
        shape = self._item.watches / SPREAD**2
        scores = self._item.mean * self._random.gamma(shape, 1 / shape, (len(users), len(shape)))
        for lift, key in zip(self._personal, keys, strict=True):
            scores *= lift.mean[key]
        return scores * self._share.mean[keys[-1]] * self.world.site.duration

    def _personal_keys(self, users: Array, items: Array) -> list[Array]:
        site = self.world.site
        understood = (site.user_language[users] == site.language[items]).astype(int)
        return [understood, self._repeats[users, items].clip(max=MAX_REPEATS), users * len(TOPICS) + site.topic[items]]

    def _add_impressions(self, shown: pl.DataFrame) -> None:
        users, items = self.world.indices(shown)
        self._latest[users, items] = len(self._seconds) + np.arange(len(shown))
        self._keys = np.hstack([self._keys, [shown["position"].to_numpy(), *self._personal_keys(users, items), items]])
        self._seconds = np.append(self._seconds, np.zeros(len(shown)))
        self._repeats[users, items] += 1

    def _fit(self) -> None:
        """One sweep of iterative proportional fitting, from where the last one ended."""
        lifts, watched = [self._position, *self._personal, self._item], self._seconds > 0
        predicted = np.prod([lift.mean[keys] for lift, keys in zip(lifts, self._keys, strict=True)], axis=0)
        for lift, keys in zip(lifts, self._keys, strict=True):
            predicted = lift.fit(keys, watched, predicted)
        *_, tastes, items = self._keys[:, watched]
        shares = self._seconds[watched] / self.world.site.duration[items]
        self._share.fit(tastes, shares / shares.mean(), self._share.mean[tastes])
