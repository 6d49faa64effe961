"""Joins impressions with their watches and actions, in event time.

One entry stands for an impression, or for a playback that has none yet. Entries queue in order of arrival:
a cursor closes their windows, and they leave the queue after the horizon.

Finding a user's entries takes a scan of the queue. So those of a forgotten user are only passed over at first, and
`scrub` erases them before they are stored.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.keyed import KeyedTable, Keys, claim, find
from nextwatch.core.rows import BASE, FIRST, NEXT, Queue, Rows
from nextwatch.core.settings import NO_TIME, SECOND, micros
from nextwatch.core.state import Stateful, record
from nextwatch.stream import facts as told
from nextwatch.stream.chains import Chains, link, newest
from nextwatch.stream.clock import arrival, date_arrivals, waiting_since
from nextwatch.stream.schema import (
    ACCEPTED,
    ACTION,
    DRAIN,
    DUPLICATE,
    IMPRESSION,
    NO,
    TICK,
    UNSAID,
    WATCH,
    YES,
    Offsets,
)
from nextwatch.stream.settings import StreamSettings
from nextwatch.stream.tombstones import UNBOUNDED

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
    offsets: Offsets


class Contexts(NamedTuple):
    """For each entry, the user's own context features that came with it. The scene is in the entry itself."""

    keys: Array
    values: Array


class _Join(NamedTuple):
    entries: Array
    contexts: Contexts
    forgotten: Keys
    forgotten_before: Array
    span: Array
    by_identity: Array
    by_pair: Array
    cursor: Array
    facts: Array
    rules: _Rules


