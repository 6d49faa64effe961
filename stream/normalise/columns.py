"""Finds the columns of an input by name or path, however they are spelt."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import coalesce, nulls
from nextwatch.stream.formats.json_lines import nested_fields
from nextwatch.stream.formats.names import Spellings, canonical
from nextwatch.stream.normalise.values import is_textual, read_text, split_list, where


class _Entries(NamedTuple):
    """The entries of a column of maps. Each field has one value for each entry."""

    rows: Array
    keys: pl.Series
    values: pl.Series


class Columns:
    """The columns of one batch, looked up by a name in any spelling, or by a path such as `video.id`.

    A path leads into a record, a map, or a list of records that each have a `key` (or `name`) and a `value`. Any of
    those may also be text that holds JSON.
    """

    def __init__(self, frame: pl.DataFrame) -> None:
        self.height, self._series, self._spellings = frame.height, frame.to_dict(), Spellings(frame.columns)
        self._found: dict[str, pl.Series | None] = {}
        self._entries: dict[str, _Entries | None] = {}

    def get(self, path: str) -> pl.Series | None:
        if path not in self._found:
            self._found[path] = self._find(path)
        return self._found[path]

    def _find(self, path: str) -> pl.Series | None:
        found = [self._series[name] for name in self._spellings.of(path)]
        parent, _, name = path.rpartition(".")
        if parent and (outer := self.get(parent)) is not None:
            if parent not in self._entries:
                self._entries[parent] = _entries(outer)
            found += _fields(outer, name)[0]
            if entries := self._entries[parent]:
                found += _look_up(entries, name, self.height)
        return _merged(found)


class ExplodedColumns(Columns):
    """Columns in which row `i` comes from row `rows[i]` of `whole`, with `items` in place of the lists of their names.

    Another column is repeated only when it is asked for, as a long list would otherwise be copied for each item.
    """

    def __init__(self, whole: Columns, rows: Array, items: Iterable[pl.Series]) -> None:
        super().__init__(pl.DataFrame(list(items)))
        self._whole, self._rows = whole, rows

    def _find(self, path: str) -> pl.Series | None:
        if any(is_within(path, name) for name in self._series):
            return super()._find(path)
        return None if (column := self._whole.get(path)) is None else column.gather(self._rows)


def is_within(path: str, outer: str) -> bool:
    """Whether `path` is `outer`, or leads through it."""
    names = path.split(".")
    return any(canonical(".".join(names[: count + 1])) == canonical(outer) for count in range(len(names)))


def flatten(lists: pl.Series) -> tuple[pl.Series, Array]:
    """All the items of a column of lists, and how many each row has."""
    sizes = lists.list.len().fill_null(0).cast(pl.Int64).to_numpy()
    return lists.explode(empty_as_null=False, keep_nulls=False), sizes


def _merged(found: list[pl.Series]) -> pl.Series | None:
    """For each row, the first value that any of these columns has."""
    found = [column for column in found if column.count()] or found[:1]
    if len({column.dtype for column in found}) > 1:
        found = found[:1] if found[0].dtype.is_nested() else list(map(read_text, found))
    return coalesce(found) if found else None


def _fields(records: pl.Series, *names: str) -> list[list[pl.Series]]:
    """For each name, the field in each spelling that the records have."""
    if isinstance(records.dtype, pl.Struct):
        fields = records.struct.unnest().to_dict()
        return [[fields[spelt] for spelt in Spellings(fields).of(name)] for name in names]
    if is_textual(records) or records.dtype == pl.Binary:
        return [[field] for field in nested_fields(read_text(records), list(names))]
    return [[] for _ in names]


def _entries(maps: pl.Series) -> _Entries | None:
    if isinstance(maps.dtype, pl.Map):
        maps = maps.map.entries()
    elif is_textual(maps) and (opened := read_text(maps).str.starts_with("[")).any():
        maps = split_list(where(opened, read_text(maps)))
    if not isinstance(maps.dtype, pl.List):
        return None
    records, sizes = flatten(maps)
    if not len(records):
        return None
    by_key, by_name, by_value = _fields(records, "key", "name", "value")
    keys, values = _merged(by_key + by_name), _merged(by_value)
    if keys is None or values is None:
        return None
    return _Entries(np.arange(len(maps)).repeat(sizes), read_text(keys), values)


def _look_up(entries: _Entries, key: str, height: int) -> list[pl.Series]:
    """Each row's value for the key, in each spelling that the maps have. Of equal keys the last wins."""
    found = []
    for spelt in Spellings(entries.keys.drop_nulls().unique()).of(key):
        places = (entries.keys == spelt).arg_true().to_numpy()
        rows = entries.rows[places]
        last = np.diff(rows, append=height) > 0
        found.append(entries.values.gather(nulls(height, pl.Int64).scatter(rows[last], places[last])))
    return found
