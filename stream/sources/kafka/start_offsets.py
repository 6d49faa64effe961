"""The offsets that a checkpoint stores, and where to start in a partition that has none yet."""

import logging
from dataclasses import dataclass, field
from typing import Any

import kafka.errors

from nextwatch.stream.sources.kafka.decoding import TopicDecoder
from nextwatch.stream.sources.kafka.metadata import Metadata, Offsets, Topic
from nextwatch.stream.sources.kafka.seeking import OffsetSearch

log = logging.getLogger(__name__)


@dataclass
class TopicProgress:
    """How far a topic has been consumed, as a checkpoint stores it."""

    id: str | None = None
    offsets: dict[str, int] = field(default_factory=dict)  # by partition: the next offset to consume
    epochs: dict[str, int] = field(default_factory=dict)  # by partition: the leader epoch of the last record fetched
    traits: list[str] = field(default_factory=list)  # of a catalogue's messages; see `tombstones.py`

    def is_of(self, identity: str | None) -> bool:
        """Whether this is the progress of the topic with that id, and not of a deleted one. Old brokers give no ids."""
        return not self.id or not identity or self.id == identity


TopicStart = tuple[str, str | None, dict[str, int]]  # a topic's name and id, and the offsets of all its new partitions


class StartOffsets:
    """Chooses the first offset of each new partition, as `auto.offset.reset` does for a consumer group.

    `start` applies to a topic that has no progress yet. It is "earliest", "latest", or an event time in microseconds.
    """

    def __init__(self, progress: dict[str, TopicProgress], start: str | int, decode: TopicDecoder) -> None:
        self._progress, self._start, self._decode = progress, start, decode
        self._topics: dict[str, Topic] = {}
        self._found: list[TopicStart] = []
        self.search: OffsetSearch | None = None  # While there is one, the consumer can do nothing else.

    def find(self, metadata: Metadata, consumer: Any) -> None:
        if metadata.starts is None or self.search:
            return
        self._topics, sought = metadata.topics, Offsets()
        for name, topic in metadata.topics.items():
            known, catalogue = self._progress.get(name), self._decode.is_catalogue(name)
            # A partition that is added to a known topic, or a topic that is made again, is all new to the model.
            start = "earliest" if known or catalogue else self._start
            had = known.offsets if known and known.is_of(topic.id) else {}
            places = metadata.stable if start == "latest" else metadata.starts
            new = {one: places[one] for one in topic.partitions if str(one.partition) not in had}
            if isinstance(start, int):
                sought |= new
            # A topic that does not exist yet is noted with no offsets, so that all that it will hold counts as added.
            elif new or (start == "latest" and not topic.forbidden):
                self._note(name, new)
        if sought and isinstance(self._start, int):
            self.search = OffsetSearch(consumer, self._decode, sought, metadata.stable, self._start)

    def continue_search(self) -> None:
        assert self.search
        try:
            if not self.search.step():
                return
            for name in {partition.topic for partition in self.search.found}:
                self._note(name, self.search.found)
        except kafka.errors.OffsetOutOfRangeError, kafka.errors.LogTruncationError:
            log.info("a topic has changed during the search for the start time, which begins again")
        self.search.close()
        self.search = None

    def take(self) -> list[TopicStart]:
        """The start offsets that have been found since the last call."""
        found, self._found = self._found, []
        return found

    def _note(self, name: str, offsets: Offsets) -> None:
        numbered = {str(one.partition): offset for one, offset in offsets.items() if one.topic == name}
        self._found.append((name, self._topics[name].id, numbered))
