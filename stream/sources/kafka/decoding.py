"""Turns what was fetched from Kafka into clean events, by the rules of each topic's sources."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from kafka import TopicPartition

from nextwatch.core.errors import ConfigError
from nextwatch.stream.formats.raw import Lines
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.settings import SourceSettings, StreamSettings
from nextwatch.stream.sources.kafka.batches import Messages
from nextwatch.stream.sources.ordering import in_order, stack


class Decoder:
    """For the topics of all `[sources]`, and those given, which go by the plain rules unless a source names them."""

    def __init__(self, settings: StreamSettings, topics: Sequence[str]) -> None:
        self.readers: dict[str, list[Normaliser]] = {}
        for source in settings.sources.values():
            for topic in source.topic:
                self.readers.setdefault(topic, []).append(Normaliser(settings, topic, source, live=True))
        for topic in topics:
            self.readers.setdefault(topic, [Normaliser(settings, topic, SourceSettings(), live=True)])
        if not self.readers:
            raise ConfigError("there is nothing to read: give --topic, or `topic` in a [sources.NAME] table")

    def __call__(self, fetched: dict[TopicPartition, list[Messages]]) -> dict[TopicPartition, pl.DataFrame]:
        """A topic's partitions are parsed together: on a live stream, the cost of a call outweighs that of its rows."""
        decoded: dict[TopicPartition, pl.DataFrame] = {}
        for topic in {partition.topic for partition in fetched}:
            partitions = [partition for partition in fetched if partition.topic == topic]
            parts = [part for partition in partitions for part in fetched[partition]]
            lines, offsets = Lines.joined([part.values for part in parts]), np.concatenate([p.offsets for p in parts])
            events = stack([r.normalise(r.parse_json(lines, np.arange(len(lines)))) for r in self.readers[topic]])
            events = in_order(events, events["_position"].to_numpy())
            sizes = [sum(len(part.offsets) for part in fetched[partition]) for partition in partitions]
            rows = events["_position"].to_numpy()
            cuts = np.searchsorted(rows, np.cumsum([0, *sizes])).tolist()
            names = pl.Series([f"{topic}/{partition.partition}" for partition in partitions], dtype=pl.Categorical)
            sources = names.gather(np.arange(len(names)).repeat(np.diff(cuts)))
            events = events.with_columns(_position=offsets[rows], _source=sources)
            decoded |= {partition: events[cuts[n] : cuts[n + 1]] for n, partition in enumerate(partitions)}
        return decoded
