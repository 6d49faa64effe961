"""Answers from a model: retrieve, leave out what is not eligible, rank."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nextwatch.config import Config, merge
from nextwatch.core.errors import InputError, NextwatchError
from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.state import unnest
from nextwatch.model import Model
from nextwatch.storage import ModelDirectory
from nextwatch.stream.features import FeatureStore
from nextwatch.stream.ingest.frames import to_raw
from nextwatch.stream.requests import RequestReader

MAX_K = 10_000
_PAIRS_AT_ONCE = 16384  # bounds the memory of a large batch

Filter = Mapping[str, Any]


class Recommender:
    """Get one from `Recommender.open` or `Trainer.recommender`. It never changes the model."""

    def __init__(
        self, config: Config, features: FeatureStore, model: Model, prepare: Callable[[], None] = lambda: None
    ) -> None:
        """`prepare` is called before each search, to bring the index up to date."""
        self._config, self._features, self._model, self._prepare = config, features, model, prepare
        self._requests = RequestReader(config, features.schema)
        self._directory: ModelDirectory | None = None
        self._own: Config | None = None
        self.version = 0

    @classmethod
    def open(cls, path: str | Path, config: Config | None = None) -> "Recommender":
        """The newest version published in a model directory. Of `config`, only what it sets of `serving` counts."""
        directory = ModelDirectory(path)
        snapshot = directory.published.newest()
        if snapshot is None:
            raise NextwatchError(
                f"{path} holds no published model; train one with `nextwatch replay` or `nextwatch run`"
            )
        own = config.model_dump(include={"serving"}, exclude_unset=True) if config else {}
        stored = Config.stored(merge(snapshot.document["config"], own))
        features = FeatureStore(stored)
        model = Model(stored, features.layout)
        features.restore(unnest("features", snapshot.state))
        model.restore(unnest("model", snapshot.state))
        recommender = cls(stored, features, model)
        recommender._directory, recommender._own, recommender.version = directory, config, snapshot.number
        return recommender

    def refresh(self) -> bool:
        """Catch up with the trainer. Returns whether there was a newer version."""
        if self._directory is None or self._directory.published.numbers()[:1] in ([], [self.version]):
            return False
        before = self.version
        self.__dict__ = self.open(self._directory.path, self._own).__dict__
        return self.version != before

    def retrieve(
        self,
        users: Iterable[Any],
        k: int = 200,
        *,
        context: Filter | None = None,
        only: Filter | None = None,
        exclude: Iterable[Any] = (),
        include_watched: bool = False,
    ) -> pl.DataFrame:
        """`user_id`, `item_id` and `score`: each user's best `k` by the towers and the index alone."""
        ids, requests = self._requests.users(users, context)
        asked, rows, scores = self._search(requests, _checked(k), self._allowed(only, exclude), include_watched)
        return pl.DataFrame([ids.gather(asked), self._features.catalogue.ids(rows), pl.Series("score", scores)])

    def score(self, pairs: Any) -> pl.DataFrame:
        """`pairs`, with `watch_probability` and `expected_watch_seconds` added."""
        raw = to_raw(pairs)
        return raw.frame.with_columns(self._rank(self._requests.pairs(raw)))

    def recommend(
        self,
        users: Iterable[Any],
        k: int = 10,
        *,
        context: Filter | None = None,
        only: Filter | None = None,
        exclude: Iterable[Any] = (),
        include_watched: bool = False,
    ) -> pl.DataFrame:
        """Retrieve candidates, then keep each user's best `k` by expected watch time."""
        ids, requests = self._requests.users(users, context)
        candidates = max(_checked(k), self._config.serving.candidates)
        allowed, catalogue = self._allowed(only, exclude), self._features.catalogue
        step, parts = max(_PAIRS_AT_ONCE // candidates, 1), []
        for start in range(0, max(requests.size, 1), step):
            some = requests.between(start, start + step)
            asked, rows, scores = self._search(some, candidates, allowed, include_watched)
            pairs = some.take(asked)
            pairs.head["item"] = catalogue.table.owners[rows]
            chances, seconds = self._rank(pairs)
            order = np.lexsort((-seconds.fill_null(0).to_numpy(), asked))
            best = order[_places(asked) < k]
            names = [ids.gather(start + asked[best]), catalogue.ids(rows[best])]
            parts.append(pl.DataFrame([*names, pl.Series("score", scores[best]), chances[best], seconds[best]]))
        return pl.concat(parts)

    def history(self, user: Any) -> list[str]:
        """What the user has recently watched, oldest first."""
        rows = self._features.catalogue.table.find(self._features.watched(self._requests.users([user])[1].head["user"]))
        return self._features.catalogue.ids(rows[rows >= 0][::-1]).to_list()

    def _allowed(self, only: Filter | None, exclude: Iterable[Any]) -> Array:
        """Which rows of the catalogue may be recommended."""
        table = self._features.catalogue.table
        allowed: Array = ~table["items"]["withdrawn"][: len(table)]
        for field, wanted in (only or {}).items():
            (start, stop), keys = self._requests.item_filter(field, wanted)
            allowed &= np.isin(table["tokens"][: len(table), start:stop], keys).any(axis=1)
        if len(excluded := self._requests.ids("item_id", exclude)):
            rows = table.find(hash_text(excluded))
            allowed[rows[rows >= 0]] = False
        return allowed

    def _search(self, requests: Rows, k: int, allowed: Array, include_watched: bool) -> tuple[Array, Array, Array]:
        """For each result, best first: its request, its row in the catalogue and its score."""
        self._prepare()
        features, index = self._features, self._model.index
        vectors = self._model.towers.user_vectors(features.queries(requests))
        watched = features.watched(requests.head["user"])[:, : 0 if include_watched else None]
        scores, rows = index.search(vectors, k + watched.shape[1], None if allowed.all() else allowed)
        seen = features.catalogue.table.find(watched)
        # One number for each pair of request and row, so that all requests are looked up at once.
        offsets = np.arange(requests.size)[:, None] * (len(features.catalogue) + 1)
        unseen = (rows >= 0) & ~np.isin(rows + offsets, (seen + offsets)[seen >= 0], assume_unique=False)
        kept = unseen & (unseen.cumsum(axis=1) <= k)
        return kept.nonzero()[0], rows[kept], scores[kept]

    def _rank(self, pairs: Rows) -> list[pl.Series]:
        ranker, predictions = self._model.ranker, np.full((2, pairs.size), np.nan, np.float32)
        for start in range(0, pairs.size if ranker.samples else 0, _PAIRS_AT_ONCE):
            stop = start + _PAIRS_AT_ONCE
            predictions[:, start:stop] = ranker.predict(self._features.pairs(pairs.between(start, stop)))
        names = ("watch_probability", "expected_watch_seconds")
        return [pl.Series(name, column, nan_to_null=True) for name, column in zip(names, predictions, strict=True)]


def _checked(k: int) -> int:
    if not 1 <= k <= MAX_K:
        raise InputError(f"k must be from 1 to {MAX_K}, not {k}")
    return k


def _places(groups: Array) -> Array:
    """Each element's place within its run of a sorted array."""
    places: Array = np.arange(len(groups)) - np.searchsorted(groups, groups)
    return places
