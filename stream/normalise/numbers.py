"""Reads a column as numbers. A value that cannot be read becomes null."""

import polars as pl

from nextwatch.stream.normalise.values import Ambiguity, is_lone, read_text, where

_DOUBTFUL = r"^[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}$"  # The mark may part decimals or thousands.
_ADVICE = (
    "its comma may mark decimals or thousands. "
    """Say which the decimal mark is with --set 'input.decimal=","' or --set 'input.decimal="."'"""
)


class NumberReader:
    """Learns from an input's own numbers whether its decimal mark is a comma, unless `decimal` says."""

    def __init__(self, decimal: str | None) -> None:
        self._told = self._decimal = decimal
        self._commas = self._points = 0  # how many numbers have shown each to be the decimal mark
        self.from_json = False  # whose own numbers have a point, whatever the text in it has

    def __call__(self, values: pl.Series) -> pl.Series:
        if isinstance(values.dtype, pl.Duration):
            return values.dt.total_microseconds() / 1e6
        if values.dtype.is_numeric() or values.dtype == pl.Boolean:
            return values.cast(pl.Float64)
        text = read_text(values)
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.null_count() == text.null_count() and self._decimal != ",":
            if not self._told:
                self._points += int((numbers != numbers.floor()).sum())
            return numbers
        text = text.str.strip_chars()
        read = self._as_people_write(where(text.str.contains(r"^[-+\u2212.,]*\d"), text))
        booleans = text.str.to_lowercase().replace_strict({"true": 1.0, "false": 0.0}, default=None)
        return (numbers.fill_null(read) if self.from_json else read.fill_null(numbers)).fill_null(booleans)

    def ambiguity(self, values: pl.Series) -> Ambiguity | None:
        """Among the values of a column that has just been read."""
        if self._decimal:
            return None
        doubtful = read_text(values).str.strip_chars().str.contains(_DOUBTFUL.format(","))
        return Ambiguity(doubtful, int(doubtful.sum()), _ADVICE)

    def _as_people_write(self, text: pl.Series) -> pl.Series:
        if not text.count():
            return text.cast(pl.Float64)
        text = text.str.replace("^\u2212", "-")
        self._decimal = self._told or self._infer(text)
        if self._decimal is None:
            text = where(~text.str.contains(_DOUBTFUL.format(",")), text)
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
        if is_lone(self._commas, self._commas + int(text.str.contains(_DOUBTFUL.format(".")).sum())):
            return "."  # One comma must not turn every 1.250 into 1250.
        return "," if self._commas > self._points else "." if self._points else None
