"""Finds log files, and reads what their names and folders say about them."""

import fnmatch
import logging
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from nextwatch.core.errors import InputError
from nextwatch.stream.formats.decoder import SUFFIXES

CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
OTHER_CODECS = (".xz", ".lzma", ".lz4", ".lzo", ".snappy", ".deflate", ".br", ".z", ".zip", ".7z")
_ROTATED = re.compile(r"(\.[a-z][a-z0-9]*)[-._]\d[-\d._:tz]*$")  # .log.1, .jsonl-20260314, .log.2026-03-14_10
_NULL_PARTITION = ("", "__HIVE_DEFAULT_PARTITION__")

log = logging.getLogger(__name__)


class UnlistedError(InputError):
    """A folder could not be listed, so there may be logs that were not found."""


def expand(pattern: str | Path) -> list[Path]:
    """The file, the logs under the folder, or those that the glob matches, in order of name."""
    path = Path(pattern).expanduser()
    files: list[Path] = []
    others: list[Path] = []
    try:
        matches = [path] if _mode(path) else sorted(_matches(Path(), path.parts))
        for match in matches:
            if not stat.S_ISDIR(_mode(match)):
                files.append(match)
                continue
            for file in _walk(match, hidden=_is_bookkeeping):
                if not stat.S_ISDIR(_mode(file)):
                    (files if _is_log(file) else others).append(file)
        for file in files:
            if not stat.S_ISREG(file.stat().st_mode):
                raise InputError(f"{file}: logs are read more than once, so this must be a regular file, not a pipe")
    except OSError as error:
        raise UnlistedError(f"{error.filename}: {error.strerror}") from None
    if others := sorted(set(others) - set(files)):
        names = ", ".join(map(str, others[:20])) + (f" and {len(others) - 20} more" if len(others) > 20 else "")
        log.warning("not read, for lack of a log's name: %s. To read such files, name them or give a glob.", names)
    if not files:
        raise InputError(f"{pattern}: " + ("it holds no log files" if matches else "there is no such file"))
    return list(dict.fromkeys(files))


def _mode(path: Path) -> int:
    """The mode, or 0 if nothing is there. `Path.exists`, `Path.is_dir` and `glob` would hide errors of access."""
    try:
        return path.stat().st_mode
    except FileNotFoundError, NotADirectoryError:
        return 0


def _matches(base: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Like `glob.glob` with `recursive`, but it raises errors of access."""
    if not parts:
        yield base
    elif not stat.S_ISDIR(_mode(base)):
        return
    elif parts[0] == "**":
        for path in [base, *_walk(base, hidden=lambda path: path.name.startswith("."))]:
            yield from _matches(path, parts[1:])
    elif re.search(r"[*?[]", parts[0]):
        for path in base.iterdir():
            if fnmatch.fnmatch(path.name, parts[0]) and (parts[0].startswith(".") or not path.name.startswith(".")):
                yield from _matches(path, parts[1:])
    elif _mode(base / parts[0]):
        yield from _matches(base / parts[0], parts[1:])


def _walk(folder: Path, hidden: Callable[[Path], bool], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """All that is under a folder. Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if not hidden(path):
            yield path
            if stat.S_ISDIR(_mode(path)):
                yield from _walk(path, hidden, (*above, real))


def _is_bookkeeping(path: Path) -> bool:
    """Such as `.part-0.crc`, `_SUCCESS` and `_temporary/`, which Hadoop and Spark leave among their output."""
    name = path.name
    return name.startswith(".") or (name.startswith("_") and "=" not in name and suffix(path) not in SUFFIXES)


def _is_log(file: Path) -> bool:
    """Hadoop, Hive and Firehose number their files and give them no suffix: `part-00000`, `000000_0`."""
    if file.suffix.lower() in OTHER_CODECS:  # It is refused when it is opened.
        return suffix(file.with_suffix("")) in SUFFIXES
    numbered = re.fullmatch(r"([^.]*[-_])?\d[^.]*|[^.]*\.\d[-\d._]*", _unpacked_name(file))
    return not file.name.startswith("_") and (suffix(file) in SUFFIXES or bool(numbered))


def _unpacked_name(path: Path) -> str:
    return (path.stem if path.suffix.lower() in CODECS else path.name).lower()


def suffix(path: Path) -> str:
    """The suffix that tells the format: `.jsonl` for `events.jsonl.2.gz`."""
    return Path(_ROTATED.sub(r"\1", _unpacked_name(path))).suffix


def partition(path: Path) -> dict[str, str | None]:
    """The values of the Hive-style `key=value` folders above a file, whatever path the file was named by."""
    folders = [*path.resolve().parent.parts, *Path(os.path.normpath(path.absolute())).parent.parts]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): None if value in _NULL_PARTITION else unquote(value) for key, value in pairs}
