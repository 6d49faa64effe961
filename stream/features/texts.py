"""Ids and attributes as they were written. The catalogue's table holds only their hashes."""

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import regrown
from nextwatch.core.state import State

MAX_TEXT = 1000  # characters of an attribute's value
MAX_VALUES = 1000  # of a list


class TextColumn:
    """A text or none for each row of a table, as spans of one buffer of UTF-8, so a million are stored in moments.

    Writes append to the buffer, which is compacted when it is full.
    """

    def __init__(self) -> None:
        self._spans, self._bytes, self._used = np.zeros((0, 2), np.int64), np.zeros(0, np.uint8), 0  # start and length

    def reserve(self, rows: int) -> None:
        if len(self._spans) < rows:
            self._spans = regrown(self._spans, rows, 0, len(self._spans))

    def read(self, rows: Array) -> pl.Series:
        return unpacked(self.pack(rows))

    def clear(self, rows: Array) -> None:
        self._spans[rows] = 0

    def pack(self, rows: Array | slice) -> State:
        """The texts of these rows, in Arrow's layout."""
        spans = self._spans[rows]
        offsets = np.concatenate([[0], spans[:, 1].cumsum()])
        _gather(self._bytes, spans, text := np.empty(offsets[-1], np.uint8))
        return {"offsets": offsets, "text": text}

    def put(self, rows: Array, texts: State) -> None:
        """The inverse of `pack`."""
        offsets, text = texts["offsets"], texts["text"]
        if self._used + len(text) > len(self._bytes):
            self._compact(len(text))
        self._bytes[self._used : self._used + len(text)] = text
        self._spans[rows, 0], self._spans[rows, 1] = self._used + offsets[:-1], np.diff(offsets)
        self._used += len(text)

    def _compact(self, extra: int) -> None:
        offsets, text = self.pack(slice(None)).values()
        self._spans[:, 0], self._used = offsets[:-1], len(text)
        self._bytes = regrown(text, 2 * (len(text) + extra + len(self._spans)), 0, len(text))


def packed(texts: pl.Series) -> State:
    """A null becomes the empty text, which stands for none."""
    column = texts.fill_null("").rechunk().to_arrow()
    offsets = np.frombuffer(column.buffers()[1], np.int64)[column.offset :][: len(texts) + 1]
    text = np.frombuffer(column.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
    return {"offsets": offsets - offsets[0], "text": text}


def unpacked(texts: State) -> pl.Series:
    given = np.packbits(np.diff(texts["offsets"]) > 0, bitorder="little")
    buffers = map(pa.py_buffer, (texts["offsets"], texts["text"], given))
    return pl.Series(pa.LargeStringArray.from_buffers(len(texts["offsets"]) - 1, *buffers))


def as_text(values: pl.Series) -> pl.Series:
    """An attribute's values as they are kept. A list is its JSON."""
    if values.dtype != pl.List:
        return values.str.head(MAX_TEXT)
    lists = values.list.head(MAX_VALUES).list.eval(pl.element().str.head(MAX_TEXT)).to_frame("x")
    return lists.to_struct().struct.json_encode().str.strip_prefix('{"x":').str.strip_suffix("}")


@kernel
def _gather(source: Array, spans: Array, out: Array) -> None:
    count = 0
    for i in range(len(spans)):
        for byte in source[spans[i, 0] : spans[i, 0] + spans[i, 1]]:
            out[count] = byte
            count += 1
