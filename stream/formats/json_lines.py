"""Decodes JSON objects into columns of text. Text keeps every digit of an id and lets one field vary in type."""

import functools
import json
import math

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import EXCERPT, DecodedBatch, Payloads, Projection, coalesce, nulls, too_large
from nextwatch.stream.formats.json_columns import gather_values
from nextwatch.stream.formats.json_scan import BOOLEAN, MAX_DEPTH, REGULAR, TOO_DEEP, UNPARSED, Scan, scan_lines
from nextwatch.stream.formats.names import Spellings
from nextwatch.stream.formats.text import as_text, is_unicode, not_unicode

ISO = "%Y-%m-%dT%H:%M:%S%.fZ"
_MAX_COLUMNS = 8  # for each field, on average. A column for each of endless spellings would exhaust memory.


def parse_json(payloads: Payloads, positions: Array, projection: Projection, limit: float) -> DecodedBatch:
    """One row for each payload, and one column for each field of `projection` that occurs, in any spelling.

    Compiled loops read the regular payloads together, and leave nested values, escapes and long floats to Polars.
    Python parses the other payloads one by one. All must give the same text for a value. A payload of more than
    `limit` bytes is an error.
    """
    fields, size = projection.fields, len(payloads)
    scan, oversized = scan_lines(payloads), payloads.sizes() > limit
    names = list(filter(str.isprintable, scan.keys.values()))
    spellings, slow = Spellings(names), (scan.flags != REGULAR) | oversized
    columns = _parse_regular(payloads, scan, slow, {name: spellings.of(name) for name in fields}, projection)
    rows, parser = np.flatnonzero(slow), _LineParser(projection, limit)
    records = [parser.parse(row, payloads[row], scan.flags[row] >= TOO_DEEP) for row in rows.tolist()]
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


def _parse_regular(
    lines: Payloads, scan: Scan, slow: Array, spelt: dict[str, list[str]], projection: Projection
) -> dict[str, pl.Series]:
    """Read the lines that are not marked as `slow`, and mark those with a value that only Python reads rightly.

    `spelt` has the keys under which each field occurs.
    """
    keys = list(dict.fromkeys(key for keys in spelt.values() for key in keys))
    if slow.all() or len(keys) > _MAX_COLUMNS * len(spelt):
        slow[:] = True
        return {}
    read, ids = {}, {key for name in projection.ids for key in spelt.get(name, ())}
    for key, (column, kinds) in zip(keys, gather_values(lines, scan, keys, slow), strict=True):
        if key in ids:  # As text, true would pass for an id.
            slow |= kinds == BOOLEAN
        if len(rows := np.flatnonzero(kinds == UNPARSED)):
            texts, doubtful = _parse_values(column.gather(rows))
            column, slow[rows[doubtful]] = column.scatter(rows, texts), True
        read[key] = column
    return {name: coalesce([read[key] for key in keys]) for name, keys in spelt.items() if keys}


def _parse_values(values: pl.Series) -> tuple[pl.Series, Array]:
    """The text of each of these JSON values, and which of them Polars has failed on or may have got wrong."""
    block = ('{"value":' + values.str.replace_all("\n", " ", literal=True) + "}\n").str.join().item().encode()
    try:
        texts = pl.read_ndjson(block, schema={"value": pl.String}).to_series()
    except pl.exceptions.PolarsError:
        return values, np.ones(len(values), bool)
    if b"\\" not in block:
        return texts, np.zeros(len(values), bool)
    # Polars drops the escapes of a nested value, and turns half a surrogate pair into a NUL.
    return texts, texts.str.contains(r"(?s)^[\[{].*[\\\x00-\x1f]|\x00").fill_null(True).to_numpy()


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
            event = json.loads(line.replace(b"\n", b" ").decode("utf-8-sig", "surrogateescape"))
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
