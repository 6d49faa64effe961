"""The state of the join. `matching.py` has the rules by which events change it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.rows import Queue, Rows
from nextwatch.core.settings import micros
from nextwatch.core.state import FeatureAxis, Resharding, Scope, State, Stateful, joined, nest, stored, unnest
from nextwatch.stream.join import output as kinds
from nextwatch.stream.join.chains import Chains
from nextwatch.stream.join.disk.folder import SegmentFolder
from nextwatch.stream.join.entries import CURSOR, ENTRY, OPEN, Contexts, JoinArrays, Rules
from nextwatch.stream.join.forgotten import Forgotten
from nextwatch.stream.join.matching import match
from nextwatch.stream.join.spilled import SpilledEntries
from nextwatch.stream.schema import Schema
from nextwatch.stream.settings import StreamSettings

_OUTPUTS_PER_EVENT = 5
_COUNTS = "conflicts", "unmatched", "open_windows"


class Join(Stateful):
    """A stream-stream join of impressions with watches and actions, in event time.

    Its state is a queue with an entry for each impression, and for each playback that has none yet. A cursor closes
    the entries' windows in order of arrival, after which they may spill to disk. Beside the ENTRY records lie the
    context features, as `keys` of int64[entries, categories] and `values` of float32[entries, numbers].
    """

    _entries: Queue = stored("entries", Scope.USER)
    _cursor: Array = stored("cursor", Scope.USER)
    spilled: SpilledEntries = stored("spilled", Scope.USER)

    def __init__(self, settings: StreamSettings, schema: Schema, folder: SegmentFolder, forgotten: Forgotten) -> None:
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
            max(1, settings.memory.join * 3 // 4 // self._entries.row_bytes),
            settings.sampling.conflict == "drop_both",
            offsets,
        )
        self._forgotten = forgotten
        self.spilled = SpilledEntries(folder, self._entries, settings.memory.join // 32, forgotten)
        self._by_identity = Chains(self._entries, "identity", "identity_link")
        self._by_pair = Chains(self._entries, "pair", "pair_link")
        self._cursor = np.array([(1, 0, 0, 0, 0)], CURSOR)

    def counts(self) -> dict[str, int]:
        return {name: int(self._cursor[name][0]) for name in _COUNTS}

    @property
    def occupancy(self) -> float:
        return min((self._entries.next - self.closing) / self._rules.limit, 1)

    @property
    def closing(self) -> int:
        """No entry with a lower number has an open window."""
        return int(self._cursor["closing"][0])

    @property
    def closed(self) -> int:
        """How many entries at the front of the queue lie before that."""
        return self.closing - self._entries.first

    @property
    def entries(self) -> Array:
        """The rows that outputs name hold until the next `process`."""
        return self._entries.columns[0]

    @property
    def contexts(self) -> Contexts:
        return Contexts(*self._entries.columns[1:])

    def process(self, events: Rows, of_forgotten: Array) -> Array:
        """The outputs that follow from `events`. Marks repeated impressions as duplicates.

        `of_forgotten` marks at least the events of users who have ever been forgotten.
        """
        size, forgotten = events.size, self._forgotten.table
        room = 2 * size  # An event may bring an entry back from disk, and add one.
        self._entries.reserve(room)
        unclosed = int(self._cursor["open_windows"][0]) + size
        outputs = np.empty(_OUTPUTS_PER_EVENT * size + 2 * unclosed, kinds.OUTPUT)
        chains = self._by_identity.heads(room), self._by_pair.heads(room)
        forgotten.reserve(int(np.count_nonzero(events.head["forget"])))
        entries = self.entries, self.contexts, forgotten.keys, forgotten["before"]
        arrays = JoinArrays(*entries, self._entries.span, *chains, self._cursor, outputs, self._rules)
        match(arrays, events, self.spilled.fetch(arrays, events.head, of_forgotten))
        return outputs[: self._cursor["outputs"][0]]

    def feature_axes(self) -> dict[str, FeatureAxis]:
        contexts = self._schema.axes("context", "entries.keys", "entries.values", start=1)  # The scene comes first.
        return contexts | {"entries.head": FeatureAxis(self._schema.actions, bits=("acted", "emitted_acted"))}

    def select(self, state: State, old_rank: int, resharding: Resharding) -> State:
        entries = unnest("entries", state)
        mine = np.flatnonzero(resharding.is_mine(entries["head"]["user"]))
        return state | nest("entries", self._entries.rows_of(entries, mine)) | {"numbers": entries["first"] + mine}

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        """Impressions are numbered anew: those that have left the queue, those that have closed, then the rest."""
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
            for name in ("number", "sample"):
                one["head"][name] = renumber(one["head"][name])
        cursor["closing"] = starts[-1] + np.count_nonzero(~waiting)
        for name in ("conflicts", "unmatched"):
            cursor[name] = cursor[name].sum() * (resharding.rank == 0)
        merged = self._entries.merged(entries, numbers, starts[-1])
        cursor["open_windows"] = np.count_nonzero(merged["head"]["stage"] == OPEN)
        spilled = self.spilled.combine([unnest("spilled", state) for state in selected], resharding)
        return nest("entries", merged) | nest("spilled", spilled) | {"cursor": cursor[:1]}


def _renumbered(old: Array, new: Array, first: int, start: int, numbers: Array) -> Array:
    """Entries numbered `old` get the numbers `new`. Those before `first` have left, and go on from `start`. 0 stays."""
    return np.where(numbers < first, start + numbers, np.append(new, 0)[np.searchsorted(old, numbers)]) * (numbers > 0)
