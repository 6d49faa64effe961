"""Fits stored state to changed settings, or refuses the setting by name."""

import fnmatch
import json
import logging
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from nextwatch.config import Config
from nextwatch.core.errors import ConfigError
from nextwatch.core.state import State
from nextwatch.model import Model
from nextwatch.stream.features import FeatureStore

# These decide the shape or the meaning of stored arrays.
FIXED = (
    "history",
    "retrieval.dimension",
    "retrieval.token_dimension",
    "retrieval.layers",
    "retrieval.popularity_prior",
    "ranker.dimension",
    "ranker.layers",
    "ranker.loss",
)
# A table never shrinks, so its budget cannot fall below what it holds.
_BUDGETS = {
    "users": ("pipeline.features.users.",),
    "items": ("pipeline.features.catalogue.table.", "pipeline.features.counters."),
    "embeddings": ("towers.items.", "towers.history.", "towers.tokens.", "ranker.embeddings."),
}

log = logging.getLogger(__name__)


class _Axis(NamedTuple):
    """An axis that has places for each feature, in the arrays whose names match a pattern."""

    patterns: tuple[str, ...]
    labels: Sequence[Hashable]
    absent: float = 0
    axis: int = -1


def fitted(state: State, stored: Config, config: Config) -> State:
    """A checkpoint that was trained with `stored`, as `config` needs it."""
    for name in FIXED:
        _refuse_change(name, *(reduce(getattr, name.split("."), settings) for settings in (stored, config)))
    for name in stored.features.keys() & config.features.keys():
        _refuse_change(f"features.{name}", stored.features[name].model_dump(), config.features[name].model_dump())
    for name, prefixes in _BUDGETS.items():
        held = sum(array.nbytes for key, array in state.items() if key.startswith(prefixes))
        if getattr(config.memory, name) < min(held, getattr(stored.memory, name)):
            raise ConfigError(f"memory.{name} is less than the {held} bytes that this model already holds")
    if stored.features == config.features:
        return state
    for name in sorted(stored.features.keys() ^ config.features.keys()):
        log.warning("features.%s is %s the model", name, "added to" if name in config.features else "removed from")
    state = dict(state)
    for old, new in zip(_axes(stored), _axes(config), strict=True):
        places = {label: place for place, label in enumerate(old.labels)}
        sources = np.array([places.get(label, -1) for label in new.labels], np.int64)
        for key in {key for pattern in old.patterns for key in fnmatch.filter(state, pattern)}:
            state[key] = np.insert(state[key], len(places), old.absent, old.axis).take(sources, old.axis)
    return state


def check_changes(stored: Config, config: Config) -> None:
    """A trainer takes its settings anew at each start, so a forgotten `-c` must neither pass unseen nor do harm."""
    if missing := sorted(stored.features.keys() - config.features.keys() - set(config.drop_features)):
        raise ConfigError(
            f"this model has features.{missing[0]}, and these settings lack it. Give its config with -c, or remove "
            f"it for good with --set 'drop_features={json.dumps(missing)}'"
        )
    before, now = (dict(_flat(one.model_dump(mode="json", exclude={"features"}))) for one in (stored, config))
    for name in sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name)):
        log.info("%s was %r, and is now %r", name, before.get(name), now.get(name))


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _refuse_change(name: str, before: Any, now: Any) -> None:
    if before != now:
        raise ConfigError(
            f"{name} is {now!r}, but this model was trained with {before!r}, and that setting cannot change. "
            "Set it back, or train in a new directory."
        )


def _axes(config: Config) -> list[_Axis]:
    """A new input gets weights of zero, so it starts with no effect."""
    features = FeatureStore(config)
    schema, layout, model = features.schema, features.layout, Model(config, features)
    axes = [_Axis(("learner.ranker._memory.1",), model.ranker.input_labels)]
    for owner, table in (("item", "catalogue"), ("user", "users")):
        tokens = [(a.name, slot) for a in schema.spans if a.owner == owner for slot in range(a.width)]
        axes.append(_Axis((f"*.{table}.table.tokens",), tokens))
        axes.append(_Axis((f"*.{table}.table.numbers",), [a.name for a in schema.numbers if a.owner == owner], np.nan))
    contexts = [(a.name, slot) for a in schema.spans if a.owner == "context" for slot in range(a.width)]
    axes.append(_Axis(("pipeline._join._entries.1",), contexts[1:]))  # The scene comes first, and is kept apart.
    axes.append(_Axis(("pipeline._join._entries.2",), [a.name for a in schema.numbers if a.owner == "context"], np.nan))
    watches = ("learner.towers._batcher._pending", "learner.towers._memory")
    impressions = ("learner.ranker._batcher._pending", "pipeline.waiting.*")
    for name, queues, keys, values, inputs in (
        ("towers", watches, layout.watch_keys, layout.watch_values, model.towers.input_labels),
        ("ranker", impressions, layout.impression_keys, layout.impression_values, model.ranker.input_labels),
    ):
        rows = (*(f"{queue}.2" for queue in queues), f"{name}.quantiles._recent")
        axes.append(_Axis(tuple(f"{queue}.1" for queue in queues), keys))
        axes.append(_Axis(rows, values, np.nan))
        axes.append(_Axis((f"{name}.quantiles._knots",), values, axis=0))
        axes.append(_Axis((f"*{name}.*network.first.weight", f"learner.{name}.optimiser.first_layer"), inputs))
    return axes
