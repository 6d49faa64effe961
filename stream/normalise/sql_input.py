"""An input of a SQL expression: the type that each of its values seems to have, and its casts."""

import functools

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.formats.text import python_text
from nextwatch.stream.normalise.readers import Readers
from nextwatch.stream.normalise.values import is_nested, is_textual, read_flag, read_text, split_list

# Inferred types. A long integer is one that a float cannot hold; a number is any other, such as 1.5 or 007.
ABSENT, INTEGER, LONG, NUMBER, FLAG, TEXT, DATE, TIME, LIST, INTEGER_LIST, NUMBER_LIST, TYPED = range(12)

_NUMERAL = r"^\s*[-+\u2212]?[.,]?[0-9][0-9.,'\s]*([eE][-+]?[0-9]{1,3})?$"
_DATE = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = _DATE + r"[Tt ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)?\s?([Zz]|UTC|[-+][0-9]{2}(:?[0-9]{2})?)?$"
_DTYPES: dict[str, pl.DataType | type[pl.DataType]] = {
    "text": pl.String,
    "json": pl.String,
    "integers": pl.Int128,
    "floats": pl.Float64,
    "flags": pl.Boolean,
    "dates": pl.Date,
    "times": pl.Datetime("us"),
    "zoned_times": pl.Datetime("us", "UTC"),
    "lists": pl.List(pl.String),
    "integer_lists": pl.List(pl.Int128),
    "float_lists": pl.List(pl.Float64),
}


class SqlInput:
    """An input column with its casts to each type, which are made when they are first needed."""

    def __init__(self, column: pl.Series, readers: Readers) -> None:
        if column.dtype == pl.Binary:
            column = read_text(column)
        self.column, self._readers = column.fill_nan(None) if column.dtype.is_float() else column, readers

    def dtype(self, cast: str) -> pl.DataType | type[pl.DataType]:
        return _DTYPES.get(cast, self.column.dtype)

    @functools.cached_property
    def text(self) -> pl.Series:
        return read_text(self.column)

    @functools.cached_property
    def json(self) -> pl.Series:
        return pl.Series(self.column.name, list(map(python_text, self.column.to_list())), pl.String)

    @functools.cached_property
    def flags(self) -> pl.Series:
        return read_flag(self.column)

    @functools.cached_property
    def floats(self) -> pl.Series:
        numbers = self._readers.numbers(self.column)
        return numbers.fill_null(self.flags.cast(pl.Float64)) if numbers.count() < self.column.count() else numbers

    @functools.cached_property
    def integers(self) -> pl.Series:
        """128 bits hold both signed and unsigned ids, and what arithmetic makes of them."""
        if self.column.dtype.is_integer():
            return self.column.cast(pl.Int128)
        return self.text.str.extract(r"^(0|-?[1-9][0-9]{0,37})(?:\.0+)?$").cast(pl.Int128)

    @functools.cached_property
    def times(self) -> pl.Series:
        """In UTC, but with no zone, like SQL's TIMESTAMP."""
        if not is_textual(self.column):
            return self._readers.lone_times(self.column).cast(pl.Datetime("us"))
        distinct = self.text.drop_nulls().unique()  # A date is often the same in every row.
        times = self._readers.lone_times(distinct)
        return self.text.replace_strict(distinct, times, default=None, return_dtype=pl.Int64).cast(pl.Datetime("us"))

    @functools.cached_property
    def zoned_times(self) -> pl.Series:
        return self.times.dt.replace_time_zone("UTC")

    @functools.cached_property
    def dates(self) -> pl.Series:
        return self.times.cast(pl.Date)

    @functools.cached_property
    def lists(self) -> pl.Series:
        return split_list(self.column).cast(pl.List(pl.String), strict=False)

    @functools.cached_property
    def integer_lists(self) -> pl.Series:
        return split_list(self.column).cast(pl.List(pl.Int128), strict=False)

    @functools.cached_property
    def float_lists(self) -> pl.Series:
        return split_list(self.column).cast(pl.List(pl.Float64), strict=False)

    @functools.cached_property
    def types(self) -> Array:
        """The inferred type of each value. A typed column gets what the same values would get as JSON."""
        column = self.column
        if not (is_textual(column) or column.dtype.is_numeric() or column.dtype == pl.Boolean):
            inferred = _type_of(column.dtype)
            return np.where(column.is_null().to_numpy() & (inferred != TYPED), np.uint8(ABSENT), np.uint8(inferred))
        types = np.where(column.is_null().to_numpy(), np.uint8(ABSENT), np.uint8(TEXT))
        if self.integers.count() < column.count():
            types[self.flags.is_not_null().to_numpy()] = FLAG
            types[self._matching(_NUMERAL)] = NUMBER
            if len(dates := self._matching(_DATE)):
                types[self._matching(_DATE + "$")], types[self._matching(_TIME)] = DATE, TIME
                types[dates[self.times[dates].is_null().to_numpy()]] = TEXT  # such as 0000-00-00
            if (opened := self.text.str.starts_with("[")).any():
                types[(opened & is_nested(self.text)).arg_true()] = LIST
                types[self._matching(r"^\[-?[0-9][-+0-9.eE, ]*\]$")] = NUMBER_LIST
                types[self._matching(r"^\[-?[0-9]{1,20}(, ?-?[0-9]{1,20})*\]$")] = INTEGER_LIST
        if self.integers.count():
            sizes = self.integers.cast(pl.Float64).abs().to_numpy()
            types[sizes < 2**53], types[sizes >= 2**53] = INTEGER, LONG
        return types

    def _matching(self, pattern: str) -> Array:
        return self.text.str.contains(pattern).arg_true().to_numpy()


def _type_of(dtype: pl.DataType) -> int:
    if isinstance(dtype, pl.List | pl.Array):
        if dtype.inner.is_numeric():
            return INTEGER_LIST if dtype.inner.is_integer() else NUMBER_LIST
        return LIST if dtype.inner in (pl.String, pl.Categorical, pl.Enum, pl.Null) else TYPED
    return TIME if dtype == pl.Datetime else DATE if dtype == pl.Date else TYPED
