"""Decodes the data frames that Python programs hand over."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.errors import InputError
from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import DecodedBatch
from nextwatch.stream.formats.names import Spellings
from nextwatch.stream.formats.text import is_unicode, not_unicode, python_text


def decode_frame(data: Any, first_row: int = 0, is_used: Callable[[str], bool] = lambda name: True) -> DecodedBatch:
    """`data` is a Polars, pandas or Arrow frame, a list of dictionaries, or anything else that Polars accepts.

    Text that is not Unicode is an error only in the columns for which `is_used` is true.
    """
    errors: dict[int, str] = {}
    try:
        if (columns := _python_columns(data)) is not None:
            frame = pl.DataFrame({name: _column(name, cells, is_used, errors) for name, cells in columns.items()})
        elif isinstance(data, pl.DataFrame | pl.LazyFrame):
            frame = data.collect() if isinstance(data, pl.LazyFrame) else data
        else:
            frame = pl.DataFrame(data, strict=False, infer_schema_length=None)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise InputError(f"events must be a Polars, pandas or Arrow frame: {error}") from None

    def has_field(name: str) -> Array:
        spellings = Spellings(frame.columns).of(name)
        return np.array([not row.keys().isdisjoint(spellings) for row in data])

    are_dictionaries = columns is not None and isinstance(data, list | tuple)
    positions = np.arange(first_row, first_row + len(frame))
    return DecodedBatch(frame, positions, errors=errors, has_field=has_field if are_dictionaries else None)


def _python_columns(frame: Any) -> dict[str, Any] | None:
    """The columns, if they may hold values of mixed types. Polars would force those into one type, and lose some."""
    if type(frame).__module__.startswith("pandas") and hasattr(frame, "columns"):
        return {str(name): column for name, column in frame.items()}
    if isinstance(frame, list | tuple) and frame and all(isinstance(row, Mapping) for row in frame):
        return {str(name): [row.get(name) for row in frame] for name in {name: 0 for row in frame for name in row}}
    return frame if isinstance(frame, dict) else None


def _column(name: str, cells: Any, is_used: Callable[[str], bool], errors: dict[int, str]) -> Any:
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
                errors.setdefault(row, not_unicode(name))
    return pl.Series(texts, dtype=pl.String)


def _typed(cells: Any, from_pandas: bool) -> pl.Series | None:
    """The column in its own type. None for a column of mixed types, such as the ids 42 and "a7"."""
    if not from_pandas or cells.dtype == object:
        types = set(map(type, cells.dropna() if from_pandas else cells)) - {type(None)}
        if len(types) > 1 and types != {int, float}:
            return None
    try:
        array = pa.array(cells, from_pandas=from_pandas)
        return None if isinstance(array.type, pa.BaseExtensionType) else pl.Series(array)
    except pa.ArrowException, pl.exceptions.PolarsError, OverflowError, TypeError, ValueError:
        return None
