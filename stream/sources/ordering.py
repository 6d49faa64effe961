"""Puts events in time order, however many there are: sorted runs on disk, merged a range of time at a time."""

import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.schema import ITEM

RUN = 1_000_000  # the events held in memory
FENCES_PER_RUN = 256
BATCH = 8192  # the events that are compressed together


def order_keys(events: pl.DataFrame) -> Array:
    """Sort keys: by time, with item updates before the other events of their instant. Rows with no time come first."""
    ts = events["ts"].fill_null(-1).clip(-1, 2**61).to_numpy()
    keys: Array = 2 * ts + (events["type"].to_numpy() != ITEM)
    return keys


def stack(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames, how="diagonal")


def in_order(events: pl.DataFrame, keys: Array) -> pl.DataFrame:
    return events if (keys[1:] >= keys[:-1]).all() else events.rechunk()[np.argsort(keys, kind="stable")]


class _Run(NamedTuple):
    rows: int
    offsets: list[int]  # of each batch in the file, and last of the run's keys


class Sorter:
    """An external merge sort by event time. It is stable: events of one instant keep the order they were added in.

    The runs share one temporary file. It has no name, so nothing is left of it however the process ends.
    """

    def __init__(self, folder: Path | None = None, run: int = RUN) -> None:
        self._folder, self._run, self._stride = folder, run, max(run // FENCES_PER_RUN, 1)
        self._held: list[pl.DataFrame] = []
        self._held_rows = 0
        self._runs: list[_Run] = []
        self._file: IO[bytes] | None = None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def add(self, events: pl.DataFrame) -> None:
        if len(events):
            self._held.append(events)
        self._held_rows += len(events)
        if self._held_rows >= self._run:
            self._spill()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        if not self._file:
            yield from [self._release()] if self._held else []
            return
        if self._held:
            self._spill()
        mapped = np.memmap(self._file, np.uint8, "r")
        keys = [np.frombuffer(mapped, np.int64, run.rows, run.offsets[-1]) for run in self._runs]
        done = [0] * len(keys)
        for cuts in [*self._cuts(keys), [run.rows for run in self._runs]]:
            spans = zip(self._runs, done, cuts, strict=True)
            if pieces := [_read(self._file, run, start, stop) for run, start, stop in spans if stop > start]:
                events = stack(pieces)
                yield in_order(events, order_keys(events))
            done = cuts

    def _release(self) -> pl.DataFrame:
        events, self._held, self._held_rows = stack(self._held), [], 0
        return in_order(events, order_keys(events))

    def _spill(self) -> None:
        events = self._release()
        file = self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        offsets = [file.tell()]
        for batch in events.iter_slices(BATCH):
            batch.write_ipc_stream(packed := io.BytesIO(), compression="lz4")
            file.write(packed.getbuffer())
            file.write(bytes(-file.tell() % 8))  # numpy would copy keys that are not aligned for every search.
            offsets.append(file.tell())
        file.write(order_keys(events).data)
        file.flush()
        self._runs.append(_Run(len(events), offsets))

    def _cuts(self, all_keys: list[Array]) -> Iterator[list[int]]:
        """Where to cut each run so that the pieces between two cuts fit in memory, even if all times are equal."""
        fences = sorted(
            (key, run, number * self._stride)
            for run, keys in enumerate(all_keys)
            for number, key in enumerate(keys[:: self._stride].tolist())
        )
        for key, fenced, row in fences[:: FENCES_PER_RUN // 2]:
            yield [
                row if run == fenced else int(np.searchsorted(keys, key, "right" if run < fenced else "left"))
                for run, keys in enumerate(all_keys)
            ]


def _read(file: IO[bytes], run: _Run, start: int, stop: int) -> pl.DataFrame:
    offsets = run.offsets[start // BATCH : (stop - 1) // BATCH + 2]
    file.seek(offsets[0])
    batches = [pl.read_ipc_stream(file.read(size)) for size in np.diff(offsets).tolist()]
    return pl.concat(batches).slice(start % BATCH, stop - start)
