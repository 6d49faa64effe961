"""Merges partitions by event time. Each keeps its own order, so an offset says exactly what was taken."""

import copy
from collections.abc import Hashable, Mapping
from itertools import starmap

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.core.team import ALONE, Team
from nextwatch.stream.schema import ACCEPTED
from nextwatch.stream.screening.clock import Clock, timing_of
from nextwatch.stream.sources.ordering import in_order, order_keys, stack

BUFFERED, MIN_CAPACITY = 262144, 2048  # events: for all lanes together, and for each at least
AT_ONCE = 65536  # About so many events are released, so that the caller is soon back to publish, or to stop.
_BEFORE_ALL, _AFTER_ALL = -(2**62), 2**62


class Lane:
    """The events of one partition that have been fetched but not yet passed on, and the keys that they sort by.

    The partition has a clock of its own. An event that is behind it sorts by the clock, and so takes no other event
    back with it. An event that is ahead sorts no later than those that follow it, and so holds none of them up.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.events = pl.DataFrame()
        self._watermark = _BEFORE_ALL
        self.keys = self._nows = np.zeros(0, np.int64)

    def add(self, events: pl.DataFrame) -> None:
        if not len(events):
            return
        timing, before = timing_of(events), self._clock.now
        self._clock.stamp(timing)
        # Where the clock goes back, all that it has said since the watermark was wrong.
        nows = np.where(np.diff(timing["now"], prepend=before) < 0, timing["watermark"], timing["now"])
        self._watermark = int(_key(timing["watermark"][-1]))
        self.events = stack([self.events, events]) if len(self.events) else events
        self._nows = _least_from_here(np.concatenate([self._nows, _key(nows)]))
        usable = self.events["_fate"].to_numpy() == ACCEPTED
        keys = _least_from_here(np.where(usable, np.maximum(order_keys(self.events), self._nows), _AFTER_ALL))
        self.keys = np.maximum.accumulate(np.where(usable, keys, _BEFORE_ALL))

    def known_up_to(self, caught_up: bool, capacity: int) -> int:
        """No later event of this partition will sort before this key.

        Past the watermark, later events may yet show a time to be wrong. A lane that is full cannot wait for them.
        """
        usable = len(self.keys) - (0 if caught_up else capacity * 3 // 4)
        sure = int(_key(self._clock.now)) if caught_up else self._watermark
        return max(sure, int(self.keys[usable - 1])) if usable > 0 else sure

    def take(self, frontier: int) -> tuple[pl.DataFrame, Array]:
        count = int(np.searchsorted(self.keys, frontier, "right"))
        if 0 < count < len(self.keys):  # The events of one message go together.
            offsets = self.events["_position"]
            count = offsets.search_sorted(offsets[count - 1], "right")
        taken = self.events[:count], self.keys[:count]
        self.events, self.keys, self._nows = self.events[count:], self.keys[count:], self._nows[count:]
        return taken


def _key(times: Array | int) -> Array:
    """The lowest of `order_keys` at each time."""
    return 2 * np.maximum(times, _BEFORE_ALL // 2)


def _least_from_here(keys: Array) -> Array:
    return np.minimum.accumulate(keys[::-1])[::-1]


class Merger:
    """A k-way merge of partitions, each of which is buffered in a `Lane`. A lane's clock starts as a copy of `clock`.

    A partition may run a step of the clock ahead of one that has nothing more at the broker. Each rank of a `team` has
    some of the lanes, and all release up to the same time.
    """

    def __init__(self, clock: Clock, team: Team = ALONE) -> None:
        self._clock, self._team = clock, team
        self.lanes: dict[Hashable, Lane] = {}
        self._slack = int(_key(clock.step))
        self._newest = self._seen = self._proven = _BEFORE_ALL
        self.is_waiting = True  # Nothing more can be released until one of these lanes gets more.

    @property
    def capacity(self) -> int:
        """A lane that holds so many events is not to be given more."""
        return max(BUFFERED // max(len(self.lanes), 1), MIN_CAPACITY)

    def new_lane(self) -> Lane:
        return Lane(copy.deepcopy(self._clock))

    def mark(self) -> None:
        """Call when the end offsets have been fetched anew, at intervals longer than producers take to send.

        What was here at the previous call is then older than anything that a caught-up partition has yet to get.
        """
        self._proven, self._seen = self._seen, self._newest

    def release(self, caught_up: Mapping[Hashable, bool] | None, final: bool = False) -> pl.DataFrame | None:
        """The events that no partition can still precede; None if no rank has any.

        With `final`, caught-up partitions are complete. `caught_up` is None while the broker cannot be asked.
        """

        def bound(name: Hashable, lane: Lane) -> int:
            if not caught_up or not caught_up[name]:
                return lane.known_up_to(False, self.capacity)
            return _AFTER_ALL if final else max(lane.known_up_to(True, self.capacity), self._proven) + self._slack

        own = _BEFORE_ALL if caught_up is None else min(starmap(bound, self.lanes.items()), default=_AFTER_ALL)
        filled = [lane.keys for lane in self.lanes.values() if len(lane.keys)]
        share = AT_ONCE // max(len(self.lanes), 1)
        enough = min((int(keys[share]) for keys in filled if len(keys) > share), default=_AFTER_ALL)
        oldest = min((int(keys[0]) for keys in filled), default=_AFTER_ALL + 1)
        newest = max((int(keys[-1]) for keys in filled), default=_BEFORE_ALL)
        limits, oldests, newests = zip(*self._team.all_gather((min(own, enough), oldest, newest)), strict=True)
        frontier, self.is_waiting = min(limits), own <= min(limits)
        self._newest = max(newests) if max(newests) > _BEFORE_ALL else self._newest
        if min(oldests) > frontier:
            return None
        parts = [lane.take(frontier) for lane in self.lanes.values() if len(lane.keys) and lane.keys[0] <= frontier]
        if not parts:
            return pl.DataFrame()
        events, keys = stack([events for events, _ in parts]), np.concatenate([keys for _, keys in parts])
        return in_order(events.with_columns(_order=keys) if self._team.size > 1 else events, keys)
