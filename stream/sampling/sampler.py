"""Decides which samples are trained on, and with what weight. A draw is a hash of the seed and the sample."""

import math
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import draw
from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.keyed import KeyedTable, Keys, claim, find, release
from nextwatch.core.settings import NO_TIME, micros
from nextwatch.core.state import Scope, Stateful, record, stored
from nextwatch.stream.join.output import CLOSED, CORRECTED, FORGOTTEN, PLAYED, REWEIGHTED, SHOWN
from nextwatch.stream.settings import StreamSettings

AUDIT_SHARE = 0.1  # Every impression reaches the calibration with at least this chance, whatever the samplers do.
MIN_CHANCE = 0.001  # bounds the weights
OVER_BUDGET = 0.25  # scales the chance of a user who has had all the negatives that alpha allows
NORMAL_ACTIVITY = 200  # Nobody is abnormal with fewer samples than this in one user window.
_RANKER, _RETRIEVAL = range(2)

_USER = record(
    opened=(np.int64, 2),  # for each model, the start of this user's window, over which `seen` counts
    seen=(np.int32, 2),
    taken=np.int32,  # the ranker's samples in its window
    decayed=np.int64,  # the time up to which the next three have faded
    shown=np.float32,
    watched=np.float32,
    spent=np.float32,
    has_watched=np.bool_,
)
# Totals of the whole stream. Samples of one instant gather apart, so that their order does not matter.
_TOTALS = record(instant=np.int64, gathered=np.int64, settled=(np.float64, 4), gathering=(np.float64, 4))
_POSITIVES, _NEGATIVES, _ACTIVITY, _USERS = range(4)


class _Rules(NamedTuple):
    seed: int
    negative_ratio: float
    alpha: float
    beta: float
    cap: float
    window: int
    abnormal: float


class Sampler(Stateful):
    _users: KeyedTable = stored("users", Scope.USER)
    _totals: Array = stored("totals", Scope.LOCAL)

    def __init__(self, settings: StreamSettings, budget: int) -> None:
        sampling = settings.sampling
        self._rules = _Rules(
            settings.seed,
            float(sampling.negative_ratio),
            float(sampling.user_negative_ratio),
            0.0 if sampling.watching_users_only else float(sampling.idle_user_keep),
            float(sampling.max_per_user or math.inf),
            micros(sampling.user_window),
            float(sampling.abnormal_activity),
        )
        self._users = KeyedTable(budget, user=np.zeros(0, _USER))
        self._totals = np.zeros(2, _TOTALS)
        self._totals["settled"][:, _POSITIVES] = 10  # A head start: nothing is dropped before the rate is known.

    def weigh(self, outputs: Array, events: Array) -> None:
        """Fill in `weight`, `audit` and `damping`."""
        self._users.reserve(len(outputs))
        _weigh(self._users.keys, self._users["user"], self._totals, outputs, events, self._rules)


@kernel
def _weigh(keys: Keys, users: Array, totals: Array, outputs: Array, events: Array, rules: _Rules) -> None:
    for output in outputs:
        if output.kind == FORGOTTEN:
            _forget(keys, users, output.user)
        if output.kind not in (SHOWN, PLAYED, REWEIGHTED, CLOSED, CORRECTED):
            continue
        row, new = claim(keys, output.user)
        user = users[row]
        if new:
            _clear(user)
        _fade(user, output.ts, rules.window)
        if output.kind == SHOWN:
            user.shown += 1
            user.watched += output.watched
        if output.kind in (SHOWN, CORRECTED):  # Popularity and counters are kept from bots too.
            output.damping = _damping(user.seen[_RANKER], totals[_RANKER], rules)
        elif output.kind == CLOSED:
            _weigh_impression(output, user, totals[_RANKER], rules)
        else:
            _weigh_watch(output, user, totals[_RETRIEVAL], events[output.event].ts, rules)


@inner
def _forget(keys: Keys, users: Array, key: int) -> None:
    row = find(keys, key)
    if row >= 0:
        _clear(users[row])
        release(keys, row)


