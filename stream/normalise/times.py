"""Reads a column as times, in microseconds since the epoch. A value that cannot be read becomes null."""

import bisect

import numpy as np
import polars as pl

from nextwatch.stream.normalise.numbers import NumberReader
from nextwatch.stream.normalise.values import ROUNDED, Ambiguity, extremes, nulls_like, printable, read_text, where
from nextwatch.stream.settings import InputSettings

_ZONES = ("%#z", "")
_CLOCKS = (" %H:%M:%S%.f", " %H:%M", " %I:%M:%S%.f %p", " %I:%M %p")
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%d %B %Y", "%B %d, %Y")
_FORMATS = [date + clock + zone for date in _DATES for clock in _CLOCKS for zone in _ZONES] + [*_DATES]
_FORMATS += ["%Y%m%d %H%M%S%.f%#z", "%Y%m%d %H%M%S%.f"]
_DAY_AND_MONTH = r"^([0-9][0-9]?)[-/.]([0-9][0-9]?)[-/.]([0-9]{4}|[0-9][0-9])\b"
_SERIALS, _SERIAL_OF_1970 = (36526, 73051), 25569  # how a spreadsheet numbers the days of this century
_UNIT_BOUNDS = (1e11, 1e14, 1e17)
_COMPACT_DATES = {"%Y%m%d": (19000101, 20991231), "%Y%m%d%H%M%S": (19000101000000, 20991231235959)}
_YEARS_1_TO_9999 = (-62135596800 * 10**6, 253402300800 * 10**6 - 1)


