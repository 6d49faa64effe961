"""The online feature store. The stream writes to it, and both training and serving read their features from it."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.core.keyed import find
from nextwatch.core.rows import Rows
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import Scope, State, Stateful, stored
from nextwatch.core.team import rank_of
from nextwatch.stream.features import popularity
from nextwatch.stream.features.catalogue import Catalogue, popularity_of
from nextwatch.stream.features.counters import SITE, Counters, average
from nextwatch.stream.features.featurise import FeatureState, featurise_stored_item, load_history
from nextwatch.stream.features.layout import COMPUTED, Computed, Layout
from nextwatch.stream.features.ranker_features import COUNTERS, SUMS_SHAPE, featurise_pair
from nextwatch.stream.features.tower_features import featurise_query
from nextwatch.stream.features.update import record_outputs
from nextwatch.stream.features.users import ENTRY, HISTORIES, WATCHES, Users, recent, set_item
from nextwatch.stream.features.watches import WatchBuffers
from nextwatch.stream.join.matching import Contexts
from nextwatch.stream.join.output import CLOSED, CORRECTED, FORGOTTEN, PLAYED, REWEIGHTED, SHOWN
from nextwatch.stream.schema import Schema
from nextwatch.stream.settings import StreamSettings

_END_OF_TIME = -NO_TIME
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
        self.hidden = np.zeros(0, np.int64)  # in a server, the users who have been forgotten since its version
        self.catalogue = Catalogue(self.schema, settings.memory.items * 3 // 4)
        self.counters = Counters(settings.memory.items // 4)
        self.now = NO_TIME
        self._seed = settings.seed

    def restore_other_ranks(self, parts: Iterable[State]) -> None:
        for part in parts:
            self.other_ranks.append(self._new_users())
            self.other_ranks[-1].restore(part)

    def record(self, outputs: Array, events: Rows, contexts: Contexts) -> tuple[Rows, Rows]:
        """Apply the join's outputs. Returns the new impressions' samples, as yet unlabelled, and the watch samples."""
        kinds = np.bincount(outputs["kind"], minlength=FORGOTTEN + 1).tolist()
        shown = self.layout.blank_impressions(kinds[SHOWN])
        watches = self.layout.blank_watches(kinds[PLAYED] + kinds[REWEIGHTED] + kinds[FORGOTTEN])
        parts = np.zeros((popularity.SCALES, popularity.SIGNALS))
        buffers = WatchBuffers(watches, contexts, self.schema.blank_events(1), parts, self._seed)
        search_tokens = int(np.count_nonzero(events.keys[:, self.schema.offsets.query_keys :]))
        counters = (len(COUNTERS) + 2) * (kinds[CLOSED] + kinds[CORRECTED])  # with the scene's and the site's
        state = self._state(self.users, events.size, kinds[SHOWN] + kinds[PLAYED] + search_tokens, counters)
        record_outputs(state, outputs, events, shown, buffers)
        self.now = int(events.head["now"][-1])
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

        if len(self.hidden):
            requests = requests._replace(head=requests.head.copy())
            requests.head["user"] = self._unless_hidden(requests.head["user"])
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

    def watched(self, users: Array) -> Array:
        """The items in each user's watch history, as keys int64[users, longest], newest first and padded with 0."""
        keys, ranks = np.zeros((len(users), self.users.longest), np.int64), [self.users, *self.other_ranks]
        users = self._unless_hidden(users) if len(self.hidden) else users
        for rank in set(rank_of(users, len(ranks)).tolist()):
            _watched(self._state(ranks[rank]), users.copy(), keys)
        return keys[:, : np.count_nonzero(keys.any(axis=0))]

    def _unless_hidden(self, users: Array) -> Array:
        """Replace the keys that are in `hidden`, which is sorted, by that of an unknown user."""
        return np.where(self.hidden.take(np.searchsorted(self.hidden, users), mode="clip") == users, 0, users)

    def _state(self, users: Users, events: int = 0, entries: int = 0, counters: int = 0) -> FeatureState:
        """With room for so many new users and items, history entries and counters."""
        parts = users.arrays(events, entries), self.catalogue.arrays(events), self.counters.arrays(counters)
        histories = np.zeros((HISTORIES, users.longest), ENTRY), np.zeros(HISTORIES, np.int64)
        schema, sums = self.schema, np.zeros(SUMS_SHAPE, np.float32)
        return FeatureState(*parts, self.layout.places, schema.first_slots, schema.number_salts, *histories, sums)


@inner
def _load_for_request(state: FeatureState, user: int, history: Array, now: int) -> None:
    """Load the user's histories. If the request gives a `history`, an average watch of each item replaces their own."""
    load_history(state, user, np.int64(_END_OF_TIME), np.int32(0))  # type: ignore[arg-type]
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
        featurise_pair(state, user, item, requests, i, now, out.keys[i], out.values[i])


@kernel
def _items(state: FeatureState, rows: Array, keys: Array, popularities: Array) -> None:
    for i, row in enumerate(rows):
        featurise_stored_item(state, row, keys[i])
        popularities[i] = popularity_of(state.catalogue, row)


@kernel
def _watched(state: FeatureState, users: Array, keys: Array) -> None:
    entries = state.histories[WATCHES]
    for i, user in enumerate(users):
        row = find(state.users.keys, user)
        for n in range(recent(state.users, row, WATCHES, _END_OF_TIME, 0, len(entries), entries)):
            keys[i, n] = entries[n].key
