"""Log files as one stream in time order, less what a model has had from them already."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

import numpy as np
import polars as pl

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.settings import NO_TIME, micros
from nextwatch.stream.ingest.normalise import Normaliser
from nextwatch.stream.ledger import TOO_LATE_REASON, commonest, nearly_all_bad
from nextwatch.stream.schema import ACCEPTED, FILTERED, ITEM, REJECTED, USER, Schema
from nextwatch.stream.settings import SourceSettings, StreamSettings
from nextwatch.stream.sources.files import LogFile, expand
from nextwatch.stream.sources.ordering import Sorter

CHUNK = 32768

log = logging.getLogger(__name__)


@dataclass
class FileProgress:
    name: str
    size: int
    start: int = 0  # Lines up to this one came with a shorter copy of the file.
    end: int = 0  # its last line
    taken: int = 0  # how many of its events the model has had, in time order
    finished: bool = False


Progress = dict[str, FileProgress]  # by the digest of the file's content


def find_logs(
    settings: StreamSettings,
    logs: Sequence[str | Path],
    items: Sequence[str | Path] = (),
    users: Sequence[str | Path] = (),
) -> list[tuple[str, LogFile]]:
    """Each file to read, with the name of its source. With no logs given, the `files` of all sources are read."""
    found = {}

    def add(patterns: Sequence[str | Path], role: str, source: SourceSettings, only: int | None = None) -> None:
        for path in (path for pattern in patterns for path in expand(pattern)):
            normaliser = Normaliser(settings, str(path), source, only)
            found[role, path.resolve()] = LogFile(path, normaliser, settings.input)

    add(items, "--items", SourceSettings(), ITEM)
    add(users, "--users", SourceSettings(), USER)
    given = [path for pattern in logs for path in expand(pattern)]
    wanted = {path.resolve() for path in given}
    for name, source in settings.sources.items():
        try:
            paths = [path for pattern in source.files for path in expand(pattern)]
        except InputError:
            if not given:
                raise
            continue
        add([path for path in paths if not given or source.catalogue or path.resolve() in wanted], name, source)
    claimed = {path for _, path in found}
    add([path for path in given if path.resolve() not in claimed], "", SourceSettings())
    if not found:
        raise ConfigError("there is nothing to read: name a log, or give `files` in a [sources.NAME] table")
    return [(role, file) for (role, _), file in found.items()]


class Replay:
    """Entering reads and checks all files, so that bad input is refused before anything is learned from it."""

    def __init__(
        self,
        settings: StreamSettings,
        files: list[tuple[str, LogFile]],
        progress: Progress | None = None,
        now: int = NO_TIME,
        chunk: int = CHUNK,
    ) -> None:
        self._settings, self._files, self._chunk = settings, files, chunk
        self._progress = {} if progress is None else progress
        self._too_late_before = now - micros(settings.join.window + settings.join.horizon)
        self._reading: list[FileProgress] = []
        self.total = 0
        self.skipped: list[str] = []
        schema = Schema(settings)
        has_catalogue = any(file.normaliser.catalogue for _, file in files)
        self._optional_maps = ["published_at", *(a.name for a in schema.attributes)] if has_catalogue else []

    def __enter__(self) -> "Replay":
        self._scratch = tempfile.TemporaryDirectory(prefix="nextwatch-")
        self._sorter = Sorter(Path(self._scratch.name))
        self._new: Progress = {}
        try:
            self._check([self._load(role, file) for role, file in self._files])
        except BaseException:
            self._scratch.cleanup()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._scratch.cleanup()

    @property
    def digests(self) -> list[str]:
        """Of the files that there is something to read from."""
        return list(self._new)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """The progress counts a frame as taken from the moment it is yielded."""
        self._progress |= self._new
        to_skip = np.array([file.taken for file in self._reading])
        for events in self._sorter:
            if to_skip.any():
                numbers = events["_file"].to_numpy()
                ranks = events.select(pl.int_range(pl.len()).over("_file")).to_series().to_numpy()
                events = events.filter(ranks >= to_skip[numbers])
                to_skip = np.maximum(to_skip - np.bincount(numbers, minlength=len(to_skip)), 0)
            for chunk in events.iter_slices(self._chunk):
                for number, count in chunk["_file"].value_counts().iter_rows():
                    self._reading[number].taken += count
                yield chunk.drop("_file")
        for file in self._reading:
            file.finished = True

    def _load(self, role: str, file: LogFile) -> "_Tally":
        tally = _Tally(file)
        with file.named_in_errors():
            size = file.path.stat().st_size
            digest = _digest(role, file.path, size)
        known = self._progress.get(digest)
        if (known and known.finished) or digest in self._new:
            had = "this model has had it; to read it by other rules, train in a new directory"
            log.warning("%s is skipped: %s", file.path, had if known else "it is a second copy")
            self.skipped.append(str(file.path))
            return tally
        progress = self._new[digest] = known or FileProgress(file.path.name, size, self._had(role, file.path, size))
        for events in file.events(self._optional_maps):
            progress.end = max(progress.end, events["_position"].to_numpy().max(initial=0).item())
            events = events.filter(pl.col("_position") > progress.start) if progress.start else events
            tally.add(events, NO_TIME if progress.taken or file.normaliser.catalogue else self._too_late_before)
            self._sorter.add(events.with_columns(_file=pl.lit(len(self._reading), pl.UInt32)))
            self.total += len(events)
        self.total -= progress.taken
        self._reading.append(progress)
        return tally

    def _had(self, role: str, path: Path, size: int) -> int:
        """The lines that came with an earlier, shorter state of a file that has since grown."""
        shorter = [(old.size, digest) for digest, old in self._progress.items() if old.name == path.name]
        for old_size, digest in sorted(shorter, reverse=True)[:4]:
            if old_size < size and self._progress[digest].finished and _digest(role, path, old_size) == digest:
                log.warning("%s has grown: its first %d lines are skipped", path, self._progress[digest].end)
                return self._progress[digest].end
        return 0

    def _check(self, tallies: list["_Tally"]) -> None:
        limit = self._settings.input.max_bad_share
        for catalogue in (True, False):
            group = [tally for tally in tallies if tally.file.normaliser.catalogue == catalogue]
            bad, judged = sum(tally.bad for tally in group), sum(tally.judged for tally in group)
            if bad > limit * judged:
                worst = max(group, key=lambda tally: tally.bad)
                with worst.file.named_in_errors():
                    if worst.file.columns and worst.reason.endswith("is missing"):
                        worst.file.normaliser.check_columns(worst.file.columns, self._optional_maps)
                    raise nearly_all_bad(bad / judged, worst.reason)


@dataclass
class _Tally:
    file: LogFile
    judged: int = 0
    bad: int = 0
    reason: str = ""

    def add(self, events: pl.DataFrame, too_late_before: int) -> None:
        fates = events["_fate"]
        rejected, late = (
            int((fates == REJECTED).sum()),
            int(((fates == ACCEPTED) & (events["ts"] < too_late_before)).sum()),
        )
        if rejected + late > self.bad:
            self.reason = commonest(events["_problem"].drop_nulls()) if rejected > late else TOO_LATE_REASON
        self.judged += int((fates != FILTERED).sum())
        self.bad += rejected + late


def _digest(role: str, path: Path, size: int) -> str:
    digest = hashlib.sha256(role.encode() + b"\0")
    with path.open("rb") as file:
        for start in range(0, size, 2**20):
            digest.update(file.read(min(2**20, size - start)))
    return digest.hexdigest()
