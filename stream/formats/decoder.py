"""Chooses the format of a source's bytes. Files and topics both decode through here, and name no format themselves."""

import io
import itertools
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import DecodedBatch, Payloads, Projection
from nextwatch.stream.formats.delimited import Block, read_delimited
from nextwatch.stream.formats.json_lines import parse_json
from nextwatch.stream.formats.parquet import read_parquet
from nextwatch.stream.settings import InputSettings

JSON, PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
SUFFIXES = (*JSON, *PARQUET, ".csv", ".tsv", ".txt", ".log")
BLOCK = 8 * 2**20  # About this many characters of a text file are decoded at once.


def binary_format(suffix: str, content: IO[bytes]) -> str | None:
    """The suffix of a file's format, judged by its name or its first bytes. None means that it is text."""
    return PARQUET[0] if suffix in PARQUET or content.read(4) == b"PAR1" else None


class Decoder:
    """Turns the bytes of one source into batches of rows, which have at least the fields of `projection`."""

    def __init__(self, settings: InputSettings, projection: Projection) -> None:
        self._projection, self._encoding, self._limit = projection, settings.encoding, settings.max_event_size

    def decode_messages(self, payloads: Payloads, positions: Array) -> DecodedBatch:
        """One row for each payload, which is a Kafka record's value or a line of a file."""
        return parse_json(payloads, positions, self._projection, self._limit)

    def decode_file(self, content: pa.NativeFile, suffix: str) -> Iterator[DecodedBatch]:
        """`suffix` is that of `binary_format`, or else the file's own."""
        return read_parquet(content) if suffix in PARQUET else self._decode_text(content, suffix)

    def _decode_text(self, content: pa.NativeFile, suffix: str) -> Iterator[DecodedBatch]:
        try:
            blocks = _line_blocks(io.TextIOWrapper(content, self._encoding, errors="surrogateescape"), self._limit)
        except LookupError as error:
            raise ConfigError(f"input.encoding: {error}") from None
        if (first := next(blocks, None)) is None:
            return
        start, blocks = b"".join(first[0][:100]).lstrip(), itertools.chain([first], blocks)
        if b"\0" in start[:100]:
            raise InputError('this is not UTF-8 text; if it is text, set input.encoding, such as "utf-16"')
        if suffix not in JSON and not start.startswith(b"{"):
            yield from read_delimited(blocks, self._projection.includes, self._limit)
            return
        if start.startswith(b"[") or first[0][0].strip() == b"{":
            raise InputError("this is one JSON document, but JSON Lines is needed: one object on each line")
        for lines, numbers in blocks:
            filled = list(map(bytes.strip, lines))
            numbers = numbers[np.fromiter(map(bool, filled), bool, len(filled))] if b"" in filled else numbers
            if len(numbers):
                yield self.decode_messages(Payloads.of(list(filter(None, filled))), numbers)


def _line_blocks(file: IO[str], limit: int) -> Iterator[Block]:
    """Lines with their numbers, some megabytes at a time. Of an endless line, only the start is kept."""
    number = 1
    while text := file.read(BLOCK):
        rest = file.readline(limit + 1)
        text += rest
        while len(rest) > limit and not rest.endswith("\n"):
            rest = file.readline(limit + 1)
        lines = text.removesuffix("\n").encode(errors="surrogateescape").split(b"\n")
        yield lines, np.arange(number, number + len(lines))
        number += len(lines)
