"""The one file format: safetensors, which any tool can open and in which nothing is executable.

Weights and other plain arrays are ordinary named tensors. An array of records, for which safetensors has no type, is
stored as bytes. The metadata holds the format's number, a JSON document, and each array's type, shape and checksum.
"""

import json
import mmap
import os
from pathlib import Path
from typing import IO, Any, NamedTuple

import crc32c
import numpy as np
import safetensors
import safetensors.numpy

from nextwatch.core.errors import NextwatchError
from nextwatch.core.jit import Array
from nextwatch.core.state import State
from nextwatch.stream.features.layout import COMPUTED

FORMAT = 2
MAP_ABOVE = 64 * 2**20  # bytes; a larger file is mapped, so that its pages are only cache

Document = dict[str, Any]


class Snapshot(NamedTuple):
    """A checkpoint, a published version, a delta or kept weights: named arrays, and a JSON document about them."""

    number: int
    document: Document
    state: State
    parts: tuple[State, ...] = ()  # the states of ranks 1 and up

    @property
    def ranks(self) -> int:
        return int(self.document.get("ranks", 1))


class Damaged(NextwatchError):
    """A snapshot fails its checksums, or lacks a part."""


def number_of(name: str) -> int:
    """From the name of a snapshot's file, of any rank."""
    return int(name.partition(".")[0])


def file_name(number: int, rank: int = 0) -> str:
    return f"{number:09d}{f'.{rank}' if rank else ''}.safetensors"


def size_of(state: State) -> int:
    return sum(array.nbytes for array in state.values())


def write(path: Path, document: Document, state: State) -> None:
    tensors = {
        name: _bytes(array) if array.dtype.names else np.asarray(array, order="C") for name, array in state.items()
    }
    arrays = {
        name: (np.lib.format.dtype_to_descr(array.dtype), array.shape, crc32c.crc32c(_bytes(tensors[name])))
        for name, array in state.items()
    }
    contents = json.dumps({"document": document | {"computed": COMPUTED}, "arrays": arrays})
    metadata = {"format": str(FORMAT), "contents": contents, "checksum": str(crc32c.crc32c(contents.encode()))}
    try:
        safetensors.numpy.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # Whoever may read the folder may serve from it.


def read(path: Path, with_state: bool = True, origin: str | None = None) -> Snapshot:
    """Raises FileNotFoundError if it is not there, and Damaged if it is not as it was written.

    `origin` is the name to go by, if that is not `path`.
    """
    origin = origin or str(path)
    try:
        with path.open("rb") as raw, safetensors.safe_open(f"/dev/fd/{raw.fileno()}", "numpy") as file:
            metadata = file.metadata() or {}
            contents = _contents(origin, metadata)
            state, blobs = {}, _blobs(raw) if with_state else {}
            for name, (description, shape, checksum) in contents["arrays"].items() if with_state else ():
                if crc32c.crc32c(blobs[name]) != checksum:
                    raise ValueError(f"the checksum of {name} is wrong")
                state[name] = blobs[name].view(np.lib.format.descr_to_dtype(description)).reshape(shape)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise Damaged(f"{origin} is damaged ({error})") from None
    if state and int(metadata["format"]) < FORMAT:
        from nextwatch.storage.migration import migrated  # It needs torch, which `status` must not wait for.

        state = migrated(contents["document"], state)
    return Snapshot(number_of(Path(origin).name), contents["document"], state)


def read_open(file: IO[bytes], origin: str, with_state: bool = True) -> Snapshot:
    """From an open file, which need not have a name any longer. safetensors reads only by path."""
    return read(Path(f"/dev/fd/{file.fileno()}"), with_state, origin)


def _blobs(file: IO[bytes]) -> dict[str, Array]:
    """The bytes of each tensor. safetensors would copy them, so a large file would be held in memory twice."""
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    del header["__metadata__"]
    if os.fstat(file.fileno()).st_size > MAP_ABOVE:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8, offset=file.tell())
    else:
        data = np.fromfile(file, np.uint8)
    return {name: data[slice(*tensor["data_offsets"])] for name, tensor in header.items()}


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _contents(origin: str, metadata: dict[str, str]) -> Any:
    if int(metadata["format"]) > FORMAT:
        raise NextwatchError(
            f"{origin} has format {metadata['format']}, and this nextwatch reads up to {FORMAT}; upgrade nextwatch"
        )
    if str(crc32c.crc32c(metadata["contents"].encode())) != metadata["checksum"]:
        raise ValueError("the checksum of its table of contents is wrong")
    return json.loads(metadata["contents"])
