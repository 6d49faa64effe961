"""Turns decoded rows into clean events, which have one column of one type for each field.

Besides the fields, a clean frame has `_source`, `_position`, `_catalogue` and `_fate`. If it has rejected rows,
`_problem` says why and `_raw` holds them as they came. `type` is an index into TYPES; times are microseconds.
A rejected row keeps the fields that could be read.
"""

import time
from collections.abc import Collection

import numpy as np
import polars as pl

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.jit import Array
from nextwatch.core.settings import micros
from nextwatch.stream.formats.batch import DecodedBatch, Projection, nulls
from nextwatch.stream.formats.names import Spellings, canonical
from nextwatch.stream.normalise import values
from nextwatch.stream.normalise.columns import Columns
from nextwatch.stream.normalise.explode import INDEX, explode, stages
from nextwatch.stream.normalise.fields import IDS, FieldReader
from nextwatch.stream.normalise.mapping import SqlExpression
from nextwatch.stream.normalise.mapping_check import MappingCheck
from nextwatch.stream.normalise.validation import Validation
from nextwatch.stream.schema import ACTION, FILTERED, IMPRESSION, ITEM, SEARCH, TYPES, USER, WATCH, Schema
from nextwatch.stream.settings import SourceSettings, StreamSettings

_NEEDED_BY = {
    "user_id": [IMPRESSION, WATCH, ACTION, SEARCH, USER],
    "item_id": [IMPRESSION, WATCH, ACTION, ITEM],
    "action": [ACTION],
    "query": [SEARCH],
}


