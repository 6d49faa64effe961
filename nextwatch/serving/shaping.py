"""Chooses a page from scored candidates."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.serving.plan import Plan
from nextwatch.stream.features.catalogue import Catalogue


class Scored(NamedTuple):
    """The candidates of one request, or its page. Each array has an entry for each."""

    rows: Array  # in the catalogue
    scores: Array  # of retrieval
    predictions: Array  # [candidates, outcomes]
    values: Array  # with boosts; NaN while the ranker is untrained
    priorities: Array  # what orders the page: the value, or failing that the score
    optimistic: Array  # the priority with the bonus of exploration

    def take(self, which: Array | slice) -> Scored:
        return Scored(*(column[which] for column in self))


def joined(parts: list[Scored]) -> Scored:
    return Scored(*map(np.concatenate, zip(*parts, strict=True)))


def boosted(values: Array, factors: Array) -> Array:
    """A factor above 1 raises a value, also one that is negative."""
    return np.where(values < 0, values / factors, values * factors)


def is_long(plan: Plan, candidates: int) -> bool:
    """Whether a first pass pays. Under `max_per`, any of the candidates may be needed."""
    return candidates > 3 * _shortlist_size(plan.k) and not plan.max_per


def shortlisted(k: int, priorities: Array, optimistic: Array) -> Array:
    """From rough values, a mask of the candidates that a `Page` of `k` may take, with a margin for their errors."""
    kept = np.zeros(len(priorities), bool)
    for values, size in ((priorities, _shortlist_size(math.ceil(k / 2))), (optimistic, _shortlist_size(k))):
        kept[np.argpartition(values, -size)[-size:]] = True
    return kept


def _shortlist_size(k: int) -> int:
    return k + k // 2 + 10


class Page:
    """Fills up greedily, passing over items that would break `max_per`. Its better half goes by priority alone."""

    def __init__(self, plan: Plan, catalogue: Catalogue) -> None:
        self._plan, self._catalogue = plan, catalogue
        self._counts = {name: Counter[int]() for name in plan.max_per}
        self._parts: list[Scored] = []
        self.size = 0

    def fill(self, candidates: Scored) -> None:
        """Take as many of these as there is room for."""
        best_first, taken = np.argsort(-candidates.priorities, kind="stable"), np.zeros(len(candidates.rows), bool)
        hopeful_first = best_first[np.argsort(-candidates.optimistic[best_first], kind="stable")]
        values = {name: self._catalogue.keys_of(name, candidates.rows) for name in self._plan.max_per}
        for order, size in ((best_first, math.ceil(self._plan.k / 2)), (hopeful_first, self._plan.k)):
            left = order[~taken[order]]
            if not self._plan.max_per:
                taken[chosen := left[: max(size - self.size, 0)]] = True
                self.size += len(chosen)
                continue
            for i in left.tolist():
                if self.size >= size:
                    break
                taken[i] = self._admit({name: set(keys[i]) - {0} for name, keys in values.items()})
        self._parts.append(candidates.take(best_first[taken[best_first]]))

    def _admit(self, values: dict[str, set[int]]) -> bool:
        if any(self._counts[name][one] >= self._plan.max_per[name] for name in values for one in values[name]):
            return False
        for name, counts in self._counts.items():
            counts.update(values[name])
        self.size += 1
        return True

    def exhausted(self) -> dict[str, Array]:
        """For each field of `max_per`, the values of which the page can take no more."""
        return {
            name: np.array([value for value, count in self._counts[name].items() if count == most], np.int64)
            for name, most in self._plan.max_per.items()
        }

    def items(self) -> Scored:
        """Best first."""
        if len(self._parts) == 1:
            return self._parts[0]
        items = joined(self._parts)
        return items.take(np.argsort(-items.priorities, kind="stable"))
