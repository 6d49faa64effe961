"""Reads Kafka topics as one stream in event time.

Partitions are assigned, not subscribed to, and the offsets live in the model's checkpoint. So no rebalance or poll
time-out can lose or repeat an event. The consumer group only gets a copy, for the tools that watch lag.
"""

import itertools
import logging
import time
import zlib
from collections.abc import Callable, Iterator, Sequence

import kafka.errors
import numpy as np
import polars as pl
from kafka import OffsetAndMetadata, TopicPartition

from nextwatch.core.errors import NextwatchError
from nextwatch.core.team import ALONE, Team
from nextwatch.stream.screening.clock import Clock
from nextwatch.stream.settings import StreamSettings
from nextwatch.stream.sources.kafka.batches import NO_EPOCH, assign_at, positions, unanswered
from nextwatch.stream.sources.kafka.client import WAIT_MS
from nextwatch.stream.sources.kafka.decoding import Fetched, TopicDecoder
from nextwatch.stream.sources.kafka.merge import Merger
from nextwatch.stream.sources.kafka.metadata import MOMENT, NO_METADATA, Cluster, Metadata, Offsets
from nextwatch.stream.sources.kafka.start_offsets import StartOffsets, TopicProgress

FETCHES_AT_ONCE = 16
LONG_TRANSACTION = 60  # seconds, which is the producers' default time-out

log = logging.getLogger(__name__)


