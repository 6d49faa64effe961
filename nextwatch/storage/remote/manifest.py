"""The layout of a model in a bucket: one manifest, and the files that it lists.

A file is uploaded once, under a key that is never used again, and counts only when the manifest lists it. The manifest
alone changes, and only by compare-and-swap. So a reader sees whole versions, and learns all that is new from one
request. And a trainer that has been replaced can change nothing, as it cannot write the manifest.
"""

import gzip
import json
import re
import zlib
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from nextwatch.core.errors import NextwatchError
from nextwatch.storage.snapshot import file_name

FORMAT = 1
MANIFEST, FILES = "manifest.json.gz", "files"

Kind = Literal["checkpoints", "published", "deltas", "weights", "forgets"]  # as the attributes of a `StoredModel`
KINDS: tuple[Kind, ...] = get_args(Kind)

_UPLOAD = r"[0-9a-f]{12}-\d+"  # the id of a trainer's run, and a serial number
_KEY = re.compile(rf"{FILES}/({_UPLOAD})\.[\w.-]+")


def upload_of(key: str) -> str | None:
    """The upload that an object came from, or None if the object is not ours."""
    return found[1] if (found := _KEY.fullmatch(key)) else None


class Entry(NamedTuple):
    """A snapshot in the bucket."""

    upload: str
    sizes: tuple[int, ...]  # of each rank's file
    written_at: float
    forgets: int  # how many it reflects

    def key(self, kind: Kind, number: int, rank: int) -> str:
        return f"{FILES}/{self.upload}.{kind}-{file_name(number, rank)}"

    @property
    def segments_key(self) -> str:
        """A checkpoint's `Segments` are listed in a file of their own, as they are many and servers need none."""
        return f"{FILES}/{self.upload}.segments.json"


class Segment(NamedTuple):
    """A segment of the join in the bucket. Later checkpoints share it."""

    upload: str
    size: int

    def key(self, name: str) -> str:
        return f"{FILES}/{self.upload}.{name}"


Segments = dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], Segment]  # by the name of the file
SEGMENTS = TypeAdapter(Segments)
Snapshots = dict[Kind, dict[int, Entry]]


def no_snapshots() -> Snapshots:
    return {kind: {} for kind in KINDS}


class Lease(BaseModel):
    """The right of one trainer to write. Another may take it once it has seen no renewal for `seconds`."""

    run: str  # a new id for each start of a trainer
    place: str  # its host and directory
    seconds: float
    renewals: int = 0
    renewed_at: float = 0  # Only `status` goes by this, as it is of another machine's clock.
    released: bool = False


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format: int = FORMAT
    model: str  # an id, which tells this model from any other that was trained elsewhere
    lease: Lease
    snapshots: Snapshots = Field(default_factory=no_snapshots)
    pin: int | None = None
    rewind: int | None = None
    status: dict[str, Any] | None = None

    def changed(self, **fields: Any) -> Manifest:
        return self.model_copy(update=fields)

    def listing(self, kind: Kind, entries: dict[int, Entry]) -> Manifest:
        """With these as its snapshots of one kind."""
        return self.changed(snapshots=self.snapshots | {kind: entries})

    def uploads(self) -> set[str]:
        return {entry.upload for entries in self.snapshots.values() for entry in entries.values()}

    def newest(self, *kinds: Kind) -> int:
        """The highest number among these kinds, or 0."""
        return max((max(self.snapshots[kind], default=0) for kind in kinds), default=0)

    def encode(self) -> bytes:
        return gzip.compress(self.model_dump_json().encode(), compresslevel=1)

    @classmethod
    def decode(cls, data: bytes, url: str) -> Manifest:
        try:
            fields = json.loads(gzip.decompress(data))
            if fields["format"] > FORMAT:
                raise NextwatchError(f"{url} was written by a newer nextwatch; upgrade this one")
            return cls.model_validate(fields)
        except OSError, EOFError, zlib.error, ValueError, KeyError, TypeError:
            raise NextwatchError(f"{url}/{MANIFEST} is damaged, or is not of nextwatch") from None
