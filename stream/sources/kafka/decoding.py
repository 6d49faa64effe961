"""Turns what was fetched from Kafka into clean events, by the rules of each topic's sources."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from kafka import TopicPartition

from nextwatch.core.errors import ConfigError
from nextwatch.stream.settings import SourceSettings, StreamSettings
from nextwatch.stream.sources.kafka.record_decoder import RecordDecoder
from nextwatch.stream.sources.kafka.records import FetchedRecords
from nextwatch.stream.sources.kafka.registry import SchemaRegistry, SchemasPending
from nextwatch.stream.sources.kafka.tombstones import DELETES, traits_of
from nextwatch.stream.sources.ordering import in_order, stack

type Fetched = dict[TopicPartition, list[FetchedRecords]]


class TopicDecoder:
    """Passes fetched records through the decoder and the normaliser of each source that names their topic.

    It covers the topics of all `[sources]` tables, and `topics`. One that no source names has the default rules.
    """

    def __init__(self, settings: StreamSettings, topics: Sequence[str]) -> None:
        named = [(topic, source) for source in settings.sources.values() for topic in source.topic]
        others = [(topic, SourceSettings()) for topic in dict.fromkeys(topics) if topic not in dict(named)]
        self._registry = SchemaRegistry(settings.kafka) if settings.kafka.schema_registry else None
        self.topics: dict[str, list[RecordDecoder]] = {}
        for topic, source in named + others:
            self.topics.setdefault(topic, []).append(RecordDecoder(settings, topic, source, self._registry))
        if not self.topics:
            raise ConfigError("there is nothing to read: give --topic, or `topic` in a [sources.NAME] table")
        self.traits: dict[str, list[str]] = {}  # of each catalogue topic; see `tombstones.py`
        self.trouble: str | None = None  # why the last call could not get its schemas

    def is_catalogue(self, topic: str) -> bool:
        return any(decoder.rules.catalogue for decoder in self.topics[topic])

    def __call__(self, fetched: Fetched) -> dict[TopicPartition, pl.DataFrame] | None:
        """Each partition's events. None means that schemas are yet to come: call again with the same `fetched`."""
        decoded: dict[TopicPartition, pl.DataFrame] = {}
        try:
            for topic in {partition.topic for partition in fetched}:
                decoded |= self._decode(topic, {one: parts for one, parts in fetched.items() if one.topic == topic})
        except SchemasPending as pending:
            self.trouble = pending.trouble
            return None
        self.trouble = None
        if self._registry:
            self._registry.forget_failures()
        return decoded

    def _decode(self, topic: str, fetched: Fetched) -> dict[TopicPartition, pl.DataFrame]:
        """A topic's partitions are decoded together, as a call costs more than a few rows."""
        records = FetchedRecords.concat([part for parts in fetched.values() for part in parts])
        frames = [one.rules.normalise(batch) for one in self.topics[topic] for batch in one.values(records)]
        if self.is_catalogue(topic):
            traits = set(self.traits.get(topic, ())).union(*map(traits_of, frames))
            withdrawals = [events for one in self.topics[topic] for events in one.withdrawals(records, traits)]
            self.traits[topic] = sorted(traits | {DELETES} if withdrawals else traits)
            if DELETES in self.traits[topic]:
                frames = [events.with_columns(_deleted=pl.when("_catalogue").then(False)) for events in frames]
                frames += [events.with_columns(_deleted=True) for events in withdrawals]
        if not frames:
            return {}
        events = stack(frames)
        events = in_order(events, events["_position"].to_numpy())
        sizes = [sum(len(part.heads) for part in parts) for parts in fetched.values()]
        rows = events["_position"].to_numpy()
        cuts = np.searchsorted(rows, np.cumsum([0, *sizes])).tolist()
        names = pl.Series([f"{topic}/{partition.partition}" for partition in fetched], dtype=pl.Categorical)
        sources = names.gather(np.arange(len(names)).repeat(np.diff(cuts)))
        events = events.with_columns(_position=records.offsets[rows], _source=sources)
        return {partition: events[cuts[n] : cuts[n + 1]] for n, partition in enumerate(fetched)}
