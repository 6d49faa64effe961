"""Reads a log file as raw rows, a block at a time."""

import contextlib
import io
import itertools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.stream.formats.delimited import read_delimited
from nextwatch.stream.formats.json_lines import field_names
from nextwatch.stream.formats.raw import Lines, Raw, line_blocks
from nextwatch.stream.normalise.names import plain
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.normalise.values import read_text
from nextwatch.stream.settings import InputSettings
from nextwatch.stream.sources.files.finding import CODECS, JSON, OTHER_CODECS, PARQUET, partition, suffix

log = logging.getLogger(__name__)


class LogFile:
    def __init__(self, path: Path, normaliser: Normaliser, settings: InputSettings) -> None:
        self.path, self.normaliser, self._settings = path, normaliser, settings
        self.codec = CODECS.get(path.suffix.lower())
        self.columns: list[str] = []
        self._from_folders = {name: value for name, value in partition(path).items() if normaliser.knows(name)}
        self.partition = urlencode(sorted(self._from_folders.items()))  # Equal bytes are equal events only within one.

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Within this, every reading sees the same bytes, though the log be appended to or renamed meanwhile."""
        with self.named_in_errors():
            if self.path.suffix.lower() in OTHER_CODECS:
                raise InputError(f"{self.path.suffix} cannot be read; unpack it, or compress it with gzip or zstd")
            self._file = pa.OSFile(str(self.path))
        with self._file:
            with self.named_in_errors():
                self._size = self._file.size()
                self.is_parquet = suffix(self.path) in PARQUET or self.content().read(4) == b"PAR1"
            yield

    def stored(self) -> pa.NativeFile:
        return self._file.get_stream(0, self._size)

    def content(self) -> pa.NativeFile:
        return pa.CompressedInputStream(self.stored(), self.codec) if self.codec else self.stored()

    def events(self, optional_maps: Collection[str]) -> Iterator[pl.DataFrame]:
        with self.named_in_errors():
            for number, raw in enumerate(self._read()):
                raw.frame = self._with_folders(raw.frame)
                if number == 0 and not self.columns:  # JSON has no header, so its fields are judged row by row.
                    self.normaliser.check_columns(raw.frame.columns, optional_maps)
                    self._mention_unused(raw.frame.columns)
                if len(raw.frame):
                    yield self.normaliser.normalise(raw)

    def _with_folders(self, frame: pl.DataFrame) -> pl.DataFrame:
        """A row's own value comes before its folder's."""
        for name, value in self._from_folders.items():
            own = next((column for column in frame if plain(column.name) == plain(name)), None)
            if own is None or not own.count():
                frame = frame.with_columns(pl.lit(value, pl.String).alias(name if own is None else own.name))
            elif own.has_nulls() and value is not None and not own.dtype.is_nested():
                frame = frame.with_columns(read_text(own).fill_null(value))
        return frame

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
        if self.is_parquet:
            yield from _read_parquet(pa.BufferReader(self.content().read()) if self.codec else self._file)
            return
        try:
            text = io.TextIOWrapper(self.content(), self._settings.encoding, errors="surrogateescape")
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
        self.columns = [*field_names(first[0][:1000]), *self._from_folders] or ["none"]
        for lines, numbers in blocks:
            filled = list(map(bytes.strip, lines))
            numbers = numbers[np.fromiter(map(bool, filled), bool, len(filled))] if b"" in filled else numbers
            if len(numbers):
                yield self.normaliser.parse_json(Lines.of(list(filter(None, filled))), numbers)


def _read_parquet(stream: pa.NativeFile) -> Iterator[Raw]:
    row = 1
    # In nanoseconds, which is the default, a date after 2262 would wrap round.
    for batch in pyarrow.parquet.ParquetFile(stream, coerce_int96_timestamp_unit="us").iter_batches(131072):
        yield Raw(pl.DataFrame(batch), np.arange(row, row + len(batch)))
        row += len(batch)
