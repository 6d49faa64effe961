"""Confluent's framing, by which a message names its schema in a registry.

A message begins with its schema's id: a zero and a number of four bytes, or a one and a GUID. For Protobuf, a list of
indexes follows, which says which of the schema's types the message is.
"""

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from nextwatch.core.errors import ConfigError
from nextwatch.core.jit import Array, kernel
from nextwatch.stream.formats.avro import avro_reader
from nextwatch.stream.formats.binary import BadSchema, BinaryReader
from nextwatch.stream.formats.spans import Spans, zigzag

if TYPE_CHECKING:
    from nextwatch.stream.formats.protobuf_schema import ProtobufFile

_ID_SIZES = {0: 5, 1: 17}  # by the first byte
_MAX_INDEXES = 32  # protoc nests types no deeper.


type Schema = BinaryReader | ProtobufFile | BadSchema | None  # None is a JSON Schema, which decoding does not need.
type Schemas = Callable[[Collection[bytes]], Mapping[bytes, Schema]]  # finds schemas by their ids


def compile_schema(kind: str, text: str, references: Mapping[str, str]) -> Schema:
    """`kind` is the registry's `schemaType`. `references` are by name, each after those that it refers to."""
    if kind == "AVRO":
        return avro_reader(text, references.values())
    if kind == "PROTOBUF":
        return protobuf_file().registered(text, references)
    if kind != "JSON":
        raise BadSchema(f"its type {kind!r:.40} is none of AVRO, PROTOBUF and JSON")
    return None


def protobuf_file() -> type[ProtobufFile]:
    try:
        from nextwatch.stream.formats.protobuf_schema import ProtobufFile
    except ModuleNotFoundError as error:
        raise ConfigError(f"Protobuf needs {error.name}: install nextwatch[protobuf]") from None
    return ProtobufFile


def id_text(schema_id: bytes) -> str:
    return str(uuid.UUID(bytes=schema_id[1:]) if schema_id[0] else int.from_bytes(schema_id))


def id_sizes(messages: Spans) -> Array:
    """How many bytes of each message are its schema's id; 0 if it is not framed."""
    firsts, sizes = messages.first_bytes(), np.zeros(len(messages), np.int64)
    for first, size in _ID_SIZES.items():
        sizes[(firsts == first) & (messages.sizes() >= size)] = size
    return sizes


def by_schema(
    messages: Spans, rows: Array, schemas: Schemas
) -> Iterator[tuple[Array, Spans, BinaryReader | str | None]]:
    """Groups the framed messages in `rows`. A group is its rows, their bodies, and the reader for those.

    In place of a reader, None means JSON, and text says why the messages cannot be read.
    """
    framed = messages.take(rows)
    groups = framed.heads(id_sizes(framed)).groups()
    found = schemas(groups.keys())
    for schema_id, members in groups.items():
        schema, bodies = found[schema_id], framed.take(members, len(schema_id))
        if isinstance(schema, BadSchema):
            yield rows[members], bodies, f"schema {id_text(schema_id)} cannot be used: {schema}"
        elif schema is None or isinstance(schema, BinaryReader):
            yield rows[members], bodies, schema
        else:
            sizes = np.empty(len(bodies), np.int64)
            _measure_indexes(bodies.data, bodies.starts, bodies.stops, sizes)
            for indexes, some in bodies.heads(sizes).groups().items():
                yield rows[members[some]], bodies.take(some, len(indexes)), _typed(schema, indexes, schema_id)


def _typed(schema: ProtobufFile, indexes: bytes, schema_id: bytes) -> BinaryReader | str:
    if not indexes:
        return f"it does not say which type of schema {id_text(schema_id)} it is"
    numbers = np.empty(_MAX_INDEXES, np.int64)
    try:
        return schema.by_indexes(numbers[: _read_indexes(np.frombuffer(indexes, np.uint8), numbers)].tolist() or [0])
    except BadSchema as error:
        return f"schema {id_text(schema_id)} cannot be used: {error}"


@kernel
def _measure_indexes(data: Array, starts: Array, stops: Array, sizes: Array) -> None:
    """The bytes that each list of indexes takes, with its length; 0 if it is malformed."""
    for row in range(len(starts)):
        count, at = zigzag(data, starts[row], stops[row])
        for _ in range(min(count, _MAX_INDEXES)):
            at = zigzag(data, at, stops[row])[1]
        sizes[row] = at - starts[row] if at <= stops[row] and 0 <= count <= _MAX_INDEXES else 0


@kernel
def _read_indexes(data: Array, numbers: Array) -> int:
    count, at = zigzag(data, 0, len(data))
    for place in range(count):
        numbers[place], at = zigzag(data, at, len(data))
    return count
