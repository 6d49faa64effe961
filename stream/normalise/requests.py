"""Reads the arguments of a request by the rules that events are read by, so that the same text gives the same key."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.stream.formats.batch import DecodedBatch
from nextwatch.stream.formats.text import is_unicode, not_unicode, python_text
from nextwatch.stream.normalise import values
from nextwatch.stream.normalise.encode import Encoder
from nextwatch.stream.normalise.readers import Readers
from nextwatch.stream.schema import Schema
from nextwatch.stream.settings import InputSettings, StreamSettings

_PLAIN_ID = re.compile(r"(?!NaN$)[\w-]+", re.ASCII)  # No rule changes such an id, so it is spared their cost.


class RequestReader:
    """Turns the ids, context and filters of a serving request into the hashed keys that the model knows."""

    def __init__(self, settings: StreamSettings, schema: Schema) -> None:
        self._schema, self._encoder = schema, Encoder(schema, settings)
        self._attributes = {attribute.name: attribute for attribute in schema.attributes}
        self._readers = Readers(InputSettings(), live=True).by_kind

    def ids(self, field: str, ids: Iterable[Any]) -> pl.Series:
        """One id, or many, as text."""
        if type(ids) is list and all(type(one) is str and _PLAIN_ID.fullmatch(one) for one in ids):
            return pl.Series(field, ids, pl.String)
        return _read_all(field, ids, values.read_id)

    def item_keys(self, ids: Sequence[Any]) -> Array:
        return hash_text(self.ids("item_id", ids)) if ids else np.zeros(0, np.int64)

    def context(self, context: Mapping[str, Any]) -> Rows:
        """One row in the layout of an event, with these attributes of the user and the context."""
        if not context:
            return self._schema.blank_events(1)
        known = [name for name, attribute in self._attributes.items() if attribute.owner != "item"]
        if unknown := context.keys() - known:
            raise InputError(f"context: {min(unknown)!r:.80} is none of {', '.join(known)}")
        cells = (_texts(name, [value]) for name, value in context.items())
        return self._encoder.encode(pl.DataFrame([self._read(column) for column in cells]))

    def pairs(self, batch: DecodedBatch) -> Rows:
        """For each pair of a user and an item to score, a row in the layout of an event."""
        for error in batch.errors.values():
            raise InputError(error)
        columns = batch.frame.to_dict()
        if missing := {"user_id", "item_id"} - columns.keys():
            raise InputError(f"there is no column {min(missing)}. The columns are: {', '.join(columns) or 'none'}.")
        ids = [self.ids(name, columns[name]) for name in ("user_id", "item_id")]
        attributes = [self._read(column) for name, column in columns.items() if name in self._attributes]
        return self._encoder.encode(pl.DataFrame(ids + attributes))

    def distinct(self, pairs: Rows) -> tuple[Rows, Array]:
        """One pair of each run that has the same user and context, and for each pair the number of its run."""
        at = self._schema.offsets
        parts = [pairs.head["user"], pairs.keys[:, at.user_keys :], pairs.values[:, at.user_values :].view(np.int32)]
        requests, firsts = np.column_stack(parts), np.ones(pairs.size, bool)
        firsts[1:] = (requests[1:] != requests[:-1]).any(axis=1)
        return pairs.take(np.flatnonzero(firsts)), firsts.cumsum() - 1

    def item_values(self, field: str, given: Sequence[Any]) -> Array:
        """Values of an item's attribute or id, in the form in which the catalogue holds them."""
        if field == "item_id":
            return self.item_keys(given)
        if field == "published_at":
            times = [one.isoformat() if isinstance(one, datetime) else one for one in given]
            return _read_all(field, times, self._readers["time"].read).to_numpy().copy()
        if self._attributes[field].kind != "number":
            return self._encoder.keys(field, _read_all(field, given, values.read_category))
        numbers = _read_all(field, given, lambda texts: self._readers["number"].read(texts).fill_nan(None))
        return numbers.cast(pl.Float32).to_numpy()

    def _read(self, column: pl.Series) -> pl.Series:
        kind = self._attributes[column.name].kind
        column = column.fill_nan(None) if column.dtype.is_float() else column
        read = self._readers[kind].read(column)
        if (lost := values.unreadable(column, read)) is not None:
            raise InputError(f"{column.name}: {column.filter(lost).to_list()[0]!r:.80} is not a {kind}")
        return read.alias(column.name)


def used_columns(pairs: Sequence[Mapping[str, Any]], schema: Schema) -> dict[str, list[Any]]:
    """The columns of only those fields of the pairs that a model reads."""
    given = set[str]().union(*pairs)
    names = ["user_id", "item_id", *(attribute.name for attribute in schema.attributes)]
    return {name: [_flat(name, pair.get(name)) for pair in pairs] for name in names if name in given}


def _flat(name: str, value: Any) -> Any:
    if any(isinstance(one, (dict, list)) for one in (value if isinstance(value, list) else [value])):
        raise InputError(f"{name}: give a value or a list of values, with nothing nested")
    return value


def _read_all(field: str, given: Any, read: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Read one value or many. It is an error if any is absent or unreadable."""
    if not isinstance(given, pl.Series):
        given = _texts(field, given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given])
    found = read(given).alias(field)
    if found.has_nulls():
        raise InputError(f"{given.filter(found.is_null())[0]!r:.80} is not a valid {field}")
    return found


def _texts(field: str, given: Iterable[Any]) -> pl.Series:
    texts = [one if type(one) is str else python_text(one) for one in given]
    if not is_unicode("".join(filter(None, texts))):
        raise InputError(not_unicode(field))
    return pl.Series(field, texts, pl.String)
