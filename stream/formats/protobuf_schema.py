"""Turns the descriptors of a Protobuf schema into types. It needs the `protobuf` extra."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import polars as pl
from google.protobuf import json_format, struct_pb2
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from nextwatch.stream.formats.binary import BadSchema, BinaryReader
from nextwatch.stream.formats.cell_columns import as_map, decimal_text
from nextwatch.stream.formats.cells import BYTES, FIXED32, FIXED64, LIST, RECORD, VARINT, ZIGZAG, Type
from nextwatch.stream.formats.protobuf import protobuf_reader
from nextwatch.stream.formats.protoc import compile_file, compile_registered
from nextwatch.stream.formats.text import as_text

_SCALARS = {
    FieldDescriptor.TYPE_BOOL: Type(VARINT, dtype="bool"),
    FieldDescriptor.TYPE_INT32: Type(VARINT, dtype="int32"),
    FieldDescriptor.TYPE_INT64: Type(VARINT),
    FieldDescriptor.TYPE_UINT32: Type(VARINT, dtype="uint32"),
    FieldDescriptor.TYPE_UINT64: Type(VARINT, dtype="uint64"),
    FieldDescriptor.TYPE_SINT32: Type(ZIGZAG, dtype="int32"),
    FieldDescriptor.TYPE_SINT64: Type(ZIGZAG),
    FieldDescriptor.TYPE_FIXED32: Type(FIXED32, dtype="uint32"),
    FieldDescriptor.TYPE_FIXED64: Type(FIXED64, dtype="uint64"),
    FieldDescriptor.TYPE_SFIXED32: Type(FIXED32, dtype="int32"),
    FieldDescriptor.TYPE_SFIXED64: Type(FIXED64),
    FieldDescriptor.TYPE_FLOAT: Type(FIXED32, dtype="float32"),
    FieldDescriptor.TYPE_DOUBLE: Type(FIXED64, dtype="float64"),
    FieldDescriptor.TYPE_BYTES: Type(BYTES),
    FieldDescriptor.TYPE_STRING: Type(BYTES, to_text=bytes.decode),
}
_MAX_SECONDS = 2**42  # More would overflow as microseconds. Such a time is far beyond what is accepted.


class ProtobufFile:
    """The message types of a FileDescriptorSet. Its last file is the schema, and the others are what that imports."""

    def __init__(self, descriptors: Any) -> None:
        self._pool, self._main = DescriptorPool(), descriptors.file[-1]
        try:
            self._files = [self._pool.AddSerializedFile(file.SerializeToString()) for file in descriptors.file]
        except TypeError as error:
            raise BadSchema(str(error)) from None
        self._records: dict[str, Type] = {}
        self._readers: dict[str, BinaryReader] = {}

    @classmethod
    def registered(cls, schema: str, references: Mapping[str, str]) -> Self:
        return cls(compile_registered(schema, references))

    @classmethod
    def open(cls, path: Path) -> Self:
        """A .proto file, or what `protoc --include_imports --descriptor_set_out` has written."""
        if path.suffix.lower() == ".proto":
            return cls(compile_file(path))
        try:
            return cls(FileDescriptorSet.FromString(path.read_bytes()))
        except DecodeError, IndexError:
            raise BadSchema("it is not an .avsc file, a .proto file, or a Protobuf descriptor set") from None

    def by_indexes(self, indexes: Sequence[int]) -> BinaryReader:
        """Confluent's framing names a type by its place in the file, then within that type, and so on."""
        names, candidates = [self._main.package], self._main.message_type
        for index in indexes:
            if not 0 <= index < len(candidates):
                raise BadSchema("it has no message type at the place that the message gives")
            names, candidates = [*names, candidates[index].name], candidates[index].nested_type
        return self._reader(".".join(filter(None, names)))

    def by_name(self, name: str | None) -> BinaryReader:
        """`name` may leave out the package. With none, the file must have only one type that no other one uses."""
        own = list(self._files[-1].message_types_by_name.values())
        if not own and not name:
            raise BadSchema("it defines no message type")
        if name:
            known = [one.full_name for file in self._files for one in _nested(file.message_types_by_name.values())]
            found = [name] if name in known else [one for one in known if one.endswith(f".{name}")]
        else:
            used = {f.message_type for one in _nested(own) for f in one.fields if f.message_type is not one}
            found = [one.full_name for one in own if one not in used]
        if len(found) != 1:
            raise BadSchema(f"set message_type to one of {', '.join(one.full_name for one in own)}")
        return self._reader(found[0])

    def _reader(self, name: str) -> BinaryReader:
        if name not in self._readers:
            try:
                self._readers[name] = protobuf_reader(self._record(self._pool.FindMessageTypeByName(name)))
            except RecursionError:
                self._records.clear()
                raise BadSchema("its types are nested too deeply") from None
        return self._readers[name]

    def _record(self, message: Any) -> Type:
        if message.full_name not in self._records:
            made = self._records[message.full_name] = Type(RECORD, message.name)
            made.numbers = [field.number for field in message.fields]
            made.parts = {field.name: self._field(field) for field in message.fields}
            made.convert = _unwrapped if message.file.name == _WRAPPERS else _WELL_KNOWN.get(message.full_name)
        return self._records[message.full_name]

    def _field(self, field: Any) -> Type:
        if message := field.message_type:
            made = _JSON.get(message.full_name) or self._record(message)
        else:
            made = _enum(field.enum_type) if field.enum_type else _SCALARS[field.type]
        if field.is_repeated:
            is_map = message and message.GetOptions().map_entry
            return Type(LIST, parts={"item": made}, convert=as_map if is_map else None, omits_zero=True)
        if message:
            return made
        if field.has_default_value:
            default = field.default_value
            return replace(made, default=field.enum_type.values_by_number[default].name if field.enum_type else default)
        return replace(made, omits_zero=not field.has_presence or field.containing_type.GetOptions().map_entry)


