"""Evaluates the SQL of `--map` and `where`, so that a row's result depends on that row alone, whatever its format.

Text has no type of its own, and a column's type is an accident of its format. So a type is inferred for each single
value, and the rows whose inputs have the same inferred types are computed together. If the SQL does not accept those
types, other casts are tried in turn.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import coalesce, nulls
from nextwatch.stream.normalise import sql_text
from nextwatch.stream.normalise.columns import Columns
from nextwatch.stream.normalise.readers import Readers
from nextwatch.stream.normalise.sql_input import (
    ABSENT,
    DATE,
    FLAG,
    INTEGER,
    INTEGER_LIST,
    LIST,
    LONG,
    NUMBER,
    NUMBER_LIST,
    TEXT,
    TIME,
    TYPED,
    SqlInput,
)
from nextwatch.stream.normalise.sql_text import ZEROS
from nextwatch.stream.normalise.values import nulls_like, unreadable, where

_ACROSS_ROWS = re.compile(r"(?i)\b(over|min|max|sum|avg|count|median|first|last|stddev|variance|array_agg)\s*\(")
# These take a value of any type, and would write a time otherwise than the input has it.
_JOINS_TEXT = re.compile(r"(?i)\|\||\bconcat\w*\s*\(|(\bas\s|::)\s*(varchar|text|string|char)")
_TAKES_TIMES = re.compile(
    r"(?i)\b(interval|date|timestamp\w*)\b"
    r"|\b(date|day|week|year|month|quarter|hour|minute|second|extract|strftime)\w*\s*\("
)
_TAKES_LISTS = re.compile(r"(?i)\[|\b(array_\w+|cardinality|any|all)\s*\(")
_LIST_CASTS = {LIST: "lists", INTEGER_LIST: "integer_lists", NUMBER_LIST: "float_lists"}
_FAMILIES = {TEXT: "text", DATE: "time", TIME: "time"} | dict.fromkeys((INTEGER, LONG, NUMBER, FLAG), "number")
_MAX_TRIES = 3**7
_MAX_FAILURES = 1000  # A file is refused if the SQL fails on so many rows before it has worked on one.
_FAILURES = (pl.exceptions.PolarsError, pl.exceptions.PanicException)

Types = tuple[int, ...]  # one for each input
FieldMap = dict[str, "SqlExpression"]  # by the field that each computes


@dataclass
class Result:
    """The values of an expression. Each series has one value for each row of the input."""

    parts: list[pl.Series] = field(default_factory=list)  # one for each type of result; null in the others' rows
    # Inputs, with the kind of value that each had to be, and where it is not.
    unreadable: list[tuple[pl.Series, str, pl.Series]] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)  # by row


class SqlExpression:
    """A SQL expression over the columns in `paths`. With `live`, a failure rejects rows but never the whole input."""

    def __init__(self, sql: str, setting: str, live: bool = False) -> None:
        self._failure, self._may_refuse = f"{setting}: cannot compute {sql!r}", not live
        if across := _ACROSS_ROWS.search(sql_text.unquoted(sql)):
            raise ConfigError(f"{setting}: {sql!r} must depend on one event alone, so it cannot use {across[1]}")
        quoted, parts = sql_text.extract_times(sql_text.quote_names(sql))
        exact = sql_text.dividing_exactly(quoted)
        try:
            self._expression, self._exact = pl.sql_expr(sql_text.dividing_by_columns(quoted)), pl.sql_expr(exact)
        except pl.exceptions.PolarsError as error:
            if not sql.strip().isidentifier():
                advice = 'Quote odd names: "a b"'
                raise ConfigError(f"{setting}: {sql!r} is not a SQL expression ({error}). {advice}") from None
            self._expression = self._exact = pl.col(sql.strip())  # a word of SQL, such as `end` or `group`
        self._parts = {name: (part, SqlExpression(part.sql, setting, live)) for name, part in parts.items()}
        self._inputs = list(dict.fromkeys(self._exact.meta.root_names()))
        inner = (path for _, expression in self._parts.values() for path in expression.paths)
        self.paths: list[str] = list(dict.fromkeys([*(name for name in self._inputs if name not in parts), *inner]))
        self.is_column, self._divides = self._expression.meta.is_column(), exact != quoted
        self._guesses_format = "strptime" in str(self._expression)
        words = sql_text.unquoted(quoted)
        self._joins_text = bool(_JOINS_TEXT.search(words))
        self._compares = bool(parts or re.search("[<>]", words.replace("<>", "!=")))
        self._takes_times, self._takes_lists = bool(_TAKES_TIMES.search(words)), bool(_TAKES_LISTS.search(words))
        # Polars would compare text with TRUE as text, so a `yes` in a clause with such a word must be a flag first.
        clauses = re.split(r"(?i)\b(?:and|or|when|then|else)\b", sql_text.without_strings(quoted))
        logic = " ".join(clause for clause in clauses if re.search(r"(?i)\b(true|false)\b|^\W*not\b", clause))
        self._flags = {path for path in self._inputs if re.search(rf"(?<!\w){re.escape(path)}(?!\w)", logic)}
        self._equated = sql_text.equated(quoted)
        self._plans: dict[tuple[object, ...], tuple[str, ...] | str] = {}

    def evaluate(self, columns: Columns, textual: bool, readers: Readers) -> Result:
        """If the result is to be `textual`, an input such as 1.50 or 007 stays text wherever the SQL allows."""
        result = Result()
        found = [self._input(name, columns, readers, result).alias(name) for name in self._inputs]
        if self.is_column:
            return Result(found)
        inputs = [SqlInput(column, readers) for column in found]
        pieces: dict[pl.DataType, list[tuple[Array, pl.Series]]] = {}
        complaint = None
        for rows, types in self._groups(inputs, columns.height):
            plan = self._plan(inputs, types, textual)
            if isinstance(plan, str):
                complaint = plan
                result.failures |= dict.fromkeys(rows.tolist(), plan)
                continue
            casts = [getattr(one, cast) for one, cast in zip(inputs, plan, strict=True)]
            frame = pl.DataFrame([*casts, pl.Series(ZEROS, np.zeros(columns.height))])
            for one, read, inferred in zip(inputs, casts, types, strict=True):
                if inferred != ABSENT and (lost := unreadable(one.column, read)) is not None:
                    kind = "time" if read.dtype.is_temporal() else "list" if read.dtype.is_nested() else "number"
                    result.unreadable.append((one.column, kind, lost & pl.Series(np.isin(np.arange(len(lost)), rows))))
            for done, values in self._compute(frame, rows, LONG in types and self._divides, result.failures):
                pieces.setdefault(values.dtype, []).append((done, values))
        if self._may_refuse and complaint:
            raise InputError(complaint)
        result.parts = [_in_place(typed, columns.height) for typed in pieces.values()] or [nulls(columns.height)]
        return result

    def _input(self, name: str, columns: Columns, readers: Readers, result: Result) -> pl.Series:
        """A column, or the values of a subexpression, whose failures are added to `result`."""
        if name not in self._parts:
            return nulls(columns.height) if (column := columns.get(name)) is None else column
        part, expression = self._parts[name]
        inner = expression.evaluate(columns, False, readers)
        result.failures |= inner.failures
        result.unreadable += inner.unreadable
        if not part.is_cast:
            return coalesce(inner.parts)
        times = []
        for values in (values.alias(part.sql.strip().strip('"')) for values in inner.parts):
            times.append(readers.times(values))
            if not part.lenient and (lost := unreadable(values, times[-1])) is not None:
                result.unreadable.append((values, "time", lost))
        return coalesce(times).cast(pl.Datetime("us"))

    def _groups(self, inputs: list[SqlInput], height: int) -> Iterator[tuple[Array, Types]]:
        keys = [one.types for one in inputs]
        if self._guesses_format:  # Polars would read all dates in the format of the first.
            keys += [one.text.str.replace_all(r"\d", "0").rank("dense").fill_null(0).to_numpy() for one in inputs]
        groups = [np.arange(height)] if height else []
        if varying := {str(n): key for n, key in enumerate(keys) if (key != key[:1]).any()}:
            lists = pl.DataFrame(varying).with_row_index().group_by(*varying, maintain_order=True).agg("index")
            groups = [rows.to_numpy() for rows in lists["index"]]
        return ((rows, tuple(int(one.types[rows[0]]) for one in inputs)) for rows in groups)

    def _plan(self, inputs: list[SqlInput], types: Types, textual: bool) -> tuple[str, ...] | str:
        """The first casts of the inputs that the SQL accepts, one for each input, or else an error message."""
        key = (*types, textual, *(one.column.dtype for one in inputs))
        if key not in self._plans:
            options = [self._casts(one.column, n, types, textual) for one, n in zip(inputs, types, strict=True)]
            # Of two ids that are compared, such as 12 and "a7", one may look like a number or a date.
            families = {name: _FAMILIES.get(n) for name, n in zip(self._inputs, types, strict=True)}
            mixed = {name for pair in self._equated if len({*map(families.get, pair)} - {None}) > 1 for name in pair}
            options = [("text", *casts) if x in mixed else casts for x, casts in zip(families, options, strict=True)]
            for plan in itertools.islice(itertools.product(*options), _MAX_TRIES):
                schema = {one.column.name: one.dtype(cast) for one, cast in zip(inputs, plan, strict=True)}
                one_null_row = pl.DataFrame(schema=schema | {ZEROS: pl.Float64}).clear(1)
                try:
                    one_null_row.with_columns(self._expression.alias("\0"))
                except _FAILURES as error:
                    self._plans.setdefault(key, self._complaint(error))
                else:
                    self._plans[key] = plan
                    break
        return self._plans[key]

    def _casts(self, column: pl.Series, inferred: int, types: Types, textual: bool) -> tuple[str, ...]:
        """The casts to try for one input, in order of preference. Each is the name of an attribute of `SqlInput`."""
        if inferred == TYPED:
            return ("column",) if column.dtype.is_nested() else ("column", "text")
        if inferred in (DATE, TIME):
            times = ("dates", "times") if inferred == DATE else ("times", "zoned_times")
            return ("text", *times) if self._joins_text or (textual and not self._compares) else (*times, "text")
        if inferred in _LIST_CASTS and (self._takes_lists or column.dtype.is_nested()):
            as_text = "json" if column.dtype.is_nested() else "text"
            return *dict.fromkeys([_LIST_CASTS[inferred], *_LIST_CASTS.values()]), as_text
        casts = self._scalar_casts(column.name, inferred, types, textual)
        if inferred == ABSENT and not {DATE, TIME}.isdisjoint(types):
            casts = ("text", "times", *casts) if textual or self._joins_text else ("times", *casts)
        last = ["times"] * self._takes_times + ["lists", "float_lists"] * self._takes_lists
        return tuple(dict.fromkeys([*casts, *last]))

    def _scalar_casts(self, path: str, inferred: int, types: Types, textual: bool) -> tuple[str, ...]:
        whole = "floats" if self._divides and LONG not in types else "integers"
        number = whole if inferred in (ABSENT, INTEGER, LONG) else "floats"
        if path in self._flags and inferred in (ABSENT, FLAG):
            return "flags", number, "text"
        is_text = inferred not in (ABSENT, INTEGER, LONG, NUMBER)
        if is_text or (textual and inferred in (ABSENT, NUMBER) and path not in self._flags):
            return "text", number, "flags"
        usual = number, "text", "flags"
        return usual if number == "integers" or inferred == NUMBER else (*usual, "integers")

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


def _in_place(pieces: list[tuple[Array, pl.Series]], height: int) -> pl.Series:
    """Scatter the values of groups of rows into one column, which is null in all other rows."""
    if len(pieces) == 1 and len(pieces[0][0]) == height:
        return pieces[0][1]
    rows, values = np.concatenate([rows for rows, _ in pieces]), pl.concat([values for _, values in pieces])
    places = np.full(height, len(rows))
    places[rows] = np.arange(len(rows))
    return values.extend(nulls_like(values.head(1), values.dtype)).gather(places)
