"""What a contestant is, and the simple ones."""

from abc import ABC, abstractmethod

import numpy as np
import polars as pl

from harness.closed_loop.world import SLOTS, STEP, World
from nextwatch.core.jit import Array
from nextwatch.simulation.site import DAY


class Contestant(ABC):
    def __init__(self, world: World) -> None:
        self.world = world

    def learn(self, events: pl.DataFrame) -> None:  # noqa: B027
        """Called at the start of each step, also while the old system serves."""

    @abstractmethod
    def pages(self, users: Array) -> Array:
        """A page of items for each user, top first."""

    def close(self) -> None:  # noqa: B027
        """Called once, after the last step."""


class Scorer(Contestant):
    """Scores the whole catalogue, and serves the best items that the user has not watched."""

    @abstractmethod
    def scores(self, users: Array) -> Array:
        """A row for each user, or one row for all."""

    def pages(self, users: Array) -> Array:
        world = self.world
        scores = np.where(world.watched[users], -1, self.scores(users))
        scores[:, world.site.uploaded > world.now] = -np.inf
        best = np.argpartition(-scores, SLOTS)[:, :SLOTS]
        return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, axis=1)), axis=1)


class OldSystem(Scorer):
    """The site's own draws. They favour appeal and taste, which no contestant but the oracle is told."""

    DRAWS = 8 * SLOTS  # enough to fill a page, though some are repeats or have been watched

    def scores(self, users: Array) -> Array:
        viewers = np.arange(len(users)).repeat(self.DRAWS)
        scores = np.zeros((len(users), self.world.size.items))
        drawn = self.world.site.recommended(users[viewers], self.world.now)
        np.maximum.at(scores, (viewers, drawn), 1 + np.arange(len(drawn)))
        return scores


class Trending(Scorer):
    """What has been watched most of late."""

    HALF_LIFE = DAY / 4

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._watches = np.zeros(world.size.items)

    def learn(self, events: pl.DataFrame) -> None:
        _, items = self.world.indices(events.filter(type="watch").unique(["user_id", "item_id"]))
        self._watches *= 0.5 ** (STEP / self.HALF_LIFE)
        np.add.at(self._watches, items, 1)

    def scores(self, users: Array) -> Array:
        return self._watches


class Oracle(Scorer):
    """Knows the truth, and serves the page with the most expected seconds. It does not plan for later pages."""

    def scores(self, users: Array) -> Array:
        world = self.world
        return world.watch_probability(users, world.items) * world.site.expected_seconds(users[:, None], world.items)
