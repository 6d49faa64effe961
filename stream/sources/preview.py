"""Shows how the first events of files and topics are understood, for whoever is writing a mapping."""

import contextlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.stream.formats.batch import DecodedBatch, to_python
from nextwatch.stream.formats.text import python_text
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.normalise.serialise import as_json
from nextwatch.stream.schema import ACCEPTED, FATES, FILTERED, REJECTED
from nextwatch.stream.settings import StreamSettings
from nextwatch.stream.sources.files.logs import LogFile
from nextwatch.stream.sources.files.replay import find_logs, optional_maps
from nextwatch.stream.sources.kafka.preview import first_batches
from nextwatch.stream.sources.ordering import stack

FILES_PER_SOURCE = 3
MESSAGES = 1000  # So many of a topic are judged, even if fewer are shown.
EXAMPLE_WITHIN = 100  # rows

log = logging.getLogger(__name__)


@dataclass
class Preview:
    """What one source makes of the start of a file or topic."""

    source: str
    error: str | None = None  # why it would be refused as a whole
    events: list[dict[str, Any]] = field(default_factory=list)  # each with its place, its fate and the event itself
    counts: dict[str, int] = field(default_factory=dict)  # by fate, of all the events that were read
    rejections: list[dict[str, Any]] = field(default_factory=list)  # each kind's count and first case, commonest first
    unused: dict[str, str | None] = field(default_factory=dict)  # the columns that nothing reads, with a value of each


def preview_files(
    settings: StreamSettings, logs: Sequence[str], items: Sequence[str], users: Sequence[str], count: int
) -> Iterator[Preview]:
    """A preview of the first block of each source's first files."""
    files, shown = find_logs(settings, logs, items, users), Counter[str]()
    optional = optional_maps(settings, files)
    for role, file in files:
        if shown[role] == FILES_PER_SOURCE:
            continue
        shown[role] += 1
        yield _preview_file(file, count, optional)
    if rest := len(files) - shown.total():
        log.info("%d more files are not shown", rest)


def preview_topics(settings: StreamSettings, topics: Sequence[str], count: int) -> Iterator[Preview]:
    """A preview of the oldest messages of these topics, and of those that the sources name."""
    batches: dict[Normaliser, list[DecodedBatch]] = {}
    for normaliser, batch in first_batches(settings, topics, max(count, MESSAGES)):
        batches.setdefault(normaliser, []).append(batch)
    for normaliser, of_each_schema in batches.items():
        preview = Preview(normaliser.label)
        for batch in of_each_schema:
            preview.unused = _unused(normaliser, batch) | preview.unused
        events = stack(list(map(normaliser.normalise, of_each_schema)))
        _describe(events.sort("_position", maintain_order=True), count, preview)
        yield preview
    named = [*topics, *(topic for source in settings.sources.values() for topic in source.topic)]
    yield from (Preview(topic) for topic in dict.fromkeys(named) if all(one.name != topic for one in batches))


def _preview_file(file: LogFile, count: int, optional_maps: list[str]) -> Preview:
    preview = Preview(file.normaliser.label)
    try:
        with file.opened(whole=False), file.named_in_errors():
            if batch := next((batch for batch in file.batches() if len(batch.frame)), None):
                preview.unused = _unused(file.normaliser, batch)
                if batch.keys is None:
                    file.check_header(batch.frame.columns, optional_maps)
                _describe(file.normaliser.normalise(batch), count, preview)
    except InputError as error:
        preview.error = str(error).removeprefix(f"{preview.source}: ")
    return preview


def _describe(events: pl.DataFrame, count: int, preview: Preview) -> None:
    """Fill in the counts, the rejections and the first events. Filtered ones are shown only if there are no others."""
    preview.counts = {FATES[fate]: int((events["_fate"] == fate).sum()) for fate in (ACCEPTED, FILTERED, REJECTED)}
    wanted = events.filter(pl.col("_fate") != FILTERED)
    first = (wanted if len(wanted) else events).head(count).select("type", pl.exclude("type"))
    preview.events = [
        {"at": row["_position"], "fate": FATES[row["_fate"]], "reason": row.get("_problem"), "event": json.loads(text)}
        for row, text in zip(first.iter_rows(named=True), as_json(first), strict=True)
    ]
    if "_problem" in events.columns:
        kinds = events.filter(_fate=REJECTED).group_by(kind=pl.col("_problem").str.extract("^([^:]*)"))
        cases = kinds.agg(pl.first("_position", "_problem", "_raw"), count=pl.len())
        named = cases.select("count", at="_position", reason="_problem", record="_raw")
        preview.rejections = named.sort("count", "at", descending=[True, False]).to_dicts()


def _unused(normaliser: Normaliser, batch: DecodedBatch) -> dict[str, str | None]:
    """The first value of each unused column. JSON is decoded only as far as it is used, so its text is parsed again."""
    names = batch.frame.columns if batch.keys is None else batch.keys
    examples: dict[str, Any] = {name: None for name in names if not normaliser.uses(name)}
    for row in reversed(range(min(len(batch.frame), EXAMPLE_WITHIN)) if batch.texts and batch.keys else []):
        with contextlib.suppress(ValueError, RecursionError, AttributeError):
            record = json.loads(batch.text_of(row))
            examples |= {name: record[name] for name in record.keys() & examples.keys() if record[name] is not None}
    for column in batch.frame:
        if column.name in examples and column.count():
            examples[column.name] = to_python(column.drop_nulls().head(1))[0]
    return {name: python_text(value) for name, value in examples.items()}
