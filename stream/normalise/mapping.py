"""Evaluates the SQL of `--map` and `where`, so that a row's result depends on that row alone, whatever its format.

Text has no type of its own, and a column's type is an accident of its format. So a type is inferred for each single
value, and the rows whose inputs have the same inferred types are computed together. If the SQL does not accept those
types, other casts are tried in turn.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import nulls
from nextwatch.stream.normalise.columns import Columns
from nextwatch.stream.normalise.values import is_textual, nulls_like, read_flag, read_text, unreadable, where

_QUOTED = r"""'(?:[^']|'')*'|"[^"]*\""""
_PATH = re.compile(rf"{_QUOTED}|(?P<path>(?<![\w.])[^\W\d]\w*(?:\.[^\W\d]\w*)+)")
_DIVISION = re.compile(rf"{_QUOTED}|//|/\*.*?\*/|(?P<slash>/)")
_DIVISOR = re.compile(rf"{_QUOTED}|//|/\s*(?P<by>[0-9.]+(?:[eE][-+]?[0-9]+)?|\([-+*0-9.\s]+\))")
_ACROSS_ROWS = re.compile(r"(?i)\b(over|min|max|sum|avg|count|median|first|last|stddev|variance|array_agg)\s*\(")
_NUMERAL = r"^\s*[-+\u2212]?[.,]?[0-9][0-9.,'\s]*([eE][-+]?[0-9]+)?$"
_ZEROS = "(zeros)"  # the name of a column that no input has
_MAX_TRIES = 3**7
_MAX_FAILURES = 1000  # A file is refused if the SQL fails on so many rows before it has worked on one.
_FAILURES = (pl.exceptions.PolarsError, pl.exceptions.PanicException)

# Inferred types. A long integer is one that a float cannot hold; a number is any other, such as 1.5 or 007.
_ABSENT, _INTEGER, _LONG, _NUMBER, _FLAG, _TEXT, _TYPED = range(7)

Types = tuple[int, ...]  # one for each input
FieldMap = dict[str, "SqlExpression"]  # by the field that each computes


@dataclass
class Result:
    """The values of an expression. Each series has one value for each row of the input."""

    parts: list[pl.Series] = field(default_factory=list)  # one for each type of result; null in the others' rows
    unreadable: list[tuple[pl.Series, pl.Series]] = field(default_factory=list)  # inputs, and where they are no number
    failures: dict[int, str] = field(default_factory=dict)  # by row


