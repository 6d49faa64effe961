"""The online feature store. The stream writes to it, and both training and serving read their features from it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import key_of
from nextwatch.core.jit import Array, inner, kernel, prefetch
from nextwatch.core.keyed import find, prefetch_slot
from nextwatch.core.rows import Rows
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import Scope, State, Stateful, stored
from nextwatch.core.team import rank_of
from nextwatch.stream.features import factors, outcomes, popularity
from nextwatch.stream.features.catalogue import Catalogue, popularity_of
from nextwatch.stream.features.counters import SITE, Counters, average
from nextwatch.stream.features.featurise import FeatureState, featurise_stored_item, load_history
from nextwatch.stream.features.history_features import SUMS_SHAPE
from nextwatch.stream.features.item_features import COUNTERS, counter_keys
from nextwatch.stream.features.layout import COMPUTED, Computed, Layout
from nextwatch.stream.features.ranker_features import featurise_pair
from nextwatch.stream.features.tower_features import featurise_query
from nextwatch.stream.features.update import Shown, record_outputs
from nextwatch.stream.features.users import (
    END_OF_TIME,
    ENTRY,
    HIDDEN,
    HISTORIES,
    MERGE_PAGES,
    OLD_WATCHES,
    WATCHES,
    UserArrays,
    Users,
    recent,
    set_item,
)
from nextwatch.stream.features.watches import WatchBuffers
from nextwatch.stream.join import output as join_output
from nextwatch.stream.join.entries import Contexts
from nextwatch.stream.join.output import CLOSED, CORRECTED, FORGOTTEN, PLAYED, REWEIGHTED, SHOWN
from nextwatch.stream.schema import Schema
from nextwatch.stream.settings import StreamSettings

_MINUTES = 6  # the scale of popularity whose half-life is 8 minutes


class GivenWatches(NamedTuple):
    """Items that requests name, to stand as the newest watches of their users."""

    keys: Array  # those of all requests, each one's newest first
    spans: Array  # int64[requests, 3]: where its keys start and stop, and whether they replace the user's own watches

    @classmethod
    def of(cls, keys: Sequence[Array], replacing: Sequence[bool]) -> GivenWatches:
        edges = np.cumsum([0, *map(len, keys)])
        spans = np.column_stack([edges[:-1], edges[1:], np.array(replacing, np.int64)])
        return cls(np.concatenate([np.zeros(0, np.int64), *keys]), spans)

    def take(self, which: Array) -> GivenWatches:
        return GivenWatches(self.keys, self.spans[which])


class FeatureStore(Stateful):
    """The in-memory state from which all features are computed: users, the catalogue and counters.

    A trainer calls `record`, which updates it and returns samples. A server holds a copy, and calls `queries`, `pairs`
    and `items`. Features come as `Rows` of keys int64[n, keys] and values float32[n, values], as `layout` describes.
    """

    users: Users = stored("users", Scope.USER, budget="users")
    catalogue: Catalogue = stored("catalogue", Scope.SHARED)
    counters: Counters = stored("counters", Scope.SHARED)
    now: int = stored("now", Scope.SHARED)

    def __init__(self, settings: StreamSettings, computed: Computed = COMPUTED) -> None:
        self.schema = Schema(settings)
        self.layout = Layout(self.schema, settings.history, computed)
        self.new_users = partial(Users, self.schema, settings.history, settings.memory.users)
        self.users = self.new_users()
        self.other_ranks: list[Users] = []  # a server's copies of the users of the trainer's further ranks
        self.forgotten = np.zeros(0, np.int64)  # in a server, the users who have been forgotten since its version
        self.catalogue = Catalogue(self.schema, settings.memory.items // 2)
        self.counters = Counters(settings.memory.items // 2)
        self.now = NO_TIME
        self._seed, self._action_keys = settings.seed, np.array([key_of(name) for name in settings.actions], np.int64)

    def restore_other_ranks(self, parts: Iterable[State]) -> None:
        for part in parts:
            self.other_ranks.append(self.new_users())
            self.other_ranks[-1].restore(part)

    def record(
        self, outputs: Array, events: Rows, contexts: Contexts, notes: Array, mixture: Array
    ) -> tuple[Shown, Rows]:
        """Apply the join's outputs. Returns the new impressions' samples, as yet unlabelled, and the watch samples.

        `notes` are the join's entries, in which it notes what it needs when an impression's outcome is known.
        `mixture` is the caller's place for `FeatureState.mixture`, which servers do not need.
        """
        kinds = np.bincount(outputs["kind"], minlength=FORGOTTEN + 1).tolist()
        size = kinds[SHOWN]
        shown = Shown(self.layout.blank_impressions(size), self.layout.blank_watches(size), np.zeros(size, np.int64))
        watches = self.layout.blank_watches(kinds[PLAYED] + kinds[REWEIGHTED] + kinds[FORGOTTEN])
        parts = np.zeros((popularity.SCALES, popularity.SIGNALS))
        buffers = WatchBuffers(watches, contexts, self.schema.blank_events(1), parts, self._seed)
        search_tokens = int(np.count_nonzero(events.keys[:, self.schema.offsets.query_keys :]))
        entries = size + kinds[PLAYED] + search_tokens + kinds[join_output.HIDDEN]
        entries += MERGE_PAGES * int(np.count_nonzero(events.head["merge_from"]))
        counters = len(COUNTERS) + 2 + factors.COUNT + outcomes.COUNTERS  # The 2 are the site's and the scene's.
        counters += outcomes.ACTION_COUNTERS * len(self._action_keys)
        state = self._state(self.users, events.size, entries, counters * (kinds[CLOSED] + kinds[CORRECTED]))
        record_outputs(state._replace(mixture=mixture), outputs, events, shown, buffers, notes)
        self.now = int(events.head["now"][-1])
        shown = shown._replace(queries=shown.queries.between(0, shown.query_of.max(initial=-1) + 1))
        return shown, watches.take(np.flatnonzero((watches.head["emphasis"] != 0) | watches.head["forget"]))

    def queries(self, requests: Rows, given: GivenWatches | None = None) -> Rows:
        """The user tower's input for each request: an event that names a user, and perhaps a context."""
        return self._featurise(_queries, self.layout.blank_watches, requests, given)

    def pairs(self, requests: Rows, given: GivenWatches | None = None) -> Rows:
        """The ranker's input for each request, as if it were an impression shown now."""
        return self._featurise(_pairs, self.layout.blank_impressions, requests, given)

    def _featurise(
        self, loop: Callable[..., None], blank: Callable[[int], Rows], requests: Rows, given: GivenWatches | None
    ) -> Rows:
        def featurised(users: Users, some: Rows, watches: GivenWatches) -> Rows:
            loop(self._state(users), some, watches, self.now, out := blank(some.size))
            return out

        given = given or GivenWatches(np.zeros(0, np.int64), np.zeros((requests.size, 3), np.int64))
        if len(self.forgotten):
            requests = requests._replace(head=requests.head.copy())
            requests.head["user"] = self._unless_forgotten(requests.head["user"])
        if not self.other_ranks:
            return featurised(self.users, requests, given)
        whole = blank(requests.size)
        for part, which in self._by_rank(requests.head["user"]):
            _, whole.keys[which], whole.values[which] = featurised(part, requests.take(which), given.take(which))
        return whole

    def items(self, rows: Array) -> tuple[Array, Array]:
        """For these rows of the catalogue, the item tower's input int64[n, keys] and the popularity float32[n]."""
        keys = np.zeros((len(rows), self.layout.places.profile), np.int64)
        popularities = np.zeros(len(rows), np.float32)
        _items(self._state(self.users), rows, keys, popularities)
        return keys, popularities

    def appeal(self, rows: Array) -> tuple[Array, Array]:
        """For these rows of the catalogue, the item's lift for any user, and the standard deviation of its log."""
        appeal, deviation = np.zeros((2, len(rows)), np.float32)
        _appeal(self._state(self.users), rows, self.now, appeal, deviation)
        return appeal, deviation

    def knows(self, user: int) -> bool:
        users = self._unless_forgotten(np.array([user]))
        [(part, _)] = self._by_rank(users)
        return bool(part.table.find(users)[0] >= 0)

    def watched(self, user: int) -> Array:
        """The keys of the user's recent watches, newest first."""
        users = self._unless_forgotten(np.array([user]))
        [(part, _)] = self._by_rank(users)
        entries = np.zeros(part.longest, ENTRY)
        return entries["key"][: _watched(part.arrays(), part.table.find(users)[0], entries)]

    def excluded(self, users: Array, watched: Array) -> list[Array]:
        """For each user, the rows of the items that they have hidden and, where `watched` is set, of all watches."""
        users, kinds = self._unless_forgotten(users), np.zeros((len(users), HISTORIES), bool)
        kinds[:, HIDDEN], kinds[:, WATCHES], kinds[:, OLD_WATCHES] = True, watched, watched
        keys: dict[int, Array] = {}
        for part, which in self._by_rank(users):
            keys.update(zip(which.tolist(), part.items(users[which], kinds[which]), strict=True))
        return [self.catalogue.rows(keys[i]) if len(keys[i]) else keys[i] for i in range(len(users))]

    def _by_rank(self, users: Array) -> Iterator[tuple[Users, Array]]:
        """The part of each rank that has some of these users, and which of them those are."""
        parts = [self.users, *self.other_ranks]
        ranks = rank_of(users, len(parts))
        return ((parts[rank], np.flatnonzero(ranks == rank)) for rank in set(ranks.tolist()))

    def _unless_forgotten(self, users: Array) -> Array:
        """Replace the keys that are in `forgotten`, which is sorted, by that of an unknown user."""
        if not len(self.forgotten):
            return users
        return np.where(self.forgotten.take(np.searchsorted(self.forgotten, users), mode="clip") == users, 0, users)

    def _state(self, users: Users, events: int = 0, entries: int = 0, counters: int = 0) -> FeatureState:
        """With room for so many new users and items, history entries and counters."""
        parts = users.arrays(events, entries), self.catalogue.arrays(events), self.counters.arrays(counters)
        histories = np.zeros((HIDDEN, users.longest), ENTRY), np.zeros(HIDDEN, np.int64)
        schema, sums = self.schema, np.zeros(SUMS_SHAPE, np.float32)
        return FeatureState(
            *parts,
            self.catalogue.mixture,
            self.layout.places,
            schema.first_slots,
            schema.number_salts,
            self._action_keys,
            *histories,
            sums,
        )


