"""Turns filters into masks of the catalogue."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import iand
from typing import Any, NamedTuple

import numpy as np

from nextwatch.core.errors import InputError
from nextwatch.core.jit import Array
from nextwatch.core.settings import micros
from nextwatch.options import Condition, Filter
from nextwatch.serving.attribute_index import AttributeIndex
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.normalise.requests import RequestReader

_FEW_EXCLUDED = 500  # More than this are masked, and not fetched only to be dropped.
_INEXACT = 2**24  # From here on, neighbouring whole numbers may have the same float32.
_OPERATORS = {"number": ("min", "max"), "time": ("min", "max", "within")}  # besides `in` and `not`


class Eligible(NamedTuple):
    """The items that a request may get, unless they are withdrawn."""

    allowed: Array | None  # a mask of the catalogue; None allows all
    excluded: Array  # rows

    @property
    def excludes_many(self) -> bool:
        return len(self.excluded) > _FEW_EXCLUDED

    def without(self, rows: Array) -> Eligible:
        return Eligible(self.allowed, np.concatenate([self.excluded, rows]))

    def among(self, mask: Array) -> Eligible:
        return Eligible(mask if self.allowed is None else self.allowed & mask, self.excluded)

    def masked(self, size: int) -> Eligible:
        """The same items, with few `excluded`. `size` is that of the catalogue."""
        if not self.excludes_many:
            return self
        allowed = np.ones(size, bool) if self.allowed is None else self.allowed.copy()
        allowed[self.excluded] = False
        return Eligible(allowed, self.excluded[:0])

    def has(self, rows: Array) -> Array:
        """A row of -1 stands for no item."""
        excluded = np.sort(np.concatenate([self.excluded, [-1]]))
        found: Array = excluded.take(excluded.searchsorted(rows), mode="clip") != rows
        return found if self.allowed is None or not found.any() else found & self.allowed[rows]


class Filters:
    """Evaluates filters on the catalogue as it is now. An attribute is indexed when a filter first names it."""

    def __init__(self, features: FeatureStore, reader: RequestReader) -> None:
        self._features, self._reader, self._indexes = features, reader, dict[str, AttributeIndex]()
        kinds = {name: kind for name, kind in features.catalogue.kinds.items() if kind not in ("text", "vector")}
        self._kinds = kinds | {"item_id": "id"}

    def mask(self, only: Filter, option: str = "only") -> Array:
        """The items that meet all conditions. `option` names the filter in errors."""
        check_names(option, only, self._kinds)
        masks = (mask for field, condition in only.items() for mask in self._masks(field, condition, option))
        first = next(masks, None)
        return np.ones(len(self._features.catalogue), bool) if first is None else reduce(iand, masks, first)

    def having(self, field: str, values: Array) -> Array:
        """The items that have any of these values, which are as `Catalogue.column` holds them."""
        if field != "item_id":
            return self._index(field).between(*[np.unique(values)] * 2)
        mask = np.zeros(len(self._features.catalogue), bool)
        mask[self._features.catalogue.rows(values)] = True
        return mask

    def _masks(self, field: str, condition: Condition, option: str) -> Iterator[Array]:
        ranges = [name for name in _OPERATORS["time"] if getattr(condition, name) is not None]
        check_names(f"{option}.{field}", ranges, ["in", "not", *_OPERATORS.get(self._kinds[field], ())])
        if condition.any_of is not None:
            yield self.having(field, self._exact_values(field, condition.any_of, option))
        if condition.none_of:
            unwanted = self.having(field, self._exact_values(field, condition.none_of, option))
            yield np.invert(unwanted, out=unwanted)
        if ranges:
            dtype = self._features.catalogue.column(field).dtype
            limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
            lows, highs = (
                np.array([limit], dtype) if bound is None else self._reader.item_values(field, [bound])
                for bound, limit in ((condition.min, limits.min), (condition.max, limits.max))
            )
            if condition.within is not None:
                lows = np.maximum(lows, self._features.now - micros(condition.within))
            yield self._index(field).between(lows, highs)

    def _exact_values(self, field: str, given: list[Any], option: str) -> Array:
        values = self._reader.item_values(field, given)
        if values.dtype.kind == "f" and (np.abs(values) >= _INEXACT).any():
            raise InputError(
                f"{option}.{field}: numbers from {_INEXACT:,} on are rounded, so others would match too. "
                "Make the feature a category, or give min and max"
            )
        return values

    def _index(self, field: str) -> AttributeIndex:
        if field not in self._indexes:
            self._indexes[field] = AttributeIndex(self._features.catalogue, field)
        return self._indexes[field]


def check_names(option: str, names: Iterable[str], valid: Iterable[str]) -> None:
    valid = list(valid)
    if unknown := [name for name in names if name not in valid]:
        reason = f"is none of {', '.join(valid)}" if valid else "is not defined, and nor is any other"
        raise InputError(f"{option}: {unknown[0]!r:.80} {reason}")
