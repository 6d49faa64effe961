"""The features that both models use: an item's attributes, and a user's profile, context and watch history.

Training and serving call the same functions, so their features cannot differ. An attribute that the event itself
carries takes precedence over the stored one.
"""

import math
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, inlined, inner
from nextwatch.core.rows import Rows
from nextwatch.core.settings import SECOND
from nextwatch.stream.features.catalogue import CatalogueArrays
from nextwatch.stream.features.counters import CounterArrays
from nextwatch.stream.features.offsets import declare
from nextwatch.stream.features.users import HIDDEN, IMPRESSIONS, WATCHES, UserArrays, recent
from nextwatch.stream.schema import Offsets

SHARED_NUMBERS: list[str] = []  # The computed numbers of both models begin with these.


class Places(NamedTuple):
    """Where each part of a sample's keys begins. layout.py describes the parts."""

    event: Offsets
    profile: int
    history: int
    lists: int
    negative: int


class FeatureState(NamedTuple):
    """A `FeatureStore`, as kernels see it."""

    users: UserArrays
    catalogue: CatalogueArrays
    counters: CounterArrays
    mixture: Array  # of popularity, as it was before the present instant, so that no outcome of that instant shows
    places: Places
    first_slots: Array  # see `Schema`
    number_salts: Array
    action_keys: Array  # one for each of `Schema.actions`
    histories: Array  # ENTRY[kinds, longest]: scratch space that `load_history` fills
    lengths: Array  # int64[kinds]: how many entries it put in each
    sums: Array  # scratch space for the ranker's features


@inner
def overlay(under: Array, over: Array, first_slots: Array, start: int, out: Array) -> None:
    """`out` gets each attribute from `over` if it is there, else from `under`. All begin at an event's key `start`."""
    for slot in range(len(out) - 1, -1, -1):  # Backwards, as `out` may be `over` and a list's first slot decides.
        out[slot] = over[slot] if over[first_slots[start + slot] - start] else under[slot]


@inner
def overlay_numbers(under: Array, over: Array, out: Array) -> None:
    for slot in range(len(out)):
        out[slot] = under[slot] if np.isnan(over[slot]) else over[slot]


@inner
def copy(source: Array, target: Array) -> None:
    """Copy as much as fits. Assigning to a slice may allocate, which kernels cannot do."""
    for slot in range(min(len(source), len(target))):
        target[slot] = source[slot]


@inner
def load_history(state: FeatureState, user: int, before: int, playback: int) -> None:
    """Load the histories of the user in row `user`, as they were just before the time `before`, without `playback`."""
    for kind in range(HIDDEN):
        depth = state.users.depths[kind]
        state.lengths[kind] = recent(state.users, user, kind, before, playback, depth, state.histories[kind])


@inlined
def loaded(state: FeatureState, kind: int) -> Array:
    """The entries of one history that `load_history` found, newest first."""
    return state.histories[kind, : state.lengths[kind]]


@inner
def bucket(salt: int, value: float) -> int:
    """A key for the value's magnitude, with two buckets to each doubling."""
    return 0 if np.isnan(value) else mix(salt, np.int64(math.copysign(2 * math.log2(1 + abs(value)) + 0.5, value)))


@inner
def seconds_between(earlier: int, later: int) -> float:
    return max(later - earlier, 0) / SECOND


@inner
def featurise_item(state: FeatureState, key: int, tokens: Array, numbers: Array, out: Array) -> None:
    """The item tower's input: the item's id, its categories, and a bucket for each of its numbers."""
    out[0] = key
    copy(tokens, out[1:])
    for slot in range(len(numbers)):
        out[1 + len(tokens) + slot] = bucket(state.number_salts[slot], numbers[slot])


@inner
def featurise_stored_item(state: FeatureState, row: int, out: Array) -> None:
    catalogue = state.catalogue
    featurise_item(state, catalogue.keys.owners[row].key, catalogue.tokens[row], catalogue.numbers[row], out)


_RECENCY = declare(SHARED_NUMBERS, "seconds_since_watch", "seconds_since_impression", "last_dwell")


@inner
def featurise_user(state: FeatureState, user: int, events: Rows, i: int, ts: int, keys: Array, values: Array) -> None:
    """`keys` gets the profile, context and history. `values` gets the numbers of the first two, then SHARED_NUMBERS."""
    places, at = state.places, state.places.event
    copy(events.keys[i, at.user_keys : at.query_keys], keys[places.profile :])
    copy(events.values[i, at.user_values :], values)
    if user >= 0:
        tokens = keys[places.profile : places.profile + at.context_keys - at.user_keys]
        overlay(state.users.tokens[user], tokens, state.first_slots, at.user_keys, tokens)
        numbers = values[: at.context_values - at.user_values]
        overlay_numbers(state.users.numbers[user], numbers, numbers)
    watches, impressions, out = loaded(state, WATCHES), loaded(state, IMPRESSIONS), values[at.values - at.user_values :]
    copy(watches["key"], keys[places.history : places.lists])
    out[_RECENCY.seconds_since_watch] = seconds_between(watches[0].ts, ts) if len(watches) else np.nan
    out[_RECENCY.seconds_since_impression] = seconds_between(impressions[0].ts, ts) if len(impressions) else np.nan
    out[_RECENCY.last_dwell] = watches[0].dwell if len(watches) else np.nan
