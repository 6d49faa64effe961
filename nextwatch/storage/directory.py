"""The layout of a model directory, which is all that a trainer and its servers share."""

import json
from pathlib import Path

from nextwatch.core.errors import NextwatchError
from nextwatch.core.files import listed, replacing, sync
from nextwatch.core.team import ALONE, Team
from nextwatch.storage.lock import is_locked
from nextwatch.storage.reading import Status, StoredModel
from nextwatch.storage.store import SnapshotStore


class ModelDirectory(StoredModel):
    """The paths and snapshot stores of one model. Making this object touches no file.

    `keep` is the number of checkpoints that stay, and `team` is the ranks that write here together.
    """

    checkpoints: SnapshotStore
    published: SnapshotStore
    deltas: SnapshotStore
    weights: SnapshotStore
    forgets: SnapshotStore
    pin: VersionFile
    rewind: VersionFile

    def __init__(self, path: str | Path, keep: int = 2, team: Team = ALONE) -> None:
        self.path, self.team = Path(path).absolute(), team
        self.location = str(self.path)
        self.checkpoints = SnapshotStore(self.path / "checkpoints", keep, team=team)
        self.published = SnapshotStore(self.path / "published", 2, team=team)
        self.deltas = SnapshotStore(self.path / "published" / "deltas", durable=False, team=team)
        self.weights = SnapshotStore(self.path / "weights")
        self.forgets = SnapshotStore(self.path / "forgets", 1)
        self.pin = VersionFile(self.path / "pin")
        self.rewind = VersionFile(self.path / "rewind")
        self.segments = self.path / "segments"
        self.dead_letters = self.path / "dead-letters.jsonl"
        self.status = self.path / "status.json"
        self.lock = self.path / "trainer.lock"
        self.remote = self.path / "remote.json"  # how this directory stands to its copy in a bucket

    def store(self, kind: str) -> SnapshotStore:
        """By the name of its attribute."""
        store: SnapshotStore = getattr(self, kind)
        return store

    def has_trainer(self) -> bool:
        return is_locked(self)

    def report(self) -> Status | None:
        try:
            return dict(json.loads(self.status.read_text()))
        except FileNotFoundError:
            return None

    def foreign_files(self) -> list[Path]:
        """If no trainer has used this folder, the files in it that have names which a trainer would write to."""
        stores = self.checkpoints, self.published, self.weights, self.forgets
        if self.lock.exists() or any(store.numbers() for store in stores):
            return []
        paths = *(store.folder for store in stores), self.pin.path, self.rewind.path, self.dead_letters, self.status
        return [path for path in (*paths, self.segments, self.remote) if path.is_file() or listed(path, "*")]


class VersionFile:
    """A file that holds the number of one version, or is absent."""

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
            sync(unfinished)

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)
