"""Writes the versions that servers load. serving/follower.py is the other end."""

import secrets
import time
from collections.abc import Callable

from nextwatch.config import Config
from nextwatch.core.state import State, Stateful, nest, unnest
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.snapshot import Document, size_of
from nextwatch.train_state import TrainState
from nextwatch.training.erasure import Eraser
from nextwatch.training.gate import QualityGate
from nextwatch.training.keeper import WeightKeeper

MAX_DELTAS, MAX_AGE = 2000, 3600  # A snapshot is due after so many deltas or seconds, or once the deltas outweigh it.


class Publisher:
    """Publishes numbered versions of the model and the features, as a changelog with periodic snapshots.

    Each version is a delta, which holds the rows that have changed, and some are also written as a full snapshot.
    A *lineage* is a first snapshot and the unbroken chain of deltas after it. A new one begins with each run, and after
    a rewind or a failed write; servers then load its snapshot.

    The leader publishes the model and all features. Every other rank publishes only its own users.
    """

    def __init__(
        self, config: Config, directory: ModelDirectory, state: TrainState, gate: QualityGate, eraser: Eraser
    ) -> None:
        self._config, self._directory, self._team = config.model_dump(mode="json"), directory, directory.team
        self._features, self._event_counts = state.pipeline.features, state.pipeline.event_counts
        self._model, self._learner, self._gate, self._eraser = state.model, state.learner, gate, eraser
        self.keeper = WeightKeeper(config, directory, state, gate)
        stores = directory.published, directory.deltas, directory.weights
        self.version = self._team.broadcast(max((number for store in stores for number in store.numbers()), default=0))
        self.published_at = directory.published.written_at()
        self.outdated = True  # Something has changed since the last version.
        self.lineage: str | None = None  # None makes the next version begin a new one.
        self._batches = -1  # how many had been learned at the last version
        self._snapshot_version, self._snapshot_at, self._bytes_until_snapshot = 0, 0.0, 0

    def publish(self, whole: bool, min_events: int) -> None:
        """Write a version, if anything is new and `min_events` have been read. `whole` asks for a snapshot."""
        if self._team.broadcast((whole or self.outdated) and self._event_counts.events_read >= min_events):
            try:
                self._write(self._team.anyone(self._learner.batches != self._batches), whole)
            except BaseException:
                self.lineage = None  # The changes that it took are now in no delta.
                raise
            self.outdated, self._batches, self.published_at = False, self._learner.batches, time.time()

    def _write(self, learned: bool, whole: bool) -> None:
        directory, first = self._directory, self.lineage is None
        self.lineage = self.lineage or secrets.token_hex(8)
        self.version += 1
        # The first delta of a lineage is not written. Taking it marks where the second begins.
        delta = self._collect(lambda part: part.delta(), lambda: self._model.delta(learned or first))
        if self._team.leads:
            self._gate.check_finite(self._model, self._model.state() if first else unnest("model", delta))
        if not first:
            directory.deltas.put(self._document(), delta, self.version)
            self._bytes_until_snapshot -= size_of(delta)
        old = self.version - self._snapshot_version >= MAX_DELTAS or time.monotonic() - self._snapshot_at > MAX_AGE
        due = old or self._bytes_until_snapshot < 0
        if first or whole or (self._team.broadcast(due) and directory.published.is_rested()):
            state = self._collect(lambda part: part.state(), self._model.state)
            directory.published.put(self._document() | {"config": self._config}, state, self.version, self._prune)
            self._snapshot_version, self._snapshot_at = self.version, time.monotonic()
            self._bytes_until_snapshot = size_of(state)
        self.keeper.keep_if_due(self.version, learned)

    def _collect(self, of_features: Callable[[Stateful], State], of_model: Callable[[], State]) -> State:
        """This rank's part of a delta or a snapshot."""
        if not self._team.leads:
            return of_features(self._features.users)
        return nest("features", of_features(self._features)) | nest("model", of_model())

    def _document(self) -> Document:
        return {
            "lineage": self.lineage,
            "stand_in": self._gate.held and self._gate.held.version,  # kept weights for servers to use instead
            "events": self._event_counts.events_read,
            "forgets": self._eraser.forgets.total,
        }

    def _prune(self) -> None:
        """Remove the deltas that no snapshot needs any longer."""
        oldest, deltas = min(self._directory.published.numbers(), default=0), self._directory.deltas
        deltas.remove([number for number in deltas.numbers() if number <= oldest])

    def finish_writes(self, wait: bool = False) -> None:
        self._directory.published.finish_write(wait)
        self._directory.weights.finish_write(wait)

    def abandon_writes(self) -> None:
        """For a quick stop: cancel the background writes that servers can do without."""
        self._directory.weights.abandon()
        newest = self._directory.published.newest(with_state=False)
        if self._team.broadcast(newest is not None and newest.document["lineage"] == self.lineage):
            self._directory.published.abandon()
