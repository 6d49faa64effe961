"""What serving needs of training, and the learner that makes it."""

from nextwatch.config import Config
from nextwatch.core.state import State, Stateful, nest, unnest
from nextwatch.indexer import Indexer
from nextwatch.models.dense import threads_for
from nextwatch.models.ranker import Ranker
from nextwatch.models.ranker_training import RankerTrainer
from nextwatch.models.settings import Inputs
from nextwatch.models.tower_training import TowerTrainer
from nextwatch.models.towers import Towers
from nextwatch.stream.features import FeatureStore
from nextwatch.stream.layout import Layout
from nextwatch.stream.pipeline import Samples


class Model(Stateful):
    """The towers, the ranker, and an index of the item vectors of those same towers."""

    saved = ("towers", "ranker", "indexer")

    def __init__(self, config: Config, features: FeatureStore) -> None:
        layout = features.layout
        traces = dict(layout.traces)
        inputs = Inputs(
            item=layout.item,
            profile=layout.profile,
            history=layout.history,
            shown=traces.pop("recently_shown"),
            traces=traces,
            rival=layout.places.rival,
            watch_values=layout.watch_values,
            impression_values=layout.impression_values,
        )
        budget = config.memory.embeddings
        self.towers = Towers(inputs, config.retrieval, budget * 7 // 8, config.seed)
        self.ranker = Ranker(inputs, config.ranker, budget // 8, config.seed)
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
    saved = ("towers", "ranker")

    def __init__(self, model: Model, layout: Layout, seed: int) -> None:
        self.towers = TowerTrainer(model.towers, layout.blank_watches(0), seed)
        self.ranker = RankerTrainer(model.ranker, layout.blank_impressions(0), seed)
        self._sizes = model.towers.settings.batch_size, model.ranker.settings.batch_size

    def learn(self, samples: Samples, flush: bool = False) -> None:
        with threads_for(self._sizes[0]):
            self.towers.learn(samples.watches, samples.now, flush)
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