class SqlExpression:
    """A SQL expression over the columns in `paths`. With `live`, a failure rejects rows but never the whole input."""

    def __init__(self, sql: str, setting: str, live: bool = False) -> None:
        self._failure, self._may_refuse = f"{setting}: cannot compute {sql!r}", not live
        if across := _ACROSS_ROWS.search(re.sub(_QUOTED, "", sql)):
            raise ConfigError(f"{setting}: {sql!r} must depend on one event alone, so it cannot use {across[1]}")
        quoted = _PATH.sub(lambda match: f'"{match[0]}"' if match["path"] else match[0], sql)
        # Polars divides integers as floats, but as decimals once one side is a decimal.
        exact = _DIVISION.sub(lambda match: "* 1.000000 /" if match["slash"] else match[0], quoted)
        # It multiplies by the inverse of a constant, so that 49 / 49 is not 1. So constants are made columns.
        usual = _DIVISOR.sub(lambda match: f'/ ({match["by"]} + "{_ZEROS}")' if match["by"] else match[0], quoted)
        try:
            self._expression, self._exact = pl.sql_expr(usual), pl.sql_expr(exact)
        except pl.exceptions.PolarsError as error:
            raise ConfigError(f'{setting}: {sql!r} is not a SQL expression ({error}). Quote odd names: "a b"') from None
        self.paths = list(dict.fromkeys(self._exact.meta.root_names()))
        self.is_column, self._divides = self._expression.meta.is_column(), exact != quoted
        self._guesses_format = "strptime" in str(self._expression)
        # Polars would compare text with TRUE as text, so a `yes` in a clause with such a word must be a flag first.
        clauses = re.split(r"(?i)\b(?:and|or|when|then|else)\b", re.sub(r"'[^']*'", "", sql))
        logic = " ".join(clause for clause in clauses if re.search(r"(?i)\b(true|false)\b|^\W*not\b", clause))
        self._flags = {path for path in self.paths if re.search(rf"(?<!\w){re.escape(path)}(?!\w)", logic)}
        self._plans: dict[tuple[object, ...], tuple[str, ...] | str] = {}

    def evaluate(self, columns: Columns, textual: bool, numbers: Callable[[pl.Series], pl.Series]) -> Result:
        """If the result is to be `textual`, an input such as 1.50 or 007 stays text wherever the SQL allows."""
        absent = nulls(columns.height)
        found = [(absent if (column := columns.get(path)) is None else column).alias(path) for path in self.paths]
        if self.is_column:
            return Result(found)
        inputs, result = [_Input(column, numbers) for column in found], Result()
        pieces: dict[pl.DataType, list[tuple[Array, pl.Series]]] = {}
        complaint = None
        for rows, types in self._groups(inputs, columns.height):
            plan = self._plan(inputs, types, textual)
            if isinstance(plan, str):
                complaint = plan
                result.failures |= dict.fromkeys(rows.tolist(), plan)
                continue
            casts = [getattr(one, cast) for one, cast in zip(inputs, plan, strict=True)]
            frame = pl.DataFrame([*casts, pl.Series(_ZEROS, np.zeros(columns.height))])
            for one, read, inferred in zip(inputs, casts, types, strict=True):
                if inferred != _ABSENT and (lost := unreadable(one.column, read)) is not None:
                    result.unreadable.append((one.column, lost & pl.Series(np.isin(np.arange(len(lost)), rows))))
            for done, values in self._compute(frame, rows, _LONG in types and self._divides, result.failures):
                pieces.setdefault(values.dtype, []).append((done, values))
        if self._may_refuse and complaint:
            raise InputError(complaint)
        result.parts = [_in_place(typed, columns.height) for typed in pieces.values()] or [absent]
        return result

    def _groups(self, inputs: list[_Input], height: int) -> Iterator[tuple[Array, Types]]:
        keys = [one.types for one in inputs]
        if self._guesses_format:  # Polars would read all dates in the format of the first.
            keys += [one.text.str.replace_all(r"\d", "0").rank("dense").fill_null(0).to_numpy() for one in inputs]
        groups = [np.arange(height)] if height else []
        if varying := {str(n): key for n, key in enumerate(keys) if (key != key[:1]).any()}:
            lists = pl.DataFrame(varying).with_row_index().group_by(*varying, maintain_order=True).agg("index")
            groups = [rows.to_numpy() for rows in lists["index"]]
        return ((rows, tuple(int(one.types[rows[0]]) for one in inputs)) for rows in groups)

    def _plan(self, inputs: list[_Input], types: Types, textual: bool) -> tuple[str, ...] | str:
        """The first casts of the inputs that the SQL accepts, one for each input, or else an error message."""
        key = (*types, textual, *(one.column.dtype for one in inputs))
        if key not in self._plans:
            whole = "floats" if self._divides and _LONG not in types else "integers"
            options = [
                self._casts(path, inferred, textual, whole) for path, inferred in zip(self.paths, types, strict=True)
            ]
            for plan in itertools.islice(itertools.product(*options), _MAX_TRIES):
                schema = {one.column.name: one.dtype(cast) for one, cast in zip(inputs, plan, strict=True)}
                one_null_row = pl.DataFrame(schema=schema | {_ZEROS: pl.Float64}).clear(1)
                try:
                    one_null_row.with_columns(self._expression.alias("\0"))
                except _FAILURES as error:
                    self._plans.setdefault(key, self._complaint(error))
                else:
                    self._plans[key] = plan
                    break
        return self._plans[key]

    def _casts(self, path: str, inferred: int, textual: bool, whole: str) -> tuple[str, ...]:
        """The casts to try for one input, in order of preference. Each is the name of an attribute of `_Input`."""
        if inferred == _TYPED:
            return ("column",)
        number = whole if inferred in (_ABSENT, _INTEGER, _LONG) else "floats"
        if path in self._flags and inferred in (_ABSENT, _FLAG):
            return "flags", number, "text"
        if inferred in (_FLAG, _TEXT) or (textual and inferred in (_ABSENT, _NUMBER) and path not in self._flags):
            return "text", number, "flags"
        usual = number, "text", "flags"
        return usual if number == "integers" or inferred == _NUMBER else (*usual, "integers")

    def _compute(
        self, frame: pl.DataFrame, rows: Array, exact: bool, failures: dict[int, str]
    ) -> Iterator[tuple[Array, pl.Series]]:
        """The rows on which the SQL works, with their values. Those on which it fails are found by halving."""
        try:
            part = frame if len(rows) == len(frame) else frame[rows]
            values = part.with_columns((self._exact if exact else self._expression).alias("\0"))["\0"]
        except _FAILURES as error:
            if len(rows) > 1:
                for some in np.array_split(rows, min(len(rows), 16)):
                    yield from self._compute(frame, some, exact, failures)
            elif exact:  # Only floats can be divided by zero.
                yield from self._compute(frame, rows, False, failures)
            else:
                failures[int(rows[0])] = self._complaint(error)
                if self._may_refuse and len(failures) >= _MAX_FAILURES:
                    raise InputError(self._complaint(error)) from None
            return
        self._may_refuse = False
        if values.dtype.is_decimal():
            whole = values == values.floor()
            yield rows, where(whole, values).cast(pl.Int128)
            values = where(~whole, values).cast(pl.String).cast(pl.Float64)
        yield rows, values

    def _complaint(self, error: BaseException) -> str:
        return f"{self._failure}: {str(error).strip().partition(chr(10))[0]:.200}"


