"""The join's loop: matches each event with its entry, follows playbacks, closes windows, and emits the outputs."""

from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.keyed import Keys, claim, find
from nextwatch.core.rows import BASE, FIRST, NEXT, Rows
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.state import record
from nextwatch.stream.join import output as kinds
from nextwatch.stream.join.chains import link, newest
from nextwatch.stream.schema import (
    ACCEPTED,
    ACTION,
    DRAIN,
    DUPLICATE,
    IMPRESSION,
    NO,
    TICK,
    UNSET,
    WATCH,
    YES,
    Offsets,
)
from nextwatch.stream.screening.clock import arrival, date_arrivals, waiting_since

SKEW = 5 * SECOND  # Without a request id, a watch may be dated this far before its impression.
SEARCH_DEPTH = 64  # Without a request id, a watch looks among this many entries of its user and item.

# An entry's stages: its window is open, or closed; it is a playback with no impression yet; it was copied elsewhere.
_OPEN, _CLOSED, _UNSHOWN, _MOVED = range(4)
ENTRY = record(
    identity=np.int64,  # a hash of the user, the item and the request id, or else of the time
    pair=np.int64,  # a hash of the user and the item
    user=np.int64,
    item=np.int64,
    scene=np.int64,
    sample=np.int64,  # the impression's number; 0 if it gives no sample
    ts=np.int64,
    arrived=np.int64,  # the clock when it was added; see `date_arrivals`
    restarted=np.int64,  # when the current playback began, unless it is the first
    reported=np.int64,  # the time of the latest progress report
    identity_link=np.uint32,
    pair_link=np.uint32,
    playback=np.int32,  # names the current playback in the user's history; 0 until there is one
    scene_weight=np.float32,
    finished=np.float32,  # the seconds of earlier playbacks
    playing=np.float32,  # the seconds of the current one
    affinity=np.float32,  # The feature store notes these two when it is shown, and reads them when its window closes.
    earlier_attention=np.float32,
    action_weight=np.float32,
    acted=np.uint32,
    emitted_acted=np.uint32,
    emitted_seconds=np.float32,  # the outcome that the sample has, or will have when the window closes
    emitted_action_weight=np.float32,
    emitted_watched=np.bool_,
    hidden=np.bool_,
    position=np.uint8,
    requested=np.bool_,  # it has a request id
    claims=np.uint8,  # what its own rows say of `watched`: NO, YES, or both bits
    stage=np.uint8,
)
CURSOR = record(closing=np.int64, outputs=np.int64, conflicts=np.int64, unmatched=np.int64)


class Rules(NamedTuple):
    window: int
    retention: int
    pause: int
    limit: int  # entries
    drop_conflicts: bool
    offsets: Offsets


class Contexts(NamedTuple):
    """For each entry, the user's own context features that came with it. The scene is in the entry itself."""

    keys: Array
    values: Array


class Notes(NamedTuple):
    """Where the feature store keeps its notes on the impression with the number `n`: in `entries[n - base]`."""

    entries: Array
    base: int


class JoinArrays(NamedTuple):
    """The state of a `Join`, as the loop takes it. An entry's number is its place in the queue, counted from 1."""

    entries: Array
    contexts: Contexts
    forgotten: Keys
    forgotten_before: Array
    span: Array
    by_identity: Array
    by_pair: Array
    cursor: Array
    outputs: Array
    rules: Rules


@kernel
def match(join: JoinArrays, events: Rows) -> None:
    join.cursor[0].outputs = 0
    for i, event in enumerate(events.head):
        _close_due(join, event, i)
        if event.fate != ACCEPTED or event.kind in (TICK, DRAIN):
            continue
        if event.forget == YES and event.user:
            join.forgotten_before[claim(join.forgotten, event.user)[0]] = join.span[NEXT]
            _new_output(join, kinds.FORGOTTEN, i).user = event.user
            continue
        if event.kind == IMPRESSION:
            _impression(join, events, i)
        elif event.kind in (WATCH, ACTION):
            _outcome(join, events, i)
        if event.fate == ACCEPTED:
            _new_output(join, kinds.NOTED, i)


@inner
def _close_due(join: JoinArrays, event: Record, i: int) -> None:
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
def _close(join: JoinArrays, number: int, i: int) -> None:
    entry = _entry(join, number)
    disputed = entry.claims == NO | YES
    join.cursor[0].conflicts += disputed
    dropped = (disputed and join.rules.drop_conflicts) or _is_void(join, number)
    output = _emit(join, kinds.DROPPED if dropped else kinds.CLOSED, entry, i)
    output.watched, output.seconds = entry.emitted_watched, entry.emitted_seconds
    output.action_weight, output.acted = entry.emitted_action_weight, entry.emitted_acted
    entry.stage = _CLOSED
    if dropped:
        entry.sample = 0
    _correct(join, entry, i)


