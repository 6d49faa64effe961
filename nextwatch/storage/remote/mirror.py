"""Keeps the bucket up to date with a trainer's directory, in the background."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from nextwatch.core.buckets import BucketError
from nextwatch.core.errors import NextwatchError
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.remote.bucket import SLOW_AFTER, Bucket
from nextwatch.storage.remote.lease import LeaseHolder
from nextwatch.storage.remote.manifest import KINDS, Entry, Kind, Manifest
from nextwatch.storage.remote.origin import Origin
from nextwatch.storage.remote.pointers import Pointers
from nextwatch.storage.remote.restoring import restore
from nextwatch.storage.remote.retention import can_wait, due, retained, without_versions_after
from nextwatch.storage.remote.threads import LOOK_EVERY, Worker, ends_within, map_in_parallel
from nextwatch.storage.remote.uploading import Uploader
from nextwatch.storage.snapshot import Damaged

BEHIND_AFTER = 10  # seconds that a delta may wait for its upload before the alert stands
BRIEFLY, RELEASE_WITHIN = 2, 1  # seconds
QUICK_SIZE = 64 * 2**20  # bytes. A quick stop does not wait for a larger file.
UPLOADED: tuple[Kind, ...] = "deltas", "published", "checkpoints", "weights"  # The forgets go with every commit.

log = logging.getLogger(__name__)


class Mirror:
    """The trainer writes only to its directory, so it never waits for the store unless it asks to.

    Each kind of snapshot is uploaded by a thread of its own, so that no delta waits for a checkpoint. One more thread
    renews the lease, and another deletes old objects. To *commit* is to write the manifest.
    """

    def __init__(self, url: str, directory: ModelDirectory, lease_seconds: float) -> None:
        self._bucket, self._directory, self._origin = Bucket(url), directory, Origin.read(directory)
        self._lease = LeaseHolder(self._bucket, directory, self._origin, lease_seconds)
        self._uploader = Uploader(self._bucket, directory, self._lease.run, self._can_wait)
        self._pointers, self._patience = Pointers(directory, self._origin), lease_seconds
        self._uploads = {kind: Worker(partial(self._upload, kind)) for kind in UPLOADED}
        self._renewer = Worker(self._renew, min(LOOK_EVERY, lease_seconds / 10))
        self._collector = Worker(self._collect_garbage)
        self._workers = [self._renewer, *self._uploads.values(), self._collector]
        self._committing, self._opened = threading.Lock(), threading.Event()
        self._passed_over: dict[Kind, set[int]] = {kind: set() for kind in UPLOADED}  # damaged in the directory
        self._last_version = 0  # in the directory, before this run
        self._waiting_since = math.inf  # when the oldest delta that is not yet uploaded was written
        self._acquired = self._started = self._alerted = False
        self.stops_quickly = False

    def open(self) -> None:
        """Take the lease and, if need be, fill the directory from the bucket.

        If the store is away or slow, a directory that was the last to write to it goes on, and takes the lease later.
        """
        origin, directory = self._origin, self._directory
        known, behind = origin.url == self._bucket.url and origin.runs and directory.checkpoints.numbers(), False
        try:
            if not known or ends_within(SLOW_AFTER, self._bucket.read_manifest):
                behind, self._acquired = self._lease.acquire(), True
        except BucketError:
            if not (known and origin.runs):  # An attempt that has found the directory behind clears its runs.
                raise
        self._renewer.start()  # A long download must not let the lease run out.
        if behind:
            if directory.checkpoints.numbers():
                log.warning("%s is behind %s, and is replaced by what is there", directory.path, self._bucket.url)
            restore(self._bucket, self._manifest, directory)
            self._lease.confirm()
        self._last_version = max([0, *directory.published.numbers(), *directory.deltas.numbers()])
        for kind in KINDS:
            directory.store(kind).on_commit = self._uploads.get(kind, self._renewer).wake
        self._opened.set()
        self._wait([self._renewer], limit=BRIEFLY)  # It brings in any request to rewind.

    def check(self) -> None:
        """Raises once another trainer has taken over."""
        if self._lease.lost:
            raise self._lease.lost

    def alert(self) -> str | None:
        """Why the bucket is behind, while it is."""
        errors = (str(error) for worker in self._workers if (error := worker.error))
        trouble = next(errors, None) or self._bucket.slowness()
        if not trouble and (delay := time.time() - self._waiting_since) > BEHIND_AFTER:
            trouble = f"uploads to {self._bucket.url} are {delay:.0f} s behind"
        if trouble and not self._alerted:
            log.error("%s; training goes on", trouble)
        elif self._alerted and not trouble:
            log.info("%s is in use again", self._bucket.url)
        self._alerted = bool(trouble)
        return trouble

    def reflected(self) -> int:
        """How many forgets every checkpoint and published snapshot in the bucket reflects."""
        if not (self._started and (manifest := self._bucket.manifest)):
            return 0
        kinds = manifest.snapshots["checkpoints"], manifest.snapshots["published"]
        return min(min((entry.forgets for entry in entries.values()), default=0) for entries in kinds)

    def flush(self, *kinds: Kind) -> None:
        """Wait until the newest of these kinds are in the bucket, unless the store is away or slow."""
        self._wait([self._uploads[kind] for kind in kinds])
        self.check()

    def finish(self) -> None:
        """Wait until the bucket holds what the directory does, and nothing older. Raises if that cannot be done."""
        limit, uploads = math.inf, list(self._uploads.values())
        if self.stops_quickly:
            limit, uploads = BRIEFLY, [self._uploads[kind] for kind in UPLOADED if self._is_small(kind)]
        until = time.monotonic() + limit
        stages = uploads, [self._renewer], [self._collector]
        done = all(self._wait(stage, self._patience, until - time.monotonic()) for stage in stages)
        self.check()
        if not done:
            cause = self.alert() or f"{self._bucket.url} is slow to answer"
            message = f"{cause}. The model is saved in {self._directory.path}, and the next run there uploads it."
            if not self.stops_quickly:
                raise NextwatchError(message)
            log.warning("%s", message)

    def close(self) -> None:
        """Give up what is under way, and release the lease. If the store does not answer, the lease runs out."""
        self._bucket.closed, until = True, time.monotonic() + RELEASE_WITHIN
        if self._acquired:
            self._wait([self._renewer], limit=RELEASE_WITHIN)
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.join(until - time.monotonic())

    def _can_wait(self, kind: Kind) -> bool:
        worker = self._uploads.get(kind)
        return bool(worker and worker.done_up_to >= worker.wanted_up_to) and can_wait(
            kind, self._manifest, self._directory
        )

    def _is_small(self, kind: Kind) -> bool:
        store = self._directory.store(kind)
        return all(store.path(number).stat().st_size < QUICK_SIZE for number in store.numbers()[:1])

    def _wait(self, workers: Sequence[Worker], patience: float = 0, limit: float = math.inf) -> bool:
        """Whether they finish within `limit`. It gives up once the store has been in trouble for `patience`."""
        began = time.monotonic()
        for worker in workers:
            worker.wanted_up_to = began
            worker.wake()
        while any(worker.done_up_to < began for worker in workers):
            now = time.monotonic()
            since = min(self._bucket.overdue_since(), *(one.failing_since for one in (*workers, self._renewer)))
            if now - max(since, began) > patience or now - began > limit or self._lease.lost:
                return False
            time.sleep(0.005)
        return True

    @property
    def _manifest(self) -> Manifest:
        return self._lease.held()

    def _renew(self) -> bool:
        """Also begins the run, once the lease is held and the directory is ready, and ends it."""
        if self._bucket.closed:
            with self._committing:
                self._lease.release()
        elif not self._acquired:
            self._lease.acquire_late()
            self._acquired = True
            return True
        elif not self._opened.is_set():
            if self._lease.due:
                self._lease.update(lambda manifest: manifest)
        elif not self._started:
            self._commit(change=partial(without_versions_after, self._last_version))
            self._started = True
            for worker in self._workers[1:]:
                worker.start()
        elif self._lease.due or self._is_outdated():
            self._commit()
        return False

    def _upload(self, kind: Kind) -> bool:
        store = self._directory.store(kind)
        numbers = due(kind, self._manifest, self._directory, self._passed_over[kind])
        if kind == "deltas":
            self._waiting_since = math.inf
            with contextlib.suppress(IndexError, FileNotFoundError):
                self._waiting_since = store.path(numbers[0]).stat().st_mtime
        if not numbers:
            return False

        def upload_whole(number: int) -> dict[int, Entry]:
            try:
                return {number: upload(kind, number)}
            except (FileNotFoundError, Damaged) as error:
                if store.has(number):  # Otherwise the trainer has just pruned it.
                    log.error("%s, so it is not uploaded", error)
                self._passed_over[kind].add(number)
                return {}

        with self._uploader.batch() as upload:
            entries = {number: entry for one in map_in_parallel(upload_whole, numbers) for number, entry in one.items()}
            if kind == "published":  # A server that saw it before the deltas that lead to it would load it whole.
                self._wait([self._uploads["deltas"]], limit=BRIEFLY)
            self._commit(lambda manifest: manifest.listing(kind, manifest.snapshots[kind] | entries))
        return True

    def _collect_garbage(self) -> bool:
        if self._uploader.left_garbage:
            self._uploader.collect_garbage(self._commit)
        return False

    def _is_outdated(self) -> bool:
        manifest, local = self._manifest, self._pointers.local()
        return (
            retained(manifest, self._directory) != manifest.snapshots
            or manifest.changed(**self._pointers.merged(local, manifest)) != manifest
            or not self._uploader.has_forgets(manifest)
        )

    def _commit(self, change: Callable[[Manifest], Manifest] = lambda manifest: manifest) -> Manifest:
        """Each commit carries the present log of forgets, so no file in the bucket is ever ahead of that log."""

        def changed(manifest: Manifest) -> Manifest:
            if self._bucket.closed:
                raise BucketError("the trainer has closed")
            added = change(manifest)
            merged = added.changed(**self._pointers.merged(local, added))
            snapshots = retained(merged, self._directory) | {"forgets": forgets}
            return merged.changed(snapshots=snapshots, status=self._directory.report())

        with self._committing, self._uploader.batch() as upload:
            before, local = self._manifest, self._pointers.local()
            forgets = self._uploader.forgets(before, upload)
            after = self._lease.update(changed)
            if not self._bucket.closed:
                self._pointers.take_over(local, after)
        if before.uploads() - after.uploads():
            self._uploader.left_garbage = True
        return after
