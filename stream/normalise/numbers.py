"""Reads a column as numbers. A value that cannot be read becomes null."""

import polars as pl

from nextwatch.stream.normalise.values import Ambiguity, is_lone, read_text, where

_AMBIGUOUS = r"^[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}$"  # The mark may part decimals or thousands.
_ADVICE = (
    "its comma may mark decimals or thousands. "
    """Say which the decimal mark is with --set 'input.decimal=","' or --set 'input.decimal="."'"""
)


class NumberReader:
    """Parses numbers, also with thousands marks. Unless `decimal` is given, it infers the input's decimal mark."""

    def __init__(self, decimal: str | None) -> None:
        self._configured = self._decimal = decimal
        self._commas = self._points = 0  # how many numbers have shown each to be the decimal mark
        self.point_first = False  # Set for a format that writes its own numbers with a point: 1.250 is then 1.25.

    def __call__(self, values: pl.Series) -> pl.Series:
        if isinstance(values.dtype, pl.Duration):
            return values.dt.total_microseconds() / 1e6
        if values.dtype.is_numeric() or values.dtype == pl.Boolean:
            return values.cast(pl.Float64)
        text = read_text(values)
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.null_count() == text.null_count() and self._decimal != ",":
            if not self._configured:
                self._points += int((numbers != numbers.floor()).sum())
            return numbers
        text = text.str.strip_chars()
        read = self._parse_localised(where(text.str.contains(r"^[-+\u2212.,]*\d"), text))
        booleans = text.str.to_lowercase().replace_strict({"true": 1.0, "false": 0.0}, default=None)
        return (numbers.fill_null(read) if self.point_first else read.fill_null(numbers)).fill_null(booleans)

    def ambiguity(self, values: pl.Series) -> Ambiguity | None:
        """Which values of a column that has just been read are like 1,234, and so could mean two different numbers."""
        if self._decimal:
            return None
        ambiguous = read_text(values).str.strip_chars().str.contains(_AMBIGUOUS.format(","))
        return Ambiguity(ambiguous, int(ambiguous.sum()), _ADVICE)

    def _parse_localised(self, text: pl.Series) -> pl.Series:
        if not text.count():
            return text.cast(pl.Float64)
        text = text.str.replace("^\u2212", "-")
        self._decimal = self._configured or self._infer(text)
        if self._decimal is None:
            text = where(~text.str.contains(_AMBIGUOUS.format(",")), text)
        group = "." if self._decimal == "," else ","
        grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}([{group}'\s]\d{{3}})+($|[^\d{group}])")
        text = text.str.replace_all(rf"[{group}'\s]", "").zip_with(grouped.fill_null(False), text)
        return (text.str.replace(",", ".", literal=True) if group == "." else text).cast(pl.Float64, strict=False)

    def _infer(self, text: pl.Series) -> str | None:
        def evidence(mark: str, other: str) -> int:
            plain = rf"\d*[{mark}](\d{{1,2}}|\d{{4,}})|(0|\d{{4,}})[{mark}]\d+"
            grouped = rf"\d{{1,3}}([{other}\s]\d{{3}})+[{mark}]\d+|\d{{1,3}}([{other}]\d{{3}}){{2,}}"
            return int(text.str.contains(f"^[-+]?({plain}|{grouped})$").sum())

        self._commas += evidence(",", ".")
        self._points += evidence(".", ",")
        if is_lone(self._commas, self._commas + int(text.str.contains(_AMBIGUOUS.format(".")).sum())):
            return "."  # One comma must not turn every 1.250 into 1250.
        return "," if self._commas > self._points else "." if self._points else None
