"""Gathers the cells of parsed Avro or Protobuf messages into columns, of the types that Parquet would give."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import cast

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.jit import Array, kernel
from nextwatch.stream.formats.batch import coalesce, nulls, to_python
from nextwatch.stream.formats.cells import ABSENT, BYTES, FIXED, LIST, NULL, OPTIONAL, RECORD, UNION, Type
from nextwatch.stream.formats.spans import Spans
from nextwatch.stream.formats.text import python_text

SCHEMA = "_schema"  # the column with the name of a row's record type
_REPEATS = 3  # A record that holds its own type is followed so many levels down, as a column's type must end.
_ALWAYS_TYPED = 4  # Below this depth, a record that no message has becomes a column without a type, to save time.
_MAX_SCALE = 1000


class CellColumns:
    """Makes columns from the `cells` of messages in `data`. `at` always names one cell for each row of a column."""

    def __init__(self, data: Array, cells: Array) -> None:
        self._data, self._cells = data, cells
        self.errors: dict[int, str] = {}  # by the place in the data of each value that could not be read

    def present(self, at: Array) -> Array:
        return self._cells["size"][at] != ABSENT  # type: ignore[no-any-return]

    def parts(self, of: Type, at: Array, wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, Type, Array]]:
        """The name, the type and the cells of each field of the records `at`, or of each branch of the unions."""
        present = self.present(at)
        firsts = self._cells["value"][at] * present
        for place, (name, part) in enumerate(of.parts.items()):
            if wanted(name):
                yield name, part, firsts + place * present

    def items(self, at: Array) -> tuple[Array, Array]:
        """The cells of all the items of the lists `at`, and the offsets among those at which the lists begin."""
        offsets = np.zeros(len(at) + 1, np.int64)
        np.cumsum(np.maximum(self._cells["size"][at], 0), out=offsets[1:])
        items = np.empty(offsets[-1], np.int64)
        _follow_items(self._cells, at, offsets, items)
        return items, offsets

    def column(self, name: str, of: Type, at: Array, within: tuple[Type, ...] = ()) -> pl.Series:
        """`within` are the records that these values are in."""
        of, values, sizes, given = required(of), np.empty_like(at), np.empty_like(at), np.empty(len(at), bool)
        _gather(self._cells, at, values, sizes, given)
        present = at != 0 if of.omits_zero else given
        is_skipped = of.kind == RECORD and len(within) > _ALWAYS_TYPED and not present.any()
        if of.kind == NULL or within.count(of) >= _REPEATS or is_skipped:
            return nulls(len(at), pl.Null).alias(name)
        if of.kind in (RECORD, UNION):
            fields = {key: self.column(key, part, on, (*within, of)) for key, part, on in self.parts(of, at)}
            column = struct(fields, present)
        elif of.kind == LIST:
            items, offsets = self.items(at)
            values = self.column(name, of.parts["item"], items, within).rechunk().to_arrow()
            column = pl.Series(pa.LargeListArray.from_arrays(offsets, values, mask=pa.array(~present)))
        elif of.kind in (BYTES, FIXED):
            column = self._bytes(name, of, Spans(self._data, values, values + sizes), present)
        else:
            size = np.dtype(of.dtype).itemsize
            numbers = values != 0 if of.dtype == "bool" else values.astype(f"i{size}", copy=False).view(of.dtype)
            column = pl.Series(numbers if present.all() else pa.array(numbers, mask=~present))
        column = of.convert(column) if of.convert else column
        if of.default is not None:
            column = column.zip_with(pl.Series(given | (at == 0)), pl.Series([of.default], dtype=column.dtype))
        return column.alias(name)

    def _bytes(self, name: str, of: Type, spans: Spans, present: Array) -> pl.Series:
        if of.to_text is None:
            return pl.Series(spans.arrow(present))
        if of.to_text is bytes.decode:
            with contextlib.suppress(pa.ArrowInvalid):
                return pl.Series(spans.arrow(present).cast(pa.large_string()))
        texts: list[str | None] = [None] * len(spans)
        for row in np.flatnonzero(present).tolist():
            try:
                texts[row] = of.to_text(spans[row])
            except ValueError as error:
                texts[row] = ""  # The key of a map cannot be null.
                self.errors[int(spans.starts[row])] = f"{name} cannot be read: {error}"
        return pl.Series(texts, dtype=pl.String)


@kernel
def _gather(cells: Array, at: Array, values: Array, sizes: Array, given: Array) -> None:
    for row in range(len(at)):
        cell = cells[at[row]]
        values[row], sizes[row], given[row] = cell.value, max(cell.size, 0), cell.size != ABSENT


@kernel
def _follow_items(cells: Array, lists: Array, offsets: Array, items: Array) -> None:
    for row in range(len(lists)):
        item = cells[lists[row]].value
        for place in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            items[place], item = item, cells[item].previous


def required(of: Type) -> Type:
    """Of an OPTIONAL, the branch that is not null. Any other type stays as it is."""
    return max(of.parts.values(), key=lambda part: part.kind != NULL) if of.kind == OPTIONAL else of


def struct(fields: Mapping[str, pl.Series], present: Array) -> pl.Series:
    """A record without fields says only that it is there, so it becomes true."""
    records = pl.DataFrame(fields).to_struct() if fields else pl.Series(present)
    return records if present.all() else records.zip_with(pl.Series(present), nulls(len(present), records.dtype))


def as_map(entries: pl.Series) -> pl.Series:
    """From lists of records that each have a key and a value."""
    entry = cast(pl.List, entries.dtype).inner
    if isinstance(entry, pl.Struct):
        return entries.cast(pl.Map(*(field.dtype for field in entry.fields)))
    untyped = pl.List(pl.Struct({"key": pl.String, "value": pl.Null}))  # The entries lie too deep to have a type.
    return as_map(entries.list.head(0).cast(untyped))


def either(columns: list[pl.Series]) -> pl.Series:
    """For each row, the first value that is not null. Records are merged by field; other mixed types become text."""
    columns = [column for column in columns if column.dtype != pl.Null] or columns[:1]
    if len(columns) > 1 and all(isinstance(column.dtype, pl.Struct) for column in columns):
        fields: dict[str, list[pl.Series]] = {}
        for column in columns:
            for field in column.struct.unnest():
                fields.setdefault(field.name, []).append(field)
        present = np.any([column.is_not_null().to_numpy() for column in columns], axis=0)
        return struct({name: either(found) for name, found in fields.items()}, present)
    return coalesce(columns if len({column.dtype for column in columns}) == 1 else list(map(texts_of, columns)))


def texts_of(column: pl.Series) -> pl.Series:
    """Values of any type as they would be in a column of JSON."""
    if column.dtype.is_integer() or column.dtype in (pl.String, pl.Boolean, pl.Null):
        return column.cast(pl.String)
    try:
        values = column.to_list()
    except ValueError, OverflowError, pl.exceptions.PanicException:  # A date beyond Python's years must spoil no other.
        values = [to_python(column[row : row + 1])[0] for row in range(len(column))]
    return pl.Series(column.name, map(python_text, values), pl.String)


def decimal_text(unscaled: bytes, scale: int) -> str:
    """The digits of a decimal number that is stored as a big-endian integer."""
    if abs(scale) > _MAX_SCALE:
        raise ValueError(f"its scale is beyond {_MAX_SCALE}")
    return format(Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}"), "f")
