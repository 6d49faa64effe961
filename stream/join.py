"""Joins impressions with their watches and actions, in event time.

One entry stands for an impression, or for a playback that has none yet. Entries queue in order of arrival:
a cursor closes their windows, and they leave the queue after the horizon.
"""

from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.rows import BASE, FIRST, NEXT, Queue, Rows
from nextwatch.core.settings import NO_TIME, SECOND, micros
from nextwatch.core.state import Stateful, record
from nextwatch.stream import facts as told
from nextwatch.stream.chains import Chains, link, newest
from nextwatch.stream.clock import has_waited
from nextwatch.stream.schema import ACCEPTED, ACTION, DRAIN, DUPLICATE, IMPRESSION, NO, TICK, UNSAID, WATCH, YES
from nextwatch.stream.settings import StreamSettings

SKEW = 5 * SECOND  # Without a request id, a watch may be dated this far before its impression.
SEARCH_DEPTH = 64  # Without a request id, a watch looks among this many entries of its user and item.
_FACTS_PER_EVENT = 5

_OPEN, _CLOSED, _UNSHOWN, _MOVED = range(4)
_ENTRY = record(
    identity=np.int64,
    pair=np.int64,
    user=np.int64,
    item=np.int64,
    scene=np.int64,
    sample=np.int64,
    ts=np.int64,
    arrived=np.int64,
    restarted=np.int64,  # when the current playback began, unless it is the first
    reported=np.int64,
    identity_link=np.uint32,
    pair_link=np.uint32,
    playback=np.int32,  # names the current playback in the user's history; 0 until there is one
    favour=np.float32,
    finished=np.float32,  # the seconds of earlier playbacks
    playing=np.float32,  # the seconds of the current one
    boost=np.float32,
    told_seconds=np.float32,  # the outcome that the sample has, or will have when the window closes
    told_boost=np.float32,
    told_watched=np.bool_,
    requested=np.bool_,
    claims=np.uint8,  # what its own rows say of `watched`: NO, YES, or both bits
    stage=np.uint8,
)
_CURSOR = record(closing=np.int64, facts=np.int64, conflicts=np.int64, unmatched=np.int64)


class _Rules(NamedTuple):
    window: int
    retention: int
    pause: int
    limit: int
    drop_conflicts: bool
    scene_slot: int


class _Join(NamedTuple):
    entries: Array
    span: Array
    by_identity: Array
    by_pair: Array
    cursor: Array
    facts: Array
    rules: _Rules


