"""Decodes Avro messages and container files, each by the schema that it was written with."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO, cast

import fastavro
import numpy as np
import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.core.jit import Array, inner, kernel
from nextwatch.stream.formats.avro_schema import parse_schema
from nextwatch.stream.formats.batch import DecodedBatch, Projection, nulls
from nextwatch.stream.formats.binary import BinaryReader
from nextwatch.stream.formats.cells import (
    ABSENT,
    BYTES,
    CELLS_AT_ONCE,
    CUT_OFF,
    FIXED,
    FIXED32,
    FIXED64,
    LEFT_OVER,
    LIST,
    MAX_VALUES,
    MISMATCH,
    NULL,
    OPTIONAL,
    RECORD,
    TOO_DEEP,
    TOO_MANY,
    UNION,
    VARINT,
    Workspace,
    append,
    open_record,
    put,
)
from nextwatch.stream.formats.spans import Spans, little_endian, signed, varint, zigzag

MAGIC = b"Obj\x01"  # how a container file begins
BYTES_AT_ONCE = 8 * 2**20  # of a file
_FOLLOWS = -1  # as a record's start: it begins where the one before it ends
_DAMAGED = "this Avro file is damaged or cut short"


def avro_reader(schema: str, references: Iterable[str] = ()) -> BinaryReader:
    return BinaryReader("Avro", parse_schema(schema, references), _parse)


def read_avro(content: IO[bytes], projection: Projection) -> Iterator[DecodedBatch]:
    """The records of a container file, numbered from 1.

    After the first megabytes, which a preview shows, a field that is not in `projection` is a column of nulls.
    """
    file, first = _Container(content), 1
    for records in file.records():
        for batch in file.reader.read(records, projection, with_unused=first == 1):
            if batch.errors and not batch.keys:  # In a file, nothing shows where the next record would begin.
                raise InputError(f"{_DAMAGED}: record {first + batch.positions[0]} is {batch.errors[0]}")
            found, unread = batch.frame.to_dict(), nulls(len(batch.frame))
            frame = pl.DataFrame(dict.fromkeys(batch.keys or [], unread) | found).drop("", strict=False)
            yield DecodedBatch(frame, first + batch.positions, errors=batch.errors, decimal_point=True)
        first += len(records)


class _Container:
    """Has fastavro take a file apart into its schema and its decompressed blocks. It is also what fastavro reads."""

    def __init__(self, content: IO[bytes]) -> None:
        self._content, self._position, self._is_reading = content, 0, False
        with self._blaming_the_file():
            # With any reader's schema, fastavro accepts the invalid defaults that many real files declare.
            self._blocks = fastavro.block_reader(cast(IO[bytes], self), reader_schema="null")
            self.reader = avro_reader(self._blocks.metadata["avro.schema"])

    def records(self) -> Iterator[Spans]:
        """Some megabytes of blocks at a time. Until it is parsed, each record reaches to the end of its block."""
        while True:
            data, counts, edges = bytearray(), list[int](), [0]
            with self._blaming_the_file():
                while len(data) < BYTES_AT_ONCE and (block := next(self._blocks, None)):
                    content = block.bytes_.getvalue()  # type: ignore[attr-defined]
                    if not min(len(content), 1) <= block.num_records <= len(content):
                        raise ValueError(f"a block of {len(content)} bytes claims {block.num_records} records")
                    if content:
                        data += content
                        counts.append(block.num_records)
                        edges.append(len(data))
            if not data:
                return
            starts = np.full(sum(counts), _FOLLOWS)
            starts[np.cumsum([0, *counts[:-1]])] = edges[:-1]
            yield Spans(np.frombuffer(data, np.uint8), starts, np.repeat(edges[1:], counts))

    def read(self, size: int) -> bytes:
        if not 0 <= size < 2**31:
            raise ValueError(f"a part of it claims {size} bytes")
        self._is_reading = True
        data = self._content.read(size)
        self._position, self._is_reading = self._position + len(data), False
        return data

    def tell(self) -> int:
        """fastavro needs this, which a stream that cannot seek does not have."""
        return self._position

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """Each codec fails with errors of its own. Those of the disk or the network are left as they are."""
        try:
            yield
        except Exception as error:
            if self._is_reading:
                raise
            raise InputError(f"{_DAMAGED}: {error}") from None


@kernel
def _parse(data: Array, starts: Array, stops: Array, first: int, space: Workspace, roots: Array) -> int:
    """See `BinaryReader`. Where a record is followed by another, it writes their border into `starts` and `stops`."""
    used = 1
    for row in range(first, len(starts)):
        at, filled = _parse_one(data, starts[row], stops[row], space, used)
        if row + 1 < len(starts) and starts[row + 1] == _FOLLOWS:
            starts[row + 1] = stops[row] = at if at >= 0 else stops[row]
        if at == stops[row]:
            roots[row], used = used, filled
        else:
            roots[row] = at if at < 0 else LEFT_OVER
        if used >= CELLS_AT_ONCE:
            return row + 1
    return len(starts)


@inner
def _parse_one(data: Array, at: int, stop: int, space: Workspace, root: int) -> tuple[int, int]:
    """Parse a message into the cells from `root` on. Returns its end or an error code, and the next free cell."""
    nodes, edges, cells, stack = space
    node, cell, used, depth, room = 0, root, root + 1, 0, root + MAX_VALUES
    while True:
        # Read a value of the type `node` into `cell`.
        kind, size, count = nodes[node].kind, nodes[node].size, nodes[node].count
        if used + count >= room:
            return TOO_MANY, 0
        if kind in (OPTIONAL, UNION):
            branch, at = zigzag(data, at, stop)
            if at > stop or not 0 <= branch < count:
                return CUT_OFF if at > stop else MISMATCH, 0
            if kind == UNION:
                cell, used = used + branch, open_record(cells, cell, count, used)
            node = edges[nodes[node].first + branch].node
            continue
        if kind == NULL:
            put(cells, cell, 0, ABSENT)
        elif kind in (RECORD, LIST):
            if depth == len(stack):
                return TOO_DEEP, 0
            stack[depth].node, stack[depth].cell, stack[depth].next = node, cell, 0
            depth += 1
            if kind == RECORD:
                used = open_record(cells, cell, count, used)
            else:
                put(cells, cell, 0, 0)
        elif kind in (BYTES, FIXED):
            if kind == BYTES:
                size, at = zigzag(data, at, stop)
            if not 0 <= size <= stop - at:
                return MISMATCH if size < 0 else CUT_OFF, 0
            put(cells, cell, at, size)
            at += size
        else:
            if kind in (FIXED32, FIXED64):
                value, at = little_endian(data, at, 4 if kind == FIXED32 else 8, stop)
            else:
                value, at = varint(data, at, stop)
                value = value if kind == VARINT else signed(value)
            if at > stop or (size and not 0 <= value < size):
                return CUT_OFF if at > stop else MISMATCH, 0
            put(cells, cell, value, 0)

        # Find the next value. A frame's `next` is a record's next field, or the items left in a list's block.
        while True:
            if not depth:
                return at, used
            frame = stack[depth - 1]
            outer = nodes[frame.node]
            if outer.kind == RECORD:
                if frame.next < outer.count:
                    node, cell = edges[outer.first + frame.next].node, cells[frame.cell].value + frame.next
                    frame.next += 1
                    break
            else:
                if not frame.next:
                    frame.next, at = zigzag(data, at, stop)
                    if frame.next < 0:  # Such a block also gives its size in bytes.
                        frame.next, at = -frame.next, varint(data, at, stop)[1]
                    if at > stop or not 0 <= frame.next < room - used:
                        return CUT_OFF if at > stop else TOO_MANY, 0
                if frame.next:
                    append(cells, frame.cell, used)
                    node, cell, used = edges[outer.first].node, used, used + 1
                    frame.next -= 1
                    break
            depth -= 1
