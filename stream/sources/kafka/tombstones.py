"""Turns the tombstones of a catalogue topic into withdrawals. A tombstone is a record with a key and no value."""

import json

import numpy as np
import polars as pl

from nextwatch.stream.formats.batch import DecodedBatch, nulls
from nextwatch.stream.formats.binary import table_batch
from nextwatch.stream.formats.text import as_text
from nextwatch.stream.normalise.columns import Columns
from nextwatch.stream.normalise.mapping import SqlExpression
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.schema import ACCEPTED, ITEM, USER
from nextwatch.stream.settings import SourceSettings, StreamSettings
from nextwatch.stream.sources.kafka.records import HEADERS, KEY, TIME

# A tombstone does not say what it deletes, so it goes by these traits of its topic's other messages.
HAS_USERS, IS_UNDATED = "has users", "is undated"
DELETES = "deletes"  # Once a topic has had a tombstone, its messages bring back the items that they name.


def traits_of(events: pl.DataFrame) -> set[str]:
    accepted = events.filter(_fate=ACCEPTED, _catalogue=True)
    if "forget" in accepted.columns:
        accepted = accepted.filter(pl.col("forget").ne_missing(True))
    found = {HAS_USERS: (accepted["type"] == USER).any(), IS_UNDATED: accepted.filter(type=ITEM)["ts"].has_nulls()}
    return {trait for trait, holds in found.items() if holds}


class Tombstones:
    """Withdraws the item that each key names. The source's `where` applies only if it needs nothing of the value.

    The key stands in for the field from which the source takes `item_id`, so that it is mapped in the same way. If the
    key is a record, its fields stand in for those of their names.
    """

    def __init__(self, settings: StreamSettings, topic: str, source: SourceSettings) -> None:
        # The maps of the whole config may be meant for the events, so only the source's own says what the topic holds.
        self._maps_items, self._maps_users = "item_id" in source.map, "user_id" in source.map
        sql = (settings.map | source.map).get("item_id", "item_id")
        self._inputs = _paths_in_value(sql)
        where = source.where if source.where and not _paths_in_value(source.where) else None
        rules = SourceSettings(map={"item_id": sql}, where=where, catalogue=True)
        self.rules = Normaliser(settings.model_copy(update={"map": {}}), topic, rules, ITEM, live=True)

    def batch(self, keys: pl.Series, times: pl.Series, traits: set[str]) -> DecodedBatch:
        """A row for each tombstone, for `rules`. Among undated items it is undated too, so as to keep its turn."""
        fields = {path: self._stand_in(keys, path) for path in self._inputs}
        fields["available"] = pl.Series(np.zeros(len(keys), bool))
        if IS_UNDATED not in traits:
            fields["ts"] = times
        batch = table_batch(fields, np.arange(len(keys)), [])
        batch.texts = [f"a tombstone with the key {json.dumps(key)}".encode() for key in keys]
        if not self._maps_items and (self._maps_users or HAS_USERS in traits):
            batch.errors = dict.fromkeys(range(len(keys)), "a tombstone withdraws an item, but this topic has users")
        batch.errors |= dict.fromkeys(keys.is_null().arg_true(), "a tombstone needs a key to withdraw its item")
        return batch

    def _stand_in(self, keys: pl.Series, path: str) -> pl.Series:
        named = Columns(keys.to_frame("key")).get(f"key.{path.rpartition('.')[2]}")
        named = nulls(len(keys)) if named is None else named
        if len(self._inputs) > 1:
            return named
        only = [_only_value(key) for key in keys.zip_with(named.is_null(), nulls(len(keys)))]
        return named.fill_null(pl.Series(only, dtype=pl.String))


def _paths_in_value(sql: str) -> list[str]:
    return [path for path in SqlExpression(sql, "").paths if path.partition(".")[0] not in (TIME, KEY, HEADERS)]


def _only_value(key: str | None) -> str | None:
    """A key that is JSON text or a record of one field stands for that value. Any other key stands for itself."""
    try:
        value = json.loads(key) if key and key.startswith(("{", '"')) else key
        text = as_text(next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value)
        return text and text.encode().decode()  # Half a surrogate pair fails here.
    except ValueError, RecursionError:
        return key
