"""The ids that were merged into each user. Earlier samples stay under those ids, and a forget must find them."""

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.rows import SampleQueue
from nextwatch.core.state import record
from nextwatch.stream.schema import ACCEPTED, YES
from nextwatch.stream.screening.tombstones import FORGET

_MERGE = record(now=np.int64, user=np.int64, merge_from=np.int64)


class Aliases(SampleQueue):
    """The newest merges, up to `budget` bytes of them."""

    def __init__(self, budget: int) -> None:
        super().__init__("now", head=np.zeros(0, _MERGE))
        self._limit, self._due = budget // self.row_bytes, [np.zeros(0, FORGET)]

    def note(self, events: Array) -> None:
        """Keep the merges among these heads, and set aside the aliases of the users whom they forget."""
        usable = (events["fate"] == ACCEPTED) & (events["user"] != 0)
        if len(merges := np.flatnonzero(usable & (events["merge_from"] != 0))):
            self.push(events[["now", "user", "merge_from"]][merges].astype(_MERGE))
        if len(self) and len(forgets := events.compress(usable & (events["forget"] == YES))):
            (held,) = self.live()
            theirs = np.flatnonzero(np.isin(held["user"], forgets["user"]))
            times = dict(forgets[["user", "ts"]].tolist())
            self._due.append(np.array([(alias, times[user]) for _, user, alias in held[theirs].tolist()], FORGET))
            theirs = np.union1d(theirs, np.flatnonzero(np.isin(held["merge_from"], forgets["user"])))
            held["user"][theirs] = held["merge_from"][theirs] = 0
        self.drop(len(self) - self._limit)

    def take_due(self) -> Array:
        """A FORGET record for each alias that has been set aside since the last call."""
        due, self._due = np.concatenate(self._due), self._due[:1]
        return due
