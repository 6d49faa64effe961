"""A model's predictions on samples that it has not yet learned, and their outcomes."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows, SampleQueue
from nextwatch.core.state import record
from nextwatch.evaluation.measures import K
from nextwatch.model import Model
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.join.output import CLOSED, CORRECTED, SHOWN
from nextwatch.stream.pipeline import Samples

_IMPRESSION = record(
    number=np.int64,
    event=np.int64,  # its place in the stream
    ts=np.int64,
    user=np.int64,
    scene=np.int64,
    duration=np.float32,
    baseline=np.float32,  # the probability of a watch by the live counters alone
    seconds=np.float32,
    watched=np.bool_,
    closed=np.bool_,
)


def distinct_watches(samples: Samples, at_most: int) -> Rows:
    """An even sample of the watches, without repeats."""
    rows = np.flatnonzero(~(samples.watches.head["repeat"] | samples.watches.head["forget"]))
    return samples.watches.take(rows[:: max(-(-len(rows) // at_most), 1)])


def rank_watches(
    model: Model, features: FeatureStore, watches: Rows, allowed: Array | None = None
) -> tuple[pl.DataFrame, Array]:
    """The rank of each watched item among all items but the user's history, which is infinite past the top K.

    Also returns the keys of all items that were in some user's top K, for coverage.
    """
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
        leak = np.minimum(np.log(head["popularity"] / indexed), 0)
        own_score += np.where(head["chosen"] <= indexer.refreshed_at, leak, 0)
    ranks = 1 + (eligible & ~is_target & (scores >= own_score[:, None])).sum(axis=1)
    ranks = np.where(is_target.any(axis=1) & (ranks <= K), ranks, np.inf)
    table = pl.DataFrame({"ts": head["ts"].copy(), "item_age": head["item_age"].copy(), "rank": ranks})
    return table, np.unique(found[eligible & (eligible.cumsum(axis=1) <= K)])


class PendingPredictions:
    """Predictions that wait for delayed labels: what some models said of each impression when it was shown.

    In the queue, `predictions` has the shape (impressions, models, 2): the watch probability, and the expected seconds.
    """

    def __init__(self, models: int, features: FeatureStore) -> None:
        self.queue = SampleQueue(
            "number", head=np.zeros(0, _IMPRESSION), predictions=np.zeros((0, models, 2), np.float32)
        )
        self._inputs = [features.layout.impression_values.index(x) for x in ("duration_seconds", "likely_watches")]

    def predict(self, samples: Samples, rows: Array, models: Sequence[Model]) -> None:
        """Predict these rows of `samples.shown`. Call it before the models learn from `samples`."""
        shown, outputs = samples.shown.take(rows), samples.outputs[samples.outputs["kind"] == SHOWN][rows]
        impressions, predictions = np.zeros(len(rows), _IMPRESSION), np.full((len(rows), len(models), 2), np.nan)
        for name in ("ts", "user", "scene"):
            impressions[name] = outputs[name]
        impressions["number"], impressions["event"] = outputs["sample"], shown.head["event"]
        impressions["duration"], impressions["baseline"] = shown.values[:, self._inputs].T
        queries, query_of = np.unique(samples.query_of[rows], return_inverse=True)
        for column, model in enumerate(models):
            if model.ranker.samples and len(rows):
                vectors = model.towers.query_vectors(samples.queries.take(queries))
                predictions[:, column] = model.predict(shown, vectors, query_of)[:2].T
        self.queue.push(impressions, predictions)

    def label(self, outputs: Array) -> None:
        """Take the labels from the join's output, late corrections included."""
        impressions, _ = self.queue.live()
        if len(impressions):
            outputs = outputs[np.isin(outputs["kind"], (CLOSED, CORRECTED)) & ~outputs["unheard"]]
            rows = self.queue.find(outputs["sample"])
            known = rows >= 0
            for name in ("watched", "seconds"):  # An outcome only grows.
                np.maximum.at(impressions[name], rows[known], outputs[name][known])
            impressions["closed"][rows[known]] = True

    def table(self, model: int, start: int = 0, stop: int | None = None) -> pl.DataFrame:
        """Of these rows of the queue, those that have both a prediction and an outcome."""
        impressions, predictions = (column[start:stop] for column in self.queue.live())
        columns = {name: impressions[name].copy() for name in _IMPRESSION.names or ()}
        columns |= {"probability": predictions[:, model, 0].copy(), "expected": predictions[:, model, 1].copy()}
        return pl.DataFrame(columns, nan_to_null=True).filter("closed", pl.col("probability").is_not_null())
