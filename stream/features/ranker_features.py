"""The ranker's input, which describes a pair of a user and an item.

Each group of numbers is declared above the function that computes it. To add a feature, add its name to a group and
assign to it in that function; `featurise_pair` calls each of them. A number that is not assigned is NaN, for "absent".
"""

import math
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import LANES, Array, Record, add_where, inner
from nextwatch.core.rows import Rows
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.stream.features import actions, counters, factors, featurise, popularity
from nextwatch.stream.features.catalogue import CatalogueArrays, popularity_of
from nextwatch.stream.features.counters import Engagement
from nextwatch.stream.features.featurise import FeatureState, loaded, seconds_between
from nextwatch.stream.features.offsets import declare, declare_each
from nextwatch.stream.features.users import IMPRESSIONS, RECENT_IMPRESSIONS, WATCHES
from nextwatch.stream.schema import CHANNEL, DURATION, FIRST_TAG, LANGUAGE

SESSION, DAY = 1800 * SECOND, 86400 * SECOND
RANKER_NUMBERS = [*featurise.SHARED_NUMBERS]
# The stream leaves these absent, and the model fills them in with `Towers.scores`.
TOWER_SCORES = declare(RANKER_NUMBERS, "tower_lift", "tower_history_match", "tower_last_watch_match")._fields


class _Pair(NamedTuple):
    """What the groups below know of the impression."""

    ts: int
    item: int
    tokens: Array  # the item's categories
    duration: float
    published: int  # 0 if unknown
    age: int  # see `factors.age_of`
    user_language: int
    scene: int
    baseline: Engagement  # of an average impression in this scene


class Estimate(NamedTuple):
    """What the counters expect of an impression."""

    chance: float  # of a watch by an average user, in an average position
    dwell_per_watch: float
    affinity: float  # what this user's chance is multiplied by
    earlier_attention: float  # what the user's earlier impressions of the item got


@inner
def featurise_pair(
    state: FeatureState, user: int, item: int, events: Rows, i: int, ts: int, keys: Array, values: Array
) -> Estimate:
    """Fill one blank impression sample, for event `i` at time `ts`. Call `load_history` first.

    `user` and `item` are rows, or -1 if unknown.
    """
    at, event = state.places.event, events.head[i]
    tokens, numbers, published = keys[1 : 1 + at.user_keys], values[: at.user_values], event.published
    featurise.copy(events.keys[i], tokens)
    featurise.copy(events.values[i], numbers)
    if item >= 0:
        featurise.overlay(state.catalogue.tokens[item], tokens, state.first_slots, 0, tokens)
        featurise.overlay_numbers(state.catalogue.numbers[item], numbers, numbers)
        published = published or state.catalogue.items[item].published
    featurise.featurise_item(state, event.item, tokens, numbers, keys)
    featurise.featurise_user(state, user, events, i, ts, keys, values[at.user_values :])

    scene, out = events.keys[i, at.context_keys], values[at.values :]
    baseline = counters.baseline_in(state.counters, scene)
    age = factors.age_of(ts, published, state.catalogue.items[item].arrived if item >= 0 else ts)
    pair = _Pair(ts, event.item, tokens, numbers[DURATION], published, age, keys[state.places.profile], scene, baseline)
    watches, impressions = loaded(state, WATCHES), loaded(state, IMPRESSIONS)
    _repeats(pair, watches, impressions, out)
    _context(pair, out)
    _last_watch(pair, watches, impressions[:RECENT_IMPRESSIONS], out)
    _popularity(state.catalogue, item, out)
    _user_statistics(pair, watches, impressions[:RECENT_IMPRESSIONS], state.users.depths, state.sums, out)
    _counters(pair, state.counters, out)
    actions.featurise(state, user, event.item, tokens, scene, out[len(out) - actions.WIDTH * len(state.action_keys) :])
    dwell_per_watch, earlier_attention = _estimates(baseline, out), out[_REPEATS.previous_attention]
    affinity = _affinity(pair, watches, impressions, state.users.depths, out)
    return Estimate(_factors(pair, state.counters, affinity, out), dwell_per_watch, affinity, earlier_attention)


_REPEATS = declare(
    RANKER_NUMBERS,
    "previous_impressions",
    "previous_attention",
    "seconds_since_channel_watch",
    "seconds_since_item_impression",
)


