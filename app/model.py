"""What serving needs of training, and the learner that makes it."""

import numpy as np

from nextwatch.config import Config
from nextwatch.core.state import Stateful
from nextwatch.index_updater.index import ItemIndex
from nextwatch.models.ranker import Ranker
from nextwatch.models.ranker_training import Observer, RankerTrainer
from nextwatch.models.settings import Inputs
from nextwatch.models.tower_training import TowerTrainer
from nextwatch.models.towers import Towers
from nextwatch.stream.features import FeatureStore
from nextwatch.stream.layout import Layout
from nextwatch.stream.pipeline import Samples


class Model(Stateful):
    """The towers, the ranker, and an index of the item vectors of those same towers."""

    saved = ("towers", "ranker", "index")

    def __init__(self, config: Config, layout: Layout) -> None:
        traces = dict(layout.traces)
        inputs = Inputs(
            item=list(layout.item.values()),
            profile=list(layout.profile.values()),
            history=layout.history,
            shown=traces.pop("shown"),
            traces=list(traces.values()),
            rival=layout.places.rival,
            watch_values=len(layout.watch_values),
            impression_values=len(layout.impression_values),
        )
        budget = config.memory.embeddings
        self.towers = Towers(inputs, config.retrieval, budget * 7 // 8, config.seed)
        self.ranker = Ranker(inputs, config.ranker, budget // 8, config.seed)
        self.index = ItemIndex(config.retrieval.dimension)

    def refresh_index(self, features: FeatureStore) -> None:
        keys, popularity = features.items(np.arange(len(features.catalogue)))
        self.index.refresh(keys[:, 0], self.towers.item_vectors(keys, popularity))


class Learner(Stateful):
    saved = ("towers", "ranker")

    def __init__(self, model: Model, layout: Layout, seed: int, observer: Observer | None = None) -> None:
        self.towers = TowerTrainer(model.towers, layout.blank_watches(0), seed)
        self.ranker = RankerTrainer(model.ranker, layout.blank_impressions(0), seed, observer)

    def learn(self, samples: Samples, flush: bool = False) -> None:
        self.towers.learn(samples.watches, samples.now, flush)
        self.ranker.learn(samples.impressions, samples.now, flush)
