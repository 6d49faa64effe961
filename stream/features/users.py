"""What is known of each user: a profile, and trails of recent watches, impressions and search tokens.

A trail is a list of small pages from one pool, so a user takes memory only for what they did.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nextwatch.core.changes import Changes, gather, new_log, note
from nextwatch.core.jit import Array, Record, inner, prefetch
from nextwatch.core.keyed import KeyedTable, Keys, claim, stale_row, touch
from nextwatch.core.rows import regrown, scatter
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import (
    FeatureAxis,
    Resharding,
    Scope,
    State,
    Stateful,
    nest,
    record,
    stored,
    unnest,
)
from nextwatch.stream.schema import Schema

WATCHES, IMPRESSIONS, SEARCHES = range(3)
PAGE = 8
# A trail holds this much more than features read, so that a page of impressions and their outcomes,
# all of one instant, push nothing out of each other's sight.
SLACK = 64

STEP = record(
    ts=np.int64,
    key=np.int64,  # an item, or a search token
    playback=np.int32,
    channel=np.int32,
    topic=np.int32,
    scene=np.int32,
    duration=np.float32,
    share=np.float32,  # an impression's usual chance of a watch; a watch has 1 if it had an impression, else 0
    dwell=np.float32,  # an impression's usual dwell; a watch's own
)
_PERSON = record(updated=np.int64, newest=(np.int32, 3), length=(np.int32, 3))
_POOL = record(used=np.int64, limit=np.int64, free=np.int64)  # Page 0 stands for "none".


class UserArrays(NamedTuple):
    keys: Keys
    people: Array
    tokens: Array
    numbers: Array
    steps: Array  # STEP[pages, PAGE]
    older: Array  # each page's next older one, or the next free one
    pool: Array
    depths: Array  # how many steps of each trail features read
    log: Array  # of the pages that change


class Users(Stateful):
    table: KeyedTable = stored("table", Scope.USER)
    _steps: Array = stored("pages", Scope.USER)
    _older: Array = stored("older", Scope.USER)
    _pool: Array = stored("pool", Scope.USER)

    def __init__(self, schema: Schema, history: int, budget: int) -> None:
        self._schema, offsets = schema, schema.offsets
        self.table = KeyedTable(
            budget // 8,
            people=np.zeros(0, _PERSON),
            tokens=np.zeros((0, offsets.context_keys - offsets.user_keys), np.int64),
            numbers=np.zeros((0, offsets.context_values - offsets.user_values), np.float32),
        )
        self.depths = np.array([max(history, 64), 128, 16])
        self.reach = int(self.depths.max()) + SLACK + PAGE  # No trail is longer.
        self._steps, self._older = np.zeros((1, PAGE), STEP), np.zeros(1, np.int32)
        self._pool = np.array([(1, 0, 0)], _POOL)
        self._page_limit = max(budget * 7 // 8 // (PAGE * STEP.itemsize), 1024)
        self._log = new_log()
        self._unpublished = Changes(self._log)

    def arrays(self, events: int = 0, steps: int = 0) -> UserArrays:
        """For a kernel that may add so many users and steps."""
        self.table.reserve(events)
        used = int(self._pool["used"][0])
        self._pool["limit"] = limit = max(self._page_limit, used)
        if min(used + steps, limit) > len(self._older):
            capacity = min((used + steps) * 3 // 2, limit)
            self._steps, self._older = (regrown(array, capacity, 0, used) for array in (self._steps, self._older))
        columns = self.table["people"], self.table["tokens"], self.table["numbers"]
        return UserArrays(self.table.keys, *columns, self._steps, self._older, self._pool, self.depths, self._log)

    @property
    def occupancy(self) -> float:
        return min(max(self.table.occupancy, int(self._pool["used"][0]) / self._page_limit), 1)

    def state(self) -> State:
        used = self._pool["used"][0]
        return super().state() | {"pages": self._steps[:used], "older": self._older[:used]}

    def delta(self) -> State:
        pages = self._unpublished.take(self._pool["used"][0])
        changed = {"pages": gather(self._steps, pages), "older": gather(self._older, pages)}
        return nest("table", self.table.delta()) | changed | {"changed": pages, "pool": self._pool}

    def patch(self, delta: State) -> None:
        self.table.patch(unnest("table", delta))
        self.arrays(steps=int(delta["pool"]["used"][0] - self._pool["used"][0]))
        self._pool[:] = delta["pool"]
        scatter(self._steps, delta["changed"], delta["pages"])
        scatter(self._older, delta["changed"], delta["older"])

    def feature_axes(self) -> dict[str, FeatureAxis]:
        return self._schema.axes("user", "table.tokens", "table.numbers")

    def select(self, state: State, old_rank: int, resharding: Resharding) -> State:
        """Only the pages of the selected users are kept, without page 0."""
        state = super().select(state, old_rank, resharding)
        newest, older = state["table.people"]["newest"], state["older"]
        used, pages = np.zeros(len(older), bool), newest.ravel()
        while len(pages := pages[pages != 0]):
            used[pages], pages = True, older[pages]
        places = used.cumsum().astype(older.dtype)
        newest[:] = places[newest]
        return state | {"older": places[older[used]], "pages": state["pages"][used]}

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        start = 0
        for state in selected:
            for pages in (state["table.people"]["newest"], state["older"]):
                pages[pages != 0] += start
            start += len(state["older"])
        state = super().combine(selected, resharding) | {"pool": np.array([(start + 1, 0, 0)], _POOL)}
        return state | {name: np.insert(state[name], 0, 0, axis=0) for name in ("older", "pages")}


@inner
def enrol(users: UserArrays, key: int) -> int:
    row, new = claim(users.keys, key)
    if new:
        erase(users, row)
    return row


@inner
def erase(users: UserArrays, row: int) -> None:
    person = users.people[row]
    for trail in range(3):
        _free_from(users, person.newest[trail])
        person.newest[trail] = person.length[trail] = 0
    person.updated = NO_TIME
    users.tokens[row] = 0
    users.numbers[row] = np.nan


@inner
def add_step(users: UserArrays, row: int, trail: int) -> Record:
    """A new step, for the caller to fill."""
    person = users.people[row]
    if person.length[trail] % PAGE == 0:
        if person.length[trail] >= users.depths[trail] + SLACK + PAGE:
            _shorten(users, person, trail)
        page = _new_page(users, row)
        users.older[page], person.newest[trail] = person.newest[trail], page
    person.length[trail] += 1
    note(users.log, person.newest[trail])
    return users.steps[person.newest[trail], (person.length[trail] - 1) % PAGE]


@inner
def _shorten(users: UserArrays, person: Record, trail: int) -> None:
    page, pages = person.newest[trail], (users.depths[trail] + SLACK) // PAGE
    for _ in range(pages - 1):
        page = users.older[page]
    _free_from(users, users.older[page])
    users.older[page], person.length[trail] = 0, pages * PAGE
    note(users.log, page)


@inner
def _new_page(users: UserArrays, row: int) -> int:
    pool = users.pool[0]
    while not pool.free and pool.used >= pool.limit:
        victim = stale_row(users.keys)
        if victim != row:
            erase(users, victim)
        touch(users.keys, victim)  # so that the hand finds someone else next time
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
        for step in users.steps[page]:  # What a user asked to have forgotten must not linger in a free page.
            step.ts = step.key = step.playback = step.channel = step.topic = step.scene = 0
            step.duration = step.share = step.dwell = 0
        users.older[page], users.pool[0].free = users.pool[0].free, page
        note(users.log, page)
        page = older


@inner
def prefetch_histories(users: UserArrays, row: int) -> None:
    for trail in (WATCHES, IMPRESSIONS):
        page = users.people[row].newest[trail] if row >= 0 else 0
        for _ in range(users.depths[trail] // PAGE + 1):
            if page:
                prefetch(users.steps, page)
                page = users.older[page]


@inner
def recent(users: UserArrays, row: int, trail: int, before: int, playback: int, depth: int, out: Array) -> int:
    """Put in `out`, newest first, up to `depth` steps from before `before`, other than `playback`. Returns how many."""
    if row < 0:
        return 0
    page, at, count = users.people[row].newest[trail], (users.people[row].length[trail] - 1) % PAGE, 0
    while page and count < depth:
        step = users.steps[page, at]
        if step.ts < before and (step.playback != playback or not playback):
            place = count
            while place and out[place - 1].ts < step.ts:  # Arrival order is nearly time order.
                out[place] = out[place - 1]
                place -= 1
            out[place] = step
            count += 1
        page, at = (page, at - 1) if at else (users.older[page], PAGE - 1)
    return count


@inner
def set_dwell(users: UserArrays, row: int, playback: int, dwell: float) -> None:
    page = users.people[row].newest[WATCHES]
    while page:
        for step in users.steps[page]:
            if step.playback == playback:
                step.dwell = dwell
                note(users.log, page)
                return
        page = users.older[page]
