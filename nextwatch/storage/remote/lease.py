"""Allows a bucket's prefix one trainer at a time, and decides whether that trainer's directory is up to date.

Only the refusal of a second trainer depends on timing. What protects the model is that each write of the manifest is a
compare-and-swap, which fails for a trainer that has been replaced.
"""

import logging
import secrets
import socket
import time
from collections.abc import Callable

from nextwatch.core.buckets import BucketError
from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.remote.bucket import Bucket
from nextwatch.storage.remote.manifest import Lease, Manifest
from nextwatch.storage.remote.origin import Origin

RENEWALS = 3  # within the time of a lease
WATCH_EVERY = 0.5  # seconds

log = logging.getLogger(__name__)


class _LeaseChanged(Exception):
    """It changed between the read and the swap."""


class LeaseHolder:
    """One run of a trainer, which must hold the lock of its directory."""

    def __init__(self, bucket: Bucket, directory: ModelDirectory, origin: Origin, seconds: float) -> None:
        self._bucket, self._directory, self._origin = bucket, directory, origin
        place = f"{socket.gethostname()}:{directory.path.resolve()}"
        self._lease = Lease(run=secrets.token_hex(6), place=place, seconds=seconds)
        self.run, self._renewed_at = self._lease.run, 0.0
        self.lost: NextwatchError | None = None  # Once this is set, the trainer must stop.

    @property
    def due(self) -> bool:
        return time.monotonic() - self._renewed_at > self._lease.seconds / RENEWALS

    def _is_behind(self, found: Manifest | None) -> bool:
        """Whether the directory must be filled from the bucket. Raises if it holds a model that would be lost."""
        if not (found and any(found.snapshots.values())):
            return False
        own, theirs = max(self._directory.checkpoints.numbers(), default=0), found.newest("checkpoints")
        if found.lease.run in self._origin.runs:
            return own < theirs
        if own and self._origin.model != found.model:
            raise ConfigError(
                f"storage.remote: {self._bucket.url} holds another model than {self._directory.path}. "
                "To go on from the bucket, name an empty directory; to go on from the directory, name a new prefix."
            )
        return bool(theirs or not own)

    def acquire(self, may_restore: bool = True) -> bool:
        """Take the lease. Returns whether the directory is behind; if so, `confirm` it once it has been restored."""
        origin, found = self._origin, self._bucket.read_manifest()
        self._is_behind(found)  # Refuse another model before any wait.
        found = self._wait_until_free(found)
        behind, continues = self._is_behind(found), found is not None and found.lease.run in origin.runs
        if behind and not may_restore:
            raise NextwatchError(f"another trainer has written to {self._bucket.url}; start again to go on from there")
        if self._bucket.closed:
            raise BucketError("the trainer has closed")
        before = origin.model_copy()
        # This is written first, so that whenever a crash comes, the next start draws the same conclusion.
        origin.runs = [] if behind else [*([found.lease.run] if found and continues else []), self.run]
        origin.model = found.model if found and (behind or continues) else secrets.token_hex(8)
        origin.pointers = origin.pointers if continues and not behind else {}
        origin.url, model = self._bucket.url, origin.model
        origin.write(self._directory)

        def take(present: Manifest | None) -> Manifest:
            if present and present.lease != (found and found.lease) and present.lease.run != self.run:
                raise _LeaseChanged(present)
            if present and (behind or continues):
                return self._renewed(present.changed(status=None))
            return self._renewed(Manifest(model=model, lease=self._lease))

        try:
            self._bucket.update(take)
        except _LeaseChanged as changed:
            vars(origin).update(vars(before))
            origin.write(self._directory)
            if not self._ran_here(changed.args[0].lease):
                raise self._in_use(changed.args[0]) from None
            return self.acquire(may_restore)  # A slow store has only now made the last write of a run that was killed.
        self._bucket.check_conditions()
        return behind

    def confirm(self) -> None:
        self._origin.runs = [self.run]
        self._origin.write(self._directory)

    def acquire_late(self) -> None:
        """For a trainer that began while the store was away."""
        try:
            self.acquire(may_restore=False)
        except BucketError:
            raise
        except NextwatchError as error:
            self.lost = error
            raise

    def held(self) -> Manifest:
        """The manifest as it was last seen. Raises unless this run has the lease."""
        return self._checked(self._bucket.manifest or self._bucket.read_manifest())

    def update(self, change: Callable[[Manifest], Manifest]) -> Manifest:
        """Change the manifest, which renews the lease."""
        began = time.monotonic()
        manifest = self._bucket.update(lambda present: self._renewed(change(self._checked(present))))
        self._renewed_at = began
        return manifest

    def release(self) -> None:
        if not self._lease.released:
            self._lease.released = True
            self.update(lambda manifest: manifest)

    def _checked(self, manifest: Manifest | None) -> Manifest:
        url = self._bucket.url
        if not manifest:
            raise BucketError(f"{url} has been emptied; restart the trainer to upload the model again")
        if manifest.lease.run != self.run:
            self.lost = NextwatchError(f"the trainer at {manifest.lease.place} has taken over {url}, so this one stops")
            raise self.lost
        return manifest

    def _renewed(self, manifest: Manifest) -> Manifest:
        # S3 compares a hash of the content. With the count, no manifest is ever the same as an earlier one.
        self._lease.renewals += 1
        return manifest.changed(lease=self._lease.model_copy(update={"renewed_at": time.time()}))

    def _ran_here(self, lease: Lease) -> bool:
        """Such a run has ended, as this one holds the directory's lock."""
        return lease.run in self._origin.runs and lease.place == self._lease.place

    def _wait_until_free(self, found: Manifest | None) -> Manifest | None:
        """Watch the lease by our own clock, as those of two machines need not agree."""
        if not found or (lease := found.lease).released:
            return found
        if lease.run == self.run or self._ran_here(lease):
            return found
        log.info(
            "the trainer at %s holds %s; watching for %g s if it is alive", lease.place, self._bucket.url, lease.seconds
        )
        until = time.monotonic() + lease.seconds
        while time.monotonic() < until:
            time.sleep(min(WATCH_EVERY, lease.seconds / RENEWALS))
            if not (found := self._bucket.read_manifest()) or found.lease.released:
                break
            if found.lease != lease:
                raise self._in_use(found)
        return found

    def _in_use(self, manifest: Manifest) -> NextwatchError:
        return NextwatchError(f"another trainer is using {self._bucket.url}, at {manifest.lease.place}")