@inner
def _load_for_request(state: FeatureState, user: int, given: GivenWatches, i: int, now: int) -> None:
    """Load the user's histories, with an average watch of each item that request `i` gives as the newest."""
    load_history(state, user, np.int64(END_OF_TIME), np.int32(0))  # type: ignore[arg-type]
    watches, depth, catalogue = state.histories[WATCHES], state.users.depths[WATCHES], state.catalogue
    keys, own = given.keys[given.spans[i, 0] : given.spans[i, 1]], 0 if given.spans[i, 2] else state.lengths[WATCHES]
    count = min(len(keys), depth)
    if count and own and keys[count - 1] == watches[0].key:  # The stream has told of this watch already.
        count -= 1
    state.lengths[WATCHES] = min(own + count, depth)
    if not count:
        return
    for n in range(state.lengths[WATCHES] - 1, count - 1, -1):
        watches[n] = watches[n - count]
    baseline = average(state.counters, SITE)
    for n in range(count):
        entry, row = watches[n], find(catalogue.keys, keys[n])
        entry.ts, entry.watches, entry.dwell = now, 0, baseline.dwell / baseline.watches
        entry.key, entry.scene, entry.channel, entry.topic, entry.duration = keys[n], 0, 0, 0, np.nan
        if row >= 0:
            set_item(entry, keys[n], 0, catalogue.tokens[row], catalogue.numbers[row])


