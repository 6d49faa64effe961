"""What a trainer says of itself. The figures are of all its ranks, but for those that only the leader has."""

from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.team import Team
from nextwatch.model import Learner, Model
from nextwatch.storage.status import Status
from nextwatch.stream.join.outage import NO_WATCHES
from nextwatch.stream.pipeline import FULL, Pipeline
from nextwatch.training.publisher import Publisher


def counts_of(pipeline: Pipeline, team: Team) -> dict[str, int]:
    return _summed(team, pipeline.counts()) | pipeline.event_counts.counts()


def status_of(pipeline: Pipeline, model: Model, learner: Learner, publisher: Publisher, team: Team) -> Status:
    features, tuner, learning = pipeline.features, model.indexer.tuner, learner.status()
    occupancies = team.all_gather(pipeline.occupancy() | model.occupancy())
    alerts = {"no_watches": (pipeline.outage.active, NO_WATCHES), "join_full": (pipeline.full, FULL)}
    if held := publisher.held:
        alerts["held_back"] = True, f"{held.reason}, so servers stay with earlier weights"
    return {
        **counts_of(pipeline, team),
        "stream_time": None if pipeline.clock.now == NO_TIME else pipeline.clock.now / SECOND,
        **_summed(team, {"ranks": 1, "users": len(features.users.table)}),
        "items": len(features.catalogue),
        **learning,
        "skipped_batches": _summed(team, learning["skipped_batches"]),
        "occupancy": {name: max(one[name] for one in occupancies) for name in occupancies[0]},
        "index": {"recall": tuner.recall, "effort": tuner.effort},
        "version": publisher.version,
        "published_at": publisher.published_at,
        "alerts": {
            name: message for one in team.all_gather(alerts) for name, (stands, message) in one.items() if stands
        },
    }


def _summed(team: Team, figures: Status) -> dict[str, int]:
    everyones = team.all_gather(figures)
    return {name: sum(one[name] for one in everyones) for name in figures}
