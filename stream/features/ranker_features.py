"""The ranker's input, which describes a pair of a user and an item.

Its numbers come in groups: here, in history_features.py, in item_features.py and in outcomes.py. Each group is declared
above the function that computes it. To add a feature, add its name to a group and assign to it in that function.
A number that is not assigned is NaN, for "absent".
"""

from typing import NamedTuple

from nextwatch.core.jit import Array, inner
from nextwatch.core.rows import Rows
from nextwatch.core.settings import NO_TIME
from nextwatch.stream.features import counters, factors, featurise, history_features, item_features, outcomes
from nextwatch.stream.features.counters import Engagement
from nextwatch.stream.features.featurise import FeatureState
from nextwatch.stream.features.history_features import USER
from nextwatch.stream.features.item_features import COUNTED
from nextwatch.stream.features.offsets import declare, include
from nextwatch.stream.features.pair import DAY, Pair
from nextwatch.stream.schema import DURATION, LANGUAGE

RANKER_NUMBERS = [*featurise.SHARED_NUMBERS]
# The stream leaves these absent, and the model fills them in with `Towers.scores`.
TOWER_SCORES = declare(RANKER_NUMBERS, "tower_lift", "tower_history_match", "tower_last_watch_match")._fields


class Estimate(NamedTuple):
    """What the counters expect of an impression."""

    chance: float  # of a watch by an average user, in an average position
    dwell_per_watch: float
    affinity: float  # what this user's chance is multiplied by
    earlier_attention: float  # what the user's earlier impressions of the item got


@inner
def featurise_pair(
    state: FeatureState,
    user: int,
    item: int,
    events: Rows,
    i: int,
    ts: int,
    own_watch: float,
    keys: Array,
    values: Array,
) -> Estimate:
    """Fill one blank impression sample, for event `i` at time `ts`. Call `load_history` first.

    `user` and `item` are rows, or -1 if unknown. `own_watch` is as in `Pair`.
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
    language = keys[state.places.profile]
    pair = Pair(ts, event.item, tokens, numbers[DURATION], published, age, language, scene, own_watch, baseline)
    _context(pair, out)
    affinity, earlier_attention = history_features.featurise(state, pair, out[_HISTORY:])
    chance = item_features.featurise(state, item, pair, affinity, earlier_attention, out[_ITEM:])
    outcomes.featurise(state, user, pair, out[_OUTCOMES:])
    return Estimate(chance, _estimates(baseline, out), affinity, earlier_attention)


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
def _context(pair: Pair, out: Array) -> None:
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
    """The baseline times the item's lifts and the user's. Returns an average user's dwell per watch."""
    watches = baseline.watches * out[_ITEM + COUNTED.item.watch_lift]
    dwell = baseline.dwell * out[_ITEM + COUNTED.item.dwell_lift]
    out[_ESTIMATES.likely_watches] = watches * out[_HISTORY + USER.user.watch_lift]
    likely_dwell = dwell * out[_HISTORY + USER.user.dwell_lift]
    out[_ESTIMATES.likely_dwell_per_watch] = likely_dwell / out[_ESTIMATES.likely_watches]
    return dwell / watches  # type: ignore[no-any-return]


_HISTORY = include(RANKER_NUMBERS, history_features.NUMBERS)
_ITEM = include(RANKER_NUMBERS, item_features.NUMBERS)
_OUTCOMES = include(RANKER_NUMBERS, outcomes.NUMBERS)  # last, as the numbers of the actions follow it