class KafkaSource:
    """A consumer of several topics, which returns their clean events merged in order of event time.

    It keeps `progress` up to date with the offsets of all that it has returned, for the caller to checkpoint. A topic
    that has no progress yet begins at `start`: see `StartOffsets`.

    Each rank of a `team` fetches its share of the partitions, and knows the progress of all. The leader finds where
    new partitions begin. `clock` is that of the pipeline which gets the events.
    """

    def __init__(
        self,
        settings: StreamSettings,
        topics: Sequence[str],
        progress: dict[str, TopicProgress],
        start: str | int = "earliest",
        team: Team = ALONE,
        clock: Clock | None = None,
    ) -> None:
        self._settings, self._decode = settings, TopicDecoder(settings, topics)
        self._decode.traits.update({name: one.traits for name, one in progress.items() if one.traits})
        self._progress, self._team = progress, team
        self._merger = Merger(clock or Clock(settings.join), team)
        self._cluster = Cluster(settings.kafka, self._decode.topics)
        self._metadata = NO_METADATA
        self._start_offsets = StartOffsets(progress, start, self._decode)
        self._ready = False  # All topics exist, and each partition has an offset.
        self._positions: dict[TopicPartition, OffsetAndMetadata] = {}  # the next offset to fetch
        self._out_of_range: dict[TopicPartition, OffsetAndMetadata | None] = {}  # and where the log was truncated
        self._marked: Offsets = {}  # the end offsets at the merger's last mark
        self._proven: Offsets = {}  # and at the one before
        self._target: Offsets | None = None  # the end offsets when it was last caught up, or began
        self._open_since: dict[tuple[TopicPartition, int], float] = {}  # by the first offset of each open transaction
        self._undecoded: Fetched = {}  # It waits for its schemas, and the positions stay before it.
        self._warned_at = -np.inf
        self.trouble: str | None = None
        self.caught_up = False

    @property
    def lag(self) -> int:
        """Messages at the broker that have not been passed on, with those that an open transaction holds back."""
        return self._lag_behind(self._metadata.ends)

    def poll(self) -> pl.DataFrame | None:
        """The next events, if any come within a moment. The progress counts them as consumed.

        When the broker, a topic or the schema registry is away, it logs that and sets `trouble`. Poll again.
        """
        self._advance()
        trouble = self._find_trouble()
        if trouble and (trouble != self.trouble or time.monotonic() - self._warned_at > 30):
            log.warning("%s; waiting", trouble)
            self._warned_at = time.monotonic()
        elif self.trouble and not trouble:
            log.info("reading from Kafka again")
        self.trouble = trouble
        return self._release(final=False)

    def read_to_end(self, stopped: Callable[[], bool] = lambda: False) -> Iterator[pl.DataFrame]:
        """All that the topics hold now. It waits for the transactions that are open now, but not for later ones."""
        self._metadata, self._target, self._ready, self.caught_up = NO_METADATA, None, False, False
        while not self.caught_up and not stopped():
            self._advance()
            if trouble := self._find_trouble():
                raise NextwatchError(trouble)
            if (events := self._release(final=True)) is not None:
                yield events

    def commit(self, progress: dict[str, TopicProgress]) -> None:
        """Commit a checkpoint's offsets to the consumer group, only for the tools that watch lag."""
        offsets = {
            TopicPartition(topic, int(partition)): OffsetAndMetadata(offset, "", NO_EPOCH)
            for topic in progress.keys() & self._decode.topics.keys()
            for partition, offset in progress[topic].offsets.items()
        }
        if offsets and self._ready and not self._cluster.outage:
            try:
                self._cluster.control.commit(offsets, timeout_ms=WAIT_MS)
            except kafka.errors.KafkaError as error:
                log.warning("lag tools will not see the latest progress: %s", error)

    def close(self) -> None:
        self._ready = False
        self._cluster.close()

    @property
    def _is_reading(self) -> bool:
        return self._ready and not self._out_of_range and not self._cluster.outage

    def _is_mine(self, partition: TopicPartition) -> bool:
        return bool((zlib.crc32(partition.topic.encode()) + partition.partition) % self._team.size == self._team.rank)

    def _consumed(self, partition: TopicPartition) -> int | None:
        known = self._progress.get(partition.topic)
        return known.offsets.get(str(partition.partition)) if known else None

    def _lag_behind(self, offsets: Offsets) -> int:
        """How many messages before these offsets are still to be consumed. A truncated log may end sooner."""
        ends = self._metadata.ends
        return sum(
            max(min(offset, ends.get(partition, 0)) - taken, 0)
            for partition, offset in offsets.items()
            if (taken := self._consumed(partition)) is not None
        )

    def _find_trouble(self) -> str | None:
        if outage := self._cluster.outage or self._decode.trouble:
            return outage
        for name, topic in self._metadata.topics.items():
            if not topic.partitions:
                return f"the topic {name!r} does not exist, or may not be read with these credentials"
        for (partition, offset), since in self._open_since.items():
            if time.monotonic() - since > LONG_TRANSACTION and offset < (self._target or {}).get(partition, 0):
                where = f"{_name(partition)} from offset {offset}"
                return f"a transaction has been open for over {LONG_TRANSACTION} s, and holds back {where}"
        return None

    def _advance(self) -> None:
        if metadata := self._cluster.poll(with_starts=not self._ready or bool(self._out_of_range)):
            self._update(metadata)
        try:
            if self._start_offsets.search:
                self._start_offsets.continue_search()
            elif self._is_reading and self._positions:
                self._fetch()
            elif not metadata and self._merger.is_waiting:
                time.sleep(MOMENT)
        except kafka.errors.KafkaError as error:
            self._cluster.raise_if_lasting(error)

    def _update(self, metadata: Metadata) -> None:
        earlier, self._metadata = self._metadata, metadata
        for name, topic in metadata.topics.items():
            if name in self._progress and not self._progress[name].is_of(topic.id):
                self._lost(f"the topic {name!r} has been deleted and made again, so its stored offsets mean nothing")
        if self._team.leads:
            self._start_offsets.find(metadata, self._cluster.consumer)
        self._assign()
        if metadata.starts is not None and self._ready and self._out_of_range:
            self._recover(metadata.starts)
        opened = [(p, offset) for p, offset in metadata.stable.items() if offset < metadata.ends[p]]
        self._open_since = {first: self._open_since.get(first, time.monotonic()) for first in opened}
        # A mark lets the others run ahead of a quiet partition. One that waits for a commit only seems quiet.
        if not any(
            earlier.stable.get(partition, 0) <= self._positions[partition].offset
            and offset < self._marked.get(partition, 0)
            for partition, offset in opened
            if partition in self._positions
        ):
            self._merger.mark()
            self._proven, self._marked = self._marked, metadata.ends

    def _adopt(self, topic: str, identity: str | None, offsets: dict[str, int]) -> None:
        if topic not in self._progress or not self._progress[topic].is_of(identity):
            self._progress[topic] = TopicProgress()
            for partition in [partition for partition in self._positions if partition.topic == topic]:
                del self._positions[partition], self._merger.lanes[partition]
                self._out_of_range.pop(partition, None)
        known = self._progress[topic]
        known.id, known.offsets = known.id or identity, offsets | known.offsets
        self._ready, self._target = False, None
        self._assign()

    def _assign(self) -> None:
        """Assign this rank's share of the partitions to the consumer, once all of them have an offset."""
        was_ready, topics = self._ready, self._metadata.topics
        self._ready = (
            bool(topics)
            and not self._start_offsets.search
            and all(self._consumed(partition) is not None for partition in self._metadata.ends)
            and all(topic.partitions and self._progress[name].is_of(topic.id) for name, topic in topics.items())
        )
        if not self._ready:
            return
        new = [p for p in self._metadata.ends if p not in self._positions and self._is_mine(p)]
        for partition in new:
            epoch = self._progress[partition.topic].epochs.get(str(partition.partition), NO_EPOCH)
            self._positions[partition] = OffsetAndMetadata(self._consumed(partition), "", epoch)
            self._merger.lanes[partition] = self._merger.new_lane()
        if new or not was_ready:
            self._seek()

    def _seek(self) -> None:
        self._undecoded = {}  # The consumer will fetch it again.
        assign_at(self._cluster.consumer, self._positions)

    def _fetch(self) -> None:
        consumer = self._cluster.consumer
        for partition, lane in self._merger.lanes.items():
            (consumer.pause if len(lane.keys) >= self._merger.capacity else consumer.resume)(partition)
        try:
            fetched = self._undecoded or consumer.poll(100 if self._merger.is_waiting else 0, FETCHES_AT_ONCE)
        except kafka.errors.OffsetOutOfRangeError as error:
            self._out_of_range = dict.fromkeys(error.args[0])
        except kafka.errors.LogTruncationError as error:
            self._out_of_range = dict(error.divergent_offsets)
        else:
            decoded = self._decode(fetched)
            self._undecoded = fetched if decoded is None else {}
            if decoded is None:
                return
            for partition, events in decoded.items():
                self._merger.lanes[partition].add(events)
            self._positions |= positions(consumer)  # These also pass transaction markers and compacted gaps.

    def _release(self, final: bool) -> pl.DataFrame | None:
        metadata, complete = self._metadata, None
        if reading := self._is_reading:
            self._target = metadata.ends if self._target is None or self.caught_up else self._target
            complete = {p: at.offset >= self._due(p, final) for p, at in self._positions.items()}
        events, taken = self._merger.release(complete, final), []
        for partition, fetched in self._positions.items():
            waiting = self._merger.lanes[partition].events
            offset = int(waiting["_position"][0]) if len(waiting) else fetched.offset
            taken.append((partition.topic, str(partition.partition), offset, fetched.leader_epoch))
        gathered = self._team.all_gather((taken, self._start_offsets.take(), self._decode.traits))
        everyones, starts, traits = zip(*gathered, strict=True)
        for topic, number, offset, epoch in itertools.chain(*everyones):
            self._progress[topic].offsets[number], self._progress[topic].epochs[number] = offset, epoch
        for start in starts[0]:
            self._adopt(*start)
        for topic in self._progress.keys() & set().union(*traits):
            everyones_traits = sorted({trait for own in traits for trait in own.get(topic, ())})
            self._decode.traits[topic] = self._progress[topic].traits = everyones_traits
        # A busy producer always has a transaction open. So for one poll it is enough to have reached the target.
        self.caught_up = self._team.everyone(
            reading
            and not self._undecoded
            and self._target is not None
            and not self._lag_behind(self._target if final or self._open_since else metadata.ends)
            and (final or not self._cluster.is_stale)
            # A stored offset past the end is no reason to stop, but a loss that the first fetch will show.
            and all(self._positions[p].offset <= metadata.ends.get(p, 0) for p in unanswered(self._cluster.consumer))
        )
        return events

    def _due(self, partition: TopicPartition, final: bool) -> int:
        """Once a partition is fetched up to this offset, the merger may treat it as having nothing more."""
        stable, end = self._metadata.stable.get(partition, 0), self._metadata.ends.get(partition, 0)
        if final:
            return min((self._target or {}).get(partition, 0), end)
        return max(stable, min(self._proven.get(partition, 0), end))

    def _recover(self, starts: Offsets) -> None:
        """Reset the positions that are out of range, because their messages have expired or the log was truncated."""
        gone = {p: starts[p] - at.offset for p, at in self._positions.items() if at.offset < starts.get(p, 0)}
        if gone:
            self._lost(f"{sum(gone.values())} messages were deleted from the broker before this model read them")
        self._positions |= {partition: OffsetAndMetadata(starts[partition], "", NO_EPOCH) for partition in gone}
        for partition, cut in self._out_of_range.items():
            if partition not in gone:  # Other messages may stand at the offsets past the cut now.
                taken, back_to = self._consumed(partition) or 0, cut.offset if cut else starts.get(partition, 0)
                if back_to < taken:
                    name = _name(partition)
                    self._lost(f"the broker has cut back {name}, and lost messages that this model has read")
                self._positions[partition] = OffsetAndMetadata(min(back_to, taken), "", NO_EPOCH)
                self._merger.lanes[partition] = self._merger.new_lane()
        self._out_of_range = {}
        self._seek()

    def _lost(self, what: str) -> None:
        if not self._settings.kafka.skip_lost:
            raise NextwatchError(f"{what}. To go on with the messages that there are, set kafka.skip_lost = true.")
        log.warning("%s; going on with the messages that there are", what)


def _name(partition: TopicPartition) -> str:
    return f"{partition.topic}/{partition.partition}"
