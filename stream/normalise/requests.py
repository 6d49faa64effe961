"""Reads the arguments of a request by the rules that events are read by, so that the same text gives the same key."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.stream.formats.frames import python_text
from nextwatch.stream.formats.json_lines import is_unicode, not_unicode
from nextwatch.stream.formats.raw import Raw
from nextwatch.stream.normalise import values
from nextwatch.stream.normalise.encode import Encoder
from nextwatch.stream.normalise.numbers import NumberReader
from nextwatch.stream.schema import Schema
from nextwatch.stream.settings import StreamSettings


class RequestReader:
    def __init__(self, settings: StreamSettings, schema: Schema) -> None:
        self._schema, self._encoder = schema, Encoder(schema, settings.sampling)
        self._attributes = {attribute.name: attribute for attribute in schema.attributes}
        self._readers: dict[str, Callable[[pl.Series], pl.Series]] = {
            "category": values.read_category,
            "list": values.read_list,
            "number": NumberReader("."),
        }

    def ids(self, field: str, ids: Iterable[Any]) -> pl.Series:
        """One id, or many, as text."""
        return _all_read(field, ids, values.read_id)

    def item_keys(self, ids: Iterable[Any]) -> Array:
        return np.zeros(0, np.int64) if isinstance(ids, tuple) and not ids else hash_text(self.ids("item_id", ids))

    def users(self, users: Iterable[Any], context: Mapping[str, Any] | None = None) -> tuple[pl.Series, Rows]:
        """The ids, and one request for each."""
        ids, request = self.ids("user_id", users), self._schema.blank_events(1)
        if context:
            known = [name for name, attribute in self._attributes.items() if attribute.owner != "item"]
            if unknown := context.keys() - known:
                raise InputError(f"context: {min(unknown)!r} is none of {', '.join(known)}")
            cells = (_texts(name, [value]) for name, value in context.items())
            request = self._encoder.encode(pl.DataFrame([self._read(column) for column in cells]))
        requests = request.take(np.zeros(len(ids), np.int64))
        requests.head["user"] = hash_text(ids)
        return ids, requests

    def pairs(self, raw: Raw) -> Rows:
        for problem, _ in raw.problems.values():
            raise InputError(problem)
        columns = raw.frame.to_dict()
        if missing := {"user_id", "item_id"} - columns.keys():
            raise InputError(f"there is no column {min(missing)}. The columns are: {', '.join(columns) or 'none'}.")
        ids = [self.ids(name, columns[name]) for name in ("user_id", "item_id")]
        attributes = [self._read(column) for name, column in columns.items() if name in self._attributes]
        return self._encoder.encode(pl.DataFrame(ids + attributes))

    def item_filter(self, field: str, wanted: Iterable[Any]) -> tuple[tuple[int, int], Array]:
        """Where the field lies among an item's keys, and the keys of the wanted values."""
        spans = {attribute.name: span for attribute, span in self._schema.spans.items() if attribute.owner == "item"}
        if field not in spans:
            raise InputError(f"only: {field!r} is none of {', '.join(spans)}")
        return spans[field], self._encoder.keys(field, _all_read(field, wanted, values.read_category))

    def _read(self, column: pl.Series) -> pl.Series:
        kind = self._attributes[column.name].kind
        column = column.fill_nan(None) if column.dtype.is_float() else column
        read = self._readers[kind](column)
        if (lost := values.unreadable(column, read)) is not None:
            raise InputError(f"{column.name}: {column.filter(lost).to_list()[0]!r:.80} is not a {kind}")
        return read.alias(column.name)


def _all_read(field: str, given: Any, read: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """One value, or many, none of which may be absent."""
    if not isinstance(given, pl.Series):
        given = _texts(field, given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given])
    found = read(given).alias(field)
    if found.has_nulls():
        raise InputError(f"{given.filter(found.is_null())[0]!r} is not a valid {field}")
    return found


def _texts(field: str, given: Iterable[Any]) -> pl.Series:
    texts = [one if type(one) is str else python_text(one) for one in given]
    if not is_unicode("".join(filter(None, texts))):
        raise InputError(not_unicode(field))
    return pl.Series(field, texts, pl.String)
