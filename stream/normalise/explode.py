"""Makes one event of each item of a row's lists, as a source's `explode` says."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.errors import ConfigError
from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import coalesce
from nextwatch.stream.normalise.columns import Columns, ExplodedColumns, flatten, is_within
from nextwatch.stream.normalise.fields import FieldReader
from nextwatch.stream.normalise.mapping import SqlExpression
from nextwatch.stream.normalise.validation import Validation
from nextwatch.stream.normalise.values import split_list, where
from nextwatch.stream.schema import ACCEPTED

INDEX = "_index"  # an item's place in its list, from 1

_NAMED = re.compile(r'(?is)(?P<sql>.+)\sAS\s+(?P<name>[\w.]+|"[^"]+")\s*')


class ExplodedList(NamedTuple):
    """One entry of `explode`. Its items get the name `name`. With no `sql`, that is also the column of the lists."""

    name: str
    sql: SqlExpression | None = None

    @property
    def paths(self) -> list[str]:
        return self.sql.paths if self.sql else [self.name]


def stages(
    entries: Sequence[str], origin: Callable[[str], str | None], setting: str, live: bool
) -> list[list[ExplodedList]]:
    """Group the entries of `explode`: one that reads the items of an earlier one is in a later stage than that.

    An entry may name a field, whose column `origin` then gives.
    """
    found: list[list[ExplodedList]] = []
    for one in dict.fromkeys(_parse(entry, origin, setting, live) for entry in entries):
        reads = [n for n, stage in enumerate(found) for x in stage if any(is_within(p, x.name) for p in one.paths)]
        number = max(reads, default=-1) + 1
        if number == len(found):
            found.append([])
        if any(other.name == one.name for other in found[number]):
            raise ConfigError(f"{setting}: two lists are named {one.name!r}")
        found[number].append(one)
    return found


def _parse(entry: str, origin: Callable[[str], str | None], setting: str, live: bool) -> ExplodedList:
    if named := _NAMED.fullmatch(entry):
        return ExplodedList(named["name"].strip('"'), SqlExpression(named["sql"], setting, live))
    if re.match(r'\w+\(|"', entry):
        sql = SqlExpression(entry, setting, live)
        if len(sql.paths) != 1:
            raise ConfigError(f"{setting}: say what the items of {entry!r} are called, by adding AS NAME")
        return ExplodedList(sql.paths[0], sql)
    column = origin(entry) or entry
    return ExplodedList(entry if column.startswith(f"{entry}.") else column)


def explode(
    stage: list[ExplodedList], columns: Columns, checks: Validation, fields: FieldReader, kept: Array
) -> tuple[Columns, Validation]:
    """Go through the lists of one stage side by side.

    A row gives one event if it has none of the lists or is rejected. If its lists are empty it gives none, unless
    it is marked as `kept`.
    """
    lists = [_lists(one, columns, checks, fields) for one in stage]
    if not (present := [column for column in lists if column is not None]):
        return columns, checks
    sizes = np.array([column.list.len().cast(pl.Int64).fill_null(-1).to_numpy() for column in present])
    counts = sizes.max(axis=0)
    uneven = ((sizes >= 0) & (sizes != counts)).any(axis=0)
    checks.reject(uneven, f"lists of different lengths: {', '.join(one.name for one in stage)}")
    rows = np.arange(len(counts)).repeat(
        np.where((counts < 0) | (counts == 0) & kept | (checks.fates != ACCEPTED), 1, counts)
    )
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    items = [where(pl.Series(places < counts[rows]), pl.Series(INDEX, places + 1))]
    for column in present:
        flat, lengths = flatten(column)
        starts = lengths.cumsum() - lengths
        items.append(flat.gather(where(pl.Series(places < lengths[rows]), pl.Series(starts[rows] + places))))
    return ExplodedColumns(columns, rows, items), checks.repeated(rows)


def _lists(one: ExplodedList, columns: Columns, checks: Validation, fields: FieldReader) -> pl.Series | None:
    if one.sql is None:
        return None if (column := columns.get(one.name)) is None else split_list(column).alias(one.name)
    parts = [split_list(part) for part in fields.evaluate(one.sql, "list", columns, checks)]
    parts = [part for part in parts if part.count()] or parts[:1]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.cast(pl.List(pl.String)) for part in parts]
    return coalesce(parts).alias(one.name)
