"""Notices when watches stop while impressions go on, as when their producer breaks.

The impressions of such a time are marked `unheard`: nothing may conclude that they went unwatched.
"""

import logging
from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.settings import NO_TIME, micros
from nextwatch.core.state import Resharding, Scope, State, Stateful, joined, record, stored
from nextwatch.stream.join.output import CLOSED, CORRECTED, PLAYED, SHOWN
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
    """Detects a run of impressions with no watch that is far longer than usual, in both number and time."""

    _state: Array = stored("state", Scope.USER)

    def __init__(self, settings: JoinSettings) -> None:
        self._min_silence = micros(settings.window) // 2
        self._state = np.array([(NO_TIME, self._min_silence, 0, 100, 0, 0, 0, 0, False)], _STATE)

    @property
    def active(self) -> bool:
        return bool(self._state["active"][0])

    @property
    def unheard(self) -> int:
        return int(self._state["unheard"][0])

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        """An outage on any rank goes on, over all impressions from the first that was in it."""
        states = joined(selected, "state")
        for state, renumber in zip(states, resharding.renumber, strict=True):
            state["first"], state["last"] = renumber(np.array([state["first"], state["last"]]))
        state, had = states[[states["active"].argmax()]], states[states["first"] > 0]
        state["first"], state["last"] = had["first"].min(initial=-NO_TIME), had["last"].max(initial=0)
        state["latest"], state["unheard"] = 0, states["unheard"].sum() * (resharding.rank == 0)
        return {"state": state}

    def mark(self, outputs: Array, events: Array) -> None:
        was_active = self.active
        _mark(self._state, outputs, events, self._min_silence)
        if self.active and not was_active:
            log.error(NO_WATCHES)
        elif was_active and not self.active:
            log.info("watches arrive again, and the ranker goes on")


@kernel
def _mark(states: Array, outputs: Array, events: Array, min_silence: int) -> None:
    state = states[0]
    for output in outputs:
        now = events[output.event].now
        passed, state.now = now - state.now, now
        # A jump of the clock may be a wrong one, and says nothing of the watches. Going back shows that it was.
        state.silence = state.silence + min(passed, min_silence // 4) if 0 <= passed <= 4 * min_silence else 0
        state.active &= passed >= 0
        if output.kind == PLAYED:
            _note_watch(state)
        elif output.kind == SHOWN:
            state.run, state.latest = state.run + 1, output.sample
        elif output.kind == CLOSED and not (state.active or output.stated) and _is_silent(state, min_silence):
            state.active, state.first = True, output.sample
        if state.active:
            state.last = state.latest
        in_outage = output.kind in (SHOWN, CLOSED, CORRECTED) and state.first <= output.sample <= state.last
        output.unheard = in_outage and not output.stated
        state.unheard += output.unheard and output.kind == CLOSED


@inner
def _note_watch(state: Record) -> None:
    run = min(state.run, MISSING_WATCHES * max(state.usual_run, 1))
    state.usual_run += (run - state.usual_run) / _MEMORY
    state.silence, state.run, state.active = 0, 0, False


@inner
def _is_silent(state: Record, min_silence: int) -> bool:
    return bool(state.silence > min_silence and state.run > max(MISSING_WATCHES * state.usual_run, MIN_IMPRESSIONS))
