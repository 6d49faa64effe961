"""Loads the versions that a trainer publishes. training/publisher.py is the other end."""

import contextlib
import copy
import itertools
import logging
import secrets
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from nextwatch.config import Config
from nextwatch.core.errors import NextwatchError
from nextwatch.core.state import Diverged, nest, unnest
from nextwatch.model import Model
from nextwatch.storage.compatibility import fitted, fitting, for_serving, unchanged
from nextwatch.storage.forgets import Forgets, reflected
from nextwatch.storage.reading import StoredModel
from nextwatch.storage.snapshot import Damaged, Snapshot, size_of
from nextwatch.stream.features.store import FeatureStore

DELTAS_AT_ONCE = 8  # bounds the memory of catching up, and the time for which requests wait
MAX_JUMP = 256 * 2**20  # bytes that are changed in place; requests would wait too long for more

log = logging.getLogger(__name__)


class Servable:
    """One version of all that a recommender answers from: the settings, the feature store and the model."""

    def __init__(self, config: Config, features: FeatureStore, model: Model) -> None:
        self.config, self.features, self.model = config, features, model
        self.name = secrets.token_hex(8)  # It tells this object from those that are loaded before and after it.
        self.version = 0
        self.weights: int | None = None  # the version of the kept weights that stand in for the trainer's

    def caught_up(self, lock: AbstractContextManager[Any], briefly: bool = False) -> Servable:
        return self


class _Newest(NamedTuple):
    """The newest snapshot, and what has to be read before it."""

    written_at: float | None
    forget_files: list[int]
    forgets: Forgets  # The log is shortened once older snapshots are gone.
    snapshot: Snapshot

    @classmethod
    def of(cls, directory: StoredModel) -> _Newest:
        before = directory.published.written_at(), directory.forgets.numbers(), Forgets.read(directory.forgets)
        if (snapshot := directory.published.newest()) is None:
            raise NextwatchError(
                f"{directory.location} holds no published model; train one with `nextwatch replay` or `nextwatch run`"
            )
        return cls(*before, snapshot)


