"""The daemon's rolling quality. It tests on a bounded sample of the traffic, and changes nothing that is learned."""

import logging
import time
from collections import defaultdict, deque
from typing import Any

import numpy as np
import polars as pl
from river import drift

from nextwatch.config import Config
from nextwatch.core.jit import Array
from nextwatch.core.schedule import Schedule
from nextwatch.core.settings import NO_TIME, SECOND, micros
from nextwatch.evaluation import measures
from nextwatch.evaluation.predictions import PendingPredictions, distinct_watches, first_impressions, rank_watches
from nextwatch.evaluation.ratios import Ratio, Ratios
from nextwatch.evaluation.served import ServedLists
from nextwatch.model import Model
from nextwatch.stream.pipeline import Pipeline, Samples

WATCHES, IMPRESSIONS = 200, 1000  # in one round of measuring
ROUNDS = 20  # in a rolling figure
IMPRESSIONS_PER_SECOND, LISTS_PER_SECOND = 20, 2  # at most, in stream time
LISTS_AT_ONCE, LISTS = 32, 5000  # The served figures are of the newest LISTS, once those have MIN_LIST_WATCHES.
MIN_LIST_WATCHES = 20
COMPARED_ROUNDS = 8  # over which a model is set against its baseline
ALERT_FOR = 600  # seconds
_NOISE = 0.03  # ADWIN's bounds suit noise of about 1, and a round's recall or AUC has about this much.
_CLEAR_GAIN = 0.04  # A baseline that is less than this above chance proves nothing.
_COLLAPSES = {
    "recall": (1 / 2, "recall has collapsed to under half that of popularity alone"),
    "auc": (1 / 3, "the ranker's AUC has collapsed to far below that of plain counters"),
}

log = logging.getLogger(__name__)


class _Allowance:
    """A token bucket that fills with stream time. It may be overdrawn."""

    def __init__(self, per_second: float, at_most: int) -> None:
        self._per_second, self._at_most, self._tokens, self._now = per_second, at_most, 0.0, NO_TIME

    def at(self, now: int) -> int:
        earned = self._per_second * max(now - self._now, 0) / SECOND
        self._tokens, self._now = min(self._tokens + earned, self._at_most), now
        return int(self._tokens)

    def spend(self, tokens: int) -> None:
        self._tokens -= tokens


