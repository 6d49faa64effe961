"""Reads a column as ids, categories, flags, lists or vectors. An unreadable value becomes null, to be reported."""

import functools
import json
import re
from typing import NamedTuple, cast

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.stream.formats.batch import nulls
from nextwatch.stream.formats.text import as_text, escaped, is_unicode
from nextwatch.stream.settings import MAX_DIMENSION

_ABSENT = ["", "null", "none", "na", "n/a", "#n/a", "nan", "nat", "-"]
_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)
_BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
ROUNDED = r"^\d(?:[.,]\d{1,8})?E\+\d\d$"  # how a spreadsheet saves a long number once it has dropped its digits
_LONG_FLOAT = r"^-?\d(?:\.\d+)?e\+\d+$"

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_LITERAL = r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|null|True|False|None|NaN|-?Infinity"
_VALUE = rf"(?:(?:\[|(?:\{{\s*)?(?:{_QUOTED})\s*:)\s*)*(?:{_QUOTED}|{_LITERAL}|\[\s*\]|\{{\s*\}})[\]}}\s]*"
_NESTED = rf"^{_VALUE}(?:,\s*{_VALUE})*$"  # a record or a list, as JSON or Python writes it
_SIMPLE_ITEM = r'(?:"[^"\\\x00-\x1f]*"|0|[1-9][0-9]{0,17})'
_SIMPLE_ARRAY = rf"^\[(?:{_SIMPLE_ITEM}(?:, ?{_SIMPLE_ITEM})*)?\]$"

# A record, up to five deep. A regular expression finds these in a list many times faster than Python parses them.
_RECORD = functools.reduce(
    lambda inner, _: rf'\{{(?:[^{{}}"]|"(?:[^"\\]|\\.)*"{inner and "|" + inner})*\}}', range(5), ""
)
_RECORDS = rf"^\[\s*{_RECORD}(?:\s*,\s*{_RECORD})*\s*\]$"


class Ambiguity(NamedTuple):
    """Values of a column that could be read in two ways."""

    rows: pl.Series
    peers: int  # how many of the column's values should be written alike
    advice: str


def is_lone(count: int, among: int) -> bool:
    """Whether `count` values among so many are a single outlier, which says nothing about the others."""
    return count == 1 and among >= 4


def is_textual(values: pl.Series) -> bool:
    return values.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null)


def nulls_like(values: pl.Series, dtype: pl.DataType | type[pl.DataType]) -> pl.Series:
    return nulls(len(values), dtype).alias(values.name)


def where(condition: pl.Series, values: pl.Series) -> pl.Series:
    """`values`, with null where the condition fails or is null."""
    return values.zip_with(condition, nulls_like(values, values.dtype))


def unreadable(raw: pl.Series, read: pl.Series) -> pl.Series | None:
    """Which values were there but could not be read; None if none."""
    if read.null_count() == raw.null_count():
        return None
    lost = read.is_null() & raw.is_not_null()
    # In Protobuf, absent text and bytes are empty.
    if raw.dtype in (pl.String, pl.Binary) and not (lost := lost & (raw.cast(pl.Binary).bin.size() > 0)).any():
        return None
    if is_textual(raw):
        lost &= ~raw.cast(pl.String).str.strip_chars().str.to_lowercase().is_in(_ABSENT).fill_null(False)
    return lost if lost.any() else None


def read_text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Binary:
        return values.map_elements(escaped, pl.String)
    if values.dtype == pl.Object:
        return pl.Series(values.name, [None if value is None else str(value) for value in values], pl.String)
    if values.dtype.is_nested():
        return nulls_like(values, pl.String)
    if values.dtype.is_float():
        return values.cast(pl.String).str.strip_suffix(".0")
    return (printable(values) if values.dtype in (pl.Datetime, pl.Date) else values).cast(pl.String)


def printable(dates: pl.Series) -> pl.Series:
    """Null for a date so far off that Polars would fail to print it, or wrap it round in another unit."""
    unit = dates.dtype.time_unit if isinstance(dates.dtype, pl.Datetime) else "day"
    counts, most = dates.to_physical(), 2.0**62 / {"ns": 1e-3, "us": 1, "ms": 1e3, "day": 86400e6}[unit]
    return dates if max(map(abs, extremes(counts))) < most else where(counts.cast(pl.Float64).abs() < most, dates)


def extremes(integers: pl.Series) -> tuple[int, int]:
    return cast(int, integers.min() or 0), cast(int, integers.max() or 0)


def is_nested(values: pl.Series) -> pl.Series:
    """Which values are records or lists. In JSON and CSV they are held as text."""
    if values.dtype.is_nested():
        return values.is_not_null()
    text = read_text(values)
    opened = text.str.starts_with("{") | text.str.starts_with("[")
    return (where(opened, text).str.contains(_NESTED) if opened.any() else opened).fill_null(False)


def read_free_text(values: pl.Series) -> pl.Series:
    text = read_text(values)
    return where((text.str.strip_chars() != "") & ~is_nested(text), text)


def read_id(values: pl.Series) -> pl.Series:
    """42, 42.0 and "42" are one id, and "007" is another than "7"."""
    return _read_scalar(values)[0]


