"""The trainer's end: writes versions, keeps weights, and holds back those that are broken."""

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nextwatch.config import Config
from nextwatch.core.state import Role, State, nest, under, unnest
from nextwatch.core.team import Team
from nextwatch.model import Learner, Model
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.kept import kept_weights, thin_out
from nextwatch.storage.snapshot import Damaged, Document, size_of
from nextwatch.stream.pipeline import Pipeline
from nextwatch.training.rewind import weights_of

MAX_DELTAS, MAX_AGE = 2000, 3600  # A snapshot is due after either, or once the deltas outweigh it.
FIRST_KEEP, KEEP_EVERY = 10, 600  # seconds between kept weights; it doubles from the one to the other
NOT_FINITE = "the weights are not finite"

log = logging.getLogger(__name__)


class Hold(NamedTuple):
    """Why the trainer's weights are not served, and the kept ones that are, if there are any."""

    reason: str
    version: int | None


class Publisher:
    """Further ranks publish only their users. The leader publishes all else, and alone keeps and holds weights."""

    def __init__(
        self, config: Config, directory: ModelDirectory, pipeline: Pipeline, model: Model, learner: Learner, team: Team
    ) -> None:
        self._config, self._directory, self._team = config.model_dump(mode="json"), directory, team
        self._features, self._event_counts, self._model, self._learner = (
            pipeline.features,
            pipeline.event_counts,
            model,
            learner,
        )
        stores = directory.published, directory.deltas, directory.weights
        self.version = team.broadcast(max((number for store in stores for number in store.numbers()), default=0))
        self.published_at = directory.published.written_at()
        self.outdated = True  # Something has changed since the last version.
        self.servers_ahead_at = 0  # Until so many events are read, a version would take servers back in time.
        self.forgets = 0  # how many the next version reflects
        self.held: Hold | None = None
        self._stored_hold: Hold | None = None
        self._inherited = directory.weights.numbers()[:1]  # However long this run keeps its own, these stay.
        self._lineage: str | None = None
        self._batches, self._room, self._snapshot_version, self._snapshot_at = -1, 0, 0, 0.0
        self._keep_every, self._keep_at, self._unkept = FIRST_KEEP, 0.0, False

    def resume(self, hold: Sequence[Any] | None) -> None:
        """Take over a checkpoint's hold. One for poor quality waits for `go_live`: only the daemon could lift it."""
        self._stored_hold = Hold(*hold) if hold and self._team.leads else None
        if self._stored_hold and self._stored_hold.reason == NOT_FINITE:
            self.held = self._stored_hold

    def go_live(self) -> None:
        self.held = self._stored_hold
        for store in (self._directory.published, self._directory.deltas):
            with contextlib.suppress(Damaged):
                if newest := store.read(self.version, with_state=False):
                    self.servers_ahead_at = newest.document["events"]

    @contextlib.contextmanager
    def not_keeping(self) -> Iterator[None]:
        """No weights are kept meanwhile, or for some seconds after, unless `keep` is called."""
        self._keep_at = math.inf
        try:
            yield
        finally:
            self._keep_at = time.monotonic() + self._keep_every

    def hold(self, reason: str, sound_until: float = math.inf) -> None:
        """Have servers use the newest weights kept before so many events were read, or else the oldest."""
        if not self.held:
            kept = kept_weights(self._directory)
            fitting = [one for one in kept if one.events <= sound_until] or kept[-1:]
            self.held = Hold(reason, fitting[0].version if fitting else None)
            log.error("%s, so servers stay with earlier weights", reason)
        elif reason == NOT_FINITE:
            self.held = self.held._replace(reason=reason)

    def release(self) -> None:
        if self.held and self.held.reason != NOT_FINITE:
            self.held = None
            log.info("quality has recovered, and servers follow the trainer again")

    def begin_anew(self) -> None:
        """The weights have been replaced, so no delta can lead on from the last version."""
        self._lineage = self.held = self._stored_hold = None
        self._keep_at, self._unkept = 0.0, True

    def publish(self, whole: bool = False) -> None:
        """Write a version, if there is anything new. `whole` asks for a snapshot."""
        if self._team.broadcast((whole or self.outdated) and self._event_counts.events_read >= self.servers_ahead_at):
            try:
                self._publish(self._team.anyone(self._learner.batches != self._batches), whole)
            except BaseException:
                self._lineage = None  # The changes that it took are in no delta.
                raise
            self.outdated, self._batches, self.published_at = False, self._learner.batches, time.time()

    def _publish(self, learned: bool, whole: bool) -> None:
        directory, first = self._directory, self._lineage is None
        self._lineage = self._lineage or secrets.token_hex(8)
        self.version += 1
        self._unkept |= learned
        delta = self._delta(learned or first)  # The first is only to begin the next.
        self._check(self._model.state() if first else unnest("model", delta))
        if not first:
            directory.deltas.put(self._document(), delta, self.version)
            self._room -= size_of(delta)
        old = self.version - self._snapshot_version >= MAX_DELTAS or time.monotonic() - self._snapshot_at > MAX_AGE
        if first or whole or (self._team.broadcast(self._room < 0 or old) and directory.published.finish_write()):
            state = self._state()
            directory.published.put(self._document() | {"config": self._config}, state, self.version, self._prune)
            self._room, self._snapshot_version, self._snapshot_at = size_of(state), self.version, time.monotonic()
        if time.monotonic() >= self._keep_at and directory.weights.finish_write():
            self.keep()

    def _delta(self, learned: bool) -> State:
        if not self._team.leads:
            return self._features.users.delta()
        return nest("features", self._features.delta()) | nest("model", self._model.delta(learned))

    def _state(self) -> State:
        if not self._team.leads:
            return self._features.users.state()
        return nest("features", self._features.state()) | nest("model", self._model.state())

    def keep(self) -> None:
        if self._unkept and self._team.leads and not self.held:
            document = {"config": self._config, "at": time.time(), "events": self._event_counts.events_read}
            tidy = partial(thin_out, self._directory, self._inherited)
            self._directory.weights.put(document, weights_of(self._model, self._learner), self.version, tidy)
            self._keep_at, self._unkept = time.monotonic() + self._keep_every, False
            self._keep_every = min(2 * self._keep_every, KEEP_EVERY)

    def finish_writes(self, wait: bool = False) -> None:
        self._directory.published.finish_write(wait)
        self._directory.weights.finish_write(wait)

    def hurry(self) -> None:
        """Give up what is being written and servers can do without."""
        self._directory.weights.abandon()
        newest = self._directory.published.newest(with_state=False)
        if self._team.broadcast(newest is not None and newest.document["lineage"] == self._lineage):
            self._directory.published.abandon()

    def _document(self) -> Document:
        stand_in = self.held and self.held.version
        return {
            "lineage": self._lineage,
            "stand_in": stand_in,
            "events": self._event_counts.events_read,
            "forgets": self.forgets,
        }

    def _check(self, state: State) -> None:
        weights = under(self._model.names_where(lambda piece: piece.role is Role.WEIGHTS), state).values()
        if self._team.leads and not all(np.isfinite(array.sum()) for array in weights if array.dtype.kind == "f"):
            self.hold(NOT_FINITE)

    def _prune(self) -> None:
        oldest, deltas = min(self._directory.published.numbers(), default=0), self._directory.deltas
        deltas.remove([number for number in deltas.numbers() if number <= oldest])
