"""Where each partition stands, and where one begins that has no offset yet."""

import logging
from dataclasses import dataclass, field
from typing import Any

import kafka.errors

from nextwatch.stream.sources.kafka.decoding import Decoder
from nextwatch.stream.sources.kafka.seeking import Search
from nextwatch.stream.sources.kafka.survey import Offsets, Survey, Topic

log = logging.getLogger(__name__)


@dataclass
class TopicProgress:
    id: str | None = None
    offsets: dict[str, int] = field(default_factory=dict)  # by partition: the first message not yet taken
    epochs: dict[str, int] = field(default_factory=dict)  # by partition: the leader epoch of the last one fetched

    def is_of(self, identity: str | None) -> bool:
        """False if the topic has been deleted and made again. Old brokers give no ids."""
        return not self.id or not identity or self.id == identity


Beginning = tuple[str, str | None, dict[str, int]]  # a topic's name and id, and the offsets of all its new partitions


class Beginnings:
    """`start` is where a topic that has no progress yet begins: "earliest", "latest", or a time in microseconds."""

    def __init__(self, progress: dict[str, TopicProgress], start: str | int, decode: Decoder) -> None:
        self._progress, self._start, self._decode = progress, start, decode
        self._topics: dict[str, Topic] = {}
        self._found: list[Beginning] = []
        self._search: Search | None = None

    @property
    def searching(self) -> bool:
        """The consumer is in use meanwhile."""
        return self._search is not None

    def find(self, survey: Survey, consumer: Any) -> None:
        if survey.starts is None or self.searching:
            return
        self._topics, sought = survey.topics, Offsets()
        for name, topic in survey.topics.items():
            known, catalogue = self._progress.get(name), any(reader.catalogue for reader in self._decode.readers[name])
            # What is added to a known topic, or takes its place, has nothing that the model has had.
            start = "earliest" if known or catalogue else self._start
            had = known.offsets if known and known.is_of(topic.id) else {}
            places = survey.stable if start == "latest" else survey.starts
            new = {
                partition: places[partition] for partition in topic.partitions if str(partition.partition) not in had
            }
            if isinstance(start, int):
                sought |= new
            # A topic that does not exist yet is noted with no offsets, so that all that it will hold counts as added.
            elif new or (start == "latest" and not topic.forbidden):
                self._note(name, new)
        if sought and isinstance(self._start, int):
            self._search = Search(consumer, self._decode, sought, survey.stable, self._start)

    def search_on(self) -> None:
        assert self._search
        try:
            if not self._search.step():
                return
            for name in {partition.topic for partition in self._search.found}:
                self._note(name, self._search.found)
        except (kafka.errors.OffsetOutOfRangeError, kafka.errors.LogTruncationError):
            log.info("a topic has changed during the search for the start time, which begins again")
        self._search.close()
        self._search = None

    def take(self) -> list[Beginning]:
        """Those found since the last call."""
        found, self._found = self._found, []
        return found

    def _note(self, name: str, offsets: Offsets) -> None:
        numbered = {
            str(partition.partition): offset for partition, offset in offsets.items() if partition.topic == name
        }
        self._found.append((name, self._topics[name].id, numbered))