@inner
def _clear(user: Record) -> None:
    user.opened[:], user.seen[:], user.decayed, user.has_watched = NO_TIME, 0, NO_TIME, False
    user.taken = user.shown = user.watched = user.spent = 0


@inner
def _fade(user: Record, ts: int, window: int) -> None:
    if ts > user.decayed:
        fade = math.exp((user.decayed - ts) / window)
        user.decayed, user.shown, user.watched, user.spent = (
            ts,
            user.shown * fade,
            user.watched * fade,
            user.spent * fade,
        )


@inner
def _weigh_impression(output: Record, user: Record, totals: Record, rules: _Rules) -> None:
    _count_activity(user, _RANKER, output.ts, totals, rules)
    output.damping = _damping(user.seen[_RANKER], totals, rules)
    chance = 1.0 if output.watched else _user_chance(user, rules)
    if user.taken >= rules.cap:
        chance = 0.0
    totals.gathering[_POSITIVES if output.watched else _NEGATIVES] += 0 if output.unheard else chance
    if not output.watched:
        wanted = rules.negative_ratio * (totals.settled[_POSITIVES] + 0.1)
        chance *= min(max(wanted / (totals.settled[_NEGATIVES] + 1e-9), MIN_CHANCE), 1.0)
        user.spent += chance
    lot, audited = draw(rules.seed, output.identity), max(chance, AUDIT_SHARE)
    output.weight = 1 / chance if lot < chance else 0
    output.audit = 1 / audited if lot < audited else 0
    user.taken += lot < chance


@inner
def _user_chance(user: Record, rules: _Rules) -> float:
    """The chance for a negative. The counts include impressions whose windows are still open."""
    if not user.has_watched:
        return rules.beta
    budget = rules.alpha * max(user.watched, 1.0)
    chance = min(budget / max(user.shown - user.watched, 1.0), 1.0)
    return max(chance * (OVER_BUDGET if user.spent >= budget else 1.0), MIN_CHANCE)


@inner
def _weigh_watch(output: Record, user: Record, totals: Record, ts: int, rules: _Rules) -> None:
    if output.kind == PLAYED:
        _count_activity(user, _RETRIEVAL, ts, totals, rules)
        user.has_watched = True
        user.watched += output.sample != 0 and not output.earlier_watched
    output.damping = _damping(user.seen[_RETRIEVAL], totals, rules)
    output.weight = output.audit = user.seen[_RETRIEVAL] <= rules.cap


@inner
def _count_activity(user: Record, model: int, ts: int, totals: Record, rules: _Rules) -> None:
    _fold_instant(totals, ts)
    if not -2 * rules.window < ts - user.opened[model] < rules.window:  # A window opened by a wrong clock ends too.
        user.opened[model], user.seen[model] = ts, 0
        user.taken *= model != _RANKER
    user.seen[model] += 1
    totals.gathering[_USERS] += user.seen[model] == 1
    totals.gathering[_ACTIVITY] += _damping(user.seen[model], totals, rules) == 1


@inner
def _damping(seen: int, totals: Record, rules: _Rules) -> float:
    """Past the limit, each further sample counts so much less that all of them add up to twice the limit."""
    usual = totals.settled[_ACTIVITY] / (totals.settled[_USERS] + rules.abnormal)
    limit = max(NORMAL_ACTIVITY, rules.abnormal * usual)
    return min(limit / max(seen, 1), 1.0) ** 2


@inner
def _fold_instant(totals: Record, instant: int) -> None:
    """Fold in the previous instant. The watch rate forgets within some hundred positives, activity far slower."""
    if instant != totals.instant or totals.gathered >= 4096:
        rate_fade = math.exp(-totals.gathering[_POSITIVES] / 300 - totals.gathered / 50_000)
        activity_fade = math.exp(-totals.gathering[_USERS] / 1_000_000)
        for i in range(4):
            fade = rate_fade if i < _ACTIVITY else activity_fade
            totals.settled[i] = totals.settled[i] * fade + totals.gathering[i]
            totals.gathering[i] = 0
        totals.instant, totals.gathered = instant, 0
    totals.gathered += 1
