"""Event time. This is the one rule by which the pipeline, the partition merge and the file check tell time.

Any event may come from a device or a host whose clock is wrong, so time is decided by vote. A user has one vote for
each step of their own clock, a step being a tenth of the join's window. So a page of impressions is one vote.

`now` closes windows and ages the features. It moves up to any event that is at most a step ahead. Further than that
it moves only when most votes lie on one side of it: forwards once they have filled a window in both number and time,
and backwards, as far as the watermark, once they have in either. So `now` can be misled, but it is put right again.

An event is too late when it lies more than `join.lateness` before the `watermark`, by which the join lets go too.
That follows `now` while time passes with at least half the usual votes. After a sudden lull or a gap it waits, until
the usual traffic of several users has made up for that, or has outvoted the whole day before. Waiting costs disk.

The first events of all may be the wrong ones. So while the watermark is young, nothing is let go of, and a run of
older votes is accepted and begins time afresh.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.hashing import hash_text, mix
from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.settings import NO_TIME, SECOND, micros
from nextwatch.core.state import Stateful, record, stored
from nextwatch.stream.schema import ACCEPTED, DRAIN, EVENT, NO, TICK, TOO_LATE, UNSET, YES
from nextwatch.stream.settings import JoinSettings

STEPS_PER_WINDOW = 10
MIN_VOTES, MAX_VOTES = 3, 1000  # bounds on the votes that fill a window
USUAL_SHARE = 1 / 2  # of the usual votes, which the watermark needs
FIRST_VOTES = 30  # There is no watermark until so many votes, or a window of time, have agreed.
YOUNG = 200  # A watermark is young until MAX_VOTES have agreed, or so many over a window and a horizon.
SEVERAL = 4  # So many users must have seen the other side of a gap, if the stream has twice as many.
LONGEST_WAIT = 1_000_000  # votes
_DAY = 86400 * SECOND
_OPEN = -NO_TIME
_FAR_AHEAD = 300 * SECOND
_VOTERS = 1024  # A voter who is crowded out of this table gets a further vote, which does no harm.
TIMING = ("ts", "user", "kind", "fate", "catalogue", "forget", "available")  # what the clock reads of an event

_CLOCK = record(
    now=np.int64,
    heard=np.int64,  # `now` as the last event left it, before any ticks
    watermark=np.int64,
    earliest=np.int64,  # What lies before it has been too late, and stays so: its duplicates would not be known.
    last=np.int64,  # the timestamp of the last event
    lead=np.int64,  # by how many votes those ahead of `now` lead; negative if those behind it do
    lead_since=np.int64,  # the earliest timestamp among those votes
    lead_until=np.int64,  # how far the earliest of them reach with no gap of a window, which is where a jump goes
    lead_users=np.uint64,  # a bit for each of their users, by hash, which is enough to tell a few from many
    window_votes=np.float64,  # about the votes in the last window
    new_votes=np.int64,  # what has come since the watermark last moved
    new_time=np.int64,
    new_users=np.uint64,
    votes=np.float64,  # what had come in about a window and a horizon before that, which gives the usual rate
    time=np.float64,
    day_votes=np.float64,  # and in about a day
    day_time=np.float64,
    users=np.uint64,
    young=np.bool_,
)


class _Rules(NamedTuple):
    step: int
    window: int
    retention: int  # a window and a horizon
    lateness: int


class Clock(Stateful):
    """The event-time clock and the watermark of one stream, as the top of this file defines them."""

    _clock: Array = stored("state")
    _voters: Array = stored("voters")

    def __init__(self, settings: JoinSettings) -> None:
        window = micros(settings.window)
        step, retention = max(window // STEPS_PER_WINDOW, 1), window + micros(settings.horizon)
        self._rules = _Rules(step, window, retention, micros(settings.allowed_lateness))
        self._clock, self._voters = np.zeros(1, _CLOCK), np.zeros(_VOTERS, np.int64)
        for name in ("now", "heard", "watermark", "earliest", "last"):
            self._clock[name] = NO_TIME
        self._clock["young"] = True

    @property
    def now(self) -> int:
        return int(self._clock["now"][0])

    @property
    def watermark(self) -> int:
        return int(self._clock["watermark"][0])

    @property
    def step(self) -> int:
        return self._rules.step

    def stamp(self, events: Array) -> None:
        """Set each event's `now`, `watermark` and `steady`, and mark those that are too late."""
        _stamp(self._clock, self._voters, events, self._rules)

    def periods(self, events: Array) -> Array:
        """For those of these events that can be too late: by how many retentions they are not; negative if they are.

        A retention is a window and a horizon.
        """
        timed = np.empty(len(events), bool)
        _find_timed(events, timed)
        earliest = max(self._clock["earliest"][0], self.watermark - self._rules.lateness)
        periods: Array = (events["ts"][timed] - earliest) // self._rules.retention
        return periods


