"""What serving needs of training, and the learner that makes it."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from nextwatch.config import Config
from nextwatch.core.state import State, Stateful, nest, stored, unnest
from nextwatch.indexer import Indexer
from nextwatch.models.layers.dense import device_of, threads_at, threads_for
from nextwatch.models.ranking.ranker import Ranker
from nextwatch.models.ranking.training import RankerTrainer
from nextwatch.models.retrieval.towers import Towers
from nextwatch.models.retrieval.training import TowerTrainer
from nextwatch.models.settings import Inputs
from nextwatch.stream.features.layout import Layout
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.pipeline import Samples


class Model(Stateful):
    """The towers, the ranker, and an index of the item vectors of those same towers."""

    towers: Towers = stored("towers")
    ranker: Ranker = stored("ranker")
    indexer: Indexer = stored("indexer")

    def __init__(self, config: Config, features: FeatureStore) -> None:
        layout = features.layout
        traces = dict(layout.traces)
        inputs = Inputs(
            item=layout.item,
            profile=layout.profile,
            history=layout.history,
            shown=traces.pop("recently_shown"),
            traces=traces,
            negative=layout.places.negative,
            watch_keys=layout.watch_keys,
            impression_keys=layout.impression_keys,
            watch_values=layout.watch_values,
            impression_values=layout.impression_values,
        )
        budget, device = config.memory.embeddings, device_of(config.device)
        self.towers = Towers(inputs, config.retrieval, budget * 7 // 8, config.seed, device)
        self.ranker = Ranker(inputs, config.ranker, budget // 8, config.seed, device)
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
    towers: TowerTrainer = stored("towers")
    ranker: RankerTrainer = stored("ranker")

    def __init__(self, model: Model, layout: Layout, config: Config) -> None:
        self.towers = TowerTrainer(model.towers, layout.blank_watches(0), config.seed)
        self.ranker = RankerTrainer(model.ranker, layout.blank_impressions(0), config.seed)
        self._sizes = model.towers.settings.batch_size, model.ranker.settings.batch_size
        self._threads = config.threads or torch.get_num_threads()

    def learn(
        self, stream: Iterable[Samples], before: Callable[[Samples], None] = lambda samples: None, flush: bool = False
    ) -> None:
        """The ranker has most to do, so it learns on a thread of its own while the towers do and the stream is read.

        The two share nothing, so the threads change no result. `before` is called while neither is at work.
        """
        threads = max(self._threads // 2, 1)
        with threads_at(threads), ThreadPoolExecutor(1, "ranker", torch.set_num_threads, (threads,)) as worker:
            ranking: Future[None] | None = None
            for samples in stream:
                if ranking:
                    ranking.result()
                before(samples)
                if self._threads > 1 and samples.impressions.size > self._sizes[1]:
                    ranking = worker.submit(self._rank, samples, flush)
                else:
                    self._rank(samples, flush)
                with threads_for(self._sizes[0]):
                    self.towers.learn(samples.watches, samples.now, flush)
            if ranking:
                ranking.result()

    def _rank(self, samples: Samples, flush: bool) -> None:
        with threads_for(self._sizes[1]):
            self.ranker.learn(samples.impressions, samples.now, flush)

    @property
    def batches(self) -> int:
        return sum(part.optimiser.steps + part.optimiser.skipped for part in (self.towers, self.ranker))

    def status(self) -> dict[str, dict[str, float]]:
        parts: dict[str, TowerTrainer | RankerTrainer] = {"retrieval": self.towers, "ranker": self.ranker}
        return {
            "steps": {name: part.optimiser.steps for name, part in parts.items()},
            "skipped_batches": {name: part.optimiser.skipped for name, part in parts.items()},
            "loss": {name: part.loss for name, part in parts.items()},
        }
