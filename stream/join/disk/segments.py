"""The part of a queue that has been moved to disk."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from nextwatch.core.jit import Array
from nextwatch.core.rows import Queue
from nextwatch.core.state import Resharding, Scope, State, Stateful, joined, record, stored
from nextwatch.stream.join.disk.folder import NAME_LENGTH, SegmentFolder
from nextwatch.stream.join.disk.index import MAX_ROWS, search
from nextwatch.stream.join.disk.segment import Labels, Segment, encoded

_MIN_ROWS = 64
_FILE = record(
    name=f"S{NAME_LENGTH}",
    size=np.int64,  # bytes, as first written. Erasing a user leaves it, so that it does not matter when that is done.
    low=np.int64,  # the range of its rows' `Labels.places`
    high=np.int64,
    written=np.int64,  # the stream's clock at that time
    thinned=np.int64,  # how often its rows have been halved
)


class Segments[Q: Queue = Queue](Stateful):
    """Takes the oldest rows of `queue` to disk, about `size` bytes at a time, and finds them there.

    `files` lists the segments, oldest first, and is all that a checkpoint holds of them. Rows travel as parallel
    arrays by name. A subclass says what they mean, in the first three methods.
    """

    files: Array = stored("files", Scope.USER)
    arrival = "arrived"  # the field of `head` that has the time when a row entered the queue

    def __init__(self, folder: SegmentFolder, queue: Q, size: int) -> None:
        self._folder, self.queue, self.files = folder, queue, np.zeros(0, _FILE)
        self._rows = min(max(size // queue.row_bytes, _MIN_ROWS), MAX_ROWS // 2)

    def labels(self, head: Array) -> Labels:
        raise NotImplementedError

    def resharded(self, rows: State, old_rank: int, resharding: Resharding) -> State:
        """Those of an old rank's rows that are now this rank's."""
        raise NotImplementedError

    def erase(self, rows: State) -> None:
        """Blank the rows of users who have been forgotten."""

    @property
    def size(self) -> int:
        return int(self.files["size"].sum())

    @property
    def names(self) -> list[str]:
        return [name.decode() for name in self.files["name"].tolist()]

    def spill(self, now: int, newest: int = 0) -> None:
        """Write as many whole segments as the queue fills, without so many of its `newest` rows."""
        for _ in range((len(self.queue) - newest) // self._rows):
            rows = {name: column[: self._rows] for name, column in self.queue.named().items()}
            for name in rows["head"].dtype.names or ():
                if name.endswith("link"):  # Those of `Chains` mean nothing on disk, and differ after a restart.
                    rows["head"][name] = 0
            self.files = np.concatenate([self.files, self._write(rows, now)])
            self.queue.drop(self._rows)

    def expire(self, now: int, before: int, count: int | None = None) -> None:
        """Drop the segments, and those of the first `count` rows of the queue, that came before this time."""
        np.minimum(self.files["written"], now, out=self.files["written"])  # The clock may have been misled then.
        self.drop(np.flatnonzero(self.files["written"] < before))
        arrivals = self.queue.live()[0][self.arrival][:count]
        if len(arrivals) and arrivals[0] < before:
            self.queue.drop(int(np.append(arrivals < before, False).argmin()))

    def drop(self, which: Array) -> None:
        for name in self.files["name"][which].tolist():
            self._folder.release(name.decode())
        self.files = np.delete(self.files, which)

    def find(self, keys: Array, low: Array, high: Array | None = None, tags: Array | None = None) -> State | None:
        """At least the rows that have one of these keys, and a place from its `low` up to its `high`, if it has one."""
        if not len(keys) or not len(self.files):
            return None
        near = self.files["high"] >= low.min()
        if high is not None:
            near &= self.files["low"] <= high.max()
        found = []
        for name, lowest, highest in self.files[["name", "low", "high"]][near].tolist():
            asked = np.flatnonzero(low <= highest if high is None else (low <= highest) & (high >= lowest))
            reading = partial(_matching, keys[asked], None if tags is None else tags[asked])
            if len(asked) and (rows := self._folder.read(name.decode(), reading)):
                found.append(rows)
        return concatenated(found) if found else None

    def scrub(self, users: Array) -> None:
        """`erase` in the queue, and in each segment that has rows of these users, which is replaced."""

        def erased(rows: State) -> Labels:
            self.erase(rows)
            return self.labels(rows["head"])

        def content(segment: Segment) -> pa.Buffer | None:
            return segment.changed(rows, erased) if len(rows := search(segment.users, users)) else None

        self.erase(self.queue.named())
        for n, name in enumerate(self.names):
            if changed := self._folder.read(name, content):
                self.files["name"][n] = new = self._folder.write(changed)
                if new != name:
                    self._folder.release(name)
            self._folder.close()
        self.drop(np.flatnonzero([name in self._folder.damaged for name in self.names]))  # They may hold anybody.

    def rewrite(self, change: Callable[[State], State]) -> None:
        self.files = self._rewritten(self.files, change)

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        parts = [
            self._rewritten(state["files"], partial(self.resharded, old_rank=rank, resharding=resharding))
            for rank, state in enumerate(selected)
        ]
        files = np.concatenate(parts)
        return {"files": files[np.argsort(files["written"], kind="stable")]}

    def _rewritten(self, files: Array, change: Callable[[State], State]) -> Array:
        written = [files[:0]]
        for file in files:
            if rows := self._read(file):
                written.append(self._write(change(rows), file["written"], file["thinned"]))
        return np.concatenate(written)

    def _read(self, file: np.void) -> State | None:
        rows = self._folder.read(file["name"].decode(), Segment.read)
        self._folder.close()
        return rows

    def _write(self, rows: State, now: int, thinned: int = 0) -> Array:
        """Returns the new rows of `files`: one, or none if there is nothing to write."""
        if not len(rows["head"]):
            return self.files[:0]
        self.erase(rows)
        labels = self.labels(rows["head"])
        content = encoded(rows, labels)
        name = self._folder.write(content)
        return np.array([(name, content.size, labels.places.min(), labels.places.max(), now, thinned)], _FILE)


def concatenated(parts: Sequence[State]) -> State:
    return {name: joined(parts, name) for name in parts[0]}


def taken(rows: State, which: Array) -> State:
    return {name: column.take(which, axis=0) for name, column in rows.items()}


def _matching(keys: Array, tags: Array | None, segment: Segment) -> State | None:
    return segment.read(rows) if len(rows := search(segment.keys, keys, tags)) else None
