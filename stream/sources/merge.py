"""Merges partitions by event time. Each keeps its own order, so an offset says exactly what was taken."""

from collections.abc import Hashable, Mapping
from itertools import starmap

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.core.team import ALONE, Team
from nextwatch.stream.sources.ordering import in_order, order_keys, stack

LOOKAHEAD = 33  # Events that lie beyond most of so many successors have a wrong clock, and hold nothing up.
AT_ONCE = 65536  # About so many events are released, so that the caller is soon back to publish, or to stop.
_BEFORE_ALL, _AFTER_ALL = -(2**62), 2**62


class Lane:
    """The events of one partition that have been fetched but not yet passed on."""

    def __init__(self) -> None:
        self.events = pl.DataFrame()
        self.keys = np.zeros(0, np.int64)
        self.reached = _BEFORE_ALL  # the key of the last event passed on

    def add(self, events: pl.DataFrame) -> None:
        if not len(events):
            return
        self.events = stack([self.events, events]) if len(self.events) else events
        keys = order_keys(self.events)
        if self.events["_catalogue"].all():  # It is never late, and does no harm by being early.
            self.keys = np.minimum.accumulate(keys[::-1])[::-1]
            return
        ahead = pl.Series(keys[::-1]).rolling_quantile(0.5, "lower", LOOKAHEAD, min_samples=1).to_numpy()[::-1]
        sane = (keys <= ahead) & (self.events["_fate"].to_numpy() == 0)
        self.keys = np.maximum.accumulate(np.where(sane, np.maximum(keys, self.reached), self.reached))

    def known_up_to(self, caught_up: bool) -> int:
        """No later event of this partition will sort before this key."""
        usable = len(self.keys) - (0 if caught_up else LOOKAHEAD)
        return int(self.keys[usable - 1]) if usable > 0 else self.reached

    def take(self, frontier: int) -> tuple[pl.DataFrame, Array]:
        count = int(np.searchsorted(self.keys, frontier, "right"))
        if 0 < count < len(self.keys):  # The events of one message go together.
            offsets = self.events["_position"]
            count = offsets.search_sorted(offsets[count - 1], "right")
        taken = self.events[:count], self.keys[:count]
        self.events, self.keys = self.events[count:], self.keys[count:]
        self.reached = int(taken[1][-1]) if count else self.reached
        return taken


class Merger:
    """`slack`, in microseconds, is how far a partition may run ahead of one that has nothing more at the broker.

    Each rank of a `team` has some of the lanes, and all release up to the same time.
    """

    def __init__(self, slack: int, team: Team = ALONE) -> None:
        self._team = team
        self.lanes: dict[Hashable, Lane] = {}
        self._slack = 2 * slack  # in the units of `order_keys`
        self._newest = self._seen = self._proven = _BEFORE_ALL
        self.is_waiting = True  # Nothing more can be released until one of these lanes gets more.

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
                return lane.known_up_to(False)
            return _AFTER_ALL if final else max(lane.known_up_to(True), self._proven) + self._slack

        own = _BEFORE_ALL if caught_up is None else min(starmap(bound, self.lanes.items()), default=_AFTER_ALL)
        filled = [lane.keys for lane in self.lanes.values() if len(lane.keys)]
        share = AT_ONCE // max(len(self.lanes), 1)
        enough = min((int(keys[share]) for keys in filled if len(keys) > share), default=_AFTER_ALL)
        oldest = min((int(keys[0]) for keys in filled), default=_AFTER_ALL + 1)
        newest = max((int(keys[-1]) for keys in filled), default=_BEFORE_ALL)
        limits, oldests, newests = zip(*self._team.gather((min(own, enough), oldest, newest)), strict=True)
        frontier, self.is_waiting = min(limits), own <= min(limits)
        self._newest = max(newests) if max(newests) > _BEFORE_ALL else self._newest
        if min(oldests) > frontier:
            return None
        parts = [lane.take(frontier) for lane in self.lanes.values() if len(lane.keys) and lane.keys[0] <= frontier]
        if not parts:
            return pl.DataFrame()
        events, keys = stack([events for events, _ in parts]), np.concatenate([keys for _, keys in parts])
        return in_order(events.with_columns(_order=keys) if self._team.size > 1 else events, keys)