def read_category(values: pl.Series) -> pl.Series:
    """As an id, but true and false are the same however pandas or a spreadsheet writes them."""
    text, everything = _read_scalar(values)
    return text.replace(_BOOLEANS) if any(_has(everything, word) for word in _BOOLEANS) else text


def _has(text: str, word: str) -> bool:
    return word[0] in text and word in text  # One character is far quicker to find.


def _read_scalar(values: pl.Series) -> tuple[pl.Series, str]:
    """The values as text, and all of them in one string. A search in that is far quicker than one in each row."""
    if values.dtype.is_integer():
        return values.cast(pl.String), ""
    if values.dtype.is_float():
        exact = 2.0**24 if values.dtype == pl.Float32 else 2.0**53
        values = where(values.abs() < exact, values)
    text = read_text(values)
    everything = text.str.join().item()
    if "." in everything or "+" in everything:
        text = where(~text.str.contains(f"{ROUNDED}|{_LONG_FLOAT}"), text.str.replace(r"^(-?\d+)\.0+$", "$1"))
    if "{" in everything or "[" in everything:
        text = where(~is_nested(text), text)
    if _has(everything, "NaN"):
        text = where(text != "NaN", text)
    return where(text != "", text) if (text == "").any() else text, everything


def read_flag(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Boolean:
        return values
    if values.dtype.is_numeric():
        return where(values.cast(pl.Float64).is_in([0.0, 1.0]), values != 0)
    text = read_text(values).str.strip_chars().str.to_lowercase()
    return text.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)


def split_list(values: pl.Series) -> pl.Series:
    """A list column stays as it is. Text is a JSON array, or items parted by commas, semicolons or bars."""
    if isinstance(values.dtype, pl.List | pl.Array):
        return values.cast(pl.List(values.dtype.inner))
    text = read_text(values)
    bracketed = text.str.starts_with("[").fill_null(False)
    if text.str.starts_with("{").any():
        text = where(bracketed | ~is_nested(text), text)
    parted = where(~bracketed, text).str.extract_all(r"[^,;|\s](?:[^,;|]*[^,;|\s])?")
    if not bracketed.any():
        return parted
    simple = text.str.contains(_SIMPLE_ARRAY).fill_null(False)
    lists = where(simple, text).str.json_decode(pl.List(pl.String)).zip_with(simple, parted)
    if (others := bracketed & ~simple).any():
        records = (text.str.starts_with('[{"') & where(others, text).str.contains(_RECORDS)).fill_null(False)
        lists, others = where(records, text).str.extract_all(_RECORD).zip_with(records, lists), others & ~records
    if others.any():
        arrays = [array and _split_one(array) for array in where(others, text)]
        lists = pl.Series(values.name, pa.array(arrays, pa.large_list(pa.large_string()))).zip_with(others, lists)
    return lists


def _split_one(text: str) -> list[str | None]:
    try:
        items = [as_text(item) for item in json.loads(text)]
    except ValueError, RecursionError:  # as Python or numpy prints a list
        inside = text[1:].removesuffix("]")
        if inside.startswith(("{", "[")):
            return []
        found = re.findall(rf"({_QUOTED})|([^,\s](?:[^,]*[^,\s])?)", inside)
        return [quoted[1:-1] if quoted else None if bare == "None" else bare for quoted, bare in found]
    return [item if item and is_unicode(item) else None for item in items]


def read_list(values: pl.Series) -> pl.Series:
    """Each item is read as a category, and is left out if it is none."""
    given = values.is_not_null().to_numpy()
    lists = split_list(values.drop_nulls())  # Work on lists is slow even where there are none.
    items = read_category(lists.explode(empty_as_null=False, keep_nulls=False))
    ends, absent = np.zeros(len(values) + 1, np.int64), ~given
    ends[1:][given], absent[given] = lists.list.len().fill_null(0).to_numpy(), lists.is_null().to_numpy()
    ends = ends.cumsum()
    if items.has_nulls():
        ends = np.concatenate([[0], items.is_not_null().to_numpy().cumsum()])[ends]
    rebuilt = pa.LargeListArray.from_arrays(ends, items.drop_nulls().to_arrow(), mask=pa.array(absent))
    return pl.Series(values.name, rebuilt)


def read_vector(values: pl.Series) -> pl.Series:
    """Lists of float32. Text holds numbers parted by commas, semicolons, bars or spaces, perhaps within brackets."""
    if isinstance(values.dtype, pl.List | pl.Array):
        lists = split_list(values)
    else:
        text = read_text(values).str.strip_chars("[](){} \t\r\n")
        # Where something else parts the numbers, a comma is a decimal mark, and must not cut one in two.
        parted = where(~text.str.contains(r"[;|]|\d\s+[-+\d]"), text).str.replace_all(",", " ", literal=True)
        lists = parted.fill_null(text).str.extract_all(r"[^;|\s]+")
    inner = cast(pl.List, lists.dtype).inner
    if not (inner.is_numeric() or inner in (pl.String, pl.Null)):
        return nulls_like(values, pl.List(pl.Float32))
    vectors = lists.cast(pl.List(pl.Float64), strict=False).cast(pl.List(pl.Float32))
    lengths, finite = vectors.list.len(), vectors.list.eval(pl.element().is_finite()).list.sum()
    return where((finite == lengths) & (lengths != 1) & (lengths <= MAX_DIMENSION), vectors)
