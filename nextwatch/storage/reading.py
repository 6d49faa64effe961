"""The interface through which servers and commands use a model, be it in a directory or in a bucket."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from nextwatch.core.errors import NextwatchError
from nextwatch.core.state import State
from nextwatch.storage.snapshot import Damaged, Snapshot

Status = dict[str, Any]

log = logging.getLogger(__name__)


class SnapshotReader(ABC):
    """Numbered snapshots of one kind. Any of them may be removed at any moment, once a newer one is there."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._damaged: set[int] = set()

    @abstractmethod
    def numbers(self) -> list[int]:
        """Newest first."""

    @abstractmethod
    def has(self, number: int) -> bool: ...

    @abstractmethod
    def written_at(self) -> float | None:
        """When the newest snapshot was written."""

    @abstractmethod
    def read_part(self, number: int, rank: int, with_state: bool) -> Snapshot:
        """One rank's file. Raises FileNotFoundError if the snapshot is gone, and Damaged if only this file is."""

    def part(self, number: int, rank: int) -> State:
        return self.read_part(number, rank, with_state=True).state

    def read(self, number: int, with_state: bool = True) -> Snapshot | None:
        """A snapshot with the parts of all ranks, or None if it is not there."""
        try:
            found = self.read_part(number, 0, with_state)
            ranks = range(1, found.ranks if with_state else 1)
            return found._replace(parts=tuple(self.part(number, rank) for rank in ranks))
        except FileNotFoundError:
            return None

    def read_each(self, numbers: Sequence[int]) -> Iterator[Snapshot | None]:
        return map(self.read, numbers)

    def newest(self, with_state: bool = True) -> Snapshot | None:
        """The newest snapshot that is not damaged, or None if there is none at all."""
        return self.newest_by(partial(self.read, with_state=with_state))

    def newest_by(self, read: Callable[[int], Snapshot | None]) -> Snapshot | None:
        """The newest snapshot for which `read` does not raise `Damaged`."""
        self._damaged = damaged = set()
        while numbers := [number for number in self.numbers() if number not in damaged]:
            try:
                if found := read(numbers[0]):  # Otherwise it was pruned a moment ago, and a newer one is there.
                    return found
            except Damaged as error:
                log.error("%s; falling back to the one before", error)
                damaged.add(numbers[0])
        if damaged:
            raise NextwatchError(f"every snapshot in {self.location} is damaged; restore one from a backup")
        return None


class VersionPointer(Protocol):
    """Names one version of the kept weights, or none. `rollback` sets it."""

    def get(self) -> int | None: ...

    def set(self, version: int) -> None: ...

    def clear(self) -> None: ...


class StoredModel(ABC):
    """All that a trainer shares with other processes."""

    location: str
    checkpoints: SnapshotReader  # for a trainer to resume from
    published: SnapshotReader  # full versions, for servers
    deltas: SnapshotReader  # what leads from each version to the next
    weights: SnapshotReader  # earlier weights, to roll back to
    forgets: SnapshotReader
    pin: VersionPointer  # the weights that servers must use
    rewind: VersionPointer  # the weights that the trainer is to go back to

    @abstractmethod
    def has_trainer(self) -> bool:
        """Whether a trainer is running."""

    @abstractmethod
    def report(self) -> Status | None:
        """What a trainer last reported, if anything."""

    def refresh(self, if_due: bool = False) -> None:  # noqa: B027 (a directory needs none)
        """See what has been written since. With `if_due`, a caller that polls does not make a request each time."""

    def slowness(self) -> str | None:
        """A message, while a request to the store is overdue."""
        return None
