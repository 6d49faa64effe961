"""Turns raw rows into clean events: one column of one type for each field, and a verdict on each row.

Besides the fields, a clean frame has `_source`, `_position`, `_catalogue` and `_fate`. If it has rejected rows,
`_problem` says why and `_raw` holds them as they came. `type` is an index into TYPES; times are microseconds.
"""

import time
from collections.abc import Callable, Collection

import numpy as np
import polars as pl

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.jit import Array
from nextwatch.core.settings import micros
from nextwatch.stream.ingest import values
from nextwatch.stream.ingest.doubts import Doubts
from nextwatch.stream.ingest.json_lines import parse_json, to_json
from nextwatch.stream.ingest.mapping import Columns, Formula, plain
from nextwatch.stream.ingest.raw import Lines, Raw
from nextwatch.stream.ingest.times import TimeReader
from nextwatch.stream.ingest.verdicts import Verdicts, text_of
from nextwatch.stream.schema import ACTION, FILTERED, IMPRESSION, ITEM, SEARCH, TYPES, USER, WATCH, Schema
from nextwatch.stream.settings import SourceSettings, StreamSettings

_IDS = ("user_id", "item_id", "request_id")
_NEEDED_BY = {
    "user_id": [IMPRESSION, WATCH, ACTION, SEARCH, USER],
    "item_id": [IMPRESSION, WATCH, ACTION, ITEM],
    "action": [ACTION],
    "query": [SEARCH],
}
_EXPECTED = {
    "category": "is not text or a number with all its digits",
    "text": "is not text",
    "list": "is not a list",
    "number": "is not a number",
    "flag": "is not true or false",
    "time": "is not ISO 8601, an epoch time with all its digits, or in input.time_format",
}
_LARGEST = 1e30  # Features are single precision.


