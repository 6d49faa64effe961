"""Exports the ranker's samples as a readable table, with hashed keys turned back into text."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.stream.normalise.tokens import tokens_of
from nextwatch.stream.pipeline import Pipeline


class _Dictionary:
    """A reverse lookup from hashed keys to their text."""

    def __init__(self) -> None:
        self._keys, self._places = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._texts = pl.Series([None], dtype=pl.String)

    def add(self, keys: Array, texts: pl.Series) -> None:
        keys, firsts = np.unique(keys, return_index=True)
        at = np.searchsorted(self._keys, keys)
        new = self._keys[at.clip(max=len(self._keys) - 1)] != keys
        if new.any():
            self._keys = np.insert(self._keys, at[new], keys[new])
            self._places = np.insert(self._places, at[new], len(self._texts) + np.arange(new.sum()))
            self._texts.extend(texts.gather(firsts[new]))

    def texts(self, keys: Array) -> pl.Series:
        return self._texts.gather(self._places[np.searchsorted(self._keys, keys)])

    def lists(self, keys: Array) -> pl.Series:
        present = keys != 0
        ends = present.sum(axis=1).cumsum()
        texts = self.texts(keys[present]).to_arrow()
        return pl.Series(pa.LargeListArray.from_arrays(np.concatenate([[0], ends]), texts))


class SampleTable:
    """Runs a pipeline, and yields its impression samples as data frames with a column for each feature."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._dictionary = pipeline, _Dictionary()
        self._ids = pl.DataFrame(schema={"user_id": pl.String, "request_id": pl.String})
        self._first_event = 0  # the offset in the stream of the first row of `_ids`

    def frames(self, source: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Run the events through the pipeline, and close all windows at the end."""
        for events in source:
            self._remember(events)
            yield self._frame(self._pipeline.process(events).impressions)
            oldest = self._pipeline.pending.oldest_event
            done = len(self._ids) if oldest is None else oldest - self._first_event
            self._ids, self._first_event = self._ids[done:], self._first_event + done
        yield self._frame(self._pipeline.drain().impressions)

    def _remember(self, events: pl.DataFrame) -> None:
        columns = events.to_dict()
        ids = {name: columns.get(name, pl.lit(None, pl.String)) for name in self._ids.columns}
        self._ids = self._ids.vstack(events.with_columns(**ids).select(self._ids.columns))
        if "item_id" in columns:
            self._dictionary.add(hash_text(columns["item_id"]), columns["item_id"])
        for attribute in self._pipeline.features.schema.spans:
            if attribute.name in columns:
                texts = tokens_of(attribute.kind, columns[attribute.name].drop_nulls())
                texts = texts if attribute.kind == "category" else texts.explode()
                self._dictionary.add(self._pipeline.encoder.keys(attribute.name, texts), texts)

    def _frame(self, samples: Rows) -> pl.DataFrame:
        head, keys, values = samples.take(np.flatnonzero(samples.head["weight"]))
        schema, layout, words = self._pipeline.features.schema, self._pipeline.features.layout, self._dictionary
        ids = self._ids[head["event"] - self._first_event]
        categories = {}
        for attribute in schema.spans:
            start, stop = (layout.item | layout.profile)[attribute.name]
            is_list = attribute.kind != "category"
            categories[attribute.name] = words.lists(keys[:, start:stop]) if is_list else words.texts(keys[:, start])
        columns = {
            "ts": pl.Series(head["ts"]).cast(pl.Datetime("us", "UTC")),
            "user_id": ids["user_id"],
            "item_id": words.texts(keys[:, 0]),
            "request_id": ids["request_id"],
            "scene": categories.pop("scene"),
            "watched": head["watched"] & ~head["earlier_watched"],
            "watch_seconds": (head["seconds"].astype(float) - head["earlier_seconds"]).round(3),
            "weight": head["weight"].astype(float),
            "emphasis": head["emphasis"].astype(float),
            "late": head["late"].copy(),
            "earlier_seconds": head["earlier_seconds"].astype(float).round(3),
            "earlier_emphasis": head["earlier_emphasis"].astype(float),
            "history": words.lists(keys[:, slice(*layout.history)][:, ::-1]),
        }
        numbers = dict(zip(layout.impression_values, values.T.copy(), strict=True))
        frame = pl.DataFrame(columns | categories | numbers, nan_to_null=True)
        frame = frame.drop(layout.impression_values[column] for column in layout.tower_scores)
        return frame.cast({"previous_impressions": pl.Int64})
