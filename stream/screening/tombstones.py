"""Remembers who has asked to be forgotten, and when, so that no earlier event of theirs is ever taken in."""

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, inner, kernel
from nextwatch.core.keyed import KeyedTable, Keys, claim, find
from nextwatch.core.state import Stateful, record, stored
from nextwatch.stream.schema import ACCEPTED, DUPLICATE, FILTERED, REJECTED, YES

FORGET = record(user=np.int64, ts=np.int64)
UNBOUNDED = 2**62  # as a table's budget: no row is ever evicted


class Tombstones(Stateful):
    """Every rank holds those of all users."""

    _table: KeyedTable = stored("table")

    def __init__(self) -> None:
        self._table = KeyedTable(UNBOUNDED, ts=np.zeros(0, np.int64))
        self._new: list[Array] = []

    def __len__(self) -> int:
        return len(self._table)

    def mark(self, events: Array) -> None:
        """Note each forget, and filter out the events that come after it but are dated up to it, or not at all."""
        forgets = np.flatnonzero(events["forget"] == YES)
        if len(forgets) or len(self):
            self._table.reserve(len(forgets))
            _mark(self._table.keys, self._table["ts"], events)
        if len(new := forgets[events["fate"][forgets] == ACCEPTED]):
            self._new.append(events[["user", "ts"]][new].astype(FORGET))

    def take_new(self) -> Array:
        """The FORGET records that have been noted since the last call."""
        new, self._new = self._new, []
        return np.concatenate([np.zeros(0, FORGET), *new])

    def has(self, users: Array) -> Array:
        found = np.empty(len(users), bool)
        _has(self._table.keys, users, found)
        return found


@inner
def _key(user: int) -> int:
    """Hashed once more, so that the key under which the user's data lay stands in no file."""
    return mix(user, user)


@kernel
def _mark(keys: Keys, times: Array, events: Array) -> None:
    for event in events:
        if event.user and event.fate in (ACCEPTED, REJECTED):
            forgets, row = event.forget == YES and event.fate == ACCEPTED, find(keys, _key(event.user))
            if row >= 0 and event.ts <= times[row]:
                event.fate = DUPLICATE if forgets else FILTERED
            elif forgets:
                times[claim(keys, _key(event.user))[0]] = event.ts


@kernel
def _has(keys: Keys, users: Array, found: Array) -> None:
    for i, user in enumerate(users):
        found[i] = find(keys, _key(user)) >= 0
