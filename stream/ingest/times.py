"""Reads a column as times, in microseconds since the epoch. A value that cannot be read becomes null."""

import bisect

import numpy as np
import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.stream.ingest.values import ROUNDED, NumberReader, nulls_like, read_text, where
from nextwatch.stream.settings import InputSettings

_ZONES = ("%#z", "")
_CLOCKS = (" %H:%M:%S%.f", " %H:%M", " %I:%M:%S%.f %p", " %I:%M %p")
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%d %B %Y", "%B %d, %Y")
_FORMATS = [date + clock + zone for date in _DATES for clock in _CLOCKS for zone in _ZONES] + [*_DATES]
_FORMATS += ["%Y%m%d %H%M%S%.f%#z", "%Y%m%d %H%M%S%.f"]
_DAY_AND_MONTH = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
_SERIALS, _SERIAL_OF_1970 = (36526, 73051), 25569  # how a spreadsheet numbers the days of this century
_UNIT_BOUNDS = (1e11, 1e14, 1e17)
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{6})?$"


class TimeReader:
    """Learns from an input's own dates whether the day or the month comes first, unless the settings say."""

    def __init__(self, settings: InputSettings) -> None:
        self._format, self._order = settings.time_format, settings.date_order
        self._numbers = NumberReader(settings.decimal)
        self._judged: set[str] = set()  # the columns that have shown themselves not to hold serial days

    def __call__(self, values: pl.Series) -> pl.Series:
        if values.dtype in (pl.Datetime, pl.Date):
            return values.dt.epoch("us")
        if values.dtype == pl.Boolean or values.dtype.is_temporal():
            return nulls_like(values, pl.Int64)
        text = read_text(values)
        times = self._as_told(text)
        for read in (_from_integers, self._from_iso, self._from_decimals, self._from_other_forms):
            if times.null_count() == text.null_count():
                break
            rest = text if times.null_count() == len(times) else where(times.is_null(), text)
            times = read(rest) if rest is text else times.fill_null(read(rest))
        return times

    def _as_told(self, text: pl.Series) -> pl.Series:
        if self._format == "spreadsheet":
            days = self._numbers(text)
            return ((where(days < _SERIALS[1], days) - _SERIAL_OF_1970) * 86400e3).round().cast(
                pl.Int64, strict=False
            ) * 1000
        if self._format not in (None, "epoch"):
            return _parse(text, self._format)
        if self._format is None and text.name not in self._judged and text.count():
            first = text.drop_nulls().head(1000).str.replace(",", ".").cast(pl.Float64, strict=False)
            if first.is_between(*_SERIALS).fill_null(False).all():
                raise InputError(
                    f"{text.drop_nulls()[0]!r} in {text.name} is ambiguous: it may count a spreadsheet's days, or "
                    "seconds. Say which with --set input.time_format=spreadsheet or --set input.time_format=epoch"
                )
            self._judged.add(text.name)
        return nulls_like(text, pl.Int64)

    @staticmethod
    def _from_iso(text: pl.Series) -> pl.Series:
        return _parse(where(text.str.contains(r"^\d{4}-"), text), "%Y-%m-%dT%H:%M:%S%.f%#z")

    def _from_decimals(self, text: pl.Series) -> pl.Series:
        numbers = self._numbers(where(~text.str.contains(ROUNDED), text))
        return (numbers * _by_unit(numbers, (1e6, 1e3, 1.0, 1e-3))).round().cast(pl.Int64, strict=False)

    def _from_other_forms(self, text: pl.Series) -> pl.Series:
        text = text.str.strip_chars().str.replace(r"(\d)[Tt](\d)", "$1 $2").str.replace(r"\s*(UTC|GMT|z)$", "Z")
        text = text.str.replace(r"(:\d\d),(\d)", "$1.$2").str.replace(r" ([-+]\d\d:?\d\d)$", "$1")
        text = where(text.str.contains(r"\d{4}"), self._year_first(text))
        times = nulls_like(text, pl.Int64)
        for form in _FORMATS:
            if times.null_count() == text.null_count():
                break
            times = times.fill_null(_parse(where(times.is_null(), text), form))
        return times

    def _year_first(self, text: pl.Series) -> pl.Series:
        parts = text.str.extract_groups(_DAY_AND_MONTH).struct.unnest().cast(pl.Int32)
        first, second = parts["1"], parts["2"]
        if self._order is None:
            days_first, months_first = (first > 12).sum(), (second > 12).sum()
            if days_first != months_first:
                self._order = "dmy" if days_first > months_first else "mdy"
            elif (first != second).any():
                raise InputError(
                    f"{text.filter(first != second)[0]!r} in {text.name} is ambiguous: the day or the month may come "
                    "first. Say which with --set input.date_order=dmy or --set input.date_order=mdy"
                )
        text = text.str.replace(_DAY_AND_MONTH, "$3-$2-$1" if self._order == "dmy" else "$3-$1-$2")
        return text.str.replace(r"^(\d\d-\d)", "20$1")


def _from_integers(text: pl.Series) -> pl.Series:
    numbers = text.cast(pl.Int64, strict=False)
    first = text.filter(numbers.is_not_null()).head(100)
    if len(first) and first.str.contains(_COMPACT_DATE).all():
        form = "%Y%m%d" if len(first[0]) == 8 else "%Y%m%d%H%M%S"
        return _parse(text, form)  # As epoch times these would lie in 1970, or centuries ahead.
    return numbers * _by_unit(numbers, (10**6, 10**3, 1, 1)) // _by_unit(numbers, (1, 1, 1, 1000))


def _by_unit(epochs: pl.Series, choices: tuple[float, ...]) -> pl.Series | float:
    """For each epoch time, the choice for seconds, milli-, micro- or nanoseconds, as its size tells."""
    sizes = epochs.cast(pl.Float64).abs()
    least, most = (bisect.bisect(_UNIT_BOUNDS, size or 0) for size in (sizes.min(), sizes.max()))
    return choices[most] if least == most else pl.Series(np.take(choices, np.digitize(sizes, _UNIT_BOUNDS)))


def _parse(text: pl.Series, form: str) -> pl.Series:
    return text.str.to_datetime(form, time_unit="us", time_zone="UTC", strict=False, cache=False).dt.epoch("us")
