"""Fits stored state to changed settings, or refuses the setting by name."""

import json
import logging
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from nextwatch.config import Config, merge
from nextwatch.core.errors import ConfigError
from nextwatch.core.jit import Array
from nextwatch.core.state import FeatureAxis, State, under
from nextwatch.storage.migration import FORMAT_1_COMPUTED, FORMAT_1_SETTINGS
from nextwatch.storage.snapshot import Document, size_of
from nextwatch.stream.features.layout import COMPUTED, Computed
from nextwatch.train_state import TrainState

MODULES = ("retrieval.module", "ranker.module")
# These decide the shape or the meaning of stored arrays.
FIXED = (
    *MODULES,
    "history",
    "retrieval.dimension",
    "retrieval.token_dimension",
    "retrieval.layers",
    "retrieval.popularity_prior",
    "ranker.dimension",
    "ranker.layers",
    "ranker.loss",
)
_REFITTED = ("features", "objectives", "title_words")

log = logging.getLogger(__name__)


def for_serving(stored: dict[str, Any], own: Config | None) -> Config:
    """A server's settings: the trainer's, with whatever the server's `own` set of `serving`, and its feeds.

    To import a module is to run its code, so a server must itself name each module that the model needs.
    """
    if own:
        stored = merge(stored, own.model_dump(include={"serving"}, exclude_unset=True))
        stored["feeds"] = stored.get("feeds", {}) | own.feeds
    config = _stored(stored)
    for name in MODULES:
        if (needed := attrgetter(name)(config)) and not (own and attrgetter(name)(own) == needed):
            raise ConfigError(
                f"this model needs the module {needed!r}, and a server imports only what its own settings name. "
                f"If you trust that code, set {name} = {json.dumps(needed)}"
            )
    return config


def fitted(state: State, document: Document, config: Config) -> State:
    """Adapt a snapshot's state to the features and objectives of `config`, and to those that this code computes.

    A new feature gets weights of zero, so it starts with no effect.
    """
    check_budgets(state, document, config)
    return fitting(document, config)(state)


def check_budgets(state: State, document: Document, config: Config) -> None:
    """A table never shrinks, so its budget cannot fall below what it holds."""
    stored = _stored(document["config"])
    for name, budget in config.memory:
        if budget < getattr(stored.memory, name) and budget < (held := _held(state, config, name)):
            raise ConfigError(f"memory.{name} is less than the {held} bytes that this model already holds")


def unchanged(state: State) -> State:
    """What `fitting` gives if there is nothing to do."""
    return state


def fitting(document: Document, config: Config) -> Callable[[State], State]:
    """The slow part of `fitted`, for all the states that have the features of this document."""
    stored, computed = _stored(document["config"]), document.get("computed", FORMAT_1_COMPUTED)
    for name in FIXED:
        _refuse_change(name, *map(attrgetter(name), (stored, config)))
    for name in stored.features.keys() & config.features.keys():
        both = (one.features[name].model_dump(exclude={"dimension"}) for one in (stored, config))
        _refuse_change(f"features.{name}", *both)
    was, now = _feature_names(stored, computed), _feature_names(config, COMPUTED)
    if was == now and repr(computed) == repr(COMPUTED):  # The order counts too.
        return unchanged
    # A user's module is kept as it is, if its weights still have their shapes. A swap of features would get past that.
    if (module := config.retrieval.module or config.ranker.module) and not (was < now or was > now):
        changed = ", ".join(sorted(was ^ now)) or "the order of the features"
        raise ConfigError(f"{changed}: with your own module {module}, features cannot be swapped in one step")
    for name in sorted(stored.features.keys() ^ config.features.keys()):
        log.warning("features.%s is %s the model", name, "added to" if name in config.features else "removed from")
    for name in sorted({*stored.actions} ^ {*config.actions}):
        log.warning("objectives.%s is %s the model", name, "added to" if name in config.actions else "removed from")
    before = config.model_copy(update={name: getattr(stored, name) for name in _REFITTED})
    old, new = TrainState(before, computed=computed).feature_axes(), TrainState(config).feature_axes()
    return lambda state: state | {x: _refitted(state[x], old[x], new[x]) for x in old.keys() & state.keys()}


def _stored(settings: dict[str, Any]) -> Config:
    return Config.stored(FORMAT_1_SETTINGS | settings)


def _feature_names(config: Config, computed: Computed) -> set[str]:
    groups = computed | {"features": config.features, "objectives": config.actions}
    groups["title_words"] = range(config.title_words)
    return {f"{group}.{name}" for group, names in groups.items() for name in names}


def _held(state: State, config: Config, budget: str) -> int:
    return size_of(under(TrainState(config).names_where(lambda piece: piece.budget == budget), state))


def _refitted(array: Array, old: FeatureAxis, new: FeatureAxis) -> Array:
    places = {label: place for place, label in enumerate(old.labels)}
    sources = np.array([places.get(label, -1) for label in new.labels], np.int64)
    if old.bits:
        moved, array = array, array.copy()
        for field in old.bits:
            array[field] = sum((moved[field] >> source & 1) << bit for bit, source in enumerate(sources) if source >= 0)
        return array
    if old.rows and new.rows:
        array = _refitted(array, FeatureAxis(old.rows, axis=0), FeatureAxis(new.rows, axis=0))
    return np.insert(array, len(places), old.absent, old.axis).take(sources, old.axis)


def check_changes(stored: Config, config: Config) -> None:
    """Log the settings that have changed, and drop no feature or objective unasked: `-c` may have been forgotten."""
    gone = {name: "features" for name in stored.features if name not in config.features}
    gone |= {name: "objectives" for name in stored.actions if name not in config.actions}
    if missing := sorted(gone.keys() - set(config.drop_features)):
        raise ConfigError(
            f"this model has {gone[missing[0]]}.{missing[0]}, and these settings lack it. Give its config with -c, or "
            f"remove it for good with --set 'drop_features={json.dumps(missing)}'"
        )

    def settings(one: Config, only_given: bool = False) -> dict[str, Any]:
        return dict(_flat(one.model_dump(mode="json", exclude={"features"}, exclude_defaults=only_given)))

    before, now, given = settings(stored), settings(config), settings(stored, True) | settings(config, True)
    for name in sorted(name for name in given if before.get(name) != now.get(name)):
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
