"""The model directory: folders of numbered snapshots, each one file that appears whole or not at all."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from nextwatch.core.errors import NextwatchError
from nextwatch.core.files import listed, replacing
from nextwatch.core.forked import Forked
from nextwatch.core.state import State
from nextwatch.core.team import ALONE, Team
from nextwatch.storage import snapshot
from nextwatch.storage.snapshot import Damaged, Document, Snapshot

FORK_ABOVE = 64 * 2**20  # Less than this is written before a fork would pay.
PATIENCE = 8  # Outside the daemon so many times more is, so that a call seldom leaves a writer behind.
_NUMBER = "[0-9]" * 9

log = logging.getLogger(__name__)


class SnapshotStore:
    """A folder of snapshots. With `keep`, only the newest so many stay.

    A `fleeting` one is for many small files that a power cut may take: they are written at once, and not synced.
    Each rank of a `team` writes a part of a snapshot. The leader's is placed last, and its name makes it count.
    """

    def __init__(self, folder: Path, keep: int | None = None, fleeting: bool = False, team: Team = ALONE) -> None:
        self.folder, self._keep, self._fleeting, self._team = folder, keep, fleeting, team
        self._writing: tuple[Forked, int, Callable[[], None]] | None = None
        self._damaged: set[int] = set()
        self._tidy = self.prompt = False

    def numbers(self) -> list[int]:
        """Newest first."""
        return sorted((int(name[:9]) for name in listed(self.folder, f"{_NUMBER}.safetensors")), reverse=True)

    def has(self, number: int) -> bool:
        """Ask this before reading one that may not be there yet; see `listed`."""
        return bool(listed(self.folder, self.path(number).name))

    def path(self, number: int, rank: int = 0) -> Path:
        return self.folder / f"{number:09d}{f'.{rank}' if rank else ''}.safetensors"

    def written_at(self) -> float | None:
        """When the newest snapshot was written."""
        for number in self.numbers():
            with contextlib.suppress(FileNotFoundError):
                return self.path(number).stat().st_mtime
        return None

    def put(
        self, document: Document, state: State, number: int | None = None, then: Callable[[], None] = lambda: None
    ) -> None:
        """Store `state` as it is now, and call `then`. A large one is written meanwhile; see `finish_write`."""
        self.finish_write(wait=True)
        with self._writing_safely():
            if not self._tidy:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._remove_leftovers()
                self._tidy = True
            large = snapshot.size_of(state) > FORK_ABOVE * (1 if self.prompt else PATIENCE) and not self._fleeting
            number, large = self._team.broadcast((number or max(self.numbers(), default=0) + 1, large))
            write = partial(self._write, self._unfinished, document | {"ranks": self._team.size}, state)
            if large:
                self._writing = Forked(write), number, then
                return
            write()
            self._place(number)
        then()

    def finish_write(self, wait: bool = False) -> bool:
        """Place the snapshot that was being written, if it is done. Returns whether none is under way."""
        if self._writing and (wait or self._team.everyone(self._writing[0].done)):
            (writer, number, then), self._writing = self._writing, None
            with self._writing_safely():
                writer.finish()
                self._place(number)
            then()
        return self._writing is None

    def abandon(self) -> None:
        """Give up the snapshot that is being written, unless it is done."""
        if not self.finish_write() and self._writing:
            self._writing[0].cancel()
            self._writing = None
            self._team.barrier()
            self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        if self._team.leads:
            numbers = set(self.numbers())
            orphans = [name for name in listed(self.folder, f"{_NUMBER}.*.safetensors") if int(name[:9]) not in numbers]
            for name in (*listed(self.folder, "unfinished-[0-9]*"), *listed(self.folder, ".tmp*"), *orphans):
                (self.folder / name).unlink(missing_ok=True)

    def remove(self, numbers: list[int]) -> None:
        if self._team.leads and (doomed := set(numbers)):
            # The leader's part goes first: without it, the others are not missed.
            for name in sorted(listed(self.folder, f"{_NUMBER}.*"), reverse=True):
                if int(name[:9]) in doomed:
                    (self.folder / name).unlink(missing_ok=True)

    @property
    def _unfinished(self) -> Path:
        # Only this process gives a file its number, so a writer that outlives it can do no harm.
        return self.folder / f"unfinished-{self._team.rank}-{os.getpid()}"

    @contextlib.contextmanager
    def _writing_safely(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):
                self._unfinished.unlink()
            raise NextwatchError(f"cannot write to {self.folder}: {error}. What was saved before is intact.") from None

    def _write(self, path: Path, document: Document, state: State) -> None:
        snapshot.write(path, document, state)
        if not self._fleeting:
            _sync(path)

    def _place(self, number: int) -> None:
        for turn in (not self._team.leads, self._team.leads):
            if turn:
                self._unfinished.replace(self.path(number, self._team.rank))
                if not self._fleeting:
                    _sync(self.folder)
            self._team.barrier()
        if self._keep:
            self.remove([*self._damaged, *[old for old in self.numbers() if old not in self._damaged][self._keep :]])

    def read(self, number: int, with_state: bool = True) -> Snapshot | None:
        """None if it is not there."""
        try:
            found = snapshot.read(self.path(number), with_state)
            ranks = range(1, found.ranks if with_state else 1)
            return found._replace(parts=tuple(self.part(number, rank) for rank in ranks))
        except FileNotFoundError:
            return None

    def part(self, number: int, rank: int) -> State:
        try:
            return snapshot.read(self.path(number, rank)).state
        except FileNotFoundError:
            if self.path(number).exists():
                raise Damaged(f"{self.path(number, rank)} is missing") from None
            raise

    def newest(self, with_state: bool = True) -> Snapshot | None:
        """The newest snapshot that is whole; None if there is none at all."""
        return self.newest_by(partial(self.read, with_state=with_state))

    def newest_by(self, read: Callable[[int], Snapshot | None]) -> Snapshot | None:
        self._damaged.clear()
        while numbers := [number for number in self.numbers() if number not in self._damaged]:
            try:
                if found := read(numbers[0]):
                    return found
                if self.path(numbers[0]).is_symlink():
                    self._damaged.add(numbers[0])  # Otherwise it was pruned a moment ago, and a newer one is there.
            except Damaged as error:
                log.error("%s; falling back to the one before", error)
                self._damaged.add(numbers[0])
        if self._damaged:
            raise NextwatchError(f"every snapshot in {self.folder} is damaged; restore one from a backup")
        return None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Mark:
    """A file that names one version, or is absent."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def get(self) -> int | None:
        try:
            return int(self.path.read_text()) if listed(self.path.parent, self.path.name) else None
        except FileNotFoundError:
            return None
        except ValueError:
            raise NextwatchError(f"{self.path} does not hold the number of a version; delete it") from None

    def set(self, version: int) -> None:
        with replacing(self.path) as unfinished:
            unfinished.write_text(f"{version}\n")
            _sync(unfinished)

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)


