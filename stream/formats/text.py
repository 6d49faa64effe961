"""Writes values as the text that a decoded batch holds, which must be the same whichever format they came in."""

import json
import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl


def escaped(text: bytes) -> str:
    """As UTF-8, with an escape for each byte that is not valid."""
    return text.decode(errors="backslashreplace")


def is_unicode(text: str) -> bool:
    """False if the text has half a surrogate pair. Python also holds bytes that are not UTF-8 as such halves."""
    return text.isascii() or text.encode(errors="ignore").decode() == text


def not_unicode(name: str) -> str:
    return f"{name} is not Unicode: it has half a surrogate pair, or bytes that are not UTF-8"


def as_text(value: Any) -> str | None:
    """A value from `json.loads`, written exactly as Polars writes it when it reads JSON into a text column."""
    if value is None or isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        return np.format_float_positional(value, trim="-")
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not is_unicode(value))
    return as_text(value) or "null"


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
        return escaped(value)
    return value if value is None or isinstance(value, str | int) else str(value)