class Normaliser:
    """For one input. `only` makes it a catalogue of that type of event; `live` input is never refused as a whole."""

    def __init__(
        self, settings: StreamSettings, name: str, source: SourceSettings, only: int | None = None, live: bool = False
    ) -> None:
        self.name, self._only, self._live, self._limits = name, only, live, settings.input
        self._kinds, self._explode = Schema(settings).kinds, source.explode
        self.catalogue = source.catalogue or only is not None
        maps = settings.map | source.map
        if unknown := maps.keys() - self._kinds.keys():
            raise ConfigError(f"map: {min(unknown)!r} is not a field; the fields are {', '.join(self._kinds)}")
        self._formulas = {field: Formula(sql, f"--map {field}") for field, sql in maps.items()}
        self._where = Formula(source.where, "where") if source.where else None
        if only is not None:  # A catalogue's own `type` column is about its items.
            self._kinds = {field: kind for field, kind in self._kinds.items() if field != "type"}
        self._numbers = values.NumberReader(settings.input.decimal or ("." if live else None))
        self._readers: dict[str, Callable[[pl.Series], pl.Series]] = {
            "category": values.read_category,
            "text": values.read_text,
            "list": values.read_list,
            "flag": values.read_flag,
            "number": self._numbers,
            "time": TimeReader(settings.input),
        }
        formulas = [*self._formulas.values(), *([self._where] if self._where else [])]
        paths = [*self._kinds, *self._explode, *(path for formula in formulas for path in formula.paths)]
        self._wanted = list(dict.fromkeys([*paths, *(path.split(".")[0] for path in paths)]))
        self._plain_wanted = set(map(plain, self._wanted))
        own = [formula for field, formula in self._formulas.items() if field in source.map or not self.catalogue]
        self._doubts = Doubts(name, [*own, *([self._where] if self._where else [])], self._explode)

    def knows(self, column: str) -> bool:
        return plain(column) in self._plain_wanted

    def reads_only_watches(self, columns: Collection[str]) -> bool:
        return not (self.catalogue or {"type", "watched"} & {*self._formulas, *map(plain, columns)})

    def parse_json(self, lines: Lines, positions: Array, also: Collection[str] = ()) -> Raw:
        """`also` names fields as this input spells them."""
        ids = [self._origin(field) for field in _IDS if field not in self._explode]
        scalars = [name for name in ids if name and name not in self._explode]
        fields = dict.fromkeys([*self._wanted, *filter(self.knows, also)])
        return parse_json(lines, positions, fields, scalars, self._limits.max_event_size)

    def _origin(self, field: str) -> str | None:
        formula = self._formulas.get(field)
        return field if formula is None else formula.paths[0] if formula.is_column else None

    def check_columns(self, names: list[str], optional: Collection[str] = ()) -> None:
        """Refuse a table that lacks a column it needs. The maps of `optional` fields may be meant for another input."""
        have = {plain(name) for name in names}
        found = f"The columns are: {', '.join(names) or 'none'}."

        def lacking(formula: Formula) -> list[str]:
            return [path for path in formula.paths if not {plain(path), plain(path.split(".")[0])} & have]

        for field, formula in [*self._formulas.items(), *([("where", self._where)] if self._where else [])]:
            if lacking(formula) and field not in optional and (not self.catalogue or field == "where"):
                raise InputError(f"there is no column {lacking(formula)[0]!r}, which {field} is to come from. {found}")
        present = {field for field, formula in self._formulas.items() if not lacking(formula)}
        present |= {field for field in self._kinds if plain(field) in have}
        needed = [] if self.catalogue else ["ts"]
        if self._only is not None:
            needed.append("item_id" if self._only == ITEM else "user_id")
        elif not (self.catalogue or "type" in present) or not {"user_id", "item_id"} & present:
            needed += ["user_id", "item_id"]
        if missing := [field for field in needed if field not in present]:
            advice = " ".join(f"--map {field}=COLUMN" for field in missing)
            raise InputError(f"there is no column for {' or '.join(missing)}. {found} Name yours with {advice}")

    def normalise(self, raw: Raw) -> pl.DataFrame:
        columns, origins = self._exploded(raw)
        verdicts = Verdicts(raw, origins)
        forgetting = self._forgetting(columns, verdicts)
        if self._where:
            wanted = values.read_flag(self._evaluate(self._where, "flag", columns, verdicts)).fill_null(False)
            verdicts.fates[~wanted.to_numpy() & ~forgetting & (verdicts.fates == 0)] = FILTERED
        fields = {}
        for field, kind in self._kinds.items():
            column = self._column(field, kind, columns, verdicts)
            if column is not None:
                fields[field] = self._read(field, kind, column, verdicts)
        kinds = np.where(forgetting, np.uint8(USER), self._types(fields, raw, origins, verdicts))
        self._check(fields, kinds, verdicts)
        if (action := fields.pop("action", None)) is not None:
            single = pl.select(pl.concat_list(pl.lit(action))).to_series()
            others = fields.get("actions", values.nulls_like(action, single.dtype))
            fields["actions"] = single.zip_with(action.is_not_null(), others)
        fields |= {"type": pl.Series(kinds), "_position": pl.Series(raw.positions[origins])}
        fields.setdefault("ts", values.nulls_like(fields["type"], pl.Int64))
        frame = pl.DataFrame(fields | {"_fate": pl.Series(verdicts.fates)})
        if self._live or isinstance(raw.texts, Lines):
            self._doubts.note(columns, verdicts.fates)
        return frame.with_columns(
            *verdicts.notes(), _source=pl.lit(self.name, pl.Categorical), _catalogue=self.catalogue
        )

    def _forgetting(self, columns: Columns, verdicts: Verdicts) -> Array:
        """A `forget` is a user event, whatever the source's `where` and `type` would make of it."""
        column = None if self._only == ITEM else self._column("forget", "flag", columns, verdicts)
        if column is None:
            return np.zeros(columns.height, bool)
        return values.read_flag(column).fill_null(False).to_numpy()

    def _exploded(self, raw: Raw) -> tuple[Columns, Array]:
        """The columns with one row for each event, and the raw row that each came from."""
        columns, origins = Columns(raw.frame), np.arange(len(raw.frame))
        lists = {}
        for name in self._explode:
            path = self._origin(name) or name if columns.get(name) is None else name
            if (column := columns.get(path)) is not None:
                lists[path] = values.split_list(column).alias(path)
        if not lists:
            return columns, origins
        lengths = [column.list.len().fill_null(1).to_numpy() for column in lists.values()]
        for row in np.flatnonzero(np.ptp(lengths, axis=0)).tolist():
            raw.problems[row] = (f"lists of different lengths: {', '.join(lists)}", text_of(raw, row))
        counts = lengths[0].astype(np.int64)
        counts[list(raw.problems)] = 1
        origins = np.repeat(origins, counts)
        places = pl.Series(np.arange(len(origins)) - np.searchsorted(origins, origins))
        items = [column.gather(origins).list.get(places, null_on_oob=True) for column in lists.values()]
        return Columns(raw.frame[origins].with_columns(items)), origins

    def _column(self, field: str, kind: str, columns: Columns, verdicts: Verdicts) -> pl.Series | None:
        formula = self._formulas.get(field)
        if formula is None or (self.catalogue and any(columns.get(path) is None for path in formula.paths)):
            return columns.get(field)
        return self._evaluate(formula, kind, columns, verdicts)

    def _evaluate(self, formula: Formula, kind: str, columns: Columns, verdicts: Verdicts) -> pl.Series:
        result, unreadable = formula.evaluate(columns, kind in ("category", "text", "list"), self._numbers)
        for column, mask in unreadable:
            verdicts.reject(mask, f"{column.name} {_EXPECTED['number']}", column)
        return result

    def _read(self, field: str, kind: str, column: pl.Series, verdicts: Verdicts) -> pl.Series:
        column = column.alias(field)
        if field != "watch_seconds" and column.dtype.is_float():
            column = column.fill_nan(None)  # how numpy and pandas write "absent"
        try:
            read = self._readers[kind](column)
        except InputError as ambiguity:
            if not self._live:
                raise
            verdicts.reject(column.is_not_null(), str(ambiguity))
            return self._readers[kind](values.nulls_like(column, pl.String))
        verdicts.reject(values.unreadable(column, read), f"{field} {_EXPECTED[kind]}", column)
        if field == "watch_seconds":
            sane = read.is_between(0, self._limits.max_watch_time)
            verdicts.reject(~sane, "watch_seconds is not between 0 and input.max_watch_time", read)
        elif kind == "number":
            read = read.fill_nan(None)
            verdicts.reject(read.abs() > _LARGEST, f"{field} is too large", read)
        return read.clip(-_LARGEST, _LARGEST) if kind == "number" else read

    def _types(self, fields: dict[str, pl.Series], raw: Raw, origins: Array, verdicts: Verdicts) -> Array:
        kinds = np.full(len(origins), WATCH if self._only is None else self._only, np.uint8)
        if self._only is not None:
            fields.pop("user_id" if self._only == ITEM else "item_id", None)
            return kinds
        named = fields.get("type", pl.Series([], dtype=pl.String).extend_constant(None, len(kinds)))
        if named.has_nulls():
            if self.catalogue:
                kinds[:] = np.where(_present(fields, "item_id", len(kinds)), ITEM, USER)
            elif "watched" in fields:
                kinds[:] = IMPRESSION
                if raw.texts and raw.texts[0].lstrip().startswith(b"{") and "watched" not in self._formulas:
                    for row in (named.is_null() & fields["watched"].is_null()).arg_true():
                        kinds[row] = IMPRESSION if b'"watched"' in raw.texts[origins[row]] else WATCH
        codes = named.cast(pl.Enum(TYPES), strict=False)
        if codes.null_count() > named.null_count():
            codes = named.str.to_lowercase().cast(pl.Enum(TYPES), strict=False)
            verdicts.reject(values.unreadable(named, codes), f"type is none of {', '.join(TYPES)}", named)
        return codes.to_physical().cast(pl.UInt8).fill_null(pl.Series(kinds)).to_numpy()

    def _check(self, fields: dict[str, pl.Series], kinds: Array, verdicts: Verdicts) -> None:
        if not self.catalogue:
            verdicts.reject(~_present(fields, "ts", len(kinds)), "ts is missing")
        if (ts := fields.get("ts")) is not None:
            verdicts.reject(ts < 0, "ts is before 1970")
            latest = micros(time.time() + self._limits.max_clock_lead)
            verdicts.reject(ts > latest, "ts is more than input.max_clock_lead ahead of this machine's clock")
        for field, needed_by in _NEEDED_BY.items():
            needs = np.array([kind in needed_by for kind in range(len(TYPES))])[kinds]
            present = _present(fields, field, len(kinds))
            if field == "action":
                present = present | _present(fields, "actions", len(kinds))
            verdicts.reject(needs & ~present, f"{field} is missing")


def _present(fields: dict[str, pl.Series], field: str, size: int) -> Array:
    return fields[field].is_not_null().to_numpy() if field in fields else np.zeros(size, bool)


def as_json(frame: pl.DataFrame) -> pl.Series:
    """Each clean event as one JSON object in the public schema."""
    times = [name for name in ("ts", "published_at") if name in frame.columns]
    public = frame.select(pl.exclude("^_(source|position|catalogue|fate|problem|raw|order|now|steady|copy)$"))
    return to_json(public.with_columns(pl.col(times).cast(pl.Datetime("us")), type=pl.Series(TYPES)[frame["type"]]))