@inner
def _repeats(pair: _Pair, watches: Array, impressions: Array, out: Array) -> None:
    """How often and how lately the user has met this item or its channel."""
    out[_REPEATS.previous_impressions] = out[_REPEATS.previous_attention] = 0
    channel = np.int32(pair.tokens[CHANNEL])
    for entry in impressions:
        if entry.key == pair.item:
            if not out[_REPEATS.previous_impressions]:
                out[_REPEATS.seconds_since_item_impression] = seconds_between(entry.ts, pair.ts)
                out[_REPEATS.previous_attention] = entry.attention
            out[_REPEATS.previous_impressions] += 1
    for entry in watches:
        if channel and entry.channel == channel:
            out[_REPEATS.seconds_since_channel_watch] = seconds_between(entry.ts, pair.ts)
            break


_CONTEXT = declare(
    RANKER_NUMBERS,
    "days_since_upload",
    "days_since_upload_or_arrival",
    "same_language",
    "scene_watch_rate",
    "scene_dwell",
    "hour_of_day",
)


@inner
def _context(pair: _Pair, out: Array) -> None:
    """The features that need no history."""
    if pair.published:
        out[_CONTEXT.days_since_upload] = (pair.ts - pair.published) / DAY
    if pair.age != NO_TIME:
        out[_CONTEXT.days_since_upload_or_arrival] = pair.age / DAY
    if pair.user_language and pair.tokens[LANGUAGE]:
        out[_CONTEXT.same_language] = pair.tokens[LANGUAGE] == pair.user_language
    out[_CONTEXT.scene_watch_rate], out[_CONTEXT.scene_dwell] = pair.baseline
    out[_CONTEXT.hour_of_day] = pair.ts % DAY / (DAY / 24)


_ESTIMATES = declare(RANKER_NUMBERS, "likely_watches", "likely_dwell_per_watch")


@inner
def _estimates(baseline: Engagement, out: Array) -> float:
    """The baseline times the item's lifts and the user's, read from `out`. Returns an average user's dwell per watch."""
    watches = baseline.watches * out[_COUNTERS.item.watch_lift]
    dwell = baseline.dwell * out[_COUNTERS.item.dwell_lift]
    out[_ESTIMATES.likely_watches] = watches * out[_USER.user.watch_lift]
    out[_ESTIMATES.likely_dwell_per_watch] = dwell * out[_USER.user.dwell_lift] / out[_ESTIMATES.likely_watches]
    return dwell / watches  # type: ignore[no-any-return]


_AFFINITY = declare(RANKER_NUMBERS, "user_factor", "user_topic_factor", "user_channel_factor")
_USER_PRIOR, _TOPIC_PRIOR, _CHANNEL_PRIOR = 10.0, 1.5, 2.0  # A factor starts at 1, with the weight of so many watches.


@inner
def _affinity(pair: _Pair, watches: Array, impressions: Array, depths: Array, out: Array) -> float:
    """The user's own part of the model in factors.py. Each factor explains what those before it have left over."""
    since = _compared_since(watches, depths[WATCHES], impressions, depths[IMPRESSIONS])
    actual, expected = _sums_by_likeness(pair, watches, since), _sums_by_likeness(pair, impressions, since)
    user = (actual[0] + _USER_PRIOR) / (expected[0] + _USER_PRIOR)
    topic = (actual[1] + _TOPIC_PRIOR) / (expected[1] * user + _TOPIC_PRIOR)
    channel = (actual[2] + _CHANNEL_PRIOR) / (expected[2] * user * topic + _CHANNEL_PRIOR)
    out[_AFFINITY.user_factor], out[_AFFINITY.user_topic_factor], out[_AFFINITY.user_channel_factor] = user, topic, channel
    return user * topic * channel


@inner
def _compared_since(watches: Array, most_watches: int, impressions: Array, most_impressions: int) -> int:
    """Watches are compared with impressions only as far back as both histories reach."""
    since = NO_TIME
    for entries, depth in ((watches, most_watches), (impressions, most_impressions)):
        if len(entries) == depth:
            since = max(since, entries[depth - 1].ts)
    return since


