"""All that training changes, and so all that a checkpoint holds."""

from collections.abc import Callable, Iterable

import polars as pl

from nextwatch.config import Config
from nextwatch.core.state import Resharding, State, Stateful, stored
from nextwatch.core.team import Team, rank_of
from nextwatch.model import Learner, Model
from nextwatch.models.ranking.ranker import Ranker
from nextwatch.models.retrieval.towers import Towers
from nextwatch.stream.features.layout import COMPUTED, Computed
from nextwatch.stream.pipeline import Pipeline


class TrainState(Stateful):
    """The pipeline, the model and its learner. The model's index is not stored, as it can be built again."""

    pipeline: Pipeline = stored("pipeline")
    _towers: Towers = stored("towers")
    _ranker: Ranker = stored("ranker")
    learner: Learner = stored("learner")

    def __init__(
        self,
        config: Config,
        dead_letters: Callable[[pl.DataFrame], None] = lambda _: None,
        computed: Computed = COMPUTED,
    ) -> None:
        self.pipeline = Pipeline(config, dead_letters, computed)
        self.model = Model(config, self.pipeline.features)
        self._towers, self._ranker = self.model.towers, self.model.ranker
        self.learner = Learner(self.model, config)

    def resharded(self, parts: Iterable[State], old_size: int, team: Team) -> State:
        """This rank's state, from the states of another number of ranks. To bound memory, it reads one by one."""
        source = min(team.rank, old_size - 1)
        resharding = Resharding(team.rank, team.size, lambda users: rank_of(users, team.size) == team.rank, source)
        return self.combine([self.select(part, rank, resharding) for rank, part in enumerate(parts)], resharding)