def _nested(messages: Any) -> Iterator[Any]:
    for message in messages:
        yield message
        yield from _nested(message.nested_types)


def _enum(enum: Any) -> Type:
    """A number that the schema does not name, as from a newer producer, stays that number."""

    def names(numbers: pl.Series) -> pl.Series:
        return numbers.replace_strict(named, default=numbers.cast(pl.String), return_dtype=pl.String)

    named = {value.number: value.name for value in reversed(enum.values)}
    return Type(VARINT, dtype="int32", convert=names)


def _micros(times: pl.Series) -> pl.Series:
    seconds, nanos = times.struct.unnest()
    return seconds.clip(-_MAX_SECONDS, _MAX_SECONDS) * 10**6 + nanos // 1000


def _dates(dates: pl.Series) -> pl.Series:
    """Null for a date that lacks its year, month or day."""
    text = dates.struct.unnest().select(pl.concat_str(pl.all(), separator="-")).to_series()
    return text.str.to_date("%Y-%m-%d", strict=False)


def _decimals(decimals: pl.Series) -> pl.Series:
    """As text, since each value has a scale of its own."""

    def text(parts: dict[str, Any]) -> str:
        try:
            return decimal_text(parts["value"], parts["scale"])
        except ValueError:
            return "(a decimal that is out of range)"

    return pl.Series([parts and text(parts) for parts in decimals], dtype=pl.String)


def _json_text(kind: Any, encoded: bytes) -> str | None:
    try:
        return as_text(json_format.MessageToDict(kind.FromString(encoded)))
    except (DecodeError, json_format.Error) as error:
        raise ValueError(error) from None


def _unwrapped(wrappers: pl.Series) -> pl.Series:
    return wrappers.struct.field("value")


_WRAPPERS = "google/protobuf/wrappers.proto"
_WELL_KNOWN: dict[str, Callable[[pl.Series], pl.Series]] = {
    "google.protobuf.Timestamp": lambda times: _micros(times).cast(pl.Datetime("us", "UTC")),
    "google.protobuf.Duration": lambda times: _micros(times).cast(pl.Duration("us")),
    "google.type.Date": _dates,
    "google.type.Decimal": _unwrapped,
    "confluent.type.Decimal": _decimals,
}
# These stand for JSON, so they become its text.
_JSON = {
    kind.DESCRIPTOR.full_name: Type(BYTES, to_text=functools.partial(_json_text, kind))
    for kind in (struct_pb2.Struct, struct_pb2.Value, struct_pb2.ListValue)
}
