"""A model in a bucket, as servers and commands see it."""

import functools
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO, Literal

from nextwatch.core.errors import NextwatchError
from nextwatch.storage import snapshot
from nextwatch.storage.reading import SnapshotReader, Status, StoredModel
from nextwatch.storage.remote.bucket import Bucket
from nextwatch.storage.remote.manifest import KINDS, Entry, Kind, Manifest
from nextwatch.storage.remote.threads import in_parallel
from nextwatch.storage.snapshot import Damaged, Snapshot, file_name

BUSY_POLL, IDLE_POLL = 0.1, 1  # seconds between requests for the manifest, just after a change and long after
HEADER = 2**17  # bytes that mostly suffice for a snapshot's document


class RemoteModel(StoredModel):
    """Shows the bucket as it was at first use or at the last `refresh`. It keeps no file on this machine."""

    def __init__(self, url: str) -> None:
        self.bucket = Bucket(url)
        self.location = self.bucket.url
        readers = [_Snapshots(self, kind) for kind in KINDS]
        self.checkpoints, self.published, self.deltas, self.weights, self.forgets = readers
        self.pin, self.rewind = _Pointer(self, "pin"), _Pointer(self, "rewind")
        self._asked_at = self._changed_at = -math.inf

    @property
    def manifest(self) -> Manifest | None:
        if self._asked_at == -math.inf:
            self.refresh()
        return self.bucket.manifest

    def refresh(self, if_due: bool = False) -> None:
        now, before = time.monotonic(), self.bucket.manifest
        if if_due and now - self._asked_at < min(max(BUSY_POLL, (now - self._changed_at) / 3), IDLE_POLL):
            return
        after, self._asked_at = self.bucket.read_manifest(), now
        if after and not (before and before.snapshots == after.snapshots):
            self._changed_at = now

    def slowness(self) -> str | None:
        return self.bucket.slowness()

    def has_trainer(self) -> bool:
        lease = manifest.lease if (manifest := self.manifest) else None
        return lease is not None and not lease.released and time.time() < lease.renewed_at + lease.seconds

    def report(self) -> Status | None:
        return manifest.status if (manifest := self.manifest) else None


class _Snapshots(SnapshotReader):
    def __init__(self, model: RemoteModel, kind: Kind) -> None:
        super().__init__(f"{model.location}/{kind}")
        self._model, self._kind = model, kind
        self._without_state = functools.lru_cache(16)(self._fetch)  # An object never changes.

    @property
    def _entries(self) -> dict[int, Entry]:
        return manifest.snapshots[self._kind] if (manifest := self._model.manifest) else {}

    def numbers(self) -> list[int]:
        return sorted(self._entries, reverse=True)

    def has(self, number: int) -> bool:
        return number in self._entries

    def written_at(self) -> float | None:
        return entries[max(entries)].written_at if (entries := self._entries) else None

    def read_each(self, numbers: Sequence[int]) -> Iterator[Snapshot | None]:
        return (future.result() for future in in_parallel(self.read, numbers))

    def read_part(self, number: int, rank: int, with_state: bool) -> Snapshot:
        if not (entry := self._entries.get(number)):
            raise FileNotFoundError(number)
        try:
            return (self._fetch if with_state else self._without_state)(entry, number, rank, with_state)
        except FileNotFoundError:
            self._model.refresh()
            if self._entries.get(number) == entry:
                raise Damaged(f"{self.location}/{file_name(number, rank)} is missing") from None
            raise

    def _fetch(self, entry: Entry, number: int, rank: int, with_state: bool) -> Snapshot:
        key, size = entry.key(self._kind, number, rank), entry.sizes[rank]
        with tempfile.TemporaryFile() as file:  # It has no name, so a process that is killed leaves nothing behind.
            if with_state:
                self._model.bucket.download(key, file, size)
            else:
                self._fetch_header(key, file, size)
            return snapshot.read_open(file, f"{self.location}/{file_name(number, rank)}", with_state)

    def _fetch_header(self, key: str, file: IO[bytes], size: int) -> None:
        """A safetensors file begins with the length of its header. The rest becomes a hole, of the right size."""
        self._model.bucket.download(key, file, min(HEADER, size))
        file.seek(0)
        length = 8 + int.from_bytes(file.read(8), "little")
        self._model.bucket.download(key, file, min(length, size), start=HEADER)
        file.truncate(size)


class _Pointer:
    def __init__(self, model: RemoteModel, name: Literal["pin", "rewind"]) -> None:
        self._model, self._name = model, name

    def get(self) -> int | None:
        version: int | None = getattr(self._model.manifest, self._name, None)
        return version

    def set(self, version: int | None) -> None:
        def change(manifest: Manifest | None) -> Manifest:
            if not manifest:
                raise NextwatchError(f"{self._model.location} holds no model")
            if version and version not in manifest.snapshots["weights"]:
                raise NextwatchError(f"the weights of version {version} are no longer kept; choose others")
            return manifest.changed(**{self._name: version})

        self._model.refresh()
        self._model.bucket.update(change)

    def clear(self) -> None:
        self.set(None)
