"""Ranges of one buffer, by which binary formats take messages apart without copying them."""

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.jit import Array, inlined, kernel
from nextwatch.stream.formats.batch import Payloads
from nextwatch.stream.formats.text import escaped

_NEWLINE = ord("\n")


class Spans:
    """Span `i` is `data[starts[i] : stops[i]]`. `data` holds bytes, and the other two have shape [spans]."""

    def __init__(self, data: Array, starts: Array, stops: Array) -> None:
        self.data, self.starts, self.stops = data.view(), starts, stops
        self.data.flags.writeable = False  # Otherwise each kernel would be compiled for both kinds of array.

    @classmethod
    def of(cls, payloads: Payloads) -> Spans:
        return cls(np.frombuffer(payloads.block, np.uint8), payloads.ends - payloads.sizes(), payloads.ends)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, row: int) -> bytes:
        return self.data[self.starts[row] : self.stops[row]].tobytes()

    def sizes(self) -> Array:
        return self.stops - self.starts

    def take(self, rows: Array, skip: Array | int = 0) -> Spans:
        """The spans in `rows`, each without its first `skip` bytes."""
        return Spans(self.data, self.starts[rows] + skip, self.stops[rows])

    def heads(self, sizes: Array | int) -> Spans:
        return Spans(self.data, self.starts, np.minimum(self.starts + sizes, self.stops))

    def first_bytes(self) -> Array:
        """-1 for an empty span."""
        firsts, filled = np.full(len(self), -1, np.int16), self.stops > self.starts
        firsts[filled] = self.data[self.starts[filled]]
        return firsts

    def payloads(self) -> Payloads:
        joined, offsets = self._joined(1)
        joined[offsets[1:] - 1] = _NEWLINE
        return Payloads(joined.tobytes(), offsets[1:] - 1)

    def arrow(self, present: Array | None = None) -> pa.LargeBinaryArray:
        """A column of the spans' bytes, which is null where `present` is false."""
        joined, offsets = self._joined(0)
        validity = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
        buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(joined)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    def text(self, present: Array | None = None) -> pl.Series:
        """As `arrow`, but as text, with an escape for each byte that is not UTF-8."""
        binary = self.arrow(present)
        try:
            return pl.Series(binary.cast(pa.large_string()))
        except pa.ArrowInvalid:
            return pl.Series(binary).map_elements(escaped, pl.String)

    def groups(self) -> dict[bytes, Array]:
        """Each distinct content, with the rows that have it."""
        contents = pl.Series("content", self.arrow())
        if len(self) and (contents == contents[:1]).all():
            return {self[0]: np.arange(len(self))}
        groups = contents.to_frame().with_row_index().group_by("content", maintain_order=True).agg("index")
        return {content: np.array(rows, np.int64) for content, rows in groups.iter_rows()}

    def _joined(self, gap: int) -> tuple[Array, Array]:
        """The spans one after another, with room for `gap` bytes after each, and the offsets at which they begin."""
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.sizes() + gap, out=offsets[1:])
        joined = np.empty(offsets[-1], np.uint8)
        _copy(self.data, np.ascontiguousarray(self.starts), np.ascontiguousarray(self.stops), joined, offsets)
        return joined, offsets


@kernel
def _copy(data: Array, starts: Array, stops: Array, joined: Array, offsets: Array) -> None:
    for row in range(len(starts)):
        source, target = data[starts[row] : stops[row]], joined[offsets[row] :]
        for i in range(len(source)):
            target[i] = source[i]


@inlined
def varint(data: Array, at: int, stop: int) -> tuple[int, int]:
    """The 64 bits of the variable-length integer at `at`, and where it ends; past `stop` if it is cut off."""
    value = shift = 0
    while 0 <= at < stop and shift < 64:
        byte = np.int64(data[np.uint64(at)])
        value |= (byte & 0x7F) << shift  # type: ignore[assignment]
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return value, at
    return 0, stop + 1


@inlined
def signed(bits: int) -> int:
    """Undo the zigzag encoding, which numbers 0, -1, 1, -2 as 0, 1, 2, 3."""
    return (bits >> 1 & 0x7FFFFFFFFFFFFFFF) ^ -(bits & 1)


@inlined
def zigzag(data: Array, at: int, stop: int) -> tuple[int, int]:
    bits, at = varint(data, at, stop)
    return signed(bits), at


@inlined
def little_endian(data: Array, at: int, size: int, stop: int) -> tuple[int, int]:
    """The integer of `size` bytes at `at`, and where it ends; past `stop` if it is cut off."""
    value = 0
    for place in range(min(size, stop - at)):
        value |= np.int64(data[np.uint64(at + place)]) << 8 * place  # type: ignore[assignment]
    return value, at + size
