"""Makes kafka-python return whole fetches, split by one compiled loop, instead of an object for each record.

The library still does the protocol, checksums, codecs and transactions. The hook is private to it, which is why
its version is bounded, and why a test compares this with the stock consumer on a real broker.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from kafka.consumer.fetcher import Fetcher
from kafka.net.transport import KafkaTCPTransport
from kafka.record.default_records import DefaultRecordBatch

from nextwatch.stream.sources.kafka.records import BATCH, FetchedRecords

NO_EPOCH = -1
_RECEIVED_AT_ONCE = 2**20  # bytes
_receive_in_pieces = KafkaTCPTransport._sock_recv


def _receive(transport: Any) -> Any:
    """The library reads 4 kB at a time, and after each must wait for the GIL. It still deals with errors."""
    with contextlib.suppress(OSError):
        if data := transport._sock.recv(_RECEIVED_AT_ONCE):
            return data, None
    return _receive_in_pieces(transport)


KafkaTCPTransport._sock_recv = _receive


def in_whole_fetches(consumer: Any) -> Any:
    def partition_records(offset: int, partition: Any, records: Any, **options: Any) -> Any:
        fetch = _PartitionRecords(offset, partition, records, **options)
        # The library forgets the epoch at an empty fetch, and then cannot tell that the log has been cut back.
        fetch.leader_epoch = consumer._subscription.assignment[partition].position.leader_epoch
        return fetch

    consumer._fetcher.PartitionRecords = partition_records
    return consumer


def assign_at(consumer: Any, places: dict[Any, Any]) -> None:
    """Assign these partitions. The public `seek` takes no leader epoch, by which the broker validates an offset."""
    consumer.assign(list(places))
    for partition, place in places.items():
        consumer._subscription.seek(partition, place)
        consumer.resume(partition)


def positions(consumer: Any) -> dict[Any, Any]:
    """Of all assigned partitions. The public `position` walks them all for each one, and may raise `poll`'s errors."""
    return {partition: state.position for partition, state in consumer._subscription.assignment.items()}


def unanswered(consumer: Any) -> list[Any]:
    """The partitions of which the broker has not yet accepted a fetch."""
    return [partition for partition, state in consumer._subscription.assignment.items() if state.highwater is None]


class _Batch(DefaultRecordBatch):  # type: ignore[misc]
    """The library iterates over a batch once it has found it valid and committed. This one then only decompresses."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        self._maybe_uncompress()
        return iter(())

    def __next__(self) -> Any:
        """The library reads a transaction marker this way, and does not expect that compaction may have removed it."""
        return super().__next__() if self._num_records else None


class _Fetch:
    """Gives the library its batches, and collects the records of those that it has had decompressed."""

    def __init__(self, records: Any) -> None:
        self._records, self._batch = records, None
        self.data, self.batches = bytearray(), list[tuple[int, ...]]()

    def next_batch(self) -> Any:
        last: Any = self._batch
        if type(last) is _Batch and last._decompressed:
            self.data += memoryview(last._buffer)[last._pos :]
            has_own_times = last.timestamp_type == last.CREATE_TIME  # Otherwise the broker has set one for all.
            time = last.first_timestamp if has_own_times else last.max_timestamp
            self.batches.append((last.base_offset, last._num_records, time, has_own_times))
        self._batch = batch = self._records.next_batch()
        if type(batch) is DefaultRecordBatch:
            batch.__class__ = _Batch
        return batch


class _PartitionRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
    def __init__(self, offset: int, partition: Any, records: Any, **options: Any) -> None:
        self._fetch = _Fetch(records)
        super().__init__(offset, partition, self._fetch, **options)
        self.bytes_read = records.size_in_bytes()  # The library uses this to take turns among the partitions.

    def take(self, count: int | None = None) -> list[FetchedRecords]:
        legacy = list(self.record_iterator)  # Records in the formats before Kafka 0.11 come one by one.
        parts = [FetchedRecords.of_legacy(legacy)] if legacy else []
        if self._fetch.batches:
            data, batches = np.frombuffer(self._fetch.data, np.uint8), np.array(self._fetch.batches, BATCH)
            parts.append(FetchedRecords.split(data, batches, self.fetch_offset))
        return [part for part in parts if len(part.heads)]
