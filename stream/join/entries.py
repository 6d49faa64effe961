"""The join's entries, and the rules of attribution: which entry an event belongs to."""

from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, Record, inner, kernel
from nextwatch.core.keyed import Keys, find
from nextwatch.core.rows import BASE, FIRST
from nextwatch.core.settings import SECOND
from nextwatch.core.state import record
from nextwatch.stream.join.chains import newest
from nextwatch.stream.schema import ACCEPTED, ACTION, IMPRESSION, WATCH, YES, Offsets

SKEW = 5 * SECOND  # Without a request id, a watch may be dated this far before its impression.
SEARCH_DEPTH = 64  # Without a request id, a watch looks among this many entries of its user and item.

# An entry's stages: its window is open, or closed; it is a playback with no impression yet; an impression took it over.
OPEN, CLOSED, UNSHOWN, MOVED = range(4)
ENTRY = record(
    number=np.int64,  # its place in the queue, counted from 1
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
    was_closest=np.bool_,  # a report with no request id has gone to it
    claims=np.uint8,  # what its own rows say of `watched`: NO, YES, or both bits
    stage=np.uint8,
)
CURSOR = record(closing=np.int64, open_windows=np.int64, outputs=np.int64, conflicts=np.int64, unmatched=np.int64)


class Rules(NamedTuple):
    window: int
    retention: int  # a window and a horizon
    pause: int
    limit: int  # on the entries from the oldest open one on
    drop_conflicts: bool
    offsets: Offsets


class Contexts(NamedTuple):
    """For each entry, the user's own context features that came with it. The scene is in the entry itself."""

    keys: Array
    values: Array


class JoinArrays(NamedTuple):
    """The state of a `Join`, as the loop takes it."""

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


class Fetched(NamedTuple):
    """Entries from disk, newest first, of which event `i` may belong to those from `starts[i]` up to `stops[i]`."""

    entries: Array
    contexts: Contexts
    starts: Array
    stops: Array


@inner
def entry_at(join: JoinArrays, number: int) -> Record:
    return join.entries[number - join.span[BASE]]


@inner
def identity_of(event: Record) -> int:
    return mix(mix(event.user, event.item), event.request or mix(np.int64(event.kind == IMPRESSION), event.ts))


@inner
def seconds_of(entry: Record) -> float:
    return entry.finished + entry.playing  # type: ignore[no-any-return]


@inner
def is_forgotten(join: JoinArrays, entry: Record) -> bool:
    row = find(join.forgotten, entry.user)
    return bool(not entry.user or (row >= 0 and entry.number < join.forgotten_before[row]))


@inner
def is_restart(entry: Record, event: Record, rules: Rules) -> bool:
    """Whether a report is of another playback than the entry's current one."""
    return bool(
        entry.playback != 0
        and event.kind == WATCH
        and event.watched == YES
        and not event.request
        and event.ts > entry.reported + rules.pause
        and (entry.playing == 0 if np.isnan(event.seconds) else event.seconds < entry.playing)
    )


@inner
def _start_of(event: Record) -> int:
    """When a report's playback began, if it was not paused. It is earlier than that if the report bears that time."""
    is_timed = event.kind != IMPRESSION and event.watched == YES and event.seconds > 0
    return event.ts - np.int64(np.float64(event.seconds) * SECOND) if is_timed else event.ts  # type: ignore[no-any-return]


@inner
def _fits(entry: Record, event: Record, rules: Rules) -> bool:
    """Whether the event may belong to this entry of its user and item, by their times and request ids."""
    reach, same = rules.retention, entry.identity == identity_of(event)
    start, latest = _start_of(event), max(entry.ts, entry.reported)
    if entry.stage == MOVED or start > latest + reach or (entry.requested and event.request and not same):
        return False
    if entry.stage == UNSHOWN:
        began = min(entry.ts, latest - np.int64(np.float64(seconds_of(entry)) * SECOND))
        return bool(began <= event.ts + reach and (same or event.kind != IMPRESSION or entry.ts >= event.ts - SKEW))
    if event.kind == IMPRESSION:
        return bool(same and abs(entry.ts - event.ts) <= reach)
    goes_on = entry.playback != 0 and not is_restart(entry, event, rules)
    return bool(entry.ts <= event.ts + (reach if same else SKEW) and (start <= entry.ts + reach or goes_on))


