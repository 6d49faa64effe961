"""Finds where in a partition the events of some time begin.

It goes by the events' own `ts`. Kafka's timestamps say when a message was sent, which for a backfill is much later.
"""

import time
from collections.abc import Callable
from typing import Any

import kafka.errors
import polars as pl
from kafka import TopicPartition

from nextwatch.stream.schema import ACCEPTED

PROBE = 64  # messages; their median time is proof against a few wrong clocks
PATIENCE = 5  # seconds

Offsets = dict[TopicPartition, int]
Decode = Callable[[Any], dict[TopicPartition, pl.DataFrame]]


def offsets_at(consumer: Any, decode: Decode, starts: Offsets, ends: Offsets, ts: int) -> Offsets:
    """Bisects all partitions of `starts` at once. It leaves the consumer assigned to them, and paused."""
    low, high = dict(starts), {partition: ends[partition] for partition in starts}
    consumer.assign(list(starts))
    for partition, offset in starts.items():  # A partition without a position fails every poll.
        consumer.seek(partition, offset)
    while middles := {p: (low[p] + high[p]) // 2 for p in low if high[p] - low[p] > PROBE}:
        for partition, events in _probe(consumer, decode, middles, ends, PROBE).items():
            before = 2 * (events["ts"] < ts).sum() > len(events)
            (low if before else high)[partition] = middles[partition]
    found = {}
    for partition, events in _probe(consumer, decode, low, ends, 4 * PROBE).items():
        later, earlier = events.filter(pl.col("ts") >= ts)["_position"], events["_position"]
        found[partition] = later[0] if len(later) else earlier[-1] + 1 if len(earlier) else low[partition]
    return found


def _probe(consumer: Any, decode: Decode, offsets: Offsets, ends: Offsets, count: int) -> dict[Any, pl.DataFrame]:
    """The sound events among the next `count` messages of each partition."""
    nothing = pl.DataFrame(schema={"ts": pl.Int64, "_position": pl.Int64, "_fate": pl.UInt8})
    found = dict.fromkeys(offsets, nothing)
    for partition, offset in offsets.items():
        consumer.seek(partition, offset)
    deadline = time.monotonic() + PATIENCE
    while True:
        consumer.pause(*consumer.assignment())
        wanting = [p for p in offsets if found[p]["_position"].n_unique() < count and consumer.position(p, 0) < ends[p]]
        if not wanting:
            break
        if time.monotonic() > deadline:
            raise kafka.errors.KafkaTimeoutError()
        consumer.resume(*wanting)
        for partition, events in decode(consumer.poll(100)).items():
            found[partition] = pl.concat([found[partition], events.select(nothing.columns)])
            deadline = time.monotonic() + PATIENCE
    return {partition: _first_messages(events, count).filter(_fate=ACCEPTED) for partition, events in found.items()}


def _first_messages(events: pl.DataFrame, count: int) -> pl.DataFrame:
    return events.filter(pl.col("_position").rank("dense") <= count)