@inner
def _sums_by_likeness(pair: _Pair, entries: Array, since: int) -> tuple[float, float, float]:
    """The sum of the entries' `watches`: over all, over those of the item's topic, and over those of its channel."""
    topic, channel = np.int32(pair.tokens[FIRST_TAG]), np.int32(pair.tokens[CHANNEL])
    total = of_topic = of_channel = 0.0
    for entry in entries:
        if entry.ts < since:
            break
        total += entry.watches
        of_topic += entry.watches * (entry.topic == topic)
        of_channel += entry.watches * (entry.channel == channel)
    return total, of_topic * (topic != 0), of_channel * (channel != 0)


_FACTORS = declare(
    RANKER_NUMBERS, "age_factor", "channel_factor", "item_factor", "fatigue_factor", "all_factors", "item_factor_watches"
)


@inner
def _factors(pair: _Pair, table: counters.CounterArrays, affinity: float, out: Array) -> float:
    """The shared part of the model in factors.py. Returns the chance of a watch by an average user."""
    cells = factors.cells(pair.scene, 0, pair.age, pair.item, pair.tokens, out[_REPEATS.previous_attention])
    of = factors.lifts(table, cells)
    out[_FACTORS.age_factor], out[_FACTORS.channel_factor] = of.age, of.topic * of.channel
    out[_FACTORS.item_factor], out[_FACTORS.item_factor_watches] = of.item, factors.item_watches(table, pair.item)
    out[_FACTORS.fatigue_factor], out[_FACTORS.all_factors] = of.fatigue, factors.appeal(of) * of.fatigue * affinity
    return factors.chance(of)


_POPULARITY = declare(RANKER_NUMBERS, "popularity_lift", "trend_lift", "lately_watch_lift", "today_watch_lift")
_HOURS, _DAY = 4, 2  # the scales of popularity whose half-lives are 2 hours and 34 hours


@inner
def _popularity(catalogue: CatalogueArrays, item: int, out: Array) -> None:
    """The item's popularity over an average item's, and its recent watches over those that were to be expected."""
    if item >= 0:
        out[_POPULARITY.popularity_lift] = popularity_of(catalogue, item) * catalogue.keys.meta[0].count
        mixture, activity = catalogue.mixture[0], catalogue.activity[item]
        out[_POPULARITY.trend_lift] = _watch_lift(mixture, activity, _HOURS, _DAY, popularity.WATCHED)
        out[_POPULARITY.lately_watch_lift] = _watch_lift(mixture, activity, _HOURS, _HOURS, popularity.SHOWN)
        out[_POPULARITY.today_watch_lift] = _watch_lift(mixture, activity, _DAY, _DAY, popularity.SHOWN)


@inner
def _watch_lift(mixture: Record, activity: Record, scale: int, by_scale: int, by_signal: int) -> float:
    """The item's watches at `scale`, over those that its share of another count leads one to expect."""
    share = popularity.count_at(mixture, activity, by_scale, by_signal) / (mixture.counts[by_scale, by_signal] + 1)
    watches = popularity.count_at(mixture, activity, scale, popularity.WATCHED)
    expected = share * mixture.counts[scale, popularity.WATCHED]
    return (watches + counters.PRIOR_WATCHES) / (expected + counters.PRIOR_WATCHES)  # type: ignore[no-any-return]


_LAST_WATCH = declare(RANKER_NUMBERS, "last_dwell", "unwatched_run", "last_watch_same_topic", "last_watch_same_channel")


@inner
def _last_watch(pair: _Pair, watches: Array, impressions: Array, out: Array) -> None:
    """The user's last watch: its dwell, its likeness to this item, and how many watches were expected since."""
    if len(watches):
        last, topic, channel = watches[0], np.int32(pair.tokens[FIRST_TAG]), np.int32(pair.tokens[CHANNEL])
        out[_LAST_WATCH.last_dwell] = last.dwell
        out[_LAST_WATCH.last_watch_same_topic] = last.topic == topic if topic and last.topic else np.nan
        out[_LAST_WATCH.last_watch_same_channel] = last.channel == channel if channel and last.channel else np.nan
    out[_LAST_WATCH.unwatched_run] = 0
    for entry in impressions:
        if len(watches) and entry.key == watches[0].key:
            break
        out[_LAST_WATCH.unwatched_run] += entry.watches


# The subsets of a user's history that get statistics. There may be up to LANES of them.
_SUBSETS = declare([], "user", "user_scene", "user_topic", "user_channel", "user_session", "user_day", "user_duration")


