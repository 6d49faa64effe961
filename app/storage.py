"""The model directory: numbered snapshots, each one file that appears whole or not at all.

A snapshot is a safetensors file of raw bytes. Its metadata holds the format, each array's type, shape and checksum,
and a JSON document. Nothing in it is executable.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import crc32c
import numpy as np
import safetensors
import safetensors.numpy

from nextwatch.core.errors import NextwatchError
from nextwatch.core.forked import Forked
from nextwatch.core.state import State

FORMAT = 1
FORK_ABOVE = 64 * 2**20  # Less than this is written before a fork would pay.

log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    number: int
    document: dict[str, Any]
    state: State


class _Damaged(Exception):
    pass


class Shelf:
    """A folder of snapshots, of which the newest few are kept."""

    def __init__(self, folder: Path, keep: int = 2, durable: bool = True) -> None:
        self.folder, self._keep, self._durable = folder, keep, durable
        self._writing: tuple[Forked, Callable[[], None]] | None = None
        self._damaged: set[int] = set()

    def numbers(self) -> list[int]:
        """Newest first."""
        stems = (path.stem for path in self.folder.glob("*.safetensors"))
        return sorted((int(stem) for stem in stems if stem.isdigit()), reverse=True)

    def path(self, number: int) -> Path:
        return self.folder / f"{number:09d}.safetensors"

    def written_at(self) -> float | None:
        """When the newest snapshot was written."""
        for number in self.numbers():
            with contextlib.suppress(FileNotFoundError):
                return self.path(number).stat().st_mtime
        return None

    def put(self, document: dict[str, Any], state: State, then: Callable[[], None] = lambda: None) -> None:
        """Store `state` as it is now, and call `then`. A large one is written meanwhile, and placed by `settle`."""
        self.settle(wait=True)
        with self._writing_safely():
            self.folder.mkdir(parents=True, exist_ok=True)
            for leftover in (*self.folder.glob("unfinished*"), *self.folder.glob(".tmp*")):
                leftover.unlink(missing_ok=True)
            unfinished = self._unfinished
            if sum(array.nbytes for array in state.values()) > FORK_ABOVE:
                self._writing = Forked(lambda: self._write(unfinished, document, state)), then
                return
            self._write(unfinished, document, state)
            self._place()
        then()

    def settle(self, wait: bool = False) -> bool:
        """Place the snapshot that was being written, if it is done. Returns whether none is under way."""
        if self._writing and (wait or self._writing[0].done):
            (writer, then), self._writing = self._writing, None
            with self._writing_safely():
                writer.finish()
                self._place()
            then()
        return self._writing is None

    @property
    def _unfinished(self) -> Path:
        # Only this process gives a file its number, so a writer that outlives it can do no harm.
        return self.folder / f"unfinished-{os.getpid()}"

    @contextlib.contextmanager
    def _writing_safely(self) -> Iterator[None]:
        try:
            yield
        except (OSError, safetensors.SafetensorError) as error:
            with contextlib.suppress(OSError):
                self._unfinished.unlink()
            raise NextwatchError(f"cannot write to {self.folder}: {error}. What was saved before is intact.") from None

    def _write(self, path: Path, document: dict[str, Any], state: State) -> None:
        blobs = {name: np.ascontiguousarray(array).reshape(-1).view(np.uint8) for name, array in state.items()}
        arrays = {
            name: (np.lib.format.dtype_to_descr(array.dtype), array.shape, crc32c.crc32c(blobs[name]))
            for name, array in state.items()
        }
        contents = json.dumps({"document": document, "arrays": arrays})
        metadata = {"format": str(FORMAT), "contents": contents, "checksum": str(crc32c.crc32c(contents.encode()))}
        safetensors.numpy.save_file(blobs, path, metadata)
        path.chmod(self.folder.stat().st_mode & 0o666)  # Whoever may read the folder may serve from it.
        if self._durable:
            _sync(path)

    def _place(self) -> None:
        numbers = self.numbers()
        self._unfinished.replace(self.path(max(numbers, default=0) + 1))
        if self._durable:
            _sync(self.folder)
        for old in {*numbers} - {*[number for number in numbers if number not in self._damaged][: self._keep - 1]}:
            self.path(old).unlink(missing_ok=True)

    def newest(self, with_state: bool = True) -> Snapshot | None:
        """The newest snapshot that is whole; None if there is none at all."""
        self._damaged.clear()
        while numbers := [number for number in self.numbers() if number not in self._damaged]:
            try:
                return self._read(numbers[0], with_state)
            except FileNotFoundError:
                if self.path(numbers[0]).is_symlink():
                    self._damaged.add(numbers[0])  # Otherwise it was pruned a moment ago, and a newer one is there.
            except (_Damaged, safetensors.SafetensorError, KeyError, ValueError) as error:
                log.error("%s is damaged (%s); falling back to the one before", self.path(numbers[0]), error)
                self._damaged.add(numbers[0])
        if self._damaged:
            raise NextwatchError(f"every snapshot in {self.folder} is damaged; restore one from a backup")
        return None

    def _read(self, number: int, with_state: bool) -> Snapshot:
        self.path(number).open().close()  # safetensors reports a file that it may not read as missing.
        with safetensors.safe_open(self.path(number), "numpy") as file:
            metadata = file.metadata() or {}
            if int(metadata["format"]) > FORMAT:
                raise NextwatchError(
                    f"{self.path(number)} has format {metadata['format']}, and this nextwatch reads up to {FORMAT}; "
                    "upgrade nextwatch"
                )
            if str(crc32c.crc32c(metadata["contents"].encode())) != metadata["checksum"]:
                raise _Damaged("the checksum of its table of contents is wrong")
            contents, state = json.loads(metadata["contents"]), {}
            for name, (description, shape, checksum) in contents["arrays"].items() if with_state else ():
                blob = file.get_tensor(name)
                if crc32c.crc32c(blob) != checksum:
                    raise _Damaged(f"the checksum of {name} is wrong")
                state[name] = blob.view(np.lib.format.descr_to_dtype(description)).reshape(shape)
        return Snapshot(number, contents["document"], state)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. It takes the place of `path` only if the writing succeeds."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


class ModelDirectory:
    def __init__(self, path: str | Path, keep: int = 2) -> None:
        self.path = Path(path).absolute()
        self.checkpoints = Shelf(self.path / "checkpoints", keep)
        self.published = Shelf(self.path / "published", durable=False)
        self.dead_letters = self.path / "dead-letters.jsonl"
        self.status = self.path / "status.json"
        self.lock = self.path / "trainer.lock"
