"""Opens a log file, and passes its bytes through the decoder and the normaliser a block at a time."""

import contextlib
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from urllib.parse import urlencode

import polars as pl
import pyarrow as pa

from nextwatch.core.errors import InputError
from nextwatch.stream.formats.decoder import Decoder
from nextwatch.stream.formats.names import canonical
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.normalise.values import read_text
from nextwatch.stream.settings import InputSettings
from nextwatch.stream.sources.files.finding import CODECS, OTHER_CODECS, partition, suffix

_NUMBER_OR_DATE = re.compile(r"\d[-+\d.,:/ TZ]*")

log = logging.getLogger(__name__)


class LogFile:
    """One log file, with the decoder and the normaliser that turn its bytes into clean events.

    Hive-style `key=value` folders above the file are its partition, and act as columns of all its rows.
    """

    def __init__(self, path: Path, normaliser: Normaliser, settings: InputSettings) -> None:
        self.path, self.normaliser = path, normaliser
        self._decoder = Decoder(settings, normaliser.projection, normaliser.source)
        self.codec, self._is_used = CODECS.get(path.suffix.lower()), normaliser.projection.includes
        self.columns: list[str] = []  # If the file has no header: the fields of its first rows, for error messages.
        self._from_folders = {name: value for name, value in partition(path).items() if self._is_used(name)}
        self.partition = urlencode(sorted(self._from_folders.items()))  # Files are copies only within one partition.

    def is_at(self, path: Path) -> bool:
        return path.exists() and path.samefile(self.path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """While it is open, every read sees the same bytes, even if the log is appended to or renamed meanwhile."""
        with self.named_in_errors():
            if self.path.suffix.lower() in OTHER_CODECS:
                raise InputError(f"{self.path.suffix} cannot be read; unpack it, or compress it with gzip or zstd")
            self._file = pa.OSFile(str(self.path))
        with self._file:
            with self.named_in_errors():
                self._size = self._file.size()
                self.binary_format = self._decoder.binary_format(self.content(), suffix(self.path))
            yield

    def stored(self) -> pa.NativeFile:
        """The bytes as they are on disk. `content` gives them decompressed."""
        return self._file.get_stream(0, self._size)

    def content(self) -> pa.NativeFile:
        return pa.CompressedInputStream(self.stored(), self.codec) if self.codec else self.stored()

    def events(self, optional_maps: Collection[str]) -> Iterator[pl.DataFrame]:
        with self.named_in_errors():
            content = self._file if self.binary_format and not self.codec else self.content()  # The former can seek.
            for number, batch in enumerate(self._decoder.decode_file(content, self.binary_format, suffix(self.path))):
                batch.frame = self._with_folders(batch.frame)
                if number == 0 and batch.keys is not None:  # With no header, the fields are checked row by row.
                    self.columns = [*batch.keys, *self._from_folders] or ["none"]
                elif number == 0:
                    self._check_header(batch.frame.columns, optional_maps)
                    self._mention_unused(batch.frame.columns)
                if len(batch.frame):
                    yield self.normaliser.normalise(batch)

    def _with_folders(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Add the columns of the partition. A row's own value takes precedence over its folder's."""
        for name, value in self._from_folders.items():
            own = next((column for column in frame if canonical(column.name) == canonical(name)), None)
            if own is None or not own.count():
                frame = frame.with_columns(pl.lit(value, pl.String).alias(name if own is None else own.name))
            elif own.has_nulls() and value is not None and not own.dtype.is_nested():
                frame = frame.with_columns(read_text(own).fill_null(value))
        return frame

    def _check_header(self, columns: list[str], optional_maps: Collection[str]) -> None:
        try:
            self.normaliser.check_columns(columns, optional_maps)
        except InputError:
            if self.binary_format or sum(map(self._is_used, columns)) > 1 + len(self._from_folders):
                raise
            if value := next(filter(_NUMBER_OR_DATE.fullmatch, columns), None):
                raise InputError(
                    f"there seems to be no header, as {value!r} is no column's name. Name the columns in a "
                    '[sources.NAME] table that has this file in `files`: columns = ["user_id", "item_id", "ts", ...]'
                ) from None
            raise

    def _mention_unused(self, columns: list[str]) -> None:
        unused = [name for name in columns if not self._is_used(name)]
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
            raise InputError(f"{self.normaliser.label}: {error}") from None