class Join(Stateful):
    saved = ("_entries", "_cursor")

    def __init__(self, settings: StreamSettings, scene_slot: int, budget: int) -> None:
        join = settings.join
        self._rules = _Rules(
            micros(join.window),
            micros(join.window + join.horizon),
            micros(join.pause),
            max(1, budget // _ENTRY.itemsize),
            settings.sampling.conflict == "drop_both",
            scene_slot,
        )
        self._entries = Queue(np.zeros(0, _ENTRY))
        self._by_identity = Chains(self._entries, "identity", "identity_link")
        self._by_pair = Chains(self._entries, "pair", "pair_link")
        self._cursor = np.array([(1, 0, 0, 0)], _CURSOR)

    def counts(self) -> dict[str, int]:
        return {name: int(self._cursor[name][0]) for name in ("conflicts", "unmatched")}

    @property
    def occupancy(self) -> float:
        return len(self._entries) / self._rules.limit

    @property
    def oldest(self) -> int:
        """No impression with a lower number can still be corrected."""
        return self._entries.first

    def process(self, events: Rows) -> Array:
        """The facts that follow from `events`. Marks repeated impressions as duplicates."""
        size = events.size
        self._entries.reserve(size)
        unclosed = self._entries.next - int(self._cursor["closing"][0]) + size
        facts = np.empty(_FACTS_PER_EVENT * size + 2 * unclosed, told.FACT)
        chains = self._by_identity.heads(size), self._by_pair.heads(size)
        _process(_Join(self._entries.columns[0], self._entries.span, *chains, self._cursor, facts, self._rules), events)
        return facts[: self._cursor["facts"][0]]


@kernel
def _process(join: _Join, events: Rows) -> None:
    join.cursor[0].facts = 0
    for i, event in enumerate(events.head):
        _close_due(join, event, i)
        if event.fate != ACCEPTED or event.kind in (TICK, DRAIN):
            continue
        scene = events.keys[i, join.rules.scene_slot]
        if event.kind == IMPRESSION:
            _impression(join, event, i, scene)
        elif event.kind in (WATCH, ACTION):
            _outcome(join, event, i, scene)
        if event.fate == ACCEPTED:
            _new_fact(join, told.NOTED, i)


@inner
def _close_due(join: _Join, event: Record, i: int) -> None:
    span, cursor = join.span, join.cursor[0]
    over_budget = span[NEXT] - join.rules.limit
    while cursor.closing < span[NEXT]:
        entry = _entry(join, cursor.closing)
        if entry.stage == _OPEN:
            if not (has_waited(entry, join.rules.window, event) or event.kind == DRAIN or cursor.closing < over_budget):
                break
            _close(join, entry, i)
        cursor.closing += 1
    while span[FIRST] < cursor.closing:
        if not has_waited(_entry(join, span[FIRST]), join.rules.retention, event) and span[FIRST] >= over_budget:
            break
        span[FIRST] += 1


@inner
def _close(join: _Join, entry: Record, i: int) -> None:
    disputed = entry.claims == NO | YES
    join.cursor[0].conflicts += disputed
    dropped = disputed and join.rules.drop_conflicts
    fact = _tell(join, told.DISPUTED if dropped else told.CLOSED, entry, i)
    fact.watched, fact.seconds, fact.boost = entry.told_watched, entry.told_seconds, entry.told_boost
    entry.stage = _CLOSED
    if dropped:
        entry.sample = 0
    _correct(join, entry, i)


@inner
def _impression(join: _Join, event: Record, i: int, scene: int) -> None:
    number = _find_identity(join, _identity(event))
    if number and _entry(join, number).stage != _UNSHOWN:
        entry = _entry(join, number)
        event.fate = DUPLICATE
        if entry.stage == _OPEN:
            _tell(join, told.REPEATED, entry, i)
    else:
        early = number or _find_latest(join, event, True)
        entry = _append(join, event, scene)
        if early:
            _adopt(join, entry, _entry(join, early))
        entry.stage, entry.sample = _OPEN, join.span[NEXT] - 1
        _count_as_told(entry)
        _tell(join, told.SHOWN, entry, i)
    if event.ts <= entry.ts + join.rules.window:
        entry.claims |= event.watched
    _apply(join, entry, event, i)


@inner
def _adopt(join: _Join, entry: Record, early: Record) -> None:
    """Give an impression the outcome that arrived before it."""
    entry.playback, entry.restarted, entry.reported = early.playback, early.restarted, early.reported
    entry.finished, entry.playing, entry.boost = early.finished, early.playing, early.boost
    early.stage = _MOVED
    join.cursor[0].unmatched -= early.playback != 0


@inner
def _outcome(join: _Join, event: Record, i: int, scene: int) -> None:
    number = _find_identity(join, _identity(event)) if event.request else 0
    number = number or _find_latest(join, event, False)
    if not number:
        entry = _append(join, event, scene)
    else:
        entry = _entry(join, number)
        if entry.stage != _OPEN and event.now - max(entry.ts, entry.arrived) > join.rules.retention // 2:
            entry = _renew(join, entry, event)
    _apply(join, entry, event, i)


@inner
def _renew(join: _Join, old: Record, event: Record) -> Record:
    """Move an entry to the back of the queue, so that a playback longer than the horizon stays one playback."""
    join.entries[join.span[NEXT] - join.span[BASE]] = old
    old.stage = _MOVED
    return _enqueue(join, event)


@inner
def _apply(join: _Join, entry: Record, event: Record, i: int) -> None:
    """Take in what the event says of the outcome."""
    earlier_boost, had_playback = entry.boost, entry.playback
    entry.boost = max(entry.boost, event.boost)
    if event.watched == YES:
        _report(join, entry, event, i)
    if entry.boost != earlier_boost and had_playback and had_playback == entry.playback:
        _tell(join, told.BOOSTED, entry, i).earlier_boost = earlier_boost
    if entry.stage == _OPEN and event.ts <= entry.ts + join.rules.window:
        entry.told_boost = max(entry.told_boost, event.boost)
        entry.told_watched |= event.watched == YES
        if event.watched == YES and event.ts >= entry.restarted and entry.finished + event.seconds > entry.told_seconds:
            entry.told_seconds = entry.finished + event.seconds
    elif entry.stage == _CLOSED and event.ts <= entry.ts + join.rules.retention:
        _correct(join, entry, i)


@inner
def _report(join: _Join, entry: Record, event: Record, i: int) -> None:
    untimed = np.isnan(event.seconds)
    seconds = np.float32(0 if untimed else event.seconds)
    restart = (
        entry.playback != 0
        and event.kind == WATCH
        and not event.request
        and event.ts > entry.reported + join.rules.pause
        and (seconds < entry.playing if not untimed else entry.playing == 0)
    )
    if restart or not entry.playback:
        join.cursor[0].unmatched += entry.stage == _UNSHOWN and not restart
        entry.restarted = event.ts if restart else NO_TIME
        entry.finished += entry.playing
        entry.playing, entry.playback = seconds, np.int32(mix(entry.identity, event.ts) | 1)
        _tell(join, told.PLAYED, entry, i).seconds = seconds
    elif seconds > entry.playing and event.ts >= entry.restarted:
        entry.playing = seconds
        _tell(join, told.PROGRESSED, entry, i).seconds = seconds
    entry.reported = max(entry.reported, event.ts)


@inner
def _correct(join: _Join, entry: Record, i: int) -> None:
    changed = not entry.told_watched or _seconds(entry) > entry.told_seconds or entry.boost != entry.told_boost
    if entry.sample >= join.span[FIRST] and entry.playback and changed:
        _tell(join, told.CORRECTED, entry, i)
        _count_as_told(entry)


@inner
def _count_as_told(entry: Record) -> None:
    entry.told_watched, entry.told_seconds, entry.told_boost = entry.playback != 0, _seconds(entry), entry.boost


@inner
def _seconds(entry: Record) -> float:
    return entry.finished + entry.playing  # type: ignore[no-any-return]


@inner
def _entry(join: _Join, number: int) -> Record:
    return join.entries[number - join.span[BASE]]


@inner
def _identity(event: Record) -> int:
    return mix(mix(event.user, event.item), event.request or mix(np.int64(event.kind == IMPRESSION), event.ts))


@inner
def _find_identity(join: _Join, identity: int) -> int:
    number = newest(join.by_identity, identity)
    while number >= join.span[FIRST]:
        entry = _entry(join, number)
        if entry.identity == identity and entry.stage != _MOVED:
            return number
        number -= entry.identity_link
    return 0


@inner
def _find_latest(join: _Join, event: Record, unshown: bool) -> int:
    """The latest entry of this user and item that a watch belongs to, or an impression's early watch."""
    pair = mix(event.user, event.item)
    number, best, looked = newest(join.by_pair, pair), 0, 0
    while number >= join.span[FIRST] and looked < SEARCH_DEPTH:
        entry = _entry(join, number)
        looked += entry.pair == pair
        if entry.pair == pair and entry.stage != _MOVED and not (entry.requested and event.request):
            if unshown:
                fits = entry.stage == _UNSHOWN and -SKEW <= entry.ts - event.ts <= join.rules.retention
            else:
                began = entry.stage == _UNSHOWN or entry.ts <= event.ts + SKEW
                fits = began and event.ts <= max(entry.ts, entry.reported) + join.rules.retention
            if fits and (not best or _closer(entry, _entry(join, best), event.ts)):
                best = number
        number -= entry.pair_link
    return best


@inner
def _closer(entry: Record, rival: Record, ts: int) -> bool:
    """The latest entry up to `ts` wins; failing that, the earliest after it."""
    return (entry.ts > ts, abs(entry.ts - ts)) < (rival.ts > ts, abs(rival.ts - ts))


@inner
def _append(join: _Join, event: Record, scene: int) -> Record:
    entry = join.entries[join.span[NEXT] - join.span[BASE]]  # A queue's free places are zeroed.
    entry.identity, entry.pair = _identity(event), mix(event.user, event.item)
    entry.user, entry.item, entry.scene, entry.favour = event.user, event.item, scene, event.favour
    entry.ts, entry.reported, entry.requested = event.ts, NO_TIME, event.request != 0
    entry.boost = entry.told_boost = -1
    entry.stage, entry.claims = _UNSHOWN, UNSAID
    return _enqueue(join, event)


@inner
def _enqueue(join: _Join, event: Record) -> Record:
    number = join.span[NEXT]
    join.span[NEXT] += 1
    entry = _entry(join, number)
    entry.arrived = event.now
    entry.identity_link = link(join.by_identity, entry.identity, number)
    entry.pair_link = link(join.by_pair, entry.pair, number)
    return entry


@inner
def _new_fact(join: _Join, kind: int, i: int) -> Record:
    fact = join.facts[join.cursor[0].facts]
    join.cursor[0].facts += 1
    fact.kind, fact.event = kind, i
    return fact


@inner
def _tell(join: _Join, kind: int, entry: Record, i: int) -> Record:
    fact = _new_fact(join, kind, i)
    fact.sample, fact.identity, fact.playback = entry.sample, entry.identity, entry.playback
    fact.user, fact.item, fact.scene, fact.favour, fact.ts = entry.user, entry.item, entry.scene, entry.favour, entry.ts
    fact.watched, fact.seconds, fact.boost = entry.playback != 0, _seconds(entry), entry.boost
    fact.earlier_watched, fact.earlier_seconds = entry.told_watched, entry.told_seconds
    fact.earlier_boost, fact.stated = entry.told_boost, entry.claims != UNSAID
    return fact
