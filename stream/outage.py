"""Notices when watches stop while impressions go on, as when their producer breaks.

The impressions of such a time are marked `unheard`: nothing may conclude that they went unwatched.
"""

import logging

import numpy as np

from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.settings import NO_TIME, micros
from nextwatch.core.state import Stateful, record
from nextwatch.stream.facts import CLOSED, CORRECTED, PLAYED, SHOWN
from nextwatch.stream.settings import JoinSettings

NO_WATCHES = "impressions arrive but watches do not, so the ranker is paused; check what produces the watches"
MISSING_WATCHES = 30  # A silence in which fewer were due may be chance.
MIN_IMPRESSIONS = 200
_MEMORY = 20  # watches

_STATE = record(
    now=np.int64,
    silence=np.int64,  # the time that has been seen to pass since the latest watch
    run=np.int64,  # impressions in that time
    usual_run=np.float64,
    latest=np.int64,  # the number of the latest impression
    first=np.int64,  # the impressions of the latest outage
    last=np.int64,
    unheard=np.int64,
    active=np.bool_,
)

log = logging.getLogger(__name__)


class Outage(Stateful):
    saved = ("_state",)

    def __init__(self, settings: JoinSettings) -> None:
        self._patience = micros(settings.window) // 2
        self._state = np.array([(NO_TIME, self._patience, 0, 100, 0, 0, 0, 0, False)], _STATE)

    @property
    def active(self) -> bool:
        return bool(self._state["active"][0])

    @property
    def unheard(self) -> int:
        return int(self._state["unheard"][0])

    def mark(self, facts: Array, events: Array) -> None:
        was_active = self.active
        _mark(self._state, facts, events, self._patience)
        if self.active and not was_active:
            log.error(NO_WATCHES)
        elif was_active and not self.active:
            log.info("watches arrive again, and the ranker goes on")


@kernel
def _mark(states: Array, facts: Array, events: Array, patience: int) -> None:
    state = states[0]
    for fact in facts:
        now = events[fact.event].now
        passed, state.now = now - state.now, now
        # A jump of the clock may be a wrong one, and says nothing of the watches. Going back shows that it was.
        state.silence = state.silence + min(passed, patience // 4) if 0 <= passed <= 4 * patience else 0
        state.active &= passed >= 0
        if fact.kind == PLAYED:
            _hear(state)
        elif fact.kind == SHOWN:
            state.run, state.latest = state.run + 1, fact.sample
        elif fact.kind == CLOSED and not (state.active or fact.stated) and _is_silent(state, patience):
            state.active, state.first = True, fact.sample
        if state.active:
            state.last = state.latest
        in_outage = fact.kind in (SHOWN, CLOSED, CORRECTED) and state.first <= fact.sample <= state.last
        fact.unheard = in_outage and not fact.stated
        state.unheard += fact.unheard and fact.kind == CLOSED


@inner
def _hear(state: Record) -> None:
    run = min(state.run, MISSING_WATCHES * max(state.usual_run, 1))
    state.usual_run += (run - state.usual_run) / _MEMORY
    state.silence, state.run, state.active = 0, 0, False


@inner
def _is_silent(state: Record, patience: int) -> bool:
    return bool(state.silence > patience and state.run > max(MISSING_WATCHES * state.usual_run, MIN_IMPRESSIONS))