@inner
def _impression(join: JoinArrays, events: Rows, i: int) -> None:
    event = events.head[i]
    number = _find_identity(join, _identity(event))
    if number and _is_void(join, number):
        if _entry(join, number).ts == event.ts:
            event.fate = DUPLICATE
            return
        number = 0
    if number and _entry(join, number).stage != _UNSHOWN:
        entry = _entry(join, number)
        event.fate = DUPLICATE
        if entry.stage == _OPEN:
            _emit(join, kinds.REPEATED, entry, i)
    else:
        early = number or _find_latest(join, event, True)
        number = _append(join, events, i)
        entry = _entry(join, number)
        if early:
            _adopt(join, entry, _entry(join, early))
        entry.stage, entry.sample = _OPEN, number
        _count_as_emitted(entry)
        _emit(join, kinds.SHOWN, entry, i)
    if event.ts <= entry.ts + join.rules.window:
        entry.claims |= event.watched
    _apply(join, number, event, i)


@inner
def _adopt(join: JoinArrays, entry: Record, early: Record) -> None:
    """Give an impression the outcome that arrived before it."""
    entry.playback, entry.restarted, entry.reported = early.playback, early.restarted, early.reported
    entry.finished, entry.playing, entry.action_weight = early.finished, early.playing, early.action_weight
    entry.acted, entry.hidden = early.acted, early.hidden
    early.stage = _MOVED
    join.cursor[0].unmatched -= early.playback != 0


@inner
def _outcome(join: JoinArrays, events: Rows, i: int) -> None:
    event = events.head[i]
    number = _find_identity(join, _identity(event)) if event.request else 0
    if not number or _is_void(join, number):
        number = _find_latest(join, event, False)
    if not number:
        number = _append(join, events, i)
    else:
        entry = _entry(join, number)
        if entry.stage != _OPEN and event.now - waiting_since(entry, event) > join.rules.retention // 2:
            number = _renew(join, number, event)
    _apply(join, number, event, i)


@inner
def _renew(join: JoinArrays, number: int, event: Record) -> int:
    """Move an entry to the back of the queue, so that a playback longer than the horizon stays one playback."""
    old, new = number - join.span[BASE], join.span[NEXT] - join.span[BASE]
    join.entries[new] = join.entries[old]
    _set_context(join.contexts, new, join.contexts.keys[old], join.contexts.values[old])
    join.entries[new].affinity = join.entries[new].earlier_attention = 0  # They are read from the impression's entry.
    join.entries[old].stage = _MOVED
    return _enqueue(join, event)


@inner
def _apply(join: JoinArrays, number: int, event: Record, i: int) -> None:
    """Take in what the event says of the outcome."""
    entry, first_output = _entry(join, number), join.cursor[0].outputs
    earlier_action_weight, earlier_hidden, had_playback = entry.action_weight, entry.hidden, entry.playback
    entry.action_weight = max(entry.action_weight, event.action_weight)
    entry.acted, entry.hidden = entry.acted | event.acted, entry.hidden | event.hides
    if event.watched == YES:
        _report(join, entry, event, i)
    reweighted = entry.action_weight != earlier_action_weight or entry.hidden != earlier_hidden
    if reweighted and had_playback and had_playback == entry.playback:
        output = _emit(join, kinds.REWEIGHTED, entry, i)
        output.earlier_action_weight, output.earlier_hidden = earlier_action_weight, earlier_hidden
    if event.hides:
        _emit(join, kinds.HIDDEN, entry, i)
    for output in join.outputs[first_output : join.cursor[0].outputs]:
        output.context = number - join.span[BASE]
    if entry.stage == _OPEN and event.ts <= entry.ts + join.rules.window:
        entry.emitted_action_weight = max(entry.emitted_action_weight, event.action_weight)
        entry.emitted_watched |= event.watched == YES
        entry.emitted_acted |= event.acted
        total = entry.finished + event.seconds
        if event.watched == YES and event.ts >= entry.restarted and total > entry.emitted_seconds:
            entry.emitted_seconds = total
    elif entry.stage == _CLOSED and event.ts <= entry.ts + join.rules.retention:
        _correct(join, entry, i)


@inner
def _report(join: JoinArrays, entry: Record, event: Record, i: int) -> None:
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
        _emit(join, kinds.PLAYED, entry, i).seconds = seconds
    elif seconds > entry.playing and event.ts >= entry.restarted:
        entry.playing = seconds
        _emit(join, kinds.PROGRESSED, entry, i).seconds = seconds
    entry.reported = max(entry.reported, event.ts)


