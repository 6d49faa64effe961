"""The join's entries and samples on disk."""

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.rows import Queue, Rows, SampleQueue
from nextwatch.core.state import Resharding, State
from nextwatch.stream.join.disk.folder import SegmentFolder
from nextwatch.stream.join.disk.segment import Labels
from nextwatch.stream.join.disk.segments import Segments, concatenated, taken
from nextwatch.stream.join.entries import MOVED, UNSHOWN, Contexts, Fetched, JoinArrays, searches
from nextwatch.stream.join.forgotten import Forgotten
from nextwatch.stream.schema import DUPLICATE

_PERSONAL = [
    *("item", "scene", "playback", "finished", "playing", "emitted_seconds"),
    *("acted", "emitted_acted", "hidden", "position", "affinity", "earlier_attention"),
]


class _OfUsers[Q: Queue](Segments[Q]):
    """Rows that have a `user` and a `number`."""

    def __init__(self, folder: SegmentFolder, queue: Q, size: int, forgotten: Forgotten) -> None:
        super().__init__(folder, queue, size)
        self._forgotten = forgotten

    def resharded(self, rows: State, old_rank: int, resharding: Resharding) -> State:
        rows = taken(rows, np.flatnonzero(resharding.is_mine(rows["head"]["user"])))
        for name in {"number", "sample"}.intersection(rows["head"].dtype.names or ()):
            rows["head"][name] = resharding.renumber[old_rank](rows["head"][name])
        return rows


class SpilledSamples(_OfUsers[SampleQueue]):
    """They are found by their number."""

    arrival = "at"

    def labels(self, head: Array) -> Labels:
        return Labels(head["number"], 0, head["user"], head["number"])

    def erase(self, rows: State) -> None:
        Rows(**rows).anonymise(self._forgotten.among(rows["head"]))

    def samples(self, numbers: Array) -> tuple[Rows, Array]:
        """Copies of the samples with these numbers, from memory or from disk, and which of the numbers have one."""
        places = self.queue.find(numbers)
        held, missing = np.flatnonzero(places >= 0), np.flatnonzero(places < 0)
        rows, wanted = taken(self.queue.named(), places[held]), numbers[missing]
        if read := self.find(wanted, wanted, wanted):
            known = read["head"]["number"]
            by_number = np.argsort(known)
            places = by_number[np.searchsorted(known[by_number], wanted).clip(max=len(known) - 1)]
            found = known[places] == wanted
            held, rows = np.concatenate([held, missing[found]]), concatenated([rows, taken(read, places[found])])
            held, rows = np.sort(held), taken(rows, np.argsort(held))
        return Rows(**rows), held

    def thin(self) -> None:
        """Make one segment of two, from a random half of their samples at twice the weight. So totals stay unbiased.

        A sample's chance to stay falls in proportion to its age, since fewer old ones will be corrected.
        """
        thinned = np.maximum(self.files["thinned"][:-1], self.files["thinned"][1:])
        ages = np.cumsum(2.0 ** self.files["thinned"][::-1])[::-1]  # in segments as first written
        first = int(np.argmin(2.0**thinned / ages[:-1]))
        pair, merged = self.files[first : first + 2], self.files[:0]
        if parts := [rows for file in pair if (rows := self._read(file))]:
            rows = concatenated(parts)
            random = np.random.default_rng([pair["low"].min(), pair["high"].max(), thinned[first]])
            rows = taken(rows, np.flatnonzero(random.random(len(rows["head"])) < 1 / 2))
            rows["head"]["weight"] *= 2
            rows["head"]["audit"] *= 2
            merged = self._write(rows, pair["written"].max(), thinned[first] + 1)
        self.drop(np.array([first, first + 1]))
        self.files = np.insert(self.files, first, merged)


class SpilledEntries(_OfUsers[Queue]):
    """An entry that an event needs is copied back to the queue, and from then on its newest copy counts.

    They are found by user and item. The tags spare a new impression from reading the earlier ones of its item.
    """

    def labels(self, head: Array) -> Labels:
        tags = head["identity"] * ~np.isin(head["stage"], (UNSHOWN, MOVED))
        return Labels(head["pair"], tags, head["user"], np.maximum(head["ts"], head["reported"]))

    def erase(self, rows: State) -> None:
        head, theirs = rows["head"], self._forgotten.among(rows["head"])
        Rows(**rows).anonymise(theirs)
        head[_PERSONAL][theirs] = 0
        head["pair"][theirs] = head["identity"][theirs]  # The identity stays, so that a redelivery is recognised.

    def fetch(self, join: JoinArrays, events: Array, of_forgotten: Array) -> Fetched:
        """The entries that `events` may need. `of_forgotten` marks the events of users who were ever forgotten."""
        pairs, identities, since = np.zeros((3, len(events)), np.int64)
        if len(self.files):
            searches(join, events, pairs, identities, since)
        asked, again = np.flatnonzero(pairs), np.flatnonzero(identities * of_forgotten)
        both, keys = np.concatenate([asked, again]), np.concatenate([pairs[asked], identities[again]])
        rows = self.find(keys, since[both], tags=identities[both]) or taken(self.queue.named(), asked[:0])
        head = rows["head"]
        erased = set(head[["identity", "ts"]][head["user"] == 0].tolist())
        for i in again.tolist():
            if (identities[i], events["ts"][i]) in erased:
                events["fate"][i] = DUPLICATE
        head, keys, values = taken(rows, _newest_copies(head)).values()
        starts, stops = (np.searchsorted(head["pair"], pairs, side) for side in ("left", "right"))
        return Fetched(head, Contexts(keys, values), starts, stops)


def _newest_copies(head: Array) -> Array:
    """For each entry the row of its newest copy, by pair and then newest first."""
    order = np.lexsort((-head["number"], head["ts"], head["identity"]))
    identity, ts, first = head["identity"][order], head["ts"][order], np.ones(len(head), bool)
    first[1:] = (identity[1:] != identity[:-1]) | (ts[1:] != ts[:-1])
    rows = order[first]
    return rows[np.lexsort((-head["number"][rows], head["pair"][rows]))]
