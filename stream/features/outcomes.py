"""The ranker's features for each outcome of an impression: a watch, its dwell, and each action among the objectives.

Most users have too few impressions to tell how often they watch, or like. But the items that they were shown tell
something: how well those do, and how keen the rest of their audience is.

All count an impression when its window closes. Until then, another impression of its request could give it away.
"""

import math

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, Record, inner
from nextwatch.core.keyed import find, touch
from nextwatch.stream.features import counters
from nextwatch.stream.features.counters import Engagement
from nextwatch.stream.features.featurise import FeatureState
from nextwatch.stream.features.offsets import declare, declare_each
from nextwatch.stream.features.pair import Pair
from nextwatch.stream.features.users import OUTCOME_SUMS
from nextwatch.stream.join.output import CORRECTED
from nextwatch.stream.schema import CHANNEL, FIRST_TAG

NUMBERS: list[str] = []
_WATCH, _DWELL, _FIRST_ACTION = range(3)  # the columns of a user's sums
_SUM = declare([], *OUTCOME_SUMS)
_SHOWN = "shown_item_lift", "shown_audience_lift"
_OF_WATCHES = declare_each(NUMBERS, ("watch", "dwell"), *_SHOWN)
_ACTIONS_START = len(NUMBERS)
_OF_ACTION = declare(
    [], *_SHOWN, "item_lift", "channel_lift", "topic_lift", "scene_rate", "user_count", "user_lift", "user_recent_lift"
)
COUNTERS, ACTION_COUNTERS = 2, 5  # that an impression is counted in: in any case, and for each action

_ACTION_PRIOR = Engagement(0.02, 0.02)  # An action's counters hold it in place of watches, and of dwell too.
_AVERAGE = Engagement(1.0, 1.0)
_MEMORY, _RECENT_MEMORY = 1000, 10  # of a user's sums, in impressions
_PRIOR_IMPRESSIONS = 5  # A user's lift starts at 1, with this weight.


def action_numbers(actions: list[str]) -> list[str]:
    return [f"{action}.{name}" for action in actions for name in _OF_ACTION._fields]


@inner
def _counter_keys(action: int, item: int, tokens: Array) -> tuple[int, int, int]:
    return mix(action, item), mix(mix(action, 2), tokens[CHANNEL]), mix(mix(action, 3), tokens[FIRST_TAG])


@inner
def _scene_key(action: int, scene: int) -> int:
    return mix(mix(action, 5), scene)


@inner
def count(state: FeatureState, output: Record, tokens: Array, actual: Engagement, usual: Engagement, now: int) -> None:
    """Count a closed impression, or what a late correction adds. Call it before the item's own counter has it.

    `usual` is the engagement of an average item in this position.
    """
    late, user, table = output.kind == CORRECTED, find(state.users.keys, output.user), state.counters
    lifts = counters.read(table, output.item, usual)[1]
    _count_for_user(state, output, user, _WATCH, 1, actual.watches, usual.watches, lifts.watches, now)
    _count_for_user(state, output, user, _DWELL, 2, actual.dwell, usual.dwell, lifts.dwell, now)
    new = output.acted & ~output.earlier_acted if late else output.acted
    for bit, action in enumerate(state.action_keys):
        taken, scene = 1.0 * (new >> bit & 1) * output.damping, _scene_key(action, output.scene)
        rate, keys = counters.average(table, scene, _ACTION_PRIOR), _counter_keys(action, output.item, tokens)
        lift = counters.read(table, keys[0], rate)[1].watches
        _count_for_user(state, output, user, _FIRST_ACTION + bit, action, taken, rate.watches, lift, now)
        for key in (scene, keys[0], keys[1], keys[2]):
            counters.count(table, key, now, 1.0 * output.damping * (not late), Engagement(taken, taken), rate)
    if user >= 0:
        touch(state.users.keys, user)


@inner
def _count_for_user(
    state: FeatureState,
    output: Record,
    user: int,
    column: int,
    salt: int,
    actual: float,
    usual: float,
    lift: float,
    now: int,
) -> None:
    """Add one outcome to the user's sums, and the user to the item's audience. `lift` is the item's."""
    if user < 0:
        return
    sums = state.users.outcomes[user, :, column]
    if output.kind != CORRECTED:
        shown, audience = 1.0 * output.damping, mix(mix(salt, 7), output.item)
        # The root keeps one very keen user from standing for a whole audience.
        keenness = shown * math.sqrt(_user_lift(state, user, column, _SUM.actual, usual))
        for n in range(len(sums)):
            sums[n] *= 1 - 1 / (_RECENT_MEMORY if n in (_SUM.recent_actual, _SUM.recent_expected) else _MEMORY)
        sums[_SUM.impressions] += 1
        sums[_SUM.item_lifts] += math.log(lift)
        sums[_SUM.audience_lifts] += math.log(counters.read(state.counters, audience, _AVERAGE)[1].watches)
        sums[_SUM.expected] += shown * usual * lift
        sums[_SUM.recent_expected] += shown * usual * lift
        counters.count(state.counters, audience, now, shown, Engagement(keenness, keenness), _AVERAGE)
    sums[_SUM.actual] += actual
    sums[_SUM.recent_actual] += actual


@inner
def _user_lift(state: FeatureState, user: int, column: int, actual: int, usual: float) -> float:
    """One of the user's sums of what happened, over the next one, which is of what was expected."""
    prior = _PRIOR_IMPRESSIONS * usual
    return (_sum(state, user, column, actual) + prior) / (_sum(state, user, column, actual + 1) + prior)


@inner
def featurise(state: FeatureState, user: int, pair: Pair, out: Array) -> None:
    """`user` is a row, or -1. `out` has NUMBERS, and then the `action_numbers`."""
    for column, at in enumerate(_OF_WATCHES):
        out[at.shown_item_lift], out[at.shown_audience_lift] = _shown_lifts(state, user, column)
    for bit, action in enumerate(state.action_keys):
        numbers, column = out[_ACTIONS_START + bit * len(_OF_ACTION) :], _FIRST_ACTION + bit
        numbers[_OF_ACTION.shown_item_lift], numbers[_OF_ACTION.shown_audience_lift] = _shown_lifts(state, user, column)
        rate = counters.average(state.counters, _scene_key(action, pair.scene), _ACTION_PRIOR)
        for n, key in enumerate(_counter_keys(action, pair.item, pair.tokens)):
            numbers[_OF_ACTION.item_lift + n] = counters.read(state.counters, key, rate)[1].watches
        numbers[_OF_ACTION.scene_rate] = rate.watches
        numbers[_OF_ACTION.user_count] = _sum(state, user, column, _SUM.actual)
        numbers[_OF_ACTION.user_lift] = _user_lift(state, user, column, _SUM.actual, rate.watches)
        numbers[_OF_ACTION.user_recent_lift] = _user_lift(state, user, column, _SUM.recent_actual, rate.watches)


@inner
def _sum(state: FeatureState, user: int, column: int, which: int) -> float:
    return state.users.outcomes[user, which, column] if user >= 0 else 0.0


@inner
def _shown_lifts(state: FeatureState, user: int, column: int) -> tuple[float, float]:
    """The geometric means, over what the user was shown, of the item's lift and of its audience's. Both start at 1."""
    impressions = _sum(state, user, column, _SUM.impressions) + 1
    items, audiences = _sum(state, user, column, _SUM.item_lifts), _sum(state, user, column, _SUM.audience_lifts)
    return math.exp(items / impressions), math.exp(audiences / impressions)