class TimeReader:
    """Parses timestamps: typed ones, epoch numbers of any unit, ISO 8601 and the common written forms.

    Unless the settings say, it learns from an input's own values whether the day or the month comes first, and what
    small numbers count. With `live`, nothing is learned: each value is read by itself.
    """

    def __init__(self, settings: InputSettings, live: bool = False) -> None:
        self._format, self._order, self._live = settings.time_format, settings.date_order, live
        self._numbers = [NumberReader(mark) for mark in settings.decimal or ".,"]
        self._lead = 0  # how many more dates have had the day first than the month
        self._small: dict[str, str | None] = {}  # for each column: "days", or "seconds" from some start, or neither

    def __call__(self, values: pl.Series) -> pl.Series:
        times = self._read(values)
        first, last = _YEARS_1_TO_9999
        least, most = extremes(times)
        return times if first <= least and most <= last else where(times.is_between(first, last), times)

    def ambiguity(self, values: pl.Series) -> Ambiguity | None:
        """Which values of a column that has just been read could mean two different times."""
        text = read_text(values).str.strip_chars()
        if self._small.get(text.name) == "days":
            advice = (
                "it may count a spreadsheet's days, or seconds. "
                "Say which with --set input.time_format=spreadsheet or --set input.time_format=epoch"
            )
            return Ambiguity(self._as_numbers(text).is_between(*_SERIALS), text.count(), advice)
        if self._order or self._lead:
            return None
        first, second = _day_and_month(text)
        advice = (
            "the day or the month may come first. "
            "Say which with --set input.date_order=dmy or --set input.date_order=mdy"
        )
        return Ambiguity(first.is_between(1, 12) & second.is_between(1, 12), text.count(), advice)

    def _read(self, values: pl.Series) -> pl.Series:
        if values.dtype in (pl.Datetime, pl.Date):
            return printable(values).dt.epoch("us")
        if values.dtype == pl.Boolean or values.dtype.is_temporal():
            return nulls_like(values, pl.Int64)
        text = read_text(values)
        if self._infer_unit(text) == "days":
            text = where(~self._as_numbers(text).is_between(*_SERIALS).fill_null(False), text)
        times = self._from_time_format(text)
        for read in (self._from_integers, self._from_iso, self._from_decimals, self._from_other_forms):
            if times.null_count() == text.null_count():
                break
            rest = text if times.null_count() == len(times) else where(times.is_null(), text)
            times = read(rest) if rest is text else times.fill_null(read(rest))
        return times

    def _infer_unit(self, text: pl.Series) -> str | None:
        """If most of a column's first values are small numbers: whether they count "days" or "seconds"."""
        if self._format == "epoch":
            return "seconds"
        if self._format is None and not self._live and text.name not in self._small and text.count():
            first = text.drop_nulls().head(1000).str.replace(",", ".").cast(pl.Float64, strict=False)
            days, small = first.is_between(*_SERIALS).sum(), (first < _COMPACT_DATES["%Y%m%d"][0]).sum()
            self._small[text.name] = "days" if 2 * days > len(first) else "seconds" if 2 * small > len(first) else None
        return self._small.get(text.name)

    def _as_numbers(self, text: pl.Series) -> pl.Series:
        numbers = self._numbers[0](where(text.str.contains(r"\d"), text))
        if numbers.null_count() > text.null_count():
            numbers = numbers.fill_null(self._numbers[-1](where(numbers.is_null() & text.str.contains(r"\d"), text)))
        return numbers

    def _from_time_format(self, text: pl.Series) -> pl.Series:
        if self._format == "spreadsheet":
            days = self._as_numbers(text)
            millis = ((where(days.is_between(0, _SERIALS[1]), days) - _SERIAL_OF_1970) * 86400e3).round()
            return millis.cast(pl.Int64) * 1000
        return nulls_like(text, pl.Int64) if self._format in (None, "epoch") else _parse(text, self._format)

    def _from_integers(self, text: pl.Series) -> pl.Series:
        numbers = text.cast(pl.Int64, strict=False)
        if not numbers.count():
            return numbers
        least, most = extremes(numbers)
        times = numbers * _by_unit(numbers, (10**6, 10**3, 1, 1)) // _by_unit(numbers, (1, 1, 1, 1000))
        if self._infer_unit(text) != "seconds":
            for form, (first, last) in _COMPACT_DATES.items():  # As epoch times these lie in 1970, or centuries ahead.
                if least <= last and first <= most:
                    times = _parse(where(numbers.is_between(first, last), text), form).fill_null(times)
        return times

    @staticmethod
    def _from_iso(text: pl.Series) -> pl.Series:
        return _parse(where(text.str.contains(r"^\d{4}-"), text), "%Y-%m-%dT%H:%M:%S%.f%#z")

    def _from_decimals(self, text: pl.Series) -> pl.Series:
        numbers = self._as_numbers(where(~text.str.contains(f"{ROUNDED}|[:/]"), text))
        times = (numbers * _by_unit(numbers, (1e6, 1e3, 1.0, 1e-3))).round().cast(pl.Int64, strict=False)
        whole = where(numbers == numbers.floor(), numbers).cast(pl.Int64, strict=False)
        return self._from_integers(whole.cast(pl.String)).fill_null(times) if whole.count() else times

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
        """Rewrite dates as year-month-day. Null where nothing tells whether the day or the month comes first."""
        first, second = _day_and_month(text)
        if not first.count():
            return text
        days_first = first.is_between(13, 31) & second.is_between(1, 12)
        months_first = second.is_between(13, 31) & first.is_between(1, 12)
        if not self._live:
            self._lead += int(days_first.sum()) - int(months_first.sum())
        dmy, mdy = (text.str.replace(_DAY_AND_MONTH, order) for order in ("$3-$2-$1", "$3-$1-$2"))
        if self._order or self._lead:
            text = dmy if (self._order == "dmy" if self._order else self._lead > 0) else mdy
        else:
            certain = first.is_null() | days_first | months_first | (first == second)
            text = where(certain, dmy.zip_with(days_first.fill_null(False), mdy))
        return text.str.replace(r"^(\d\d-\d)", "20$1").zip_with(first.is_not_null(), text)


def _day_and_month(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The first two numbers of a date such as 03/04/2026, in the order in which they are written."""
    parts = text.str.extract_groups(_DAY_AND_MONTH).struct.unnest().cast(pl.Int32)
    return parts["1"], parts["2"]


def _by_unit(epochs: pl.Series, choices: tuple[float, ...]) -> pl.Series | float:
    """For each epoch time, the choice for seconds, milli-, micro- or nanoseconds, as its size tells."""
    sizes = epochs.cast(pl.Float64).abs()
    least, most = (bisect.bisect(_UNIT_BOUNDS, size or 0) for size in (sizes.min(), sizes.max()))
    return choices[most] if least == most else pl.Series(np.take(choices, np.digitize(sizes, _UNIT_BOUNDS)))


def _parse(text: pl.Series, form: str) -> pl.Series:
    return text.str.to_datetime(form, time_unit="us", time_zone="UTC", strict=False, cache=False).dt.epoch("us")
