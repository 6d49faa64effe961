"""Parses JSON objects into columns of text. Text keeps every digit of an id and lets one field vary in type."""

import functools
import json
import math
from collections.abc import Collection
from typing import Any

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.formats.outline import MAX_DEPTH, REGULAR, TOO_DEEP, Outline, outline
from nextwatch.stream.formats.raw import Lines, Raw, too_large
from nextwatch.stream.normalise.names import Spellings

ISO = "%Y-%m-%dT%H:%M:%S%.fZ"
_MAX_COLUMNS = 8  # for each field, on average. A column for each of endless spellings would exhaust memory.


def parse_json(lines: Lines, positions: Array, fields: Collection[str], ids: Collection[str], limit: float) -> Raw:
    """One row for each line, and a column for each field that occurs, however it is spelt there.

    `ids` names the fields that must be text or a number. Polars reads the regular lines and Python the others, and
    both must give the same text for a value.
    """
    found = outline(lines)
    spellings = Spellings(filter(str.isprintable, found.keys.values()))
    lacks_watched = _lacks(found, spellings.of("watched"))
    raw = Raw(pl.DataFrame(), positions, lines, lacks_watched=lacks_watched)
    slow = (found.shapes != REGULAR) | (lines.sizes() > limit)
    columns = _parse_regular(lines, slow, {name: spellings.of(name) for name in fields}, ids)
    if len(rows := np.flatnonzero(slow)):
        parser = _LineParser(raw, fields, ids, limit)
        records = [parser.parse(row, lines[row], found.shapes[row] >= TOO_DEEP) for row in rows.tolist()]
        lacks_watched[rows] = ["watched" not in record for record in records]
        for name in set().union(*records):
            column = columns[name] if name in columns else _nulls(len(lines))
            columns[name] = column.scatter(rows, pl.Series([record.get(name) for record in records], dtype=pl.String))
    # An empty column would cost time at every later step.
    kept = {name: columns[name] for name in fields if name in columns and columns[name].count()}
    raw.frame = pl.DataFrame(kept or {next(iter(fields)): _nulls(len(lines))})
    return raw


def member(objects: pl.Series, name: str) -> pl.Series:
    """One field of JSON objects that are held as text."""
    texts = objects.zip_with(objects.str.starts_with("{").fill_null(False), pl.Series(["{}"]))
    texts = texts.str.replace_all("\n", " ", literal=True) + "\n"
    lines = Lines(texts.str.join().item().encode(), texts.str.len_bytes().to_numpy().astype(np.int64).cumsum() - 1)
    return parse_json(lines, np.arange(len(lines)), [name], (), math.inf).frame.to_series()


def _nulls(size: int) -> pl.Series:
    return pl.Series([], dtype=pl.String).extend_constant(None, size)


def _lacks(found: Outline, spellings: list[str]) -> Array:
    lacks = np.ones(len(found.shapes), bool)
    for slot, key in found.keys.items():
        if key in spellings:
            lacks[found.rows[found.slots == slot]] = False
    return lacks


def _parse_regular(
    lines: Lines, slow: Array, spelt: dict[str, list[str]], ids: Collection[str]
) -> dict[str, pl.Series]:
    """Parse the lines that are not marked as `slow`, and mark those that Polars fails on or may have got wrong."""
    keys = list(dict.fromkeys(key for keys in spelt.values() for key in keys))
    if slow.all() or len(keys) > _MAX_COLUMNS * len(spelt):
        slow[:] = True
        return {}
    block = _emptied(lines, np.flatnonzero(slow))
    try:
        read = pl.read_ndjson(block, schema=dict.fromkeys(keys or list(spelt)[:1], pl.String)).to_dict()
    except pl.exceptions.PolarsError:
        slow[:] = True
        return {}
    columns = {name: coalesced([read[key] for key in keys]) for name, keys in spelt.items() if keys}
    # Polars hides a value's type, drops the escapes of a nested one, and turns half a surrogate pair into a NUL.
    doubts = [columns[name].is_in(["true", "false"]) for name in ids if name in columns]
    if b"\\" in block:
        doubts += [column.str.contains(r"(?s)^[\[{].*[\\\x00-\x1f]|\x00") for column in columns.values()]
    for doubt in doubts:
        if doubt.any():
            slow[doubt.arg_true().to_numpy()] = True
    return columns


def coalesced(columns: list[pl.Series]) -> pl.Series:
    """Each row's first value."""
    return functools.reduce(lambda first, second: first.zip_with(first.is_not_null(), second), columns)


def _emptied(lines: Lines, rows: Array) -> bytes:
    """The block with an empty object in place of each of these lines."""
    starts, stops = [0, *lines.ends[rows].tolist()], [*(lines.ends - lines.sizes())[rows].tolist(), len(lines.block)]
    return b"{}".join(lines.block[start:stop] for start, stop in zip(starts, stops, strict=True))


class _LineParser:
    """Parses one line at a time. Of a line with a problem, it still gives the fields that can be read."""

    def __init__(self, raw: Raw, fields: Collection[str], ids: Collection[str], limit: float) -> None:
        self._problems, self._fields, self._ids, self._limit = raw.problems, fields, ids, limit
        self._spelt = functools.lru_cache(256)(self._spell)

    def _spell(self, keys: tuple[str, ...]) -> list[tuple[str, list[str]]]:
        spellings = Spellings(filter(str.isprintable, keys))
        return [(name, found) for name in self._fields if (found := spellings.of(name))]

    def parse(self, row: int, line: bytes, too_deep: bool) -> dict[str, str | None]:
        if len(line) > self._limit:
            self._problems[row] = too_large(line, int(self._limit))
        try:
            if not line:
                raise ValueError("the message is empty or a tombstone")
            if too_deep:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            event = json.loads(line.decode("utf-8-sig", "surrogateescape"))
            if not isinstance(event, dict):
                raise ValueError("it is not an object")
        except ValueError as error:
            self._problems.setdefault(row, (f"not a JSON event: {error}", line))
            return {}
        texts = {}
        for name, keys in self._spelt(tuple(event)):
            value = event[keys[0]] if len(keys) == 1 else next((event[k] for k in keys if event[k] is not None), None)
            if isinstance(value, bool) and name in self._ids:
                self._problems.setdefault(row, (f"{name} is not an id: it must be text or a number", line))
                value = None
            elif isinstance(value, str) and not is_unicode(value):
                self._problems.setdefault(row, (not_unicode(name), line))
                value = None
            texts[name] = as_text(value)
        return texts


def is_unicode(text: str) -> bool:
    """Whether it has no half of a surrogate pair, which is also how bytes that are not UTF-8 are held."""
    return text.isascii() or text.encode(errors="ignore").decode() == text


def not_unicode(name: str) -> str:
    return f"{name} is not Unicode: it has half a surrogate pair, or bytes that are not UTF-8"


def as_text(value: Any) -> str | None:
    """A value of JSON, as Polars prints it."""
    if value is None or isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        return np.format_float_positional(value, trim="-")
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not is_unicode(value))
    return as_text(value) or "null"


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
