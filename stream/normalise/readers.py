"""The function that reads each kind of field. Events and requests share it, so that both give the same keys."""

from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from nextwatch.stream.normalise import values
from nextwatch.stream.normalise.numbers import NumberReader
from nextwatch.stream.normalise.times import TimeReader
from nextwatch.stream.settings import MAX_DIMENSION, InputSettings


class Reader(NamedTuple):
    read: Callable[[pl.Series], pl.Series]  # It gives null for a value that it cannot read.
    complaint: str  # what is said of such a value


class Readers:
    """The readers of one source. Unless it is `live`, they learn from it how it writes numbers and times."""

    def __init__(self, settings: InputSettings, live: bool) -> None:
        self.numbers, self.times = NumberReader(settings.decimal or ("." if live else None)), TimeReader(settings, live)
        self.lone_times = TimeReader(settings, live=True)  # for SQL, whose result must depend on one row alone
        self.by_kind = {
            "id": Reader(values.read_id, "is not an id, which is text or a number with all its digits"),
            "category": Reader(values.read_category, "is not text or a number with all its digits"),
            "text": Reader(values.read_free_text, "is not text"),
            "list": Reader(values.read_list, "is not a list"),
            "vector": Reader(values.read_vector, f"is not a list of 2 to {MAX_DIMENSION} finite numbers"),
            "number": Reader(self.numbers, "is not a number"),
            "flag": Reader(values.read_flag, "is not true or false"),
            "time": Reader(self.times, "is not ISO 8601, an epoch time with all its digits, or in input.time_format"),
        }
