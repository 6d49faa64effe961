"""Exports the ranker's samples as a readable table, with hashed keys turned back into text."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.threads import pipelined
from nextwatch.stream.normalise.tokens import tokens_of
from nextwatch.stream.pipeline import Pipeline

_IDS_IN_PART = 2**20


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


class _Ids:
    """The user id and the request id of every event, by its place in the stream. All but the latest are on disk."""

    def __init__(self) -> None:
        self._latest = pl.DataFrame(schema={"user_id": pl.String, "request_id": pl.String})
        self._parts, self._folder = 0, tempfile.TemporaryDirectory(prefix="nextwatch-")

    def add(self, events: pl.DataFrame) -> None:
        absent = {name: pl.lit(None, pl.String) for name in self._latest.columns if name not in events.columns}
        self._latest = self._latest.vstack(events.with_columns(**absent).select(self._latest.columns))
        while len(self._latest) >= 2 * _IDS_IN_PART:
            part = self._latest[:_IDS_IN_PART].rechunk().to_arrow()
            with pa.ipc.new_file(f"{self._folder.name}/{self._parts}", part.schema) as file:
                file.write_table(part)
            self._latest, self._parts = self._latest[_IDS_IN_PART:], self._parts + 1

    def of(self, events: Array) -> pl.DataFrame:
        parts = np.minimum(events // _IDS_IN_PART, self._parts)
        found = [self._read(part, events[parts == part] - part * _IDS_IN_PART) for part in np.unique(parts).tolist()]
        return pl.concat([self._latest[:0], *found])[np.argsort(np.argsort(parts, kind="stable"))]

    def _read(self, part: int, rows: Array) -> pl.DataFrame:
        if part == self._parts:
            return self._latest[rows]
        with pa.memory_map(f"{self._folder.name}/{part}") as file:
            return pl.DataFrame(pa.ipc.open_file(file).read_all().take(rows))

    def close(self) -> None:
        self._folder.cleanup()


class SampleTable:
    """Runs a pipeline, and yields its impression samples as data frames with a column for each feature."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._dictionary = pipeline, _Dictionary()
        self._ids = _Ids()

    def frames(self, source: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Run the events through the pipeline, and close all windows at the end."""
        with contextlib.closing(self._ids):
            yield from pipelined(self._tabulate, map(self._process, source))
            yield self._frame(self._pipeline.drain().impressions)

    def _process(self, events: pl.DataFrame) -> tuple[pl.DataFrame, list[Rows]]:
        return events, [samples.impressions for samples in self._pipeline.in_strides(events, len(events))]

    def _tabulate(self, processed: tuple[pl.DataFrame, list[Rows]]) -> pl.DataFrame:
        """It runs beside the pipeline, so it must read nothing that the pipeline changes."""
        events, parts = processed
        self._remember(events)
        return self._frame(Rows(*map(np.concatenate, zip(*parts, strict=True))))

    def _remember(self, events: pl.DataFrame) -> None:
        columns = events.to_dict()
        self._ids.add(events)
        if "item_id" in columns:
            self._dictionary.add(hash_text(columns["item_id"]), columns["item_id"])
        for attribute in self._pipeline.features.schema.spans:
            if attribute.name in columns:
                texts = tokens_of(attribute.kind, columns[attribute.name].drop_nulls())
                texts = texts if attribute.kind == "category" else texts.explode()
                self._dictionary.add(self._pipeline.encoder.keys(attribute.name, texts), texts)

    def _frame(self, samples: Rows) -> pl.DataFrame:
        head, keys, values = samples.take(np.flatnonzero(samples.head["weight"] * ~samples.head["delayed"]))
        schema, layout, words = self._pipeline.features.schema, self._pipeline.features.layout, self._dictionary
        ids = self._ids.of(head["event"])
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
