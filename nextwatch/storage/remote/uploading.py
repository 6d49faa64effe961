"""Uploads snapshots and their segments, and deletes the objects that nothing needs any longer."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator

from nextwatch.storage import snapshot
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.forgets import reflected
from nextwatch.storage.remote.bucket import Bucket
from nextwatch.storage.remote.manifest import SEGMENTS, Entry, Kind, Manifest, Segment, Segments, upload_of
from nextwatch.storage.remote.threads import map_in_parallel

SEGMENTS_AT_ONCE = 2

Upload = Callable[[Kind, int], Entry]


class Uploader:
    """Threads may share it, but only one at a time may upload checkpoints."""

    def __init__(self, bucket: Bucket, directory: ModelDirectory, run: str, can_wait: Callable[[Kind], bool]) -> None:
        self._bucket, self._directory, self._run, self._serial = bucket, directory, run, itertools.count(1)
        self._can_wait = can_wait
        self._pending: set[str] = set()  # uploads that the manifest may yet come to list
        self._segments: Segments = {}  # those of the checkpoint last begun that are in the bucket
        self.left_garbage = True

    @contextlib.contextmanager
    def batch(self) -> Iterator[Upload]:
        """Gives a function that uploads a snapshot. What the block does not get into the manifest is garbage."""
        uploads: list[str] = []

        def upload(kind: Kind, number: int) -> Entry:
            uploads.append(name := self._new_upload())
            self._pending.add(name)
            return self._upload(kind, number, name)

        try:
            yield upload
        except BaseException:
            self.left_garbage = True
            raise
        finally:
            self._pending.difference_update(uploads)

    def has_forgets(self, manifest: Manifest) -> bool:
        """Whether the manifest has the present log of forgets. A log that is shortened keeps its number."""
        store, listed = self._directory.forgets, manifest.snapshots["forgets"]
        with contextlib.suppress(FileNotFoundError):
            local = {number: (store.path(number).stat().st_size,) for number in store.numbers()[:1]}
            return local == {number: entry.sizes for number, entry in listed.items()}
        return False

    def forgets(self, manifest: Manifest, upload: Upload) -> dict[int, Entry]:
        """The entry of the present log of forgets, which is uploaded if need be."""
        while not self.has_forgets(manifest):
            with contextlib.suppress(FileNotFoundError):  # A longer log has just replaced it.
                return {number: upload("forgets", number) for number in self._directory.forgets.numbers()[:1]}
        return manifest.snapshots["forgets"]

    def _new_upload(self) -> str:
        return f"{self._run}-{next(self._serial)}"

    def _upload(self, kind: Kind, number: int, upload: str) -> Entry:
        """The files are opened first, so that the upload can finish even if the trainer prunes them meanwhile."""
        store = self._directory.store(kind)
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(store.path(number).open("rb"))]
            head = snapshot.read_open(files[0], str(store.path(number)), with_state=False)
            files += [stack.enter_context(store.path(number, rank).open("rb")) for rank in range(1, head.ranks)]
            stats = [os.fstat(file.fileno()) for file in files]
            entry = Entry(upload, tuple(one.st_size for one in stats), stats[0].st_mtime, reflected(head.document))
            if kind == "checkpoints":
                self._upload_segments(number, head.document.get("segments", []))
                self._bucket.put(entry.segments_key, SEGMENTS.dump_json(self._segments))
            for rank, file in enumerate(files):
                self._bucket.upload(entry.key(kind, number, rank), file, lambda: self._can_wait(kind))
        return entry

    def _upload_segments(self, checkpoint: int, names: list[str]) -> None:
        def upload(name: str) -> None:
            try:
                with (self._directory.segments / name).open("rb") as file:
                    self._pending.add(upload := self._new_upload())
                    try:
                        size = self._bucket.upload(Segment(upload, 0).key(name), file)
                        self._segments[name] = Segment(upload, size)
                    finally:
                        self._pending.discard(upload)
            except FileNotFoundError:
                if not self._directory.checkpoints.has(checkpoint):  # Otherwise the directory lacks it too.
                    raise

        listed = self._bucket.manifest.snapshots["checkpoints"] if self._bucket.manifest else {}
        known = self._segments | (self._bucket.segments(listed[max(listed)]) if listed else {})
        self._segments = {name: known[name] for name in names if name in known}
        map_in_parallel(upload, [name for name in names if name not in known], SEGMENTS_AT_ONCE)

    def collect_garbage(self, commit: Callable[[], Manifest]) -> None:
        """Delete what was there before `commit` wrote the manifest, and is neither listed in it nor about to be.

        The order matters. That the write succeeds proves that no successor had begun to upload when the objects were
        listed, and that no earlier write of ours can still arrive.
        """
        self.left_garbage = False
        try:
            keys = self._bucket.keys()
            needed = {None, *self._pending.copy(), *(one.upload for one in self._segments.copy().values())}
            needed |= (manifest := commit()).uploads()
            for entry in manifest.snapshots["checkpoints"].values():
                needed |= {one.upload for one in self._bucket.segments(entry).values()}
            if garbage := [key for key in keys if upload_of(key) not in needed]:
                self._bucket.delete(garbage)
        except BaseException:
            self.left_garbage = True
            raise
