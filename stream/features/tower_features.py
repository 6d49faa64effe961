"""The user tower's input. To add a feature, add its name to a group here and assign to it in the function below."""

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, inner
from nextwatch.core.rows import Rows
from nextwatch.stream.features.featurise import (
    SHARED_NUMBERS,
    FeatureState,
    copy,
    featurise_user,
    loaded,
    seconds_between,
)
from nextwatch.stream.features.offsets import declare, slices
from nextwatch.stream.features.users import IMPRESSIONS, RECENT_IMPRESSIONS, SEARCHES, WATCHES

TOWER_NUMBERS = [*SHARED_NUMBERS]
_LENGTHS = declare(TOWER_NUMBERS, "known_watches", "known_impressions")
_WATCHING = declare(TOWER_NUMBERS, "seconds_between_watches", "watches_in_half_hour", "mean_watch_dwell")

# Lists of keys, newest first, with the most that each holds. The tower pools the embeddings of each list.
TOWER_LISTS = {
    "earlier_watches": 34,  # those before the history, which this list must directly follow
    "recently_shown": 16,
    "watched_topics": 8,
    "watched_channels": 8,
    "search_tokens": 16,
    "last_scene": 1,
}
_LISTS = slices(TOWER_LISTS)


@inner
def featurise_query(state: FeatureState, user: int, events: Rows, i: int, ts: int, keys: Array, values: Array) -> None:
    """Fill one blank watch sample, but for its items, for event `i` at time `ts`. Call `load_history` first."""
    featurise_user(state, user, events, i, ts, keys, values)
    at, watches, impressions = state.places.event, loaded(state, WATCHES), loaded(state, IMPRESSIONS)
    numbers, lists = values[at.values - at.user_values :], keys[state.places.lists :]

    numbers[_LENGTHS.known_watches] = len(watches)
    numbers[_LENGTHS.known_impressions] = min(len(impressions), RECENT_IMPRESSIONS)

    _watching(watches, ts, numbers)

    copy(watches["key"][state.places.lists - state.places.history :], lists[_LISTS.earlier_watches])
    copy(impressions["key"], lists[_LISTS.recently_shown])
    _widen(0, watches["topic"], lists[_LISTS.watched_topics])
    _widen(1, watches["channel"], lists[_LISTS.watched_channels])
    copy(loaded(state, SEARCHES)["key"], lists[_LISTS.search_tokens])
    _widen(2, (impressions if len(impressions) else watches)["scene"], lists[_LISTS.last_scene])


@inner
def _watching(watches: Array, ts: int, numbers: Array) -> None:
    """When and how much the user watched, so that the tower can tell a visit's watches from old or brief ones."""
    recent, dwell = 0, 0.0
    for watch in watches:
        recent += seconds_between(watch.ts, ts) < 1800
        dwell += watch.dwell
    numbers[_WATCHING.watches_in_half_hour] = recent
    if len(watches):
        numbers[_WATCHING.mean_watch_dwell] = dwell / len(watches)
    if len(watches) > 1:
        numbers[_WATCHING.seconds_between_watches] = seconds_between(watches[1].ts, watches[0].ts)


@inner
def _widen(salt: int, short_keys: Array, out: Array) -> None:
    """An entry stores only 32 bits of a category's key. Hash those to full keys, with a salt for each list."""
    for n in range(min(len(short_keys), len(out))):
        out[n] = mix(salt, np.int64(short_keys[n])) if short_keys[n] else 0
