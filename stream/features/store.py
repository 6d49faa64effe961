"""The live state behind all features: users, the catalogue and counters. The stream writes it; serving reads it."""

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
from nextwatch.stream.features.catalogue import Catalogue
from nextwatch.stream.features.counters import Counters
from nextwatch.stream.features.featurise import (
    SUMS_SHAPE,
    FeatureState,
    describe_item,
    describe_pair,
    describe_query,
    recall,
    suppose_watched,
)
from nextwatch.stream.features.layout import COUNTERS, Layout
from nextwatch.stream.features.update import Buffers, record_outputs
from nextwatch.stream.features.users import STEP, WATCHES, Users, recent
from nextwatch.stream.join.join import Contexts
from nextwatch.stream.join.output import CLOSED, CORRECTED, FORGOTTEN, PLAYED, REWEIGHTED, SHOWN
from nextwatch.stream.schema import Schema
from nextwatch.stream.settings import StreamSettings

_EVER = -NO_TIME
_OWN = np.zeros(1, np.int64)  # in place of a history: no item has this key


class FeatureStore(Stateful):
    users: Users = stored("users", Scope.USER, budget="users")
    catalogue: Catalogue = stored("catalogue", Scope.SHARED)
    counters: Counters = stored("counters", Scope.SHARED)
    now: int = stored("now", Scope.SHARED)

    def __init__(self, settings: StreamSettings) -> None:
        self.schema = Schema(settings)
        self.layout = Layout(self.schema, settings.history)
        self._new_users = partial(Users, self.schema, settings.history, settings.memory.users)
        self.users = self._new_users()
        self.elsewhere: list[Users] = []  # a server's copies of the users of the trainer's further ranks
        self.hidden = np.zeros(0, np.int64)  # in a server, the users who have been forgotten since its version
        self.catalogue = Catalogue(self.schema, settings.memory.items * 3 // 4)
        self.counters = Counters(settings.memory.items // 4)
        self.now = NO_TIME
        self._seed = settings.seed

    def restore_elsewhere(self, parts: Iterable[State]) -> None:
        for part in parts:
            self.elsewhere.append(self._new_users())
            self.elsewhere[-1].restore(part)

    def record(self, outputs: Array, events: Rows, contexts: Contexts) -> tuple[Rows, Rows]:
        """Take in the outputs. Returns the features of the new impressions, and the samples for retrieval."""
        kinds = np.bincount(outputs["kind"], minlength=FORGOTTEN + 1).tolist()
        out = Buffers(
            self.layout.blank_impressions(kinds[SHOWN]),
            self.layout.blank_watches(kinds[PLAYED] + kinds[REWEIGHTED] + kinds[FORGOTTEN]),
            self.schema.blank_events(1),
            np.zeros((popularity.SCALES, popularity.SIGNALS)),
        )
        steps = kinds[SHOWN] + kinds[PLAYED] + int(np.count_nonzero(events.keys[:, self.schema.offsets.query_keys :]))
        tallies = (len(COUNTERS) + 2) * (kinds[CLOSED] + kinds[CORRECTED])
        record_outputs(self._state(self.users, events.size, steps, tallies), outputs, events, contexts, out, self._seed)
        self.now = int(events.head["now"][-1])
        head = out.watches.head
        return out.impressions, out.watches.take(np.flatnonzero((head["emphasis"] != 0) | head["forget"]))

    def queries(self, requests: Rows, history: Array | None = None) -> Rows:
        """The user tower's input for each request: an event that names a user, and perhaps a context.

        `history` holds the keys of items, newest first, that stand in for each user's own watches.
        """
        return self._describe(_queries, self.layout.blank_watches, requests, history)

    def pairs(self, requests: Rows, history: Array | None = None) -> Rows:
        """The ranker's input for each request, as if it were an impression shown now."""
        return self._describe(_pairs, self.layout.blank_impressions, requests, history)

    def _describe(
        self, loop: Callable[..., None], blank: Callable[[int], Rows], requests: Rows, history: Array | None
    ) -> Rows:
        def described(users: Users, some: Rows) -> Rows:
            loop(self._state(users), some, _OWN if history is None else history, self.now, out := blank(some.size))
            return out

        if len(self.hidden):
            requests = requests._replace(head=requests.head.copy())
            requests.head["user"] = self._unless_hidden(requests.head["user"])
        if not self.elsewhere:
            return described(self.users, requests)
        ranks, whole = [self.users, *self.elsewhere], blank(requests.size)
        homes = rank_of(requests.head["user"], len(ranks))
        for home in np.unique(homes).tolist():
            rows = np.flatnonzero(homes == home)
            _, whole.keys[rows], whole.values[rows] = described(ranks[home], requests.take(rows))
        return whole

    def items(self, rows: Array) -> tuple[Array, Array]:
        """The item tower's input, and the popularity, of these rows of the catalogue."""
        keys, chances = np.zeros((len(rows), self.layout.places.profile), np.int64), np.zeros(len(rows), np.float32)
        _items(self._state(self.users), rows, keys, chances)
        return keys, chances

    def watched(self, users: Array) -> Array:
        """The keys of all that is remembered of each user's watches, newest first and padded with 0."""
        keys, ranks = np.zeros((len(users), self.users.reach), np.int64), [self.users, *self.elsewhere]
        users = self._unless_hidden(users) if len(self.hidden) else users
        for home in set(rank_of(users, len(ranks)).tolist()):
            _watched(self._state(ranks[home]), users.copy(), keys)
        return keys[:, : np.count_nonzero(keys.any(axis=0))]

    def _unless_hidden(self, users: Array) -> Array:
        """`hidden` is sorted."""
        return np.where(self.hidden.take(np.searchsorted(self.hidden, users), mode="clip") == users, 0, users)

    def _state(self, users: Users, events: int = 0, steps: int = 0, tallies: int = 0) -> FeatureState:
        parts = users.arrays(events, steps), self.catalogue.arrays(events), self.counters.arrays(tallies)
        scratch = np.zeros((3, users.reach), STEP), np.zeros(3, np.int64), np.zeros(SUMS_SHAPE, np.float32)
        return FeatureState(*parts, self.layout.places, self.schema.leads, self.schema.number_salts, *scratch)


@inner
def _recall_all(state: FeatureState, user: int, history: Array, now: int) -> None:
    recall(state, user, np.int64(_EVER), np.int32(0))  # type: ignore[arg-type]
    if not len(history) or history[0]:
        suppose_watched(state, history, now)


@kernel
def _queries(state: FeatureState, requests: Rows, history: Array, now: int, out: Rows) -> None:
    for i, request in enumerate(requests.head):
        user = find(state.users.keys, request.user)
        _recall_all(state, user, history, now)
        describe_query(state, user, requests, i, now, out.keys[i], out.values[i])


@kernel
def _pairs(state: FeatureState, requests: Rows, history: Array, now: int, out: Rows) -> None:
    for i, request in enumerate(requests.head):
        user, item = find(state.users.keys, request.user), find(state.catalogue.keys, request.item)
        if i == 0 or request.user != requests.head[i - 1].user:
            _recall_all(state, user, history, now)
        describe_pair(state, user, item, requests, i, now, out.keys[i], out.values[i])


@kernel
def _items(state: FeatureState, rows: Array, keys: Array, chances: Array) -> None:
    catalogue = state.catalogue
    for i, row in enumerate(rows):
        describe_item(state, catalogue.keys.owners[row].key, catalogue.tokens[row], catalogue.numbers[row], keys[i])
        chances[i] = popularity.chance(catalogue.mixture[0], catalogue.heat[row], catalogue.keys.meta[0].count)


@kernel
def _watched(state: FeatureState, users: Array, keys: Array) -> None:
    steps = state.trails[WATCHES]
    for i, user in enumerate(users):
        for n in range(recent(state.users, find(state.users.keys, user), WATCHES, _EVER, 0, len(steps), steps)):
            keys[i, n] = steps[n].key
