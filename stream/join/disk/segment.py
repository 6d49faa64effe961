"""One segment: an Arrow file with rows in small compressed blocks, and two indexes of them, by key and by user."""

import json
import mmap
import os
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import Any, NamedTuple

import crc32c
import numpy as np
import pyarrow as pa

from nextwatch.core.jit import Array
from nextwatch.core.state import State
from nextwatch.stream.join.disk.index import index_of, rows_in

_BLOCK = 32 * 2**10  # bytes before compression. Reading one row takes decompressing its block.
# A fast level takes 40% less time than level 1 does, and a tenth more room.
_PACKING: dict[int, int] = {zstd.CompressionParameter.compression_level: -3, zstd.CompressionParameter.checksum_flag: 1}
DAMAGE = (FileNotFoundError, ValueError, LookupError, zstd.ZstdError, pa.ArrowException)


class Labels(NamedTuple):
    """What each row is found by."""

    keys: Array
    tags: Array | int
    users: Array  # 0 for a row that a forget need not reach
    places: Array  # a time or a number, by whose range a search passes over whole segments


def encoded(rows: State, labels: Labels) -> pa.Buffer:
    """The file of these rows, which are parallel arrays by name."""
    layout = [(name, np.lib.format.dtype_to_descr(array.dtype), array.shape[1:]) for name, array in rows.items()]
    block = _rows_in_block(sum(array[0].nbytes for array in rows.values()))
    return _file(json.dumps(layout), _packed(rows, block), *_indexes(labels, np.arange(len(labels.keys)), block))


class Segment:
    """A file that is open for reading. Its indexes are mapped into memory for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            mapped = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
        try:
            batch = pa.ipc.open_file(mapped).get_batch(0)
        except OSError as error:  # Arrow's word for some malformed files
            raise ValueError(error) from None
        self._path, self._layout = path, batch.schema.metadata[b"layout"].decode()
        self._checksum = int(batch.schema.metadata[b"checksum"])
        self.keys, self.users = (batch[name].values.to_numpy() for name in ("keys", "users"))
        _, edges, data = batch["blocks"].values.buffers()
        self._edges, self._start = np.frombuffer(edges, np.int64), data.address - mapped.address
        self._columns = [(name, _dtype(kind), shape) for name, kind, shape in json.loads(self._layout)]
        self._widths = [dtype.itemsize * int(np.prod(shape)) for _, dtype, shape in self._columns]
        self._block = _rows_in_block(sum(self._widths))

    def check(self) -> None:
        """Of the indexes and the layout. Each block has a checksum of its own."""
        if _checksum(self._layout, self.keys, self.users) != self._checksum:
            raise ValueError("the checksum of its index is wrong")

    def read(self, rows: Array | None = None) -> State:
        """These rows, which must be in order, or else all."""
        rows = np.arange(len(self.keys)) if rows is None else rows
        blocks, places = np.unique(rows // self._block, return_inverse=True)
        table: Array = np.frombuffer(b"".join(map(zstd.decompress, self._blocks(blocks))), np.uint8)
        table = table.reshape(-1, sum(self._widths))
        if len(rows) != len(table):
            table = table[places * self._block + rows % self._block]
        parts = np.split(table, np.cumsum(self._widths)[:-1], axis=1)
        return {
            name: part.copy().reshape(-1).view(dtype).reshape(len(rows), *shape)
            for (name, dtype, shape), part in zip(self._columns, parts, strict=True)
        }

    def changed(self, rows: Array, change: Callable[[State], Labels]) -> pa.Buffer:
        """The file in which `change` has been applied to the blocks of these rows. Other blocks are only copied."""
        numbers = np.unique(rows // self._block)
        rows = np.flatnonzero(np.isin(np.arange(len(self.keys)) // self._block, numbers))
        columns, blocks = self.read(rows), self._blocks(np.arange(-(-len(self.keys) // self._block)))
        added = _indexes(change(columns), rows, self._block)
        for number, block in zip(numbers, _packed(columns, self._block), strict=True):
            blocks[number] = block
        others = (index[~np.isin(rows_in(index) // self._block, numbers)] for index in (self.keys, self.users))
        return _file(self._layout, blocks, *map(np.concatenate, zip(others, added, strict=True)))

    def _blocks(self, numbers: Array) -> list[bytes]:
        """They are read and not mapped, so that they do not stay in the process's memory."""
        edges = zip(self._edges[numbers].tolist(), self._edges[numbers + 1].tolist(), strict=True)
        with self._path.open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), max(stop - start, 0), self._start + start) for start, stop in edges]


def _dtype(description: Any) -> np.dtype[Any]:
    return np.lib.format.descr_to_dtype(description)


def _rows_in_block(width: int) -> int:
    return max(_BLOCK // width, 1)


def _packed(rows: State, block: int) -> list[bytes]:
    """Each row's columns lie side by side. They are put so a few blocks at a time, which then stay in the cache."""
    columns = [np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8) for array in rows.values()]
    packer, step = zstd.ZstdCompressor(options=_PACKING), 16 * block
    tables = (np.hstack([column[at : at + step] for column in columns]) for at in range(0, len(columns[0]), step))
    blocks = (table[at : at + block] for table in tables for at in range(0, len(table), block))
    return [packer.compress(one.data, packer.FLUSH_FRAME) for one in blocks]


def _indexes(labels: Labels, rows: Array, block: int) -> tuple[Array, Array]:
    """The one of users names only the first row of each block that has some of theirs."""
    named = labels.users != 0
    users = index_of(labels.users[named], 0, rows[named] // block * block)
    return index_of(labels.keys, labels.tags, rows), np.unique(users)


def _checksum(layout: str, keys: Array, users: Array) -> int:
    return int(crc32c.crc32c(keys.data, crc32c.crc32c(users.data, crc32c.crc32c(layout.encode()))))


def _file(layout: str, blocks: list[bytes], keys: Array, users: Array) -> pa.Buffer:
    columns = {"blocks": pa.array(blocks, pa.large_binary()), "keys": np.sort(keys), "users": np.sort(users)}
    lists = {name: pa.LargeListArray.from_arrays([0, len(column)], column) for name, column in columns.items()}
    metadata = {"layout": layout, "checksum": str(_checksum(layout, columns["keys"], columns["users"]))}
    batch, content = pa.record_batch(lists, metadata=metadata), pa.BufferOutputStream()
    with pa.ipc.new_file(content, batch.schema) as writer:
        writer.write_batch(batch)
    return content.getvalue()
