"""The join's loop: matches each event with its entry, follows playbacks, closes windows, and emits the outputs."""

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.keyed import claim
from nextwatch.core.rows import BASE, FIRST, NEXT, Rows
from nextwatch.core.settings import NO_TIME
from nextwatch.stream.join import output as kinds
from nextwatch.stream.join.chains import link
from nextwatch.stream.join.entries import (
    CLOSED,
    MOVED,
    OPEN,
    UNSHOWN,
    Contexts,
    Fetched,
    JoinArrays,
    entry_at,
    find_entry,
    find_fetched,
    identity_of,
    is_forgotten,
    is_restart,
    seconds_of,
)
from nextwatch.stream.schema import ACCEPTED, ACTION, DRAIN, DUPLICATE, IMPRESSION, NO, TICK, UNSET, WATCH, YES
from nextwatch.stream.screening.clock import arrival, date_arrivals, waiting_since


@kernel
def match(join: JoinArrays, events: Rows, fetched: Fetched) -> None:
    join.cursor[0].outputs = 0
    for i, event in enumerate(events.head):
        _close_due(join, event, i)
        if event.fate != ACCEPTED or event.kind in (TICK, DRAIN):
            continue
        if event.forget == YES and event.user:
            join.forgotten_before[claim(join.forgotten, event.user)[0]] = join.span[NEXT]
            _new_output(join, kinds.FORGOTTEN, i).user = event.user
            continue
        if event.kind in (IMPRESSION, WATCH, ACTION):
            _take(join, events, i, fetched)
        if event.fate == ACCEPTED:
            _new_output(join, kinds.NOTED, i)


@inner
def _close_due(join: JoinArrays, event: Record, i: int) -> None:
    span, cursor = join.span, join.cursor[0]
    date_arrivals(join.entries[span[FIRST] - span[BASE] : span[NEXT] - span[BASE]], event)
    over_budget = span[NEXT] - join.rules.limit
    while cursor.closing < span[NEXT]:
        entry = entry_at(join, cursor.closing)
        if entry.stage == OPEN:
            due = waiting_since(entry, event) + join.rules.window < event.now
            if not (due or event.kind == DRAIN or cursor.closing < over_budget):
                break
            _close(join, cursor.closing, i)
        cursor.closing += 1


@inner
def _close(join: JoinArrays, number: int, i: int) -> None:
    entry = entry_at(join, number)
    disputed = entry.claims == NO | YES
    join.cursor[0].conflicts += disputed
    dropped = (disputed and join.rules.drop_conflicts) or is_forgotten(join, entry)
    output = _emit(join, kinds.DROPPED if dropped else kinds.CLOSED, entry, i)
    output.watched, output.seconds = entry.emitted_watched, entry.emitted_seconds
    output.action_weight, output.acted = entry.emitted_action_weight, entry.emitted_acted
    entry.stage = CLOSED
    join.cursor[0].open_windows -= 1
    if dropped:
        entry.sample = 0
    _correct(join, entry, i)


@inner
def _take(join: JoinArrays, events: Rows, i: int, fetched: Fetched) -> None:
    event = events.head[i]
    row = find_fetched(join, fetched, event, i)
    if row >= 0 and is_forgotten(join, fetched.entries[row]):
        event.fate = DUPLICATE
        return
    if row >= 0:
        _bring_back(join, fetched, row, event)
    number = find_entry(join, event)
    if number and is_forgotten(join, entry_at(join, number)):
        event.fate = DUPLICATE
    elif event.kind == IMPRESSION:
        _impression(join, events, i, number)
    else:
        _apply(join, entry_at(join, number or _append(join, events, i)), event, i)


@inner
def _bring_back(join: JoinArrays, fetched: Fetched, row: int, event: Record) -> None:
    new = join.span[NEXT] - join.span[BASE]
    join.entries[new] = fetched.entries[row]
    _set_context(join.contexts, new, fetched.contexts.keys[row], fetched.contexts.values[row])
    _enqueue(join, event)


@inner
def _impression(join: JoinArrays, events: Rows, i: int, found: int) -> None:
    """`found` is the number of an earlier row of this impression, or of its early watch, or 0."""
    event = events.head[i]
    if found and entry_at(join, found).stage != UNSHOWN:
        entry = entry_at(join, found)
        event.fate = DUPLICATE
        if entry.stage == OPEN:
            _emit(join, kinds.REPEATED, entry, i)
    else:
        entry = entry_at(join, _append(join, events, i))
        if found:
            _adopt(join, entry, entry_at(join, found))
        entry.stage, entry.sample = OPEN, entry.number
        join.cursor[0].open_windows += 1
        _count_as_emitted(entry)
        _emit(join, kinds.SHOWN, entry, i)
    if event.ts <= entry.ts + join.rules.window:
        entry.claims |= event.watched
    _apply(join, entry, event, i)