class Monitor:
    """Prequential (test-then-train) metrics over a rolling window, with ADWIN to detect drift.

    It measures in rounds of some hundreds of samples. Recall is compared with that of popularity alone, and AUC with
    that of plain counters; the quality gate acts on those comparisons.
    """

    def __init__(self, config: Config, model: Model, pipeline: Pipeline, ranks: int = 1) -> None:
        self._model, self._pipeline = model, pipeline
        self._searches, self._serving, self._summing = (Schedule(0, share) for share in (0.05, 0.03, 0.01))
        self._ranks: list[pl.DataFrame] = []
        self._covered: set[int] = set()
        self._predictions, self._closed = PendingPredictions(1, config, pipeline.features), 0
        self._config, self._filled = config, deque[int]()  # the stream's clock when each waiting round was complete
        self._lists = ServedLists(config, pipeline.features, LISTS, ranks)
        self._served: measures.Figures = {}
        self._impression_allowance = _Allowance(IMPRESSIONS_PER_SECOND, IMPRESSIONS)
        self._list_allowance = _Allowance(LISTS_PER_SECOND, LISTS_AT_ONCE)
        self._sums = defaultdict[str, deque[tuple[float, float]]](lambda: deque(maxlen=ROUNDS))  # of each round's Ratio
        self._detectors: dict[str, Any] = {name: drift.ADWIN(clock=1) for name in ("recall", "auc")}
        self._drifted: dict[str, float] = {}
        # For each round: the model's gain over chance, the baseline's, and the place in the stream.
        self._gains = {name: deque[tuple[float, float, int]](maxlen=COMPARED_ROUNDS) for name in _COLLAPSES}

    def figures(self) -> dict[str, float]:
        self._summing.run_if_due(self._sum_up_lists)
        rolling = {name: Ratio(*np.transpose(sums)).value for name, sums in self._sums.items()}
        return {name: value for name, value in (rolling | self._served).items() if value is not None}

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

    def preview(self, events: pl.DataFrame) -> None:
        """Call before the pipeline takes `events`."""
        if len(self._model.indexer.index) and (count := self._list_allowance.at(self._pipeline.features.now)):
            self._serving.run_if_due(
                lambda: self._list_allowance.spend(self._lists.serve(events, count, [self._model]))
            )

    def observe(self, samples: Samples) -> None:
        """Call before the model learns from `samples`."""
        if samples.watches.size and len(self._model.indexer.index):
            self._searches.run_if_due(lambda: self._test_retrieval(samples))
        rows = first_impressions(samples, self._impression_allowance.at(samples.now))
        self._impression_allowance.spend(len(rows))
        self._predictions.predict(samples, rows, [self._model])
        self._predictions.label(samples.outputs)
        self._lists.label(samples.outputs)
        self._test_ranker()

    def _sum_up_lists(self) -> None:
        ratios = measures.served(lists := self._lists.table(0))
        if ratios["served_recall"].wholes.sum() >= MIN_LIST_WATCHES:
            coverage = measures.items_served(lists) / len(self._pipeline.features.catalogue)
            self._served = measures.values(ratios) | {"served_coverage": coverage}

    def _test_retrieval(self, samples: Samples) -> None:
        features = self._pipeline.features
        watches, indexer = distinct_watches(samples, WATCHES), self._model.indexer
        ranks, covered = rank_watches(self._model, features, watches)
        self._ranks.append(ranks.with_columns(popularity=watches.head["popularity"].copy()))
        self._covered.update(covered.tolist())
        if sum(map(len, self._ranks)) >= WATCHES:
            coverage = Ratio(np.array(len(self._covered)), np.array(len(features.catalogue)))
            ranks, popularity = pl.concat(self._ranks), indexer.popularity[: len(indexer.index)]
            recall = self._record(measures.retrieval(ranks) | {"coverage": coverage})["recall"]
            place = min(measures.K, len(popularity))
            trending = (ranks["popularity"].to_numpy() >= np.partition(popularity, -place)[-place]).mean()
            self._gains["recall"].append((recall or 0, trending, self._pipeline.event_counts.events_read))
            self._ranks, self._covered = [], set()

    def _test_ranker(self) -> None:
        """AUC is taken when the windows close. What rests on watch time or on actions waits for the late ones."""
        queue = self._predictions.queue
        impressions, _ = queue.live()
        while impressions["closed"][self._closed + IMPRESSIONS - 1 :].any():
            table = self._predictions.table(0, self._closed, self._closed + IMPRESSIONS)
            auc = self._record(measures.of_watches(table))["auc"]
            baseline = measures.concordance(table["watched"].to_numpy(), table["baseline"].to_numpy())
            if auc is not None and baseline is not None:
                self._gains["auc"].append((auc - 0.5, baseline - 0.5, table["event"][0]))
            self._closed += IMPRESSIONS
        self._filled.extend([self._pipeline.features.now] * (len(queue) // IMPRESSIONS - len(self._filled)))
        while self._filled and self._has_ended(queue.live()[0][:IMPRESSIONS]):
            self._filled.popleft()
            table = self._predictions.table(0, 0, IMPRESSIONS)
            self._record(measures.of_time_and_actions(table) | measures.totals(table))
            queue.drop(IMPRESSIONS)
            self._closed = max(self._closed - IMPRESSIONS, 0)

    def _has_ended(self, impressions: Array) -> bool:
        """Whether the longest video of the oldest round would have ended, had it been started as the horizon did."""
        join, pipeline = self._config.join, self._pipeline
        self._filled[0] = min(self._filled[0], pipeline.features.now)  # The clock may have been misled then.
        longest = min(float(np.fmax.reduce(impressions["duration"], initial=0)), self._config.input.max_watch_time)
        return self._filled[0] + micros(join.window + join.horizon + longest) < pipeline.clock.watermark

    def _record(self, ratios: Ratios) -> measures.Figures:
        """Take in one round, and return its figures."""
        figures = measures.values(ratios)
        for name, value in figures.items():
            self._sums[name].append(ratios[name].sums)
            if value is not None and (detector := self._detectors.get(name)) is not None:
                usual = detector.estimation * _NOISE
                detector.update(value / _NOISE)
                if detector.drift_detected and detector.estimation * _NOISE < usual:
                    self._drifted[name] = time.monotonic()
                    log.warning("drift: %s has fallen from %.3f to %.3f", name, usual, value)
        return figures
