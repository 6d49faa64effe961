"""The model that is served, and the learner that trains it."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from nextwatch.config import Config
from nextwatch.core.state import State, Stateful, nest, stored, unnest
from nextwatch.indexer import Indexer
from nextwatch.models.layers.devices import device_of, threads_at
from nextwatch.models.ranking.ranker import Ranker
from nextwatch.models.ranking.training import RankerTrainer
from nextwatch.models.retrieval.towers import Towers
from nextwatch.models.retrieval.training import TowerTrainer
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.pipeline import Samples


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

    def delta(self, learned: bool = True) -> State:
        """If nothing was `learned`, the dense layers need not be sent again."""
        return super().delta() if learned else nest("indexer", self.indexer.delta())

    def patch(self, delta: State) -> None:
        return super().patch(delta) if "ranker.base" in delta else self.indexer.patch(unnest("indexer", delta))

    def occupancy(self) -> dict[str, float]:
        tables = {"item": self.towers.items, "history": self.towers.history, "token": self.towers.tokens}
        tables["ranker"] = self.ranker.embeddings
        return {f"{name}_embeddings": embeddings.table.occupancy for name, embeddings in tables.items()}


class Learner(Stateful):
    """Trains a model: the towers on watches, and the ranker on impressions. Servers need none of its state."""

    towers: TowerTrainer = stored("towers")
    ranker: RankerTrainer = stored("ranker")

    def __init__(self, model: Model, config: Config) -> None:
        self.towers, self.ranker = TowerTrainer(model.towers), RankerTrainer(model.ranker)
        self._threads = config.threads or torch.get_num_threads()

    def learn(
        self, stream: Iterable[Samples], before: Callable[[Samples], None] = lambda samples: None, flush: bool = False
    ) -> None:
        """Train on each part of the stream in turn. The ranker has most to do, so it gets a thread of its own.

        The two models share nothing, so the threads change no result. `before` is called while neither is training.
        """
        threads = max(self._threads // 2, 1)
        with threads_at(threads), ThreadPoolExecutor(1, "ranker", torch.set_num_threads, (threads,)) as worker:
            ranking: Future[None] | None = None
            for samples in stream:
                if ranking:
                    ranking.result()
                before(samples)
                if self._threads > 1 and samples.impressions.size > self.ranker.settings.batch_size:
                    ranking = worker.submit(self.ranker.learn, samples.impressions, samples.now, flush)
                else:
                    self.ranker.learn(samples.impressions, samples.now, flush)
                self.towers.learn(samples.watches, samples.now, flush)
            if ranking:
                ranking.result()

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