@inner
def _adopt(join: JoinArrays, entry: Record, early: Record) -> None:
    """Give an impression the outcome that arrived before it."""
    entry.playback, entry.restarted, entry.reported = early.playback, early.restarted, early.reported
    entry.finished, entry.playing, entry.action_weight = early.finished, early.playing, early.action_weight
    entry.acted, entry.hidden = early.acted, early.hidden
    early.stage = MOVED
    join.cursor[0].unmatched -= early.playback != 0


@inner
def _apply(join: JoinArrays, entry: Record, event: Record, i: int) -> None:
    """Take in what the event says of the outcome."""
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
    if entry.stage == OPEN and event.ts <= entry.ts + join.rules.window:
        entry.emitted_action_weight = max(entry.emitted_action_weight, event.action_weight)
        entry.emitted_watched |= event.watched == YES
        entry.emitted_acted |= event.acted
        total = entry.finished + event.seconds
        if event.watched == YES and event.ts >= entry.restarted and total > entry.emitted_seconds:
            entry.emitted_seconds = total
    elif entry.stage == CLOSED:
        _correct(join, entry, i)


@inner
def _report(join: JoinArrays, entry: Record, event: Record, i: int) -> None:
    seconds = np.float32(0 if np.isnan(event.seconds) else event.seconds)
    restart = is_restart(entry, event, join.rules)
    if restart or not entry.playback:
        join.cursor[0].unmatched += entry.stage == UNSHOWN and not restart
        entry.restarted = event.ts if restart else NO_TIME
        entry.finished += entry.playing
        entry.playing, entry.playback = seconds, np.int32(mix(entry.identity, event.ts) | 1)
        _emit(join, kinds.PLAYED, entry, i).seconds = seconds
    elif seconds > entry.playing and event.ts >= entry.restarted:
        entry.playing = seconds
        _emit(join, kinds.PROGRESSED, entry, i).seconds = seconds
    entry.was_closest |= not event.request
    entry.reported = max(entry.reported, event.ts)


@inner
def _correct(join: JoinArrays, entry: Record, i: int) -> None:
    grew = not entry.emitted_watched or seconds_of(entry) > entry.emitted_seconds
    reweighted = entry.action_weight != entry.emitted_action_weight
    changed = (entry.playback != 0 and (grew or reweighted)) or entry.acted != entry.emitted_acted
    if entry.sample and changed:
        _emit(join, kinds.CORRECTED, entry, i)
        _count_as_emitted(entry)


@inner
def _count_as_emitted(entry: Record) -> None:
    entry.emitted_watched, entry.emitted_seconds = entry.playback != 0, seconds_of(entry)
    entry.emitted_action_weight, entry.emitted_acted = entry.action_weight, entry.acted


@inner
def _append(join: JoinArrays, events: Rows, i: int) -> int:
    event, at, row = events.head[i], join.rules.offsets, join.span[NEXT] - join.span[BASE]
    entry, scene = join.entries[row], events.keys[i, at.context_keys]  # A queue's free places are zeroed.
    _set_context(join.contexts, row, events.keys[i, at.context_keys + 1 :], events.values[i, at.context_values :])
    entry.identity, entry.pair = identity_of(event), mix(event.user, event.item)
    entry.user, entry.item, entry.scene, entry.scene_weight = event.user, event.item, scene, event.scene_weight
    entry.ts, entry.reported, entry.requested = event.ts, NO_TIME, event.request != 0
    entry.action_weight = entry.emitted_action_weight = -1
    entry.stage, entry.claims, entry.position = UNSHOWN, UNSET, event.position * (event.kind == IMPRESSION)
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
    entry = entry_at(join, number)
    entry.number, entry.arrived = number, arrival(event)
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
    output.entry = entry.number - join.span[BASE]
    output.user, output.item, output.ts = entry.user, entry.item, entry.ts
    output.scene, output.scene_weight, output.position = entry.scene, entry.scene_weight, entry.position
    output.acted, output.earlier_acted, output.hidden = entry.acted, entry.emitted_acted, entry.hidden
    output.watched, output.seconds, output.action_weight = entry.playback != 0, seconds_of(entry), entry.action_weight
    output.earlier_watched, output.earlier_seconds = entry.emitted_watched, entry.emitted_seconds
    output.earlier_action_weight, output.stated = entry.emitted_action_weight, entry.claims != UNSET
    return output
