"""Replaces what a model directory holds by what is in the bucket."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from nextwatch.core.errors import NextwatchError
from nextwatch.core.files import listed, replacing, sync
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.remote.bucket import Bucket
from nextwatch.storage.remote.manifest import KINDS, Kind, Manifest, Segments
from nextwatch.storage.remote.threads import map_in_parallel

FILES_AT_ONCE = 4

log = logging.getLogger(__name__)


class _File(NamedTuple):
    path: Path
    key: str
    size: int
    written_at: float | None = None


def restore(bucket: Bucket, manifest: Manifest, directory: ModelDirectory) -> None:
    """The caller must hold the lease, and must call again if this did not run to its end."""
    segments: Segments = {}
    for entry in manifest.snapshots["checkpoints"].values():
        segments |= bucket.segments(entry)
    _clear(directory, keeping=segments)
    files = [
        _File(directory.store(kind).path(number, rank), entry.key(kind, number, rank), size, entry.written_at)
        for kind, number in _needed(manifest)
        for entry in [manifest.snapshots[kind][number]]
        for rank, size in enumerate(entry.sizes)
    ]
    files += [_File(directory.segments / name, one.key(name), one.size) for name, one in segments.items()]
    files = [file for file in files if not file.path.exists()]
    log.info("fetching %.0f MB from %s", sum(file.size for file in files) / 1e6, bucket.url)
    for folder in (folders := {file.path.parent for file in files}):
        folder.mkdir(parents=True, exist_ok=True)
    map_in_parallel(lambda file: _fetch(bucket, file), files, FILES_AT_ONCE)
    for folder in folders:
        sync(folder)
    if manifest.snapshots["checkpoints"] and not directory.checkpoints.numbers():
        raise NextwatchError(f"the checkpoints of {bucket.url} have been deleted; restore them from a backup")


def _needed(manifest: Manifest) -> list[tuple[Kind, int]]:
    """Of the published versions, a trainer needs only the last, which tells it how far its servers have come."""
    version = manifest.newest("deltas", "published")
    last: list[tuple[Kind, int]] = [("deltas" if version in manifest.snapshots["deltas"] else "published", version)]
    whole: tuple[Kind, ...] = "checkpoints", "weights", "forgets"
    return [(kind, number) for kind in whole for number in manifest.snapshots[kind]] + (last if version else [])


def _clear(directory: ModelDirectory, keeping: Segments) -> None:
    """A segment's name stands for its content, so one that is here already need not be fetched."""
    for store in map(directory.store, KINDS):
        store.remove(store.numbers())
    for name in set(listed(directory.segments, "*")) - keeping.keys():
        (directory.segments / name).unlink()
    directory.dead_letters.unlink(missing_ok=True)  # They may be of users whom another trainer has forgotten.
    directory.pin.clear()
    directory.rewind.clear()


def _fetch(bucket: Bucket, file: _File) -> None:
    try:
        with replacing(file.path) as unfinished:
            with unfinished.open("wb") as into:
                bucket.download(file.key, into, file.size)
            unfinished.chmod(file.path.parent.stat().st_mode & 0o666)
            if file.written_at:  # Kept weights are thinned out by their age.
                os.utime(unfinished, (file.written_at, file.written_at))
            sync(unfinished)
    except FileNotFoundError:  # As with a damaged file, an older checkpoint may still do.
        log.error("%s/%s is missing, and is passed over", bucket.url, file.key)
