"""How a model directory stands to its copy in a bucket."""

from typing import Self

from pydantic import BaseModel, ValidationError

from nextwatch.core.errors import NextwatchError
from nextwatch.core.files import replacing, sync
from nextwatch.storage.directory import ModelDirectory


class Origin(BaseModel):
    """The directory's record of the bucket. It tells whether another trainer has written there since."""

    url: str = ""
    model: str | None = None  # the manifest's id; None if the directory was trained without the bucket
    runs: list[str] = []  # If the lease names one of these runs, this directory was the last to write.
    pointers: dict[str, int | None] = {}  # `pin` and `rewind`, as they were when both sides last agreed

    @classmethod
    def read(cls, directory: ModelDirectory) -> Self:
        try:
            return cls.model_validate_json(directory.remote.read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            raise NextwatchError(f"{directory.remote} is damaged; delete it") from None

    def write(self, directory: ModelDirectory) -> None:
        with replacing(directory.remote) as unfinished:
            unfinished.write_text(self.model_dump_json())
            sync(unfinished)
        sync(directory.path)


def note_detached(directory: ModelDirectory) -> None:
    """Call when training without the bucket. What is learned now must never be given up for the bucket's model."""
    if (origin := Origin.read(directory)).model:
        origin.model = None
        origin.write(directory)
