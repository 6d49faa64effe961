"""A trainer's status. Figures are summed over all ranks, except those that only the leader has."""

from typing import TYPE_CHECKING

from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.team import Team
from nextwatch.storage.status import Status
from nextwatch.stream.join.outage import NO_WATCHES

if TYPE_CHECKING:
    from nextwatch.training.trainer import Trainer

DAMAGED = "files in segments/ are missing or damaged, so some late events are lost or counted twice; the log names them"
ITEMS_FULL = "memory.items is full, so the stalest items are dropped and can no longer be recommended"


def status_of(trainer: Trainer) -> Status:
    pipeline, model, team, learning = trainer.pipeline, trainer.model, trainer.team, trainer.learner.status()
    occupancies = team.all_gather(pipeline.occupancy() | model.occupancy())
    alerts = {
        "no_watches": pipeline.outage.active and NO_WATCHES,
        "join_full": pipeline.shortage,
        "join_damaged": bool(pipeline.segments.damaged) and DAMAGED,
        "items_full": occupancies[team.rank]["items"] >= 1 and ITEMS_FULL,
        "held_back": trainer.gate.held and f"{trainer.gate.held.reason}, so servers stay with earlier weights",
    }
    return {
        **trainer.counts(),
        "rejections": pipeline.event_counts.rejections(),
        "stream_time": None if pipeline.clock.now == NO_TIME else pipeline.clock.now / SECOND,
        **summed(team, {"ranks": 1, "users": len(pipeline.features.users.table)}),
        "items": len(pipeline.features.catalogue),
        **learning,
        "skipped_batches": summed(team, learning["skipped_batches"]),
        "occupancy": {name: max(one[name] for one in occupancies) for name in occupancies[0]},
        "index": {"recall": model.indexer.tuner.recall, "effort": model.indexer.tuner.effort},
        "version": trainer.publisher.version,
        "published_at": trainer.publisher.published_at,
        "alerts": {name: message for one in team.all_gather(alerts) for name, message in one.items() if message},
    }


def summed(team: Team, figures: Status) -> dict[str, int]:
    """Each figure, added up over all ranks."""
    gathered = team.all_gather(figures)
    return {name: sum(one[name] for one in gathered) for name in figures}
