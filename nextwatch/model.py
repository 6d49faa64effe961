"""The model that is served, and the learner that trains it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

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

QUERY_BLOCK = 32  # for `Network.predict`, so that training gets the same result however the stream is cut
THREADS_ABOVE = 512  # outputs of the join. For fewer, a thread costs more than it saves.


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

    def with_tower_scores(self, pairs: Rows, vectors: Array, query_of: Array) -> Rows:
        """`pairs`, ready for the ranker once `Towers.scores` of the same arguments has been written into them."""
        pairs.values[:, self.ranker.layout.tower_scores] = self.towers.scores(pairs, vectors, query_of)
        return pairs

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
    """Scores each new impression with the towers as they were when it was shown, before they learned of its watch.

    Those that the ranker will pass over get NaN.
    """

    def __init__(self, towers: Towers, samples: Samples) -> None:
        self._towers, self.samples, self._done = towers, samples, 0
        self._rows = np.flatnonzero(~samples.shown.head["thinned"])
        self._queries, self._query_of = np.unique(samples.query_of[self._rows], return_inverse=True)
        self._events = samples.shown.head["event"][self._rows]
        shown = samples.outputs["event"][samples.outputs["kind"] == SHOWN]
        self._times = np.maximum.accumulate(samples.events["now"][shown])[self._rows]
        self.scores = np.full((samples.shown.size, len(towers.layout.tower_scores)), np.nan, np.float32)

    def catch_up(self, due: Due) -> None:
        """Call before each step of the towers."""
        self._score(int(max(self._events.searchsorted(due.event, "right"), self._times.searchsorted(due.time))))

    def finish(self) -> None:
        self._score(len(self._rows))

    def _score(self, stop: int) -> None:
        samples, query_of = self.samples, self._query_of
        while (start := self._done) < stop:
            first = query_of[start]
            self._done = end = min(int(query_of.searchsorted(first + QUERY_BLOCK)), stop)
            rows, queries = self._rows[start:end], samples.queries.take(self._queries[first : query_of[end - 1] + 1])
            vectors = self._towers.query_vectors(queries, QUERY_BLOCK)
            self.scores[rows] = self._towers.scores(samples.shown.take(rows), vectors, query_of[start:end] - first)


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
        """Train on each part of the stream in turn. `before` is called for each, while no model is training.

        Three parts are under way at once: while this thread takes one from the stream, the towers learn the one before
        it, and the ranker, which needs their scores, the one before that. A fourth thread shares the towers' rehearsal,
        which is most of the work on a quiet stream.
        """
        threads = max(self._threads // 2, 1)
        with (
            threads_at(threads),
            self.towers.second_thread() if self._threads > 1 else contextlib.nullcontext(),
            ThreadPoolExecutor(2, "learner", torch.set_num_threads, (threads,)) as workers,
        ):
            running: list[Future[None]] = []
            last: _TowerScores | None = None
            for samples in itertools.chain(stream, [None]):
                while running:
                    running.pop().result()
                jobs = []
                if last:
                    last.samples.set_tower_scores(last.scores, samples)
                    jobs.append(partial(self.ranker.learn, last.samples.impressions, last.samples.now, flush))
                if samples:
                    before(samples)
                    last = _TowerScores(self._model.towers, samples)
                    jobs.append(partial(self._learn_towers, last, flush))
                if self._threads > 1 and samples and len(samples.outputs) > THREADS_ABOVE:
                    running = [workers.submit(job) for job in jobs]
                else:
                    for job in jobs:
                        job()

    def _learn_towers(self, scores: _TowerScores, flush: bool) -> None:
        self.towers.learn(scores.samples.watches, scores.samples.now, flush, scores.catch_up)
        scores.finish()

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
