"""Loads the versions that a trainer publishes. training/publisher.py is the other end."""

import itertools
import logging
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from nextwatch.config import Config
from nextwatch.core.errors import NextwatchError
from nextwatch.core.state import unnest
from nextwatch.model import Model
from nextwatch.storage.compatibility import fitted, fitting, for_serving
from nextwatch.storage.forgets import Forgets, reflected
from nextwatch.storage.reading import StoredModel
from nextwatch.storage.snapshot import Damaged, Snapshot
from nextwatch.stream.features.store import FeatureStore

DELTAS_AT_ONCE = 8  # bounds the memory of catching up, and the time for which requests wait

log = logging.getLogger(__name__)


class Servable:
    """One version of all that a recommender answers from: the settings, the feature store and the model."""

    def __init__(self, config: Config, features: FeatureStore, model: Model) -> None:
        self.config, self.features, self.model = config, features, model
        self.version = 0
        self.weights: int | None = None  # the version of the kept weights that stand in for the trainer's

    def caught_up(self, lock: AbstractContextManager[Any], briefly: bool = False) -> Servable:
        return self


class Follower(Servable):
    """A read replica of a trainer: it loads the newest snapshot, and then applies the deltas that follow it.

    While a rollback or the quality gate names earlier weights, it uses those, and applies only the features' deltas.
    `own` are the server's own settings.
    """

    def __init__(self, directory: StoredModel, own: Config | None) -> None:
        self._directory, self._own = directory, own
        directory.refresh()
        self._seen_at = directory.published.written_at()
        # The log is read before the snapshot, as it is shortened once older snapshots are gone.
        self._forget_files, self._forgets = directory.forgets.numbers(), Forgets.read(directory.forgets)
        snapshot = directory.published.newest()
        if snapshot is None:
            raise NextwatchError(
                f"{directory.location} holds no published model; train one with `nextwatch replay` or `nextwatch run`"
            )
        config = for_serving(snapshot.document["config"], own)
        features = FeatureStore(config)
        super().__init__(config, features, Model(config, features))
        self.features.restore(unnest("features", snapshot.state))
        self.features.restore_other_ranks(snapshot.parts)
        self._fitted = fitting(snapshot.document, config)  # Its deltas have the same features.
        self.model.restore(self._fitted(unnest("model", snapshot.state)))
        self.model.indexer.begin()
        self.version, self._lineage = snapshot.number, snapshot.document["lineage"]
        self._stand_in: int | None = snapshot.document["stand_in"]  # while the trainer holds its weights back
        self._broken_at: int | None = None
        self._reflected = reflected(snapshot.document)
        del snapshot
        while deltas := self._next_deltas():
            for delta in deltas:
                self._apply(delta)
        self._read_forgets()
        self._hide_forgotten()
        if weights := self._directory.pin.get() or self._stand_in:
            self._load_weights(weights)
        self.model.indexer.fill()

    def caught_up(self, lock: AbstractContextManager[Any], briefly: bool = False) -> Follower:
        """Apply new deltas under `lock`, and return this follower; or load a new one, if deltas cannot lead there."""
        self._directory.refresh(if_due=briefly)
        self._read_forgets()  # Nothing is read under the lock, as requests would then wait for a slow store.
        with lock:  # First, as it holds even if no newer version can be loaded.
            self._hide_forgotten()
        while True:
            deltas = self._next_deltas()
            pinned, stand_ins = self._directory.pin.get(), [delta.document["stand_in"] for delta in deltas]
            wanted = {pinned or version for version in stand_ins or [self._stand_in]}
            if wanted != {self.weights} or (not deltas and self._missed_snapshot()):
                return Follower(self._directory, self._own)
            if deltas:
                self._read_forgets()
            with lock:
                for delta in deltas:
                    self._apply(delta)
                if deltas:
                    self._hide_forgotten()
                self._finish_index()
                self.model.indexer.refresh(briefly or len(deltas) == DELTAS_AT_ONCE)
            if len(deltas) < DELTAS_AT_ONCE or briefly:
                return self

    def _read_forgets(self) -> None:
        if (files := self._directory.forgets.numbers()) != self._forget_files:
            new = Forgets.read(self._directory.forgets).after(self._forgets.total)
            self._forget_files, self._forgets = files, self._forgets.plus(new.records)._replace(total=new.total)

    def _hide_forgotten(self) -> None:
        """Treat as unknown the users whose forget is logged, but who are still in this version."""
        self._forgets = self._forgets.after(self._reflected)
        self.features.forgotten = np.sort(self._forgets.records["user"])

    def _finish_index(self) -> None:
        indexer = self.model.indexer
        if self.weights is None:
            indexer.index.finish_rebuild()
        elif not (indexer.tuner.finish_rebuild() or indexer.index.lists):
            indexer.tuner.tune()  # The trainer's centroids are not for these weights.

    def _next_deltas(self) -> list[Snapshot]:
        store, following = self._directory.deltas, range(self.version + 1, self.version + 1 + DELTAS_AT_ONCE)
        numbers = list(itertools.takewhile(lambda number: number != self._broken_at and store.has(number), following))
        deltas: list[Snapshot] = []
        try:
            for delta in store.read_each(numbers):
                if delta is None or delta.document["lineage"] != self._lineage:
                    break
                deltas.append(delta)
        except Damaged as error:
            self._broken_at = numbers[len(deltas)]
            log.error("%s; staying with version %d until the next snapshot", error, self._broken_at - 1)
        return deltas

    def _apply(self, delta: Snapshot) -> None:
        self.features.patch(unnest("features", delta.state))
        for users, part in zip(self.features.other_ranks, delta.parts, strict=True):
            users.patch(part)
        if self.weights is None:
            self.model.patch(self._fitted(unnest("model", delta.state)))
        self.version, self._stand_in = delta.number, delta.document["stand_in"]
        self._reflected = reflected(delta.document)

    def _missed_snapshot(self) -> bool:
        """Whether there is a snapshot that the deltas do not lead to."""
        newest = self._directory.published.written_at()
        if newest in (None, self._seen_at) or not (snapshot := self._directory.published.newest(with_state=False)):
            return False
        same = snapshot.document["lineage"] == self._lineage
        if same and self._broken_at is None and self._directory.deltas.has(self.version + 1):
            return False  # The next delta has come since we looked.
        if same and snapshot.number <= self.version:
            self._seen_at = newest
        return self._seen_at != newest

    def _load_weights(self, version: int) -> None:
        kept = self._directory.weights.read(version)
        if kept is None:
            raise NextwatchError(f"the weights of version {version} are gone; run `nextwatch rollback --release`")
        self.model = Model(self.config, self.features)
        self.model.restore(self.model.state() | fitted(kept.state, kept.document, self.config))
        self.model.indexer.begin()
        self.weights = version
