"""Turns the ranker's predictions into the one `value` by which a list is ordered."""

import numbers
from collections.abc import Mapping

import numpy as np

from nextwatch.core.errors import InputError
from nextwatch.core.jit import Array
from nextwatch.stream.settings import MAX_WORTH, WATCH_OUTCOMES, StreamSettings


def weighed(worths: Array, predictions: Array) -> Array:
    """Both are [outcomes, pairs]. Outcomes are added one by one, so that a pair's value is the same in any batch."""
    return np.asarray(sum(worths * predictions))


class Objectives:
    """What each outcome is worth in seconds: as the settings say, unless a call says otherwise.

    Its methods take what `Ranker.predict` gives, [outcomes, pairs].
    """

    def __init__(self, settings: StreamSettings, asked: Mapping[str, float] | None = None) -> None:
        outcomes = [*WATCH_OUTCOMES, *settings.actions]
        for name, worth in (asked or {}).items():
            if name not in outcomes:
                learned = ", ".join(outcomes)
                raise InputError(f"objectives: the model has not learned {name!r:.80}, only {learned}")
            if not (isinstance(worth, numbers.Real) and abs(worth) <= MAX_WORTH):
                raise InputError(f"objectives: {name} needs a number from {-MAX_WORTH:g} to {MAX_WORTH:g}")
        worths = {**settings.objectives, **(asked or {})}
        self.worths = np.array([worths.get(name, 0) for name in outcomes], np.float32)
        self._names = ["expected_watch_seconds" if x == "watch_seconds" else f"{x}_probability" for x in outcomes]

    def values(self, predictions: Array) -> Array:
        return weighed(self.worths[:, None], predictions)

    def columns(self, predictions: Array, values: Array) -> dict[str, Array]:
        return dict(zip([*self._names, "value"], [*predictions, values], strict=True))
