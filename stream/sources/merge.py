"""Merges partitions by event time. Each keeps its own order, so an offset says exactly what was taken."""

from collections.abc import Hashable, Mapping

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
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
    """`slack`, in microseconds, is how far a partition may run ahead of one that has nothing more at the broker."""

    def __init__(self, slack: int) -> None:
        self.lanes: dict[Hashable, Lane] = {}
        self._slack = 2 * slack  # in the units of `order_keys`
        self._seen = self._proven = _BEFORE_ALL
        self.has_more = False  # Events that were ready were held back.

    def mark(self) -> None:
        """Call when the end offsets have been fetched anew, at intervals longer than producers take to send.

        What was here at the previous call is then older than anything that a caught-up partition has yet to get.
        """
        self._proven = self._seen
        self._seen = max((int(lane.keys[-1]) for lane in self.lanes.values() if len(lane.keys)), default=self._seen)

    def release(self, caught_up: Mapping[Hashable, bool], final: bool = False) -> pl.DataFrame | None:
        """The events that no partition can still precede. With `final`, caught-up partitions are complete."""

        def bound(name: Hashable, lane: Lane) -> int:
            if not caught_up[name]:
                return lane.known_up_to(False)
            return _AFTER_ALL if final else max(lane.known_up_to(True), self._proven) + self._slack

        frontier = min((bound(name, lane) for name, lane in self.lanes.items()), default=_BEFORE_ALL)
        share = AT_ONCE // max(len(self.lanes), 1)
        enough = min(
            (int(lane.keys[share]) for lane in self.lanes.values() if len(lane.keys) > share), default=frontier
        )
        frontier, self.has_more = min(frontier, enough), enough < frontier
        parts = [lane.take(frontier) for lane in self.lanes.values() if len(lane.keys) and lane.keys[0] <= frontier]
        if not parts:
            return None
        return in_order(stack([events for events, _ in parts]), np.concatenate([keys for _, keys in parts]))
