"""Turns raw rows into clean events: one column of one type for each field, and a verdict on each row.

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
from nextwatch.stream.formats.json_lines import parse_json, to_json
from nextwatch.stream.formats.raw import Lines, Raw
from nextwatch.stream.normalise import values
from nextwatch.stream.normalise.columns import Columns
from nextwatch.stream.normalise.doubts import Doubts
from nextwatch.stream.normalise.fields import IDS, FieldReader
from nextwatch.stream.normalise.mapping import Formula
from nextwatch.stream.normalise.names import Spellings, plain
from nextwatch.stream.normalise.verdicts import Verdicts, text_of
from nextwatch.stream.schema import ACTION, FILTERED, IMPRESSION, ITEM, SEARCH, TYPES, USER, WATCH, Schema
from nextwatch.stream.settings import SourceSettings, StreamSettings

_NEEDED_BY = {
    "user_id": [IMPRESSION, WATCH, ACTION, SEARCH, USER],
    "item_id": [IMPRESSION, WATCH, ACTION, ITEM],
    "action": [ACTION],
    "query": [SEARCH],
}


class Normaliser:
    """For one input. `only` makes it a catalogue of that type of event.

    `live` input is never refused as a whole, and each of its rows is read without regard to any other.
    """

    def __init__(
        self, settings: StreamSettings, name: str, source: SourceSettings, only: int | None = None, live: bool = False
    ) -> None:
        self.name, self._only, self._live, self._limits = name, only, live, settings.input
        self._kinds, self._explode = Schema(settings).kinds | dict.fromkeys(IDS, "id"), source.explode
        self.catalogue = source.catalogue or only is not None
        maps = settings.map | source.map
        if unknown := maps.keys() - self._kinds.keys():
            raise ConfigError(f"map: {min(unknown)!r} is not a field; the fields are {', '.join(self._kinds)}")
        self._formulas = {field: Formula(sql, f"--map {field}", live) for field, sql in maps.items()}
        self._where = Formula(source.where, "where", live) if source.where else None
        if only is not None:  # A catalogue's own `type` column is about its items.
            unused = ("type", "forget") if only == ITEM else ("type",)
            self._kinds = {field: kind for field, kind in self._kinds.items() if field not in unused}
        self._fields = FieldReader(name, settings.input, self._kinds, self._formulas, self.catalogue, live)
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

    def parse_json(self, lines: Lines, positions: Array) -> Raw:
        ids = [self._origin(field) for field in IDS if field not in self._explode]
        scalars = [name for name in ids if name and name not in self._explode]
        return parse_json(lines, positions, self._wanted, scalars, self._limits.max_event_size)

    def _origin(self, field: str) -> str | None:
        formula = self._formulas.get(field)
        return field if formula is None else formula.paths[0] if formula.is_column else None

    def check_columns(self, names: list[str], optional: Collection[str] = ()) -> None:
        """Refuse a table that lacks a column it needs. The maps of `optional` fields may be meant for another input."""
        have = {plain(name) for name in names}
        found = f"The columns are: {', '.join(names) or 'none'}."

        def lacking(formula: Formula) -> list[str]:
            return [path for path in formula.paths if not {plain(path), plain(path.split(".")[0])} & have]

        present = {field for field, formula in self._formulas.items() if not lacking(formula)}
        present |= {field for field in self._kinds if plain(field) in have}
        if {"user_id", "forget"} <= present and "item_id" not in present:
            return  # a list of users to forget
        for field, formula in [*self._formulas.items(), *([("where", self._where)] if self._where else [])]:
            if lacking(formula) and field not in optional and (not self.catalogue or field == "where"):
                raise InputError(f"there is no column {lacking(formula)[0]!r}, which {field} is to come from. {found}")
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
        for name in self._wanted:
            if len(found := spellings.of(name)) > 1 and name not in found and name not in self._formulas:
                raise InputError(f"the columns {found[0]!r} and {found[1]!r} could both be {name}; choose with --map")

    def normalise(self, raw: Raw) -> pl.DataFrame:
        self._fields.from_json = isinstance(raw.texts, Lines)
        if not self._fields.from_json and raw.lacks_watched is None:
            self._check_spellings(raw.frame.columns)
        columns, origins = self._exploded(raw)
        verdicts = Verdicts(raw, origins)
        forget = self._fields.read("forget", columns, verdicts)
        verdicts.forgetting = forgetting = _is_true(forget, len(origins))
        if self._where:
            wanted = _is_true(self._fields.condition(self._where, columns, verdicts), len(origins))
            verdicts.fates[~wanted & ~forgetting & (verdicts.fates == 0)] = FILTERED
        read = {
            field: forget if field == "forget" else self._fields.read(field, columns, verdicts) for field in self._kinds
        }
        fields = {field: column for field, column in read.items() if column is not None}
        kinds = np.where(forgetting, np.uint8(USER), self._types(fields, raw, origins, verdicts))
        self._check(fields, kinds, verdicts)
        if forgetting.any():
            self._keep_forgets(fields, verdicts)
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

    def _keep_forgets(self, fields: dict[str, pl.Series], verdicts: Verdicts) -> None:
        """A `forget` needs nothing but its user. Without a sound time, it counts from now."""
        kept = pl.Series(verdicts.accept_forgets(_present(fields, "user_id", len(verdicts.fates))))
        ts = fields.get("ts", values.nulls_like(kept, pl.Int64))
        sound = ts.is_between(0, micros(time.time() + self._limits.max_clock_lead)).fill_null(False)
        fields["ts"] = ts.zip_with(sound | ~kept, pl.Series([micros(time.time())]))

    def _exploded(self, raw: Raw) -> tuple[Columns, Array]:
        """The columns with one row for each event, and the raw row that each came from."""
        columns, origins = Columns(raw.frame), np.arange(len(raw.frame))
        lists = {}
        for name in self._explode:
            origin = self._origin(name) or name
            path = name if origin.startswith(f"{name}.") else origin
            if (column := columns.get(path)) is not None:
                lists[path] = values.split_list(column).alias(path)
        if not lists:
            return columns, origins
        sizes = np.array([column.list.len().fill_null(-1).cast(pl.Int64).to_numpy() for column in lists.values()])
        counts = sizes.max(axis=0)
        for row in np.flatnonzero(((sizes >= 0) & (sizes != counts)).any(axis=0)).tolist():
            raw.problems[row] = (f"lists of different lengths: {', '.join(self._explode)}", text_of(raw, row))
        counts[(counts < 0) | (counts == 0) & self._are_forgets(raw, columns)] = 1
        counts[list(raw.problems)] = 1
        origins = np.repeat(origins, counts)
        places = pl.Series(np.arange(len(origins)) - np.searchsorted(origins, origins))
        items = [column.gather(origins).list.get(places, null_on_oob=True) for column in lists.values()]
        return Columns(raw.frame[origins], items), origins

    def _are_forgets(self, raw: Raw, columns: Columns) -> Array:
        unused = Verdicts(raw, np.arange(columns.height))
        return _is_true(self._fields.read("forget", columns, unused), columns.height)

    def _types(self, fields: dict[str, pl.Series], raw: Raw, origins: Array, verdicts: Verdicts) -> Array:
        kinds = np.full(len(origins), WATCH if self._only is None else self._only, np.uint8)
        if self._only is not None:
            fields.pop("user_id" if self._only == ITEM else "item_id", None)
            return kinds
        named = fields.get("type", pl.Series([], dtype=pl.String).extend_constant(None, len(kinds)))
        codes = named.cast(pl.Enum(TYPES), strict=False)
        if codes.null_count() > named.null_count():
            codes = named.str.to_lowercase().cast(pl.Enum(TYPES), strict=False)
            verdicts.reject(values.unreadable(named, codes), f"type is none of {', '.join(TYPES)}", named)
        if codes.has_nulls():
            if self.catalogue:
                kinds[:] = np.where(_present(fields, "item_id", len(kinds)), ITEM, USER)
            elif raw.lacks_watched is not None and "watched" not in self._formulas:
                kinds[~raw.lacks_watched[origins] | _present(fields, "watched", len(kinds))] = IMPRESSION
            elif "watched" in fields:
                kinds[:] = IMPRESSION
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


def _is_true(flags: pl.Series | None, size: int) -> Array:
    return np.zeros(size, bool) if flags is None else flags.fill_null(False).to_numpy()


def _present(fields: dict[str, pl.Series], field: str, size: int) -> Array:
    return fields[field].is_not_null().to_numpy() if field in fields else np.zeros(size, bool)


def as_json(frame: pl.DataFrame) -> pl.Series:
    """Each clean event as one JSON object in the public schema."""
    times = [name for name in ("ts", "published_at") if name in frame.columns]
    public = frame.select(pl.exclude("^_(source|position|catalogue|fate|problem|raw|order|now|watermark|steady|copy)$"))
    return to_json(public.with_columns(pl.col(times).cast(pl.Datetime("us")), type=pl.Series(TYPES)[frame["type"]]))
