"""Reads Kafka topics as one stream in event time.

Partitions are assigned, not subscribed to, and the offsets live in the model's checkpoint. So no rebalance or poll
time-out can lose or repeat an event. The consumer group only gets a copy, for the tools that watch lag.
"""

import itertools
import logging
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import kafka.errors
import numpy as np
import polars as pl
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition

from nextwatch.core.errors import NextwatchError
from nextwatch.core.settings import micros
from nextwatch.core.team import ALONE, Team
from nextwatch.stream.clock import STEPS_PER_WINDOW
from nextwatch.stream.settings import StreamSettings
from nextwatch.stream.sources.batches import in_whole_fetches
from nextwatch.stream.sources.client import Topic, connect, describe_topics, positions
from nextwatch.stream.sources.decoding import Decoder
from nextwatch.stream.sources.merge import Lane, Merger
from nextwatch.stream.sources.seeking import offsets_at

FETCHES_AT_ONCE = 16
BUFFERED = 262144  # Partitions that run ahead are paused when they hold their share of so many events.
SURVEY_EVERY = 0.5  # seconds between looks at the end offsets
WAIT_MS = 2000

log = logging.getLogger(__name__)


@dataclass
class TopicProgress:
    id: str | None = None
    offsets: dict[str, int] = field(default_factory=dict)  # by partition: the first message not yet taken


