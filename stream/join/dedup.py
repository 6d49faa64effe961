"""Recognises an event that is delivered again. The join does that for impressions, and tombstones for forgets."""

from collections.abc import Sequence

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, inner, kernel
from nextwatch.core.rows import BASE, FIRST, NEXT, Queue, Rows
from nextwatch.core.state import Resharding, Scope, State, Stateful, joined, record, stored
from nextwatch.core.team import RANK_SHIFT
from nextwatch.stream.join.chains import Chains, link, newest
from nextwatch.stream.join.disk.folder import SegmentFolder
from nextwatch.stream.join.disk.segment import Labels
from nextwatch.stream.join.disk.segments import Segments, taken
from nextwatch.stream.schema import ACCEPTED, DRAIN, DUPLICATE, IMPRESSION, ITEM, SEARCH, TICK, USER, YES
from nextwatch.stream.screening.clock import arrival, date_arrivals

_SEEN = record(fingerprint=np.int64, ts=np.int64, arrived=np.int64, link=np.uint32)


class _Fingerprints(Queue):
    def select(self, state: State, old_rank: int, resharding: Resharding) -> State:
        return self.rows_of(state, _mine(state, old_rank, resharding))

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        return self.merged(selected, joined(selected, "head")["arrived"])


class _SpilledFingerprints(Segments):
    def labels(self, head: Array) -> Labels:
        return Labels(head["fingerprint"], 0, np.zeros(len(head), np.int64), head["ts"])

    def resharded(self, rows: State, old_rank: int, resharding: Resharding) -> State:
        return taken(rows, _mine(rows, old_rank, resharding))


def _mine(rows: State, old_rank: int, resharding: Resharding) -> Array:
    keys = rows["head"]["fingerprint"]  # Those of events with no user are on every rank.
    return np.flatnonzero(np.where(keys >> RANK_SHIFT == 0, old_rank == 0, resharding.is_mine(keys)))


class Dedup(Stateful):
    """Marks an event as a duplicate if its fingerprint, a hash of its fields, has been seen.

    A duplicate has the time of its original, so only a late event is looked for on disk.
    """

    _seen: Queue = stored("seen", Scope.USER)
    spilled: Segments = stored("spilled", Scope.USER)

    def __init__(self, folder: SegmentFolder, memory: int) -> None:
        self._seen = _Fingerprints(head=np.zeros(0, _SEEN))
        self._chains = Chains(self._seen, "fingerprint", "link")
        self.spilled = _SpilledFingerprints(folder, self._seen, memory // 128)

    def mark(self, events: Rows) -> None:
        fingerprints = np.zeros(events.size, np.int64)
        _take_fingerprints(events, fingerprints)
        asked = np.flatnonzero(fingerprints)
        times = events.head["ts"][asked]
        if found := self.spilled.find(fingerprints[asked], times, times):
            events.head["fate"][np.isin(fingerprints, found["head"]["fingerprint"])] = DUPLICATE
        self._seen.reserve(events.size)
        _mark(self._seen.columns[0], self._seen.span, self._chains.heads(events.size), events.head, fingerprints)


@kernel
def _take_fingerprints(events: Rows, fingerprints: Array) -> None:
    for i, event in enumerate(events.head):
        exempt = event.kind in (IMPRESSION, TICK, DRAIN) or event.catalogue or event.forget == YES
        if event.fate == ACCEPTED and not exempt:
            fingerprints[i] = _fingerprint(events, i)


@kernel
def _mark(seen: Array, span: Array, heads: Array, events: Array, fingerprints: Array) -> None:
    base = span[BASE]
    for i, event in enumerate(events):
        date_arrivals(seen[span[FIRST] - base : span[NEXT] - base], event)
        fingerprint = fingerprints[i]
        if event.fate != ACCEPTED or not fingerprint:
            continue
        number = newest(heads, fingerprint)
        while number >= span[FIRST] and seen[number - base].fingerprint != fingerprint:
            number -= seen[number - base].link
        if number >= span[FIRST]:
            event.fate = DUPLICATE
        else:
            entry = seen[span[NEXT] - base]
            entry.fingerprint, entry.ts, entry.arrived = fingerprint, event.ts, arrival(event)
            entry.link = link(heads, fingerprint, span[NEXT])
            span[NEXT] += 1


@inner
def _fingerprint(events: Rows, i: int) -> int:
    event = events.head[i]
    key = mix(mix(mix(mix(event.ts, event.user), event.item), event.request), event.actions)
    flags = event.kind + 8 * (event.watched + 4 * (event.available + 4 * event.forget))
    key = mix(mix(key, np.int64(flags)), _bits(event.seconds))
    if event.kind in (SEARCH, ITEM, USER):
        key = mix(key, event.published)
        key = mix(mix(key, event.merge_from), event.merge_into) if event.merge_from else key
        for token in events.keys[i]:
            key = mix(key, token) if token else key
        for value in events.values[i]:
            key = key if np.isnan(value) else mix(key, _bits(value))
    low = (1 << RANK_SHIFT) - 1  # The other bits are the user's, so that the fingerprint can follow them to a rank.
    return key & low | event.user & ~low  # type: ignore[no-any-return]


@inner
def _bits(value: float) -> np.int64:
    return np.int64(-1 if np.isnan(value) else np.float32(value).view(np.int32))
