"""Which snapshots are uploaded, and which stay. The bucket may be behind the directory, but is whole in itself."""

from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.remote.manifest import Entry, Kind, Manifest, Snapshots
from nextwatch.storage.remote.threads import AT_ONCE


def due(kind: Kind, manifest: Manifest, directory: ModelDirectory, passed_over: set[int]) -> list[int]:
    """The numbers to upload next. Over a link that cannot keep up, this skips to the newest snapshot."""
    local = [number for number in directory.store(kind).numbers() if number not in passed_over]
    if kind == "weights":
        return [number for number in local if number not in manifest.snapshots[kind]][:1]
    if kind != "deltas":
        return [number for number in local[:1] if number > manifest.newest(kind)]
    reached = manifest.newest("deltas", "published")
    if reached + 1 not in local:  # The chain is broken, and only deltas that follow a new snapshot are of use.
        reached = max([reached, *directory.published.numbers()])
    return [number for number in reversed(local) if number > reached][:AT_ONCE]


def can_wait(kind: Kind, manifest: Manifest, directory: ModelDirectory) -> bool:
    """Whether the bucket does well enough for some minutes without a newer checkpoint or published snapshot."""
    if kind not in ("checkpoints", "published") or not (newest := manifest.newest(kind)):
        return False
    if manifest.snapshots[kind][newest].forgets < max(directory.forgets.numbers(), default=0):
        return False
    needed = range(newest + 1, max(directory.published.numbers(), default=0) + 1) if kind == "published" else ()
    return all(number in manifest.snapshots["deltas"] for number in needed)


def without_versions_after(last: int, manifest: Manifest) -> Manifest:
    """If the directory has lost versions, as in a power cut, the trainer will use their numbers again."""
    kinds: tuple[Kind, ...] = "deltas", "published"
    for kind in kinds:
        manifest = manifest.listing(kind, {n: entry for n, entry in manifest.snapshots[kind].items() if n <= last})
    return manifest


def retained(manifest: Manifest, directory: ModelDirectory) -> Snapshots:
    listed = manifest.snapshots
    published = _recent(listed["published"], directory.published.numbers())
    oldest, weights = min(published, default=0), {*directory.weights.numbers(), manifest.pin, manifest.rewind}
    return {
        "checkpoints": _recent(listed["checkpoints"], directory.checkpoints.numbers()),
        "published": published,
        "deltas": {number: entry for number, entry in listed["deltas"].items() if number > oldest},
        "weights": {number: entry for number, entry in listed["weights"].items() if number in weights},
        "forgets": listed["forgets"],
    }


def _recent(entries: dict[int, Entry], local: list[int]) -> dict[int, Entry]:
    """Those that the directory keeps, and the newest two, unless the second holds a user who has been forgotten."""
    newest = sorted(entries, reverse=True)[:2]
    spared = [number for number in newest if entries[number].forgets == entries[newest[0]].forgets]
    return {number: entry for number, entry in entries.items() if number in local or number in spared}
