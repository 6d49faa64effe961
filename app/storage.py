"""The model directory: numbered snapshots, each one file that appears whole or not at all.

A snapshot is a safetensors file of raw bytes. Its metadata holds the format, each array's type, shape and checksum,
and a JSON document. Nothing in it is executable.
"""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import crc32c
import numpy as np
import safetensors
import safetensors.numpy

from nextwatch.core.errors import NextwatchError
from nextwatch.core.state import State

FORMAT = 1

log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    number: int
    document: dict[str, Any]
    state: State


class _Damaged(Exception):
    pass


class Shelf:
    """A folder of snapshots, of which the newest few are kept."""

    def __init__(self, folder: Path, keep: int = 2) -> None:
        self.folder, self._keep = folder, keep

    def numbers(self) -> list[int]:
        """Newest first."""
        return sorted(
            (int(path.stem) for path in self.folder.glob("*.safetensors") if path.stem.isdigit()), reverse=True
        )

    def path(self, number: int) -> Path:
        return self.folder / f"{number:09d}.safetensors"

    def put(self, document: dict[str, Any], state: State, durable: bool = True) -> int:
        numbers = self.numbers()
        number = max(numbers, default=0) + 1
        blobs = {name: np.ascontiguousarray(array).reshape(-1).view(np.uint8) for name, array in state.items()}
        arrays = {
            name: (np.lib.format.dtype_to_descr(array.dtype), array.shape, crc32c.crc32c(blobs[name]))
            for name, array in state.items()
        }
        contents = json.dumps({"document": document, "arrays": arrays})
        metadata = {"format": str(FORMAT), "contents": contents, "checksum": str(crc32c.crc32c(contents.encode()))}
        unfinished = self.folder / "unfinished"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            safetensors.numpy.save_file(blobs, unfinished, metadata)
            if durable:
                _sync(unfinished)
            unfinished.replace(self.path(number))
            if durable:
                _sync(self.folder)
        except (OSError, safetensors.SafetensorError) as error:
            unfinished.unlink(missing_ok=True)
            raise NextwatchError(f"cannot write to {self.folder}: {error}. What was saved before is intact.") from None
        for old in numbers[self._keep - 1 :]:
            self.path(old).unlink(missing_ok=True)
        return number

    def newest(self) -> Snapshot | None:
        """The newest snapshot that is whole; None if there is none at all."""
        return next(self._whole(), None)

    def _whole(self) -> Iterator[Snapshot]:
        damaged: set[int] = set()
        while numbers := [number for number in self.numbers() if number not in damaged]:
            try:
                yield self._read(numbers[0])
            except FileNotFoundError:
                if self.path(numbers[0]).is_symlink():
                    damaged.add(numbers[0])  # Otherwise it was pruned a moment ago, and a newer one is there.
            except (_Damaged, safetensors.SafetensorError, KeyError, ValueError) as error:
                log.error("%s is damaged (%s); falling back to the one before", self.path(numbers[0]), error)
                damaged.add(numbers[0])
        if damaged:
            raise NextwatchError(f"every snapshot in {self.folder} is damaged; restore one from a backup")

    def _read(self, number: int) -> Snapshot:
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
            for name, (description, shape, checksum) in contents["arrays"].items():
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


class ModelDirectory:
    def __init__(self, path: str | Path, keep: int = 2) -> None:
        self.path = Path(path)
        self.checkpoints = Shelf(self.path / "checkpoints", keep)
        self.published = Shelf(self.path / "published", 3)
        self.dead_letters = self.path / "dead-letters.jsonl"
        self.status = self.path / "status.json"
        self.lock = self.path / "trainer.lock"
