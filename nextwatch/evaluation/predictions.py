"""A model's predictions on samples that it has not yet learned, and their outcomes."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows, SampleQueue
from nextwatch.core.state import record
from nextwatch.evaluation.measures import PREDICTED, TAKEN, K
from nextwatch.model import Model
from nextwatch.serving.objectives import Objectives
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.join.output import CLOSED, CORRECTED, SHOWN
from nextwatch.stream.pipeline import Samples
from nextwatch.stream.settings import StreamSettings

NO_RANKS = pl.DataFrame(
    schema={"key": pl.Int64, "user": pl.Int64, "ts": pl.Int64, "item_age": pl.Float32, "rank": pl.Float64}
)
_IMPRESSION = record(
    number=np.int64,
    key=np.int64,
    request=np.int64,
    event=np.int64,  # its place in the stream
    ts=np.int64,
    user=np.int64,
    scene=np.int64,
    duration=np.float32,
    baseline=np.float32,  # the probability of a watch by the live counters alone
    incumbent_score=np.float32,
    seconds=np.float32,
    acted=np.uint32,
    watched=np.bool_,
    closed=np.bool_,
)


def joint_key(*keys: Array) -> Array:
    """One key for each row of these hashes or times. It names a sample by what it is, and so alike in every config."""
    return np.asarray(sum(key * (2 * n + 1) for n, key in enumerate(keys)))


def _watch_keys(watches: Rows) -> Array:
    return joint_key(watches.head["user"], watches.keys[:, 0], watches.head["ts"])


def distinct_watches(samples: Samples, at_most: int) -> Rows:
    """A sample of the watches, without repeats. It goes by their keys, so that two configs choose the same ones."""
    rows = np.flatnonzero(~(samples.watches.head["repeat"] | samples.watches.head["forget"]))
    return samples.watches.take(np.sort(rows[np.argsort(_watch_keys(samples.watches)[rows])[:at_most]]))


def first_impressions(samples: Samples, count: int) -> Array:
    """The first `count` rows of `samples.shown`, and the rest of their requests."""
    if count < 1:
        return np.zeros(0, np.int64)
    requests = _request_keys(samples, samples.outputs["event"][samples.outputs["kind"] == SHOWN])
    return np.flatnonzero(np.isin(requests, requests[:count]))


def _request_keys(samples: Samples, events: Array) -> Array:
    """Impressions that have no request id are one request if they share their user and time."""
    user, request, ts = (samples.events[name][events] for name in ("user", "request", "ts"))
    return joint_key(user, np.where(request != 0, request, ts))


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
    known = {name: head[name].copy() for name in ("user", "ts", "item_age")}
    table = pl.DataFrame({"key": _watch_keys(watches), **known, "rank": ranks})
    return table, np.unique(found[eligible & (eligible.cumsum(axis=1) <= K)])


class PendingPredictions:
    """Predictions that wait for delayed labels: what some models said of each impression when it was shown.

    In the queue, `predictions` has the shape (impressions, models, 2 + actions), as `Model.predict` gives them.
    """

    def __init__(self, models: int, settings: StreamSettings, features: FeatureStore) -> None:
        self._objectives, self._actions = Objectives(settings), settings.actions
        self._shape = models, 2 + len(self._actions)
        self.queue = SampleQueue(
            "number", head=np.zeros(0, _IMPRESSION), predictions=np.zeros((0, *self._shape), np.float32)
        )
        self._inputs = [features.layout.impression_values.index(x) for x in ("duration_seconds", "likely_watches")]

    def predict(self, samples: Samples, rows: Array, models: Sequence[Model]) -> None:
        """Predict these rows of `samples.shown`. Call it before the models learn from `samples`."""
        shown, outputs = samples.shown.take(rows), samples.outputs[samples.outputs["kind"] == SHOWN][rows]
        impressions, predictions = np.zeros(len(rows), _IMPRESSION), np.full((len(rows), *self._shape), np.nan)
        for name in ("ts", "user", "scene"):
            impressions[name] = outputs[name]
        impressions["number"], impressions["event"] = outputs["sample"], shown.head["event"]
        impressions["key"] = joint_key(outputs["identity"], outputs["ts"])
        impressions["request"] = _request_keys(samples, outputs["event"])
        impressions["incumbent_score"] = samples.events["incumbent_score"][outputs["event"]]
        impressions["duration"], impressions["baseline"] = shown.values[:, self._inputs].T
        queries, query_of = np.unique(samples.query_of[rows], return_inverse=True)
        for model in dict.fromkeys(models):
            if model.ranker.samples and len(rows):
                vectors = model.towers.query_vectors(samples.queries.take(queries))
                predicted = model.ranker.predict(model.with_tower_scores(shown, vectors, query_of))
                predictions[:, [one is model for one in models]] = predicted.T[:, None]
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
            np.bitwise_or.at(impressions["acted"], rows[known], outputs["acted"][known])
            impressions["closed"][rows[known]] = True

    def table(self, model: int, start: int = 0, stop: int | None = None) -> pl.DataFrame:
        """Of these rows of the queue, those that have both a prediction and an outcome."""
        impressions, predictions = (column[start:stop] for column in self.queue.live())
        columns = {name: impressions[name].copy() for name in _IMPRESSION.names or ()}
        predicted = predictions[:, model].T.copy()
        columns |= {"probability": predicted[0], "expected": predicted[1], "value": self._objectives.values(predicted)}
        for bit, action in enumerate(self._actions):
            columns |= {TAKEN + action: impressions["acted"] >> bit & 1 == 1, PREDICTED + action: predicted[2 + bit]}
        return pl.DataFrame(columns, nan_to_null=True).filter("closed", pl.col("probability").is_not_null())
