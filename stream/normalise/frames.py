"""Turns the data frames that a Python program feeds to a trainer into clean events."""

from typing import Any

import polars as pl

from nextwatch.core.errors import ConfigError
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.settings import SourceSettings, StreamSettings


class FrameReader:
    """Keeps one `Normaliser` for each source, as that learns from its input how numbers and dates are written."""

    def __init__(self, settings: StreamSettings) -> None:
        self._settings, self._normalisers = settings, dict[str | None, Normaliser]()

    def read(self, frame: Any, source: str | None, first_position: int) -> pl.DataFrame | None:
        """Clean events, by the rules of `[sources.NAME]` if one is named. None if there are no rows."""
        if source not in self._normalisers:
            if source is not None and source not in self._settings.sources:
                raise ConfigError(f"there is no [sources.{source}] in the config")
            rules = SourceSettings() if source is None else self._settings.sources[source]
            self._normalisers[source] = Normaliser(self._settings, source or "feed", rules)
        normaliser = self._normalisers[source]
        batch = decode_frame(frame, first_position, normaliser.projection.includes)
        if not len(batch.frame):
            return None
        normaliser.check_columns(batch.frame.columns)
        return normaliser.normalise(batch)
