"""Keeps the state that all ranks share in step."""

from typing import Any

from nextwatch.core.merging import Shared, SharedTable
from nextwatch.core.state import State, nest, unnest
from nextwatch.core.team import Team
from nextwatch.models.merging import SharedCalibration, SharedEmbeddings, SharedLayers
from nextwatch.stream.merging import SharedCatalogue, SharedCounters, SharedCounts
from nextwatch.train_state import TrainState


class Synchroniser:
    """Local SGD: each rank learns from its own users for a round, and then all ranks merge their updates.

    Make it while every rank holds the same weights, catalogue and counters. After each `merge` they do so again.
    """

    def __init__(self, team: Team, state: TrainState) -> None:
        pipeline, model, learner = state.pipeline, state.model, state.learner
        features, towers, ranker = pipeline.features, learner.towers.optimiser, learner.ranker.optimiser
        self._team = team
        self._tables: list[SharedTable[Any]] = [
            SharedCatalogue(features.catalogue, features.schema.first_slots, lambda: features.now),
            SharedCounters(features.counters, lambda: features.now),
            *(SharedEmbeddings(table, team.rank) for table in (*learner.towers.tables, *learner.ranker.tables)),
        ]
        self._parts: list[Shared] = [
            *self._tables,
            SharedCounts(pipeline.event_counts),
            SharedLayers(towers, [towers.network, model.towers.network], model.towers.quantiles, team),
            SharedLayers(ranker, [ranker.network, model.ranker.network], model.ranker.quantiles, team),
            SharedCalibration(model.ranker, ranker),
        ]

    def note_changes(self) -> None:
        """Note the rows that have changed. Call it often, before the tables' change logs overflow."""
        for table in self._tables:
            table.note_changes()

    def merge(self) -> None:
        updates: State = {}
        for number, part in enumerate(self._parts):
            updates |= nest(str(number), part.local_update())
        all_updates = self._team.all_gather_arrays(updates)
        for number, part in enumerate(self._parts):
            part.merge([unnest(str(number), one) for one in all_updates])