def timing_of(events: pl.DataFrame) -> Array:
    """EVENT records with only TIMING filled in, for a clock that runs before the events are encoded."""
    heads = np.zeros(len(events), EVENT)
    heads["ts"] = events["ts"].fill_null(NO_TIME)
    heads["kind"], heads["fate"], heads["catalogue"] = events["type"], events["_fate"], events["_catalogue"]
    if "user_id" in events.columns:
        heads["user"] = hash_text(events["user_id"])
    for flag in {"forget", "available"}.intersection(events.columns):
        heads[flag] = (events[flag].cast(pl.UInt8) + NO).fill_null(UNSET)
    return heads


@kernel
def _stamp(clocks: Array, voters: Array, events: Array, rules: _Rules) -> None:
    clock = clocks[0]
    for event in events:
        if event.kind == TICK:
            if clock.now != NO_TIME:
                clock.now = min(clock.now + event.ts, clock.heard + rules.window)
        elif event.catalogue and event.ts == NO_TIME:
            event.ts = clock.now
        elif _tells_time(event):
            # Moving only when the timestamp changes makes the order of events within an instant irrelevant.
            if event.ts != clock.last:
                _move(clock, event.ts, rules)
                _move_watermark(clock, event.ts, rules)
                clock.last = event.ts
            _vote(clock, voters, event, rules)
            earliest = max(clock.earliest, clock.watermark - rules.lateness)
            clock.earliest = clock.earliest if clock.young else earliest
            if event.ts < earliest and not (clock.young and clock.lead <= -MIN_VOTES):
                event.fate = TOO_LATE
        event.now, event.steady = clock.now, clock.lead <= 0
        event.watermark = NO_TIME if clock.young else clock.watermark


@kernel
def _find_timed(events: Array, timed: Array) -> None:
    for i, event in enumerate(events):
        timed[i] = _tells_time(event)


@inner
def _tells_time(event: Record) -> bool:
    """Catalogues, forgets and withdrawals often travel apart from the traffic. They have no say and are never late."""
    apart = event.catalogue or event.forget == YES or event.available == NO
    return bool(event.fate == ACCEPTED and event.kind != DRAIN and not apart)


