"""Reads the first records of topics, for a person to look at. It commits no offset."""

import contextlib
import time
from collections.abc import Sequence

import kafka.errors
import numpy as np
from kafka import OffsetAndMetadata

from nextwatch.core.errors import NextwatchError
from nextwatch.stream.formats.batch import DecodedBatch
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.settings import StreamSettings
from nextwatch.stream.sources.kafka.batches import NO_EPOCH, assign_at, positions
from nextwatch.stream.sources.kafka.decoding import TopicDecoder
from nextwatch.stream.sources.kafka.login import TIMEOUT
from nextwatch.stream.sources.kafka.metadata import MOMENT, Cluster, Metadata
from nextwatch.stream.sources.kafka.record_decoder import RecordDecoder
from nextwatch.stream.sources.kafka.records import FetchedRecords
from nextwatch.stream.sources.kafka.registry import SchemasPending


def first_batches(settings: StreamSettings, topics: Sequence[str], count: int) -> list[tuple[Normaliser, DecodedBatch]]:
    """The oldest `count` records of each topic, decoded by each of its sources, with that source's normaliser.

    Each schema gets a batch of its own, whose positions are offsets. A catalogue's tombstones are left out.
    """
    decoders, pairs = TopicDecoder(settings, topics).topics, []
    with contextlib.closing(Cluster(settings.kafka, decoders)) as cluster:
        while not (metadata := cluster.poll(with_starts=True)):
            if cluster.outage:
                raise NextwatchError(cluster.outage)
            time.sleep(MOMENT)
        for topic, sources in decoders.items():
            if not metadata.topics[topic].partitions:
                raise NextwatchError(f"the topic {topic!r} does not exist, or may not be read with these credentials")
            if records := _first_records(cluster, metadata, topic, count):
                pairs += [(source.rules, batch) for source in sources for batch in _decoded(source, records)]
    return pairs


def _first_records(cluster: Cluster, metadata: Metadata, topic: str, count: int) -> FetchedRecords | None:
    """Up to `count` from each partition are fetched, and of all those, the first that were sent are kept."""
    assert metadata.starts is not None
    consumer, parts, deadline = cluster.consumer, [], time.monotonic() + TIMEOUT
    wanted = dict.fromkeys(metadata.topics[topic].partitions, count)
    assign_at(consumer, {one: OffsetAndMetadata(metadata.starts[one], "", NO_EPOCH) for one in wanted})
    while any(wanted[one] and at.offset < metadata.stable[one] for one, at in positions(consumer).items()):
        if time.monotonic() > deadline:
            raise NextwatchError(f"no answer from {cluster.brokers.name}")
        try:
            fetched = consumer.poll(100)
        except kafka.errors.KafkaError as error:
            cluster.raise_if_lasting(error)
            continue
        for partition, part in ((one, part) for one in fetched for part in fetched[one] if wanted[one]):
            parts.append(part.take(np.arange(min(wanted[partition], len(part.heads)))))
            wanted[partition] -= len(parts[-1].heads)
            deadline = time.monotonic() + TIMEOUT
        consumer.pause(*(one for one in wanted if not wanted[one]))
    if not parts:
        return None
    records = FetchedRecords.concat(parts)
    return records.take(np.sort(np.argsort(records.heads["time"], kind="stable")[:count]))


def _decoded(source: RecordDecoder, records: FetchedRecords) -> list[DecodedBatch]:
    while True:
        try:
            batches = source.values(records, with_unused=True)
        except SchemasPending as pending:
            if pending.trouble:
                raise NextwatchError(pending.trouble) from None
        else:
            for batch in batches:
                batch.positions = records.offsets[batch.positions]
            return batches
