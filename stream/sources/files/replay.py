"""Replays log files as one stream in time order, leaving out what a model has already consumed."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from nextwatch.core.errors import ConfigError
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.schema import ACCEPTED, ITEM, REJECTED, USER, Schema
from nextwatch.stream.screening.clock import Clock
from nextwatch.stream.settings import SourceSettings, StreamSettings
from nextwatch.stream.sources.files.checking import Tally, check
from nextwatch.stream.sources.files.finding import Location, NoLogsError, expand
from nextwatch.stream.sources.files.logs import LogFile
from nextwatch.stream.sources.files.progress import LineRange, Progress, ProgressTracker
from nextwatch.stream.sources.ordering import Sorter

CHUNK = 32768
AHEAD = 8  # the objects in a bucket that are downloaded at once


def find_logs(
    settings: StreamSettings,
    logs: Sequence[str | Path],
    items: Sequence[str | Path] = (),
    users: Sequence[str | Path] = (),
) -> list[tuple[str, LogFile]]:
    """Each file to read, with the name of its source. With no logs given, the `files` of all sources are read."""
    found, expanded = {}, functools.cache(expand)

    def paths_of(patterns: Sequence[str | Path]) -> list[Location]:
        return [path for pattern in patterns for path in expanded(pattern)]

    def add(paths: list[Location], role: str, source: SourceSettings, only: int | None = None) -> None:
        for path in paths:
            file = LogFile(path, Normaliser(settings, str(path), source, only), settings.input)
            found[role, path.resolve(), file.partition] = file

    add(paths_of(items), "--items", SourceSettings(), ITEM)
    add(paths_of(users), "--users", SourceSettings(), USER)
    given = paths_of(logs)
    wanted = {path.resolve() for path in given}
    for name, source in settings.sources.items():
        try:
            paths = paths_of(source.files)
        except NoLogsError:
            if not given:
                raise
            continue
        add([path for path in paths if not given or source.catalogue or path.resolve() in wanted], name, source)
    claimed = {path for _, path, _ in found}
    add([path for path in given if path.resolve() not in claimed], "", SourceSettings())
    if not found:
        raise ConfigError("there is nothing to read: name a log, or give `files` in a [sources.NAME] table")
    return [(role, file) for (role, _, _), file in found.items()]


def optional_maps(settings: StreamSettings, files: list[tuple[str, LogFile]]) -> list[str]:
    """The fields whose maps may be meant for a catalogue, so that a log need not have their columns."""
    has_catalogue = any(file.normaliser.catalogue for _, file in files)
    return ["published_at", *(a.name for a in Schema(settings).attributes)] if has_catalogue else []


def is_traffic(events: pl.DataFrame) -> pl.Series:
    """Which rows are neither filtered, nor rejected, nor from a catalogue."""
    return (events["_fate"] == ACCEPTED) & ~events["_catalogue"]


class Replay:
    """Iterates over the clean events of some files in time order, in frames of up to `chunk` events.

    Entering it reads and checks all files, so that bad input is refused before anything is learned from it. It keeps
    `progress` up to date with what it has yielded, for the caller to checkpoint.
    """

    def __init__(
        self,
        settings: StreamSettings,
        files: list[tuple[str, LogFile]],
        progress: Progress | None = None,
        clock: Clock | None = None,
        chunk: int = CHUNK,
    ) -> None:
        self._settings, self._files, self._clock, self._chunk = settings, files, clock, chunk
        self._progress = {} if progress is None else progress
        self._reading: list[LineRange] = []
        self.total = 0  # the rows that are to come
        self.traffic = 0  # the rows in the files of which `is_traffic` holds
        self._optional_maps = optional_maps(settings, files)

    def __enter__(self) -> Replay:
        self._sorter, self._tracker = Sorter(), ProgressTracker(self._progress)
        try:
            check(list(self._load_all()), self._settings.input, self._optional_maps)
        except BaseException:
            self._sorter.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._sorter.close()

    @property
    def digests(self) -> list[str]:
        """The digests of the files that have something new to read."""
        return list(self._tracker.reading)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """The progress counts a frame as taken from the moment it is yielded."""
        self._progress |= self._tracker.reading
        to_skip = np.array([part.taken for part in self._reading])
        ends = np.array([part.progress.end for part in self._reading])
        for events in self._sorter:
            if to_skip.any():
                numbers = events["_part"].to_numpy()
                ranks = events.select(pl.int_range(pl.len()).over("_part")).to_series().to_numpy()
                events = events.filter(ranks >= to_skip[numbers])
                to_skip = np.maximum(to_skip - np.bincount(numbers, minlength=len(to_skip)), 0)
            for chunk in events.iter_slices(self._chunk):
                for number, count in chunk["_part"].value_counts().iter_rows():
                    self._reading[number].progress.taken += count
                numbers = chunk["_part"].to_numpy()
                for number in numbers[chunk["_position"].to_numpy() == ends[numbers]]:
                    self._reading[number].progress.taken_from_end += 1
                yield chunk.drop("_part")
        for part in self._reading:
            part.progress.finished = True

    def _load_all(self) -> Iterator[Tally]:
        files = self._tracker.without_finished_objects(self._files)
        with ThreadPoolExecutor(AHEAD) as pool:
            for number, (role, file) in enumerate(files):
                for _, coming in files[number : number + AHEAD]:
                    coming.prefetch(pool)
                yield self._load(role, file)

    def _load(self, role: str, file: LogFile) -> Tally:
        tally = Tally(file)
        with file.opened():
            with file.named_in_errors():
                parts = self._tracker.ranges_to_read(role, file)
            if not parts:
                return tally
            taken, last = sum(part.taken for part in parts), parts[0].progress
            for block in file.events(self._optional_maps):
                last.end = max(last.end, block["_position"].to_numpy().max(initial=0).item())
                for number, part in enumerate(parts, len(self._reading)):
                    events = judged = part.select(block)
                    if part.mid_line and self._progress:  # A cut line is no reason to refuse a log that is followed.
                        judged = events.filter((pl.col("_position") < last.end) | (pl.col("_fate") != REJECTED))
                    tally.add(judged, None if taken else self._clock)
                    self._sorter.add(events.with_columns(_part=pl.lit(number, pl.UInt32)))
                    self.total += len(events)
                    self.traffic += int(is_traffic(events).sum())
        self.total -= taken
        self._reading += parts
        return tally
