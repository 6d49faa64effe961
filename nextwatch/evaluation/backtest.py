"""Is streaming worth it? One pass over a log tests the online model, and copies of it that are refreshed less often."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from nextwatch.config import Config
from nextwatch.console import iso_time
from nextwatch.core.errors import InputError
from nextwatch.core.jit import Array
from nextwatch.core.settings import NO_TIME, SECOND, micros
from nextwatch.evaluation import measures
from nextwatch.evaluation.predictions import PendingPredictions, distinct_watches, rank_watches
from nextwatch.model import Learner, Model
from nextwatch.stream.pipeline import Pipeline, Samples
from nextwatch.stream.sources.files.replay import CHUNK, Replay, is_traffic
from nextwatch.stream.sources.ordering import stack

STALE_MODELS = {"hourly": 3600 * SECOND, "daily": 86400 * SECOND, "frozen": -NO_TIME}  # how often each is refreshed
MAX_STEPS = 4000
MAX_WATCHES, MAX_IMPRESSIONS = 200_000, 1_000_000  # about so many are tested on
MAX_PAIRS = 20_000_000_000  # Each watch is set against every item, so fewer are tested in a large catalogue.
PERIODS = 24  # points in a plot over time
_DURATIONS = (15, 30, 60, 120, 300, 600, 1800)

log = logging.getLogger(__name__)


def evaluate(config: Config, replay: Replay, on_progress: Callable[[int, int], None]) -> dict[str, Any]:
    backtest = _Backtest(config, replay.traffic)
    for events in _steps(replay, micros(config.evaluate.step), replay.traffic // MAX_STEPS):
        backtest.step(events)
        on_progress(backtest.pipeline.event_counts.events_read, replay.total)
    return backtest.results()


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


class _Backtest:
    """Prequential evaluation: after a warm-up, each step of the log is first tested on and then learned from.

    The online model is compared with copies of it that are refreshed hourly, daily and never, and with popularity.
    """

    def __init__(self, config: Config, traffic: int) -> None:
        self._config, self._warm_up = config, int(config.evaluate.warm_up * traffic)
        self._taken, self._judged_events = 0, max(traffic - self._warm_up, 1)
        self.pipeline = Pipeline(config, self._warn_once)
        features = self._features = self.pipeline.features
        self._online = Model(config, features)
        self._learner = Learner(self._online, config)
        # A model that never learns scores by popularity alone.
        with_prior = config.retrieval.model_copy(update={"popularity_prior": True})
        untrained = config.model_copy(update={"retrieval": with_prior})
        self._models = dict.fromkeys(["online", *STALE_MODELS], self._online) | {"trending": Model(untrained, features)}
        self._periods: dict[str, int] = {}
        self._predictions = PendingPredictions(len(self._models), features)
        self._ranks: dict[str, list[pl.DataFrame]] = {name: [] for name in self._models}
        self._covered = {name: set[int]() for name in self._models}
        self._scenes: dict[int, str] = {}
        self._warned = False

    def _warn_once(self, letters: pl.DataFrame) -> None:
        if not self._warned:
            self._warned = True
            first = letters.row(0, named=True)
            log.warning("some events cannot be used, such as %(source)s:%(position)d: %(reason)s", first)

    def step(self, events: pl.DataFrame) -> None:
        times, judged = events["ts"].filter(is_traffic(events)), self._taken >= self._warm_up
        self._taken += len(times)
        if judged and len(times):
            self._refresh(times[0])
        samples = self.pipeline.process(events)
        if judged and self._periods:
            self._test(samples, len(times) / self._judged_events)
            if "scene" in events.columns and len(self._scenes) < 1000:
                scenes = events["scene"].drop_nulls().unique()
                self._scenes |= zip(self.pipeline.encoder.keys("scene", scenes).tolist(), scenes, strict=True)
        self._learner.learn([samples])

    def _refresh(self, ts: int) -> None:
        for name in ("online", "trending"):
            self._models[name].indexer.refresh()
        copy = None
        for name, every in STALE_MODELS.items():
            if self._periods.get(name) != ts // every:
                copy = copy or self._copy()
                self._models[name], self._periods[name] = copy, ts // every

    def _copy(self) -> Model:
        copy = Model(self._config, self._features)
        copy.restore(self._online.state())
        copy.indexer.refresh()
        return copy

    def _test(self, samples: Samples, share: float) -> None:
        affordable = min(MAX_WATCHES, MAX_PAIRS // max(len(self._features.catalogue), 1))
        watches = distinct_watches(samples, int(affordable * share) + 1)
        for name, model in self._models.items() if watches.size else ():
            ranks, covered = rank_watches(model, self._features, watches, model.indexer.unchanged())
            self._ranks[name].append(ranks)
            self._covered[name].update(covered.tolist())
        rows: Array = np.arange(min(samples.shown.size, int(MAX_IMPRESSIONS * share) + 1))
        self._predictions.predict(samples, rows, list(self._models.values()))
        self._predictions.label(samples.outputs)

    def results(self) -> dict[str, Any]:
        self._predictions.label(self.pipeline.drain().outputs)
        nothing = pl.DataFrame(schema={"ts": pl.Int64, "item_age": pl.Float32, "rank": pl.Float64})
        watches = {name: pl.concat([nothing, *parts]) for name, parts in self._ranks.items()}
        impressions = {name: self._predictions.table(column) for column, name in enumerate(self._models)}
        times = np.sort(np.concatenate([watches["online"]["ts"], impressions["online"]["ts"]]))
        if not len(times):
            raise InputError("there is nothing to judge: no watch or impression follows the warm-up")

        def figures(name: str, start: int = NO_TIME, stop: int = -NO_TIME) -> measures.Figures:
            within = pl.col("ts").is_between(start, stop, "left")
            return measures.retrieval(watches[name].filter(within)) | measures.ranking(impressions[name].filter(within))

        def coverage(name: str) -> float | None:
            return len(self._covered[name]) / len(self._features.catalogue) if len(watches[name]) else None

        edges = np.unique([*times[np.arange(PERIODS) * len(times) // PERIODS], times[-1] + 1]).tolist()
        over_time = [
            {"model": name, "from": iso_time(start / SECOND)} | figures(name, start, stop)
            for name in self._models
            for start, stop in itertools.pairwise(edges)
        ]
        judged = {"watches": len(watches["online"]), "impressions": len(impressions["online"])}
        return self.pipeline.event_counts.counts() | {
            "judged": judged | {"from": iso_time(edges[0] / SECOND), "to": iso_time(edges[-1] / SECOND)},
            "models": {name: figures(name) | {"coverage": coverage(name)} for name in self._models},
            "calibration": self._calibration(impressions["online"]),
            "over_time": over_time,
        }

    def _calibration(self, impressions: pl.DataFrame) -> dict[str, Any]:
        bounds = itertools.pairwise((0, *_DURATIONS))
        labels = [*(f"{low}-{high} s" for low, high in bounds), f"over {_DURATIONS[-1]} s"]
        busiest = impressions["scene"].value_counts().sort("count", "scene", descending=True)["scene"][:12]
        scenes = {key: self._scenes[key] for key in busiest if key in self._scenes}
        band = pl.sum_horizontal(pl.col("duration") > bound for bound in _DURATIONS)
        groups = {
            "decile": (pl.col("expected").rank("ordinal").cast(pl.Int64) - 1) * 10 // pl.len() + 1,
            "duration": pl.when(pl.col("duration").is_not_null()).then(
                band.replace_strict(dict(enumerate(labels)), return_dtype=pl.Enum(labels))
            ),
            "scene": pl.col("scene").replace_strict(scenes, default=None, return_dtype=pl.String),
        }
        return {name: measures.calibration(impressions, group) for name, group in groups.items()}
