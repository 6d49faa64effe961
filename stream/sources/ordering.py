"""Puts events in time order, however many there are: sorted runs on disk, merged a range of time at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.schema import ITEM

RUN = 1_000_000  # the events held in memory
FENCES_PER_RUN = 256


def order_keys(events: pl.DataFrame) -> Array:
    """By time, and items before other events of their instant. Rows without a time come first."""
    ts = events["ts"].fill_null(-1).clip(-1, 2**61).to_numpy()
    keys: Array = 2 * ts + (events["type"].to_numpy() != ITEM)
    return keys


def stack(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames, how="diagonal")


def in_order(events: pl.DataFrame, keys: Array) -> pl.DataFrame:
    return events if (keys[1:] >= keys[:-1]).all() else events.rechunk()[np.argsort(keys, kind="stable")]


class Sorter:
    """A stable sort: events of one instant keep the order in which they were added."""

    def __init__(self, scratch: Path, run: int = RUN) -> None:
        self._scratch, self._run, self._stride = scratch, run, max(run // FENCES_PER_RUN, 1)
        self._held: list[pl.DataFrame] = []
        self._held_rows = 0
        self._keys: list[Array] = []

    def add(self, events: pl.DataFrame) -> None:
        self._held.append(events)
        self._held_rows += len(events)
        if self._held_rows >= self._run:
            self._spill()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        if self._held and not self._keys:
            yield self._release()
            return
        if self._held:
            self._spill()
        done = [0] * len(self._keys)
        for cuts in [*self._cuts(), [len(keys) for keys in self._keys]]:
            spans = [
                (run, start, stop) for run, (start, stop) in enumerate(zip(done, cuts, strict=True)) if stop > start
            ]
            if spans:
                events = stack(
                    [pl.scan_ipc(self._path(run), glob=False)[start:stop].collect() for run, start, stop in spans]
                )
                yield in_order(events, order_keys(events))
            done = cuts

    def _release(self) -> pl.DataFrame:
        events, self._held, self._held_rows = stack(self._held), [], 0
        return in_order(events, order_keys(events))

    def _spill(self) -> None:
        events, path = self._release(), self._path(len(self._keys))
        events.write_ipc(path, compression="lz4", record_batch_size=8192)
        np.save(path.with_suffix(".npy"), order_keys(events))
        self._keys.append(np.load(path.with_suffix(".npy"), mmap_mode="r"))

    def _path(self, run: int) -> Path:
        return self._scratch / f"{run}.arrow"

    def _cuts(self) -> Iterator[list[int]]:
        """Where to cut each run so that the pieces between two cuts fit in memory, even if all times are equal."""
        fences = sorted(
            (key, run, number * self._stride)
            for run, keys in enumerate(self._keys)
            for number, key in enumerate(keys[:: self._stride].tolist())
        )
        for key, fenced, row in fences[:: FENCES_PER_RUN // 2]:
            yield [
                row if run == fenced else int(np.searchsorted(keys, key, "right" if run < fenced else "left"))
                for run, keys in enumerate(self._keys)
            ]