class Follower(Servable):
    """A read replica of a trainer: it loads the newest snapshot, and then applies the deltas that follow it.

    While a rollback or the quality gate names earlier weights, it uses those, and applies only the features' deltas.
    `own` are the server's own settings.
    """

    def __init__(self, directory: StoredModel, own: Config | None) -> None:
        self._directory, self._own = directory, own
        directory.refresh()
        newest = _Newest.of(directory)
        snapshot = newest.snapshot
        config = for_serving(snapshot.document["config"], own)
        features = FeatureStore(config)
        super().__init__(config, features, Model(config, features))
        self.features.restore(unnest("features", snapshot.state))
        self.features.restore_other_ranks(snapshot.parts)
        self._begin_at(newest)
        self.model.restore(self._fitted(unnest("model", snapshot.state)))
        self.model.indexer.begin()
        del newest, snapshot
        while deltas := self._next_deltas():
            self._apply(*deltas)
        self._read_forgets()
        self._hide_forgotten()
        if weights := self._directory.pin.get() or self._stand_in:
            self._load_weights(weights)
        self.model.indexer.fill()

    def _begin_at(self, newest: _Newest) -> None:
        self._seen_at, self._forget_files, self._forgets, snapshot = newest
        self._fitted = fitting(snapshot.document, self.config)  # Its deltas have the same features.
        self._lineage = snapshot.document["lineage"]
        self._broken_at: int | None = None
        self._arrive_at(snapshot)

    def _arrive_at(self, version: Snapshot) -> None:
        self.version, self._reflected = version.number, reflected(version.document)
        self._stand_in: int | None = version.document["stand_in"]  # while the trainer holds its weights back

    def caught_up(self, lock: AbstractContextManager[Any], briefly: bool = False) -> Follower:
        """Apply new versions under `lock`, and return this follower.

        If they cannot be applied in place, it returns another, which is to replace this one and be caught up in turn.
        """
        self._directory.refresh(if_due=briefly)
        if self._read_forgets():  # Nothing is read under the lock, as requests would then wait for a slow store.
            with lock:  # First, as it holds even if no newer version can be loaded.
                self._hide_forgotten()
        while True:
            deltas = self._next_deltas()
            if not deltas and self._missed_snapshot():
                if not self._jump(lock):
                    return Follower(self._directory, self._own)
                continue
            stand_in = (deltas and deltas[-1].document["stand_in"]) or self._stand_in
            if (weights := self._directory.pin.get() or stand_in) != self.weights:
                return self._with_weights(weights)
            if deltas:
                self._read_forgets()
                with lock:
                    self._apply(*deltas)
                    self._settle()
            self._finish_index(lock)
            self.model.indexer.refresh(briefly or len(deltas) == DELTAS_AT_ONCE, lock)
            if briefly or not deltas:
                return self

    def _jump(self, lock: AbstractContextManager[Any]) -> bool:
        """Go to the newest snapshot by applying how it differs, so that the model is not held twice.

        Returns False if it has other settings, or is too different.
        """
        newest = _Newest.of(self._directory)
        snapshot, document = newest.snapshot, newest.snapshot.document
        if (
            for_serving(document["config"], self._own) != self.config
            or len(snapshot.parts) != len(self.features.other_ranks)
            or (self._directory.pin.get() or document["stand_in"]) != self.weights
            or not (self._fitted is fitting(document, self.config) is unchanged)
        ):
            return False
        try:
            state = nest("features", self.features.delta_to(unnest("features", snapshot.state)))
            state |= {} if self.weights else nest("model", self.model.delta_to(unnest("model", snapshot.state)))
            parts = [x.delta_to(part) for x, part in zip(self.features.other_ranks, snapshot.parts, strict=True)]
        except Diverged:
            return False
        if sum(map(size_of, [state, *parts])) > MAX_JUMP:
            return False
        with lock:
            self._apply(snapshot._replace(state=state, parts=tuple(parts)))
            self._begin_at(newest)
            self._settle()
        return True

    def _settle(self) -> None:
        """What must hold before anything is answered from a new version."""
        self._hide_forgotten()
        self.model.indexer.refresh_members()

    def _with_weights(self, version: int | None) -> Follower:
        """Another follower of the same features, with those kept weights or else the trainer's."""
        other = copy.copy(self)
        other.name = secrets.token_hex(8)
        if version:
            other._load_weights(version)
        elif not other._load_trainers_weights():
            return Follower(self._directory, self._own)
        other.model.indexer.fill()
        return other

    def _read_forgets(self) -> bool:
        """Returns whether the log has changed."""
        if changed := (files := self._directory.forgets.numbers()) != self._forget_files:
            new = Forgets.read(self._directory.forgets).after(self._forgets.total)
            self._forget_files, self._forgets = files, self._forgets.plus(new.records)._replace(total=new.total)
        return changed

    def _hide_forgotten(self) -> None:
        """Treat as unknown the users whose forget is logged, but who are still in this version."""
        self._forgets = self._forgets.after(self._reflected)
        self.features.forgotten = np.sort(self._forgets.records["user"])

    def _finish_index(self, lock: AbstractContextManager[Any]) -> None:
        indexer = self.model.indexer
        if indexer.index.rebuilt:
            with lock:
                (indexer.tuner if self.weights else indexer.index).finish_rebuild()
        elif self.weights and not indexer.index.lists:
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

    def _apply(self, *deltas: Snapshot) -> None:
        for delta in deltas:
            self.features.patch(unnest("features", delta.state))
            for users, part in zip(self.features.other_ranks, delta.parts, strict=True):
                users.patch(part)
            if self.weights is None:
                self.model.patch(self._fitted(unnest("model", delta.state)))
            self._arrive_at(delta)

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

    def _load_trainers_weights(self) -> bool:
        """Those of the present version. Returns False if the files that lead to it are gone."""
        snapshot = self._directory.published.newest()
        if not snapshot or snapshot.document["lineage"] != self._lineage or snapshot.number > self.version:
            return False
        self.model, self.weights = Model(self.config, self.features), None
        self.model.restore(self._fitted(unnest("model", snapshot.state)))
        self.model.indexer.begin()
        with contextlib.suppress(Damaged):
            for numbers in itertools.batched(
                range(snapshot.number + 1, self.version + 1), DELTAS_AT_ONCE, strict=False
            ):
                for delta in self._directory.deltas.read_each(numbers):
                    if delta is None:
                        return False
                    self.model.patch(self._fitted(unnest("model", delta.state)))
            return True
        return False
