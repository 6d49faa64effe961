"""The daemon's rolling quality. It tests on a bounded sample of the traffic, and changes nothing that is learned."""

import logging
import time
from collections import defaultdict, deque
from typing import Any

import numpy as np
import polars as pl
from river import drift, stats, utils

from nextwatch.core.schedule import Schedule
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.evaluation import measures
from nextwatch.evaluation.predictions import PendingPredictions, distinct_watches, rank_watches
from nextwatch.model import Model
from nextwatch.stream.pipeline import Pipeline, Samples

WATCHES, IMPRESSIONS = 200, 1000  # in one round of measuring
ROUNDS = 20  # in a rolling figure
IMPRESSIONS_PER_SECOND = 20
COMPARED_ROUNDS = 8  # over which a model is set against its baseline
ALERT_FOR = 600  # seconds
_NOISE = 0.03  # ADWIN's bounds suit noise of about 1, and a round's recall or AUC has about this much.
_CLEAR_GAIN = 0.04  # A baseline that is less than this above chance proves nothing.
_COLLAPSES = {
    "recall": (1 / 2, "recall has collapsed to under half that of popularity alone"),
    "auc": (1 / 3, "the ranker's AUC has collapsed to far below that of plain counters"),
}

log = logging.getLogger(__name__)


class Monitor:
    """Prequential (test-then-train) metrics over a rolling window, with ADWIN to detect drift.

    It measures in rounds of some hundreds of samples. Recall is compared with that of popularity alone, and AUC with
    that of plain counters; the quality gate acts on those comparisons.
    """

    def __init__(self, model: Model, pipeline: Pipeline) -> None:
        self._model, self._pipeline = model, pipeline
        self._searches = Schedule(0, share=0.05)
        self._ranks: list[pl.DataFrame] = []
        self._covered: set[int] = set()
        self._predictions, self._closed = PendingPredictions(1, pipeline.features), 0
        self._allowance, self._now = 0.0, NO_TIME
        self._means: dict[str, Any] = defaultdict(lambda: utils.Rolling(stats.Mean, window_size=ROUNDS))
        self._detectors: dict[str, Any] = {name: drift.ADWIN(clock=1) for name in ("recall", "auc")}
        self._drifted: dict[str, float] = {}
        # For each round: the model's gain over chance, the baseline's, and the place in the stream.
        self._gains = {name: deque[tuple[float, float, int]](maxlen=COMPARED_ROUNDS) for name in _COLLAPSES}

    def figures(self) -> dict[str, float]:
        means = {name: mean.get() for name, mean in self._means.items()}
        for name in ("pcoc", "watch_pcoc"):
            predicted, actual = means.pop(f"{name} predicted", 0), means.pop(f"{name} actual", 0)
            means |= {name: predicted / actual} if actual else {}
        return means

    def alerts(self) -> dict[str, str]:
        names = [name for name, at in self._drifted.items() if time.monotonic() - at < ALERT_FOR]
        return {"drift": f"{' and '.join(names)} has fallen"} if names else {}

    def collapse(self) -> tuple[str, int] | None:
        """If quality has collapsed: the reason, and how many events had been read before the bad rounds began.

        The model is compared with baselines on the same traffic, so harder traffic is no collapse.
        """
        for name, (share, reason) in _COLLAPSES.items():
            if len(rounds := self._gains[name]) == COMPARED_ROUNDS:
                own, baseline, _ = np.mean(rounds, axis=0)
                if baseline > _CLEAR_GAIN and own < share * baseline:
                    return reason, rounds[0][2]
        return None

    def has_measured(self, reason: str) -> bool:
        """Whether it has enough rounds to confirm, or rule out, a collapse for this reason."""
        return any(len(self._gains[name]) == COMPARED_ROUNDS for name in _COLLAPSES if _COLLAPSES[name][1] == reason)

    def observe(self, samples: Samples) -> None:
        """Call before the model learns from `samples`."""
        if samples.watches.size and len(self._model.indexer.index):
            self._searches.run_if_due(lambda: self._test_retrieval(samples))
        earned = IMPRESSIONS_PER_SECOND * max(samples.now - self._now, 0) / SECOND
        self._allowance, self._now = min(self._allowance + earned, IMPRESSIONS), samples.now
        rows = np.arange(min(samples.shown.size, int(self._allowance)))
        self._allowance -= len(rows)
        self._predictions.predict(samples, rows, [self._model])
        self._predictions.label(samples.outputs)
        self._test_ranker()

    def _test_retrieval(self, samples: Samples) -> None:
        features = self._pipeline.features
        watches, indexer = distinct_watches(samples, WATCHES), self._model.indexer
        ranks, covered = rank_watches(self._model, features, watches)
        self._ranks.append(ranks.with_columns(popularity=watches.head["popularity"].copy()))
        self._covered.update(covered.tolist())
        if sum(map(len, self._ranks)) >= WATCHES:
            coverage = len(self._covered) / len(features.catalogue)
            ranks, popularity = pl.concat(self._ranks), indexer.popularity[: len(indexer.index)]
            figures = measures.retrieval(ranks)
            self._record(figures | {"coverage": coverage})
            place = min(measures.K, len(popularity))
            trending = (ranks["popularity"].to_numpy() >= np.partition(popularity, -place)[-place]).mean()
            self._gains["recall"].append((figures["recall"] or 0, trending, self._pipeline.event_counts.events_read))
            self._ranks, self._covered = [], set()

    def _test_ranker(self) -> None:
        """AUC is taken when the windows close. What rests on watch time waits for the late watches."""
        queue = self._predictions.queue
        impressions, _ = queue.live()
        while impressions["closed"][self._closed + IMPRESSIONS - 1 :].any():
            table = self._predictions.table(0, self._closed, self._closed + IMPRESSIONS)
            watched = table["watched"].to_numpy()
            auc, baseline = (measures.concordance(watched, table[x].to_numpy()) for x in ("probability", "baseline"))
            self._record({"auc": auc})
            if auc is not None and baseline is not None:
                self._gains["auc"].append((auc - 0.5, baseline - 0.5, table["event"][0]))
            self._closed += IMPRESSIONS
        for _ in range(queue.count_before(np.array([self._pipeline.oldest_impression]))[0] // IMPRESSIONS):
            table = self._predictions.table(0, 0, IMPRESSIONS)
            figures = measures.ranking(table)
            self._record({name: figures[name] for name in ("xauc", "per_user_loss")})
            for name, pair in {"pcoc": ("expected", "seconds"), "watch_pcoc": ("probability", "watched")}.items():
                predicted, actual = table.select(pl.col(pair).sum()).row(0)
                self._record({f"{name} predicted": predicted, f"{name} actual": actual})
            queue.drop(IMPRESSIONS)
            self._closed = max(self._closed - IMPRESSIONS, 0)

    def _record(self, figures: measures.Figures) -> None:
        for name, value in figures.items():
            if value is None:
                continue
            self._means[name].update(value)
            if (detector := self._detectors.get(name)) is not None:
                usual = detector.estimation * _NOISE
                detector.update(value / _NOISE)
                if detector.drift_detected and detector.estimation * _NOISE < usual:
                    self._drifted[name] = time.monotonic()
                    log.warning("drift: %s has fallen from %.3f to %.3f", name, usual, value)
