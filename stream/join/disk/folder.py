"""The folder that holds a join's segments."""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from nextwatch.core.errors import NextwatchError
from nextwatch.core.files import listed, sync
from nextwatch.stream.join.disk.segment import DAMAGE, Segment

NAME_LENGTH = 32 + len(".arrow")
_NAME = "[0-9a-f]" * 32 + ".arrow"

log = logging.getLogger(__name__)


class SegmentFolder:
    """A file is named by a hash of its content, so a name never comes to mean anything else.

    A file that a checkpoint may list is deleted only by `remove_all_but`. Ranks may share a folder.
    """

    def __init__(self) -> None:
        self._open: dict[str, Segment] = {}
        self._unlisted: set[str] = set()  # written since the last checkpoint
        self._checked: set[str] = set()  # Files are opened often, so each is checked only the first time.
        self.damaged: set[str] = set()

    @functools.cached_property
    def path(self) -> Path:
        """A temporary folder that goes with this object, unless another is assigned first."""
        path = Path(tempfile.mkdtemp(prefix="nextwatch-"))
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return path

    def write(self, content: pa.Buffer) -> str:
        """Returns the name of the file."""
        name = f"{hashlib.sha256(content).hexdigest()[:32]}.arrow"
        with self._explaining_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            unfinished = self.path / f".{os.getpid()}-{threading.get_native_id()}-{name}"
            unfinished.write_bytes(content)
            if (self.path / name).exists():  # It was written before a crash, and a checkpoint may list it.
                sync(unfinished)
            else:
                self._unlisted.add(name)
            unfinished.replace(self.path / name)
        self.damaged.discard(name)
        return name

    def read[T](self, name: str, reading: Callable[[Segment], T]) -> T | None:
        """None if the file is missing or damaged. That costs some late watches, which is no reason to stop training."""
        if name in self.damaged:
            return None
        with self._explaining_errors():
            try:
                if name not in self._open:
                    self._open[name] = Segment(self.path / name)
                if name not in self._checked:
                    self._open[name].check()
                    self._checked.add(name)
                return reading(self._open[name])
            except DAMAGE as error:
                log.error("%s is missing or damaged, so what the join kept in it is lost (%s)", self.path / name, error)
                self.damaged.add(name)
                return None

    def close(self) -> None:
        """Give back the memory that searches have mapped."""
        self._open.clear()

    def release(self, name: str) -> None:
        """The join no longer needs this file."""
        self._open.pop(name, None)
        self._checked.discard(name)
        if name in self._unlisted:
            self._unlisted.remove(name)
            (self.path / name).unlink(missing_ok=True)

    def sync(self) -> None:
        """Call before a checkpoint lists the files."""
        with self._explaining_errors():
            if self._unlisted:
                for name in self._unlisted:
                    with contextlib.suppress(FileNotFoundError):  # `read` reports that.
                        sync(self.path / name)
                sync(self.path)
            self._unlisted.clear()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NextwatchError(
                f"cannot write to or read {self.path}: {error}. What was saved before is intact. "
                "If the disk is full, lower join.disk."
            ) from None


def remove_all_but(folder: Path, names: Iterable[str]) -> None:
    """Also removes unfinished files, so call it while no rank is writing."""
    for name in {*listed(folder, _NAME), *listed(folder, f".*-{_NAME}")}.difference(names):
        (folder / name).unlink(missing_ok=True)
