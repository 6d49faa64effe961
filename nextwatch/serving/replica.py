"""Lets other processes answer from a version that one process has loaded, without a copy of its large arrays."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nextwatch.core import shared
from nextwatch.core.state import Stateful
from nextwatch.index_updater.inverted_lists import InvertedLists
from nextwatch.model import Model
from nextwatch.models.layers.network import Network
from nextwatch.serving.follower import Servable
from nextwatch.serving.recommender import Recommender
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.features.texts import TextColumn

_DATA = np.ndarray, np.generic, int, float, type(None), TextColumn, InvertedLists


def describe(served: Servable) -> tuple[bytes, bytes, bytes]:
    """The settings, the dense layers, and the arrays and numbers of every part. Each changes more often than the last.

    A replica may use these only until `served` next changes.
    """
    parts = _parts(served)
    return (
        pickle.dumps((served.name, served.config, len(served.features.other_ranks))),
        pickle.dumps([part.state() for part in parts if isinstance(part, Network)]),
        shared.dumps([{name: value for name, value in vars(part).items() if _is_data(value)} for part in parts]),
    )


class Replica:
    """It has parts of its own, whose attributes it sets to those that `describe` gives."""

    recommender: Recommender

    def update(self, description: Sequence[bytes]) -> None:
        """The first pieces of the description may be left out, if they are as before."""
        settings, layers, data = (None, None, *map(pickle.loads, description))[-3:]
        if settings:
            _, config, other_ranks = settings
            features = FeatureStore(config)
            features.other_ranks = [features.new_users() for _ in range(other_ranks)]
            self._served = Servable(config, features, Model(config, features))
            self._parts = _parts(self._served)
        networks = (part for part in self._parts if isinstance(part, Network))
        for network, state in zip(networks, layers, strict=True) if layers else ():
            network.restore(state)
        for part, attributes in zip(self._parts, data, strict=True) if data else ():
            vars(part).update(attributes)
        if settings:
            self.recommender = Recommender(self._served)
        self.recommender.prepare()


def _parts(served: Servable) -> list[Any]:
    """It and each stateful part in it, in an order that only the settings and the number of ranks decide."""
    parts: list[Any] = [served]
    for part in parts:
        parts += [inner for inner in _stateful(part) if inner not in parts]
    return parts


def _stateful(part: Any) -> Iterator[Stateful]:
    for _, value in sorted(vars(part).items()):
        yield from (one for one in (value if isinstance(value, list) else [value]) if isinstance(one, Stateful))


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | tuple):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _DATA)
