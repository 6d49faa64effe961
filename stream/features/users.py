"""Each user's profile, and their histories of watches, impressions, search tokens and hidden items."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nextwatch.core.changes import Changes, differing, gather, log_change, new_log
from nextwatch.core.jit import Array, Record, inner, kernel, prefetch
from nextwatch.core.keyed import KeyedTable, Keys, claim, find, release, touch
from nextwatch.core.rows import regrown, scatter
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import FeatureAxis, Resharding, Scope, State, Stateful, nest, record, stored, unnest
from nextwatch.stream.schema import CHANNEL, DURATION, FIRST_TAG, Schema
from nextwatch.stream.settings import WATCH_OUTCOMES

HISTORIES = 5
# The kinds of history. Features read the first three, which hold entries. The others hold only the keys of items that
# are not to be recommended: those that the user hid, and those of the watches that have left WATCHES.
WATCHES, IMPRESSIONS, SEARCHES, HIDDEN, OLD_WATCHES = range(HISTORIES)
RECENT_IMPRESSIONS = 128  # Most features read no more than these.
MAX_HIDDEN, MAX_WATCHED = 10_000, 100_000  # for each user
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
PAGE_KEYS = PAGE * ENTRY.itemsize // 8  # so many bare keys fit in a page
MERGE_PAGES = 16  # A merge frees pages as it takes them, but may be so many ahead.
HEAD = record(updated=np.int64, newest=(np.int32, HISTORIES), length=(np.int32, HISTORIES))
_EVICTION_SAMPLE, _WIDE_SAMPLE = 16, 1024  # users
_POOL = record(used=np.int64, limit=np.int64, free=np.int64)  # Page 0 stands for "none".


class UserArrays(NamedTuple):
    keys: Keys
    heads: Array
    tokens: Array
    numbers: Array
    outcomes: Array
    pages: Array  # ENTRY[pages, PAGE]
    page_keys: Array  # the same memory, as int64[pages, PAGE_KEYS]
    older: Array  # each page's next older one, or the next free one
    pool: Array
    depths: Array  # how much of each history is read
    log: Array  # of the pages that change


class Users(Stateful):
    """The users' part of the feature store, bounded by evicting what it has of those who have been idle longest.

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
        self._page_limit = max(budget * 7 // 8 // (PAGE * ENTRY.itemsize), 1024)
        most = self._page_limit * PAGE_KEYS // 8  # Even the smallest pool must hold the two users of a merge.
        self.depths = np.array([max(history, 64), 512, 16, min(MAX_HIDDEN, most), min(MAX_WATCHED, most)])
        self.longest = int(self.depths[:HIDDEN].max()) + SLACK + PAGE  # No history that features read is longer.
        self._pages, self._older = np.zeros((1, PAGE), ENTRY), np.zeros(1, np.int32)
        self._pool = np.array([(1, 0, 0)], _POOL)
        self._log = new_log()
        self._unpublished = Changes(self._log)

    def arrays(self, events: int = 0, entries: int = 0) -> UserArrays:
        """For a kernel that may add up to `events` users and `entries` entries."""
        self.table.reserve(events)
        self._reserve_pages(entries, self._pages, self._older)
        columns = self.table["heads"], self.table["tokens"], self.table["numbers"], self.table["outcomes"]
        pages = self._pages, self._pages.view(np.int64), self._older, self._pool
        return UserArrays(self.table.keys, *columns, *pages, self.depths, self._log)

    def _reserve_pages(self, extra: int, *arrays: Array) -> None:
        """If there is no room for `extra` more pages, make new arrays of pages and links that begin with these."""
        used = int(self._pool["used"][0])
        self._pool["limit"] = limit = max(self._page_limit, used)
        if min(used + extra, limit) > len(self._older):
            # Pages take no memory until they are used, whereas a late copy would double what they take.
            capacity = limit if used + extra > limit // 16 else 2 * (used + extra)
            self._pages, self._older = (regrown(array, capacity, 0, used) for array in arrays)

    def items(self, users: Array, kinds: Array) -> list[Array]:
        """For each user, the keys in those of their histories that `kinds` bool[users, HISTORIES] marks."""
        rows, lengths = self.table.find(users), np.zeros(kinds.shape, np.int64)
        lengths[rows >= 0] = self.table["heads"]["length"][rows[rows >= 0]] * kinds[rows >= 0]
        keys, ends = np.empty(lengths.sum(), np.int64), lengths.sum(axis=1).cumsum()
        _list_keys(self.arrays(), rows, lengths, keys)
        return np.split(keys, ends)[:-1]

    def take_over(self, source: Users, users: Array) -> None:
        """Move the histories that `source` has of these users into this table."""
        arrays = self.arrays(len(users), int(source._pool["used"][0]) + MERGE_PAGES * len(users))
        _take_over(source.arrays(), arrays, users, np.zeros((2, self.longest), ENTRY))

    @property
    def occupancy(self) -> float:
        return min(max(self.table.occupancy, int(self._pool["used"][0]) / self._page_limit), 1)

    def state(self) -> State:
        used = self._pool["used"][0]
        return super().state() | {"pages": self._pages[:used], "older": self._older[:used]}

    def restore(self, state: State) -> None:
        super().restore(state | {name: state[name][:0] for name in ("pages", "older")})
        self._reserve_pages(0, state["pages"], state["older"])

    def delta(self) -> State:
        pages = self._unpublished.take(self._pool["used"][0])
        changed = {"pages": gather(self._pages, pages), "older": gather(self._older, pages)}
        return nest("table", self.table.delta()) | changed | {"changed": pages, "pool": self._pool}

    def delta_to(self, state: State) -> State:
        own, names = self.state(), ("pages", "older")
        pages = differing([own[name] for name in names], [state[name] for name in names])
        return super().delta_to(state) | {name: gather(state[name], pages) for name in names} | {"changed": pages}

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
        _free_from(users, _detach(head, kind))
    head.updated = NO_TIME
    users.tokens[row] = 0
    users.numbers[row] = np.nan
    users.outcomes[row] = 0


@inner
def _detach(head: Record, kind: int) -> int:
    """Empty a history. Returns its newest page, for the caller to free."""
    page = head.newest[kind]
    head.newest[kind] = head.length[kind] = 0
    return page  # type: ignore[no-any-return]


@inner
def add_entry(users: UserArrays, row: int, kind: int) -> Record:
    """A new entry, for the caller to fill."""
    page, at = _add_place(users, row, kind)
    return users.pages[page, at]


@inner
def _add_place(users: UserArrays, row: int, kind: int) -> tuple[int, int]:
    dropped = _shorten(users, users.heads[row], kind, PAGE)
    while dropped:
        if kind == WATCHES:
            for entry in users.pages[dropped]:
                _add_key(users, row, OLD_WATCHES, entry.key)
        dropped = _free(users, dropped)
    return _lengthen(users, row, kind, PAGE)


@inner
def _add_key(users: UserArrays, row: int, kind: int, key: int) -> None:
    _free_from(users, _shorten(users, users.heads[row], kind, PAGE_KEYS))
    page, at = _lengthen(users, row, kind, PAGE_KEYS)
    users.page_keys[page, at] = key


@inner
def set_item(entry: Record, item: int, scene: int, tokens: Array, numbers: Array) -> None:
    """An entry keeps the item's attributes as they were then, and only 32 bits of each category's key."""
    entry.key, entry.scene = item, scene
    entry.channel, entry.topic, entry.duration = tokens[CHANNEL], tokens[FIRST_TAG], numbers[DURATION]


@inner
def _lengthen(users: UserArrays, row: int, kind: int, page_size: int) -> tuple[int, int]:
    """Add a place to a history. Returns its page, and where in that it is."""
    head = users.heads[row]
    at = head.length[kind] % page_size
    if not at:
        page = _new_page(users, row)
        users.older[page], head.newest[kind] = head.newest[kind], page
    head.length[kind] += 1
    log_change(users.log, head.newest[kind])
    return head.newest[kind], at


@inner
def _shorten(users: UserArrays, head: Record, kind: int, page_size: int) -> int:
    """Cut the oldest pages off a history that is full. Returns the newest of those, for the caller to free, or 0."""
    if head.length[kind] % page_size or head.length[kind] < users.depths[kind] + SLACK + page_size:
        return 0
    page, pages = head.newest[kind], (users.depths[kind] + SLACK) // page_size
    for _ in range(pages - 1):
        page = users.older[page]
    dropped, users.older[page], head.length[kind] = users.older[page], 0, pages * page_size
    log_change(users.log, page)
    return dropped  # type: ignore[no-any-return]


@inner
def _new_page(users: UserArrays, row: int) -> int:
    pool = users.pool[0]
    while not pool.free and pool.used >= pool.limit:
        _evict(users, row)
    page = pool.free or pool.used
    if pool.free:
        pool.free = users.older[page]
    else:
        pool.used += 1
    return page  # type: ignore[no-any-return]


@inner
def _evict(users: UserArrays, spared: int) -> None:
    """Free some pages. Of the next few users who have any, the idlest who has impressions loses those.

    Only if none of many has impressions is the idlest erased. Successive calls go round the whole table.
    """
    meta, owners, sampled, victim, shown = users.keys.meta[0], users.keys.owners, 0, -1, False
    for _ in range(meta.count):
        row, meta.hand = meta.hand, (meta.hand + 1) % meta.count
        lengths = users.heads[row].length
        if row != spared and lengths.any():
            has_impressions, sampled = lengths[IMPRESSIONS] > 0, sampled + 1
            if victim < 0 or (not has_impressions, owners[row].used) < (not shown, owners[victim].used):
                victim, shown = row, has_impressions
            if sampled >= (_EVICTION_SAMPLE if shown else _WIDE_SAMPLE):
                break
    if shown:
        _drop_impressions(users, victim)
    else:
        _erase(users, victim)
    log_change(users.keys.log, victim)


@inner
def _drop_impressions(users: UserArrays, row: int) -> None:
    """They take most of the room, and say least of a user. The watches then count as having had no impression."""
    _free_from(users, _detach(users.heads[row], IMPRESSIONS))
    page = users.heads[row].newest[WATCHES]
    while page:
        for entry in users.pages[page]:
            entry.watches = 0
        log_change(users.log, page)
        page = users.older[page]


@inner
def _free(users: UserArrays, page: int) -> int:
    """Returns the page that this one led to."""
    older = users.older[page]
    users.page_keys[page] = 0  # What a user asked to have forgotten must not linger in a free page.
    users.older[page], users.pool[0].free = users.pool[0].free, page
    log_change(users.log, page)
    return older  # type: ignore[no-any-return]


@inner
def _free_from(users: UserArrays, page: int) -> None:
    while page:
        page = _free(users, page)


@inner
def _newest(head: Record, kind: int, page_size: int) -> tuple[int, int]:
    """Where a walk through a history begins: a page, and a place in it. It ends at page 0."""
    return head.newest[kind], (head.length[kind] - 1) % page_size


@inner
def _previous(older: Array, page: int, at: int, page_size: int) -> tuple[int, int]:
    return (page, at - 1) if at else (older[page], page_size - 1)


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
    (page, at), count = _newest(users.heads[row], kind, PAGE), 0
    while page and count < depth:
        entry = users.pages[page, at]
        if entry.ts < before and (entry.playback != playback or not playback):
            place = count
            while place and out[place - 1].ts < entry.ts:  # Arrival order is nearly time order.
                out[place] = out[place - 1]
                place -= 1
            out[place] = entry
            count += 1
        page, at = _previous(users.older, page, at, PAGE)
    return count


@inner
def set_dwell(users: UserArrays, row: int, playback: int, dwell: float) -> None:
    """Update the entry of a playback that has gone on."""
    page, at = _newest(users.heads[row], WATCHES, PAGE)
    while page and users.pages[page, at].playback != playback:
        page, at = _previous(users.older, page, at, PAGE)
    if page:
        users.pages[page, at].dwell = dwell
        log_change(users.log, page)


@inner
def hide(users: UserArrays, row: int, item: int) -> None:
    """Add the item to those that the user has hidden, and take it out of their watch history."""
    page, at = _newest(users.heads[row], WATCHES, PAGE)
    while page:
        if users.pages[page, at].key == item:
            users.pages[page, at].ts = END_OF_TIME  # so that `recent` passes over it
            log_change(users.log, page)
        page, at = _previous(users.older, page, at, PAGE)
    if not _is_hidden(users, row, item):
        _add_key(users, row, HIDDEN, item)


@inner
def _is_hidden(users: UserArrays, row: int, item: int) -> bool:
    page, at = _newest(users.heads[row], HIDDEN, PAGE_KEYS)
    while page and users.page_keys[page, at] != item:
        page, at = _previous(users.older, page, at, PAGE_KEYS)
    return page != 0


@kernel
def _list_keys(users: UserArrays, rows: Array, lengths: Array, out: Array) -> None:
    count = 0
    for i, row in enumerate(rows):
        for kind in range(HISTORIES):
            page_size = PAGE if kind < HIDDEN else PAGE_KEYS
            page, at = _newest(users.heads[row], kind, page_size) if lengths[i, kind] else (0, 0)
            while page:
                out[count] = users.pages[page, at].key if kind < HIDDEN else users.page_keys[page, at]
                (page, at), count = _previous(users.older, page, at, page_size), count + 1


@inner
def merge(source: UserArrays, giver: int, users: UserArrays, taker: int, scratch: Array) -> None:
    """Move the histories of the user `giver` to `taker`, unless that is 0, and erase `giver`.

    `source` may be `users`. `scratch` is ENTRY[2, longest].
    """
    if taker and find(source.keys, giver) >= 0:
        row = claim_user(users, taker)
        given = find(source.keys, giver)
        if given >= 0:  # To make room, `giver` may have been evicted.
            touch(source.keys, given)
            for kind in range(HISTORIES - 1, -1, -1):  # Hidden items come before the watches that they rule out.
                if kind < HIDDEN:
                    _merge_entries(source, given, users, row, kind, scratch)
                else:
                    _merge_keys(source, given, users, row, kind)
    forget(source, giver)


@inner
def _merge_entries(source: UserArrays, given: int, users: UserArrays, row: int, kind: int, scratch: Array) -> None:
    """Write the history anew, with the entries of both in time order."""
    theirs, own, end = scratch[0], scratch[1], np.int64(END_OF_TIME)
    theirs_left = recent(source, given, kind, end, np.int32(0), len(theirs), theirs)  # type: ignore[arg-type]
    own_left = recent(users, row, kind, end, np.int32(0), len(own), own)  # type: ignore[arg-type]
    _free_from(source, _detach(source.heads[given], kind))
    _free_from(users, _detach(users.heads[row], kind))
    while theirs_left or own_left:
        if own_left and not (theirs_left and theirs[theirs_left - 1].ts < own[own_left - 1].ts):
            entry, own_left = own[own_left - 1], own_left - 1
        else:
            entry, theirs_left = theirs[theirs_left - 1], theirs_left - 1
        if kind != WATCHES or not _is_hidden(users, row, entry.key):
            page, at = _add_place(users, row, kind)
            users.pages[page, at] = entry


@inner
def _merge_keys(source: UserArrays, given: int, users: UserArrays, row: int, kind: int) -> None:
    page, oldest = _detach(source.heads[given], kind), 0
    while page:  # Reverse the list, so that the newest keys stay the newest.
        source.older[page], oldest, page = oldest, page, source.older[page]
    while oldest:
        for key in source.page_keys[oldest]:
            if key and kind == HIDDEN:
                hide(users, row, key)
            elif key:
                _add_key(users, row, kind, key)
        oldest = _free(source, oldest)


@kernel
def _take_over(source: UserArrays, users: UserArrays, keys: Array, scratch: Array) -> None:
    for key in keys:
        merge(source, key, users, key, scratch)
