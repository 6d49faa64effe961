"""A frame of events as messages, written by Confluent's own serialisers, with a schema made from its columns."""

import functools
import json

import polars as pl
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

from harness.registry import proto_classes, serialised
from nextwatch.stream.formats.json_lines import to_json

_AVRO = {
    pl.String: "string",
    pl.Int64: "long",
    pl.Float64: "double",
    pl.List: {"type": "array", "items": "string"},
    pl.Datetime: {"type": "long", "logicalType": "timestamp-micros"},
}
_PROTOBUF = {
    pl.String: "string",
    pl.Int64: "optional int64",
    pl.Float64: "optional double",
    pl.List: "repeated string",
    pl.Datetime: "google.protobuf.Timestamp",
}


def proto_text(schema):
    fields = [f"{_PROTOBUF[dtype.base_type()]} {name} = {n};" for n, (name, dtype) in enumerate(schema.items(), 1)]
    imports = 'import "google/protobuf/timestamp.proto";' * (pl.Datetime in list(schema.values()))
    return f'syntax = "proto3"; {imports} message Event {{ {" ".join(fields)} }}'


@functools.cache
def proto_class(text):
    return proto_classes({"event.proto": text})("Event")


def as_avro(events, client, topic):
    fields = [
        {"name": name, "type": ["null", _AVRO[dtype.base_type()]], "default": None}
        for name, dtype in events.schema.items()
    ]
    serialiser = AvroSerializer(client, json.dumps({"type": "record", "name": "Event", "fields": fields}))
    return (serialised(serialiser, topic, row) for row in events.iter_rows(named=True))


def as_protobuf(events, client, topic):
    kind = proto_class(proto_text(events.schema))
    serialiser = ProtobufSerializer(kind, client)
    return (serialised(serialiser, topic, kind(**row)) for row in events.iter_rows(named=True))


def as_json_schema(events, client, topic):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Event", "type": "object"}
    serialiser = JSONSerializer(json.dumps(schema | {"properties": dict.fromkeys(events.columns, True)}), client)
    return (serialised(serialiser, topic, json.loads(text)) for text in to_json(events))
