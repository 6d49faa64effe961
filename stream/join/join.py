"""The state of the join. `matching.py` has the rules by which events change it."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.keyed import KeyedTable
from nextwatch.core.rows import BASE, Queue, Rows
from nextwatch.core.settings import micros
from nextwatch.core.state import FeatureAxis, Resharding, Scope, State, Stateful, joined, nest, stored, unnest
from nextwatch.stream.join import output as kinds
from nextwatch.stream.join.chains import Chains
from nextwatch.stream.join.matching import CURSOR, ENTRY, Contexts, JoinArrays, Notes, Rules, match
from nextwatch.stream.schema import (
    Schema,
)
from nextwatch.stream.screening.tombstones import UNBOUNDED
from nextwatch.stream.settings import StreamSettings

_OUTPUTS_PER_EVENT = 5


class Join(Stateful):
    """A stream-stream join of impressions with watches and actions, in event time.

    Its state is a queue with an entry for each impression, and for each playback that has none yet. A cursor closes
    the entries' windows in order of arrival, and they leave the queue after the horizon. Beside the ENTRY records lie
    the context features, as `keys` of int64[entries, categories] and `values` of float32[entries, numbers].

    Finding a user's entries takes a scan of the queue. So those of a forgotten user are only passed over at first, and
    `scrub` erases them before they are stored.
    """

    _entries: Queue = stored("entries", Scope.USER)
    _cursor: Array = stored("cursor", Scope.USER)

    def __init__(self, settings: StreamSettings, schema: Schema, budget: int) -> None:
        self._schema, offsets, join = schema, schema.offsets, settings.join
        self._entries = Queue(
            head=np.zeros(0, ENTRY),
            keys=np.zeros((0, offsets.query_keys - offsets.context_keys - 1), np.int64),
            values=np.zeros((0, offsets.values - offsets.context_values), np.float32),
        )
        self._rules = Rules(
            micros(join.window),
            micros(join.window + join.horizon),
            micros(join.pause),
            max(1, budget // self._entries.row_bytes),
            settings.sampling.conflict == "drop_both",
            offsets,
        )
        self._forgotten = _nobody()
        self._by_identity = Chains(self._entries, "identity", "identity_link")
        self._by_pair = Chains(self._entries, "pair", "pair_link")
        self._cursor = np.array([(1, 0, 0, 0)], CURSOR)

    def counts(self) -> dict[str, int]:
        return {name: int(self._cursor[name][0]) for name in ("conflicts", "unmatched")}

    @property
    def occupancy(self) -> float:
        return len(self._entries) / self._rules.limit

    @property
    def oldest(self) -> int:
        """No impression with a lower number can still be corrected."""
        return self._entries.first

    @property
    def contexts(self) -> Contexts:
        """The rows that outputs name hold until the next `process`."""
        return Contexts(*self._entries.columns[1:])

    @property
    def notes(self) -> Notes:
        """Like `contexts`, it holds until the next `process`."""
        return Notes(self._entries.columns[0], int(self._entries.span[BASE]))

    def process(self, events: Rows) -> Array:
        """The outputs that follow from `events`. Marks repeated impressions as duplicates."""
        size = events.size
        self._entries.reserve(size)
        unclosed = self._entries.next - int(self._cursor["closing"][0]) + size
        outputs = np.empty(_OUTPUTS_PER_EVENT * size + 2 * unclosed, kinds.OUTPUT)
        chains = self._by_identity.heads(size), self._by_pair.heads(size)
        self._forgotten.reserve(int(np.count_nonzero(events.head["forget"])))
        entries = self._entries.columns[0], self.contexts, self._forgotten.keys, self._forgotten["before"]
        match(JoinArrays(*entries, self._entries.span, *chains, self._cursor, outputs, self._rules), events)
        return outputs[: self._cursor["outputs"][0]]

    def feature_axes(self) -> dict[str, FeatureAxis]:
        contexts = self._schema.axes("context", "entries.keys", "entries.values", start=1)  # The scene comes first.
        return contexts | {"entries.head": FeatureAxis(self._schema.actions, bits=("acted", "emitted_acted"))}

    def select(self, state: State, old_rank: int, resharding: Resharding) -> State:
        entries = unnest("entries", state)
        mine = np.flatnonzero(resharding.is_mine(entries["head"]["user"]))
        return state | nest("entries", self._entries.rows_of(entries, mine)) | {"numbers": entries["first"] + mine}

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        """Impressions are numbered anew: those that have left the join, those that have closed, then the rest."""
        entries, cursor = [unnest("entries", state) for state in selected], joined(selected, "cursor")
        waiting = np.concatenate([state["numbers"] >= state["cursor"]["closing"] for state in selected])
        arrivals = np.concatenate([np.maximum.accumulate(one["head"]["arrived"]) for one in entries])
        starts = np.cumsum([0, *(one["first"] for one in entries)]).tolist()
        numbers = starts[-1] + np.argsort(np.lexsort((arrivals, waiting)))
        pieces = np.split(numbers, np.cumsum([len(one["head"]) for one in entries]))
        resharding.renumber = [
            partial(_renumbered, state["numbers"], new, int(state["entries.first"]), start)
            for state, new, start in zip(selected, pieces, starts, strict=False)
        ]
        for one, renumber in zip(entries, resharding.renumber, strict=True):
            one["head"]["sample"] = renumber(one["head"]["sample"])
        cursor["closing"] = starts[-1] + np.count_nonzero(~waiting)
        for name in ("conflicts", "unmatched"):
            cursor[name] = cursor[name].sum() * (resharding.rank == 0)
        return nest("entries", self._entries.merged(entries, numbers, starts[-1])) | {"cursor": cursor[:1]}

    def scrub(self, samples: Iterable[Rows]) -> None:
        """Erase forgotten users from the entries, and from these samples of theirs. This changes no result."""
        if not len(self._forgotten):
            return
        for rows in samples:
            rows.anonymise(self._of_forgotten(rows.head["user"], rows.head["number"]))
        entries, numbers = Rows(*self._entries.live()), np.arange(self._entries.first, self._entries.next)
        theirs = self._of_forgotten(entries.head["user"], numbers)
        entries.anonymise(theirs)
        for name in ("item", "scene", "playback", "finished", "playing", "emitted_seconds"):
            entries.head[name][theirs] = 0
        entries.head[["acted", "emitted_acted", "hidden", "position", "affinity", "earlier_attention"]][theirs] = 0
        entries.head["pair"][theirs] = numbers[theirs]  # The identity stays, so that a redelivery is recognised.
        self._forgotten = _nobody()

    def _of_forgotten(self, users: Array, numbers: Array) -> Array:
        rows = self._forgotten.find(users)
        return np.flatnonzero((rows >= 0) & (numbers < self._forgotten["before"][rows]))


def _renumbered(old: Array, new: Array, first: int, start: int, numbers: Array) -> Array:
    """Entries numbered `old` get the numbers `new`. Those before `first` have left, and go on from `start`. 0 stays."""
    return np.where(numbers < first, start + numbers, np.append(new, 0)[np.searchsorted(old, numbers)]) * (numbers > 0)


def _nobody() -> KeyedTable:
    """For each user who is forgotten but not yet scrubbed, the number below which their entries are void."""
    return KeyedTable(UNBOUNDED, before=np.zeros(0, np.int64))
