"""Brings a rank's part of a checkpoint of format 1 up to date. Versions and kept weights have not changed."""

from typing import Any

import numpy as np

from nextwatch.config import Config
from nextwatch.core.jit import Array
from nextwatch.core.settings import NO_TIME, micros
from nextwatch.core.state import State, nest
from nextwatch.snapshot import FORMAT, Snapshot
from nextwatch.stream.clock import RECENT
from nextwatch.stream.pipeline import Pipeline

_JOIN, _CLOCK, _OUTAGE = "pipeline._join._entries", "pipeline.clock._clock", "pipeline.outage._state"
_SAMPLES = ("pipeline.waiting._open.0", "pipeline.waiting._kept.0", "learner.ranker._batcher._pending.0")
_REHEARSED = "learner.ranker._memory"


def migrated(old: State, checkpoint: Snapshot) -> State:
    if checkpoint.format == FORMAT:
        return old
    config = Config.stored(checkpoint.document["config"])
    blank = nest("pipeline", Pipeline(config, lambda letters: None).state())
    state, entries = blank | old, len(old[f"{_JOIN}.0"])
    state[f"{_JOIN}.1"] = np.zeros((entries, blank[f"{_JOIN}.1"].shape[1]), np.int64)
    state[f"{_JOIN}.2"] = np.full((entries, blank[f"{_JOIN}.2"].shape[1]), np.nan, np.float32)
    for name in _SAMPLES:
        state[name] = _recast(old[name], blank[_SAMPLES[0]].dtype)
        state[name]["user"] = _users(old, old[name]["number"])
    state[f"{_REHEARSED}.3"] = _users(old, old[f"{_REHEARSED}.0"])

    clock = state[_CLOCK] = _recast(old[_CLOCK], blank[_CLOCK].dtype)
    clock["watermark"], clock["window_votes"], clock["votes"] = clock["heard"], old[_CLOCK]["recent"], 0
    if clock["now"] != NO_TIME:  # Format 1 counted events, which must stand in for votes.
        clock["votes"] = min(old["pipeline.ledger._fates"].sum(), RECENT)
        clock["time"] = micros(config.join.window) * clock["votes"] / np.maximum(clock["window_votes"], 1)
    for name in (f"{_JOIN}.0", "pipeline._dedup._seen.0"):
        state[name]["arrived"] = np.maximum(old[name]["ts"], old[name]["arrived"])
    outage = state[_OUTAGE] = _recast(old[_OUTAGE], blank[_OUTAGE].dtype)
    outage["now"], outage["silence"] = clock["now"], clock["now"] - old[_OUTAGE]["heard"]
    return state


def _recast(records: Array, dtype: np.dtype[Any]) -> Array:
    """Field by field; a new one is zero."""
    recast = np.zeros(len(records), dtype)
    for name in set(records.dtype.names or ()) & set(dtype.names or ()):
        recast[name] = records[name]
    return recast


def _users(old: State, numbers: Array) -> Array:
    """The user of each impression, or 0 if it has left the join."""
    users: Array = np.append(old[f"{_JOIN}.0"]["user"], 0)[(numbers - old[f"{_JOIN}.first"]).clip(-1)]
    return users
