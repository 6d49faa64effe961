"""Gives kafka-python's producer whole batches of records, encoded by one compiled loop, instead of one at a time.

The library still does the protocol, checksums, codecs, idempotence and retries. Its queue of batches is private to it,
which is why its version is bounded, and why a test compares this with the stock producer on a real broker.
"""

import time
from typing import Any

import numpy as np
import polars as pl
from kafka import TopicPartition
from kafka.partitioner.default import murmur2
from kafka.producer.future import FutureRecordMetadata
from kafka.producer.producer_batch import ProducerBatch
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.memory_records import MemoryRecordsBuilder

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.stream.formats.spans import Spans

_FORMAT = 2  # of records, since Kafka 0.11
_OVERHEAD = 32  # the most bytes that a record takes besides its key and its value
_murmur2 = inner(murmur2)


def send_all(producer: Any, topic: str, keys: pl.Series, values: pl.Series) -> None:
    """Send a record for each key and value, to the partition that `producer.send` would choose, and wait for all."""
    partitions, hashes = sorted(producer.partitions_for(topic)), np.empty(len(keys), np.int64)
    own_keys, own_values = _spans(keys), _spans(values)
    _hash_keys(own_keys.data, own_keys.starts, own_keys.stops, hashes)
    places, sizes = hashes % len(partitions), own_keys.sizes() + own_values.sizes() + _OVERHEAD
    producer._ensure_valid_record_size(int(sizes.max()) + DefaultRecordBatchBuilder.header_size_in_bytes())
    order, batches = np.argsort(places, kind="stable"), []
    for rows in np.split(order, np.flatnonzero(np.diff(places[order])) + 1):
        partition, ends, start = TopicPartition(topic, partitions[places[rows[0]]]), sizes[rows].cumsum(), 0
        while start < len(rows):
            room = ends[start] - sizes[rows[start]] + producer.config["batch_size"]
            stop = max(int(ends.searchsorted(room, "right")), start + 1)
            records = _records(own_keys.take(rows[start:stop]), own_values.take(rows[start:stop]))
            batches.append(_queue(producer._accumulator, partition, records, stop - start))
            start = stop
    producer._sender.wakeup()
    for futures in batches:  # `producer.flush` would fail at a batch that has been split.
        futures.wait()


def _queue(accumulator: Any, partition: Any, encoded: Array, count: int) -> _Futures:
    records = MemoryRecordsBuilder(_FORMAT, accumulator.config["compression_attrs"], accumulator.config["batch_size"])
    builder = records._builder
    builder._buffer += encoded.data
    builder._first_timestamp = builder._max_timestamp = int(time.time() * 1000)
    builder._num_records, builder._last_offset, records._next_offset = count, count - 1, count
    batch = ProducerBatch(partition, records)
    batch._record_futures = futures = _Futures(batch.produce_future, count)
    with accumulator._tp_lock(partition):
        accumulator._batches[partition].append(batch)
        accumulator._incomplete.add(batch)
    return futures


class _Futures:
    """The futures of a batch's records. The first stands for all, unless the batch is too large and gets split."""

    def __init__(self, of_batch: Any, count: int) -> None:
        self._of_batch, self._count = of_batch, count
        self._made = [self._new(0)]

    def _new(self, index: int) -> Any:
        return FutureRecordMetadata(self._of_batch, index, None, None, -1, -1, -1)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        self._made += map(self._new, range(len(self._made), self._count))
        return self._made[index]

    def wait(self) -> None:
        for future in self._made:  # The list may grow meanwhile.
            future.get()


def _spans(texts: pl.Series) -> Spans:
    stops = texts.str.len_bytes().to_numpy().cumsum(dtype=np.int64)
    return Spans(np.frombuffer(texts.str.join().item().encode(), np.uint8), np.append(0, stops[:-1]), stops)


def _records(keys: Spans, values: Spans) -> Array:
    out = np.empty((keys.sizes() + values.sizes() + _OVERHEAD).sum(), np.uint8)
    return out[: _encode(keys.data, keys.starts, keys.stops, values.data, values.starts, values.stops, out)]


@kernel
def _hash_keys(data: Array, starts: Array, stops: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        hashes[row] = _murmur2(data[starts[row] : stops[row]]) & 0x7FFFFFFF


@kernel
def _encode(
    keys: Array, key_starts: Array, key_stops: Array, values: Array, starts: Array, stops: Array, out: Array
) -> int:
    """A record is: length, attributes, timestamp delta, offset delta, key, value, headers. Returns the size of all."""
    at = 0
    for row in range(len(starts)):
        key, value = keys[key_starts[row] : key_stops[row]], values[starts[row] : stops[row]]
        length = 3 + _varint_size(row) + _varint_size(len(key)) + len(key) + _varint_size(len(value)) + len(value)
        at = _put_varint(out, at, length)
        out[at], out[at + 1] = 0, 0
        at = _put_bytes(out, _put_bytes(out, _put_varint(out, at + 2, row), key), value)
        out[at] = 0
        at += 1
    return at


@inner
def _put_bytes(out: Array, at: int, source: Array) -> int:
    at = _put_varint(out, at, len(source))
    target = out[at:]
    for i in range(len(source)):
        target[i] = source[i]
    return at + len(source)


@inner
def _put_varint(out: Array, at: int, number: int) -> int:
    """Write a number that is not negative, in the zigzag encoding, and return where it ends."""
    size = _varint_size(number)
    for n in range(size):
        out[at + n] = (2 * number >> 7 * n) & 0x7F | (n < size - 1) << 7
    return at + size


@inner
def _varint_size(number: int) -> int:
    size = 1
    while 2 * number >> 7 * size:
        size += 1
    return size
