"""The base of every settings table, and durations."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

SECOND = 1_000_000  # Stream time counts microseconds since the epoch.
NO_TIME = -(2**62)
LONG_VIDEO = 1024  # seconds. From this duration on, the watch time of videos is calibrated apart.

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"


def _seconds(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    if not re.fullmatch(f"({_PART})+", value):
        raise ValueError(f'{value!r} is not a duration such as "500ms", "30s", "5m", "1h30m" or "7d"')
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, value))


Duration = Annotated[float, BeforeValidator(_seconds), Field(ge=0, le=3650 * 86400)]
"""Seconds, given as a number or as text with units."""


def micros(seconds: float) -> int:
    return round(seconds * SECOND)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, ser_json_inf_nan="constants")
