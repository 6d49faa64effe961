"""The ranker's features that come from the user's histories. ranker_features.py says how to add one."""

import math

import numpy as np

from nextwatch.core.jit import LANES, Array, Record, add_where, inner
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.stream.features import counters
from nextwatch.stream.features.counters import Engagement
from nextwatch.stream.features.featurise import FeatureState, loaded, seconds_between
from nextwatch.stream.features.offsets import declare, declare_each
from nextwatch.stream.features.pair import DAY, Pair
from nextwatch.stream.features.users import IMPRESSIONS, RECENT_IMPRESSIONS, WATCHES
from nextwatch.stream.schema import CHANNEL, FIRST_TAG

SESSION = 1800 * SECOND
NUMBERS: list[str] = []


@inner
def featurise(state: FeatureState, pair: Pair, out: Array) -> tuple[float, float]:
    """Returns the user's affinity for the item, and the attention that their earlier impressions of it got."""
    watches, impressions, depths = loaded(state, WATCHES), loaded(state, IMPRESSIONS), state.users.depths
    _repeats(pair, watches, impressions, out)
    _last_watch(pair, watches, impressions[:RECENT_IMPRESSIONS], out)
    _user_statistics(pair, watches, impressions[:RECENT_IMPRESSIONS], depths, state.sums, out)
    return _affinity(pair, watches, impressions, depths, out), out[_REPEATS.previous_attention]


_REPEATS = declare(
    NUMBERS,
    "previous_impressions",
    "previous_attention",
    "seconds_since_channel_watch",
    "seconds_since_item_impression",
)


@inner
def _repeats(pair: Pair, watches: Array, impressions: Array, out: Array) -> None:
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


_LAST_WATCH = declare(NUMBERS, "unwatched_run", "last_watch_same_topic", "last_watch_same_channel")


@inner
def _last_watch(pair: Pair, watches: Array, impressions: Array, out: Array) -> None:
    """The user's last watch: its likeness to this item, and how many watches were expected since."""
    if len(watches):
        last, topic, channel = watches[0], np.int32(pair.tokens[FIRST_TAG]), np.int32(pair.tokens[CHANNEL])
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
def _subsets_of(entry: Record, pair: Pair, topic: np.int32, channel: np.int32) -> int:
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
USER = declare_each(NUMBERS, _SUBSETS._fields, *_STATISTICS)
_SUM = declare([], "shown", "expected", "expected_dwell", "actual", "actual_dwell", "watches", "dwell", "full_dwell")
SUMS_SHAPE = len(_SUM), LANES


@inner
def _user_statistics(pair: Pair, watches: Array, impressions: Array, depths: Array, sums: Array, out: Array) -> None:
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
    for subset, at in enumerate(USER):
        total = sums[:, subset]
        actual = Engagement(total[_SUM.actual], total[_SUM.actual_dwell])
        expected = Engagement(total[_SUM.expected], total[_SUM.expected_dwell])
        out[at.impressions], out[at.watches] = total[_SUM.shown], total[_SUM.watches]
        out[at.watch_lift], out[at.dwell_lift] = counters.lifts(actual, expected, pair.baseline)
        out[at.dwell_per_watch] = total[_SUM.dwell] / total[_SUM.watches] if total[_SUM.watches] else np.nan
        out[at.completion] = (total[_SUM.dwell] + 10) / (total[_SUM.full_dwell] + 15)


_AFFINITY = declare(NUMBERS, "user_factor", "user_topic_factor", "user_channel_factor")
_USER_PRIOR, _TOPIC_PRIOR, _CHANNEL_PRIOR = 10.0, 1.5, 2.0  # A factor starts at 1, with the weight of so many watches.


@inner
def _affinity(pair: Pair, watches: Array, impressions: Array, depths: Array, out: Array) -> float:
    """The user's own part of the model in factors.py. Each factor explains what those before it have left over."""
    since = _compared_since(watches, depths[WATCHES], impressions, depths[IMPRESSIONS])
    actual, expected = _sums_by_likeness(pair, watches, since), _sums_by_likeness(pair, impressions, since)
    user = (actual[0] + _USER_PRIOR) / (expected[0] + _USER_PRIOR)
    topic = (actual[1] + _TOPIC_PRIOR) / (expected[1] * user + _TOPIC_PRIOR)
    channel = (actual[2] + _CHANNEL_PRIOR) / (expected[2] * user * topic + _CHANNEL_PRIOR)
    out[_AFFINITY.user_factor], out[_AFFINITY.user_topic_factor] = user, topic
    out[_AFFINITY.user_channel_factor] = channel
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
def _sums_by_likeness(pair: Pair, entries: Array, since: int) -> tuple[float, float, float]:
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
