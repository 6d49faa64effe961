"""Computes the features of a sample. Training and serving both come here, so they cannot disagree.

What the event itself says of its user, item or context stands in front of what is known.
"""

import math
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import LANES, Array, Record, add_where, inner
from nextwatch.core.keyed import find
from nextwatch.core.rows import Rows
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.stream.features.catalogue import CatalogueArrays
from nextwatch.stream.features.counters import CounterArrays, Usual, average, lifts, read
from nextwatch.stream.features.layout import (
    COUNTER_STATS,
    COUNTERS,
    PAIR,
    RECENCY,
    RECENT_SEARCHES,
    RECENT_SHOWN,
    RECENT_TOPICS,
    USER_GROUPS,
    USER_STATS,
    Places,
)
from nextwatch.stream.features.users import IMPRESSIONS, SEARCHES, WATCHES, UserArrays, recent
from nextwatch.stream.schema import CHANNEL, DURATION, FIRST_TAG, LANGUAGE

SESSION, DAY = 1800 * SECOND, 86400 * SECOND
SITE = 1  # the key of the counter of all impressions
_FIRST_GUESS = Usual(0.2, 2.0)
_SHOWN, _EXPECTED, _EXPECTED_DWELL, _WATCHED, _WATCHED_DWELL, _WATCHES, _DWELL, _FULL = range(8)
SUMS_SHAPE = (8, LANES)  # a lane for each of USER_GROUPS


class FeatureState(NamedTuple):
    users: UserArrays
    catalogue: CatalogueArrays
    counters: CounterArrays
    places: Places
    leads: Array
    number_salts: Array
    # Scratch space.
    trails: Array  # what `recall` found
    lengths: Array
    sums: Array


@inner
def overlay(known: Array, said: Array, leads: Array, start: int, out: Array) -> None:
    """`out` gets each field from `said` if it is there, else from `known`. `said` and `leads` count from `start`."""
    for slot in range(len(out) - 1, -1, -1):  # Backwards, as `out` may be `said` and a list's first slot decides.
        out[slot] = said[slot] if said[leads[start + slot] - start] else known[slot]


@inner
def overlay_numbers(known: Array, said: Array, out: Array) -> None:
    for slot in range(len(out)):
        out[slot] = known[slot] if np.isnan(said[slot]) else said[slot]


@inner
def copy(source: Array, target: Array) -> None:
    for slot in range(len(source)):
        target[slot] = source[slot]


@inner
def recall(state: FeatureState, user: int, before: int, playback: int) -> None:
    """Fetch the trails of the user in row `user` as they stood before `before`, for the functions below."""
    for trail in range(3):
        depth = state.users.depths[trail]
        state.lengths[trail] = recent(state.users, user, trail, before, playback, depth, state.trails[trail])


@inner
def suppose_watched(state: FeatureState, items: Array, now: int) -> None:
    """In place of the watches that `recall` found, put a usual watch of each of these items, just now."""
    usual, catalogue = average(state.counters, SITE, _FIRST_GUESS), state.catalogue
    state.lengths[WATCHES] = min(len(items), state.users.depths[WATCHES])
    for n in range(state.lengths[WATCHES]):
        step, row = state.trails[WATCHES, n], find(catalogue.keys, items[n])
        step.ts, step.key, step.share, step.dwell = now, items[n], 0, usual.dwell / usual.watches
        step.scene, step.channel, step.topic, step.duration = 0, 0, 0, np.nan
        if row >= 0:
            step.channel, step.topic = catalogue.tokens[row, CHANNEL], catalogue.tokens[row, FIRST_TAG]
            step.duration = catalogue.numbers[row, DURATION]


@inner
def bucket(salt: int, value: float) -> int:
    """A key for the value's size: two buckets to each doubling."""
    return 0 if np.isnan(value) else mix(salt, np.int64(math.copysign(2 * math.log2(1 + abs(value)) + 0.5, value)))


@inner
def describe_item(state: FeatureState, key: int, tokens: Array, numbers: Array, out: Array) -> None:
    out[0] = key
    copy(tokens, out[1:])
    for slot in range(len(numbers)):
        out[1 + len(tokens) + slot] = bucket(state.number_salts[slot], numbers[slot])