@kernel
def _queries(state: FeatureState, requests: Rows, given: GivenWatches, now: int, out: Rows) -> None:
    for i, request in enumerate(requests.head):
        user = find(state.users.keys, request.user)
        _load_for_request(state, user, given, i, now)
        featurise_query(state, user, requests, i, now, out.keys[i], out.values[i])


@inner
def _prefetch(state: FeatureState, requests: Rows, i: int) -> None:
    """Start to load what the next pairs will need. Each of these four steps leads to the addresses of the next."""
    catalogue, counters, last = state.catalogue, state.counters, len(requests.head) - 1
    prefetch_slot(catalogue.keys, requests.head[min(i + 4, last)].item)
    row = find(catalogue.keys, requests.head[min(i + 3, last)].item)
    prefetch(catalogue.tokens, row)
    prefetch(catalogue.numbers, row)
    prefetch(catalogue.items, row)
    prefetch(catalogue.activity, row)
    for ahead in (2, 1):
        n = min(i + ahead, last)
        item, scene = requests.head[n].item, requests.keys[n, state.places.event.context_keys]
        row = find(catalogue.keys, item)
        if row >= 0:
            own = counter_keys(item, catalogue.tokens[row], np.float32(np.nan), scene)  # type: ignore[arg-type]
            cells = factors.cells(0, 0, np.int64(NO_TIME), item, catalogue.tokens[row], 0.0)  # type: ignore[arg-type]
            for key in (own[0], own[1], own[2], cells[4], cells[5]):  # The others are few, and so stay in the cache.
                if ahead == 2:
                    prefetch_slot(counters.keys, key)
                else:
                    prefetch(counters.sums, find(counters.keys, key))


