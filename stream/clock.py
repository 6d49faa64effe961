"""The stream's clock. It follows small steps at once, and a jump only when later events agree."""

import math

import numpy as np

from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.settings import NO_TIME, micros
from nextwatch.core.state import Stateful, record
from nextwatch.stream.schema import ACCEPTED, DRAIN, NO, TICK, TOO_LATE, YES
from nextwatch.stream.settings import JoinSettings

STEPS_PER_WINDOW = 10  # One event alone moves the clock by at most a tenth of the window.
MIN_VOTES, MAX_VOTES = 3, 1000  # A jump needs a window's worth of events to agree, within these bounds.
DISSENT = 4  # the votes that one event on the old time takes away
CROWD = 100  # So many events at one instant need no second instant to vouch for them.

_CLOCK = record(
    now=np.int64,
    heard=np.int64,  # the clock as the last event left it, before any ticks
    last=np.int64,  # the latest two distinct timestamps, in order of arrival
    second_last=np.int64,
    at_last=np.int64,
    votes=np.int64,
    recent=np.float64,  # about the number of events in the last window
)


class Clock(Stateful):
    saved = ("_clock",)

    def __init__(self, settings: JoinSettings) -> None:
        self._window, self._retention = micros(settings.window), micros(settings.window + settings.horizon)
        self._clock = np.array([(NO_TIME, NO_TIME, NO_TIME, NO_TIME, 0, 0, 0)], _CLOCK)

    @property
    def now(self) -> int:
        return int(self._clock["now"][0])

    def stamp(self, events: Array) -> None:
        """Set each event's `now` and `steady`, and mark those that are too late."""
        _stamp(self._clock, events, self._window, self._retention)


@kernel
def _stamp(clocks: Array, events: Array, window: int, retention: int) -> None:
    clock = clocks[0]
    for event in events:
        if event.kind == TICK:
            if clock.now != NO_TIME:
                clock.now = min(clock.now + event.ts, clock.heard + window)
        elif event.catalogue:
            if event.ts == NO_TIME:
                event.ts = clock.now
        elif event.fate == ACCEPTED and event.kind != DRAIN:
            _hear(clock, event.ts, window)
            if event.ts < clock.now - retention and event.forget != YES and event.available != NO:
                event.fate = TOO_LATE
        event.now, event.steady = clock.now, clock.votes == 0


@inner
def _hear(clock: Record, ts: int, window: int) -> None:
    step = window // STEPS_PER_WINDOW
    # Moving only when the timestamp changes makes the order of events within an instant irrelevant.
    if ts != clock.last:
        target = ts
        if ts > clock.now + step:
            agreed = clock.votes >= min(max(clock.recent, MIN_VOTES), MAX_VOTES)
            vouched = clock.last if clock.at_last >= CROWD else min(clock.last, clock.second_last)
            target = min(ts, vouched) if agreed else clock.now
        if target > clock.now:
            clock.recent *= math.exp((clock.now - target) / window)
            clock.now = target
        clock.heard = max(clock.heard, min(target, ts))
        clock.second_last, clock.last, clock.at_last = clock.last, ts, 0
    clock.at_last += 1
    if ts > clock.now + step:
        clock.votes = min(clock.votes + 1, MAX_VOTES)
    else:
        clock.recent += 1
        clock.votes = max(clock.votes - DISSENT, 0)


@inner
def has_waited(entry: Record, wait: int, event: Record) -> bool:
    """Whether `entry` has waited for `wait` by the time of `event`, counted from its `ts` or its later arrival.

    An entry with a wildly early clock would block its queue for good, so it counts from its arrival.
    """
    if entry.arrived == NO_TIME and event.steady:
        entry.arrived = min(entry.ts, event.now)
    wild = event.steady and entry.ts > event.now
    return (entry.arrived if wild else max(entry.ts, entry.arrived)) + wait < event.now  # type: ignore[no-any-return]