@inner
def _is_closer(entry: Record, other: Record, ts: int) -> bool:
    """The latest entry up to `ts` wins; failing that, the earliest after it."""
    return (entry.ts > ts, abs(entry.ts - ts)) < (other.ts > ts, abs(other.ts - ts))


@inner
def _has_identity(event: Record) -> bool:
    return bool(event.kind == IMPRESSION or event.request)


@inner
def is_redelivery(entry: Record, event: Record) -> bool:
    """This can still be told of an entry that has been erased."""
    return bool(event.kind == IMPRESSION and entry.identity == identity_of(event) and entry.ts == event.ts)


@inner
def find_entry(join: JoinArrays, event: Record) -> int:
    """The number of the entry in memory that the event belongs to, or 0. Only a redelivery finds a forgotten one."""
    identity, best = identity_of(event), 0
    number = newest(join.by_identity, identity) if _has_identity(event) else 0
    while number >= join.span[FIRST]:
        entry = entry_at(join, number)
        if entry.identity == identity:
            if not is_forgotten(join, entry):
                best = best or number * _fits(entry, event, join.rules)
            elif is_redelivery(entry, event):
                return number
        number -= entry.identity_link
    if best:
        return best
    pair = mix(event.user, event.item)
    number, looked = newest(join.by_pair, pair), 0
    while number >= join.span[FIRST] and looked < SEARCH_DEPTH:
        entry = entry_at(join, number)
        if entry.pair == pair and not is_forgotten(join, entry):
            looked += 1
            if _fits(entry, event, join.rules) and (not best or _is_closer(entry, entry_at(join, best), event.ts)):
                best = number
        number -= entry.pair_link
    return best


@inner
def find_fetched(join: JoinArrays, fetched: Fetched, event: Record, i: int) -> int:
    """Like `find_entry`, but among the entries from disk that have no newer copy in memory. Returns a row, or -1."""
    best, exact = -1, False
    if fetched.starts[i] == fetched.stops[i] or _is_in_memory(join, event):
        return best
    for row in range(fetched.starts[i], fetched.stops[i]):
        entry = fetched.entries[row]
        if is_forgotten(join, entry):
            if is_redelivery(entry, event):
                return row
        elif not exact and _fits(entry, event, join.rules) and not _has_copy(join, entry):
            exact = _has_identity(event) and entry.identity == identity_of(event)
            if exact or best < 0 or _is_closer(entry, fetched.entries[best], event.ts):
                best = row
    return best


@inner
def _has_copy(join: JoinArrays, of: Record) -> bool:
    number = newest(join.by_identity, of.identity)
    while number >= join.span[FIRST]:
        entry = entry_at(join, number)
        if entry.identity == of.identity and entry.ts == of.ts:
            return True
        number -= entry.identity_link
    return False


@inner
def _is_in_memory(join: JoinArrays, event: Record) -> bool:
    """Whether a watch or an action follows closely on an entry in memory, so that the disk need not be searched.

    The disk is searched before a chunk of events. So what is true then stays true while the chunk is taken in.
    """
    key = identity_of(event) if event.request else mix(event.user, event.item)
    number, looked = newest(join.by_identity if event.request else join.by_pair, key), 0
    while number >= join.span[FIRST] and event.kind != IMPRESSION:
        entry = entry_at(join, number)
        if key == (entry.identity if event.request else entry.pair) and not is_forgotten(join, entry):
            looked += 1
            latest = max(entry.ts, entry.reported) if event.request or entry.was_closest else entry.ts
            if looked == SEARCH_DEPTH or entry.ts <= event.ts <= latest + join.rules.window:
                return True
        number -= entry.identity_link if event.request else entry.pair_link
    return False


@kernel
def searches(join: JoinArrays, events: Array, pairs: Array, identities: Array, since: Array) -> None:
    """For each event whose entry may be on disk: its keys, and the time that the entry must have been active since."""
    for i, event in enumerate(events):
        if event.fate == ACCEPTED and event.kind in (IMPRESSION, WATCH, ACTION) and not _is_in_memory(join, event):
            pairs[i], since[i] = mix(event.user, event.item), _start_of(event) - join.rules.retention
            identities[i] = identity_of(event) if event.kind == IMPRESSION else 0
