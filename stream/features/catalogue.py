"""Each item's id, its attributes, whether it is available, and its popularity."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.hashing import hash_text, key_of
from nextwatch.core.jit import Array, inner
from nextwatch.core.keyed import KeyedTable, Keys, claim
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import FeatureAxis, State, Stateful, nest, record, stored, unnest
from nextwatch.stream.features import popularity
from nextwatch.stream.features.texts import TextColumn, as_text, packed, unpacked
from nextwatch.stream.schema import WIDTHS, Schema

# `updated` dates the attributes, and `decided` dates `withdrawn`. `named` is set once the item's id has been kept.
# `deleted` means that only a tombstone has withdrawn the item.
ITEM_ROW = record(
    arrived=np.int64,
    updated=np.int64,
    published=np.int64,
    decided=np.int64,
    withdrawn=np.bool_,
    named=np.bool_,
    deleted=np.bool_,
)
COLUMNS = "items", "tokens", "numbers", "activity"


class CatalogueArrays(NamedTuple):
    keys: Keys
    items: Array
    tokens: Array
    numbers: Array
    activity: Array
    mixture: Array


class Catalogue(Stateful):
    """The items' part of the feature store, bounded by evicting those that have been idle longest.

    `table` has a row for each item: its categories `tokens` int64[items, slots], its `numbers` float32[items, numbers],
    its dates and flags `items`, and the `activity` from which its popularity follows. `names` holds its id as text,
    and `texts` its categories, lists and free text.
    """

    table: KeyedTable = stored("table", budget="items")
    mixture: Array = stored("popularity")

    def __init__(self, schema: Schema, budget: int) -> None:
        self._schema, offsets = schema, schema.offsets
        self.table = KeyedTable(
            budget,
            items=np.zeros(0, ITEM_ROW),
            tokens=np.zeros((0, offsets.user_keys), np.int64),
            numbers=np.zeros((0, offsets.user_values), np.float32),
            activity=np.zeros(0, popularity.ACTIVITY),
        )
        self.mixture = popularity.new_mixture()
        self.names = TextColumn()
        attributes = [attribute for attribute in schema.attributes if attribute.owner == "item"]
        self.kinds = {a.name: a.kind for a in attributes} | {"published_at": "time"}
        self._spans = {a.name: slice(*schema.spans.get(a, (0, 0))) for a in attributes if a.kind != "number"}
        self._numbers = [a.name for a in attributes if a.kind == "number"]
        self.texts = {name: TextColumn() for name in self._spans if self.kinds[name] != "vector"}

    def __len__(self) -> int:
        return len(self.table)

    def arrays(self, events: int = 0) -> CatalogueArrays:
        """For a kernel that may add up to `events` items."""
        self.table.reserve(events)
        columns = (self.table[name] for name in COLUMNS)
        return CatalogueArrays(self.table.keys, *columns, self.mixture)  # type: ignore[call-arg]

    def name(self, keys: Array, ids: pl.Series) -> None:
        """Keep the id of each of these items that is new."""
        rows, named = self.table.find(keys), self.table["items"]["named"]
        self._make_room()
        known = np.flatnonzero(rows >= 0)
        new = known[~named[rows[known]]]
        if len(new):
            self.names.put(rows[new], packed(ids.gather(new)))
            for column in self.texts.values():
                column.clear(rows[new])
            named[rows[new]] = True

    def keep_texts(self, keys: Array, tokens: Array, columns: Mapping[str, pl.Series]) -> None:
        """Keep the text of attributes that were given for these items, and whose keys are in `tokens` [items, slots].

        A text is kept if the item now has its keys, so the rule by which the newest attribute wins holds for it too.
        """
        for name in self.texts.keys() & columns.keys():
            given, span = np.flatnonzero(columns[name].is_not_null().to_numpy())[::-1], self._spans[name]
            rows = self.table.find(keys[given])
            current = rows >= 0
            current[current] = (self.table["tokens"][rows[current], span] == tokens[given[current], span]).all(axis=1)
            rows, last = np.unique(rows[current], return_index=True)
            if len(rows):
                texts = columns[name].gather(given[current][last])
                if texts.dtype == pl.List or self.kinds[name] != "list":  # Other ranks send lists as JSON already.
                    texts = as_text(texts)
                self.texts[name].put(rows, packed(texts))

    def rows(self, keys: Array) -> Array:
        """The rows of those of these items that are known."""
        rows = self.table.find(keys)
        return np.asarray(rows[rows >= 0])

    def column(self, name: str) -> Array:
        """A view [items, slots] of an attribute as it is held: keys or a time, 0 if absent; or a number, or NaN."""
        if name in self._spans:
            return self.table["tokens"][: len(self), self._spans[name]]
        if name in self._numbers:
            return self.table["numbers"][: len(self), self._numbers.index(name), None]
        return self.table["items"]["published"][: len(self), None]

    def overflow(self, name: str, rows: Array) -> tuple[Array, Array]:
        """The keys of the values of a list that find no room in its `column`, and the place in `rows` of each."""
        full = np.flatnonzero(self.column(name)[rows, -1] if self.kinds[name] == "list" else [])
        if not len(full):
            return full, full
        lists = self.readable(name, rows[full]).list.slice(WIDTHS["list"])
        keys = hash_text(lists.explode(empty_as_null=False, keep_nulls=False), key_of(name))
        return keys, full.repeat(lists.list.len().fill_null(0).to_numpy())

    def keys_of(self, name: str, rows: Array) -> list[list[int]]:
        """For each of these rows, the keys of all its values of a category or a list, and zeros."""
        keys: list[list[int]] = self.column(name)[rows].tolist()
        for key, which in zip(*(column.tolist() for column in self.overflow(name, rows)), strict=True):
            keys[which].append(key)
        return keys

    def readable(self, name: str, rows: Array) -> pl.Series:
        """An attribute of these items, as events gave it."""
        if name in self.texts:
            texts = self.texts[name].read(rows).alias(name)
            return texts.str.json_decode(pl.List(pl.String)) if self.kinds[name] == "list" else texts
        values = pl.Series(name, self.column(name)[rows, 0], nan_to_null=True)
        if name in self._numbers:
            return values.cast(pl.String).cast(pl.Float64)  # A direct cast would make 0.1 into 0.10000000149.
        return values.replace(0, None).cast(pl.Datetime("us", "UTC"))

    def births(self, rows: Array | slice) -> Array:
        """When each item was published, or else first seen."""
        items = self.table["items"][rows]
        return np.where(items["published"] != 0, items["published"], items["arrived"])

    def ids(self, rows: Array) -> pl.Series:
        return self.names.read(rows).alias("item_id")

    def _make_room(self) -> None:
        for column in (self.names, *self.texts.values()):
            column.reserve(len(self.table["items"]))

    def feature_axes(self) -> dict[str, FeatureAxis]:
        return self._schema.axes("item", "table.tokens", "table.numbers")

    def state(self) -> State:
        return super().state() | self._pack(slice(len(self)))

    def restore(self, state: State) -> None:
        super().restore(state)
        self._put(np.arange(len(self)), state)

    def delta(self) -> State:
        delta = super().delta()
        return delta | self._pack(delta["table.rows"])

    def delta_to(self, state: State) -> State:
        delta = super().delta_to(state)
        for prefix in (name.removesuffix("offsets") for name in state if name.endswith("offsets")):
            texts = unpacked({name: state[prefix + name] for name in ("offsets", "text")})
            delta |= {prefix + name: array for name, array in packed(texts.gather(delta["table.rows"])).items()}
        return delta

    def patch(self, delta: State) -> None:
        super().patch(delta)
        self._put(delta["table.rows"], delta)

    def _pack(self, rows: Array | slice) -> State:
        state = self.names.pack(rows)
        for name, column in self.texts.items():
            state |= nest(f"texts.{name}", column.pack(rows))
        return state

    def _put(self, rows: Array, state: State) -> None:
        self._make_room()
        self.names.put(rows, state)
        for name, column in self.texts.items():
            if len(state.get(f"texts.{name}.text", ())):
                column.put(rows, unnest(f"texts.{name}", state))
            else:  # A new feature has none yet, and format 1 kept none.
                column.clear(rows)


@inner
def claim_item(catalogue: CatalogueArrays, key: int) -> int:
    """The item's row, which is made if the item is new."""
    row, new = claim(catalogue.keys, key)
    if new:
        item, activity = catalogue.items[row], catalogue.activity[row]
        item.updated, item.decided, item.published, item.withdrawn, item.named = NO_TIME, NO_TIME, 0, False, False
        item.deleted = False
        item.arrived = catalogue.mixture[0].clock
        catalogue.tokens[row] = 0
        catalogue.numbers[row] = np.nan
        activity.counts[:] = 0
        popularity.add(catalogue.mixture[0], activity, popularity.ARRIVED, 1.0)
    return row


@inner
def popularity_of(catalogue: CatalogueArrays, row: int) -> float:
    return popularity.probability(catalogue.mixture[0], catalogue.activity[row], catalogue.keys.meta[0].count, 0.0)
