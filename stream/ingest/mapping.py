"""Finds columns by name or path, and evaluates the SQL of `--map` and `where` over columns that may all be text."""

import itertools
import json
import re
from collections.abc import Callable, Iterable

import polars as pl

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.stream.ingest.values import is_textual, nulls_like, read_flag, unreadable

_STRING_OR_PATH = re.compile(r"""'(?:[^']|'')*'|"[^"]*"|(?P<path>(?<![\w.])[^\W\d]\w*(?:\.[^\W\d]\w*)+)""")
_MAX_TRIES = 256


def plain(name: str) -> str:
    """`User ID`, `user-id` and `userId` are all `user_id`."""
    return re.sub(r"[\W_]+", "", name).lower()


class Columns:
    def __init__(self, frame: pl.DataFrame) -> None:
        self.height, self.series = frame.height, frame.to_dict()
        self._by_plain: dict[str, list[str]] = {}
        for name in self.series:
            self._by_plain.setdefault(plain(name), []).append(name)

    def get(self, path: str) -> pl.Series | None:
        if path in self.series:
            return self.series[path]
        if names := self._by_plain.get(plain(path)):
            if len(names) > 1:
                raise InputError(f"the columns {names[0]!r} and {names[1]!r} could both be {path}; choose with --map")
            return self.series[names[0]]
        parent, _, name = path.rpartition(".")
        outer = self.get(parent) if parent else None
        if outer is None:
            return None
        if isinstance(outer.dtype, pl.Struct):
            return outer.struct.field(name) if name in outer.struct.fields else None
        return outer.cast(pl.String).str.json_path_match(f"$[{json.dumps(name)}]") if is_textual(outer) else None


class Formula:
    """A SQL expression over the columns of an input."""

    def __init__(self, sql: str, setting: str) -> None:
        self._sql, self._setting = sql, setting
        quoted = _STRING_OR_PATH.sub(lambda match: f'"{match[0]}"' if match["path"] else match[0], sql)
        try:
            self._expression = pl.sql_expr(quoted)
        except pl.exceptions.PolarsError as error:
            raise ConfigError(f'{setting}: {sql!r} is not a SQL expression ({error}). Quote odd names: "a b"') from None
        self.paths = list(dict.fromkeys(self._expression.meta.root_names()))
        self.is_column = self._expression.meta.is_column()

    def evaluate(
        self, columns: Columns, textual: bool, numbers: Callable[[pl.Series], pl.Series]
    ) -> tuple[pl.Series, list[tuple[pl.Series, pl.Series]]]:
        """The values, and each input column that held something unreadable, with a mask of where.

        Text has no type of its own, so it is read as whatever the expression accepts: first as text if the
        result is `textual`, and else first as numbers or flags.
        """
        found = {path: columns.get(path) for path in self.paths}
        absent = pl.Series([], dtype=pl.String).extend_constant(None, columns.height)
        inputs = [(absent if column is None else column).alias(path) for path, column in found.items()]
        if self.is_column:
            return inputs[0], []
        failure = None
        choices = itertools.product(*(_readings(column, textual, numbers) for column in inputs))
        for readings in itertools.islice(choices, _MAX_TRIES):
            frame = pl.DataFrame(readings or [absent])
            try:
                values = frame.with_columns(self._expression.alias("\0"))["\0"]
            except pl.exceptions.PolarsError as error:
                failure = failure or error
                continue
            lost = ((raw, unreadable(raw, read)) for raw, read in zip(inputs, readings, strict=True))
            return values, [(raw, mask) for raw, mask in lost if mask is not None]
        raise InputError(f"{self._setting}: cannot compute {self._sql!r}: {str(failure).splitlines()[0]}")


def _readings(column: pl.Series, textual: bool, numbers: Callable[[pl.Series], pl.Series]) -> Iterable[pl.Series]:
    if column.dtype == pl.Boolean:
        return column, column.cast(pl.Float64)
    if column.dtype.is_numeric():
        return column, column.cast(pl.String), read_flag(column)
    if not is_textual(column):
        return (column,)
    text = column.cast(pl.String)
    flags = read_flag(text) if text.str.len_bytes().min() in range(1, 6) else nulls_like(text, pl.Boolean)
    as_numbers = numbers(text).fill_null(flags.cast(pl.Float64))
    fits = [read for read in (as_numbers, flags) if read.count() * 2 >= text.count()]
    misfits = [read for read in (as_numbers, flags) if read.count() * 2 < text.count()]
    return [text, *fits, *misfits] if textual else [*fits, text, *misfits]