class Normaliser:
    """Applies one source's rules (`explode`, `where` and `map`) to its rows, and types and validates each field.

    It is the same for every format. `projection` tells the format which fields it needs. If `only` is a type of event,
    the source is a catalogue of that type. A `live` source, such as a topic, is never refused as a whole, and each of
    its rows is read without regard to any other.
    """

    def __init__(
        self, settings: StreamSettings, name: str, source: SourceSettings, only: int | None = None, live: bool = False
    ) -> None:
        self.name, self._only, self._live, self._limits = name, only, live, settings.input
        table = next((f"sources.{key}" for key, rules in settings.sources.items() if rules is source), None)
        self.source, self._table, self.label = source, table, f"{name} ({table})" if table else name
        schema, prefix = Schema(settings), f"{table}." if table else ""
        self._kinds = schema.kinds | dict.fromkeys(IDS, "id")
        self.catalogue = source.catalogue or only is not None
        maps = settings.map | source.map
        keys = {field: f"{prefix}map.{field}" if table and field in source.map else f"--map {field}" for field in maps}
        if unknown := maps.keys() - self._kinds.keys():
            field = min(unknown)
            raise ConfigError(f"{keys[field]}: {field!r} is not a field; the fields are {', '.join(self._kinds)}")
        self._mapping = {field: SqlExpression(sql, keys[field], live) for field, sql in maps.items()}
        self._where = SqlExpression(source.where, f"{prefix}where", live) if source.where else None
        self._stages = stages(source.explode, self._origin, f"{prefix}explode", live)
        if only is not None:  # A catalogue's own `type` column is about its items.
            unused = ("type", "forget") if only == ITEM else ("type",)
            self._kinds = {field: kind for field, kind in self._kinds.items() if field not in unused}
        optional = schema.optional - maps.keys()  # A field that the user has mapped is surely meant.
        self._fields = FieldReader(
            self.label, settings.input, self._kinds, optional, schema.dimensions, self._mapping, self.catalogue, live
        )
        lists = [one for stage in self._stages for one in stage]
        self._made = (
            [*(one.name for one in lists if one.sql), INDEX] if lists else []
        )  # the columns that `explode` adds
        self._all_sql = [*self._mapping.items(), *([("where", self._where)] if self._where else [])]
        self._all_sql += [("explode", one.sql) for one in lists if one.sql]
        exploded = [path for one in lists for path in one.paths]
        inputs = [*exploded, *(path for _, sql in self._all_sql for path in sql.paths)]
        ids = {self._origin(field) for field in IDS} - {*exploded, *self._made}
        self.projection = Projection(_with_roots([*self._kinds, *inputs]), sorted(filter(None, ids)))
        unmapped = [field for field in self._kinds if self.catalogue or field not in maps]
        self.uses = Projection(_with_roots([*unmapped, *inputs])).includes
        # The maps of the whole config may be meant for the events, so a catalogue need not have their inputs.
        own = [sql for field, sql in self._all_sql if field in source.map or field not in maps or not self.catalogue]
        self._mapping_check = MappingCheck(self.label, [*(path for sql in own for path in sql.paths), *exploded])

    def reads_only_watches(self, columns: Collection[str]) -> bool:
        return not (self.catalogue or {"type", "watched"} & {*self._mapping, *map(canonical, [*columns, *self._made])})

    def _origin(self, field: str) -> str | None:
        """The column that a field is copied from, or None if the field is computed."""
        sql = self._mapping.get(field)
        return field if sql is None else sql.paths[0] if sql.is_column else None

    def check_columns(self, names: list[str], optional: Collection[str] = ()) -> None:
        """Refuse a table that lacks a column it needs. The maps of `optional` fields may be meant for another input."""
        have = {canonical(name) for name in [*names, *self._made]}
        found = f"The columns are: {', '.join(names) or 'none'}."

        def lacking(sql: SqlExpression) -> list[str]:
            return [path for path in sql.paths if not {canonical(path), canonical(path.split(".")[0])} & have]

        present = {field for field, sql in self._mapping.items() if not lacking(sql)}
        present |= {field for field in self._kinds if canonical(field) in have}
        if {"user_id", "forget"} <= present and "item_id" not in present:
            return  # a list of users to forget
        for field, sql in self._all_sql:
            if lacking(sql) and field not in optional and (not self.catalogue or field not in self._mapping):
                raise InputError(f"there is no column {lacking(sql)[0]!r}, which {field} is to come from. {found}")
        needed = [] if self.catalogue else ["ts"]
        if self._only is not None:
            needed.append("item_id" if self._only == ITEM else "user_id")
        elif not (self.catalogue or "type" in present) or not {"user_id", "item_id"} & present:
            needed += ["user_id", "item_id"]
        if missing := [field for field in needed if field not in present]:
            advice = " ".join(f"--map {field}=COLUMN" for field in missing)
            raise InputError(f"there is no column for {' or '.join(missing)}. {found} Name yours with {advice}")

    def _check_spellings(self, names: list[str]) -> None:
        """Refuse a table that has two columns for one name, unless one is spelt exactly so."""
        spellings = Spellings(names)
        for name in self.projection.fields:
            if len(found := spellings.of(name)) > 1 and name not in found and name not in self._mapping:
                raise InputError(f"the columns {found[0]!r} and {found[1]!r} could both be {name}; choose with --map")

    def normalise(self, batch: DecodedBatch) -> pl.DataFrame:
        """A frame with one row for each event, which includes those that are rejected or filtered out."""
        self._fields.readers.numbers.point_first = batch.decimal_point
        if batch.has_field is None:
            self._check_spellings(batch.frame.columns)
        columns, checks = self._exploded(batch)
        origins = checks.origins
        forget = self._fields.read("forget", columns, checks)
        checks.is_forget = is_forget = _is_true(forget, len(origins))
        if self._where:
            wanted = _is_true(self._fields.condition(self._where, columns, checks), len(origins))
            checks.fates[~wanted & ~is_forget & (checks.fates == 0)] = FILTERED
        read = {name: forget if name == "forget" else self._fields.read(name, columns, checks) for name in self._kinds}
        fields = {name: column for name, column in read.items() if column is not None}
        kinds = np.where(is_forget, np.uint8(USER), self._types(fields, checks))
        self._drop_unset(fields, kinds, Spellings(batch.implicit))
        self._check(fields, kinds, checks)
        if is_forget.any():
            self._keep_forgets(fields, checks)
        if (action := fields.pop("action", None)) is not None:
            single = pl.select(pl.concat_list(pl.lit(action))).to_series()
            others = fields.get("actions", values.nulls_like(action, single.dtype))
            fields["actions"] = single.zip_with(action.is_not_null(), others)
        fields |= {"type": pl.Series(kinds), "_position": pl.Series(batch.positions[origins])}
        fields.setdefault("ts", nulls(len(origins), pl.Int64))
        if self._live or batch.keys is not None:
            self._mapping_check.observe(columns, checks.fates)
        frame = pl.DataFrame(fields | {"_fate": pl.Series(checks.fates)} | checks.error_columns(self._table))
        return frame.with_columns(_source=pl.lit(self.name, pl.Categorical), _catalogue=self.catalogue)

    def _drop_unset(self, fields: dict[str, pl.Series], kinds: Array, implicit: Spellings) -> None:
        """Where all events share one proto3 message, each has a zero in every field that was meant for another type."""
        for field in ("available", "duration_seconds", "published_at", "age"):
            if field in fields and implicit.of(self._origin(field) or ""):
                column = fields[field]
                is_set = column | pl.Series(kinds == ITEM) if field == "available" else column != 0
                fields[field] = values.where(is_set, column)

    def _keep_forgets(self, fields: dict[str, pl.Series], checks: Validation) -> None:
        """Accept each `forget` that has a user, whatever else is wrong. Without a valid time, it dates from now."""
        kept = pl.Series(checks.accept_forgets(_present(fields, "user_id", len(checks.fates))))
        ts = fields.get("ts", nulls(len(kept), pl.Int64))
        sound = ts.is_between(0, micros(time.time() + self._limits.max_clock_lead)).fill_null(False)
        fields["ts"] = ts.zip_with(sound | ~kept, pl.Series([micros(time.time())]))

    def _exploded(self, batch: DecodedBatch) -> tuple[Columns, Validation]:
        """The columns with one row for each event, and the validation of those events so far."""
        columns, checks = Columns(batch.frame), Validation(batch, np.arange(len(batch.frame)))
        for stage in self._stages:
            forget = self._fields.read("forget", columns, Validation(batch, checks.origins))
            columns, checks = explode(stage, columns, checks, self._fields, _is_true(forget, columns.height))
        return columns, checks

    def _types(self, fields: dict[str, pl.Series], checks: Validation) -> Array:
        """Each event's index into TYPES. With no `type`, it is an impression if it has `watched`, else a watch."""
        batch, origins = checks.batch, checks.origins
        kinds = np.full(len(origins), WATCH if self._only is None else self._only, np.uint8)
        if self._only is not None:
            fields.pop("user_id" if self._only == ITEM else "item_id", None)
            return kinds
        named = fields.get("type", nulls(len(kinds)))
        codes = named.cast(pl.Enum(TYPES), strict=False)
        if codes.null_count() > named.null_count():
            codes = named.str.to_lowercase().cast(pl.Enum(TYPES), strict=False)
            checks.reject(values.unreadable(named, codes), f"type is none of {', '.join(TYPES)}", named)
        if codes.has_nulls():
            if self.catalogue:
                kinds[:] = np.where(_present(fields, "item_id", len(kinds)), ITEM, USER)
            elif batch.has_field and "watched" not in self._mapping:
                kinds[batch.has_field("watched")[origins] | _present(fields, "watched", len(kinds))] = IMPRESSION
            elif "watched" in fields:
                kinds[:] = IMPRESSION
        return codes.to_physical().cast(pl.UInt8).fill_null(pl.Series(kinds)).to_numpy()

    def _check(self, fields: dict[str, pl.Series], kinds: Array, checks: Validation) -> None:
        if not self.catalogue:
            checks.reject(~_present(fields, "ts", len(kinds)), "ts is missing")
        if (ts := fields.get("ts")) is not None:
            checks.reject(ts < 0, "ts is before 1970")
            latest = micros(time.time() + self._limits.max_clock_lead)
            checks.reject(ts > latest, "ts is more than input.max_clock_lead ahead of this machine's clock")
        for field, needed_by in _NEEDED_BY.items():
            needs = np.array([kind in needed_by for kind in range(len(TYPES))])[kinds]
            present = _present(fields, field, len(kinds))
            if field == "action":
                present = present | _present(fields, "actions", len(kinds))
            checks.reject(needs & ~present, f"{field} is missing")


def _with_roots(paths: list[str]) -> list[str]:
    return [*paths, *(path.split(".")[0] for path in paths)]


def _is_true(flags: pl.Series | None, size: int) -> Array:
    return np.zeros(size, bool) if flags is None else flags.fill_null(False).to_numpy()


def _present(fields: dict[str, pl.Series], field: str, size: int) -> Array:
    return fields[field].is_not_null().to_numpy() if field in fields else np.zeros(size, bool)
