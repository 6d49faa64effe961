"""Parses JSON objects into columns of text. Text keeps every digit of an id and lets one field vary in type."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.ingest.raw import Lines, Raw, too_large

ISO = "%Y-%m-%dT%H:%M:%S%.fZ"


def parse_json(lines: Lines, positions: Array, fields: Collection[str], ids: Collection[str], limit: int) -> Raw:
    """One row for each line. `ids` names the fields that must be text or a number."""
    raw = Raw(pl.DataFrame(), positions, lines)
    schema = dict.fromkeys(fields, pl.String)
    try:
        raw.frame = pl.read_ndjson(lines.block, schema=schema)
    except pl.exceptions.PolarsError:
        doubtful = list(range(len(lines)))
    else:
        aligned = len(raw.frame) == len(lines)
        doubtful = _doubtful(raw.frame, ids, b"\\" in lines.block) if aligned else list(range(len(lines)))
    doubtful = sorted({*doubtful, *np.flatnonzero(lines.sizes() > limit).tolist()})
    if doubtful:
        records = [_parse_one(raw, row, lines[row], schema, ids, limit) for row in doubtful]
        parsed = pl.DataFrame(records, schema=schema, orient="row")
        if len(doubtful) < len(lines):
            parsed = pl.DataFrame([raw.frame[name].scatter(doubtful, parsed[name]) for name in schema])
        raw.frame = parsed
    # An empty column would cost time at every later step. With no type, though, a null `watched` marks an impression.
    untyped = "type" not in schema or raw.frame["type"].has_nulls()
    needed = "watched" if untyped and b'"watched"' in lines.block else None
    kept = [column for column in raw.frame if column.count() or column.name == needed]
    raw.frame = pl.DataFrame(kept or [raw.frame.to_series()])
    return raw


def _doubtful(frame: pl.DataFrame, ids: Collection[str], escapes: bool) -> list[int]:
    """Rows that Polars may have got wrong: it hides a value's type, and drops escapes when it prints a nested one."""
    tests = [pl.col(name).str.contains(r"^([\[{]|true$|false$)") for name in ids if name in frame.columns]
    if escapes:
        tests.append(pl.all().str.contains(r"(?s)^[\[{].*[\\\x00-\x1f]|\x00"))
    return frame.select(pl.any_horizontal(tests).arg_true()).to_series().to_list() if tests else []


def _parse_one(
    raw: Raw, row: int, line: bytes, fields: Collection[str], ids: Collection[str], limit: int
) -> list[str | None]:
    if len(line) > limit:
        raw.problems[row] = too_large(line, limit)
        return [None] * len(fields)
    try:
        if not line:
            raise ValueError("the message is empty or a tombstone")
        event = json.loads(line.decode())
        if not isinstance(event, dict):
            raise ValueError("it is not an object")
        texts = [as_text(event.get(name)) for name in fields]
        "".join(filter(None, texts)).encode()  # Half a surrogate pair is no text.
    except (ValueError, RecursionError) as error:
        raw.problems[row] = (f"not a JSON event: {error}", line)
        return [None] * len(fields)
    for name in ids:
        if isinstance(event.get(name), bool | list | dict):
            raw.problems[row] = (f"{name} is not an id: it must be text or a number", line)
    return texts


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return str(int(value)) if isinstance(value, float) and value.is_integer() else json.dumps(value, ensure_ascii=False)


def field_names(lines: list[bytes]) -> list[str]:
    """The names that these lines use, for messages."""
    names: dict[str, Any] = {}
    for line in lines:
        try:
            names |= dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            continue
    return list(names)


def to_json(frame: pl.DataFrame) -> pl.Series:
    """Each row as one object, without its nulls. Polars would write those, so each field is written on its own."""
    members = (
        pl.when(pl.col(name).is_not_null()).then(pl.struct(name).struct.json_encode().str.slice(1).str.head(-1))
        for name in frame.columns
    )
    text = pl.lit("{") + pl.concat_str(members, separator=",", ignore_nulls=True) + "}"
    return frame.with_columns(pl.col(pl.Datetime).dt.to_string(ISO)).select(text).to_series()
