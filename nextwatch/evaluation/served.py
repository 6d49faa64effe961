"""The lists that `recommend` would have served for a sample of the logged requests, and what their users watched."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.config import Config
from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.core.settings import SECOND
from nextwatch.core.team import rank_of
from nextwatch.evaluation.measures import NEW_FOR, K
from nextwatch.evaluation.predictions import joint_key
from nextwatch.index_updater.search import REMOVED
from nextwatch.model import Model
from nextwatch.options import RecommendOptions
from nextwatch.serving.follower import Servable
from nextwatch.serving.recommender import Recommender
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.join.output import PLAYED
from nextwatch.stream.schema import IMPRESSION, WATCH
from nextwatch.stream.sources.files.replay import is_traffic

_INT, _KEYS = pl.Int64(), pl.List(pl.Int64)
_COLUMNS = {"user": _INT, "ts": _INT, "items": _KEYS, "new": _INT, "watched": _KEYS}


class _List(NamedTuple):
    items: Array  # keys
    new: int  # how many of them were under a day old


class _Request(NamedTuple):
    lists: list[_List]  # one from each model
    watched: set[int]


class ServedLists:
    """Asks for a list just before the pipeline takes a request, so that no part of the request can leak into it.

    A request is a user's impressions of one instant, or in a stream with no impressions a watch. The newest `keep`
    requests wait for their watches. With several `ranks`, only the leader's users are taken.
    """

    def __init__(self, config: Config, features: FeatureStore, keep: int, ranks: int = 1) -> None:
        self._config, self._features, self._keep, self._ranks = config, features, keep, ranks
        self._context = [attribute.name for attribute in features.schema.attributes if attribute.owner != "item"]
        self._recommenders: dict[Model, Recommender] = {}
        self._requests: dict[tuple[int, int], _Request] = {}  # by user and time, oldest first
        self._has_impressions = False

    def serve(self, events: pl.DataFrame, at_most: int, models: Sequence[Model]) -> int:
        """Call before the pipeline takes `events`. Returns how many of their requests got a list from each model."""
        if not len(requests := self._first_requests(events, at_most)):
            return 0
        self._recommenders = {
            model: self._recommenders.get(model) or Recommender(Servable(self._config, self._features, model))
            for model in models
        }
        lists = {model: self._recommend(model, requests) for model in self._recommenders}
        for n, key in enumerate(zip(hash_text(requests["user_id"]).tolist(), requests["ts"], strict=True)):
            self._requests[key] = _Request([lists[model][n] for model in models], set())
        while len(self._requests) > self._keep:
            del self._requests[next(iter(self._requests))]
        return len(requests)

    def label(self, outputs: Array) -> None:
        """Take the watches from the join's output, where each has the time of its impression."""
        played = outputs["kind"] == PLAYED
        for user, ts, item in zip(*(outputs[name][played].tolist() for name in ("user", "ts", "item")), strict=True):
            if request := self._requests.get((user, ts)):
                request.watched.add(item)

    def table(self, model: int) -> pl.DataFrame:
        rows = [
            (user, ts, lists[model].items.tolist(), lists[model].new, list(watched))
            for (user, ts), (lists, watched) in self._requests.items()
        ]
        table = pl.DataFrame(rows, _COLUMNS, orient="row")
        return table.with_columns(key=joint_key(table["user"].to_numpy(), table["ts"].to_numpy()))

    def _first_requests(self, events: pl.DataFrame, at_most: int) -> pl.DataFrame:
        """One for each of the first users. The features are as a server would have them for these, but not later."""
        if at_most < 1 or "user_id" not in events.columns:
            return events.clear()
        traffic = is_traffic(events)
        self._has_impressions |= (traffic & (events["type"] == IMPRESSION)).any()
        # A request that the clock has reached may have come before, whole or in part.
        unseen = events["ts"] > self._features.now
        requests = events.filter(
            traffic & unseen & (events["type"] == (IMPRESSION if self._has_impressions else WATCH))
        )
        if self._ranks > 1:
            requests = requests.filter(rank_of(hash_text(requests["user_id"]), self._ranks) == 0)
        return requests.filter(pl.col("user_id").is_first_distinct()).head(at_most)

    def _recommend(self, model: Model, requests: pl.DataFrame) -> list[_List]:
        """All requests go in one call, each with what it says of its user and its scene."""
        catalogue, gone, asked = self._features.catalogue, self._withdrawn_since(model).to_list(), []
        for request in requests.iter_rows(named=True):
            context = {name: request[name] for name in self._context if request.get(name) is not None}
            asked.append((request["user_id"], RecommendOptions(k=K, context=context, exclude=gone)))
        lists = []
        for _, page in self._recommenders[model].recommend_each(asked):
            items = hash_text(pl.Series([item["item_id"] for item in page], dtype=pl.String))
            new = self._features.now - catalogue.births(catalogue.table.find(items)) < NEW_FOR * SECOND
            lists.append(_List(items, int(new.sum())))
        return lists

    def _withdrawn_since(self, model: Model) -> pl.Series:
        """The items that a stale index still holds, but that no server would give."""
        available = model.indexer.unchanged()
        rows = np.zeros(0, np.int64) if available is None else np.flatnonzero(~available)
        return self._features.catalogue.ids(rows[model.indexer.index.vectors[rows, -1] > REMOVED / 2]).drop_nulls()
