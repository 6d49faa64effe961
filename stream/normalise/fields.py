"""Reads each field from its column or its SQL expression, and rejects the rows in which it cannot be read."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection

import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.stream.formats.batch import coalesce
from nextwatch.stream.normalise import values
from nextwatch.stream.normalise.columns import Columns
from nextwatch.stream.normalise.mapping import FieldMap, SqlExpression
from nextwatch.stream.normalise.readers import Readers
from nextwatch.stream.normalise.validation import Validation
from nextwatch.stream.schema import ACCEPTED
from nextwatch.stream.settings import InputSettings

IDS = ("user_id", "item_id", "request_id", "merge_from")
# A nested value in any other field counts as absent: the source means something else by that name than we do.
_NEVER_NESTED = ("type", "ts", *IDS, "watched", "watch_seconds", "available", "forget")
_LARGEST = 1e30  # Features are single precision.

log = logging.getLogger(__name__)


class FieldReader:
    """Reads the fields of one source's events, each as a column of the field's own type.

    `kinds` has the kind of each field, and `mapping` the SQL of those that the source maps. An unreadable value of an
    `optional` field counts as absent. `dimensions` has the length of those vectors for which one is set.
    """

    def __init__(
        self,
        name: str,
        settings: InputSettings,
        kinds: dict[str, str],
        optional: Collection[str],
        dimensions: dict[str, int],
        mapping: FieldMap,
        catalogue: bool,
        live: bool,
    ) -> None:
        self._name, self._limits, self._kinds, self._mapping = name, settings, kinds, mapping
        self._catalogue, self._live, self.readers = catalogue, live, Readers(settings, live)
        self._optional, self._warned = optional, set[str]()
        self._dimensions, self._lengths = dimensions, defaultdict[str, Counter[int]](Counter)

    def condition(self, sql: SqlExpression, columns: Columns, checks: Validation) -> pl.Series:
        return coalesce([values.read_flag(part) for part in self.evaluate(sql, "flag", columns, checks)])

    def read(self, field: str, columns: Columns, checks: Validation) -> pl.Series | None:
        """None if the input does not have the field."""
        if field not in self._kinds:
            return None
        kind, sql = self._kinds[field], self._mapping.get(field)
        # A map may be meant for the events only. So a catalogue that lacks its inputs keeps its own column.
        inputs = [columns.get(path) for path in sql.paths] if sql and self._catalogue else []
        own = columns.get(field) if sql is None or inputs else None
        if sql is None or (checks.batch.keys is None and any(column is None for column in inputs)):
            return None if own is None else self._read(field, kind, own, checks)
        parts = self.evaluate(sql, kind, columns, checks)
        if own is not None:  # A row that has none of the map's inputs keeps its own value.
            given = [column.is_not_null() for column in inputs if column is not None]
            unmapped = pl.select(own.is_not_null() & ~pl.any_horizontal(given or [False])).to_series()
            parts = [values.where(unmapped, own), *(values.where(~unmapped, part) for part in parts)]
        return coalesce([self._read(field, kind, part, checks) for part in parts])

    def evaluate(self, sql: SqlExpression, kind: str, columns: Columns, checks: Validation) -> list[pl.Series]:
        """The parts of the expression's `Result`. The rows on which it fails are rejected."""
        result = sql.evaluate(columns, kind in ("id", "category", "text", "list"), self.readers)
        for column, wanted, mask in result.unreadable:
            self._reject_unreadable(column, wanted, mask, checks)
        checks.reject_each(result.failures)
        return result.parts

    def _read(self, field: str, kind: str, column: pl.Series, checks: Validation) -> pl.Series:
        column, reader = column.alias(field), self.readers.by_kind[kind]
        if field != "watch_seconds" and column.dtype.is_float():
            column = column.fill_nan(None)  # how numpy and pandas write "absent"
        read = reader.read(column)
        if field in self._optional:
            read = values.where(read.abs() <= _LARGEST, read)
            if values.unreadable(column, read) is not None:
                self._warn_once(field, "is ignored where it is not a number")
            return read
        if (lost := values.unreadable(column, read)) is not None:
            if field not in _NEVER_NESTED and kind != "vector" and (nested := lost & values.is_nested(column)).any():
                lost &= ~nested
                self._warn_once(field, "is ignored where it is a record or a list; map a part of it")
            self._reject_unreadable(column, kind, lost, checks)
        if kind == "vector":
            self._check_lengths(field, read.list.len().fill_null(0), checks)
        if kind != "number":
            return read
        if field == "watch_seconds":
            wrong = ~read.is_between(0, self._limits.max_watch_time)
            checks.reject(wrong, "watch_seconds is not between 0 and input.max_watch_time", read)
            if column.dtype == pl.String:
                checks.reject(column.is_in(["true", "false"]), f"{field} {reader.complaint}", column)
        else:
            read = read.fill_nan(None)
            wrong = read.abs() > _LARGEST
            checks.reject(wrong, f"{field} is too large", read)
        return values.where(~wrong, read) if wrong.any() else read

    def _check_lengths(self, field: str, lengths: pl.Series, checks: Validation) -> None:
        """A vector must have its dimension. If none is set, that is the commonest length so far, unless live."""
        setting, given, seen = f"features.{field}.dimension", lengths > 0, self._lengths[field]
        seen.update(lengths.filter(given & pl.Series(checks.fates == ACCEPTED)).to_list())
        if wanted := self._dimensions.get(field):
            checks.reject(given & (lengths != wanted), f"the length of {field} is not {setting}, {wanted}", lengths)
        elif len(seen) > 1 and self._live:
            self._warn_once(field, f"comes in several lengths, of which each is learned apart; set {setting}")
        elif len(seen) > 1:
            usual = seen.most_common(1)[0][0]
            checks.reject(given & (lengths != usual), f"the length of {field} is not the usual {usual}", lengths)

    def _warn_once(self, field: str, complaint: str) -> None:
        if field not in self._warned:
            self._warned.add(field)
            log.warning("%s: %s %s", self._name, field, complaint)

    def _reject_unreadable(self, column: pl.Series, kind: str, lost: pl.Series, checks: Validation) -> None:
        """Reject the rows that `lost` marks.

        If more than an odd row of a file is ambiguous, the whole file is refused, as one setting then reads all of it.
        """
        reader = self.readers.times if kind == "time" else self.readers.numbers if kind == "number" else None
        ambiguity = reader and reader.ambiguity(column)
        if ambiguity and (rows := lost & ambiguity.rows.fill_null(False)).any():
            found = column.filter(rows & pl.Series((checks.fates == 0) & ~checks.is_forget))
            usual = 2 * ambiguity.rows.sum() > ambiguity.peers and not values.is_lone(len(found), len(column))
            if usual and len(found) and not self._live:
                raise InputError(f"{values.read_text(found)[0]!r} in {column.name} is ambiguous: {ambiguity.advice}")
            checks.reject(rows, f"{column.name} is ambiguous: {ambiguity.advice}", column)
        checks.reject(lost, f"{column.name} {self.readers.by_kind[kind].complaint}", column)
