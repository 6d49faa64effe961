"""Reads a column as ids, flags, numbers or lists. An unreadable value becomes null, for the caller to report."""

import json

import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.stream.ingest.json_lines import as_text

_ABSENT = ["", "null", "none", "na", "n/a", "#n/a", "nat", "-"]
_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)
ROUNDED = r"^\d(?:[.,]\d{1,8})?E\+\d\d$"  # how a spreadsheet saves a long number once it has dropped its digits


def is_textual(values: pl.Series) -> bool:
    return values.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null)


def nulls_like(values: pl.Series, dtype: pl.DataType | type[pl.DataType]) -> pl.Series:
    return pl.Series(values.name, [], dtype).extend_constant(None, len(values))


def where(condition: pl.Series, values: pl.Series) -> pl.Series:
    """`values`, with null where the condition fails."""
    return values.zip_with(condition.fill_null(False), nulls_like(values, values.dtype))


def unreadable(raw: pl.Series, read: pl.Series) -> pl.Series | None:
    """Which values were there but could not be read; None if none."""
    if read.null_count() == raw.null_count():
        return None
    lost = read.is_null() & raw.is_not_null()
    if is_textual(raw):
        lost &= ~raw.cast(pl.String).str.strip_chars().str.to_lowercase().is_in(_ABSENT).fill_null(False)
    return lost if lost.any() else None


def read_text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Binary:
        return values.map_elements(lambda value: value.decode(errors="backslashreplace"), pl.String)
    if values.dtype == pl.Object:
        return pl.Series(values.name, [None if value is None else str(value) for value in values], pl.String)
    if values.dtype.is_nested():
        return nulls_like(values, pl.String)
    return values.cast(pl.String)


def read_category(values: pl.Series) -> pl.Series:
    """42, 42.0 and "42" are one id, and "007" is another than "7"."""
    if values.dtype.is_integer():
        return values.cast(pl.String)
    if values.dtype.is_float():
        exact = 2.0**24 if values.dtype == pl.Float32 else 2.0**53
        values = where(values.abs() < exact, values)
    text = read_text(values)
    everything = text.str.join().item()  # One search is far quicker than one for each row.
    if "." in everything or "+" in everything:
        text = where(~text.str.contains(ROUNDED), text.str.replace(r"^(-?\d+)\.0+$", "$1"))
    return where(text != "", text) if (text == "").any() else text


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
    parted = text.str.extract_all(r"[^,;|\s](?:[^,;|]*[^,;|\s])?")
    if not bracketed.any():
        return parted
    arrays = where(bracketed, text)
    try:
        decoded = None if arrays.str.contains(r"[{\\]|.\[").any() else arrays.str.json_decode(pl.List(pl.String))
    except pl.exceptions.PolarsError:
        decoded = None
    if decoded is None:
        decoded = pl.Series([array and _split_one(array) for array in arrays], dtype=pl.List(pl.String))
    return decoded.zip_with(bracketed, parted)


def _split_one(text: str) -> list[str | None]:
    try:
        return [as_text(item) for item in json.loads(text)]
    except (ValueError, RecursionError):  # as Python prints a list
        return [item.strip(" '\"") for item in text.strip("[]").split(",")]


def read_list(values: pl.Series) -> pl.Series:
    if 0 < 2 * values.count() < len(values):  # Work on lists is slow even where there are none.
        present = values.is_not_null()
        return read_list(values.drop_nulls()).gather(where(present, present.cum_sum() - 1))
    lists = split_list(values)
    if lists.dtype.inner.is_nested():  # type: ignore[attr-defined]
        return nulls_like(values, pl.List(pl.String))
    item = pl.element().cast(pl.String).str.replace(r"^(-?\d+)\.0+$", "$1")
    return lists.list.eval(item.filter(item != ""))


class NumberReader:
    """Learns from an input's own numbers whether its decimal mark is a comma, unless `decimal` says."""

    def __init__(self, decimal: str | None) -> None:
        self._decimal = decimal

    def __call__(self, values: pl.Series) -> pl.Series:
        if isinstance(values.dtype, pl.Duration):
            return values.dt.total_microseconds() / 1e6
        if values.dtype.is_numeric() or values.dtype == pl.Boolean:
            return values.cast(pl.Float64)
        text = read_text(values)
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.null_count() == text.null_count() and self._decimal != ",":
            return numbers
        text = text.str.strip_chars().str.replace("^\u2212", "-")
        self._decimal = self._decimal or self._infer(text)
        group = "." if self._decimal == "," else ","
        grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}([{group}'\s]\d{{3}})+($|[^\d{group}])")
        text = text.str.replace_all(rf"[{group}'\s]", "").zip_with(grouped.fill_null(False), text)
        return (text.str.replace(",", ".", literal=True) if group == "." else text).cast(pl.Float64, strict=False)

    @staticmethod
    def _infer(text: pl.Series) -> str | None:
        def evidence(mark: str, other: str) -> int:
            plain = rf"\d*[{mark}](\d{{1,2}}|\d{{4,}})|(0|\d{{4,}})[{mark}]\d+"
            grouped = rf"\d{{1,3}}([{other}\s]\d{{3}})+[{mark}]\d+|\d{{1,3}}([{other}]\d{{3}}){{2,}}"
            return int(text.str.contains(f"^[-+]?({plain}|{grouped})$").sum())

        commas, points = evidence(",", "."), evidence(".", ",")
        if commas or points:
            return "," if commas > points else "."
        doubtful = text.filter(text.str.contains(r"^[-+]?\d{1,3},\d{3}$"))
        if len(doubtful):
            raise InputError(
                f"{doubtful[0]!r} in {text.name} is ambiguous: its comma may mark decimals or thousands. "
                """Say which the decimal mark is with --set 'input.decimal=","' or --set 'input.decimal="."'"""
            )
        return None
