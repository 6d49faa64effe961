"""Replays log files as one stream in time order, leaving out what a model has already consumed."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.team import ALONE, Team
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.schema import ACCEPTED, ITEM, REJECTED, USER, Schema
from nextwatch.stream.screening.clock import Clock
from nextwatch.stream.settings import SourceSettings, StreamSettings
from nextwatch.stream.sources.files.checking import Tally, check, summed
from nextwatch.stream.sources.files.finding import Location, NoLogsError, expand
from nextwatch.stream.sources.files.logs import LogFile
from nextwatch.stream.sources.files.progress import LineRange, Progress, ProgressTracker
from nextwatch.stream.sources.files.sharing import chunks, dealt_out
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

    Each rank of a `team` gets a share of every frame, with an `_order` among all, and knows the progress of all.
    """

    def __init__(
        self,
        settings: StreamSettings,
        files: list[tuple[str, LogFile]],
        progress: Progress | None = None,
        clock: Clock | None = None,
        chunk: int = CHUNK,
        team: Team = ALONE,
    ) -> None:
        self._settings, self._files, self._clock, self._chunk = settings, files, clock, chunk
        self._progress = {} if progress is None else progress
        self._reading: list[LineRange] = []
        self._team = team
        self.total = self.done = 0  # the rows that are to come, and those that have come
        self.traffic = 0  # the rows in the files of which `is_traffic` holds
        self._optional_maps = optional_maps(settings, files)

    def __enter__(self) -> Replay:
        self._sorter, self._tracker = Sorter(), ProgressTracker(self._progress)
        try:
            check(self._load(), self._settings.input, self._optional_maps)
        except BaseException:
            self._sorter.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._sorter.close()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """The progress counts a frame as taken from the moment it is yielded."""
        self._progress |= self._tracker.reading
        to_skip = np.array([part.taken for part in self._reading])
        ends = np.array([part.progress.end for part in self._reading])
        for events, own, numbers, positions in chunks(self._team, self._sorter, self._chunk):
            if to_skip.any():
                ranks = pl.DataFrame({"part": numbers}).select(pl.int_range(pl.len()).over("part")).to_series()
                new = ranks.to_numpy() >= to_skip[numbers]
                to_skip = np.maximum(to_skip - np.bincount(numbers, minlength=len(to_skip)), 0)
                events, numbers, positions = events.filter(new[own]), numbers[new], positions[new]
            counts = np.bincount(numbers)
            for number in np.flatnonzero(counts):
                self._reading[number].progress.taken += int(counts[number])
            for number in numbers[positions == ends[numbers]]:
                self._reading[number].progress.taken_from_end += 1
            self.done += len(numbers)
            if len(numbers):
                yield events.drop("_part")
        for part in self._reading:
            part.progress.finished = True

    def _load(self) -> list[Tally]:
        """Put all new events into the sorter, and return what each file has."""
        files = self._tracker.without_finished_objects(self._files)
        self._check_alike(len(files))
        tallies = [Tally(file) for _, file in files]
        with contextlib.closing(self._blocks(files)) as blocks:
            for (index, parts), block, end in dealt_out(self._team, blocks):
                last = self._reading[parts[0]].progress
                last.end = max(last.end, end)
                clock = None if any(self._reading[number].taken for number in parts) else self._clock
                for number in parts if len(block) else ():
                    events = judged = self._reading[number].select(block)
                    if self._reading[number].mid_line and self._progress:
                        # A cut line is no reason to refuse a log that is followed.
                        judged = events.filter((pl.col("_position") < last.end) | (pl.col("_fate") != REJECTED))
                    tallies[index].add(judged, clock)
                    self._sorter.add(events.with_columns(_part=pl.lit(number, pl.UInt32)))
                    self.total += len(events)
                    self.traffic += int(is_traffic(events).sum())
        self.total, self.traffic = map(sum, zip(*self._team.all_gather((self.total, self.traffic)), strict=True))
        self.total -= sum(part.taken for part in self._reading)
        return summed(self._team, tallies)

    def _blocks(
        self, files: list[tuple[str, LogFile]]
    ) -> Generator[tuple[tuple[int, range], Callable[[], pl.DataFrame]]]:
        """Each block of the files that have new lines, with its file's index and the numbers of that file's parts."""
        with ThreadPoolExecutor(AHEAD) as pool:
            for index, (role, file) in enumerate(files):
                for _, coming in files[index : index + AHEAD]:
                    coming.prefetch(pool)
                with file.opened():
                    with file.named_in_errors():
                        parts = self._tracker.ranges_to_read(role, file)
                    self._check_alike(list(itertools.islice(reversed(self._tracker.reading), len(parts))))
                    numbers = range(len(self._reading), len(self._reading) + len(parts))
                    self._reading += parts
                    for read in file.blocks(self._optional_maps) if parts else ():
                        yield (index, numbers), read

    def _check_alike(self, value: object) -> None:
        if not self._team.alike(value):
            raise InputError("the ranks have found different logs; every node must see the same files")