@inner
def describe_user(state: FeatureState, user: int, said: Rows, i: int, ts: int, keys: Array, values: Array) -> None:
    """The profile, the context and the history into `keys`; the numbers of user and context, then RECENCY."""
    places, at = state.places, state.places.event
    copy(said.keys[i, at.user_keys : at.query_keys], keys[places.profile :])
    copy(said.values[i, at.user_values :], values)
    if user >= 0:
        tokens = keys[places.profile : places.profile + at.context_keys - at.user_keys]
        overlay(state.users.tokens[user], tokens, state.leads, at.user_keys, tokens)
        numbers = values[: at.context_values - at.user_values]
        overlay_numbers(state.users.numbers[user], numbers, numbers)
    for step in range(min(state.lengths[WATCHES], places.traces - places.history)):
        keys[places.history + step] = state.trails[WATCHES, step].key
    for trail in (WATCHES, IMPRESSIONS):
        if state.lengths[trail]:
            values[at.values - at.user_values + trail] = _seconds_between(state.trails[trail, 0].ts, ts)


@inner
def describe_query(state: FeatureState, user: int, said: Rows, i: int, ts: int, keys: Array, values: Array) -> None:
    """The user tower's input."""
    describe_user(state, user, said, i, ts, keys, values)
    values[-2], values[-1] = state.lengths[WATCHES], state.lengths[IMPRESSIONS]
    out = keys[state.places.traces :]
    for step in range(min(state.lengths[IMPRESSIONS], RECENT_SHOWN)):
        out[step] = state.trails[IMPRESSIONS, step].key
    out = out[RECENT_SHOWN:]
    for step in range(min(state.lengths[WATCHES], RECENT_TOPICS)):
        watch = state.trails[WATCHES, step]
        out[step], out[RECENT_TOPICS + step] = _widen(0, watch.topic), _widen(1, watch.channel)
    out = out[2 * RECENT_TOPICS :]
    for step in range(state.lengths[SEARCHES]):
        out[step] = state.trails[SEARCHES, step].key
    last = IMPRESSIONS if state.lengths[IMPRESSIONS] else WATCHES
    out[RECENT_SEARCHES] = _widen(2, state.trails[last, 0].scene) if state.lengths[last] else 0


@inner
def _widen(salt: int, short_key: int) -> int:
    return mix(salt, np.int64(short_key)) if short_key else 0


@inner
def describe_pair(
    state: FeatureState, user: int, item: int, said: Rows, i: int, ts: int, keys: Array, values: Array
) -> Usual:
    """The ranker's input. Returns what such an impression yields from an average user."""
    at, event = state.places.event, said.head[i]
    tokens, numbers, published = keys[1 : 1 + at.user_keys], values[: at.user_values], event.published
    copy(said.keys[i, : at.user_keys], tokens)
    copy(said.values[i, : at.user_values], numbers)
    if item >= 0:
        overlay(state.catalogue.tokens[item], tokens, state.leads, 0, tokens)
        overlay_numbers(state.catalogue.numbers[item], numbers, numbers)
        published = published or state.catalogue.items[item].published
    describe_item(state, event.item, tokens, numbers, keys)
    describe_user(state, user, said, i, ts, keys, values[at.user_values :])

    scene, language = said.keys[i, at.context_keys], keys[state.places.profile]
    usual = usual_in(state.counters, scene)
    pair = values[at.values + len(RECENCY) :]
    _describe_encounters(state, event.item, np.int32(tokens[CHANNEL]), ts, pair)
    pair[3] = (ts - published) / DAY if published else np.nan
    pair[4] = tokens[LANGUAGE] == language if language and tokens[LANGUAGE] else np.nan
    pair[5], pair[6] = usual
    habits = pair[len(PAIR) :]
    _describe_habits(state, tokens, numbers[DURATION], scene, ts, usual, habits)
    counts = habits[len(USER_GROUPS) * len(USER_STATS) :]
    for n, key in enumerate(counter_keys(event.item, tokens, numbers[DURATION], scene)):
        shown, lift = read(state.counters, key, usual)
        counts[n * len(COUNTER_STATS)] = shown
        counts[n * len(COUNTER_STATS) + 1], counts[n * len(COUNTER_STATS) + 2] = lift
    pair[7] = ts % DAY / (DAY / 24)
    pair[8] = usual.watches * counts[1] * habits[1]
    pair[9] = usual.dwell * counts[2] * habits[2] / pair[8]
    pair[10] = state.trails[WATCHES, 0].dwell if state.lengths[WATCHES] else np.nan
    pair[11] = 0
    for step in state.trails[IMPRESSIONS, : state.lengths[IMPRESSIONS]]:
        if state.lengths[WATCHES] and step.key == state.trails[WATCHES, 0].key:
            break
        pair[11] += step.share
    return Usual(min(usual.watches * counts[1], 1.0), usual.dwell * counts[2])


