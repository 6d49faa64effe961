"""The trainer's end: writes versions, keeps weights, and holds back those that are broken."""

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from nextwatch.config import Config
from nextwatch.core.state import State, nest
from nextwatch.model import Model
from nextwatch.publishing.kept import kept_weights, thin_out
from nextwatch.snapshot import Damaged, Document, size_of
from nextwatch.storage import ModelDirectory
from nextwatch.stream.features import FeatureStore

MAX_DELTAS, MAX_AGE = 2000, 3600  # A snapshot is due after either, or once the deltas outweigh it.
FIRST_KEEP, KEEP_EVERY = 10, 600  # seconds between kept weights; it doubles from the one to the other
NOT_FINITE = "the weights are not finite"

log = logging.getLogger(__name__)


class Hold(NamedTuple):
    """Why the trainer's weights are not served, and the kept ones that are, if there are any."""

    reason: str
    version: int | None


class Publisher:
    """`weights` gives the state to keep, and `events` the number of events that have been read."""

    def __init__(
        self,
        config: Config,
        directory: ModelDirectory,
        features: FeatureStore,
        model: Model,
        weights: Callable[[], State],
        events: Callable[[], int],
    ) -> None:
        self._config, self._directory = config.model_dump(mode="json"), directory
        self._features, self._model, self._weights, self._events = features, model, weights, events
        shelves = directory.published, directory.deltas, directory.weights
        self.version = max((number for shelf in shelves for number in shelf.numbers()), default=0)
        self.held: Hold | None = None
        self.keeps_regularly = True
        self._inherited = directory.weights.numbers()[:1]  # However long this run keeps its own, these stay.
        self._lineage: str | None = None
        self._room, self._snapshot_version, self._snapshot_at = 0, 0, 0.0
        self._keep_every, self._keep_at, self._unkept = FIRST_KEEP, 0.0, False

    @property
    def events_published(self) -> int:
        """How far into the stream the newest version on disk is."""
        for shelf in (self._directory.deltas, self._directory.published):
            with contextlib.suppress(Damaged):
                if newest := shelf.read(self.version, with_state=False):
                    return int(newest.document["events"])
        return 0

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
        self._lineage, self.held, self._keep_at, self._unkept = None, None, 0.0, True

    def publish(self, learned: bool, whole: bool = False) -> None:
        """`learned` is whether the weights have changed. `whole` asks for a snapshot."""
        try:
            self._publish(learned, whole)
        except BaseException:
            self._lineage = None  # The changes that it took are in no delta.
            raise

    def _publish(self, learned: bool, whole: bool) -> None:
        directory, first = self._directory, self._lineage is None
        self._lineage = self._lineage or secrets.token_hex(8)
        self.version += 1
        self._unkept |= learned
        delta = nest("features", self._features.delta()) | nest("model", self._model.delta(learned or first))
        self._check(self._model.state() if first else delta)
        if not first:
            directory.deltas.put(self._document(), delta, self.version)
            self._room -= size_of(delta)
        old = self.version - self._snapshot_version >= MAX_DELTAS or time.monotonic() - self._snapshot_at > MAX_AGE
        if first or whole or ((self._room < 0 or old) and directory.published.settle()):
            state = nest("features", self._features.state()) | nest("model", self._model.state())
            directory.published.put(self._document() | {"config": self._config}, state, self.version, self._prune)
            self._room, self._snapshot_version, self._snapshot_at = size_of(state), self.version, time.monotonic()
        if self.keeps_regularly and time.monotonic() >= self._keep_at and directory.weights.settle():
            self.keep()

    def keep(self) -> None:
        if self._unkept and not self.held:
            document = {"config": self._config, "at": time.time(), "events": self._events()}
            tidy = partial(thin_out, self._directory, self._inherited)
            self._directory.weights.put(document, self._weights(), self.version, tidy)
            self._keep_at, self._unkept = time.monotonic() + self._keep_every, False
            self._keep_every = min(2 * self._keep_every, KEEP_EVERY)

    def settle(self, wait: bool = False) -> None:
        self._directory.published.settle(wait)
        self._directory.weights.settle(wait)

    def hurry(self) -> None:
        """Give up what is being written and servers can do without."""
        self._directory.weights.abandon()
        newest = self._directory.published.newest(with_state=False)
        if newest and newest.document["lineage"] == self._lineage:
            self._directory.published.abandon()

    def _document(self) -> Document:
        return {"lineage": self._lineage, "stand_in": self.held and self.held.version, "events": self._events()}

    def _check(self, state: State) -> None:
        served = ("weights", "weight", "bias", "base", "shifts", "_knots")
        if not all(np.isfinite(array.sum()) for name, array in state.items() if name.endswith(served)):
            self.hold(NOT_FINITE)

    def _prune(self) -> None:
        oldest, deltas = min(self._directory.published.numbers()), self._directory.deltas
        deltas.remove([number for number in deltas.numbers() if number <= oldest])