@inner
def _subsets_of(entry: Record, pair: _Pair, topic: np.int32, channel: np.int32) -> int:
    """One bit for each subset that the entry is in. It has no branches, as the processor could predict none."""
    return (  # type: ignore[no-any-return]
        1 << _SUBSETS.user
        | (entry.scene == np.int32(pair.scene)) << _SUBSETS.user_scene
        | ((topic != 0) & (entry.topic == topic)) << _SUBSETS.user_topic
        | ((channel != 0) & (entry.channel == channel)) << _SUBSETS.user_channel
        | (entry.ts >= pair.ts - SESSION) << _SUBSETS.user_session
        | (entry.ts >= pair.ts - DAY) << _SUBSETS.user_day
        | ((pair.duration / 2 < entry.duration) & (entry.duration < pair.duration * 2)) << _SUBSETS.user_duration
    )


_STATISTICS = "impressions", "watch_lift", "dwell_lift", "watches", "dwell_per_watch", "completion"
_USER = declare_each(RANKER_NUMBERS, _SUBSETS._fields, *_STATISTICS)
_SUM = declare([], "shown", "expected", "expected_dwell", "actual", "actual_dwell", "watches", "dwell", "full_dwell")
SUMS_SHAPE = len(_SUM), LANES


@inner
def _user_statistics(pair: _Pair, watches: Array, impressions: Array, depths: Array, sums: Array, out: Array) -> None:
    """How the user has engaged with each subset of their history. A lift counts only watches that had an impression."""
    since = _compared_since(watches, depths[WATCHES], impressions, RECENT_IMPRESSIONS)
    topic, channel = np.int32(pair.tokens[FIRST_TAG]), np.int32(pair.tokens[CHANNEL])
    sums[:] = 0
    for entry in watches:
        subsets, compared = _subsets_of(entry, pair, topic, channel), np.float32(entry.ts >= since) * entry.watches
        full_dwell = math.log(np.float32(1 + entry.duration)) ** 2 if entry.duration > 0 else entry.dwell
        add_where(sums, _SUM.actual, subsets, compared)
        add_where(sums, _SUM.actual_dwell, subsets, compared * entry.dwell)
        add_where(sums, _SUM.watches, subsets, 1)
        add_where(sums, _SUM.dwell, subsets, entry.dwell)
        add_where(sums, _SUM.full_dwell, subsets, full_dwell)
    for entry in impressions:
        if entry.ts < since:
            break
        subsets = _subsets_of(entry, pair, topic, channel)
        add_where(sums, _SUM.shown, subsets, 1)
        add_where(sums, _SUM.expected, subsets, entry.watches)
        add_where(sums, _SUM.expected_dwell, subsets, entry.dwell)
    for subset, at in enumerate(_USER):
        total = sums[:, subset]
        actual = Engagement(total[_SUM.actual], total[_SUM.actual_dwell])
        expected = Engagement(total[_SUM.expected], total[_SUM.expected_dwell])
        out[at.impressions], out[at.watches] = total[_SUM.shown], total[_SUM.watches]
        out[at.watch_lift], out[at.dwell_lift] = counters.lifts(actual, expected, pair.baseline)
        out[at.dwell_per_watch] = total[_SUM.dwell] / total[_SUM.watches] if total[_SUM.watches] else np.nan
        out[at.completion] = (total[_SUM.dwell] + 10) / (total[_SUM.full_dwell] + 15)


COUNTERS = "item", "item_scene", "channel", "topic", "duration_scene"


@inner
def counter_keys(item: int, tokens: Array, duration: float, scene: int) -> tuple[int, ...]:
    """The key of each of COUNTERS. The keys are stored, so their salts must not change. 5 and 6 are taken too."""
    band = featurise.bucket(4, duration)
    duration_scene = mix(band, scene) if band or scene else mix(4, 0)  # mix(0, 0) is SITE.
    return item, mix(item, scene), mix(2, tokens[CHANNEL]), mix(3, tokens[FIRST_TAG]), duration_scene


_COUNTERS = declare_each(RANKER_NUMBERS, COUNTERS, "impressions", "watch_lift", "dwell_lift")


@inner
def _counters(pair: _Pair, table: counters.CounterArrays, out: Array) -> None:
    """How all users have engaged with this item, and with items like it."""
    for n, key in enumerate(counter_keys(pair.item, pair.tokens, pair.duration, pair.scene)):
        at = _COUNTERS[n]
        out[at.impressions], (out[at.watch_lift], out[at.dwell_lift]) = counters.read(table, key, pair.baseline)
