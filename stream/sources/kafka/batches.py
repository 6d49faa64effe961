"""Makes kafka-python return whole fetches, split by one compiled loop, instead of an object for each record.

The library still does the protocol, checksums, codecs and transactions. The hook is private to it, which is why
its version is bounded, and why a test compares this with the stock consumer on a real broker.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import kafka.errors
import numpy as np
from kafka.consumer.fetcher import Fetcher
from kafka.record.default_records import DefaultRecordBatch

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.stream.formats.batch import Payloads

NO_EPOCH = -1
_SEPARATOR = ord("\n")


class FetchedRecords(NamedTuple):
    """What `poll` returns instead of a record: all the records that one fetch brought from a partition."""

    values: Payloads  # exactly as they were produced; a tombstone is empty
    offsets: Array  # [records]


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
        self.data, self.bases, self.counts = bytearray(), list[int](), list[int]()

    def next_batch(self) -> Any:
        last: Any = self._batch
        if type(last) is _Batch and last._decompressed:
            self.data += memoryview(last._buffer)[last._pos :]
            self.bases.append(last.base_offset)
            self.counts.append(last._num_records)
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
        parts = [_split_batches(self._fetch, self.fetch_offset)] if self._fetch.bases else []
        if legacy:
            values = Payloads.of([record.value or b"" for record in legacy])
            parts.insert(0, FetchedRecords(values, np.array([record.offset for record in legacy])))
        return [part for part in parts if len(part.offsets)]


def _split_batches(fetch: _Fetch, first: int) -> FetchedRecords:
    data, bases, counts, total = np.frombuffer(fetch.data, np.uint8), fetch.bases, fetch.counts, sum(fetch.counts)
    taken = -1
    if min(counts) >= 0 and total <= len(data):
        text, ends, offsets = np.empty(len(data), np.uint8), np.empty(total, np.int64), np.empty(total, np.int64)
        taken = _split(data, np.array(bases), np.array(counts), first, text, ends, offsets)
    if taken < 0:
        raise kafka.errors.CorruptRecordError(f"the records at offset {bases[0]} or after are malformed")
    return FetchedRecords(
        Payloads(text[: ends[taken - 1] + 1 if taken else 0].tobytes(), ends[:taken]), offsets[:taken]
    )


@inner
def _varint(data: Array, at: int) -> tuple[int, int]:
    """The zigzag number at `at`, and where it ends; past the data if it is cut off."""
    value = shift = 0
    while 0 <= at < len(data) and shift < 64:
        value |= int(data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return (value >> 1) ^ -(value & 1), at
    return 0, len(data) + 1


@kernel
def _split(data: Array, bases: Array, counts: Array, first: int, text: Array, ends: Array, offsets: Array) -> int:
    """Copy each value from offset `first` on into `text`, as `Payloads`. Returns how many, or -1 if malformed.

    A record is: length, attributes, timestamp delta, offset delta, key, value, headers.
    """
    at = taken = written = 0
    for batch in range(len(bases)):
        for _ in range(counts[batch]):
            length, at = _varint(data, at)
            end = at + length
            delta, at = _varint(data, _varint(data, at + 1)[1])
            key_size, at = _varint(data, at)
            size, at = _varint(data, at + max(key_size, 0))
            if not (at <= end <= len(data) and size <= end - at):
                return -1
            if bases[batch] + delta >= first:
                source, target = data[at : at + max(size, 0)], text[written:]
                for i in range(len(source)):
                    target[i] = source[i]
                written += len(source)
                text[written], ends[taken], offsets[taken] = _SEPARATOR, written, bases[batch] + delta
                taken, written = taken + 1, written + 1
            at = end
    return taken if at == len(data) else -1
