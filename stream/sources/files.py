"""Finds log files and reads them as raw rows, a block at a time."""

import contextlib
import glob
import io
import itertools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.stream.ingest.delimited import read_delimited
from nextwatch.stream.ingest.json_lines import field_names
from nextwatch.stream.ingest.normalise import Normaliser
from nextwatch.stream.ingest.raw import Lines, Raw, line_blocks
from nextwatch.stream.settings import InputSettings

CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
JSON, PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
_SUFFIXES = (*JSON, *PARQUET, ".csv", ".tsv", ".txt", ".log")

log = logging.getLogger(__name__)


def expand(pattern: str | Path) -> list[Path]:
    """The file, the logs under the folder, or those that the glob matches, in order of name."""
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = []
    for match in matches:
        inside = sorted(match.rglob("*")) if match.is_dir() else []
        files += [file for file in inside if _is_log(file, match)] if match.is_dir() else [match]
    if not files:
        raise InputError(f"{pattern}: " + ("it holds no log files" if matches else "there is no such file"))
    for file in files:
        if not file.is_file():
            raise InputError(f"{file}: logs are read more than once, so this must be a regular file, not a pipe")
    return list(dict.fromkeys(files))


def _is_log(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
    return file.is_file() and not hidden and suffix(file) in _SUFFIXES


def suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


class LogFile:
    def __init__(self, path: Path, normaliser: Normaliser, settings: InputSettings) -> None:
        self.path, self.normaliser, self._settings = path, normaliser, settings
        self.columns: list[str] = []

    def events(self, optional_maps: Collection[str]) -> Iterator[pl.DataFrame]:
        with self.named_in_errors():
            for number, raw in enumerate(self._read()):
                if number == 0 and not self.columns:  # JSON has no header, so its fields are judged row by row.
                    self.normaliser.check_columns(raw.frame.columns, optional_maps)
                    self._mention_unused(raw.frame.columns)
                if len(raw.frame):
                    yield self.normaliser.normalise(raw)

    def _mention_unused(self, columns: list[str]) -> None:
        unused = [name for name in columns if not self.normaliser.knows(name)]
        if unused and self.normaliser.reads_only_watches(columns):
            log.warning(
                "%s has no `type` or `watched`, so every row counts as a watch. If one of %s says whether it was, "
                "give --map watched=COLUMN, and train in a new directory.",
                *(self.path, ", ".join(unused)),
            )

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"{self.path}: {error}") from None

    def _read(self) -> Iterator[Raw]:
        with pa.input_stream(self.path, CODECS.get(self.path.suffix.lower())) as stream:
            if suffix(self.path) in PARQUET:
                yield from _read_parquet(stream if stream.seekable() else pa.BufferReader(stream.read_buffer()))
                return
            try:
                text = io.TextIOWrapper(stream, self._settings.encoding, errors="surrogateescape")
            except LookupError as error:
                raise ConfigError(f"input.encoding: {error}") from None
            yield from self._read_text(text)

    def _read_text(self, text: io.TextIOWrapper) -> Iterator[Raw]:
        limit = self._settings.max_event_size
        blocks = line_blocks(text, limit)
        first = next(blocks, None)
        if first is None:
            return
        start = b"".join(first[0][:100]).lstrip()
        if b"\0" in start[:100]:
            raise InputError('this is not UTF-8 text; if it is text, set input.encoding, such as "utf-16"')
        blocks = itertools.chain([first], blocks)
        if suffix(self.path) not in JSON and not start.startswith(b"{"):
            yield from read_delimited(blocks, self.normaliser.knows, limit)
            return
        if start.startswith(b"[") or first[0][0].strip() == b"{":
            raise InputError("this is one JSON document, but JSON Lines is needed: one object on each line")
        self.columns = field_names(first[0][:1000]) or ["none"]
        for lines, numbers in blocks:
            filled = list(map(bytes.strip, lines))
            numbers = numbers[np.fromiter(map(bool, filled), bool, len(filled))] if b"" in filled else numbers
            if len(numbers):
                yield self.normaliser.parse_json(Lines.of(list(filter(None, filled))), numbers, self.columns)


def _read_parquet(stream: pa.NativeFile) -> Iterator[Raw]:
    row = 1
    for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(131072):
        yield Raw(pl.DataFrame(batch), np.arange(row, row + len(batch)))
        row += len(batch)
