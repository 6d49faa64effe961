"""Turns an Avro schema, which is JSON, into types."""

import json
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import polars as pl

from nextwatch.stream.formats.binary import BadSchema
from nextwatch.stream.formats.cell_columns import SCHEMA, as_map, decimal_text, either, struct
from nextwatch.stream.formats.cells import (
    BYTES,
    FIXED,
    FIXED32,
    FIXED64,
    LIST,
    NULL,
    OPTIONAL,
    RECORD,
    UNION,
    VARINT,
    ZIGZAG,
    Type,
)

_PRIMITIVES = {
    "null": Type(NULL),
    "boolean": Type(VARINT, size=2, dtype="bool"),
    "int": Type(ZIGZAG, dtype="int32"),
    "long": Type(ZIGZAG),
    "float": Type(FIXED32, dtype="float32"),
    "double": Type(FIXED64, dtype="float64"),
    "bytes": Type(BYTES),
    "string": Type(BYTES, to_text=bytes.decode),
}
_MAX_PRECISION = 38  # of Polars' decimals. Longer ones stay text.


def _cast(dtype: Any, factor: int = 1) -> Callable[[pl.Series], pl.Series]:
    return lambda counts: (counts * factor).cast(dtype, strict=False)


# By a type and its logical type. As the specification says, any other logical type is ignored.
_TIMES = {
    ("int", "date"): _cast(pl.Date),
    ("int", "time-millis"): _cast(pl.Time, 10**6),
    ("long", "time-micros"): _cast(pl.Time, 10**3),
    ("long", "timestamp-millis"): _cast(pl.Datetime("ms", "UTC")),
    ("long", "timestamp-micros"): _cast(pl.Datetime("us", "UTC")),
    ("long", "timestamp-nanos"): _cast(pl.Datetime("ns", "UTC")),
    ("long", "local-timestamp-millis"): _cast(pl.Datetime("ms")),
    ("long", "local-timestamp-micros"): _cast(pl.Datetime("us")),
    ("long", "local-timestamp-nanos"): _cast(pl.Datetime("ns")),
}


def parse_schema(text: str, references: Iterable[str] = ()) -> Type:
    """`references` are the schemas that define the names it uses, each after those that it uses itself."""
    parser = _Parser()
    try:
        return [parser.parse(json.loads(schema), "") for schema in (*references, text)][-1]
    except KeyError as error:
        raise BadSchema(f"it is not an Avro schema: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise BadSchema(f"it is not an Avro schema: {error}") from None


class _Parser:
    def __init__(self) -> None:
        self._named: dict[str, Type] = {}

    def parse(self, schema: Any, namespace: str) -> Type:
        if isinstance(schema, str):
            return _PRIMITIVES.get(schema) or self._named.get(f"{namespace}.{schema}") or self._named[schema]
        if isinstance(schema, list):
            return _union([self.parse(branch, namespace) for branch in schema])
        kind, logical = schema["type"], schema.get("logicalType")
        if kind in ("record", "error", "enum", "fixed"):
            return self._define(schema, namespace)
        if kind == "array":
            return Type(LIST, parts={"item": self.parse(schema["items"], namespace)})
        if kind == "map":
            entry = {"key": _PRIMITIVES["string"], "value": self.parse(schema["values"], namespace)}
            return Type(LIST, parts={"item": Type(RECORD, parts=entry)}, convert=as_map)
        if isinstance(kind, str) and (kind, logical) in _TIMES:
            return Type(ZIGZAG, convert=_TIMES[kind, logical])
        if (kind, logical) == ("bytes", "decimal"):
            return _as_decimal(Type(BYTES), schema)
        return self.parse(kind, namespace)

    def _define(self, schema: dict[str, Any], namespace: str) -> Type:
        qualifier, _, name = schema["name"].rpartition(".")
        namespace = qualifier or (namespace if schema.get("namespace") is None else schema["namespace"])
        made = self._named[f"{namespace}.{name}".removeprefix(".")] = Type(RECORD, name)
        if schema["type"] == "enum":
            made.kind, made.size = ZIGZAG, len(schema["symbols"])
            made.convert = pl.Series(schema["symbols"], dtype=pl.String).gather
            if not made.size:
                raise ValueError(f"the enum {name} has no symbols")
        elif schema["type"] == "fixed":
            made.kind, made.size = FIXED, int(schema["size"])
            if not 0 <= made.size < 2**31:
                raise ValueError(f"{name} cannot have {made.size} bytes")
            if schema.get("logicalType") == "decimal":
                _as_decimal(made, schema)
            elif (schema.get("logicalType"), made.size) == ("uuid", 16):
                made.to_text = lambda value: str(uuid.UUID(bytes=value))
        else:
            made.parts = {str(field["name"]): self.parse(field["type"], namespace) for field in schema["fields"]}
            if len(made.parts) < len(schema["fields"]):
                raise ValueError(f"{name} has two fields of one name")
        return made


def _as_decimal(made: Type, schema: dict[str, Any]) -> Type:
    scale = int(schema.get("scale", 0))
    made.to_text = lambda unscaled: decimal_text(unscaled, scale)
    if 0 <= scale <= int(schema.get("precision", 0)) <= _MAX_PRECISION:
        made.convert = lambda texts: texts.cast(pl.Decimal(_MAX_PRECISION, scale), strict=False)
    return made


def _union(branches: list[Type]) -> Type:
    def merged(union: pl.Series) -> pl.Series:
        return either([_with_name(column, of) for column, of in zip(union.struct.unnest(), branches, strict=True)])

    if not branches or any(branch.kind in (UNION, OPTIONAL) for branch in branches):
        raise ValueError("a union is empty, or holds a union")
    parts = {f"branch {number}": branch for number, branch in enumerate(branches)}
    if sum(branch.kind != NULL for branch in branches) <= 1:
        return Type(OPTIONAL, parts=parts)
    return Type(UNION, parts=parts, convert=merged)


def _with_name(column: pl.Series, of: Type) -> pl.Series:
    """A record in a union says which one it is, since the union merges the fields of them all."""
    if of.kind != RECORD or column.dtype == pl.Null:
        return column
    fields = column.struct.unnest().to_dict() if of.parts else {}
    return struct({SCHEMA: pl.repeat(of.name, len(column), eager=True)} | fields, column.is_not_null().to_numpy())
