"""The ranker's features for each action among the objectives: how often this user takes it, and how often all users do.

They count an impression when its window closes. Until then, an impression of the same request could give it away.
"""

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, Record, inner
from nextwatch.core.keyed import find, touch
from nextwatch.stream.features import counters
from nextwatch.stream.features.counters import Engagement
from nextwatch.stream.features.featurise import FeatureState
from nextwatch.stream.features.offsets import declare
from nextwatch.stream.join.output import CORRECTED
from nextwatch.stream.schema import CHANNEL, FIRST_TAG

_NUMBERS = declare(
    [], "scene_rate", "item_lift", "channel_lift", "topic_lift", "user_count", "user_rate", "user_recent_rate"
)
WIDTH = len(_NUMBERS)
COUNTERS = 4  # for each action: the scene's, and those of `_counter_keys`
_PRIOR = Engagement(0.02, 0.02)  # An action's counters hold it in place of watches, and of dwell too.
_SHOWN, _TAKEN = range(2)  # A user has these two counts for each of _MEMORIES.
_MEMORIES = 1000.0, 10.0  # impressions
_PRIOR_IMPRESSIONS = 5.0  # A user's rate starts at the scene's, with this weight.


def action_numbers(actions: list[str]) -> list[str]:
    return [f"{action}.{name}" for action in actions for name in _NUMBERS._fields]


@inner
def _counter_keys(action: int, item: int, tokens: Array) -> tuple[int, int, int]:
    return mix(action, item), mix(mix(action, 2), tokens[CHANNEL]), mix(mix(action, 3), tokens[FIRST_TAG])


@inner
def _scene_key(action: int, scene: int) -> int:
    return mix(mix(action, 5), scene)


@inner
def count(state: FeatureState, output: Record, tokens: Array, now: int, shown: float) -> None:
    """Count a closed impression as `shown` impressions, or count the actions that a late correction adds."""
    late, user = output.kind == CORRECTED, find(state.users.keys, output.user) if len(state.action_keys) else -1
    new = output.acted & ~output.earlier_acted if late else output.acted
    for bit, action in enumerate(state.action_keys):
        taken, scene = new >> bit & 1, _scene_key(action, output.scene)
        actual = Engagement(1.0 * taken * output.damping, 1.0 * taken * output.damping)
        baseline = counters.average(state.counters, scene, _PRIOR)
        for key in (scene, *_counter_keys(action, output.item, tokens)):
            counters.count(state.counters, key, now, shown, actual, baseline)
        for n, memory in enumerate(_MEMORIES):
            if user >= 0:
                counts, decay = state.users.actions[user, 2 * n :], 1.0 if late else 1 - 1 / memory
                counts[_SHOWN, bit] = counts[_SHOWN, bit] * decay + (not late)
                counts[_TAKEN, bit] = counts[_TAKEN, bit] * decay + taken
    if user >= 0:
        touch(state.users.keys, user)


@inner
def featurise(state: FeatureState, user: int, item: int, tokens: Array, scene: int, numbers: Array) -> None:
    """Fill `numbers`, which has WIDTH for each action. `user` is a row, or -1."""
    for bit, action in enumerate(state.action_keys):
        out, baseline = numbers[bit * WIDTH :], counters.average(state.counters, _scene_key(action, scene), _PRIOR)
        out[_NUMBERS.scene_rate] = baseline.watches
        for n, key in enumerate(_counter_keys(action, item, tokens)):
            out[_NUMBERS.item_lift + n] = counters.read(state.counters, key, baseline)[1].watches
        out[_NUMBERS.user_count] = state.users.actions[user, _TAKEN, bit] if user >= 0 else np.float32(0)
        for n in range(len(_MEMORIES)):
            shown = state.users.actions[user, 2 * n + _SHOWN, bit] if user >= 0 else 0.0
            taken = state.users.actions[user, 2 * n + _TAKEN, bit] if user >= 0 else 0.0
            rate = (taken + _PRIOR_IMPRESSIONS * baseline.watches) / (shown + _PRIOR_IMPRESSIONS)
            out[_NUMBERS.user_rate + n] = rate / baseline.watches
