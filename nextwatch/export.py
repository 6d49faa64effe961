"""Writes events and samples to files."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet

from nextwatch.config import Config
from nextwatch.core.errors import ConfigError
from nextwatch.core.files import replacing
from nextwatch.core.threads import pipelined
from nextwatch.stream.formats.decoder import JSON, PARQUET
from nextwatch.stream.formats.json_lines import ISO, to_json
from nextwatch.stream.pipeline import Pipeline
from nextwatch.stream.sampling.sample_table import SampleTable
from nextwatch.stream.screening.dead_letters import DeadLetterFile
from nextwatch.stream.sources.files.finding import CODECS, suffix
from nextwatch.stream.sources.files.replay import Replay, find_logs
from nextwatch.stream.sources.kafka.source import KafkaSource


def write_frames(frames: Iterable[pl.DataFrame], path: Path) -> int:
    """Write the frames to one file, in the format that its name says. Returns the number of rows."""
    if (kind := suffix(path)) not in (*PARQUET, *JSON, ".csv", ".tsv"):
        raise ConfigError(f"{path}: the name must end in .parquet, .jsonl, .csv or .tsv, and perhaps .gz or .zst")
    with replacing(path) as unfinished, contextlib.ExitStack() as files:
        file = files.enter_context(pa.output_stream(unfinished, CODECS.get(path.suffix.lower())))
        parquet: Any = None

        def write(numbered: tuple[int, pl.DataFrame]) -> int:
            nonlocal parquet
            number, frame = numbered
            if kind in PARQUET:
                parquet = parquet or files.enter_context(_parquet_writer(file, frame))
                parquet.write_table(frame.to_arrow())
            elif kind in JSON:
                file.write((to_json(frame) + "\n").str.join("").item().encode())
            else:
                flat = frame.with_columns(pl.col(pl.List(pl.String)).list.join("|"))
                separator = "," if kind == ".csv" else "\t"
                file.write(flat.write_csv(include_header=not number, datetime_format=ISO, separator=separator).encode())
            return len(frame)

        return sum(pipelined(write, enumerate(frames)))


def _parquet_writer(file: pa.NativeFile, frame: pl.DataFrame) -> pyarrow.parquet.ParquetWriter:
    """Floats seldom repeat, so a dictionary of them would take much time and save little."""
    others = [name for name, dtype in frame.schema.items() if not dtype.is_float()]
    repeating = [*others, *(f"{name}.list.element" for name in others)]
    return pyarrow.parquet.ParquetWriter(
        file, frame[:0].to_arrow().schema, compression="zstd", use_dictionary=repeating
    )


def write_samples(
    config: Config,
    path: Path,
    logs: Sequence[str],
    items: Sequence[str] = (),
    users: Sequence[str] = (),
    topics: Sequence[str] | None = None,
) -> dict[str, int]:
    """Write the training samples of log files or, if `topics` is given, of Kafka. Returns the event counts."""
    letters = DeadLetterFile(path.with_name(f"{path.name}.dead-letters.jsonl"), config.input)
    pipeline = Pipeline(config, letters, thins=False)
    with contextlib.ExitStack() as sources:
        events: Iterable[pl.DataFrame]
        if topics is None:
            files = find_logs(config, logs, items, users)
            if any(file.is_at(path) for _, file in files):
                raise ConfigError(f"{path} is one of the logs; write the samples to another file")
            letters.clear()
            events = sources.enter_context(Replay(config, files))
        else:
            letters.clear()
            events = sources.enter_context(contextlib.closing(KafkaSource(config, topics, {}))).read_to_end()

        def frames() -> Iterator[pl.DataFrame]:
            yield from SampleTable(pipeline).frames(events)
            if topics is not None:  # Files were checked beforehand. Failing here leaves no output.
                pipeline.event_counts.check(at_least=1)

        rows = write_frames(frames(), path)
    letters.remove(pipeline.tombstones.has)
    return pipeline.counts() | {"samples": rows}
