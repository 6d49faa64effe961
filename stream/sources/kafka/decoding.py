"""Turns what was fetched from Kafka into clean events, by the rules of each topic's sources."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from kafka import TopicPartition

from nextwatch.core.errors import ConfigError
from nextwatch.stream.formats.batch import Payloads
from nextwatch.stream.formats.decoder import Decoder
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.settings import SourceSettings, StreamSettings
from nextwatch.stream.sources.kafka.batches import FetchedRecords
from nextwatch.stream.sources.ordering import in_order, stack


class TopicDecoder:
    """Passes fetched records through the decoder and the normaliser of each source that names their topic.

    It covers the topics of all `[sources]` tables, and `topics`. One that no source names has the default rules.
    """

    def __init__(self, settings: StreamSettings, topics: Sequence[str]) -> None:
        named = [(topic, source) for source in settings.sources.values() for topic in source.topic]
        others = [(topic, SourceSettings()) for topic in dict.fromkeys(topics) if topic not in dict(named)]
        self.topics: dict[str, list[tuple[Decoder, Normaliser]]] = {}
        for topic, source in named + others:
            normaliser = Normaliser(settings, topic, source, live=True)
            self.topics.setdefault(topic, []).append((Decoder(settings.input, normaliser.projection), normaliser))
        if not self.topics:
            raise ConfigError("there is nothing to read: give --topic, or `topic` in a [sources.NAME] table")

    def is_catalogue(self, topic: str) -> bool:
        return any(normaliser.catalogue for _, normaliser in self.topics[topic])

    def __call__(self, fetched: dict[TopicPartition, list[FetchedRecords]]) -> dict[TopicPartition, pl.DataFrame]:
        """Each partition's events. A topic's partitions are decoded together, as a call costs more than a few rows."""
        decoded: dict[TopicPartition, pl.DataFrame] = {}
        for topic in {partition.topic for partition in fetched}:
            partitions = [partition for partition in fetched if partition.topic == topic]
            parts = [part for partition in partitions for part in fetched[partition]]
            payloads, offsets = Payloads.concat([p.values for p in parts]), np.concatenate([p.offsets for p in parts])
            rows, steps = np.arange(len(payloads)), self.topics[topic]
            events = stack([rules.normalise(decoder.decode_messages(payloads, rows)) for decoder, rules in steps])
            events = in_order(events, events["_position"].to_numpy())
            sizes = [sum(len(part.offsets) for part in fetched[partition]) for partition in partitions]
            rows = events["_position"].to_numpy()
            cuts = np.searchsorted(rows, np.cumsum([0, *sizes])).tolist()
            names = pl.Series([f"{topic}/{partition.partition}" for partition in partitions], dtype=pl.Categorical)
            sources = names.gather(np.arange(len(names)).repeat(np.diff(cuts)))
            events = events.with_columns(_position=offsets[rows], _source=sources)
            decoded |= {partition: events[cuts[n] : cuts[n + 1]] for n, partition in enumerate(partitions)}
        return decoded
