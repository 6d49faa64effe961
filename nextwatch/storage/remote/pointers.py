"""Keeps `pin` and `rewind` the same in the directory and in the bucket. `rollback` may set them on either side."""

from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.remote.manifest import Manifest
from nextwatch.storage.remote.origin import Origin

Values = dict[str, int | None]


class Pointers:
    """A three-way merge: the side that has changed since both last agreed wins, and the bucket if both have."""

    def __init__(self, directory: ModelDirectory, origin: Origin) -> None:
        self._directory, self._origin = directory, origin
        self._files = {"pin": directory.pin, "rewind": directory.rewind}
        self._rewound_in: int | None = None  # a checkpoint from after the trainer went back

    def local(self) -> Values:
        return {name: file.get() for name, file in self._files.items()}

    def merged(self, local: Values, manifest: Manifest) -> Values:
        agreed, theirs = self._origin.pointers, {name: getattr(manifest, name) for name in local}
        merged = {name: local[name] if theirs[name] == agreed.get(name) else theirs[name] for name in local}
        if theirs["rewind"] and not merged["rewind"]:
            # The request stands until its result is in the bucket, as the disk could be lost before then.
            self._rewound_in = self._rewound_in or max(self._directory.checkpoints.numbers(), default=0)
            if manifest.newest("checkpoints") < self._rewound_in:
                merged["rewind"] = theirs["rewind"]
        else:
            self._rewound_in = None
        return merged

    def take_over(self, local: Values, manifest: Manifest) -> None:
        """Bring the directory into line with a manifest that was merged with `local`."""
        values = {name: getattr(manifest, name) for name in local}
        changed = {name: value for name, value in values.items() if value != self._origin.pointers.get(name)}
        for name, value in changed.items():
            if value != local[name]:
                self._files[name].clear() if value is None else self._files[name].set(value)
        if changed:
            self._origin.pointers = values
            self._origin.write(self._directory)
