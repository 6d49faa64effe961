"""Generates the offsets of computed features from their names. Kernels compile the offsets as constants.

NUMBERS: list[str] = []
_TIME = declare(NUMBERS, "hour_of_day", "day_of_week")
...
out[_TIME.hour_of_day] = ts % DAY / HOUR
"""

from collections import namedtuple
from collections.abc import Sequence
from itertools import accumulate
from typing import Any


def declare(features: list[str], *names: str) -> Any:
    """Append a group of numbers to `features`. Returns a named tuple of their offsets."""
    if taken := set(features) & set(names):
        raise ValueError(f"the feature {min(taken)!r} is declared twice")
    features.extend(names)
    return _named_tuple(names)(*map(features.index, names))


def declare_each(features: list[str], prefixes: Sequence[str], *names: str) -> Any:
    """Append the numbers `PREFIX_NAME`. Returns their offsets, to be read as `.PREFIX.NAME` or in a loop."""
    group = _named_tuple(names)  # Kernels can loop only over tuples of one type.
    return _named_tuple(prefixes)(*(group(*declare(features, *(f"{p}_{name}" for name in names))) for p in prefixes))


def include(features: list[str], more: list[str]) -> int:
    """Append the numbers that another module has declared. Returns the offset at which they begin."""
    return int(declare(features, *more)[0])


def spans(widths: dict[str, int], start: int = 0) -> dict[str, tuple[int, int]]:
    """Where each feature starts and stops, when features of these widths lie end to end."""
    stops = accumulate(widths.values())
    return {name: (start + stop - widths[name], start + stop) for name, stop in zip(widths, stops, strict=True)}


def slices(widths: dict[str, int]) -> Any:
    """The `spans` as a named tuple of slices, for kernels."""
    return _named_tuple(list(widths))(*(slice(*span) for span in spans(widths).values()))


def _named_tuple(names: Sequence[str]) -> Any:
    return namedtuple("Offsets", names)
