"""Kafka records as columns: their values, offsets, times, keys and headers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import kafka.errors
import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.jit import Array, inlined, kernel
from nextwatch.stream.formats.batch import Payloads
from nextwatch.stream.formats.spans import Spans, zigzag

TIME, KEY, HEADERS = "_time", "_key", "_headers"  # the columns by which a source's rules can use them

# One record. `time` is in milliseconds, or -1. The `_PLACES` are in the data of its `FetchedRecords`.
_PLACES = ("key_start", "key_stop", "headers_start", "headers_stop")
RECORD = np.dtype([*((name, np.int64) for name in ("offset", "time", *_PLACES)), ("tombstone", np.bool_)], align=True)
BATCH = np.dtype([(name, np.int64) for name in ("offset", "count", "time", "has_own_times")])
_SEPARATOR = ord("\n")


class Headers(NamedTuple):
    """The headers of some records, in order. Each field has one entry for each header."""

    rows: Array
    names: Spans
    values: Spans


class FetchedRecords(NamedTuple):
    """What `poll` returns instead of a record: all the records that one fetch brought from a partition.

    Keys and headers stay where they are in `data`, since few sources use them.
    """

    values: Payloads  # exactly as they were produced; a tombstone is empty
    heads: Array  # a RECORD for each value
    data: Array

    @classmethod
    def split(cls, data: Array, batches: Array, first: int) -> FetchedRecords:
        """The records from offset `first` on. `data` has those of some `batches`, decompressed, one after another."""
        total, taken = int(batches["count"].sum()), -1
        if batches["count"].min() >= 0 and total <= len(data):
            text, ends, heads = np.empty(len(data), np.uint8), np.empty(total, np.int64), np.empty(total, RECORD)
            taken = _split(data, batches, first, text, ends, heads)
        if taken < 0:
            raise kafka.errors.CorruptRecordError(
                f"the records at offset {batches[0]['offset']} or after are malformed"
            )
        return cls(Payloads(text[: ends[taken - 1] + 1 if taken else 0].tobytes(), ends[:taken]), heads[:taken], data)

    @classmethod
    def of_legacy(cls, records: Sequence[Any]) -> FetchedRecords:
        """From the library's objects for records in the formats before Kafka 0.11, which have no headers."""
        keys = Spans.of(Payloads.of([record.key or b"" for record in records]))
        heads = [
            (record.offset, record.timestamp or -1, start, stop, 0, 0, record.value is None)
            for record, start, stop in zip(records, keys.starts, keys.stops, strict=True)
        ]
        return cls(Payloads.of([record.value or b"" for record in records]), np.array(heads, RECORD), keys.data)

    @classmethod
    def concat(cls, parts: Sequence[FetchedRecords]) -> FetchedRecords:
        if len(parts) == 1:
            return parts[0]
        heads = np.concatenate([part.heads.view(np.uint8) for part in parts]).view(RECORD)  # Bytes copy much faster.
        shifts = np.cumsum([0, *(len(part.data) for part in parts[:-1])]).repeat([len(part.heads) for part in parts])
        for name in _PLACES:
            heads[name] += shifts
        return cls(Payloads.concat([part.values for part in parts]), heads, np.concatenate([p.data for p in parts]))

    @property
    def offsets(self) -> Array:
        return self.heads["offset"]

    def take(self, rows: Array) -> FetchedRecords:
        return FetchedRecords(Spans.of(self.values).take(rows).payloads(), self.heads[rows], self.data)

    def times(self) -> pl.Series:
        millis = self.heads["time"]
        return pl.Series(pa.array(millis, pa.timestamp("ms", "UTC"), mask=millis < 0))

    def keys(self) -> Spans:
        """A record without a key has an empty one."""
        return Spans(self.data, self.heads["key_start"].copy(), self.heads["key_stop"].copy())

    def headers(self) -> Headers:
        room = (self.heads["headers_stop"] - self.heads["headers_start"]) // 2  # A header takes two bytes at least.
        found = np.empty((room.sum(), 5), np.int64)
        rows, *edges = found[: _find_headers(self.data, self.heads, found)].T.copy()
        return Headers(rows, Spans(self.data, *edges[:2]), Spans(self.data, *edges[2:]))


@inlined
def _sized(data: Array, at: int, stop: int) -> tuple[int, int, bool]:
    """Where the bytes that follow the length at `at` start and stop, and whether they are null."""
    size, at = zigzag(data, at, stop)
    return at, at + min(max(size, 0), stop), size < 0


@kernel
def _split(data: Array, batches: Array, first: int, text: Array, ends: Array, heads: Array) -> int:
    """Copy each value from offset `first` on into `text`, as `Payloads`. Returns how many, or -1 if malformed.

    A record is: length, attributes, timestamp delta, offset delta, key, value, headers.
    """
    at = taken = written = 0
    for batch in batches:
        for _ in range(batch.count):
            at, end, _ = _sized(data, at, len(data))
            if end > len(data):
                return -1
            millis, at = zigzag(data, at + 1, end)
            delta, at = zigzag(data, at, end)
            key_start, key_stop, _ = _sized(data, at, end)
            start, stop, is_null = _sized(data, key_stop, end)
            if stop > end:
                return -1
            if batch.offset + delta >= first:
                source, target = data[start:stop], text[written:]
                for i in range(len(source)):
                    target[i] = source[i]
                written += len(source)
                text[written], ends[taken], head = _SEPARATOR, written, heads[taken]
                head.offset, head.time = batch.offset + delta, batch.time + millis * batch.has_own_times
                head.key_start, head.key_stop, head.headers_start, head.headers_stop = key_start, key_stop, stop, end
                head.tombstone = is_null
                taken, written = taken + 1, written + 1
            at = end
    return taken if at == len(data) else -1


@kernel
def _find_headers(data: Array, heads: Array, found: Array) -> int:
    """Write each header's row, and where its name and its value start and stop, into `found`. Returns how many."""
    count = 0
    for row, head in enumerate(heads):
        end = head.headers_stop
        at = zigzag(data, head.headers_start, end)[1]  # past their number
        while at < end:
            name_start, name_stop, _ = _sized(data, at, end)
            start, at, _ = _sized(data, name_stop, end)
            if at <= end:
                for place, number in enumerate((row, name_start, name_stop, start, at)):
                    found[count, place] = number
                count += 1
    return count
