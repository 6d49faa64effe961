"""A trainer's counts and status. Figures are summed over all ranks, except those that only the leader has."""

from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.team import Team
from nextwatch.storage.status import Status
from nextwatch.stream.join.outage import NO_WATCHES
from nextwatch.stream.pipeline import FULL, Pipeline
from nextwatch.train_state import TrainState
from nextwatch.training.gate import Hold
from nextwatch.training.publisher import Publisher


def counts_of(pipeline: Pipeline, team: Team) -> dict[str, int]:
    return _summed(team, pipeline.counts()) | pipeline.event_counts.counts()


def status_of(state: TrainState, publisher: Publisher, held: Hold | None, team: Team) -> Status:
    pipeline, model, learning = state.pipeline, state.model, state.learner.status()
    occupancies = team.all_gather(pipeline.occupancy() | model.occupancy())
    alerts = {
        "no_watches": pipeline.outage.active and NO_WATCHES,
        "join_full": pipeline.full and FULL,
        "held_back": held and f"{held.reason}, so servers stay with earlier weights",
    }
    return {
        **counts_of(pipeline, team),
        "stream_time": None if pipeline.clock.now == NO_TIME else pipeline.clock.now / SECOND,
        **_summed(team, {"ranks": 1, "users": len(pipeline.features.users.table)}),
        "items": len(pipeline.features.catalogue),
        **learning,
        "skipped_batches": _summed(team, learning["skipped_batches"]),
        "occupancy": {name: max(one[name] for one in occupancies) for name in occupancies[0]},
        "index": {"recall": model.indexer.tuner.recall, "effort": model.indexer.tuner.effort},
        "version": publisher.version,
        "published_at": publisher.published_at,
        "alerts": {name: message for one in team.all_gather(alerts) for name, message in one.items() if message},
    }


def _summed(team: Team, figures: Status) -> dict[str, int]:
    everyones = team.all_gather(figures)
    return {name: sum(one[name] for one in everyones) for name in figures}
