"""Negative downsampling, and the limits on what a single user can contribute to training."""

import math
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import draw, mix
from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.keyed import KeyedTable, Keys, claim, release
from nextwatch.core.settings import NO_TIME, SECOND, micros
from nextwatch.core.state import Scope, Stateful, record, stored
from nextwatch.stream.join.output import CLOSED, CORRECTED, FORGOTTEN, PLAYED, REWEIGHTED, SHOWN
from nextwatch.stream.settings import StreamSettings

AUDIT_SHARE = 0.1  # Every impression reaches the calibration with at least this chance, whatever the samplers do.
MIN_CHANCE = 0.001  # bounds the weights
OVER_BUDGET = 0.25  # scales the chance of a user who has had all the negatives of `user_negative_ratio`
NORMAL_ACTIVITY = 200  # Nobody is abnormal with fewer samples than this in one user window.
BUSY = 200  # watches a second of stream time. Beyond that, new samples teach more than further work on each would.
BUSY_MEMORY = 65536  # the watches over which that rate is taken
NEGATIVE_RATIO, BUSY_NEGATIVE_RATIO = 8.0, 1.0  # unless it is set
_RANKER, _RETRIEVAL, _COMING = range(3)  # The last is for the watches that the ranker gets once their windows close.

_USER = record(
    opened=(np.int64, 2),  # for each model, the start of this user's window, over which `seen` counts
    seen=(np.int32, 2),
    taken=np.int32,  # the ranker's samples in its window
    decayed=np.int64,  # the time up to which the next three have decayed
    shown=np.float32,
    watched=np.float32,
    spent=np.float32,  # the expected number of this user's negatives that have been kept
    has_watched=np.bool_,
)
# Totals of the whole stream. Decisions use only those of `past` instants, so the order within one does not matter.
_TOTALS = record(instant=np.int64, current_size=np.int64, past=(np.float64, 4), current=(np.float64, 4))
_RATE = record(
    watched_at=np.int64,  # the clock at the latest watch
    watches=np.float64,  # the recent ones, and the seconds that they took to come
    seconds=np.float64,
)
_POSITIVES, _NEGATIVES, _ACTIVITY, _USERS = range(4)


class _Rules(NamedTuple):
    seed: int
    negative_ratio: float
    adapts: bool  # whether a busy stream gives fewer negatives
    thins: bool  # and fewer requests
    user_negative_ratio: float
    idle_user_keep: float
    max_per_user: float
    window: int
    abnormal_activity: float


class Sampler(Stateful):
    """Decides which samples are trained on, and gives each the inverse of its probability as its weight.

    It also damps the samples of abnormally active users, such as bots. Its state is a row for each user, and running
    totals for each of the two models. A random draw is a hash of the seed and the sample, so a replay repeats it.
    """

    _users: KeyedTable = stored("users", Scope.USER)
    _totals: Array = stored("totals", Scope.LOCAL)
    _rates: Array = stored("rates", Scope.LOCAL)

    def __init__(self, settings: StreamSettings, budget: int, thins: bool) -> None:
        sampling = settings.sampling
        self._rules = _Rules(
            settings.seed,
            float(sampling.negative_ratio or NEGATIVE_RATIO),
            sampling.negative_ratio is None,
            sampling.negative_ratio is None and thins,
            float(sampling.user_negative_ratio),
            0.0 if sampling.watching_users_only else float(sampling.idle_user_keep),
            float(sampling.max_per_user or math.inf),
            micros(sampling.user_window),
            float(sampling.abnormal_activity),
        )
        self._users = KeyedTable(budget, user=np.zeros(0, _USER))
        self._totals, self._rates = np.zeros(2, _TOTALS), np.zeros(3, _RATE)
        self._totals["past"][:, _POSITIVES] = 10  # A head start: nothing is dropped before the rate is known.

    def weigh(self, outputs: Array, events: Array) -> None:
        """Fill in the last fields of the join's outputs. `events` are the heads of their events."""
        self._users.reserve(len(outputs))
        _weigh(self._users.keys, self._users["user"], self._totals, self._rates, outputs, events, self._rules)


@inner
def action_factor(action_weight: float) -> float:
    """What a watch's emphasis is multiplied by. An `action_weight` of -1 means that none of its actions has one."""
    return 1.0 if action_weight < 0 else action_weight


@kernel
def _weigh(keys: Keys, users: Array, totals: Array, rates: Array, outputs: Array, events: Array, rules: _Rules) -> None:
    for output in outputs:
        forgotten = release(keys, output.user) if output.kind == FORGOTTEN else -1
        if forgotten >= 0:
            _clear(users[forgotten])
        if output.kind not in (SHOWN, PLAYED, REWEIGHTED, CLOSED, CORRECTED):
            continue
        row, new = claim(keys, output.user)
        user, event = users[row], events[output.event]
        if new:
            _clear(user)
        _decay(user, output.ts, rules.window)
        if output.kind == SHOWN:
            user.shown += 1
            user.watched += output.watched
            output.thinning = 1 - _needed_share(rates[_COMING]) if rules.thins else 0
            output.thinned = draw(rules.seed, mix(output.user, output.ts)) < output.thinning
        if output.kind in (SHOWN, CORRECTED):  # Popularity and counters must be protected from bots too.
            output.damping = _damping(user.seen[_RANKER], totals[_RANKER], rules)
        elif output.kind == CLOSED:
            if output.watched:
                _count_watch(rates[_RANKER], event.now)
            output.busy = _needed_share(rates[_RANKER]) < 1
            _weigh_impression(output, user, totals[_RANKER], rules)
        else:
            if output.kind == PLAYED:
                _count_watch(rates[_RETRIEVAL], event.now)
                if output.sample:
                    _count_watch(rates[_COMING], event.now)
            output.busy = _needed_share(rates[_RETRIEVAL]) < 1
            _weigh_watch(output, user, totals[_RETRIEVAL], event, rules)


