"""Chooses the format of a source's bytes. Files and topics both decode through here, and name no format themselves."""

import copy
import io
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.jit import Array
from nextwatch.stream.formats import avro
from nextwatch.stream.formats.batch import DecodedBatch, Payloads, Projection
from nextwatch.stream.formats.delimited import Block, read_delimited, read_rows
from nextwatch.stream.formats.json_lines import parse_json
from nextwatch.stream.formats.json_values import is_one_per_line, split_objects, whole_objects
from nextwatch.stream.formats.parquet import read_parquet
from nextwatch.stream.settings import InputSettings, SourceSettings

JSON, PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
BINARY_SUFFIXES = dict.fromkeys((*PARQUET, ".parq"), "parquet") | {".avro": "avro"}
TEXT_SUFFIXES = (*JSON, ".csv", ".tsv", ".txt", ".log")
SUFFIXES = (*TEXT_SUFFIXES, *BINARY_SUFFIXES)
BLOCK = 8 * 2**20  # About this many characters of a text file are decoded at once.

_MAGIC = {b"PAR1": "parquet", avro.MAGIC: "avro"}  # how the files of each binary format begin
_JSON_START = re.compile(r"\{|\[\s*(\{|\]\s*$)")

Deferred = Callable[[], DecodedBatch]  # It holds a block's bytes, and decodes them when it is called.


def binary_format(content: IO[bytes]) -> str | None:
    """The format that a file's first bytes tell. None means that it is text."""
    return _MAGIC.get(content.read(4))


class Decoder:
    """Turns the bytes of one source into batches of rows, which have at least the fields of `projection`."""

    def __init__(self, settings: InputSettings, projection: Projection, source: SourceSettings | None = None) -> None:
        self._projection, self._encoding, self._limit = projection, settings.encoding, settings.max_event_size
        source = source or SourceSettings()
        self._columns, self._separator = source.columns, source.separator or ("\t" if source.format == "tsv" else None)
        self._format = "csv" if self._columns or self._separator else source.format

    def decode_messages(self, payloads: Payloads, positions: Array) -> DecodedBatch:
        """One row for each payload, which is a Kafka record's value or a line of a file."""
        if self._format == "csv":
            return read_rows(payloads, positions, self._columns, self._separator or ",", self._limit)
        return parse_json(payloads, positions, self._projection, self._limit)

    def binary_format(self, content: IO[bytes], suffix: str) -> str | None:
        """The binary format that a file's first bytes, its source or its name tell. None means that it is text."""
        told = self._format or BINARY_SUFFIXES.get(suffix)
        return binary_format(content) or (None if told in ("csv", "json") else told)

    def decode_file(self, content: pa.NativeFile, binary_format: str | None, suffix: str) -> Iterator[Deferred]:
        """Each block of the file. A binary format is decoded at once, as that is how its blocks are found."""
        if binary_format == "protobuf":
            raise InputError("Protobuf is read from topics only, as it has no standard file format")
        if not binary_format:
            return self._decode_text(content, suffix)
        batches = avro.read_avro(content, self._projection) if binary_format == "avro" else read_parquet(content)
        return (partial(copy.copy, batch) for batch in batches)

    def _decode_text(self, content: pa.NativeFile, suffix: str) -> Iterator[Deferred]:
        try:
            file = io.TextIOWrapper(content, self._encoding, errors="surrogateescape")
        except LookupError as error:
            raise ConfigError(f"input.encoding: {error}") from None
        head = file.read(BLOCK)
        if "\0" in (start := head.lstrip())[:100]:
            raise InputError('this is not UTF-8 text; if it is text, set input.encoding, such as "utf-16"')
        if not (self._format == "json" if self._format else suffix in JSON or _JSON_START.match(start)):
            blocks = _line_blocks(head, file, self._limit)
            yield from read_delimited(blocks, self._projection.includes, self._limit, self._columns, self._separator)
        elif is_one_per_line(start):
            yield from (partial(self._decode_lines, *block[:2]) for block in _line_blocks(head, file, self._limit))
        else:
            yield from (
                partial(self._parse, *block[:2]) for block in _numbered(split_objects(start, file.read, self._limit))
            )

    def _decode_lines(self, lines: list[bytes], numbers: Array) -> DecodedBatch:
        filled = list(map(bytes.strip, lines))
        numbers = numbers[np.fromiter(map(bool, filled), bool, len(filled))] if b"" in filled else numbers
        batch = self._parse(lines := list(filter(None, filled)), numbers)
        if batch.errors:  # A line that is no object may be several.
            split = [whole_objects(line) if row in batch.errors else [line] for row, line in enumerate(lines)]
            if (objects := list(itertools.chain.from_iterable(split))) != lines:
                batch = self._parse(objects, numbers.repeat(list(map(len, split))))
        return batch

    def _parse(self, objects: list[bytes], positions: Array) -> DecodedBatch:
        return parse_json(Payloads.of(objects), positions, self._projection, self._limit)


def _line_blocks(head: str, file: IO[str], limit: int) -> Iterator[Block]:
    """Lines with their numbers, some megabytes at a time. Of an endless line, only the start is kept."""
    number, text = 1, head
    while text:
        rest = file.readline(limit + 1)
        text += rest
        if len(rest) > limit and not rest.endswith("\n"):
            text += "..."  # What is kept must not pass for the whole.
        while len(rest) > limit and not rest.endswith("\n"):
            rest = file.readline(limit + 1)
        lines = text.removesuffix("\n").encode(errors="surrogateescape").split(b"\n")
        yield Block(lines, np.arange(number, number + len(lines)), not text.endswith("\n"))
        number, text = number + len(lines), file.read(BLOCK)


def _numbered(texts: Iterator[str]) -> Iterator[Block]:
    """Gather texts into blocks, and number them from 1."""
    number, size, block = 1, 0, []
    for text in texts:
        block.append(text.encode(errors="surrogateescape"))
        if (size := size + len(text)) >= BLOCK:
            yield Block(block, np.arange(number, number + len(block)))
            number, size, block = number + len(block), 0, []
    if block:
        yield Block(block, np.arange(number, number + len(block)))
