"""The users who have been forgotten, but whose rows have not yet been erased from the join."""

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.keyed import KeyedTable
from nextwatch.stream.screening.tombstones import UNBOUNDED


class Forgotten:
    """`table` has, for each user, the number below which their entries and samples are void.

    Finding a user's rows takes a scan. So they are only passed over at first, and erased before they are stored.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.table = KeyedTable(UNBOUNDED, before=np.zeros(0, np.int64))

    def among(self, head: Array) -> Array:
        """Which of these records, with a `user` and a `number`, are void."""
        if not len(self.table):
            return np.zeros(0, np.int64)
        rows = self.table.find(head["user"])
        return np.flatnonzero((rows >= 0) & (head["number"] < self.table["before"][rows]))
