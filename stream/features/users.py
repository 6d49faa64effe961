"""Each user's profile, and their histories of recent watches, impressions, search tokens and hidden items."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nextwatch.core.changes import Changes, gather, log_change, new_log
from nextwatch.core.jit import Array, Record, inner, prefetch
from nextwatch.core.keyed import KeyedTable, Keys, claim, release, stale_row, touch
from nextwatch.core.rows import regrown, scatter
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import FeatureAxis, Resharding, Scope, State, Stateful, nest, record, stored, unnest
from nextwatch.stream.schema import CHANNEL, DURATION, FIRST_TAG, Schema
from nextwatch.stream.settings import WATCH_OUTCOMES

HISTORIES = 4
WATCHES, IMPRESSIONS, SEARCHES, HIDDEN = range(HISTORIES)  # the kinds of history; features read all but the last
RECENT_IMPRESSIONS = 128  # Most features read no more than these.
MAX_HIDDEN = 10_000  # items for each user
# What outcomes.py keeps of each user, for each outcome.
OUTCOME_SUMS = "impressions", "actual", "expected", "recent_actual", "recent_expected", "item_lifts", "audience_lifts"
PAGE = 8  # entries
# A history keeps this many more entries than features read. Features skip the entries of the sample's own instant,
# such as the other impressions of its request, and must still find enough older ones.
SLACK = 64
END_OF_TIME = -NO_TIME

ENTRY = record(
    ts=np.int64,
    key=np.int64,  # an item, or a search token
    playback=np.int32,
    channel=np.int32,
    topic=np.int32,
    scene=np.int32,
    duration=np.float32,
    watches=np.float32,  # of an impression, as expected; of a watch, 1 if it had an impression and else 0
    dwell=np.float32,  # of an impression, as expected; of a watch, its own
    attention=np.float32,  # of an impression, what its position got, summed over all those of the item so far
)
HEAD = record(updated=np.int64, newest=(np.int32, HISTORIES), length=(np.int32, HISTORIES))
_POOL = record(used=np.int64, limit=np.int64, free=np.int64)  # Page 0 stands for "none".


class UserArrays(NamedTuple):
    keys: Keys
    heads: Array
    tokens: Array
    numbers: Array
    outcomes: Array
    pages: Array  # ENTRY[pages, PAGE]
    older: Array  # each page's next older one, or the next free one
    pool: Array
    depths: Array  # how many entries of each history features read
    log: Array  # of the pages that change


class Users(Stateful):
    """The users' part of the feature store, bounded by evicting those who have been idle longest.

    `table` has a row for each user: the profile's categories `tokens` int64[users, slots], its `numbers`
    float32[users, numbers], the sums of its `outcomes` float32[users, sums, 2 + actions], and `heads`, which give
    the newest page and the length of each history.
    A history is a linked list of pages from one pool, ENTRY[pages, PAGE], so a user takes memory only as they need it.
    """

    table: KeyedTable = stored("table", Scope.USER)
    _pages: Array = stored("pages", Scope.USER)
    _older: Array = stored("older", Scope.USER)
    _pool: Array = stored("pool", Scope.USER)

    def __init__(self, schema: Schema, history: int, budget: int) -> None:
        self._schema, offsets = schema, schema.offsets
        self.table = KeyedTable(
            budget // 8,
            heads=np.zeros(0, HEAD),
            tokens=np.zeros((0, offsets.context_keys - offsets.user_keys), np.int64),
            numbers=np.zeros((0, offsets.context_values - offsets.user_values), np.float32),
            outcomes=np.zeros((0, len(OUTCOME_SUMS), 2 + len(schema.actions)), np.float32),
        )
        self.depths = np.array([max(history, 64), 512, 16, MAX_HIDDEN])
        self.longest = int(self.depths[:HIDDEN].max()) + SLACK + PAGE  # No history that features read is longer.
        self._pages, self._older = np.zeros((1, PAGE), ENTRY), np.zeros(1, np.int32)
        self._pool = np.array([(1, 0, 0)], _POOL)
        self._page_limit = max(budget * 7 // 8 // (PAGE * ENTRY.itemsize), 1024)
        self._log = new_log()
        self._unpublished = Changes(self._log)

    def arrays(self, events: int = 0, entries: int = 0) -> UserArrays:
        """For a kernel that may add up to `events` users and `entries` entries."""
        self.table.reserve(events)
        used = int(self._pool["used"][0])
        self._pool["limit"] = limit = max(self._page_limit, used)
        if min(used + entries, limit) > len(self._older):
            capacity = min((used + entries) * 3 // 2, limit)
            self._pages, self._older = (regrown(array, capacity, 0, used) for array in (self._pages, self._older))
        columns = self.table["heads"], self.table["tokens"], self.table["numbers"], self.table["outcomes"]
        return UserArrays(self.table.keys, *columns, self._pages, self._older, self._pool, self.depths, self._log)

    @property
    def occupancy(self) -> float:
        return min(max(self.table.occupancy, int(self._pool["used"][0]) / self._page_limit), 1)

    def state(self) -> State:
        used = self._pool["used"][0]
        return super().state() | {"pages": self._pages[:used], "older": self._older[:used]}

    def delta(self) -> State:
        pages = self._unpublished.take(self._pool["used"][0])
        changed = {"pages": gather(self._pages, pages), "older": gather(self._older, pages)}
        return nest("table", self.table.delta()) | changed | {"changed": pages, "pool": self._pool}

    def patch(self, delta: State) -> None:
        self.table.patch(unnest("table", delta))
        self.arrays(entries=int(delta["pool"]["used"][0] - self._pool["used"][0]))
        self._pool[:] = delta["pool"]
        scatter(self._pages, delta["changed"], delta["pages"])
        scatter(self._older, delta["changed"], delta["older"])

    def feature_axes(self) -> dict[str, FeatureAxis]:
        outcomes = {"table.outcomes": FeatureAxis([*WATCH_OUTCOMES, *self._schema.actions])}
        return self._schema.axes("user", "table.tokens", "table.numbers") | outcomes

    def select(self, state: State, old_rank: int, resharding: Resharding) -> State:
        """Only the pages of the selected users are kept, without page 0."""
        state = super().select(state, old_rank, resharding)
        newest, older = state["table.heads"]["newest"], state["older"]
        used, pages = np.zeros(len(older), bool), newest.ravel()
        while len(pages := pages[pages != 0]):
            used[pages], pages = True, older[pages]
        places = used.cumsum().astype(older.dtype)
        newest[:] = places[newest]
        return state | {"older": places[older[used]], "pages": state["pages"][used]}

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        start = 0
        for state in selected:
            for pages in (state["table.heads"]["newest"], state["older"]):
                pages[pages != 0] += start
            start += len(state["older"])
        state = super().combine(selected, resharding) | {"pool": np.array([(start + 1, 0, 0)], _POOL)}
        return state | {name: np.insert(state[name], 0, 0, axis=0) for name in ("older", "pages")}


@inner
def claim_user(users: UserArrays, key: int) -> int:
    """The user's row, which is made if the user is new."""
    row, new = claim(users.keys, key)
    if new:
        _erase(users, row)
    return row


