"""nextwatch as a contestant, through its public calls alone."""

import tempfile
from collections.abc import Sequence

import polars as pl

from harness.closed_loop.contestants import Contestant
from harness.closed_loop.world import SLOTS, World
from nextwatch import Config, Trainer
from nextwatch.core.jit import Array


class Recommend(Contestant):
    """`settings` are `KEY=VALUE` assignments, as for `--set`."""

    def __init__(self, world: World, settings: Sequence[str] = (), explore: bool = True) -> None:
        super().__init__(world)
        self._explore, self._folder = explore, tempfile.TemporaryDirectory()
        self.trainer = Trainer(Config.load(None, settings, threads=1, seed=world.seed), self._folder.name)

    def learn(self, events: pl.DataFrame) -> None:
        self.trainer.feed(events)

    def pages(self, users: Array) -> Array:
        _, items = self.world.indices(self._lists(self.world.site.user_ids[users]))
        return items.reshape(len(users), SLOTS)

    def close(self) -> None:
        with self._folder:
            self.trainer.close()

    def _lists(self, users: pl.Series) -> pl.DataFrame:
        return self.trainer.recommender().recommend(users, SLOTS, explore=self._explore)


class Retrieve(Recommend):
    """The towers' order, with no ranker."""

    def _lists(self, users: pl.Series) -> pl.DataFrame:
        return self.trainer.recommender().retrieve(users, SLOTS)
