"""What of a trainer is kept as its weights, and how a trainer goes back to them."""

import logging

from nextwatch.compatibility import fitted
from nextwatch.config import Config
from nextwatch.core.state import State, nest, unnest
from nextwatch.core.team import Team
from nextwatch.model import Learner, Model
from nextwatch.snapshot import Damaged, Snapshot
from nextwatch.storage import ModelDirectory

_MEMORY = "._memory."
_SAMPLES = (_MEMORY, "._batcher.")
_OF_THE_STREAM = (*_SAMPLES, "._traffic")  # A rewind takes none of these from the kept weights.

log = logging.getLogger(__name__)


def _state(model: Model, learner: Learner) -> State:
    return model.state() | nest("learner", learner.state())


def weights_of(model: Model, learner: Learner) -> State:
    """All but the samples."""
    return {name: x for name, x in _state(model, learner).items() if not any(part in name for part in _SAMPLES)}


def asked_for(directory: ModelDirectory, team: Team) -> Snapshot | None:
    """The weights that `rollback --trainer` has chosen. A wish that cannot be met is dropped."""
    if (version := team.leaders(directory.rewind.get())) is None:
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
    state = fitted(kept.state, Config.stored(kept.document["config"]), config)
    for name, array in _state(model, learner).items():
        if any(part in name for part in _OF_THE_STREAM):
            state[name] = array[:0] if _MEMORY in name and array.ndim else array.copy()
    for name, part in (("towers", model.towers), ("ranker", model.ranker), ("learner", learner)):
        part.restore(unnest(name, state))
    log.warning("the trainer has gone back to the weights of version %d", kept.number)
