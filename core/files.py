"""Listing and replacing files, without the ways in which the standard library lets that go wrong unseen."""

import contextlib
import fnmatch
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from nextwatch.core.errors import NextwatchError

_SLOW_TO_FREE = 64 * 2**20  # bytes


def listed(folder: Path, pattern: str) -> list[str]:
    """The names in a folder that match. `Path.glob` would take a folder that cannot be read for an empty one.

    This is also the way to wait for a file. An NFS client that has looked for it by name in vain remembers that for up
    to a minute, whereas opening the folder makes it ask the server again.
    """
    try:
        return fnmatch.filter(os.listdir(folder), pattern)  # noqa: PTH208 (making a Path of each name is slow)
    except FileNotFoundError, NotADirectoryError:
        return []
    except OSError as error:
        raise NextwatchError(f"cannot list {folder}: {error}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. It takes the place of `path` only if the writing succeeds."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def remove_in_background(paths: Iterable[Path]) -> None:
    """The names go at once. Freeing gigabytes can take seconds, but happens only when the last descriptor closes."""
    held = contextlib.ExitStack()
    try:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                if path.lstat().st_size > _SLOW_TO_FREE:
                    held.enter_context(path.open("rb"))
                path.unlink()
    finally:
        threading.Thread(target=held.close, daemon=True).start()


def sync(path: Path) -> None:
    """Flush a file, or the entries of a folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