@inner
def _clear(user: Record) -> None:
    user.opened[:], user.seen[:], user.decayed, user.has_watched = NO_TIME, 0, NO_TIME, False
    user.taken = user.shown = user.watched = user.spent = 0


@inner
def _decay(user: Record, ts: int, window: int) -> None:
    if ts > user.decayed:
        decay = math.exp((user.decayed - ts) / window)
        user.shown, user.watched, user.spent = user.shown * decay, user.watched * decay, user.spent * decay
        user.decayed = ts


@inner
def _weigh_impression(output: Record, user: Record, totals: Record, rules: _Rules) -> None:
    _count_activity(user, _RANKER, output.ts, totals, rules)
    output.damping = _damping(user.seen[_RANKER], totals, rules)
    positive = output.watched or output.acted != 0
    chance = 1.0 if positive else _user_chance(user, rules)
    if user.taken >= rules.max_per_user:
        chance = 0.0
    totals.current[_POSITIVES if positive else _NEGATIVES] += 0 if output.unheard else chance
    if not positive:
        ratio = BUSY_NEGATIVE_RATIO if output.busy and rules.adapts else rules.negative_ratio
        wanted = ratio * (totals.past[_POSITIVES] + 0.1)
        chance *= min(max(wanted / (totals.past[_NEGATIVES] + 1e-9), MIN_CHANCE), 1.0)
        user.spent += chance
    random, audited = draw(rules.seed, output.identity), max(chance, AUDIT_SHARE)
    output.weight = 1 / chance if random < chance else 0
    output.audit = 1 / audited if random < audited else 0
    user.taken += random < chance


@inner
def _user_chance(user: Record, rules: _Rules) -> float:
    """The probability of keeping a negative. The counts include impressions whose windows are still open."""
    if not user.has_watched:
        return rules.idle_user_keep
    budget = rules.user_negative_ratio * max(user.watched, 1.0)
    chance = min(budget / max(user.shown - user.watched, 1.0), 1.0)
    return max(chance * (OVER_BUDGET if user.spent >= budget else 1.0), MIN_CHANCE)


@inner
def _weigh_watch(output: Record, user: Record, totals: Record, event: Record, rules: _Rules) -> None:
    if output.kind == PLAYED:
        _count_activity(user, _RETRIEVAL, event.ts, totals, rules)
        user.has_watched = True
        user.watched += output.sample != 0 and not output.earlier_watched
    output.damping = _damping(user.seen[_RETRIEVAL], totals, rules)
    output.weight = output.audit = user.seen[_RETRIEVAL] <= rules.max_per_user


@inner
def _count_watch(rate: Record, now: int) -> None:
    elapsed = min(max(now - rate.watched_at, 0) / SECOND, 86400) if rate.watches else 0
    rate.watches += 1 - rate.watches / BUSY_MEMORY
    rate.seconds += elapsed - rate.seconds / BUSY_MEMORY
    rate.watched_at = now


@inner
def _needed_share(rate: Record) -> float:
    """The share of the watches that comes to BUSY a second. A young model needs all, however fast they come."""
    if rate.watches < BUSY_MEMORY / 2:
        return 1.0
    return min(max(BUSY * rate.seconds / rate.watches, AUDIT_SHARE), 1.0)


@inner
def _count_activity(user: Record, model: int, ts: int, totals: Record, rules: _Rules) -> None:
    _advance_totals(totals, ts)
    if not -2 * rules.window < ts - user.opened[model] < rules.window:  # A window opened by a wrong clock ends too.
        user.opened[model], user.seen[model] = ts, 0
        user.taken *= model != _RANKER
    user.seen[model] += 1
    totals.current[_USERS] += user.seen[model] == 1
    totals.current[_ACTIVITY] += _damping(user.seen[model], totals, rules) == 1


@inner
def _damping(seen: int, totals: Record, rules: _Rules) -> float:
    """A factor for the user's `seen`-th sample: 1 up to a limit, then falling so that all sum to twice the limit."""
    average = totals.past[_ACTIVITY] / (totals.past[_USERS] + rules.abnormal_activity)
    limit = max(NORMAL_ACTIVITY, rules.abnormal_activity * average)
    return min(limit / max(seen, 1), 1.0) ** 2


@inner
def _advance_totals(totals: Record, instant: int) -> None:
    """Add the last instant to the past totals. The watch rate decays within some hundred positives, activity slowly."""
    if instant != totals.instant or totals.current_size >= 4096:
        rate_decay = math.exp(-totals.current[_POSITIVES] / 300 - totals.current_size / 50_000)
        activity_decay = math.exp(-totals.current[_USERS] / 1_000_000)
        for i in range(4):
            decay = rate_decay if i < _ACTIVITY else activity_decay
            totals.past[i] = totals.past[i] * decay + totals.current[i]
            totals.current[i] = 0
        totals.instant, totals.current_size = instant, 0
    totals.current_size += 1
