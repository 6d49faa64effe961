"""Reads each field from its column or its formula, and rejects the rows in which it cannot be read."""

import logging
from collections.abc import Callable

import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.stream.formats.json_lines import coalesced
from nextwatch.stream.normalise import values
from nextwatch.stream.normalise.columns import Columns
from nextwatch.stream.normalise.mapping import Formula
from nextwatch.stream.normalise.numbers import NumberReader
from nextwatch.stream.normalise.times import TimeReader
from nextwatch.stream.normalise.verdicts import Verdicts
from nextwatch.stream.settings import InputSettings

IDS = ("user_id", "item_id", "request_id")
# A record in any other field means something else than we do by its name, so it counts as absent.
_NEVER_NESTED = ("type", "ts", *IDS, "watched", "watch_seconds", "available", "forget")
_EXPECTED = {
    "id": "is not an id, which is text or a number with all its digits",
    "category": "is not text or a number with all its digits",
    "text": "is not text",
    "list": "is not a list",
    "number": "is not a number",
    "flag": "is not true or false",
    "time": "is not ISO 8601, an epoch time with all its digits, or in input.time_format",
}
_LARGEST = 1e30  # Features are single precision.

log = logging.getLogger(__name__)


class FieldReader:
    def __init__(
        self,
        name: str,
        settings: InputSettings,
        kinds: dict[str, str],
        formulas: dict[str, Formula],
        catalogue: bool,
        live: bool,
    ) -> None:
        self._name, self._limits, self._kinds, self._formulas = name, settings, kinds, formulas
        self._catalogue, self._live = catalogue, live
        self._numbers = NumberReader(settings.decimal or ("." if live else None))
        self._times = TimeReader(settings, live)
        self._readers: dict[str, Callable[[pl.Series], pl.Series]] = {
            "id": values.read_id,
            "category": values.read_category,
            "text": values.read_query,
            "list": values.read_list,
            "flag": values.read_flag,
            "number": self._numbers,
            "time": self._times,
        }
        self._seen_nested: set[str] = set()

    @property
    def from_json(self) -> bool:
        return self._numbers.from_json

    @from_json.setter
    def from_json(self, from_json: bool) -> None:
        self._numbers.from_json = from_json

    def condition(self, formula: Formula, columns: Columns, verdicts: Verdicts) -> pl.Series:
        return coalesced([values.read_flag(part) for part in self._evaluate(formula, "flag", columns, verdicts)])

    def read(self, field: str, columns: Columns, verdicts: Verdicts) -> pl.Series | None:
        """None if the input does not have the field."""
        if field not in self._kinds:
            return None
        kind, formula = self._kinds[field], self._formulas.get(field)
        if formula is None:
            own = columns.get(field)
            return None if own is None else self._read(field, kind, own, verdicts)
        own, unmapped = None, None
        if self._catalogue and formula.paths:  # The map may be meant for the events, and not for this input.
            own, inputs = columns.get(field), [columns.get(path) for path in formula.paths]
            if not self._numbers.from_json and any(column is None for column in inputs):
                return None if own is None else self._read(field, kind, own, verdicts)
            if own is not None:
                given = [column.is_not_null() for column in inputs if column is not None]
                unmapped = pl.select(own.is_not_null() & ~pl.any_horizontal(given or [False])).to_series()
        parts = self._evaluate(formula, kind, columns, verdicts)
        if own is not None and unmapped is not None:
            parts = [values.where(unmapped, own), *(values.where(~unmapped, part) for part in parts)]
        return coalesced([self._read(field, kind, part, verdicts) for part in parts])

    def _evaluate(self, formula: Formula, kind: str, columns: Columns, verdicts: Verdicts) -> list[pl.Series]:
        result = formula.evaluate(columns, kind in ("id", "category", "text", "list"), self._numbers)
        for column, mask in result.unreadable:
            self._reject_unreadable(column, "number", mask, verdicts)
        verdicts.reject_each(result.failures)
        return result.parts

    def _read(self, field: str, kind: str, column: pl.Series, verdicts: Verdicts) -> pl.Series:
        column = column.alias(field)
        if field != "watch_seconds" and column.dtype.is_float():
            column = column.fill_nan(None)  # how numpy and pandas write "absent"
        read = self._readers[kind](column)
        if (lost := values.unreadable(column, read)) is not None:
            if field not in _NEVER_NESTED and (nested := lost & values.is_nested(column)).any():
                lost &= ~nested
                if field not in self._seen_nested:
                    self._seen_nested.add(field)
                    log.warning("%s: %s is ignored where it is a record or a list; map a part of it", self._name, field)
            self._reject_unreadable(column, kind, lost, verdicts)
        if kind != "number":
            return read
        if field == "watch_seconds":
            wrong = ~read.is_between(0, self._limits.max_watch_time)
            verdicts.reject(wrong, "watch_seconds is not between 0 and input.max_watch_time", read)
            if column.dtype == pl.String:
                verdicts.reject(column.is_in(["true", "false"]), f"{field} {_EXPECTED[kind]}", column)
        else:
            read = read.fill_nan(None)
            wrong = read.abs() > _LARGEST
            verdicts.reject(wrong, f"{field} is too large", read)
        return values.where(~wrong, read) if wrong.any() else read

    def _reject_unreadable(self, column: pl.Series, kind: str, lost: pl.Series, verdicts: Verdicts) -> None:
        """Refuse the whole input if it is ambiguous in more than an odd row, as a setting then reads all of it."""
        reader = self._times if kind == "time" else self._numbers if kind == "number" else None
        ambiguity = reader and reader.ambiguity(column)
        if ambiguity and (rows := lost & ambiguity.rows.fill_null(False)).any():
            found = column.filter(rows & pl.Series((verdicts.fates == 0) & ~verdicts.forgetting))
            usual = 2 * ambiguity.rows.sum() > ambiguity.peers and not values.is_lone(len(found), len(column))
            if usual and len(found) and not self._live:
                raise InputError(f"{values.read_text(found)[0]!r} in {column.name} is ambiguous: {ambiguity.advice}")
            verdicts.reject(rows, f"{column.name} is ambiguous: {ambiguity.advice}", column)
        verdicts.reject(lost, f"{column.name} {_EXPECTED[kind]}", column)
