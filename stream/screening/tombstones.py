"""Remembers who has asked to be forgotten, and when, so that no earlier event of theirs is ever taken in."""

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, inner, kernel
from nextwatch.core.keyed import KeyedTable, Keys, claim, find
from nextwatch.core.state import Stateful, record, stored
from nextwatch.stream.schema import ACCEPTED, DUPLICATE, FILTERED, REJECTED, YES

FORGET = record(user=np.int64, ts=np.int64)
_TOMBSTONE = record(ts=np.int64, counted=np.bool_)
UNBOUNDED = 2**62  # as a table's budget: no row is ever evicted


class Tombstones(Stateful):
    """For each forgotten user, the time up to which their events are filtered out. Every rank holds them all."""

    _table: KeyedTable = stored("table")

    def __init__(self) -> None:
        self._table = KeyedTable(UNBOUNDED, tombstones=np.zeros(0, _TOMBSTONE))
        self._new: list[Array] = []

    def __len__(self) -> int:
        return len(self._table)

    def mark(self, events: Array, counted: bool = True) -> None:
        """Note each forget, and filter out the events that come after it but are dated up to it, or not at all.

        Forgets that are applied from a log are not `counted`: if a source gives them again, they take effect again.
        """
        forgets = np.flatnonzero(events["forget"] == YES)
        if len(forgets) or len(self):
            self._table.reserve(len(forgets))
            _mark(self._table.keys, self._table["tombstones"], events, counted)
        if counted and len(new := forgets[events["fate"][forgets] == ACCEPTED]):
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
def _mark(keys: Keys, tombstones: Array, events: Array, counted: bool) -> None:
    for event in events:
        if event.user and event.fate in (ACCEPTED, REJECTED):
            row = find(keys, _key(event.user))
            if event.forget != YES or event.fate == REJECTED:
                if row >= 0 and event.ts <= tombstones[row].ts:
                    event.fate = FILTERED
            elif row >= 0 and event.ts == tombstones[row].ts and tombstones[row].counted:
                event.fate = DUPLICATE
            else:
                tombstone = tombstones[claim(keys, _key(event.user))[0]]
                tombstone.ts, tombstone.counted = max(event.ts, tombstone.ts) if row >= 0 else event.ts, counted


@kernel
def _has(keys: Keys, users: Array, found: Array) -> None:
    for i, user in enumerate(users):
        found[i] = find(keys, _key(user)) >= 0
