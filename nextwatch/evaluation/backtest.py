"""Is streaming worth it? One pass over a log tests the online model, and copies of it that are refreshed less often."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import faiss
import numpy as np
import polars as pl

from nextwatch.config import Config
from nextwatch.core.settings import NO_TIME, SECOND, micros
from nextwatch.evaluation.judged import Judged
from nextwatch.evaluation.predictions import (
    NO_RANKS,
    PendingPredictions,
    distinct_watches,
    first_impressions,
    rank_watches,
)
from nextwatch.evaluation.served import ServedLists
from nextwatch.model import Learner, Model
from nextwatch.stream.pipeline import Pipeline, Samples
from nextwatch.stream.sources.files.replay import CHUNK, Replay, is_traffic
from nextwatch.stream.sources.ordering import stack

STALE_MODELS = {"hourly": 3600 * SECOND, "daily": 86400 * SECOND, "frozen": -NO_TIME}  # how often each is refreshed
MAX_STEPS = 4000
MAX_WATCHES, MAX_IMPRESSIONS = 200_000, 1_000_000  # about so many are tested on
MAX_PAIRS = 20_000_000_000  # Each watch is set against every item, so fewer are tested in a large catalogue.
EVENTS_PER_LIST, MIN_LISTS, MAX_LISTS = 100, 300, 10_000  # unless `evaluate.lists` says how many are served

log = logging.getLogger(__name__)


class Findings(NamedTuple):
    judged: dict[str, Judged]  # for each model
    covered: dict[str, int]  # for each model, how many items it retrieved for someone
    items: int  # in the catalogue
    refreshes: dict[str, int]  # for the hourly and the daily copy, after the warm-up
    scenes: dict[int, str]  # names, by key
    counts: dict[str, int]  # what became of the events


def _steps(frames: Iterable[pl.DataFrame], step: int, at_least: int) -> Iterator[pl.DataFrame]:
    """Cut the events where a step of time ends, into frames with `at_least` rows of traffic, or else CHUNK rows."""
    rest = pl.DataFrame()
    for frame in frames:
        rest = stack([rest, frame]) if len(rest) else frame
        periods, start = rest["ts"].fill_null(0).to_numpy() // step, 0
        before = np.concatenate([[0], is_traffic(rest).to_numpy().cumsum()])
        while True:
            last = min(max(int(np.searchsorted(before, before[start] + at_least)) - 1, start), len(rest) - 1)
            stop = min(int(np.searchsorted(periods, periods[last], "right")), start + CHUNK)
            if stop >= len(rest):
                break
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    if len(rest):
        yield rest


@contextlib.contextmanager
def _by_matrix_products() -> Iterator[None]:
    """FAISS searches for one query at a time unless there are thousands, which takes it three times as long."""
    usual, faiss.cvar.distance_compute_blas_threshold = faiss.cvar.distance_compute_blas_threshold, 0
    try:
        yield
    finally:
        faiss.cvar.distance_compute_blas_threshold = usual


class Backtest:
    """Prequential evaluation: after a warm-up, each step of the log is first tested on and then learned from.

    The `rivals` of the online model are copies of it that are refreshed hourly, daily and never, and popularity.
    """

    def __init__(self, config: Config, replay: Replay, rivals: bool = True) -> None:
        self._config, self._replay, traffic = config, replay, replay.traffic
        self._taken, self._warm_up = 0, int(config.evaluate.warm_up * traffic)
        self._judged_events = max(traffic - self._warm_up, 1)
        self._pipeline = Pipeline(config, self._warn_once)
        features = self._features = self._pipeline.features
        self._online = Model(config, features)
        self._learner = Learner(self._online, config)
        self._stale = STALE_MODELS if rivals else {}
        self._models = dict.fromkeys(["online", *self._stale], self._online)
        if rivals:  # A model that never learns scores by popularity alone.
            with_prior = config.retrieval.model_copy(update={"popularity_prior": True})
            self._models["trending"] = Model(config.model_copy(update={"retrieval": with_prior}), features)
        self._periods: dict[str, list[int]] = {name: [] for name in self._stale}  # in which each copy was made
        usual = min(max(traffic // EVENTS_PER_LIST, MIN_LISTS), MAX_LISTS)
        self._lists_wanted, self._lists_served = usual if config.evaluate.lists is None else config.evaluate.lists, 0
        self._lists = ServedLists(config, features, self._lists_wanted)
        self._predictions = PendingPredictions(len(self._models), config, features)
        self._ranks = {name: [NO_RANKS] for name in self._models}
        self._covered = {name: set[int]() for name in self._models}
        self._scenes: dict[int, str] = {}
        self._judging = self._warned = False

    def run(self, on_progress: Callable[[int], None]) -> Findings:
        for events in _steps(self._replay, micros(self._config.evaluate.step), self._replay.traffic // MAX_STEPS):
            self._step(events)
            on_progress(self._pipeline.event_counts.events_read)
        self._predictions.label(self._pipeline.drain().outputs)
        judged = {
            name: Judged(pl.concat(self._ranks[name]), self._lists.table(column), self._predictions.table(column))
            for column, name in enumerate(self._models)
        }
        covered = {name: len(items) for name, items in self._covered.items()}
        refreshes = {name: len(periods) - 1 for name, periods in self._periods.items() if name != "frozen"}
        counts = self._pipeline.event_counts.counts()
        return Findings(judged, covered, len(self._features.catalogue), refreshes, self._scenes, counts)

    def _warn_once(self, letters: pl.DataFrame) -> None:
        if not self._warned:
            self._warned = True
            first = letters.row(0, named=True)
            log.warning("some events cannot be used, such as %(source)s:%(position)d: %(reason)s", first)

    def _step(self, events: pl.DataFrame) -> None:
        times, warm = events["ts"].filter(is_traffic(events)), self._taken >= self._warm_up
        self._taken += len(times)
        if warm and len(times):
            self._judging = True
            self._refresh(times[0])
            self._serve(events)
        samples = self._pipeline.process(events)
        if self._judging:
            self._test(samples, len(times) / self._judged_events)
            if "scene" in events.columns and len(self._scenes) < 1000:
                scenes = events["scene"].drop_nulls().unique()
                self._scenes |= zip(self._pipeline.encoder.keys("scene", scenes).tolist(), scenes, strict=True)
        self._learner.learn([samples])

    def _refresh(self, ts: int) -> None:
        for name in self._models.keys() - self._stale.keys():
            self._models[name].indexer.refresh()
        copy = None
        for name, every in self._stale.items():
            if self._periods[name][-1:] != [ts // every]:
                self._models[name] = copy = copy or self._copy()
                self._periods[name].append(ts // every)

    def _serve(self, events: pl.DataFrame) -> None:
        due = self._lists_wanted * (self._taken - self._warm_up) // self._judged_events
        self._lists_served += self._lists.serve(events, due - self._lists_served, list(self._models.values()))

    def _copy(self) -> Model:
        copy = Model(self._config, self._features)
        copy.restore(self._online.state())
        copy.indexer.refresh()
        return copy

    def _test(self, samples: Samples, share: float) -> None:
        affordable = min(MAX_WATCHES, MAX_PAIRS // max(len(self._features.catalogue), 1))
        watches = distinct_watches(samples, int(affordable * share) + 1)
        distinct = dict.fromkeys(self._models.values()) if watches.size else {}  # Several rows may share one copy.
        with _by_matrix_products():
            found = {
                model: rank_watches(model, self._features, watches, model.indexer.unchanged()) for model in distinct
            }
        for name, model in self._models.items() if found else ():
            ranks, covered = found[model]
            self._ranks[name].append(ranks)
            self._covered[name].update(covered.tolist())
        rows = first_impressions(samples, int(MAX_IMPRESSIONS * share) + 1)
        self._predictions.predict(samples, rows, list(self._models.values()))
        self._predictions.label(samples.outputs)
        self._lists.label(samples.outputs)