class KafkaSource:
    """`start` is where a topic that has no progress yet begins: "earliest", "latest", or a time in microseconds.

    Each rank of a `team` fetches its share of the partitions, and knows the progress of all.
    """

    def __init__(
        self,
        settings: StreamSettings,
        topics: Sequence[str],
        progress: dict[str, TopicProgress],
        start: str | int = "earliest",
        team: Team = ALONE,
    ) -> None:
        self._settings, self._decode = settings, Decoder(settings, topics)
        self._readers = self._decode.readers
        self._progress, self._start, self._team = progress, start, team
        self._merger = Merger(micros(settings.join.window) // STEPS_PER_WINDOW, team)
        self._consumer: Any = None
        self._topics: dict[str, Topic] = {}
        self._fetched: dict[TopicPartition, int] = {}
        self._ends: dict[TopicPartition, int] = {}
        self._surveyed = self._complained = -np.inf
        self.trouble: str | None = None
        self.caught_up = False

    @property
    def lag(self) -> int:
        """Messages at the broker that have not been passed on."""
        return sum(max(end - self._offset(partition), 0) for partition, end in self._ends.items())

    def poll(self) -> pl.DataFrame | None:
        """The next events, if any come within a moment. The progress counts them as taken.

        When the broker or a topic is away, it says so and leaves the caller to try again.
        """
        try:
            self._survey_if_due()
            self._fetch()
        except _Absent as absence:
            self._complain(str(absence))
            time.sleep(0.5)
        return self._release(final=False)

    def read_to_end(self, stopped: Callable[[], bool] = lambda: False) -> Iterator[pl.DataFrame]:
        """All that the topics hold now."""
        try:
            self._survey_if_due()
            while self.lag and not stopped():
                self._fetch()
                if (events := self._release(final=True)) is not None:
                    yield events
        except _Absent as absence:
            raise NextwatchError(str(absence)) from None

    def mirror(self, progress: dict[str, TopicProgress]) -> None:
        """Copy a checkpoint's progress to the consumer group."""
        offsets = {
            TopicPartition(topic, int(partition)): OffsetAndMetadata(offset, "", -1)
            for topic in progress.keys() & self._readers.keys()
            for partition, offset in progress[topic].offsets.items()
        }
        if self._consumer is not None and offsets and self.trouble is None:
            try:
                self._consumer.commit(offsets, timeout_ms=WAIT_MS)
            except kafka.errors.KafkaError as error:
                log.warning("lag tools will not see the latest progress: %s", error)

    def close(self) -> None:
        if self._consumer is not None:
            self._consumer.close(autocommit=False, timeout_ms=WAIT_MS)
            self._consumer = None

    def _offset(self, partition: TopicPartition) -> int:
        return self._progress[partition.topic].offsets[str(partition.partition)]

    def _complain(self, trouble: str) -> None:
        if trouble != self.trouble or time.monotonic() - self._complained > 30:
            log.warning("%s; waiting", trouble)
            self._complained = time.monotonic()
        self.trouble = trouble

    def _survey_if_due(self) -> None:
        """Connect if need be, take on new partitions, and note where each partition ends."""
        if time.monotonic() - self._surveyed < SURVEY_EVERY and self.trouble is None:
            return
        try:
            self._consumer = self._consumer or in_whole_fetches(
                connect(KafkaConsumer, self._settings.kafka, _consumer_options(self._settings))
            )
            partitions = self._partitions()
            ends = self._consumer.end_offsets(partitions, WAIT_MS)
            if new := [partition for partition in partitions if partition not in self._ends]:
                self._assign(new, ends)
        except kafka.errors.KafkaError as error:
            raise _absent_or_fatal(error, self._settings) from None
        if self.trouble:
            log.info("reading from Kafka again")
        self._ends, self._surveyed, self.trouble = ends, time.monotonic(), None
        self._merger.mark()

    def _partitions(self) -> list[TopicPartition]:
        self._topics = describe_topics(self._consumer, self._readers, WAIT_MS)
        for topic, (identity, numbers) in self._topics.items():
            if not numbers:
                raise _Absent(f"the topic {topic!r} does not exist, or may not be read with these credentials")
            known = self._progress.get(topic)
            if known and known.id and identity and known.id != identity:
                self._lost(f"the topic {topic!r} has been deleted and made again, so its stored offsets mean nothing")
                self._progress[topic] = TopicProgress(identity)
                self.close()
                self._merger.lanes.clear()
                self._fetched, self._ends = {}, {}
                raise _Absent(f"starting {topic!r} afresh")
        return [TopicPartition(topic, number) for topic, found in self._topics.items() for number in found.partitions]

    def _assign(self, new: list[TopicPartition], ends: dict[TopicPartition, int]) -> None:
        starts = self._consumer.beginning_offsets(new, WAIT_MS)
        # A partition that is added to a known topic has nothing that the model has had.
        fresh = [
            p for p in new if p.topic not in self._progress and not any(r.catalogue for r in self._readers[p.topic])
        ]
        if fresh and self._start == "latest":
            starts |= {partition: ends[partition] for partition in fresh}
        elif fresh and isinstance(self._start, int):
            starts |= offsets_at(self._consumer, self._decode, {p: starts[p] for p in fresh}, ends, self._start)
        for partition in new:
            progress = self._progress.setdefault(partition.topic, TopicProgress(self._topics[partition.topic].id))
            offset = progress.offsets.setdefault(str(partition.partition), starts[partition])
            if (zlib.crc32(partition.topic.encode()) + partition.partition) % self._team.size == self._team.rank:
                self._fetched[partition], self._merger.lanes[partition] = offset, Lane()
        self._consumer.assign(list(self._fetched))
        for partition, offset in self._fetched.items():
            self._consumer.seek(partition, offset)

    def _fetch(self) -> None:
        if not self._fetched:
            return
        consumer, share = self._consumer, max(BUFFERED // len(self._fetched), 256)
        for partition, lane in self._merger.lanes.items():
            (consumer.pause if len(lane.keys) >= share else consumer.resume)(partition)
        try:
            batches = consumer.poll(100 if self._merger.is_waiting else 0, FETCHES_AT_ONCE)
        except kafka.errors.OffsetOutOfRangeError:
            self._recover_offsets()
            return
        except kafka.errors.LogTruncationError as error:
            self._go_back(error.divergent_offsets)
            return
        except kafka.errors.KafkaError as error:
            raise _absent_or_fatal(error, self._settings) from None
        for partition, events in self._decode(batches).items():
            self._merger.lanes[partition].add(events)
        self._fetched |= positions(consumer)  # These also pass transaction markers and compacted gaps.

    def _release(self, final: bool) -> pl.DataFrame | None:
        caught_up = {partition: fetched >= self._ends.get(partition, 0) for partition, fetched in self._fetched.items()}
        events, taken = self._merger.release(None if self.trouble else caught_up, final), []
        for partition, fetched in self._fetched.items():
            waiting = self._merger.lanes[partition].events
            offset = int(waiting["_position"][0]) if len(waiting) else fetched
            taken.append((partition.topic, self._progress[partition.topic].id, str(partition.partition), offset))
        for topic, identity, number, offset in itertools.chain(*self._team.gather(taken)):
            if topic in self._progress and self._progress[topic].id == identity:
                self._progress[topic].offsets[number] = offset
        self.caught_up = self._team.everyone(self.trouble is None and not self.lag)
        return events

    def _recover_offsets(self) -> None:
        partitions = list(self._fetched)
        try:
            starts, ends = (
                self._consumer.beginning_offsets(partitions, WAIT_MS),
                self._consumer.end_offsets(partitions, WAIT_MS),
            )
        except kafka.errors.KafkaError as error:
            raise _absent_or_fatal(error, self._settings) from None
        if gone := sum(max(starts[p] - offset, 0) for p, offset in self._fetched.items()):
            self._lost(f"{gone} messages were deleted from the broker before this model read them")
        if past := [f"{p.topic}/{p.partition}" for p, offset in self._fetched.items() if offset > ends[p]]:
            self._lost(f"the stored offsets lie past the end of {', '.join(past)}: the broker has lost messages")
        for partition, offset in self._fetched.items():
            self._fetched[partition] = offset if starts[partition] <= offset <= ends[partition] else starts[partition]
            self._consumer.seek(partition, self._fetched[partition])

    def _go_back(self, divergent: dict[TopicPartition, OffsetAndMetadata | None]) -> None:
        """A new leader lacked messages that were read, and others may stand at their offsets now."""
        names = ", ".join(f"{partition.topic}/{partition.partition}" for partition in divergent)
        self._lost(f"the broker has cut back {names}, and lost messages that this model has read")
        for partition, point in divergent.items():
            if point:
                start = min(point.offset, self._offset(partition))
            else:
                start = self._consumer.beginning_offsets([partition], WAIT_MS)[partition]
            self._fetched[partition], self._merger.lanes[partition] = start, Lane()
            self._consumer.seek(partition, start)

    def _lost(self, what: str) -> None:
        if not self._settings.kafka.skip_lost:
            raise NextwatchError(f"{what}. To go on with the messages that there are, set kafka.skip_lost = true.")
        log.warning("%s; going on with the messages that there are", what)


class _Absent(Exception):
    """Something is away that may come back."""


def _absent_or_fatal(error: Exception, settings: StreamSettings) -> Exception:
    brokers = ", ".join(settings.kafka.brokers)
    if getattr(error, "retriable", False) or isinstance(error, kafka.errors.KafkaTimeoutError):
        return _Absent(f"no answer from Kafka at {brokers}")
    return NextwatchError(f"Kafka at {brokers}: {error}")


def _consumer_options(settings: StreamSettings) -> dict[str, Any]:
    return {
        "group_id": settings.kafka.group,
        "enable_auto_commit": False,
        "auto_offset_reset": "none",
        "isolation_level": "read_committed",
        "fetch_max_wait_ms": 100,
        "reconnect_backoff_max_ms": 2000,
        "bootstrap_timeout_ms": WAIT_MS,
    }