@inner
def _describe_encounters(state: FeatureState, item: int, channel: np.int32, ts: int, out: Array) -> None:
    """The first three of PAIR."""
    out[0] = 0
    for step in state.trails[IMPRESSIONS, : state.lengths[IMPRESSIONS]]:
        if step.key == item:
            if not out[0]:
                out[2] = _seconds_between(step.ts, ts)
            out[0] += 1
    for step in state.trails[WATCHES, : state.lengths[WATCHES]]:
        if channel and step.channel == channel:
            out[1] = _seconds_between(step.ts, ts)
            break


@inner
def _describe_habits(
    state: FeatureState, tokens: Array, duration: float, scene: int, ts: int, usual: Usual, out: Array
) -> None:
    """USER_STATS for each of USER_GROUPS."""
    since = NO_TIME  # Watches are compared with impressions only as far back as both trails reach.
    for trail in (WATCHES, IMPRESSIONS):
        if state.lengths[trail] == state.users.depths[trail]:
            since = max(since, state.trails[trail, state.lengths[trail] - 1].ts)
    topic, channel = np.int32(tokens[FIRST_TAG]), np.int32(tokens[CHANNEL])
    totals, words = state.sums, (np.int32(scene), topic, channel)
    totals[:] = 0
    for step in state.trails[WATCHES, : state.lengths[WATCHES]]:
        members, share = _groups(step, words, duration, ts), np.float32(step.ts >= since) * step.share
        full = math.log(np.float32(1 + step.duration)) ** 2 if step.duration > 0 else step.dwell
        for kind, amount in enumerate((share, share * step.dwell, np.float32(1), step.dwell, np.float32(full))):
            add_where(totals, _WATCHED + kind, members, amount)
    for step in state.trails[IMPRESSIONS, : state.lengths[IMPRESSIONS]]:
        if step.ts < since:
            break
        members = _groups(step, words, duration, ts)
        for kind, amount in enumerate((np.float32(1), step.share, step.dwell)):
            add_where(totals, _SHOWN + kind, members, amount)
    for group in range(len(USER_GROUPS)):
        sums, stats = state.sums[:, group], out[group * len(USER_STATS) :]
        actual, expected = (
            Usual(sums[_WATCHED], sums[_WATCHED_DWELL]),
            Usual(sums[_EXPECTED], sums[_EXPECTED_DWELL]),
        )
        stats[0], stats[3] = sums[_SHOWN], sums[_WATCHES]
        stats[1], stats[2] = lifts(actual, expected, usual)
        stats[4] = sums[_DWELL] / sums[_WATCHES] if sums[_WATCHES] else np.nan
        stats[5] = (sums[_DWELL] + 10) / (sums[_FULL] + 15)


@inner
def _groups(step: Record, words: tuple[np.int32, ...], duration: float, ts: int) -> int:
    """One bit for each of USER_GROUPS that the step is in. No branches, as none could be predicted."""
    scene, topic, channel = words
    return (  # type: ignore[no-any-return]
        1
        | (step.scene == scene) << 1
        | ((topic != 0) & (step.topic == topic)) << 2
        | ((channel != 0) & (step.channel == channel)) << 3
        | (step.ts >= ts - SESSION) << 4
        | (step.ts >= ts - DAY) << 5
        | ((duration / 2 < step.duration) & (step.duration < duration * 2)) << 6
    )


@inner
def scene_key(scene: int) -> int:
    return mix(len(COUNTERS), scene)


@inner
def usual_in(counters: CounterArrays, scene: int) -> Usual:
    return average(counters, scene_key(scene), average(counters, SITE, _FIRST_GUESS))


@inner
def counter_keys(item: int, tokens: Array, duration: float, scene: int) -> tuple[int, int, int, int, int]:
    """One for each of COUNTERS."""
    band = bucket(4, duration)
    duration_scene = mix(band, scene) if band or scene else mix(4, 0)  # mix(0, 0) is SITE.
    return item, mix(item, scene), mix(2, tokens[CHANNEL]), mix(3, tokens[FIRST_TAG]), duration_scene


@inner
def _seconds_between(earlier: int, later: int) -> float:
    return max(later - earlier, 0) / SECOND
