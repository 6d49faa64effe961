"""Each item's id, its attributes, whether it is available, and its popularity."""

from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.jit import Array, inner
from nextwatch.core.keyed import KeyedTable, Keys, claim
from nextwatch.core.rows import regrown
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import FeatureAxis, State, Stateful, record, stored
from nextwatch.stream.features import popularity
from nextwatch.stream.schema import Schema

# `updated` dates the attributes, and `decided` dates `withdrawn`. `named` is set once the item's id has been kept.
_ITEM = record(
    arrived=np.int64, updated=np.int64, published=np.int64, decided=np.int64, withdrawn=np.bool_, named=np.bool_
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
    its dates and flags `items`, and the `activity` from which its popularity follows. `names` holds its id as text.
    """

    table: KeyedTable = stored("table", budget="items")
    mixture: Array = stored("popularity")

    def __init__(self, schema: Schema, budget: int) -> None:
        self._schema, offsets = schema, schema.offsets
        self.table = KeyedTable(
            budget,
            items=np.zeros(0, _ITEM),
            tokens=np.zeros((0, offsets.user_keys), np.int64),
            numbers=np.zeros((0, offsets.user_values), np.float32),
            activity=np.zeros(0, popularity.ACTIVITY),
        )
        self.mixture = popularity.new_mixture()
        self.names = np.zeros(0, object)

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
            self.names[rows[new]] = ids.gather(new).to_numpy()
            named[rows[new]] = True

    def births(self, rows: Array | slice) -> Array:
        """When each item was published, or else first seen."""
        items = self.table["items"][rows]
        return np.where(items["published"] != 0, items["published"], items["arrived"])

    def ids(self, rows: Array) -> pl.Series:
        return pl.Series("item_id", self.names[rows].tolist(), pl.String)

    def _make_room(self) -> None:
        if len(self.names) < len(self.table["items"]):
            self.names = regrown(self.names, len(self.table["items"]), 0, len(self.names))

    def feature_axes(self) -> dict[str, FeatureAxis]:
        return self._schema.axes("item", "table.tokens", "table.numbers")

    def state(self) -> State:
        return super().state() | packed(self.names[: len(self)])

    def restore(self, state: State) -> None:
        super().restore(state)
        self.names = unpacked(state).to_numpy(writable=True)

    def delta(self) -> State:
        delta = super().delta()
        return delta | packed(self.names[delta["table.rows"]])

    def patch(self, delta: State) -> None:
        super().patch(delta)
        self._make_room()
        self.names[delta["table.rows"]] = unpacked(delta).to_numpy()


def packed(names: Array) -> State:
    """Strings as two arrays, in Arrow's layout."""
    _, offsets, text = pl.Series(names.tolist(), dtype=pl.String).to_arrow().buffers()
    return {"offsets": np.frombuffer(offsets, np.int64), "text": np.frombuffer(text, np.uint8)}


def unpacked(state: State) -> pl.Series:
    buffers = pa.py_buffer(state["offsets"]), pa.py_buffer(state["text"])
    return pl.Series(pa.LargeStringArray.from_buffers(len(state["offsets"]) - 1, *buffers))


@inner
def claim_item(catalogue: CatalogueArrays, key: int) -> int:
    """The item's row, which is made if the item is new."""
    row, new = claim(catalogue.keys, key)
    if new:
        item, activity = catalogue.items[row], catalogue.activity[row]
        item.updated, item.decided, item.published, item.withdrawn, item.named = NO_TIME, NO_TIME, 0, False, False
        item.arrived = catalogue.mixture[0].clock
        catalogue.tokens[row] = 0
        catalogue.numbers[row] = np.nan
        activity.counts[:] = 0
        popularity.add(catalogue.mixture[0], activity, popularity.ARRIVED, 1.0)
    return row


@inner
def popularity_of(catalogue: CatalogueArrays, row: int) -> float:
    return popularity.probability(catalogue.mixture[0], catalogue.activity[row], catalogue.keys.meta[0].count, 0.0)
