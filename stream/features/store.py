"""The online feature store. The stream writes to it, and both training and serving read their features from it."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from nextwatch.core.hashing import key_of
from nextwatch.core.jit import Array, inner, kernel
from nextwatch.core.keyed import find
from nextwatch.core.rows import Rows
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import Scope, State, Stateful, stored
from nextwatch.core.team import rank_of
from nextwatch.stream.features import factors, outcomes, popularity
from nextwatch.stream.features.catalogue import Catalogue, popularity_of
from nextwatch.stream.features.counters import SITE, Counters, average
from nextwatch.stream.features.featurise import FeatureState, featurise_stored_item, load_history
from nextwatch.stream.features.history_features import SUMS_SHAPE
from nextwatch.stream.features.item_features import COUNTERS
from nextwatch.stream.features.layout import COMPUTED, Computed, Layout
from nextwatch.stream.features.ranker_features import featurise_pair
from nextwatch.stream.features.tower_features import featurise_query
from nextwatch.stream.features.update import Shown, record_outputs
from nextwatch.stream.features.users import (
    END_OF_TIME,
    ENTRY,
    HIDDEN,
    PAGE,
    WATCHES,
    UserArrays,
    Users,
    list_keys,
    recent,
    set_item,
)
from nextwatch.stream.features.watches import WatchBuffers
from nextwatch.stream.join import output as join_output
from nextwatch.stream.join.matching import Contexts, Notes
from nextwatch.stream.join.output import CLOSED, CORRECTED, FORGOTTEN, PLAYED, REWEIGHTED, SHOWN
from nextwatch.stream.schema import Schema
from nextwatch.stream.settings import StreamSettings

_MINUTES = 6  # the scale of popularity whose half-life is 8 minutes
_OWN = np.zeros(1, np.int64)  # as a history, it means each user's own; no item has the key 0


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
        self._new_users = partial(Users, self.schema, settings.history, settings.memory.users)
        self.users = self._new_users()
        self.other_ranks: list[Users] = []  # a server's copies of the users of the trainer's further ranks
        self.forgotten = np.zeros(0, np.int64)  # in a server, the users who have been forgotten since its version
        self.catalogue = Catalogue(self.schema, settings.memory.items // 2)
        self.counters = Counters(settings.memory.items // 2)
        self.now = NO_TIME
        self._seed, self._action_keys = settings.seed, np.array([key_of(name) for name in settings.actions], np.int64)

    def restore_other_ranks(self, parts: Iterable[State]) -> None:
        for part in parts:
            self.other_ranks.append(self._new_users())
            self.other_ranks[-1].restore(part)

    def record(
        self, outputs: Array, events: Rows, contexts: Contexts, notes: Notes, mixture: Array
    ) -> tuple[Shown, Rows]:
        """Apply the join's outputs. Returns the new impressions' samples, as yet unlabelled, and the watch samples.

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
        counters = len(COUNTERS) + 2 + factors.COUNT + outcomes.COUNTERS  # The 2 are the site's and the scene's.
        counters += outcomes.ACTION_COUNTERS * len(self._action_keys)
        state = self._state(self.users, events.size, entries, counters * (kinds[CLOSED] + kinds[CORRECTED]))
        record_outputs(state._replace(mixture=mixture), outputs, events, shown, buffers, notes)
        self.now = int(events.head["now"][-1])
        shown = shown._replace(queries=shown.queries.between(0, shown.query_of.max(initial=-1) + 1))
        return shown, watches.take(np.flatnonzero((watches.head["emphasis"] != 0) | watches.head["forget"]))

    def queries(self, requests: Rows, history: Array | None = None) -> Rows:
        """The user tower's input for each request: an event that names a user, and perhaps a context.

        `history` holds the keys of items, newest first, that stand in for each user's own watches.
        """
        return self._featurise(_queries, self.layout.blank_watches, requests, history)

    def pairs(self, requests: Rows, history: Array | None = None) -> Rows:
        """The ranker's input for each request, as if it were an impression shown now."""
        return self._featurise(_pairs, self.layout.blank_impressions, requests, history)

    def _featurise(
        self, loop: Callable[..., None], blank: Callable[[int], Rows], requests: Rows, history: Array | None
    ) -> Rows:
        def featurised(users: Users, some: Rows) -> Rows:
            loop(self._state(users), some, _OWN if history is None else history, self.now, out := blank(some.size))
            return out

        if len(self.forgotten):
            requests = requests._replace(head=requests.head.copy())
            requests.head["user"] = self._unless_forgotten(requests.head["user"])
        if not self.other_ranks:
            return featurised(self.users, requests)
        ranks, whole = [self.users, *self.other_ranks], blank(requests.size)
        rank_of_row = rank_of(requests.head["user"], len(ranks))
        for rank in np.unique(rank_of_row).tolist():
            rows = np.flatnonzero(rank_of_row == rank)
            _, whole.keys[rows], whole.values[rows] = featurised(ranks[rank], requests.take(rows))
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

    def watched(self, users: Array) -> Array:
        """The items in each user's watch history, as keys int64[users, longest], newest first and padded with 0."""
        keys = np.zeros((len(users), self.users.longest), np.int64)
        for part, rows in self._find(users):
            _watched(self._state(part), rows, keys)
        return keys[:, : np.count_nonzero(keys.any(axis=0))]

    def hidden(self, users: Array) -> Array:
        """The items that each user has hidden, as keys int64[users, most], in no order and with zeros among them."""
        found = self._find(users)
        lengths = (part.table["heads"]["length"][rows[rows >= 0], HIDDEN].max(initial=0) for part, rows in found)
        most = int(max(lengths, default=0))
        keys = np.zeros((len(users), most + -most % PAGE), np.int64)
        for part, rows in found if most else ():
            _hidden(part.arrays(), rows, keys)
        return keys

    def _find(self, users: Array) -> list[tuple[Users, Array]]:
        """The part of each rank that has some of these users, and the row of each user in it, or -1."""
        users, ranks = self._unless_forgotten(users) if len(self.forgotten) else users, [self.users, *self.other_ranks]
        return [(ranks[rank], ranks[rank].table.find(users)) for rank in set(rank_of(users, len(ranks)).tolist())]

    def _unless_forgotten(self, users: Array) -> Array:
        """Replace the keys that are in `forgotten`, which is sorted, by that of an unknown user."""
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
def _load_for_request(state: FeatureState, user: int, history: Array, now: int) -> None:
    """Load the user's histories. If the request gives a `history`, an average watch of each item replaces their own."""
    load_history(state, user, np.int64(END_OF_TIME), np.int32(0))  # type: ignore[arg-type]
    if len(history) and not history[0]:
        return
    baseline, catalogue = average(state.counters, SITE), state.catalogue
    state.lengths[WATCHES] = min(len(history), state.users.depths[WATCHES])
    for n in range(state.lengths[WATCHES]):
        entry, row = state.histories[WATCHES, n], find(catalogue.keys, history[n])
        entry.ts, entry.watches, entry.dwell = now, 0, baseline.dwell / baseline.watches
        entry.key, entry.scene, entry.channel, entry.topic, entry.duration = history[n], 0, 0, 0, np.nan
        if row >= 0:
            set_item(entry, history[n], 0, catalogue.tokens[row], catalogue.numbers[row])


@kernel
def _queries(state: FeatureState, requests: Rows, history: Array, now: int, out: Rows) -> None:
    for i, request in enumerate(requests.head):
        user = find(state.users.keys, request.user)
        _load_for_request(state, user, history, now)
        featurise_query(state, user, requests, i, now, out.keys[i], out.values[i])


@kernel
def _pairs(state: FeatureState, requests: Rows, history: Array, now: int, out: Rows) -> None:
    for i, request in enumerate(requests.head):
        user, item = find(state.users.keys, request.user), find(state.catalogue.keys, request.item)
        if i == 0 or request.user != requests.head[i - 1].user:
            _load_for_request(state, user, history, now)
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
def _watched(state: FeatureState, rows: Array, keys: Array) -> None:
    entries = state.histories[WATCHES]
    for i, row in enumerate(rows):
        for n in range(recent(state.users, row, WATCHES, END_OF_TIME, 0, len(entries), entries)):
            keys[i, n] = entries[n].key


@kernel
def _hidden(users: UserArrays, rows: Array, keys: Array) -> None:
    for i, row in enumerate(rows):
        if row >= 0:
            list_keys(users, row, HIDDEN, keys[i])
