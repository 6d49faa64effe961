"""A folder of numbered snapshots, each of which appears whole or not at all."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from nextwatch.core.errors import NextwatchError
from nextwatch.core.files import listed, remove_in_background, sync
from nextwatch.core.forked import Forked
from nextwatch.core.state import State
from nextwatch.core.team import ALONE, Team
from nextwatch.storage import snapshot
from nextwatch.storage.reading import SnapshotReader
from nextwatch.storage.snapshot import Damaged, Document, Snapshot, number_of

_NUMBER = "[0-9]" * 9
_BUSY_SHARE, _LONGEST_REST = 0.1, 300  # of the time, for writes in the background; and in seconds


class SnapshotStore(SnapshotReader):
    """Writes snapshots atomically, and reads the newest that is not damaged. With `keep`, only so many stay.

    A snapshot is written under a temporary name, and committed by a rename. Each rank of a `team` writes one part of
    it. The leader's part is renamed last, and a snapshot exists once that part does.

    A store that is not `durable` skips fsync. That suits many small files which a power cut may take.
    """

    def __init__(self, folder: Path, keep: int | None = None, durable: bool = True, team: Team = ALONE) -> None:
        super().__init__(str(folder))
        self.folder, self._keep, self._durable, self._team = folder, keep, durable, team
        self.fork_above = math.inf  # bytes. A larger snapshot is written in the background, by a forked process.
        self.on_commit: Callable[[], None] = lambda: None
        self._writing: tuple[Forked, int, Callable[[], None]] | None = None
        self._prepared, self._began, self._rests_until = False, 0.0, 0.0

    def numbers(self) -> list[int]:
        return sorted((number_of(name) for name in listed(self.folder, f"{_NUMBER}.safetensors")), reverse=True)

    def has(self, number: int) -> bool:
        """Ask this before reading one that may not be there yet; see `listed`."""
        return bool(listed(self.folder, self.path(number).name))

    def path(self, number: int, rank: int = 0) -> Path:
        return self.folder / snapshot.file_name(number, rank)

    def written_at(self) -> float | None:
        for number in self.numbers():
            with contextlib.suppress(FileNotFoundError):
                return self.path(number).stat().st_mtime
        return None

    def put(
        self, document: Document, state: State, number: int | None = None, then: Callable[[], None] = lambda: None
    ) -> None:
        """Store `state` as it is now, and call `then` once it is committed. `number` defaults to the next one.

        A large snapshot is only begun here, and a later `finish_write` commits it.
        """
        self.finish_write(wait=True)
        with self._explaining_errors():
            if not self._prepared:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._remove_leftovers()
                self._prepared = True
            large = snapshot.size_of(state) > self.fork_above
            number, large = self._team.broadcast((number or max(self.numbers(), default=0) + 1, large))
            write = partial(self._write, self._unfinished, document | {"ranks": self._team.size}, state)
            if large:
                self._writing, self._began = (Forked(write), number, then), time.monotonic()
                return
            write()
            self._commit(number)
        then()

    def finish_write(self, wait: bool = False) -> bool:
        """Commit the snapshot that is being written in the background, if it is done. Returns whether none is left."""
        if self._writing and (wait or self._team.everyone(self._writing[0].done)):
            (writer, number, then), self._writing = self._writing, None
            with self._explaining_errors():
                writer.finish()
                self._commit(number)
            self._rests_until = self._began + min((time.monotonic() - self._began) / _BUSY_SHARE, _LONGEST_REST)
            then()
        return self._writing is None

    def is_rested(self) -> bool:
        """Whether a routine write may begin. One in the background takes a core, and slows this process meanwhile."""
        return self.finish_write() and self._team.broadcast(time.monotonic() >= self._rests_until)

    def abandon(self) -> None:
        """Cancel the background write, unless it is already done."""
        if not self.finish_write() and self._writing:
            self._writing[0].cancel()
            self._writing = None
            self._team.barrier()
            self._remove_leftovers()

    def hurry(self) -> None:
        """For a quick stop, if there is a snapshot for a power cut to leave: skip the sync of the next one.

        The oldest then stays until the next run, as removing a large file takes seconds too.
        """
        for number in self.numbers()[:1]:
            for name in listed(self.folder, f"{number:09d}.*"):  # It may itself have been left to the kernel.
                sync(self.folder / name)
            self._durable, self._keep = False, self._keep and self._keep + 1

    def _remove_leftovers(self) -> None:
        if self._team.leads:
            numbers, parts = set(self.numbers()), listed(self.folder, f"{_NUMBER}.*.safetensors")
            orphans = [name for name in parts if number_of(name) not in numbers]
            names = *listed(self.folder, "unfinished-[0-9]*"), *listed(self.folder, ".tmp*"), *orphans
            remove_in_background(self.folder / name for name in names)

    def remove(self, numbers: list[int]) -> None:
        if self._team.leads and (doomed := set(numbers)):
            # The leader's part goes first, so that no reader finds a snapshot with a part missing.
            names = sorted(listed(self.folder, f"{_NUMBER}.*"), reverse=True)
            remove_in_background(self.folder / name for name in names if number_of(name) in doomed)

    @property
    def _unfinished(self) -> Path:
        # Only this process gives a file its number, so a writer that outlives it can do no harm.
        return self.folder / f"unfinished-{self._team.rank}-{os.getpid()}"

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):
                self._unfinished.unlink()
            raise NextwatchError(f"cannot write to {self.folder}: {error}. What was saved before is intact.") from None

    def _write(self, path: Path, document: Document, state: State) -> None:
        snapshot.write(path, document, state)
        if self._durable:
            sync(path)

    def _commit(self, number: int) -> None:
        for its_turn in (not self._team.leads, self._team.leads):  # first the other ranks, and then the leader
            if its_turn:
                self._unfinished.replace(self.path(number, self._team.rank))
                if self._durable:
                    sync(self.folder)
            self._team.barrier()
        if self._keep:
            self.remove([*self._damaged, *[old for old in self.numbers() if old not in self._damaged][self._keep :]])
        self.on_commit()

    def read_part(self, number: int, rank: int, with_state: bool) -> Snapshot:
        path = self.path(number, rank)
        try:
            return snapshot.read(path, with_state)
        except FileNotFoundError:
            if self.path(number).exists() if rank else path.is_symlink():
                raise Damaged(f"{path} is missing") from None
            raise