@inner
def _correct(join: JoinArrays, entry: Record, i: int) -> None:
    grew = not entry.emitted_watched or _seconds(entry) > entry.emitted_seconds
    reweighted = entry.action_weight != entry.emitted_action_weight
    changed = (entry.playback != 0 and (grew or reweighted)) or entry.acted != entry.emitted_acted
    if entry.sample >= join.span[FIRST] and changed:
        _emit(join, kinds.CORRECTED, entry, i)
        _count_as_emitted(entry)


@inner
def _count_as_emitted(entry: Record) -> None:
    entry.emitted_watched, entry.emitted_seconds = entry.playback != 0, _seconds(entry)
    entry.emitted_action_weight, entry.emitted_acted = entry.action_weight, entry.acted


@inner
def _seconds(entry: Record) -> float:
    return entry.finished + entry.playing  # type: ignore[no-any-return]


@inner
def _entry(join: JoinArrays, number: int) -> Record:
    return join.entries[number - join.span[BASE]]


@inner
def _is_void(join: JoinArrays, number: int) -> bool:
    """Whether the entry has moved on, or its user has been forgotten."""
    entry = _entry(join, number)
    row = find(join.forgotten, entry.user)
    return bool(entry.stage == _MOVED or not entry.user or (row >= 0 and number < join.forgotten_before[row]))


@inner
def _identity(event: Record) -> int:
    return mix(mix(event.user, event.item), event.request or mix(np.int64(event.kind == IMPRESSION), event.ts))


@inner
def _find_identity(join: JoinArrays, identity: int) -> int:
    number = newest(join.by_identity, identity)
    while number >= join.span[FIRST]:
        entry = _entry(join, number)
        if entry.identity == identity and entry.stage != _MOVED:
            return number
        number -= entry.identity_link
    return 0


@inner
def _find_latest(join: JoinArrays, event: Record, unshown: bool) -> int:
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
def _closer(entry: Record, other: Record, ts: int) -> bool:
    """The latest entry up to `ts` wins; failing that, the earliest after it."""
    return (entry.ts > ts, abs(entry.ts - ts)) < (other.ts > ts, abs(other.ts - ts))


@inner
def _append(join: JoinArrays, events: Rows, i: int) -> int:
    event, at, row = events.head[i], join.rules.offsets, join.span[NEXT] - join.span[BASE]
    entry, scene = join.entries[row], events.keys[i, at.context_keys]  # A queue's free places are zeroed.
    _set_context(join.contexts, row, events.keys[i, at.context_keys + 1 :], events.values[i, at.context_values :])
    entry.identity, entry.pair = _identity(event), mix(event.user, event.item)
    entry.user, entry.item, entry.scene, entry.scene_weight = event.user, event.item, scene, event.scene_weight
    entry.ts, entry.reported, entry.requested = event.ts, NO_TIME, event.request != 0
    entry.action_weight = entry.emitted_action_weight = -1
    entry.stage, entry.claims, entry.position = _UNSHOWN, UNSET, event.position * (event.kind == IMPRESSION)
    return _enqueue(join, event)


@inner
def _set_context(contexts: Contexts, row: int, keys: Array, values: Array) -> None:
    for slot in range(contexts.keys.shape[1]):
        contexts.keys[row, slot] = keys[slot]
    for slot in range(contexts.values.shape[1]):
        contexts.values[row, slot] = values[slot]


@inner
def _enqueue(join: JoinArrays, event: Record) -> int:
    number = join.span[NEXT]
    join.span[NEXT] += 1
    entry = _entry(join, number)
    entry.arrived = arrival(event)
    entry.identity_link = link(join.by_identity, entry.identity, number)
    entry.pair_link = link(join.by_pair, entry.pair, number)
    return number  # type: ignore[no-any-return]


@inner
def _new_output(join: JoinArrays, kind: int, i: int) -> Record:
    output = join.outputs[join.cursor[0].outputs]
    join.cursor[0].outputs += 1
    output.kind, output.event = kind, i
    return output


@inner
def _emit(join: JoinArrays, kind: int, entry: Record, i: int) -> Record:
    output = _new_output(join, kind, i)
    output.sample, output.identity, output.playback = entry.sample, entry.identity, entry.playback
    output.user, output.item, output.ts = entry.user, entry.item, entry.ts
    output.scene, output.scene_weight, output.position = entry.scene, entry.scene_weight, entry.position
    output.acted, output.earlier_acted, output.hidden = entry.acted, entry.emitted_acted, entry.hidden
    output.watched, output.seconds, output.action_weight = entry.playback != 0, _seconds(entry), entry.action_weight
    output.earlier_watched, output.earlier_seconds = entry.emitted_watched, entry.emitted_seconds
    output.earlier_action_weight, output.stated = entry.emitted_action_weight, entry.claims != UNSET
    return output
