"""Opens a model by what the user gives with `-m`."""

from pathlib import Path

from nextwatch.core.buckets import is_url
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.reading import StoredModel


def open_model(location: str | Path) -> StoredModel:
    """A model directory, or its copy at a URL such as `s3://bucket/prefix`. Nothing is read yet."""
    if not is_url(location):
        return ModelDirectory(location)
    from nextwatch.storage.remote.reader import RemoteModel

    return RemoteModel(str(location))
