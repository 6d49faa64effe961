"""Puts a model to the test on samples that it has not yet learned."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.core.rows import Queue, Rows
from nextwatch.core.state import record
from nextwatch.model import Model
from nextwatch.quality.measures import K
from nextwatch.stream.facts import CLOSED, CORRECTED, SHOWN
from nextwatch.stream.features import FeatureStore
from nextwatch.stream.pipeline import Samples

_IMPRESSION = record(
    event=np.int64,  # its place in the stream
    ts=np.int64,
    user=np.int64,
    scene=np.int64,
    duration=np.float32,
    counted=np.float32,  # the chance of a watch by the live counters alone
    seconds=np.float32,
    watched=np.bool_,
    closed=np.bool_,
)


def distinct_watches(samples: Samples, at_most: int) -> Rows:
    rows = np.flatnonzero(~(samples.watches.head["repeat"] | samples.watches.head["forget"]))
    return samples.watches.take(rows[:: max(-(-len(rows) // at_most), 1)])


def rank_watches(
    model: Model, features: FeatureStore, watches: Rows, allowed: Array | None = None
) -> tuple[pl.DataFrame, Array]:
    """Where each watched item stood among all items, less the user's history. Also the keys that made a top K."""
    head, items, indexer = watches.head, watches.keys[:, 0], model.indexer
    users = model.towers.user_vectors(watches)
    history = watches.keys[:, slice(*features.layout.history)]
    scores, rows = indexer.index.search(users, K + history.shape[1] + 1, allowed)
    found = indexer.keys[rows]
    eligible = (rows >= 0) & ~(found[:, :, None] == history[:, None, :]).any(axis=2)
    is_target = eligible & (found == items[:, None])
    own_score = np.where(is_target, scores, -np.inf).max(axis=1, initial=-np.inf)
    if model.towers.settings.popularity_prior and len(indexer.index):
        # The index may know of this watch's own impression, which gives the answer away.
        indexed = indexer.popularity[np.where(is_target, rows, 0).max(axis=1, initial=0)]
        own_score += np.where(
            head["chosen"] <= indexer.refreshed_at, np.minimum(np.log(head["popularity"] / indexed), 0), 0
        )
    ranks = 1 + (eligible & ~is_target & (scores >= own_score[:, None])).sum(axis=1)
    ranks = np.where(is_target.any(axis=1) & (ranks <= K), ranks, np.inf)
    table = pl.DataFrame({"ts": head["ts"].copy(), "item_age": head["item_age"].copy(), "rank": ranks})
    return table, np.unique(found[eligible & (eligible.cumsum(axis=1) <= K)])


class Wagers:
    """What some models predicted of impressions as they were shown, and how those have turned out so far."""

    def __init__(self, models: int, features: FeatureStore) -> None:
        self.queue = Queue(np.zeros(0, np.int64), np.zeros(0, _IMPRESSION), np.zeros((0, models, 2), np.float32))
        self._inputs = [features.layout.impression_values.index(x) for x in ("duration_seconds", "likely_watches")]

    def place(self, samples: Samples, rows: Array, models: Sequence[Model]) -> None:
        """On these rows of `samples.shown`, before the models learn from `samples`."""
        shown, facts = samples.shown.take(rows), samples.facts[samples.facts["kind"] == SHOWN][rows]
        impressions, predictions = np.zeros(len(rows), _IMPRESSION), np.full((len(rows), len(models), 2), np.nan)
        for name in ("ts", "user", "scene"):
            impressions[name] = facts[name]
        impressions["event"] = shown.head["event"]
        impressions["duration"], impressions["counted"] = shown.values[:, self._inputs].T
        for column, model in enumerate(models):
            if model.ranker.samples and len(rows):
                predictions[:, column] = np.transpose(model.ranker.predict(shown))
        self.queue.push(facts["sample"], impressions, predictions)

    def settle(self, facts: Array) -> None:
        numbers, impressions, _ = self.queue.live()
        if len(numbers):
            facts = facts[np.isin(facts["kind"], (CLOSED, CORRECTED)) & ~facts["unheard"]]
            rows = np.searchsorted(numbers, facts["sample"]).clip(max=len(numbers) - 1)
            known = numbers[rows] == facts["sample"]
            for name in ("watched", "seconds"):  # An outcome only grows.
                np.maximum.at(impressions[name], rows[known], facts[name][known])
            impressions["closed"][rows[known]] = True

    def table(self, model: int, start: int = 0, stop: int | None = None) -> pl.DataFrame:
        """Of these rows of the queue, those that have both a prediction and an outcome."""
        _, impressions, predictions = (column[start:stop] for column in self.queue.live())
        columns = {name: impressions[name].copy() for name in _IMPRESSION.names or ()}
        columns |= {"chance": predictions[:, model, 0].copy(), "expected": predictions[:, model, 1].copy()}
        return pl.DataFrame(columns, nan_to_null=True).filter("closed", pl.col("chance").is_not_null())