@inner
def forget(users: UserArrays, key: int) -> None:
    row = release(users.keys, key)
    if row >= 0:
        _erase(users, row)


@inner
def _erase(users: UserArrays, row: int) -> None:
    head = users.heads[row]
    for kind in range(HISTORIES):
        _free_from(users, head.newest[kind])
        head.newest[kind] = head.length[kind] = 0
    head.updated = NO_TIME
    users.tokens[row] = 0
    users.numbers[row] = np.nan
    users.outcomes[row] = 0


@inner
def add_entry(users: UserArrays, row: int, kind: int) -> Record:
    """A new entry, for the caller to fill."""
    head = users.heads[row]
    if head.length[kind] % PAGE == 0:
        if head.length[kind] >= users.depths[kind] + SLACK + PAGE:
            _shorten(users, head, kind)
        page = _new_page(users, row)
        users.older[page], head.newest[kind] = head.newest[kind], page
    head.length[kind] += 1
    log_change(users.log, head.newest[kind])
    return users.pages[head.newest[kind], (head.length[kind] - 1) % PAGE]


@inner
def set_item(entry: Record, item: int, scene: int, tokens: Array, numbers: Array) -> None:
    """An entry keeps the item's attributes as they were then, and only 32 bits of each category's key."""
    entry.key, entry.scene = item, scene
    entry.channel, entry.topic, entry.duration = tokens[CHANNEL], tokens[FIRST_TAG], numbers[DURATION]


