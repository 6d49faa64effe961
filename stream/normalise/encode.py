"""Turns a frame of clean events into arrays. Ids and categories are hashed here, once."""

import functools

import numpy as np
import polars as pl

from nextwatch.core.hashing import hash_text, key_of
from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.settings import NO_TIME
from nextwatch.stream.normalise.tokens import tokens_of
from nextwatch.stream.normalise.values import read_category
from nextwatch.stream.schema import DELETED, IMPRESSION, LISTED, NO, QUERY_WIDTH, UNSET, USER, WATCH, YES, Schema
from nextwatch.stream.settings import StreamSettings

_EXACT_POSITIONS = 32  # Further down a page, each doubling has four buckets.


class Encoder:
    """Turns clean events into the `Rows` that the rest of the stream works on.

    `head` has shape [events] and the type EVENT. `keys` is [events, key slots] of hashed categories and tokens,
    with 0 for absent. `values` is [events, numeric features], with NaN for absent. `Schema` says what each slot holds.
    """

    def __init__(self, schema: Schema, settings: StreamSettings) -> None:
        self._schema, sampling = schema, settings.sampling
        self._action_weights, self._hide_after = sampling.action_weights, settings.serving.hide_after
        # The two languages share a salt so that their keys can be compared.
        self._salts = {a.name: key_of(a.name.replace("user_language", "language")) for a in schema.spans}
        self._scene_weights = {self.key("scene", name): weight for name, weight in sampling.scene_weights.items()}

    def keys(self, field: str, values: pl.Series) -> Array:
        return hash_text(values, self._salts[field])

    def key(self, field: str, value: str) -> int:
        return int(self.keys(field, read_category(pl.Series([value])))[0])

    def encode(self, frame: pl.DataFrame) -> Rows:
        events = self._schema.blank_events(len(frame))
        head, columns = events.head, {column.name: column for column in frame if column.null_count() < len(frame)}
        head["ts"], head["seconds"], head["action_weight"], head["scene_weight"] = NO_TIME, np.nan, -1, 1
        head["incumbent_score"] = np.nan
        for field, name in _IDS.items():
            if name in columns:
                head[field] = hash_text(columns[name])
        for field, (name, absent) in _PLAIN.items():
            if name in columns:
                column = columns[name]
                head[field] = (column.fill_null(absent) if column.has_nulls() else column).to_numpy()
        if "merge_from" in columns:
            head["merge_into"] = np.where(head["user"], head["user"], head["merge_into"])
            head["merge_from"] *= (head["kind"] == USER) & (head["merge_from"] != head["merge_into"])
        for flag in ("watched", "available", "forget"):
            if flag in columns:
                head[flag] = (columns[flag].cast(pl.UInt8) + NO).fill_null(UNSET).to_numpy()
        if "_deleted" in columns:
            head["available"][columns["_deleted"].eq_missing(False).to_numpy() & (head["available"] == UNSET)] = LISTED
            head["available"][columns["_deleted"].eq_missing(True).to_numpy()] = DELETED
        for attribute, (start, stop) in self._schema.spans.items():
            if attribute.name in columns:
                _spread(
                    attribute.kind, columns[attribute.name], self._salts[attribute.name], events.keys[:, start:stop]
                )
        for slot, attribute in enumerate(self._schema.numbers):
            if attribute.name in columns:
                events.values[:, slot] = columns[attribute.name].to_numpy()
        if "query" in columns:
            _spread("text", columns["query"], 0, events.keys[:, -QUERY_WIDTH:])
        if "actions" in columns:
            self._read_actions(head, columns["actions"])
        for name in self._schema.optional & columns.keys():
            head[name] = _position_buckets(columns[name]) if name == "position" else columns[name].to_numpy()
        for scene, weight in self._scene_weights.items():
            head["scene_weight"][events.keys[:, self._schema.offsets.context_keys] == scene] = weight
        _infer_watched(head)
        return events

    def _read_actions(self, head: Array, actions: pl.Series) -> None:
        head["actions"], keys = hash_text(actions.list.join("\0")), hash_text(actions.explode(keep_nulls=False))
        rows = np.repeat(np.arange(len(head)), actions.list.len().fill_null(0).to_numpy())

        def taking(action: str) -> Array:
            return rows[keys == _action_key(action)]  # type: ignore[no-any-return]

        for action, weight in self._action_weights.items():
            np.maximum.at(head["action_weight"], taking(action), weight)
        for bit, action in enumerate(self._schema.actions):
            head["acted"][taking(action)] |= 1 << bit
        for action in self._hide_after:
            head["hides"][taking(action)] = True


_IDS = {"user": "user_id", "item": "item_id", "request": "request_id"}
_IDS |= {"merge_from": "merge_from", "merge_into": "_merge_into"}
_PLAIN: dict[str, tuple[str, float]] = {
    "kind": ("type", IMPRESSION),
    "fate": ("_fate", 0),
    "catalogue": ("_catalogue", False),
    "now": ("_now", NO_TIME),
    "watermark": ("_watermark", NO_TIME),
    "steady": ("_steady", False),
    "ts": ("ts", NO_TIME),
    "published": ("published_at", 0),
    "seconds": ("watch_seconds", np.nan),
}


_action_key = functools.cache(key_of)


def _position_buckets(positions: pl.Series) -> Array:
    """0 for a position that is absent or negative. A log that counts from 0 does as well as one that counts from 1."""
    places = positions.fill_null(-1).to_numpy().clip(-1, 2**31)
    further = 4 * np.log2(np.maximum(places / _EXACT_POSITIONS, 1))
    return np.asarray(1 + np.minimum(places, _EXACT_POSITIONS) + further, np.uint8)


def _infer_watched(head: Array) -> None:
    """`watched` false wins over `watch_seconds`; with no `watched`, seconds above 0 mean watched."""
    kind, watched, seconds = head["kind"], head["watched"], head["seconds"]
    unset = watched == UNSET
    watched[unset & (kind == IMPRESSION) & (seconds == 0)] = NO
    watched[unset & ((kind == WATCH) | (seconds > 0))] = YES
    watched[kind > WATCH] = UNSET


def _spread(kind: str, values: pl.Series, salt: int, out: Array) -> None:
    """Write each row's key, or the keys of its first tokens, into its row of `out`."""
    if kind == "category":
        out[:, 0] = hash_text(values, salt)
        return
    rows = np.flatnonzero(values.is_not_null())  # Work on lists is slow even where there are none.
    tokens = tokens_of(kind, values.drop_nulls()).list.head(out.shape[1])
    which, slots = np.nonzero(np.arange(out.shape[1]) < tokens.list.len().fill_null(0).to_numpy()[:, None])
    out[rows[which], slots] = hash_text(tokens.explode(empty_as_null=False, keep_nulls=False), salt)
