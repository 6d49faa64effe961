"""The forgets that some file of a model directory does not yet reflect.

A forget is written here, and synced, before any other file reflects it. Forgets are numbered, and each checkpoint
and version says how many it reflects. So whoever opens an older one, as after a crash, knows which are still to apply.
"""

from typing import NamedTuple

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.storage.reading import SnapshotReader
from nextwatch.storage.snapshot import Document
from nextwatch.storage.store import SnapshotStore
from nextwatch.stream.screening.tombstones import FORGET


def reflected(document: Document) -> int:
    """How many forgets a checkpoint or a version reflects."""
    return int(document.get("forgets", 0))


class Forgets(NamedTuple):
    records: Array  # FORGET, oldest first
    total: int  # how many there have ever been, up to the last of these

    @classmethod
    def read(cls, store: SnapshotReader) -> Forgets:
        found = store.newest()
        return cls(found.state["records"], reflected(found.document)) if found else cls(np.zeros(0, FORGET), 0)

    def write(self, store: SnapshotStore) -> None:
        if len(self.records):
            store.put({"forgets": self.total}, {"records": self.records}, self.total)
            store.finish_write(wait=True)
        else:
            store.remove(store.numbers())

    def after(self, count: int) -> Forgets:
        """Without the first `count` that there have ever been."""
        return Forgets(self.records[max(len(self.records) - (self.total - count), 0) :], max(self.total, count))

    def plus(self, records: Array) -> Forgets:
        return Forgets(np.concatenate([self.records, records]), self.total + len(records))