class Join(Stateful):
    saved = ("_entries", "_cursor")

    def __init__(self, settings: StreamSettings, offsets: Offsets, budget: int) -> None:
        join = settings.join
        self._entries = Queue(
            np.zeros(0, _ENTRY),
            np.zeros((0, offsets.query_keys - offsets.context_keys - 1), np.int64),
            np.zeros((0, offsets.values - offsets.context_values), np.float32),
        )
        self._rules = _Rules(
            micros(join.window),
            micros(join.window + join.horizon),
            micros(join.pause),
            max(1, budget // self._entries.row_bytes),
            settings.sampling.conflict == "drop_both",
            offsets,
        )
        self._forgotten = _nobody()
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

    @property
    def contexts(self) -> Contexts:
        """The rows that facts name hold until the next `process`."""
        return Contexts(*self._entries.columns[1:])

    def process(self, events: Rows) -> Array:
        """The facts that follow from `events`. Marks repeated impressions as duplicates."""
        size = events.size
        self._entries.reserve(size)
        unclosed = self._entries.next - int(self._cursor["closing"][0]) + size
        facts = np.empty(_FACTS_PER_EVENT * size + 2 * unclosed, told.FACT)
        chains = self._by_identity.heads(size), self._by_pair.heads(size)
        self._forgotten.reserve(int(np.count_nonzero(events.head["forget"])))
        entries = self._entries.columns[0], self.contexts, self._forgotten.keys, self._forgotten["before"]
        _process(_Join(*entries, self._entries.span, *chains, self._cursor, facts, self._rules), events)
        return facts[: self._cursor["facts"][0]]

    def scrub(self, samples: Iterable[Rows]) -> None:
        """Erase forgotten users from the entries, and from these samples of theirs. This changes no result."""
        if not len(self._forgotten):
            return
        for rows in samples:
            rows.anonymise(self._of_forgotten(rows.head["user"], rows.head["number"]))
        entries, numbers = Rows(*self._entries.live()), np.arange(self._entries.first, self._entries.next)
        theirs = self._of_forgotten(entries.head["user"], numbers)
        entries.anonymise(theirs)
        for name in ("item", "scene", "playback", "finished", "playing", "told_seconds"):
            entries.head[name][theirs] = 0
        entries.head["identity"][theirs] = entries.head["pair"][theirs] = numbers[theirs]  # keeps hash chains short
        self._forgotten = _nobody()

    def _of_forgotten(self, users: Array, numbers: Array) -> Array:
        rows = self._forgotten.find(users)
        return np.flatnonzero((rows >= 0) & (numbers < self._forgotten["before"][rows]))


def _nobody() -> KeyedTable:
    """For each user who is forgotten but not yet scrubbed, the number below which their entries are void."""
    return KeyedTable(UNBOUNDED, before=np.zeros(0, np.int64))


@kernel
def _process(join: _Join, events: Rows) -> None:
    join.cursor[0].facts = 0
    for i, event in enumerate(events.head):
        _close_due(join, event, i)
        if event.fate != ACCEPTED or event.kind in (TICK, DRAIN):
            continue
        if event.forget == YES and event.user:
            join.forgotten_before[claim(join.forgotten, event.user)[0]] = join.span[NEXT]
            _new_fact(join, told.FORGOTTEN, i).user = event.user
            continue
        if event.kind == IMPRESSION:
            _impression(join, events, i)
        elif event.kind in (WATCH, ACTION):
            _outcome(join, events, i)
        if event.fate == ACCEPTED:
            _new_fact(join, told.NOTED, i)


@inner
def _close_due(join: _Join, event: Record, i: int) -> None:
    span, cursor = join.span, join.cursor[0]
    date_arrivals(join.entries[span[FIRST] - span[BASE] : span[NEXT] - span[BASE]], event)
    over_budget = span[NEXT] - join.rules.limit
    while cursor.closing < span[NEXT]:
        entry = _entry(join, cursor.closing)
        if entry.stage == _OPEN:
            due = waiting_since(entry, event) + join.rules.window < event.now
            if not (due or event.kind == DRAIN or cursor.closing < over_budget):
                break
            _close(join, cursor.closing, i)
        cursor.closing += 1
    while span[FIRST] < cursor.closing:
        expired = waiting_since(_entry(join, span[FIRST]), event) + join.rules.retention < event.watermark
        if not expired and span[FIRST] >= over_budget:
            break
        span[FIRST] += 1


@inner
def _close(join: _Join, number: int, i: int) -> None:
    entry = _entry(join, number)
    disputed = entry.claims == NO | YES
    join.cursor[0].conflicts += disputed
    dropped = (disputed and join.rules.drop_conflicts) or _is_void(join, number)
    fact = _tell(join, told.DROPPED if dropped else told.CLOSED, entry, i)
    fact.watched, fact.seconds, fact.boost = entry.told_watched, entry.told_seconds, entry.told_boost
    entry.stage = _CLOSED
    if dropped:
        entry.sample = 0
    _correct(join, entry, i)


@inner
def _impression(join: _Join, events: Rows, i: int) -> None:
    event = events.head[i]
    number = _find_identity(join, _identity(event))
    if number and _entry(join, number).stage != _UNSHOWN:
        entry = _entry(join, number)
        event.fate = DUPLICATE
        if entry.stage == _OPEN:
            _tell(join, told.REPEATED, entry, i)
    else:
        early = number or _find_latest(join, event, True)
        number = _append(join, events, i)
        entry = _entry(join, number)
        if early:
            _adopt(join, entry, _entry(join, early))
        entry.stage, entry.sample = _OPEN, number
        _count_as_told(entry)
        _tell(join, told.SHOWN, entry, i)
    if event.ts <= entry.ts + join.rules.window:
        entry.claims |= event.watched
    _apply(join, number, event, i)


@inner
def _adopt(join: _Join, entry: Record, early: Record) -> None:
    """Give an impression the outcome that arrived before it."""
    entry.playback, entry.restarted, entry.reported = early.playback, early.restarted, early.reported
    entry.finished, entry.playing, entry.boost = early.finished, early.playing, early.boost
    early.stage = _MOVED
    join.cursor[0].unmatched -= early.playback != 0


@inner
def _outcome(join: _Join, events: Rows, i: int) -> None:
    event = events.head[i]
    number = _find_identity(join, _identity(event)) if event.request else 0
    number = number or _find_latest(join, event, False)
    if not number:
        number = _append(join, events, i)
    else:
        entry = _entry(join, number)
        if entry.stage != _OPEN and event.now - waiting_since(entry, event) > join.rules.retention // 2:
            number = _renew(join, number, event)
    _apply(join, number, event, i)


@inner
def _renew(join: _Join, number: int, event: Record) -> int:
    """Move an entry to the back of the queue, so that a playback longer than the horizon stays one playback."""
    old, new = number - join.span[BASE], join.span[NEXT] - join.span[BASE]
    join.entries[new] = join.entries[old]
    _set_context(join.contexts, new, join.contexts.keys[old], join.contexts.values[old])
    join.entries[old].stage = _MOVED
    return _enqueue(join, event)


@inner
def _apply(join: _Join, number: int, event: Record, i: int) -> None:
    """Take in what the event says of the outcome."""
    entry, first_fact = _entry(join, number), join.cursor[0].facts
    earlier_boost, had_playback = entry.boost, entry.playback
    entry.boost = max(entry.boost, event.boost)
    if event.watched == YES:
        _report(join, entry, event, i)
    if entry.boost != earlier_boost and had_playback and had_playback == entry.playback:
        _tell(join, told.BOOSTED, entry, i).earlier_boost = earlier_boost
    for fact in join.facts[first_fact : join.cursor[0].facts]:
        fact.context = number - join.span[BASE]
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
def _is_void(join: _Join, number: int) -> bool:
    """Whether the entry has moved on, or its user has been forgotten."""
    entry = _entry(join, number)
    row = find(join.forgotten, entry.user)
    return bool(entry.stage == _MOVED or not entry.user or (row >= 0 and number < join.forgotten_before[row]))


@inner
def _identity(event: Record) -> int:
    return mix(mix(event.user, event.item), event.request or mix(np.int64(event.kind == IMPRESSION), event.ts))


@inner
def _find_identity(join: _Join, identity: int) -> int:
    number = newest(join.by_identity, identity)
    while number >= join.span[FIRST]:
        entry = _entry(join, number)
        if entry.identity == identity and not _is_void(join, number):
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
        candidate = entry.pair == pair and not _is_void(join, number)
        looked += candidate
        if candidate and not (entry.requested and event.request):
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
def _append(join: _Join, events: Rows, i: int) -> int:
    event, at, row = events.head[i], join.rules.offsets, join.span[NEXT] - join.span[BASE]
    entry, scene = join.entries[row], events.keys[i, at.context_keys]  # A queue's free places are zeroed.
    _set_context(join.contexts, row, events.keys[i, at.context_keys + 1 :], events.values[i, at.context_values :])
    entry.identity, entry.pair = _identity(event), mix(event.user, event.item)
    entry.user, entry.item, entry.scene, entry.favour = event.user, event.item, scene, event.favour
    entry.ts, entry.reported, entry.requested = event.ts, NO_TIME, event.request != 0
    entry.boost = entry.told_boost = -1
    entry.stage, entry.claims = _UNSHOWN, UNSAID
    return _enqueue(join, event)


@inner
def _set_context(contexts: Contexts, row: int, keys: Array, values: Array) -> None:
    for slot in range(contexts.keys.shape[1]):
        contexts.keys[row, slot] = keys[slot]
    for slot in range(contexts.values.shape[1]):
        contexts.values[row, slot] = values[slot]


@inner
def _enqueue(join: _Join, event: Record) -> int:
    number = join.span[NEXT]
    join.span[NEXT] += 1
    entry = _entry(join, number)
    entry.arrived = arrival(event)
    entry.identity_link = link(join.by_identity, entry.identity, number)
    entry.pair_link = link(join.by_pair, entry.pair, number)
    return number  # type: ignore[no-any-return]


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
