"""Opens a log file, and passes its bytes through the decoder and the normaliser a block at a time."""

import contextlib
import functools
import io
import logging
import re
import shutil
import tempfile
from collections.abc import Buffer, Callable, Collection, Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from urllib.parse import urlencode

import polars as pl
import pyarrow as pa

from nextwatch.core.errors import InputError
from nextwatch.stream.formats.batch import DecodedBatch
from nextwatch.stream.formats.decoder import Decoder, Deferred
from nextwatch.stream.formats.names import canonical
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.normalise.values import read_text
from nextwatch.stream.settings import InputSettings
from nextwatch.stream.sources.files.bucket_path import PART, BucketPath, ObjectReader
from nextwatch.stream.sources.files.finding import CODECS, OTHER_CODECS, Location, last_suffix, partition, suffix

_NUMBER_OR_DATE = re.compile(r"\d[-+\d.,:/ TZ]*")

log = logging.getLogger(__name__)


class LogFile:
    """One log file, with the decoder and the normaliser that turn its bytes into clean events.

    Hive-style `key=value` folders above the file are its partition, and act as columns of all its rows.
    """

    def __init__(self, path: Location, normaliser: Normaliser, settings: InputSettings) -> None:
        self.path, self.normaliser = path, normaliser
        self._decoder = Decoder(settings, normaliser.projection, normaliser.source)
        self.codec, self._is_used = CODECS.get(last_suffix(path)), normaliser.projection.includes
        self.columns: list[str] = []  # If the file has no header: the fields of its first rows, for error messages.
        self._from_folders = {name: value for name, value in partition(path).items() if self._is_used(name)}
        self.partition = urlencode(sorted(self._from_folders.items()))  # Files are copies only within one partition.
        self._prefetched: Future[Buffer] | None = None

    def is_at(self, path: Path) -> bool:
        return isinstance(self.path, Path) and path.exists() and path.samefile(self.path)

    def prefetch(self, pool: Executor) -> None:
        """Begin to download a small object, as most of its time is spent waiting for the store."""
        if isinstance(self.path, BucketPath) and self.path.size <= PART and not self._prefetched:
            self._prefetched = pool.submit(self.path.read, 0, self.path.size)

    @contextlib.contextmanager
    def opened(self, whole: bool = True) -> Iterator[None]:
        """While it is open, every read sees the same bytes, even if the log is appended to or renamed meanwhile.

        `whole` says that all of it will be read, and more than once.
        """
        with contextlib.ExitStack() as stack:
            with self.named_in_errors():
                if (packing := last_suffix(self.path)) in OTHER_CODECS:
                    raise InputError(f"{packing} cannot be read; unpack it, or compress it with gzip or zstd")
                self._file = stack.enter_context(self._open(whole))
                self._size = self._file.size()
                self.binary_format = self._decoder.binary_format(self.content(), suffix(self.path))
            yield
        del self._file  # It may hold a whole object.

    def _open(self, whole: bool) -> pa.NativeFile:
        if isinstance(self.path, Path):
            return pa.OSFile(str(self.path))
        if download := self._prefetched:
            self._prefetched = None
            return pa.BufferReader(pa.py_buffer(download.result()))
        if not whole:
            return pa.PythonFile(io.BufferedReader(ObjectReader(self.path), 2**20), "r")
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(ObjectReader(self.path), copy, PART)
        return pa.PythonFile(copy, "r")

    def stored(self) -> pa.NativeFile:
        """The bytes as they are stored. `content` gives them decompressed."""
        return self._file.get_stream(0, self._size)

    def content(self) -> pa.NativeFile:
        return pa.CompressedInputStream(self.stored(), self.codec) if self.codec else self.stored()

    def batches(self) -> Iterator[DecodedBatch]:
        return map(self._decoded, self._undecoded())

    def blocks(self, optional_maps: Collection[str]) -> Iterator[Callable[[], pl.DataFrame]]:
        """For each block of the file, a function that gives its events. It may be called later, or not at all.

        The first block is always read before another, since the normaliser learns from it how the file is written.
        """

        with self.named_in_errors():
            undecoded = self._undecoded()
            if head := next(undecoded, None):
                yield (first := functools.cache(lambda: self._events(head, optional_maps)))
                yield from (functools.partial(self._events_after, first, decode) for decode in undecoded)

    def _events_after(self, first: Callable[[], pl.DataFrame], decode: Deferred) -> pl.DataFrame:
        first()
        return self._events(decode)

    def _events(self, decode: Deferred, optional_maps: Collection[str] | None = None) -> pl.DataFrame:
        """`optional_maps` is given for the first block, whose fields are then checked."""
        with self.named_in_errors():
            batch = self._decoded(decode)
            if optional_maps is not None:
                self._check_fields(batch, optional_maps)
            return self.normaliser.normalise(batch) if len(batch.frame) else pl.DataFrame()

    def _undecoded(self) -> Iterator[Deferred]:
        can_seek = self.binary_format == "parquet" and not self.codec
        return self._decoder.decode_file(
            self._file if can_seek else self.content(), self.binary_format, suffix(self.path)
        )

    def _decoded(self, decode: Deferred) -> DecodedBatch:
        batch = decode()
        batch.frame = self._with_folders(batch.frame)
        return batch

    def _check_fields(self, first: DecodedBatch, optional_maps: Collection[str]) -> None:
        if first.keys is not None:  # With no header, the fields are checked row by row.
            self.columns = [*first.keys, *self._from_folders] or ["none"]
        else:
            self.check_header(first.frame.columns, optional_maps)
            self._mention_unused(first.frame.columns)

    def _with_folders(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Add the columns of the partition. A row's own value takes precedence over its folder's."""
        for name, value in self._from_folders.items():
            own = next((column for column in frame if canonical(column.name) == canonical(name)), None)
            if own is None or not own.count():
                frame = frame.with_columns(pl.lit(value, pl.String).alias(name if own is None else own.name))
            elif own.has_nulls() and value is not None and not own.dtype.is_nested():
                frame = frame.with_columns(read_text(own).fill_null(value))
        return frame

    def check_header(self, columns: list[str], optional_maps: Collection[str]) -> None:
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
                "%s has no `type` or `watched`, so every row counts as a watch. If another column says whether it was, "
                "give --map watched=COLUMN, and train in a new directory. The unused columns are: %s.",
                *(self.path, ", ".join(unused)),
            )

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"{self.normaliser.label}: {error}") from None