class ModelDirectory:
    def __init__(self, path: str | Path, keep: int = 2, team: Team = ALONE) -> None:
        self.path = Path(path).absolute()
        self.checkpoints = SnapshotStore(self.path / "checkpoints", keep, team=team)
        self.published = SnapshotStore(self.path / "published", 2, team=team)
        self.deltas = SnapshotStore(self.path / "published" / "deltas", fleeting=True, team=team)
        self.weights = SnapshotStore(self.path / "weights")
        self.forgets = SnapshotStore(self.path / "forgets", 1)
        self.pin = Mark(self.path / "pin")  # the weights that servers must use
        self.rewind = Mark(self.path / "rewind")  # the weights that the trainer is to go back to
        self.dead_letters = self.path / "dead-letters.jsonl"
        self.status = self.path / "status.json"
        self.lock = self.path / "trainer.lock"

    def foreign(self) -> list[Path]:
        """In a folder that no trainer has used, what stands under the names that one would write to."""
        stores = self.checkpoints, self.published, self.weights, self.forgets
        if self.lock.exists() or any(store.numbers() for store in stores):
            return []
        paths = *(store.folder for store in stores), self.pin.path, self.rewind.path, self.dead_letters, self.status
        return [path for path in paths if path.is_file() or listed(path, "*")]
