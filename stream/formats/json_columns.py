"""Gathers the values of scanned JSON lines into columns of text, laid out as Polars holds them: Arrow's string views.

A view has 16 bytes. The first four are the text's size. A text of up to 12 bytes follows at once. Of a longer one
there are the first four bytes, the number of the buffer that has all of it, and its offset in that buffer.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.stream.formats.batch import Payloads
from nextwatch.stream.formats.json_scan import NULL, Scan

_VIEW, _SHORT, _PREFIX = 16, 12, 4  # bytes


def gather_values(lines: Payloads, scan: Scan, keys: list[str], skipped: Array) -> Iterator[tuple[pl.Series, Array]]:
    """For each key, the bytes of its value in each line, and the kinds of those values. `skipped` lines have nulls."""
    data, places, shape = np.frombuffer(lines.block, np.uint8), scan.places(keys), (len(keys), len(lines))
    views, kinds = np.zeros((*shape, _VIEW), np.uint8), np.full(shape, NULL, np.uint8)
    edges = np.zeros(len(keys) + 1, np.int64)  # Each column has a buffer of its own, so that no block is kept alive.
    _measure(scan.members, places, skipped, edges[1:])
    texts, filled = np.empty(edges.cumsum(out=edges)[-1], np.uint8), np.zeros(len(keys), np.int64)
    _fill(data, scan.members, places, skipped, views, views.view(np.int32), kinds, texts, edges, filled)
    for n in range(len(keys)):
        parts = np.packbits(kinds[n] != NULL, bitorder="little"), views[n], texts[edges[n] : edges[n + 1]]
        yield pl.Series(pa.Array.from_buffers(pa.string_view(), len(lines), list(map(pa.py_buffer, parts)))), kinds[n]


@kernel
def _measure(members: Array, places: Array, skipped: Array, sizes: Array) -> None:
    for member in members:
        if not skipped[member.row] and member.size > _SHORT and places[member.slot] >= 0:
            sizes[places[member.slot]] += member.size


@kernel
def _fill(
    data: Array,
    members: Array,
    places: Array,
    skipped: Array,
    views: Array,
    numbers: Array,  # the views again, as four numbers each
    kinds: Array,
    texts: Array,
    edges: Array,
    filled: Array,
) -> None:
    for member in members:
        column, row, size = places[np.uint64(member.slot)], np.uint64(member.row), member.size
        if column < 0 or skipped[row] or member.kind == NULL:
            continue
        kinds[column, row], numbers[column, row, 0] = member.kind, size
        _copy(data, member.start, views[column, row], _VIEW - _SHORT, size if size <= _SHORT else _PREFIX)
        if size > _SHORT:
            _copy(data, member.start, texts, edges[column] + filled[column], size)
            numbers[column, row, 3] = filled[column]
            filled[column] += size


@inner
def _copy(source: Array, start: int, target: Array, at: int, size: int) -> None:
    for n in range(size):
        target[np.uint64(at + n)] = source[np.uint64(start + n)]
