"""Copies of the weights at earlier times, and taking the trainer back to one of them."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from functools import partial

from nextwatch.config import Config
from nextwatch.core.state import Role, State, nest, under, unnest
from nextwatch.storage.compatibility import fitted
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.kept import thin_out
from nextwatch.storage.snapshot import Damaged, Snapshot
from nextwatch.train_state import TrainState
from nextwatch.training.gate import QualityGate

FIRST_KEEP, KEEP_EVERY = 10, 600  # seconds between copies; the interval doubles from the first to the second

log = logging.getLogger(__name__)


class WeightKeeper:
    """Keeps the weights that a rollback or the quality gate can go back to.

    A copy holds the models and their optimisers' state, but no samples, no users and no place in the stream.
    """

    def __init__(self, config: Config, directory: ModelDirectory, state: TrainState, gate: QualityGate) -> None:
        self._config, self._directory, self._state, self._gate = config, directory, state, gate
        self._inherited = directory.weights.numbers()[:1]  # The last copy of the previous run outlasts this run.
        self._every, self._due_at = FIRST_KEEP, 0.0
        self._outdated = False  # The weights have changed since the last copy.

    def keep_if_due(self, version: int, learned: bool) -> None:
        """Call for each published version, saying whether anything was `learned` since the one before."""
        self._outdated |= learned
        if time.monotonic() >= self._due_at and self._directory.weights.finish_write():
            self.keep(version)

    def keep(self, version: int) -> None:
        if self._outdated and self._directory.team.leads and not self._gate.held:
            events = self._state.pipeline.event_counts.events_read
            document = {"config": self._config.model_dump(mode="json"), "at": time.time(), "events": events}
            prune = partial(thin_out, self._directory, self._inherited)
            self._directory.weights.put(document, self._split()[0], version, prune)
            self._due_at, self._outdated = time.monotonic() + self._every, False
            self._every = min(2 * self._every, KEEP_EVERY)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No copy falls due meanwhile, or for one interval after."""
        self._due_at = math.inf
        try:
            yield
        finally:
            self._due_at = time.monotonic() + self._every

    def requested(self) -> Snapshot | None:
        """The weights that `rollback --trainer` has asked for. A request that cannot be met is dropped."""
        if (version := self._directory.team.broadcast(self._directory.rewind.get())) is None:
            return None
        try:
            if not (kept := self._directory.weights.read(version)):
                log.error("the weights of version %d are gone, so the trainer does not go back", version)
        except Damaged as error:
            kept = None
            log.error("%s, so the trainer does not go back", error)
        if self._directory.team.everyone(kept is not None):
            return kept
        self._directory.rewind.clear()
        return None

    def rewind(self, kept: Snapshot) -> None:
        """Load these weights. The rehearsal memories are emptied, as they may hold what spoilt the present ones."""
        model, learner = self._state.model, self._state.learner
        learner.towers.clear_rehearsal()
        learner.ranker.clear_rehearsal()
        state = fitted(kept.state, kept.document, self._config)
        state |= {name: array.copy() for name, array in self._split()[1].items()}
        for name, part in (("towers", model.towers), ("ranker", model.ranker), ("learner", learner)):
            part.restore(unnest(name, state))
        self._due_at, self._outdated = 0.0, True
        log.warning("the trainer has gone back to the weights of version %d", kept.number)

    def _split(self) -> tuple[State, State]:
        """The state of the model and the learner, in two: the weights, and what holds their place in the stream."""
        state = self._state.model.state() | nest("learner", self._state.learner.state())
        place = under(self._state.names_where(lambda piece: piece.role is Role.STREAM), state)
        return {name: array for name, array in state.items() if name not in place}, place
