"""The model that is served, and the learner that trains it."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from nextwatch.config import Config
from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.state import State, Stateful, nest, stored, unnest
from nextwatch.indexer import Indexer
from nextwatch.models.batching import Due
from nextwatch.models.layers.devices import device_of, threads_at
from nextwatch.models.ranking.ranker import Ranker
from nextwatch.models.ranking.training import RankerTrainer
from nextwatch.models.retrieval.towers import Towers
from nextwatch.models.retrieval.training import TowerTrainer
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.join.output import SHOWN
from nextwatch.stream.pipeline import Samples

QUERY_BLOCK = 96  # for `Network.predict`, so that training gets the same result however the stream is cut


class Model(Stateful):
    """All that is learned and served: the retrieval towers, the index of their item vectors, and the ranker."""

    towers: Towers = stored("towers")
    ranker: Ranker = stored("ranker")
    indexer: Indexer = stored("indexer")

    def __init__(self, config: Config, features: FeatureStore) -> None:
        budget, device = config.memory.embeddings, device_of(config.device)
        self.towers = Towers(features.layout, config.retrieval, budget * 7 // 8, config.seed, device)
        self.ranker = Ranker(features.layout, config.ranker, budget // 8, config.seed, device)
        self.indexer = Indexer(self.towers, features, config.index)

    def predict(self, pairs: Rows, vectors: Array, query_of: Array) -> Array:
        """`Ranker.predict`, once `Towers.scores` of the same arguments has been written into `pairs`."""
        pairs.values[:, self.ranker.layout.tower_scores] = self.towers.scores(pairs, vectors, query_of)
        return self.ranker.predict(pairs)

    def delta(self, learned: bool = True) -> State:
        """If nothing was `learned`, the dense layers need not be sent again."""
        return super().delta() if learned else nest("indexer", self.indexer.delta())

    def patch(self, delta: State) -> None:
        return super().patch(delta) if "ranker.base" in delta else self.indexer.patch(unnest("indexer", delta))

    def occupancy(self) -> dict[str, float]:
        tables = {"item": self.towers.items, "history": self.towers.history, "token": self.towers.tokens}
        tables["ranker"] = self.ranker.embeddings
        return {f"{name}_embeddings": embeddings.table.occupancy for name, embeddings in tables.items()}


class _TowerScores:
    """Scores each new impression with the towers as they were when it was shown, before they learned of its watch."""

    def __init__(self, towers: Towers, samples: Samples) -> None:
        self._towers, self._samples, self._done = towers, samples, 0
        self._events = samples.shown.head["event"].copy()
        shown = samples.outputs["event"][samples.outputs["kind"] == SHOWN]
        self._times = np.maximum.accumulate(samples.events["now"][shown])
        self._scores = np.zeros((samples.shown.size, len(towers.layout.tower_scores)), np.float32)

    def catch_up(self, due: Due) -> None:
        """Call before each step of the towers."""
        self._score(int(max(self._events.searchsorted(due.event, "right"), self._times.searchsorted(due.time))))

    def finish(self) -> None:
        self._score(len(self._scores))
        self._samples.set_tower_scores(self._scores)

    def _score(self, stop: int) -> None:
        samples = self._samples
        while (start := self._done) < stop:
            first = samples.query_of[start]
            self._done = end = min(int(samples.query_of.searchsorted(first + QUERY_BLOCK)), stop)
            queries, pairs = (
                samples.queries.between(first, samples.query_of[end - 1] + 1),
                samples.shown.between(start, end),
            )
            vectors = self._towers.query_vectors(queries, QUERY_BLOCK)
            self._scores[start:end] = self._towers.scores(pairs, vectors, samples.query_of[start:end] - first)


class Learner(Stateful):
    """Trains a model: the towers on watches, and the ranker on impressions. Servers need none of its state."""

    towers: TowerTrainer = stored("towers")
    ranker: RankerTrainer = stored("ranker")

    def __init__(self, model: Model, config: Config) -> None:
        self.towers, self.ranker = TowerTrainer(model.towers), RankerTrainer(model.ranker)
        self._model, self._threads = model, config.threads or torch.get_num_threads()

    def learn(
        self, stream: Iterable[Samples], before: Callable[[Samples], None] = lambda samples: None, flush: bool = False
    ) -> None:
        """Train on each part of the stream in turn. The ranker has most to do, so it gets a thread of its own.

        It needs the towers' scores, so it runs one part behind them. `before` is called while neither is training.
        Another thread shares the towers' rehearsal, which is most of the work on a quiet stream.
        """
        threads = max(self._threads // 2, 1)
        with (
            threads_at(threads),
            ThreadPoolExecutor(1, "ranker", torch.set_num_threads, (threads,)) as worker,
            self.towers.second_thread() if self._threads > 1 else contextlib.nullcontext(),
        ):
            ranking: Future[None] | None = None
            scored: Samples | None = None
            for samples in stream:
                if ranking:
                    ranking.result()
                before(samples)
                if scored and self._threads > 1 and scored.impressions.size > self.ranker.settings.batch_size:
                    ranking = worker.submit(self.ranker.learn, scored.impressions, scored.now, flush)
                elif scored:
                    self.ranker.learn(scored.impressions, scored.now, flush)
                scores = _TowerScores(self._model.towers, samples)
                self.towers.learn(samples.watches, samples.now, flush, scores.catch_up)
                scores.finish()
                scored = samples
            if ranking:
                ranking.result()
            if scored:
                self.ranker.learn(scored.impressions, scored.now, flush)

    @property
    def batches(self) -> int:
        return sum(part.optimiser.steps + part.optimiser.skipped for part in (self.towers, self.ranker))

    def status(self) -> dict[str, dict[str, float]]:
        parts = {"retrieval": self.towers, "ranker": self.ranker}
        return {
            "steps": {name: part.optimiser.steps for name, part in parts.items()},
            "skipped_batches": {name: part.optimiser.skipped for name, part in parts.items()},
            "loss": {name: part.loss for name, part in parts.items()},
        }
