"""Takes the data frames that Python programs hand over."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.stream.ingest.json_lines import as_text
from nextwatch.stream.ingest.normalise import Normaliser
from nextwatch.stream.ingest.raw import Raw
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
        raw = to_raw(frame, first_position)
        if not len(raw.frame):
            return None
        self._normalisers[source].check_columns(raw.frame.columns)
        return self._normalisers[source].normalise(raw)


def to_raw(frame: Any, first_position: int = 0) -> Raw:
    """From a Polars, pandas or Arrow frame, or whatever else Polars builds one from."""
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    elif type(frame).__module__.startswith("pandas") and hasattr(frame, "columns"):
        frame = pl.DataFrame({str(name): _from_pandas(column) for name, column in frame.items()})
    elif not isinstance(frame, pl.DataFrame):
        try:
            frame = pl.DataFrame(frame, strict=False, infer_schema_length=None)
        except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
            raise InputError(f"events must be a Polars, pandas or Arrow frame: {error}") from None
    return Raw(frame, np.arange(first_position, first_position + len(frame)))


def _from_pandas(column: Any) -> pl.Series:
    try:
        return pl.Series(pa.array(column, from_pandas=True))
    except (pa.ArrowException, OverflowError):  # a column of mixed types, such as the ids 42 and "a7"
        plain = column.map(lambda value: value if isinstance(value, list | float) else str(value), na_action="ignore")
        return pl.Series(map(as_text, plain.astype(object).where(column.notna(), None)), dtype=pl.String)