@inner
def _vote(clock: Record, voters: Array, event: Record, rules: _Rules) -> None:
    ts, voter = event.ts, mix(event.user, event.ts // rules.step)
    ahead, behind = ts > clock.now + rules.step, ts < clock.now - rules.step
    if voters[voter % _VOTERS] == voter or (behind and ts < clock.watermark and not clock.young):
        return
    voters[voter % _VOTERS], user = voter, np.uint64(1) << np.uint64(event.user & 63)
    if not (ahead or behind):
        clock.window_votes += 1
        clock.new_votes += 1
        clock.new_users |= user
        clock.lead -= np.sign(clock.lead)
        return
    if not clock.lead:
        clock.lead_since, clock.lead_until, clock.lead_users = ts, ts, user
    elif ahead == (clock.lead > 0):
        clock.lead_since, clock.lead_users = min(clock.lead_since, ts), clock.lead_users | user
        if ts < clock.lead_until - rules.window or clock.lead_until < ts <= clock.lead_until + rules.window:
            clock.lead_until = ts
    clock.lead = min(max(clock.lead + (1 if ahead else -1), -MAX_VOTES), MAX_VOTES)


@inner
def _move(clock: Record, ts: int, rules: _Rules) -> None:
    many = abs(clock.lead) >= min(max(clock.window_votes, MIN_VOTES), MAX_VOTES)
    lasting = abs(clock.lead) >= MIN_VOTES and ts - clock.lead_since >= rules.window
    if clock.now == NO_TIME:
        clock.now = ts
    elif clock.lead > 0 and many and lasting:
        if clock.lead_since <= clock.now + rules.retention or _are_several(clock.lead_users, clock):
            _jump(clock, min(ts, clock.lead_until), rules)
    elif clock.lead < 0 and (many or lasting):
        _go_back(clock, max(ts, clock.last), rules)
    if ts <= clock.now + rules.step:
        _advance(clock, ts, rules)
    clock.heard = max(clock.heard, min(clock.now, ts))


@inner
def _advance(clock: Record, target: int, rules: _Rules) -> None:
    if target > clock.now:
        clock.window_votes *= math.exp((clock.now - target) / rules.window)
        clock.new_time += min(target - clock.now, rules.window)  # Nobody saw the time pass within a gap.
        clock.now = target


@inner
def _jump(clock: Record, target: int, rules: _Rules) -> None:
    _advance(clock, target, rules)
    clock.new_votes, clock.new_users = clock.new_votes + clock.lead, clock.new_users | clock.lead_users
    clock.lead = np.int64(clock.last > clock.now + rules.step)  # In a sparse stream, the next jump is under way.
    clock.lead_since, clock.lead_until, clock.lead_users = clock.last, clock.last, 0


@inner
def _go_back(clock: Record, target: int, rules: _Rules) -> None:
    if target < clock.now - rules.step and (target >= clock.watermark or clock.young):
        clock.watermark = clock.watermark if target >= clock.watermark else NO_TIME
        clock.now = clock.heard = target
        clock.window_votes, clock.lead = -clock.lead, 0
        clock.new_votes = clock.new_time = clock.new_users = 0


@inner
def _move_watermark(clock: Record, ts: int, rules: _Rules) -> None:
    if ts < clock.now - rules.step or not clock.new_votes:
        return
    distance = clock.now - clock.watermark
    has_gap = distance > clock.new_time + rules.window
    if clock.watermark == NO_TIME:
        if clock.new_votes >= FIRST_VOTES or (clock.new_votes >= MIN_VOTES and clock.new_time >= rules.window):
            _confirm(clock, True, rules)
    elif not has_gap or _are_several(clock.new_users, clock):
        is_usual = clock.new_votes * clock.time >= USUAL_SHARE * clock.votes * clock.new_time
        outvotes = clock.new_votes > min(clock.day_votes, LONGEST_WAIT)
        if is_usual and clock.new_time >= min(USUAL_SHARE * distance, rules.retention):
            _confirm(clock, False, rules)
        elif outvotes and clock.new_time >= min(clock.day_time, rules.retention):
            _confirm(clock, has_gap and clock.young, rules)


@inner
def _confirm(clock: Record, afresh: bool, rules: _Rules) -> None:
    """Move the watermark up to `now`. `afresh` forgets what has supported it so far."""
    fade = 0.0 if afresh else math.exp(-clock.new_time / rules.retention)
    day_fade = 0.0 if afresh else math.exp(-clock.new_time / _DAY)
    clock.votes, clock.time = clock.votes * fade + clock.new_votes, clock.time * fade + clock.new_time
    clock.day_votes = clock.day_votes * day_fade + clock.new_votes
    clock.day_time = clock.day_time * day_fade + clock.new_time
    clock.young &= clock.day_votes < (YOUNG if clock.day_time >= min(rules.retention, _DAY / 2) else MAX_VOTES)
    clock.watermark, clock.users = clock.now, clock.users | clock.new_users
    clock.new_votes = clock.new_time = clock.new_users = 0


@inner
def _are_several(users: np.uint64, clock: Record) -> bool:
    return _count_bits(users) >= min(SEVERAL, _count_bits(clock.users) // 2)


@inner
def _count_bits(bits: np.uint64) -> int:
    count = 0
    while bits:
        count, bits = count + 1, bits & (bits - np.uint64(1))
    return count


@inner
def arrival(event: Record) -> int:
    """The `arrived` of an entry that `event` adds to a queue. While a jump is being voted on, it is left open."""
    return event.now if event.steady else _OPEN


@inner
def date_arrivals(entries: Array, event: Record) -> None:
    """Fill in the arrivals that were left open, or that the clock has gone back on. They are the last of a queue.

    No entry is dated after `now`, so one with a wrong clock holds up none behind it.
    """
    start = len(entries)
    while start and event.steady and entries[start - 1].arrived > event.now:
        start -= 1
    for n in range(start, len(entries)):
        entries[n].arrived = min(max(entries[n].ts, entries[n - 1].arrived if n else NO_TIME), event.now)


@inner
def waiting_since(entry: Record, event: Record) -> int:
    return entry.arrived if entry.arrived <= event.now else entry.ts  # type: ignore[no-any-return]


@inner
def supersedes(event: Record, updated: int) -> bool:
    """Whether `event` replaces what was said at the time `updated`, which a wrong clock may have put in the future."""
    return bool(event.ts >= updated or (not event.catalogue and is_far_ahead(updated, event.now)))


@inner
def is_far_ahead(ts: int, now: int) -> bool:
    return now != NO_TIME and ts > now + _FAR_AHEAD
