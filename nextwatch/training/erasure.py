"""Sees a forget through to the disk: logs it, and has every file that is older than it replaced."""

import contextlib
import logging
from collections.abc import Callable

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.team import Team
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.forgets import Forgets, reflected
from nextwatch.storage.snapshot import Damaged, Document
from nextwatch.storage.store import SnapshotStore
from nextwatch.stream.screening.dead_letters import DeadLetterFile
from nextwatch.training.checkpoints import listed_segments

COPIES = 2  # So many files of each kind are written anew, so that there is still one to fall back on.

log = logging.getLogger(__name__)


class Eraser:
    """Every rank keeps the same `forgets`, and the leader writes them."""

    def __init__(self, directory: ModelDirectory, letters: DeadLetterFile, team: Team) -> None:
        self._directory, self._letters, self._team = directory, letters, team
        self.forgets = Forgets.read(directory.forgets)
        self._due = self._out_of_letters = 0  # numbers of forgets
        self.reflected_elsewhere: Callable[[], int] = lambda: self.forgets.total  # by every file of a bucket's copy

    def since(self, checkpoint: Document) -> Array:
        """The forgets that a trainer which goes on from this checkpoint must apply again."""
        if not self.forgets.total:  # With no forget under way, there is no log.
            self.forgets = self.forgets.after(
                max([reflected(checkpoint), *self._reflected(self._directory.published).values()])
            )
        later = self.forgets.after(reflected(checkpoint)).records
        if checkpoint and (missing := self.forgets.total - reflected(checkpoint) - len(later)):
            log.error("this checkpoint is from before %d forgets that are no longer logged; send them again", missing)
        return later

    def add(self, records: Array) -> None:
        if len(records):
            self._store(self.forgets.plus(records))

    def replace_stale(self, checkpoint: Callable[[], None], snapshot: Callable[[], None], urgently: bool) -> None:
        """Begin a checkpoint and a snapshot, as far as any that is kept is older than a forget.

        Unless `urgently`, a forget counts only from the second call, as regular writes may do the job until then.
        """
        self._due = self.forgets.total if urgently else self._due
        for store, write in ((self._directory.checkpoints, checkpoint), (self._directory.published, snapshot)):
            if len(self.forgets.records) and store.finish_write() and self._team.broadcast(self._is_stale(store)):
                write()
        self._due = self.forgets.total

    def tidy(self) -> None:
        """Remove what is left of the forgotten users, and then drop from the log those that every file reflects."""
        if not len(self.forgets.records):
            return
        done = self._team.broadcast(min(self._tidy(), self.reflected_elsewhere()) if self._team.leads else 0)
        if len(self.forgets.after(done).records) < len(self.forgets.records):
            self._store(self.forgets.after(done))

    def _tidy(self) -> int:
        if len(users := self.forgets.after(self._out_of_letters).records["user"]):
            self._letters.remove(lambda keys: np.isin(keys, users))
            self._out_of_letters = self.forgets.total
        done, segments = self.forgets.total, listed_segments(self._directory.checkpoints)
        for store in (self._directory.checkpoints, self._directory.published):
            counts = self._reflected(store)
            done = min(done, *list(counts.values())[:COPIES] or [0])
            store.remove([number for number in list(counts)[COPIES:] if counts[number] < self.forgets.total])
        for name in segments - listed_segments(self._directory.checkpoints):
            (self._directory.segments / name).unlink(missing_ok=True)
        return done

    def _is_stale(self, store: SnapshotStore) -> bool:
        return min(list(self._reflected(store).values())[:COPIES], default=0) < self._due

    def _store(self, forgets: Forgets) -> None:
        self.forgets = forgets
        if self._team.leads:
            forgets.write(self._directory.forgets)

    @staticmethod
    def _reflected(store: SnapshotStore) -> dict[int, int]:
        """For each file, newest first, how many forgets it reflects. A damaged one may hold anybody."""
        counts = dict.fromkeys(store.numbers(), 0)
        for number in counts:
            with contextlib.suppress(Damaged):
                if found := store.read(number, with_state=False):
                    counts[number] = reflected(found.document)
        return counts
