"""The trainer's end: writes versions, keeps weights, and holds back those that are broken."""

import logging
import secrets
import time
from collections.abc import Callable

import numpy as np

from nextwatch.config import Config
from nextwatch.core.state import State, nest
from nextwatch.model import Model
from nextwatch.publishing.kept import thin_out
from nextwatch.snapshot import Document, size_of
from nextwatch.storage import ModelDirectory
from nextwatch.stream.features import FeatureStore

MAX_DELTAS, MAX_AGE = 2000, 3600  # A snapshot is due after either, or once the deltas outweigh it.
FIRST_KEEP, KEEP_EVERY = 10, 600  # seconds between kept weights; it doubles from the one to the other
NOT_FINITE = "the weights are not finite"

log = logging.getLogger(__name__)


class Publisher:
    """`weights` gives a document and a state to keep."""

    def __init__(
        self,
        config: Config,
        directory: ModelDirectory,
        features: FeatureStore,
        model: Model,
        weights: Callable[[], tuple[Document, State]],
    ) -> None:
        self._config, self._directory = config.model_dump(mode="json"), directory
        self._features, self._model, self._weights = features, model, weights
        shelves = directory.published, directory.deltas, directory.weights
        self.version = max((number for shelf in shelves for number in shelf.numbers()), default=0)
        self.held: str | None = None  # why the present weights are not served
        self._lineage: str | None = None
        self._room, self._snapshot_version, self._snapshot_at = 0, 0, 0.0
        self._keep_every, self._keep_at, self._unkept = FIRST_KEEP, 0.0, False

    def hold(self, reason: str | None) -> None:
        """With a reason, servers use the newest kept weights. With None, they follow the trainer again."""
        if self.held != NOT_FINITE:
            if reason and not self.held:
                log.error("%s, so servers stay with earlier weights", reason)
            elif self.held and not reason:
                log.info("quality has recovered, and servers follow the trainer again")
            self.held = reason

    def begin_anew(self) -> None:
        """The weights have been replaced, so no delta can lead on from the last version."""
        self._lineage, self.held = None, None

    def publish(self, learned: bool, whole: bool = False) -> None:
        """`learned` is whether the weights have changed. `whole` asks for a snapshot."""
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
        if time.monotonic() >= self._keep_at and directory.weights.settle():
            self.keep()

    def keep(self) -> None:
        if self._unkept and not self.held:
            document, state = self._weights()
            document |= {"config": self._config, "at": time.time()}
            self._directory.weights.put(document, state, self.version, lambda: thin_out(self._directory))
            self._keep_at, self._unkept = time.monotonic() + self._keep_every, False
            self._keep_every = min(2 * self._keep_every, KEEP_EVERY)

    def settle(self, wait: bool = False) -> None:
        self._directory.published.settle(wait)
        self._directory.weights.settle(wait)

    def _document(self) -> Document:
        return {"lineage": self._lineage, "held": self.held}

    def _check(self, state: State) -> None:
        served = ("weights", "weight", "bias", "base", "shifts", "_knots")
        if not all(np.isfinite(array.sum()) for name, array in state.items() if name.endswith(served)):
            self.hold(NOT_FINITE)
            self.held = NOT_FINITE

    def _prune(self) -> None:
        oldest, deltas = min(self._directory.published.numbers()), self._directory.deltas
        deltas.remove([number for number in deltas.numbers() if number <= oldest])
