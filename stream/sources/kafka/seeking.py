"""Finds the offset at which a partition's events of a given time begin.

It goes by the events' own `ts`. Kafka's timestamps say when a message was sent, which for a backfill is much later.
Wrong clocks may make it begin too early, which costs only time, but must not make it skip valid events.
"""

from collections.abc import Generator
from itertools import pairwise
from typing import Any

import polars as pl
from kafka import TopicPartition

from nextwatch.core.settings import NO_TIME
from nextwatch.stream.schema import ACCEPTED
from nextwatch.stream.sources.kafka.batches import assign_at, positions
from nextwatch.stream.sources.kafka.decoding import Fetched, TopicDecoder
from nextwatch.stream.sources.kafka.metadata import Offsets

PROBE = 32  # messages. Their median is the time at an offset.
MARGIN = 1024  # messages. So many are read before the place that the probes point to.
FETCH_BYTES = 16384  # Little is fetched at once, as it may count against a quota.

Read = tuple[pl.DataFrame, int]  # the valid events of one fetch, and the offset after it
Steps = Generator[int, Read, int]  # It asks for a fetch at each offset that it yields.

_NOTHING = pl.DataFrame(schema={"ts": pl.Int64, "_position": pl.Int64})


class OffsetSearch:
    """Like Kafka's `offsets_for_times`, but by event time: it finds the first offset at or after `ts`.

    It searches all partitions of `starts` at once, one fetch for each `step`, and puts the results in `found`. It has
    the consumer to itself until `close`.
    """

    def __init__(self, consumer: Any, decode: TopicDecoder, starts: Offsets, ends: Offsets, ts: int) -> None:
        self._consumer, self._decode, self._config = consumer, decode, consumer._fetcher.config
        consumer._fetcher.config = self._config | {"max_partition_fetch_bytes": FETCH_BYTES}
        assign_at(consumer, starts)
        self._steps = {partition: offset_at(start, ends[partition], ts) for partition, start in starts.items()}
        self._asked: Offsets = {}
        self._undecoded: Fetched = {}  # It waits for its schemas.
        self.found: Offsets = {}
        for partition in starts:
            self._answer(partition, None)

    def step(self) -> bool:
        """Fetch once. Returns whether the offsets of all partitions have been found."""
        self._undecoded = self._undecoded or self._consumer.poll(100)
        if (fetched := self._decode(self._undecoded)) is None:
            return False
        self._undecoded = {}
        for partition, position in positions(self._consumer).items():
            if partition not in self.found and position.offset > self._asked[partition]:
                events = fetched[partition].filter(_fate=ACCEPTED) if partition in fetched else _NOTHING
                self._answer(partition, (events.select(_NOTHING.columns).drop_nulls(), position.offset))
        return len(self.found) == len(self._steps)

    def close(self) -> None:
        self._consumer._fetcher.config = self._config

    def _answer(self, partition: TopicPartition, read: Any) -> None:
        try:
            self._asked[partition] = self._steps[partition].send(read)
            self._consumer.seek(partition, self._asked[partition])
        except StopIteration as stop:
            self.found[partition] = int(stop.value)
            self._consumer.pause(partition)


def offset_at(start: int, end: int, ts: int) -> Steps:
    """A binary search. It also probes further and further back, so that a run of stale events cannot mislead it."""
    times = {start: NO_TIME, end: ts}
    while True:
        probed = sorted(times)
        high = next(offset for offset in probed if times[offset] >= ts)
        wide = [(a, b) for a, b in pairwise(probed) if b <= high and b - a > max(MARGIN, high - b)]
        if not wide:
            break
        middle = sum(wide[-1]) // 2
        times[middle] = yield from _time_at(middle, end)
    # A probe that is dated before one at a lower offset has met stale events, and says nothing of its neighbours.
    low = max((offset for offset in probed if offset < high), key=times.__getitem__, default=start)
    return (yield from _scan(max(low - MARGIN, start), end, ts))


def _time_at(offset: int, end: int) -> Steps:
    times: list[int] = []
    enough = min(offset + PROBE, end)
    while offset < enough:
        events, offset = yield offset
        times += events["ts"].to_list()
    return sorted(times)[len(times) // 2] if times else NO_TIME


def _scan(offset: int, end: int, ts: int) -> Steps:
    """Skips the events before `ts`, but not the unreadable messages after them, which are to be reported."""
    begin = offset
    while offset < min(end, begin + MARGIN):
        events, offset = yield offset
        first = min(events.filter(pl.col("ts") >= ts)["_position"], default=end)
        passed = events["_position"].filter(events["_position"] < min(first, end))
        begin = passed[-1] + 1 if len(passed) else begin
        if first < end:
            break
    return begin
