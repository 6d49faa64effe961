"""Tracks which lines of a log a model has consumed, even once the file has grown, been renamed or been compressed."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import polars as pl

from nextwatch.stream.sources.files.bucket_path import BucketPath
from nextwatch.stream.sources.files.logs import LogFile

_ADVICE = "to read by other rules, train in a new directory"
_BLOCK = 2**20
_LINE_ENDS = (b"\n", b"\r")

log = logging.getLogger(__name__)


@dataclass
class FileProgress:
    """How far one version of a file has been consumed, as a checkpoint stores it. Appending makes a new version."""

    name: str
    size: int
    start: int = 0  # Lines up to this one came with a shorter copy of the file.
    end: int = 0  # its last line
    taken: int = 0  # how many of its events the model has had, in time order
    finished: bool = False
    taken_from_end: int = 0  # how many of those came from the last line
    unpacked: str = ""  # If the file is compressed: the digest of its text,
    unpacked_size: int = 0  # and the size of that.
    partition: str | None = None  # None if it was not recorded; the record then stands for any.
    objects: list[str] = field(default_factory=list)  # the `_object_tag` of each object in a bucket that had it


Progress = dict[str, FileProgress]  # by the digest of the file's content, followed by its partition


class LineRange(NamedTuple):
    """The lines that one version of a file added: those after `progress.start`, up to `end`."""

    progress: FileProgress
    end: int | None = None  # None is the end of the file.
    mid_line: bool = False  # It ends with the file, on a line that may be half written.

    @property
    def taken(self) -> int:
        without_end = self.end is not None and self.end < self.progress.end
        return self.progress.taken - without_end * self.progress.taken_from_end

    def select(self, events: pl.DataFrame) -> pl.DataFrame:
        if self.end is not None:
            events = events.filter(pl.col("_position") <= self.end)
        return events.filter(pl.col("_position") > self.progress.start) if self.progress.start else events


class _Prefix(NamedTuple):
    digest: str
    size: int
    mid_line: bool  # It stops within a line.


class ProgressTracker:
    """Works out, for one replay, which lines of each file are new to the model.

    A file is recognised by the SHA-256 of its content, and a file that has grown by that of its beginning. `reading`
    gathers the progress records of all the ranges that have been handed out.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.reading: Progress = {}
        self._seen: Progress = {}
        self._keys = {old.unpacked + (old.partition or ""): key for key, old in progress.items() if old.unpacked}
        self._keys |= {key: key for key in progress}
        self._sizes = sorted({size for old in progress.values() for size in (old.size, old.unpacked_size) if size})

    def without_finished_objects(self, files: list[tuple[str, LogFile]]) -> list[tuple[str, LogFile]]:
        """Leave out the objects in buckets that the model has finished, which takes no download to tell."""
        finished = {tag for old in self._progress.values() if old.finished for tag in old.objects}
        rest = [(role, file) for role, file in files if _object_tag(role, file) not in finished]
        if skipped := len(files) - len(rest):
            log.warning("%d of the files in buckets are skipped: this model has had them; %s", skipped, _ADVICE)
        return rest

    def ranges_to_read(self, role: str, file: LogFile) -> list[LineRange]:
        """The last range comes first. A file has none if the model has finished it, or this replay has met it."""
        [whole] = _prefixes(role, file.stored())
        key = self._find(whole.digest, file) or whole.digest + file.partition
        known = self._progress.get(key)
        if known and known.finished:
            _note_object(known, role, file)
            log.warning("%s is skipped: this model has had it; %s", file.path, _ADVICE)
            return []
        sizes = [] if file.binary_format else self._sizes
        prefixes = list(_prefixes(role, file.content(), sizes)) if sizes or file.codec else [whole]
        text = prefixes[-1]
        if first := self.reading.get(key) or self._seen.get(text.digest + file.partition):
            _note_object(first, role, file)
            log.warning("%s is skipped: it is a second copy", file.path)
            return []
        if file.codec and sizes:  # Older records know a compressed file only by its stored bytes.
            prefixes += [prefix._replace(mid_line=False) for prefix in _prefixes(role, file.stored(), sizes)]
        earlier = self._earlier_ranges(prefixes, file)
        earlier.pop(key, None)
        if known is None:
            start = max((part.end or 0 for part in earlier.values()), default=0)
            known = FileProgress(file.path.name, whole.size, start, start, partition=file.partition)
            if file.codec:
                known.unpacked, known.unpacked_size = text.digest, text.size
        self._seen[text.digest + file.partition] = known
        _note_object(known, role, file)
        parts, lowest = {key: LineRange(known, None, text.mid_line and not file.binary_format)}, known.start
        for old_key, part in earlier.items():
            if (part.end or 0) <= lowest:  # Otherwise a later version has taken its lines over.
                lowest = min(lowest, part.progress.start)
                if not part.progress.finished and old_key not in self.reading:
                    parts[old_key] = part
        if skipped := min(part.progress.start for part in parts.values()):
            log.warning("the first %d lines of %s are skipped: this model has had them", skipped, file.path)
        self.reading |= {key: part.progress for key, part in parts.items()}
        return list(parts.values())

    def _find(self, digest: str, file: LogFile) -> str | None:
        if key := self._keys.get(digest + file.partition):
            return key
        return digest if digest in self._progress and self._progress[digest].partition is None else None

    def _earlier_ranges(self, prefixes: list[_Prefix], file: LogFile) -> dict[str, LineRange]:
        """The range of each recorded version that the file begins with, the last first."""
        parts: dict[str, LineRange] = {}
        for prefix in prefixes:
            if key := self._find(prefix.digest, file):
                old = self._progress[key]
                parts.setdefault(key, LineRange(old, max(old.end - prefix.mid_line, old.start)))
        return dict(sorted(parts.items(), key=lambda pair: (pair[1].end, pair[1].progress.start), reverse=True))


def _object_tag(role: str, file: LogFile) -> str | None:
    """Identifies one version of an object in a bucket, as one source reads it."""
    if not isinstance(file.path, BucketPath) or not file.path.etag:
        return None
    facts = role, str(file.path), file.path.etag.strip('"'), file.path.size, file.partition
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _note_object(progress: FileProgress, role: str, file: LogFile) -> None:
    if (tag := _object_tag(role, file)) and tag not in progress.objects:
        progress.objects.append(tag)


def _prefixes(role: str, stream: IO[bytes], sizes: Sequence[int] = ()) -> Iterator[_Prefix]:
    """Hash the stream's first bytes for each of these ascending sizes, and last the whole stream."""
    digest, done, before = hashlib.sha256(role.encode() + b"\0"), 0, b""
    cuts = iter(sizes)
    cut = next(cuts, None)
    while block := stream.read(_BLOCK):
        hashed = 0
        while cut is not None and (at := cut - done) < len(block):
            digest.update(block[hashed:at])
            mid_line = _is_mid_line(before + block[max(at - 2, 0) : at], block[at : at + 2])
            yield _Prefix(digest.hexdigest(), cut, mid_line)
            hashed, cut = at, next(cuts, None)
        digest.update(block[hashed:])
        done, before = done + len(block), block[-2:]
    yield _Prefix(digest.hexdigest(), done, _is_mid_line(before, b""))


def _is_mid_line(before: bytes, after: bytes) -> bool:
    """In UTF-16 a line end has a zero byte on one side."""
    return not (before.rstrip(b"\0").endswith(_LINE_ENDS) or after.lstrip(b"\0").startswith(_LINE_ENDS))
