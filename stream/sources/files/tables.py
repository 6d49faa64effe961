"""Refuses the files of a lakehouse table, which are not the table: only its log says which of their rows count."""

from collections.abc import Iterable
from pathlib import Path

from nextwatch.core.errors import InputError
from nextwatch.stream.sources.files.bucket_path import BucketPath, unless_absent_or_forbidden


def refuse_tables(files: Iterable[Path | BucketPath]) -> None:
    """Look for a table's bookkeeping in every folder above the files, so that a glob or a partition is refused too."""
    for folder in dict.fromkeys(folder for file in files for folder in file.resolve().parents):
        if kind := _kind_of_table(folder):
            raise InputError(
                f"{folder} is {kind} table. Its files also hold rows that have been deleted, replaced or never "
                "committed, so they are not read as logs. Export the table to plain Parquet files, and give those."
            )


def _kind_of_table(folder: Path | BucketPath) -> str | None:
    if _names(folder / "_delta_log"):
        return "a Delta Lake"
    if any(".metadata.json" in name for name in _names(folder / "metadata")):
        return "an Iceberg"
    return "a Hudi" if _names(folder / ".hoodie") else None


def _names(folder: Path | BucketPath) -> list[str]:
    with unless_absent_or_forbidden():  # It may lie above what the user may read.
        return [path.name for path in folder.iterdir()]
    return []