class _Input:
    """An input column with its casts to each type, which are made when they are first needed."""

    def __init__(self, column: pl.Series, numbers: Callable[[pl.Series], pl.Series]) -> None:
        self.column, self._numbers = column.fill_nan(None) if column.dtype.is_float() else column, numbers

    def dtype(self, cast: str) -> pl.DataType | type[pl.DataType]:
        dtypes = {"text": pl.String, "integers": pl.Int128, "floats": pl.Float64, "flags": pl.Boolean}
        return dtypes.get(cast, self.column.dtype)

    @functools.cached_property
    def text(self) -> pl.Series:
        return read_text(self.column)

    @functools.cached_property
    def flags(self) -> pl.Series:
        return read_flag(self.column)

    @functools.cached_property
    def floats(self) -> pl.Series:
        numbers = self._numbers(self.column)
        return numbers.fill_null(self.flags.cast(pl.Float64)) if numbers.count() < self.column.count() else numbers

    @functools.cached_property
    def integers(self) -> pl.Series:
        """128 bits hold both signed and unsigned ids, and what arithmetic makes of them."""
        if self.column.dtype.is_integer():
            return self.column.cast(pl.Int128)
        return self.text.str.extract(r"^(0|-?[1-9][0-9]{0,37})(?:\.0+)?$").cast(pl.Int128)

    @functools.cached_property
    def types(self) -> Array:
        column = self.column
        if not (is_textual(column) or column.dtype.is_numeric() or column.dtype == pl.Boolean):
            return np.full(len(column), _TYPED, np.uint8)
        types = np.where(column.is_null().to_numpy(), np.uint8(_ABSENT), np.uint8(_TEXT))
        if self.integers.count() < column.count():
            types[self.flags.is_not_null().to_numpy()] = _FLAG
            types[self.text.str.contains(_NUMERAL).arg_true()] = _NUMBER
        if self.integers.count():
            sizes = self.integers.cast(pl.Float64).abs().to_numpy()
            types[sizes < 2**53], types[sizes >= 2**53] = _INTEGER, _LONG
        return types


def _in_place(pieces: list[tuple[Array, pl.Series]], height: int) -> pl.Series:
    """Scatter the values of groups of rows into one column, which is null in all other rows."""
    if len(pieces) == 1 and len(pieces[0][0]) == height:
        return pieces[0][1]
    rows, values = np.concatenate([rows for rows, _ in pieces]), pl.concat([values for _, values in pieces])
    places = np.full(height, len(rows))
    places[rows] = np.arange(len(rows))
    return values.extend(nulls_like(values.head(1), values.dtype)).gather(places)
