"""Takes the data frames that Python programs hand over."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.stream.formats.json_lines import as_text, is_unicode, not_unicode
from nextwatch.stream.formats.raw import Raw
from nextwatch.stream.normalise.names import Spellings
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.normalise.verdicts import text_of
from nextwatch.stream.settings import SourceSettings, StreamSettings


class FrameReader:
    def __init__(self, settings: StreamSettings) -> None:
        self._settings, self._normalisers = settings, dict[str | None, Normaliser]()

    def read(self, frame: Any, source: str | None, first_position: int) -> pl.DataFrame | None:
        """Clean events, by the rules of `[sources.NAME]` if one is named. None if there are no rows."""
        if source not in self._normalisers:
            if source is not None and source not in self._settings.sources:
                raise ConfigError(f"there is no [sources.{source}] in the config")
            rules = SourceSettings() if source is None else self._settings.sources[source]
            self._normalisers[source] = Normaliser(self._settings, source or "feed", rules)
        raw = to_raw(frame, first_position, self._normalisers[source].knows)
        if not len(raw.frame):
            return None
        self._normalisers[source].check_columns(raw.frame.columns)
        return self._normalisers[source].normalise(raw)


def to_raw(frame: Any, first_position: int = 0, is_used: Callable[[str], bool] = lambda name: True) -> Raw:
    """From a Polars, pandas or Arrow frame, or whatever else Polars builds one from."""
    broken: dict[int, str] = {}
    lacks_watched = None
    try:
        if (columns := _python_columns(frame)) is not None:
            if isinstance(frame, list | tuple):
                spellings = Spellings(columns).of("watched")
                lacks_watched = np.array([row.keys().isdisjoint(spellings) for row in frame])
            frame = pl.DataFrame({name: _column(name, cells, is_used, broken) for name, cells in columns.items()})
        elif isinstance(frame, pl.LazyFrame):
            frame = frame.collect()
        elif not isinstance(frame, pl.DataFrame):
            frame = pl.DataFrame(frame, strict=False, infer_schema_length=None)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise InputError(f"events must be a Polars, pandas or Arrow frame: {error}") from None
    raw = Raw(frame, np.arange(first_position, first_position + len(frame)), lacks_watched=lacks_watched)
    raw.problems = {row: (problem, text_of(raw, row)) for row, problem in broken.items()}
    return raw


def _python_columns(frame: Any) -> dict[str, Any] | None:
    """The columns, if they may hold values of mixed types. Polars would force those into one type, and lose some."""
    if type(frame).__module__.startswith("pandas") and hasattr(frame, "columns"):
        return {str(name): column for name, column in frame.items()}
    if isinstance(frame, list | tuple) and frame and all(isinstance(row, Mapping) for row in frame):
        return {str(name): [row.get(name) for row in frame] for name in {name: 0 for row in frame for name in row}}
    return frame if isinstance(frame, dict) else None


def _column(name: str, cells: Any, is_used: Callable[[str], bool], broken: dict[int, str]) -> Any:
    from_pandas = type(cells).__module__.startswith("pandas")
    if not from_pandas and not isinstance(cells, list | tuple):
        return cells
    if (typed := _typed(cells, from_pandas)) is not None:
        return typed
    texts = list(map(python_text, cells.astype(object).where(cells.notna(), None) if from_pandas else cells))
    for row, text in enumerate(texts):
        if text and not is_unicode(text):
            texts[row] = None
            if is_used(name):
                broken.setdefault(row, not_unicode(name))
    return pl.Series(texts, dtype=pl.String)


def _typed(cells: Any, from_pandas: bool) -> pl.Series | None:
    """None for a column of mixed types, such as the ids 42 and "a7"."""
    if not from_pandas or cells.dtype == object:
        types = set(map(type, cells.dropna() if from_pandas else cells)) - {type(None)}
        if len(types) > 1 and types != {int, float}:
            return None
    try:
        array = pa.array(cells, from_pandas=from_pandas)
        return None if isinstance(array.type, pa.BaseExtensionType) else pl.Series(array)
    except (pa.ArrowException, pl.exceptions.PolarsError, OverflowError, TypeError, ValueError):
        return None


def python_text(value: Any) -> str | None:
    """A Python or numpy value as the text that it would have in an event."""
    try:
        return as_text(_as_json(value))
    except RecursionError:
        return "[[]]"  # All that matters of so deep a value is that it is nested.


def _as_json(value: Any) -> Any:
    if isinstance(value, float | np.floating):  # A long float has lost digits, which this form shows.
        return f"{value:.17e}" if 2**53 <= abs(float(value)) < np.inf else float(str(value))
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | np.ndarray | pl.Series):
        return [_as_json(item) for item in value]
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int) else str(value)
