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
from nextwatch.stream.sources.kafka.batches import NO_EPOCH, positions, read_from, unanswered
from nextwatch.stream.sources.kafka.beginnings import Beginnings, TopicProgress
from nextwatch.stream.sources.kafka.client import WAIT_MS
from nextwatch.stream.sources.kafka.decoding import Decoder
from nextwatch.stream.sources.kafka.merge import Merger
from nextwatch.stream.sources.kafka.survey import MOMENT, Offsets, Survey, Surveyor

__all__ = ["KafkaSource", "TopicProgress"]

FETCHES_AT_ONCE = 16
LONG_TRANSACTION = 60  # seconds, which is the producers' default time-out

log = logging.getLogger(__name__)


class KafkaSource:
    """A topic enters `progress` with all its offsets at once, which are those of `start`: see `Beginnings`.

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
        self._settings, self._decode = settings, Decoder(settings, topics)
        self._readers = self._decode.readers
        self._progress, self._team = progress, team
        self._merger = Merger(clock or Clock(settings.join), team)
        self._surveyor = Surveyor(settings.kafka, self._readers)
        self._survey = Survey({}, None, {}, {})
        self._beginnings = Beginnings(progress, start, self._decode)
        self._ready = False  # All topics exist, and each partition has an offset.
        self._fetched: dict[TopicPartition, OffsetAndMetadata] = {}
        self._misplaced: dict[TopicPartition, OffsetAndMetadata | None] = {}  # with where the log was cut, if known
        self._marked: Offsets = {}  # the ends at the merger's last mark
        self._proven: Offsets = {}  # and at the one before
        self._goal: Offsets | None = None  # the ends when it was last caught up, or began
        self._open_since: dict[tuple[TopicPartition, int], float] = {}  # by the first offset of each open transaction
        self._complained = -np.inf
        self.trouble: str | None = None
        self.caught_up = False

    @property
    def lag(self) -> int:
        """Messages at the broker that have not been passed on, with those that an open transaction holds back."""
        return self._short_of(self._survey.ends)

    def poll(self) -> pl.DataFrame | None:
        """The next events, if any come within a moment. The progress counts them as taken.

        When the broker or a topic is away, it says so and leaves the caller to try again.
        """
        self._advance()
        trouble = self._find_trouble()
        if trouble and (trouble != self.trouble or time.monotonic() - self._complained > 30):
            log.warning("%s; waiting", trouble)
            self._complained = time.monotonic()
        elif self.trouble and not trouble:
            log.info("reading from Kafka again")
        self.trouble = trouble
        return self._release(final=False)

    def read_to_end(self, stopped: Callable[[], bool] = lambda: False) -> Iterator[pl.DataFrame]:
        """All that the topics hold now. It waits for the transactions that are open now, but not for later ones."""
        self._survey, self._goal, self._ready, self.caught_up = Survey({}, None, {}, {}), None, False, False
        while not self.caught_up and not stopped():
            self._advance()
            if trouble := self._find_trouble():
                raise NextwatchError(trouble)
            if (events := self._release(final=True)) is not None:
                yield events

    def mirror(self, progress: dict[str, TopicProgress]) -> None:
        """Copy a checkpoint's progress to the consumer group."""
        offsets = {
            TopicPartition(topic, int(partition)): OffsetAndMetadata(offset, "", NO_EPOCH)
            for topic in progress.keys() & self._readers.keys()
            for partition, offset in progress[topic].offsets.items()
        }
        if offsets and self._ready and not self._surveyor.absence:
            try:
                self._surveyor.asker.commit(offsets, timeout_ms=WAIT_MS)
            except kafka.errors.KafkaError as error:
                log.warning("lag tools will not see the latest progress: %s", error)

    def close(self) -> None:
        self._ready = False
        self._surveyor.close()

    @property
    def _is_reading(self) -> bool:
        return self._ready and not self._misplaced and not self._surveyor.absence

    def _taken(self, partition: TopicPartition) -> int | None:
        known = self._progress.get(partition.topic)
        return known.offsets.get(str(partition.partition)) if known else None

    def _short_of(self, offsets: Offsets) -> int:
        """How many messages before these are still to be taken. A log that was cut back may end sooner."""
        ends = self._survey.ends
        return sum(
            max(min(offset, ends.get(partition, 0)) - taken, 0)
            for partition, offset in offsets.items()
            if (taken := self._taken(partition)) is not None
        )

    def _find_trouble(self) -> str | None:
        if self._surveyor.absence:
            return self._surveyor.absence
        for name, topic in self._survey.topics.items():
            if not topic.partitions:
                return f"the topic {name!r} does not exist, or may not be read with these credentials"
        for (partition, offset), since in self._open_since.items():
            if time.monotonic() - since > LONG_TRANSACTION and offset < (self._goal or {}).get(partition, 0):
                where = f"{_name(partition)} from offset {offset}"
                return f"a transaction has been open for over {LONG_TRANSACTION} s, and holds back {where}"
        return None

    def _advance(self) -> None:
        if survey := self._surveyor.news(with_starts=not self._ready or bool(self._misplaced)):
            self._take_in(survey)
        try:
            if self._beginnings.searching:
                self._beginnings.search_on()
            elif self._is_reading and self._fetched:
                self._fetch()
            elif not survey and self._merger.is_waiting:
                time.sleep(MOMENT)
        except kafka.errors.KafkaError as error:
            self._surveyor.raise_if_lasting(error)

    def _take_in(self, survey: Survey) -> None:
        earlier, self._survey = self._survey, survey
        for name, topic in survey.topics.items():
            if name in self._progress and not self._progress[name].is_of(topic.id):
                self._lost(f"the topic {name!r} has been deleted and made again, so its stored offsets mean nothing")
        if self._team.leads:
            self._beginnings.find(survey, self._surveyor.reader)
        self._assign()
        if survey.starts is not None and self._ready and self._misplaced:
            self._recover(survey.starts)
        opened = [(partition, offset) for partition, offset in survey.stable.items() if offset < survey.ends[partition]]
        self._open_since = {first: self._open_since.get(first, time.monotonic()) for first in opened}
        # A mark lets the others run ahead of a quiet partition. One that waits for a commit only seems quiet.
        if not any(
            earlier.stable.get(partition, 0) <= self._fetched[partition].offset
            and offset < self._marked.get(partition, 0)
            for partition, offset in opened
            if partition in self._fetched
        ):
            self._merger.mark()
            self._proven, self._marked = self._marked, survey.ends

    def _adopt(self, topic: str, identity: str | None, offsets: dict[str, int]) -> None:
        if topic not in self._progress or not self._progress[topic].is_of(identity):
            self._progress[topic] = TopicProgress()
            for partition in [partition for partition in self._fetched if partition.topic == topic]:
                del self._fetched[partition], self._merger.lanes[partition]
                self._misplaced.pop(partition, None)
        known = self._progress[topic]
        known.id, known.offsets = known.id or identity, offsets | known.offsets
        self._ready, self._goal = False, None
        self._assign()

    def _assign(self) -> None:
        """Take on this rank's share of the partitions, once all of them have an offset."""
        was_ready, topics = self._ready, self._survey.topics
        self._ready = (
            bool(topics)
            and not self._beginnings.searching
            and all(self._taken(partition) is not None for partition in self._survey.ends)
            and all(topic.partitions and self._progress[name].is_of(topic.id) for name, topic in topics.items())
        )
        if not self._ready:
            return
        new = [
            partition
            for partition in self._survey.ends
            if (zlib.crc32(partition.topic.encode()) + partition.partition) % self._team.size == self._team.rank
            and partition not in self._fetched
        ]
        for partition in new:
            epoch = self._progress[partition.topic].epochs.get(str(partition.partition), NO_EPOCH)
            self._fetched[partition] = OffsetAndMetadata(self._taken(partition), "", epoch)
            self._merger.lanes[partition] = self._merger.new_lane()
        if new or not was_ready:
            read_from(self._surveyor.reader, self._fetched)

    def _fetch(self) -> None:
        consumer = self._surveyor.reader
        for partition, lane in self._merger.lanes.items():
            (consumer.pause if len(lane.keys) >= self._merger.capacity else consumer.resume)(partition)
        try:
            batches = consumer.poll(100 if self._merger.is_waiting else 0, FETCHES_AT_ONCE)
        except kafka.errors.OffsetOutOfRangeError as error:
            self._misplaced = dict.fromkeys(error.args[0])
        except kafka.errors.LogTruncationError as error:
            self._misplaced = dict(error.divergent_offsets)
        else:
            for partition, events in self._decode(batches).items():
                self._merger.lanes[partition].add(events)
            self._fetched |= positions(consumer)  # These also pass transaction markers and compacted gaps.

    def _release(self, final: bool) -> pl.DataFrame | None:
        survey, complete = self._survey, None
        if reading := self._is_reading:
            self._goal = survey.ends if self._goal is None or self.caught_up else self._goal
            complete = {partition: at.offset >= self._due(partition, final) for partition, at in self._fetched.items()}
        events, taken = self._merger.release(complete, final), []
        for partition, fetched in self._fetched.items():
            waiting = self._merger.lanes[partition].events
            offset = int(waiting["_position"][0]) if len(waiting) else fetched.offset
            taken.append((partition.topic, str(partition.partition), offset, fetched.leader_epoch))
        everyones, beginnings = zip(*self._team.all_gather((taken, self._beginnings.take())), strict=True)
        for topic, number, offset, epoch in itertools.chain(*everyones):
            self._progress[topic].offsets[number], self._progress[topic].epochs[number] = offset, epoch
        for beginning in beginnings[0]:
            self._adopt(*beginning)
        # A busy producer always has a transaction open. So for one poll it is enough to have reached the goal.
        self.caught_up = self._team.everyone(
            reading
            and self._goal is not None
            and not self._short_of(self._goal if final or self._open_since else survey.ends)
            and (final or not self._surveyor.overdue)
            # A stored offset past the end is no reason to stop, but a loss that the first fetch will show.
            and all(self._fetched[p].offset <= survey.ends.get(p, 0) for p in unanswered(self._surveyor.reader))
        )
        return events

    def _due(self, partition: TopicPartition, final: bool) -> int:
        """The offset from which the merger may take a partition to have nothing more."""
        stable, end = self._survey.stable.get(partition, 0), self._survey.ends.get(partition, 0)
        if final:
            return min((self._goal or {}).get(partition, 0), end)
        return max(stable, min(self._proven.get(partition, 0), end))

    def _recover(self, starts: Offsets) -> None:
        """The broker does not know some positions: their messages have expired, or the log was cut back."""
        gone = {p: starts[p] - at.offset for p, at in self._fetched.items() if at.offset < starts.get(p, 0)}
        if gone:
            self._lost(f"{sum(gone.values())} messages were deleted from the broker before this model read them")
        self._fetched |= {partition: OffsetAndMetadata(starts[partition], "", NO_EPOCH) for partition in gone}
        for partition, cut in self._misplaced.items():
            if partition not in gone:  # Other messages may stand at the offsets past the cut now.
                taken, back_to = self._taken(partition) or 0, cut.offset if cut else starts.get(partition, 0)
                if back_to < taken:
                    self._lost(
                        f"the broker has cut back {_name(partition)}, and lost messages that this model has read"
                    )
                self._fetched[partition] = OffsetAndMetadata(min(back_to, taken), "", NO_EPOCH)
                self._merger.lanes[partition] = self._merger.new_lane()
        self._misplaced = {}
        read_from(self._surveyor.reader, self._fetched)

    def _lost(self, what: str) -> None:
        if not self._settings.kafka.skip_lost:
            raise NextwatchError(f"{what}. To go on with the messages that there are, set kafka.skip_lost = true.")
        log.warning("%s; going on with the messages that there are", what)


def _name(partition: TopicPartition) -> str:
    return f"{partition.topic}/{partition.partition}"
