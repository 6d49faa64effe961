"""Event time. This is the one rule by which the pipeline, the partition merge and the file check tell time.

Any event may come from a device or a host whose clock is wrong, so time is decided by vote. A user has one vote for
each step of their own clock, a step being a tenth of the join's window: a page of impressions is one vote.

`now` closes windows and ages the features. It moves up to any event that is at most a step ahead. Further than that
it moves only when most votes lie on one side of it: forwards once they have filled a window, in both number and time,
and backwards once they have in either. So `now` can be misled, but it is put right again.

The `watermark` never goes back. An event is too late, and dedup and the join let go of it, when it lies a window and
a horizon before the watermark. The watermark follows `now` once the time between them has been seen to pass with a
third of the usual votes. After a gap or in a lull it therefore waits, until traffic has made up for that or has become
the majority of the recent events. Waiting costs only memory.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.hashing import hash_text, mix
from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.settings import NO_TIME, SECOND, micros
from nextwatch.core.state import Stateful, record, stored
from nextwatch.stream.schema import ACCEPTED, DRAIN, EVENT, NO, TICK, TOO_LATE, UNSAID, YES
from nextwatch.stream.settings import JoinSettings

STEPS_PER_WINDOW = 10
MIN_VOTES, MAX_VOTES = 3, 1000  # bounds on the votes that fill a window
USUAL_SHARE = 1 / 3  # of the usual votes, which the watermark needs
RECENT = 100_000  # the events over which the usual rate is measured, and the most that the watermark waits for
FIRST_VOTES = 30  # There is no watermark until so many votes, or a window of time, have agreed.
YOUNG = 200  # votes
_OPEN = -NO_TIME
_FAR_AHEAD = 300 * SECOND
_VOTERS = 1024  # A voter who is crowded out of this table gets a further vote, which does no harm.
TIMING = ("ts", "user", "kind", "fate", "catalogue", "forget", "available")  # what the clock reads of an event

_CLOCK = record(
    now=np.int64,
    heard=np.int64,  # `now` as the last event left it, before any ticks
    watermark=np.int64,
    last=np.int64,  # the timestamp of the last event
    lead=np.int64,  # by how many votes those ahead of `now` lead; negative if those behind it do
    lead_since=np.int64,  # the earliest timestamp among those votes
    lead_until=np.int64,  # how far the earliest of them reach with no gap of a window, which is where a jump goes
    window_votes=np.float64,  # about the votes in the last window
    new_events=np.int64,  # what has come since the watermark last moved
    new_votes=np.int64,
    new_time=np.int64,
    votes=np.float64,  # what had come lately before that, which gives the usual rate
    time=np.float64,
)


class _Rules(NamedTuple):
    step: int
    window: int
    retention: int


class Clock(Stateful):
    _clock: Array = stored("state")
    _voters: Array = stored("voters")

    def __init__(self, settings: JoinSettings) -> None:
        window = micros(settings.window)
        self._rules = _Rules(max(window // STEPS_PER_WINDOW, 1), window, window + micros(settings.horizon))
        self._clock, self._voters = np.zeros(1, _CLOCK), np.zeros(_VOTERS, np.int64)
        for name in ("now", "heard", "watermark", "last"):
            self._clock[name] = NO_TIME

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

    def too_late(self, events: Array) -> Array:
        """Which of these events would be too late if they came next."""
        late = np.empty(len(events), bool)
        _find_late(self._clock, events, self._rules, late)
        return late


def timing_of(events: pl.DataFrame) -> Array:
    """EVENT records with only TIMING filled in, for a clock that runs before the events are encoded."""
    heads = np.zeros(len(events), EVENT)
    heads["ts"] = events["ts"].fill_null(NO_TIME)
    heads["kind"], heads["fate"], heads["catalogue"] = events["type"], events["_fate"], events["_catalogue"]
    if "user_id" in events.columns:
        heads["user"] = hash_text(events["user_id"])
    for flag in {"forget", "available"}.intersection(events.columns):
        heads[flag] = (events[flag].cast(pl.UInt8) + NO).fill_null(UNSAID)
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
            if _is_late(clock, event, rules):
                event.fate = TOO_LATE
        event.now, event.watermark, event.steady = clock.now, clock.watermark, clock.lead <= 0


@kernel
def _find_late(clocks: Array, events: Array, rules: _Rules, late: Array) -> None:
    for i, event in enumerate(events):
        late[i] = _tells_time(event) and _is_late(clocks[0], event, rules)


@inner
def _tells_time(event: Record) -> bool:
    """Catalogues, forgets and withdrawals often travel apart from the traffic. They have no say and are never late."""
    apart = event.catalogue or event.forget == YES or event.available == NO
    return bool(event.fate == ACCEPTED and event.kind != DRAIN and not apart)


@inner
def _is_late(clock: Record, event: Record, rules: _Rules) -> bool:
    return bool(event.ts < clock.watermark - rules.retention)


@inner
def _vote(clock: Record, voters: Array, event: Record, rules: _Rules) -> None:
    ts, voter = event.ts, mix(event.user, event.ts // rules.step)
    ahead, behind = ts > clock.now + rules.step, ts < clock.now - rules.step
    clock.new_events += not behind
    if voters[voter % _VOTERS] == voter or (behind and ts < clock.watermark and not _is_young(clock, rules)):
        return
    voters[voter % _VOTERS] = voter
    clock.new_votes += not behind
    if not (ahead or behind):
        clock.window_votes += 1
        clock.lead -= np.sign(clock.lead)
        return
    if not clock.lead:
        clock.lead_since = clock.lead_until = ts
    elif ahead == (clock.lead > 0):
        clock.lead_since = min(clock.lead_since, ts)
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
        _advance(clock, min(ts, clock.lead_until), rules)
        clock.lead = 0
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
def _go_back(clock: Record, target: int, rules: _Rules) -> None:
    outvoted = -clock.lead > clock.votes and _is_young(clock, rules)
    if target < clock.now - rules.step and (target >= clock.watermark or outvoted):
        if target < clock.watermark:
            clock.watermark, clock.votes, clock.time = NO_TIME, 0, 0
        clock.now = clock.heard = target
        clock.window_votes, clock.lead = -clock.lead, 0
        clock.new_events = clock.new_votes = clock.new_time = 0


@inner
def _is_young(clock: Record, rules: _Rules) -> bool:
    """The first events of all may be wrong, so a watermark that rests on little is given up when it is outvoted."""
    return bool(clock.votes < YOUNG and clock.time < rules.retention)


@inner
def _move_watermark(clock: Record, ts: int, rules: _Rules) -> None:
    if clock.watermark == NO_TIME:
        agreed = clock.new_votes >= FIRST_VOTES or (clock.new_votes >= MIN_VOTES and clock.new_time >= rules.window)
    else:
        seen = min(clock.new_time, clock.new_votes * clock.time / clock.votes)
        majority = clock.new_votes > clock.votes and clock.new_time >= min(clock.time, rules.retention)
        agreed = seen >= USUAL_SHARE * (clock.now - clock.watermark) or majority or clock.new_events >= RECENT
    if agreed and ts >= clock.now - rules.step:
        fade = math.exp(-clock.new_events / RECENT)
        clock.votes, clock.time = clock.votes * fade + clock.new_votes, clock.time * fade + clock.new_time
        clock.new_events = clock.new_votes = clock.new_time = 0
        clock.watermark = clock.now


@inner
def arrival(event: Record) -> int:
    """The `arrived` of an entry that `event` adds to a queue. While a jump is being voted on, it is left open."""
    return event.now if event.steady else _OPEN


@inner
def date_arrivals(entries: Array, event: Record) -> None:
    """Settle the arrivals that were left open, or that the clock has gone back on. They are the last of a queue.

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
    return bool(event.ts >= updated or (event.steady and not event.catalogue and is_far_ahead(updated, event.now)))


@inner
def is_far_ahead(ts: int, now: int) -> bool:
    return now != NO_TIME and ts > now + _FAR_AHEAD
