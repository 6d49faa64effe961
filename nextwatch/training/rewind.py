"""What of a trainer is kept as its weights, and how a trainer goes back to them."""

import logging

from nextwatch.config import Config
from nextwatch.core.state import Role, State, Stateful, nest, under, unnest
from nextwatch.core.team import Team
from nextwatch.model import Learner, Model
from nextwatch.storage.compatibility import fitted
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.snapshot import Damaged, Snapshot

log = logging.getLogger(__name__)


def weights_of(model: Model, learner: Learner) -> State:
    """With the optimisers' state, but with no samples."""
    state, of_the_stream = _parted(model, learner)
    return {name: array for name, array in state.items() if name not in of_the_stream}


def _parted(model: Model, learner: Learner) -> tuple[State, State]:
    """All their state, and that of it which holds their place in the stream."""

    def of_the_stream(part: Stateful) -> State:
        return under(part.names_where(lambda piece: piece.role is Role.STREAM), part.state())

    return model.state() | nest("learner", learner.state()), of_the_stream(model) | nest(
        "learner", of_the_stream(learner)
    )


def asked_for(directory: ModelDirectory, team: Team) -> Snapshot | None:
    """The weights that `rollback --trainer` has chosen. A wish that cannot be met is dropped."""
    if (version := team.broadcast(directory.rewind.get())) is None:
        return None
    try:
        if not (kept := directory.weights.read(version)):
            log.error("the weights of version %d are gone, so the trainer does not go back", version)
    except Damaged as error:
        kept = None
        log.error("%s, so the trainer does not go back", error)
    if team.everyone(kept is not None):
        return kept
    directory.rewind.clear()
    return None


def rewind(model: Model, learner: Learner, kept: Snapshot, config: Config) -> None:
    """The rehearsal memories are emptied: they may hold what spoilt the present weights."""
    learner.towers.clear_rehearsal()
    learner.ranker.clear_rehearsal()
    state = fitted(kept.state, Config.stored(kept.document["config"]), config)
    state |= {name: array.copy() for name, array in _parted(model, learner)[1].items()}
    for name, part in (("towers", model.towers), ("ranker", model.ranker), ("learner", learner)):
        part.restore(unnest(name, state))
    log.warning("the trainer has gone back to the weights of version %d", kept.number)
