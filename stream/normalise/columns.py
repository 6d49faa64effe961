"""Finds the columns of an input by name or path, however they are spelt."""

from collections.abc import Iterable

import polars as pl

from nextwatch.stream.formats.batch import coalesce
from nextwatch.stream.formats.json_lines import nested_field
from nextwatch.stream.formats.names import Spellings, canonical
from nextwatch.stream.normalise.values import is_textual, read_text


class Columns:
    """The columns of one batch, looked up by a name in any spelling, or by a path such as `video.id`.

    A path leads into a struct, or into text that holds a JSON object. Each series in `replacing` stands in for the
    column or path of its name; `explode` puts the items of lists there.
    """

    def __init__(self, frame: pl.DataFrame, replacing: Iterable[pl.Series] = ()) -> None:
        self.height, self._series, self._spellings = frame.height, frame.to_dict(), Spellings(frame.columns)
        self._replaced = {canonical(column.name): column for column in replacing}
        self._found: dict[str, pl.Series | None] = {}

    def get(self, path: str) -> pl.Series | None:
        if path not in self._found:
            self._found[path] = self._find(path)
        return self._found[path]

    def _find(self, path: str) -> pl.Series | None:
        if self._replaced and canonical(path) in self._replaced:
            return self._replaced[canonical(path)]
        found = [self._series[name] for name in self._spellings.of(path)]
        parent, _, name = path.rpartition(".")
        if parent and (outer := self.get(parent)) is not None:
            if isinstance(outer.dtype, pl.Struct):
                fields = outer.struct.unnest().to_dict()
                found += [fields[spelt] for spelt in Spellings(fields).of(name)]
            elif is_textual(outer):
                found.append(nested_field(outer.cast(pl.String), name))
        found = [column for column in found if column.count()] or found[:1]
        if len({column.dtype for column in found}) > 1:
            found = found[:1] if found[0].dtype.is_nested() else list(map(read_text, found))
        return coalesce(found) if found else None