@inner
def _shorten(users: UserArrays, head: Record, kind: int) -> None:
    page, pages = head.newest[kind], (users.depths[kind] + SLACK) // PAGE
    for _ in range(pages - 1):
        page = users.older[page]
    _free_from(users, users.older[page])
    users.older[page], head.length[kind] = 0, pages * PAGE
    log_change(users.log, page)


@inner
def _new_page(users: UserArrays, row: int) -> int:
    pool = users.pool[0]
    while not pool.free and pool.used >= pool.limit:
        victim = stale_row(users.keys)
        if victim != row:
            _erase(users, victim)
        touch(users.keys, victim)  # so that `stale_row` finds someone else next time
    page = pool.free or pool.used
    if pool.free:
        pool.free = users.older[page]
    else:
        pool.used += 1
    return page  # type: ignore[no-any-return]


@inner
def _free_from(users: UserArrays, page: int) -> None:
    while page:
        older = users.older[page]
        for entry in users.pages[page]:  # What a user asked to have forgotten must not linger in a free page.
            entry.ts = entry.key = entry.playback = entry.channel = entry.topic = entry.scene = 0
            entry.duration = entry.watches = entry.dwell = entry.attention = 0
        users.older[page], users.pool[0].free = users.pool[0].free, page
        log_change(users.log, page)
        page = older


@inner
def prefetch_histories(users: UserArrays, row: int) -> None:
    for kind in (WATCHES, IMPRESSIONS):
        page = users.heads[row].newest[kind] if row >= 0 else 0
        for _ in range(users.depths[kind] // PAGE + 1):
            if page:
                prefetch(users.pages, page)
                page = users.older[page]


@inner
def recent(users: UserArrays, row: int, kind: int, before: int, playback: int, depth: int, out: Array) -> int:
    """Fill `out`, newest first, with up to `depth` entries from before `before`, less `playback`. Returns how many."""
    if row < 0:
        return 0
    page, at, count = users.heads[row].newest[kind], (users.heads[row].length[kind] - 1) % PAGE, 0
    while page and count < depth:
        entry = users.pages[page, at]
        if entry.ts < before and (entry.playback != playback or not playback):
            place = count
            while place and out[place - 1].ts < entry.ts:  # Arrival order is nearly time order.
                out[place] = out[place - 1]
                place -= 1
            out[place] = entry
            count += 1
        page, at = (page, at - 1) if at else (users.older[page], PAGE - 1)
    return count


@inner
def hide(users: UserArrays, row: int, item: int, ts: int) -> None:
    """Add the item to those that the user has hidden, and take it out of their watch history."""
    _retire(users, row, WATCHES, item)
    if not _holds(users, row, HIDDEN, item):
        entry = add_entry(users, row, HIDDEN)
        entry.ts, entry.key = ts, item


@inner
def _holds(users: UserArrays, row: int, kind: int, item: int) -> bool:
    page = users.heads[row].newest[kind]
    while page:
        for entry in users.pages[page]:
            if entry.key == item:
                return True
        page = users.older[page]
    return False


@inner
def _retire(users: UserArrays, row: int, kind: int, item: int) -> None:
    """Date the item's entries at the end of time, so that `recent` passes over them."""
    page = users.heads[row].newest[kind]
    while page:
        for entry in users.pages[page]:
            if entry.key == item:
                entry.ts = END_OF_TIME
                log_change(users.log, page)
        page = users.older[page]


@inner
def list_keys(users: UserArrays, row: int, kind: int, out: Array) -> None:
    """Fill `out` with the keys of a whole history, in no order and with zeros among them."""
    page, count = users.heads[row].newest[kind], 0
    while page:
        for entry in users.pages[page]:
            out[count] = entry.key
            count += 1
        page = users.older[page]


@inner
def set_dwell(users: UserArrays, row: int, playback: int, dwell: float) -> None:
    """Update the entry of a playback that has gone on."""
    page = users.heads[row].newest[WATCHES]
    while page:
        for entry in users.pages[page]:
            if entry.playback == playback:
                entry.dwell = dwell
                log_change(users.log, page)
                return
        page = users.older[page]
