"""Writes clean events back in the public schema, for `produce` and for dead letters."""

import polars as pl

from nextwatch.stream.formats.json_lines import to_json
from nextwatch.stream.schema import TYPES

_INTERNAL = "^_(source|position|catalogue|fate|problem|raw|order|now|watermark|steady|copy|merge_into|deleted)$"


def as_json(frame: pl.DataFrame) -> pl.Series:
    """Each clean event as one JSON object in the public schema."""
    times = [name for name in ("ts", "published_at") if name in frame.columns]
    public = frame.select(pl.exclude(_INTERNAL))
    return to_json(public.with_columns(pl.col(times).cast(pl.Datetime("us")), type=pl.Series(TYPES)[frame["type"]]))
