"""The simulated site's viewers, who react to whatever pages they are served and remember them."""

from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.core.settings import SECOND
from nextwatch.simulation.site import DAY, START, Site

SLOTS = 6
POSITIONS = np.arange(1, SLOTS + 1)
ATTENTION = 0.8 ** (POSITIONS - 1)  # the chance that a viewer looks at each position
FATIGUE = 0.6  # Each look that brings no watch multiplies the viewer's chance of watching that item by this.
STEP = 1200 * SECOND  # The pages of one step are all served from the events before it.


class Size(NamedTuple):
    users: int = 4000
    items: int = 2000
    days: int = 4
    pages_per_step: int = 60


class World:
    """Users and items are the site's indices. `users` has the shape (visitors,), and `pages` (visitors, SLOTS)."""

    def __init__(self, size: Size, seed: int) -> None:
        self.size, self.seed, self.now, self.end = size, seed, START, START + size.days * DAY
        self.site = Site(size.users, size.items, seed, size.days)
        self.items = np.arange(size.items)
        self.shown, self.watched = np.zeros((2, size.users, size.items), bool)
        self.last_visit = np.zeros(size.users, np.int64)
        self._interest = np.ones((size.users, size.items), np.float32)
        # Visits have a generator of their own, so that every contestant gets the same visitors.
        self._visits, self._random = np.random.default_rng([seed, 1]), np.random.default_rng([seed, 2])
        known = pl.concat([self.site.profiles(), self.site.uploads(self.items)])
        self._waiting = known.with_columns(position=pl.lit(None, pl.Int64))

    def take_events(self) -> pl.DataFrame:
        """What has happened since the last call, in time order."""
        events = self._waiting.sort("ts", maintain_order=True)
        self._waiting = events.filter(pl.col("ts") > self.now)
        return events.filter(pl.col("ts") <= self.now)

    def visitors(self) -> Array:
        """Draw those who come in this step, each for one page."""
        chances = self.site.activity / self.site.activity.sum()
        return self._visits.choice(self.size.users, self.size.pages_per_step, replace=False, p=chances)

    def watch_probability(self, users: Array, items: Array) -> Array:
        """The chance that a look brings a watch. `items` are a row for each user, or one row for all."""
        return self.site.watch_probability(users[:, None], items) * self._interest[users[:, None], items]

    def expected(self, users: Array, pages: Array) -> tuple[float, float]:
        """The seconds and the likes that these pages bring, on average for a page."""
        watches = ATTENTION * self.watch_probability(users, pages) / len(users)
        seconds, likes = (of(users[:, None], pages) for of in (self.site.expected_seconds, self.site.like_probability))
        return float((watches * seconds).sum()), float((watches * likes).sum())

    def show(self, users: Array, pages: Array) -> None:
        """Have the viewers react, and move on a step."""
        if (self.site.uploaded[pages] > self.now).any() or not np.diff(np.sort(pages)).all():
            raise ValueError("a page must hold distinct items that have been uploaded")
        looked = self._random.random(pages.shape) < ATTENTION
        watched = looked & (self._random.random(pages.shape) < self.watch_probability(users, pages))
        pairs = users[:, None], pages
        self._interest[pairs] *= np.select([watched, looked], [0, FATIGUE], 1)
        self.watched[pairs] |= watched
        self.shown[pairs], self.last_visit[users] = True, self.now
        self._log(users, pages, watched)
        self.now += STEP

    def indices(self, frame: pl.DataFrame) -> tuple[Array, Array]:
        """The user and the item of each row."""
        users, items = frame["user_id"], frame["item_id"]
        return _indices(users, self.site.user_ids), _indices(items, self.site.item_ids)

    def _log(self, users: Array, pages: Array, watched: Array) -> None:
        ts = self.now + self._visits.integers(STEP, size=len(users)).repeat(SLOTS)
        viewers, items = users.repeat(SLOTS), pages.ravel()
        requests = pl.format("r{}-{}", (self.now - START) // SECOND, pl.Series(viewers))
        shown = self.site.impressions(viewers, items, ts, request_id=requests)
        shown = shown.with_columns(position=np.tile(POSITIONS, len(users)))
        reactions = self.site.reactions(shown, viewers, items, watched.ravel())
        self._waiting = pl.concat([self._waiting, shown, reactions], how="diagonal")


def _indices(ids: pl.Series, known: pl.Series) -> Array:
    return ids.cast(pl.Enum(known)).to_physical().cast(pl.Int64).to_numpy()
