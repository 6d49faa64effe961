"""Earlier weights: which of them stay on disk, and going back to them. They hold nothing of any one user."""

import bisect
import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

from nextwatch.console import iso_time
from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.reading import StoredModel
from nextwatch.storage.snapshot import Damaged

NEWEST = 3
AGES = (1200, 3600, 3 * 3600, 8 * 3600, 24 * 3600)  # Besides the newest, the oldest below each of these ages stays.

log = logging.getLogger(__name__)


class KeptWeights(NamedTuple):
    """One copy of the weights: its version, when it was made, and how many events had been read by then."""

    version: int
    at: float
    events: int

    def facts(self) -> dict[str, object]:
        return {"version": self.version, "kept_at": iso_time(self.at), "events_read": self.events}


def kept_weights(directory: StoredModel) -> list[KeptWeights]:
    """Newest first."""
    kept = []
    for number in directory.weights.numbers():
        try:
            if found := directory.weights.read(number, with_state=False):
                kept.append(KeptWeights(number, found.document["at"], found.document["events"]))
        except Damaged as error:
            log.error("%s, and is passed over", error)
    return kept


def thin_out(directory: ModelDirectory, also: Iterable[int] = ()) -> None:
    """Remove copies, so that a few span the last day. Those that are pinned, or named in `also`, stay."""
    store, now = directory.weights, time.time()
    numbers = store.numbers()
    oldest = {bisect.bisect(AGES, now - store.path(number).stat().st_mtime): number for number in numbers}
    oldest.pop(len(AGES), None)
    staying = {*numbers[:NEWEST], *oldest.values(), *also, directory.pin.get(), directory.rewind.get()}
    store.remove([number for number in numbers if number not in staying])


def roll_back(directory: StoredModel, version: int | None, trainer: bool) -> KeptWeights:
    """Pin servers to kept weights, and ask the `trainer` to go back too. With no `version`, go one step back."""
    kept = kept_weights(directory)
    if version is not None:
        fitting = [one for one in kept if one.version == version]
    elif pinned := directory.pin.get():
        fitting = [one for one in kept if (one.version == pinned if trainer else one.version < pinned)]
    else:
        checkpoint = directory.checkpoints.newest(with_state=False)
        fitting = [one for one in kept if not checkpoint or one.events != checkpoint.document["status"]["events_read"]]
    if not fitting and version is None:
        raise NextwatchError(f"{directory.location} holds no earlier weights")
    if not fitting:
        versions = ", ".join(str(one.version) for one in kept) or "none"
        raise ConfigError(f"--to {version}: those weights were not kept. The kept versions are: {versions}.")
    directory.weights.read(fitting[0].version)  # raises if they are damaged
    directory.pin.set(fitting[0].version)
    if trainer:
        directory.rewind.set(fitting[0].version)
    return fitting[0]
