"""Finds log files, on a disk or in a bucket, and reads what their names and folders say about them."""

import contextlib
import fnmatch
import io
import logging
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from nextwatch.core.buckets import SCHEMES, is_url
from nextwatch.core.errors import ConfigError, InputError
from nextwatch.stream.formats.decoder import SUFFIXES, TEXT_SUFFIXES, binary_format
from nextwatch.stream.sources.files.bucket_path import BucketPath, ObjectReader, unless_absent_or_forbidden
from nextwatch.stream.sources.files.tables import refuse_tables

Location = Path | BucketPath

CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
OTHER_CODECS = (".xz", ".lzma", ".lz4", ".lzo", ".snappy", ".deflate", ".br", ".z", ".zip", ".7z")
_ROTATED = re.compile(r"(\.[a-z][a-z0-9]*)[-._]\d[-\d._:tz]*$")  # .log.1, .jsonl-20260314, .log.2026-03-14_10
_WILDCARD = re.compile(r"[*?[]")
_NULL_PARTITION = ("", "__HIVE_DEFAULT_PARTITION__")

log = logging.getLogger(__name__)


class NoLogsError(InputError):
    """A name or a glob leads to no log."""


def expand(pattern: str | Path) -> list[Location]:
    """The file, the logs under the folder, or those that the glob matches, in order of name."""
    files: list[Location] = []
    others: list[Location] = []
    try:
        matches = _named_by(pattern)
        for match in matches:
            if not stat.S_ISDIR(_mode(match)):
                files.append(match)
                continue
            for file in _walk(match, hidden=_is_bookkeeping):
                if not stat.S_ISDIR(_mode(file)):
                    (files if _is_log(file) or _is_unnamed_binary(file) else others).append(file)
        for file in files:
            if isinstance(file, Path) and not stat.S_ISREG(file.stat().st_mode):
                raise InputError(f"{file}: logs are read more than once, so this must be a regular file, not a pipe")
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    refuse_tables(file for file in files if suffix(file) not in TEXT_SUFFIXES)  # Trino's files have no suffix.
    if others := sorted(set(others) - set(files), key=str):
        names = ", ".join(map(str, others[:20])) + (f" and {len(others) - 20} more" if len(others) > 20 else "")
        log.warning("not read, for lack of a log's name: %s. To read such files, name them or give a glob.", names)
    if not files:
        raise NoLogsError(f"{pattern}: " + ("it holds no log files" if matches else "there is no such file"))
    return list(dict.fromkeys(files))


def _named_by(pattern: str | Path) -> list[Location]:
    path: Location = BucketPath.of(str(pattern)) if is_url(pattern) else Path(pattern).expanduser()
    is_glob = bool(_WILDCARD.search(str(path)))
    # A file's name may look like a glob, but a store may refuse to be asked for such a name.
    with unless_absent_or_forbidden() if is_glob else contextlib.nullcontext():
        if _mode(path):
            return [path]
    if isinstance(path, BucketPath):
        base = next((folder for folder in path.parents if not _WILDCARD.search(str(folder))), path)
        found = _matches(base, path.parts[len(base.parts) :]) if is_glob else iter([])
    elif scheme := re.match(r"\w+://", str(pattern)):  # The rest may hold a password.
        raise ConfigError(f"logs cannot be read from {scheme[0]}, but only from a disk, or {', '.join(SCHEMES)}")
    else:
        found = _matches(Path(), path.parts)
    return sorted(found, key=lambda match: match.parts)


def _mode(path: Location) -> int:
    """The mode, or 0 if nothing is there. `Path.exists`, `Path.is_dir` and `glob` would hide errors of access."""
    try:
        return path.stat().st_mode if isinstance(path, Path) else path.mode()
    except FileNotFoundError, NotADirectoryError:
        return 0


def _matches(base: Location, parts: Sequence[str]) -> Iterator[Location]:
    """Like `glob.glob` with `recursive`, but it raises errors of access."""
    if not parts:
        yield base
    elif not stat.S_ISDIR(_mode(base)):
        return
    elif parts[0] == "**":
        for path in [base, *_walk(base, hidden=lambda path: path.name.startswith("."))]:
            yield from _matches(path, parts[1:])
    elif _WILDCARD.search(parts[0]):
        for path in base.iterdir():
            if fnmatch.fnmatch(path.name, parts[0]) and (parts[0].startswith(".") or not path.name.startswith(".")):
                yield from _matches(path, parts[1:])
    elif _mode(base / parts[0]):
        yield from _matches(base / parts[0], parts[1:])


def _walk(folder: Location, hidden: Callable[[Location], bool], above: tuple[Location, ...] = ()) -> Iterator[Location]:
    """All that is under a folder. Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) in above:
        return
    if isinstance(folder, BucketPath):
        folder.list_all()
    paths: list[Location] = [*folder.iterdir()]
    for path in sorted(paths, key=lambda path: path.name):
        if not hidden(path):
            yield path
            if stat.S_ISDIR(_mode(path)):
                yield from _walk(path, hidden, (*above, real))


def _is_bookkeeping(path: Location) -> bool:
    """Such as `.part-0.crc`, `_SUCCESS` and `_temporary/`, which Hadoop and Spark leave among their output."""
    name = path.name
    return name.startswith(".") or (name.startswith("_") and "=" not in name and suffix(path) not in SUFFIXES)


def _is_log(file: Location) -> bool:
    """Hadoop, Hive and Firehose number their files and give them no suffix: `part-00000`, `000000_0`."""
    if last_suffix(file) in OTHER_CODECS:  # It is refused when it is opened.
        return suffix(Path(Path(file.name).stem)) in SUFFIXES
    numbered = re.fullmatch(r"([^.]*[-_])?\d[^.]*|[^.]*\.\d[-\d._]*", _unpacked_name(file))
    return not file.name.startswith("_") and (suffix(file) in SUFFIXES or bool(numbered))


def _is_unnamed_binary(file: Location) -> bool:
    """Whether it is Parquet or Avro by its first bytes. A suffix such as `.tmp` or `.bak` says that it is no log."""
    if file.name.startswith("_") or not re.fullmatch(r"(\.\w*\d\w*)?", last_suffix(file)):
        return False
    with unless_absent_or_forbidden():
        if stat.S_ISREG(_mode(file)):
            with file.open("rb") if isinstance(file, Path) else io.BufferedReader(ObjectReader(file), 4) as content:
                return binary_format(content) is not None
    return False


def last_suffix(path: Location) -> str:
    return Path(path.name).suffix.lower()


def _unpacked_name(path: Location) -> str:
    return (Path(path.name).stem if last_suffix(path) in CODECS else path.name).lower()


def suffix(path: Location) -> str:
    """The suffix that tells the format: `.jsonl` for `events.jsonl.2.gz`."""
    return Path(_ROTATED.sub(r"\1", _unpacked_name(path))).suffix


def partition(path: Location) -> dict[str, str | None]:
    """The values of the Hive-style `key=value` folders above a file, whatever path the file was named by."""
    folders = path.resolve().parts[:-1]
    if isinstance(path, Path):
        folders += Path(os.path.normpath(path.absolute())).parent.parts
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): None if value in _NULL_PARTITION else unquote(value) for key, value in pairs}