@kernel
def _pairs(state: FeatureState, requests: Rows, given: GivenWatches, now: int, out: Rows) -> None:
    for i, request in enumerate(requests.head):
        _prefetch(state, requests, i)
        user, item = find(state.users.keys, request.user), find(state.catalogue.keys, request.item)
        changed = i == 0 or request.user != requests.head[i - 1].user
        for n in range(3):
            changed |= given.spans[i, n] != given.spans[i - 1, n]
        if changed:
            _load_for_request(state, user, given, i, now)
        featurise_pair(state, user, item, requests, i, now, 0.0, out.keys[i], out.values[i])


@kernel
def _items(state: FeatureState, rows: Array, keys: Array, popularities: Array) -> None:
    for i, row in enumerate(rows):
        featurise_stored_item(state, row, keys[i])
        popularities[i] = popularity_of(state.catalogue, row)


@kernel
def _appeal(state: FeatureState, rows: Array, now: int, appeal: Array, deviation: Array) -> None:
    catalogue, rate = state.catalogue, average(state.counters, SITE).watches
    for i, row in enumerate(rows):
        item, key = catalogue.items[row], catalogue.keys.owners[row].key
        cells = factors.cells(0, 0, factors.age_of(now, item.published, item.arrived), key, catalogue.tokens[row], 0.0)
        appeal[i] = factors.appeal(factors.lifts(state.counters, cells))
        # Impressions whose outcomes are still to come count too, or a busy site would try an item far too often.
        awaited = popularity.count_at(catalogue.mixture[0], catalogue.activity[row], _MINUTES, popularity.SHOWN, 0.0)
        deviation[i] = (factors.ITEM_PRIOR + factors.item_watches(state.counters, key) + rate * awaited) ** -0.5


@kernel
def _watched(users: UserArrays, row: int, out: Array) -> int:
    return recent(users, row, WATCHES, END_OF_TIME, 0, len(out), out)
