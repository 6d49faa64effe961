"""Decodes JSON objects into columns of text. Text keeps every digit of an id and lets one field vary in type."""

import functools
import json
import math

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import EXCERPT, DecodedBatch, Payloads, Projection, coalesce, nulls, too_large
from nextwatch.stream.formats.json_keys import MAX_DEPTH, REGULAR, TOO_DEEP, scan_keys
from nextwatch.stream.formats.names import Spellings
from nextwatch.stream.formats.text import as_text, is_unicode, not_unicode

ISO = "%Y-%m-%dT%H:%M:%S%.fZ"
_MAX_COLUMNS = 8  # for each field, on average. A column for each of endless spellings would exhaust memory.
_NEWLINE = ord("\n")


def parse_json(payloads: Payloads, positions: Array, projection: Projection, limit: float) -> DecodedBatch:
    """One row for each payload, and one column for each field of `projection` that occurs, in any spelling.

    Polars parses the regular payloads together, and Python parses the others one by one. Both must give the same text
    for a value. A payload of more than `limit` bytes is an error.
    """
    lines, fields, size = _on_single_lines(payloads), projection.fields, len(payloads)
    scan, oversized = scan_keys(lines), lines.sizes() > limit
    names = list(filter(str.isprintable, scan.keys.values()))
    spellings, slow = Spellings(names), (scan.flags != REGULAR) | oversized
    columns = _parse_regular(lines, slow, {name: spellings.of(name) for name in fields}, projection)
    rows, parser = np.flatnonzero(slow), _LineParser(projection, limit)
    records = [parser.parse(row, lines[row], scan.flags[row] >= TOO_DEEP) for row in rows.tolist()]
    for name in set().union(*records):
        column = columns[name] if name in columns else nulls(size)
        columns[name] = column.scatter(rows, pl.Series([record.get(name) for record in records], dtype=pl.String))

    def has_field(name: str) -> Array:
        has = scan.rows_with(spellings.of(name))
        has[rows] = [name in record for record in records]
        return has

    # An empty column would cost time at every later step.
    kept = {name: columns[name] for name in fields if name in columns and columns[name].count()}
    frame = pl.DataFrame(kept or {fields[0]: nulls(size)})
    texts = [payloads[n][: EXCERPT if oversized[n] else None] for n in range(size)] if oversized.any() else payloads
    return DecodedBatch(frame, positions, texts, parser.errors, has_field=has_field, keys=names, decimal_point=True)


def nested_fields(objects: pl.Series, names: list[str]) -> list[pl.Series]:
    """These fields of each of the JSON objects in a text column."""
    texts = objects.zip_with(objects.str.starts_with("{").fill_null(False), pl.Series(["{}"])) + "\n"
    ends = texts.str.len_bytes().to_numpy().astype(np.int64).cumsum() - 1
    payloads = Payloads(texts.str.join().item().encode(), ends)
    frame = parse_json(payloads, np.arange(len(ends)), Projection(names), math.inf).frame
    return [frame.get_column(name, default=nulls(len(ends))) for name in names]


def _on_single_lines(payloads: Payloads) -> Payloads:
    """Polars needs one object on each line, so it gets a copy of pretty-printed JSON with spaces for the newlines."""
    if np.count_nonzero(np.frombuffer(payloads.block, np.uint8) == _NEWLINE) == len(payloads):
        return payloads
    data = np.frombuffer(payloads.block.replace(b"\n", b" "), np.uint8).copy()
    data[payloads.ends] = _NEWLINE
    return Payloads(data.tobytes(), payloads.ends)


def _parse_regular(
    lines: Payloads, slow: Array, spelt: dict[str, list[str]], projection: Projection
) -> dict[str, pl.Series]:
    """Parse the lines that are not marked as `slow`, and mark those that Polars fails on or may have got wrong.

    `spelt` has the keys under which each field occurs.
    """
    keys = list(dict.fromkeys(key for keys in spelt.values() for key in keys))
    if slow.all() or len(keys) > _MAX_COLUMNS * len(spelt):
        slow[:] = True
        return {}
    block = _blank_out(lines, np.flatnonzero(slow))
    try:
        read = pl.read_ndjson(block, schema=dict.fromkeys(keys or list(spelt)[:1], pl.String)).to_dict()
    except pl.exceptions.PolarsError:
        slow[:] = True
        return {}
    columns = {name: coalesce([read[key] for key in keys]) for name, keys in spelt.items() if keys}
    # Polars hides a value's type, drops the escapes of a nested one, and turns half a surrogate pair into a NUL.
    suspects = [columns[name].is_in(["true", "false"]) for name in projection.ids if name in columns]
    if b"\\" in block:
        suspects += [column.str.contains(r"(?s)^[\[{].*[\\\x00-\x1f]|\x00") for column in columns.values()]
    for suspect in filter(pl.Series.any, suspects):
        slow[suspect.arg_true().to_numpy()] = True
    return columns


def _blank_out(lines: Payloads, rows: Array) -> bytes:
    """The block with an empty object in place of each of these lines."""
    starts, stops = [0, *lines.ends[rows].tolist()], [*(lines.ends - lines.sizes())[rows].tolist(), len(lines.block)]
    return b"{}".join(lines.block[start:stop] for start, stop in zip(starts, stops, strict=True))


class _LineParser:
    """The slow path, which parses one line at a time. Of a line with an error, it still gives the readable fields."""

    def __init__(self, projection: Projection, limit: float) -> None:
        self._fields, self._ids, self._limit = projection.fields, projection.ids, limit
        self._spelt = functools.lru_cache(256)(self._spell)
        self.errors: dict[int, str] = {}

    def _spell(self, keys: tuple[str, ...]) -> list[tuple[str, list[str]]]:
        spellings = Spellings(filter(str.isprintable, keys))
        return [(name, found) for name in self._fields if (found := spellings.of(name))]

    def parse(self, row: int, line: bytes, too_deep: bool) -> dict[str, str | None]:
        if len(line) > self._limit:
            self.errors[row] = too_large(self._limit)
        try:
            if not line:
                raise ValueError("the message is empty or a tombstone")
            if too_deep:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            event = json.loads(line.decode("utf-8-sig", "surrogateescape"))
            if not isinstance(event, dict):
                raise ValueError("it is not an object")
        except ValueError as error:
            self.errors.setdefault(row, f"not a JSON event: {error}")
            return {}
        texts = {}
        for name, keys in self._spelt(tuple(event)):
            value = event[keys[0]] if len(keys) == 1 else next((event[k] for k in keys if event[k] is not None), None)
            if isinstance(value, bool) and name in self._ids:
                self.errors.setdefault(row, f"{name} is not an id: it must be text or a number")
                value = None
            elif isinstance(value, str) and not is_unicode(value):
                self.errors.setdefault(row, not_unicode(name))
                value = None
            texts[name] = as_text(value)
        return texts


def to_json(frame: pl.DataFrame) -> pl.Series:
    """Each row as one object, without its nulls. Polars would write those, so each field is written on its own."""
    members = (
        pl.when(pl.col(name).is_not_null()).then(pl.struct(name).struct.json_encode().str.slice(1).str.head(-1))
        for name in frame.columns
    )
    text = pl.lit("{") + pl.concat_str(members, separator=",", ignore_nulls=True) + "}"
    return frame.with_columns(pl.col(pl.Datetime).dt.to_string(ISO)).select(text).to_series()
