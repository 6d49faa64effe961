"""What every format is given (`Payloads` and a `Projection`), and what it returns (a `DecodedBatch`)."""

import functools
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.formats.names import canonical

EXCERPT = 4096  # Of an event that is too large, a dead letter keeps this many bytes.


class Payloads:
    """The bytes of many messages in one buffer, so that no message needs a Python object of its own.

    Message `i` ends at `ends[i]`, and one newline separates it from the next. A message may itself hold any bytes,
    newlines included. `ends` has shape [messages].
    """

    def __init__(self, block: bytes, ends: Array) -> None:
        self.block, self.ends = block, ends

    @classmethod
    def of(cls, items: Sequence[bytes]) -> Payloads:
        return cls(b"\n".join([*items, b""]), np.fromiter(map(len, items), np.int64).cumsum() + np.arange(len(items)))

    @classmethod
    def concat(cls, parts: Sequence[Payloads]) -> Payloads:
        starts = np.cumsum([0, *(len(part.block) for part in parts[:-1])])
        ends = [part.ends + start for part, start in zip(parts, starts, strict=True)]
        return cls(b"".join(part.block for part in parts), np.concatenate(ends))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> bytes:
        return self.block[self.ends[row - 1] + 1 if row else 0 : self.ends[row]]

    def sizes(self) -> Array:
        return np.diff(self.ends, prepend=-1) - 1


class Projection:
    """The fields that a format is asked for; it may skip all others. Those in `ids` must be text or numbers."""

    def __init__(self, fields: Iterable[str], ids: Collection[str] = ()) -> None:
        self.fields, self.ids = list(dict.fromkeys(fields)), ids
        self._canonical = set(map(canonical, self.fields))

    def includes(self, name: str) -> bool:
        """Whether one of the fields has this name, in any spelling."""
        return canonical(name) in self._canonical


@dataclass
class DecodedBatch:
    """Rows as a format has decoded them, before their fields are mapped, typed or validated.

    `frame` has a row for each record, even for one that could not be decoded. A column may have any type; a format
    whose fields can vary in type gives text, with nested values written as JSON. Arrays have shape [rows].
    """

    frame: pl.DataFrame
    positions: Array  # each row's line number, row number or offset
    texts: list[bytes] | Payloads | None = None  # each row as it was written, for dead letters
    errors: dict[int, str] = field(default_factory=dict)  # by row: why it could not be decoded
    misaligned: list[int] = field(default_factory=list)  # the rows among those whose cells may be in the wrong columns
    has_field: Callable[[str], Array] | None = None  # If rows can omit a field: which rows have it, even as a null.
    keys: list[str] | None = None  # If there is no header: all the names seen. The next batch may have others.
    decimal_point: bool = False  # The format writes its own numbers with a point, whatever the locale.
    implicit: Collection[str] = ()  # the columns in which a zero may be a value that was never set, as in proto3

    def text_of(self, row: int) -> bytes:
        if self.texts:
            return self.texts[row]
        cells = {column.name: to_python(column[row : row + 1])[0] for column in self.frame}
        return json.dumps(cells, default=str).encode()


def too_large(limit: float) -> str:
    return f"too large: more than input.max_event_size, which is {int(limit)} bytes"


def to_python(values: pl.Series) -> list[Any]:
    try:
        return values.to_list()
    except ValueError, OverflowError, pl.exceptions.PanicException:  # a date beyond Python's years
        return values.to_physical().to_list()


def nulls(size: int, dtype: pl.DataType | type[pl.DataType] = pl.String) -> pl.Series:
    return _null(dtype).new_from_index(0, size)


@functools.lru_cache(256)
def _null(dtype: pl.DataType | type[pl.DataType]) -> pl.Series:
    """Kept, because making a series costs more than most work on a small one."""
    return pl.Series("", [], dtype).extend_constant(None, 1)


def coalesce(columns: list[pl.Series]) -> pl.Series:
    """For each row, the first value among the columns that is not null."""
    return functools.reduce(lambda first, second: first.zip_with(first.is_not_null(), second), columns)
