"""The one path from clean events to samples, whatever their source."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.settings import micros
from nextwatch.core.state import Scope, State, Stateful, nest, stored, unnest
from nextwatch.stream.features.layout import COMPUTED, Computed
from nextwatch.stream.features.popularity import new_mixture
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.join.aliases import Aliases
from nextwatch.stream.join.dedup import Dedup
from nextwatch.stream.join.disk.folder import SegmentFolder
from nextwatch.stream.join.forgotten import Forgotten
from nextwatch.stream.join.join import Join
from nextwatch.stream.join.outage import Outage
from nextwatch.stream.join.pending import PendingSamples
from nextwatch.stream.join.spiller import Spiller
from nextwatch.stream.normalise.encode import Encoder
from nextwatch.stream.sampling.sampler import Sampler
from nextwatch.stream.schema import ACCEPTED, DRAIN, TICK, USER, YES
from nextwatch.stream.screening.clock import Clock
from nextwatch.stream.screening.counts import EventCounts
from nextwatch.stream.screening.tombstones import Tombstones
from nextwatch.stream.settings import StreamSettings

MEMORY_FULL = "memory.join is full, so windows close before join.window has passed"
DISK_FULL = (
    "join.disk is full, so old samples are thinned, and the oldest impressions and duplicates may go unrecognised"
)
_STRIDES_ENCODED = 8

log = logging.getLogger(__name__)


class Samples(NamedTuple):
    """What some events gave. `features/layout.py` has the columns of the two kinds of sample."""

    watches: Rows  # for retrieval
    impressions: Rows  # for the ranker, with late corrections
    now: int  # the clock after the last event
    shown: Rows  # the features of all new impressions, whose outcomes are not yet known
    outputs: Array  # the join's
    events: Array  # the heads of the events, of which each output names one
    queries: Rows  # the user tower's inputs when `shown` were shown. The impressions of one request share a row.
    query_of: Array  # for each of `shown`, its row of `queries`
    pending: PendingSamples

    def set_tower_scores(self, scores: Array, following: Samples | None) -> None:
        """Fill in the features of `shown` that come from the towers. The pipeline may be one stride further on."""
        self.pending.set_tower_scores(self.shown, scores, [part.impressions for part in (self, following) if part])


class Pipeline(Stateful):
    """The stream processor: it turns normalised events into training samples, and keeps the live features.

    `screen` and then `_run` are its steps, in order. The result does not depend on how the events are cut into frames.
    """

    features: FeatureStore = stored("features")
    event_counts: EventCounts = stored("counts", Scope.SHARED)
    tombstones: Tombstones = stored("tombstones", Scope.SHARED)
    clock: Clock = stored("clock", Scope.SHARED)
    _dedup: Dedup = stored("dedup")
    _join: Join = stored("join")
    aliases: Aliases = stored("aliases", Scope.USER)
    outage: Outage = stored("outage")
    _sampler: Sampler = stored("sampler")
    pending: PendingSamples = stored("pending")
    _spiller: Spiller = stored("spiller")
    _mixture: Array = stored("popularity_before", Scope.LOCAL)

    def __init__(
        self,
        settings: StreamSettings,
        dead_letters: Callable[[pl.DataFrame], None],
        computed: Computed = COMPUTED,
        thins: bool = True,
    ) -> None:
        """Without `thins`, a busy stream too gives samples of all its requests."""
        self.features = FeatureStore(settings, computed)
        self.encoder = Encoder(self.features.schema, settings)
        self.tombstones = Tombstones()
        self.event_counts = EventCounts(settings, dead_letters, self.tombstones)
        self.clock = Clock(settings.join)
        self.segments, self._forgotten = SegmentFolder(), Forgotten()
        self._dedup = Dedup(self.segments, settings.memory.join)
        self._join = Join(settings, self.features.schema, self.segments, self._forgotten)
        self.aliases = Aliases(settings.memory.join // 32)
        self.outage = Outage(settings.join)
        self._sampler = Sampler(settings, settings.memory.users // 8, thins)
        self.pending = PendingSamples(settings, self.features.layout, self.segments, self._forgotten)
        self._spiller = Spiller(settings, self.segments, self._dedup, self._join, self.pending)
        self._mixture, self._warned = new_mixture(), {""}

    def state(self) -> State:
        """Forgotten users are first erased, on disk too. That changes no result."""
        if len(users := self._forgotten.table.owners):
            for part in self._spiller.parts[1:]:
                part.scrub(users)
            self.pending.scrub_repeats()
            self._forgotten.clear()
        return super().state()

    def segment_names(self) -> list[str]:
        """The files in `segments` that the last `state` refers to."""
        return [name for part in self._spiller.parts for name in part.names]

    def refit_segments(self, fit: Callable[[State], State]) -> None:
        """Rewrite the rows on disk as `fit` changes those of their queues, after features have changed."""

        def change(queue: str, rows: State) -> State:
            return unnest(queue, fit(nest(queue, rows)))

        self._join.spilled.rewrite(partial(change, "join.entries"))
        self.pending.spilled_open.rewrite(partial(change, "pending.open"))
        self.pending.spilled_kept.rewrite(partial(change, "pending.kept"))

    def counts(self) -> dict[str, int]:
        return self.event_counts.counts() | self._join.counts() | {"unheard": self.outage.unheard}

    @property
    def shortage(self) -> str:
        """What the join lacks room for, if anything."""
        return MEMORY_FULL if self._join.occupancy >= 1 else DISK_FULL if self._spiller.occupancy >= 1 else ""

    def occupancy(self) -> dict[str, float]:
        """The share of its budget that each table takes."""
        return {
            "join": self._join.occupancy,
            "join_disk": self._spiller.occupancy,
            "users": self.features.users.occupancy,
            "items": self.features.catalogue.table.occupancy,
            "counters": self.features.counters.table.occupancy,
        }

    def process(self, frame: pl.DataFrame) -> Samples:
        """Take in a non-empty frame from a `Normaliser`, or from a `Shuffle`, which has screened it.

        Nothing spills to disk within the frame. So where the disk's budget binds, results depend on the frames.
        """
        return self._take(frame, self.encoder.encode(frame))

    def in_strides(self, frame: pl.DataFrame, stride: int) -> Iterator[Samples]:
        """`process`, up to `stride` events at a time. A call into Polars has a cost, so it encodes several strides."""
        for block in frame.iter_slices(_STRIDES_ENCODED * stride):
            events, stop = self.encoder.encode(block), 0
            while (start := stop) < len(block):
                stop = start + min(stride, self._spiller.left)
                yield self._take(block[start:stop], events.between(start, stop))

    def screen(self, events: Array) -> None:
        """The steps that need the events of all ranks: give each its time, and mark those that are not to be used."""
        self.tombstones.mark(events)
        self.clock.stamp(events)
        self.event_counts.note_recent(events)

    def _take(self, frame: pl.DataFrame, events: Rows) -> Samples:
        if not (shuffled := "_now" in frame.columns):
            self.screen(events.head)
        self._spiller.before(events.head)
        samples = self._run(events)
        if "item_id" in frame.columns:
            catalogue, items = self.features.catalogue, events.head["item"]
            catalogue.name(items, frame["item_id"])
            catalogue.keep_texts(items * (events.head["fate"] == ACCEPTED), events.keys, frame.to_dict())
        self.event_counts.enter(frame, events.head["fate"], ~frame["_copy"].to_numpy() if shuffled else slice(None))
        if (shortage := self.shortage) not in self._warned:
            self._warned.add(shortage)
            log.warning(shortage)
        return samples

    def tick(self, seconds: float) -> Samples:
        """Let time pass on a silent stream."""
        return self._signal(TICK, micros(seconds))

    def drain(self) -> Samples:
        """Close every open window now. A watch that still comes is a late correction."""
        return self._signal(DRAIN, 0)

    def forget(self, forgets: Array) -> Samples:
        """Apply FORGET records that have been counted as events before."""
        events = self.features.schema.blank_events(len(forgets))
        events.head["kind"], events.head["forget"], events.head[["user", "ts"]] = USER, YES, forgets
        self.tombstones.mark(events.head, counted=False)
        self.clock.stamp(events.head)
        return self._run(events)

    def _signal(self, kind: int, ts: int) -> Samples:
        events = self.features.schema.blank_events(1)
        events.head["kind"], events.head["ts"] = kind, np.int64(ts)
        self.clock.stamp(events.head)
        return self._run(events)

    def _run(self, events: Rows) -> Samples:
        self._dedup.mark(events)
        self.aliases.note(events.head)
        outputs = self._join.process(events, self.tombstones.has(events.head["user"].copy()))
        self.outage.mark(outputs, events.head)
        self._sampler.weigh(outputs, events.head)
        (shown, queries, query_of), watches = self.features.record(
            outputs, events, self._join.contexts, self._join.entries, self._mixture
        )
        for samples in (shown, watches):
            samples.head["event"] += self.event_counts.events_read
        impressions = self.pending.process(outputs, events, shown)
        return Samples(
            watches, impressions, self.features.now, shown, outputs, events.head, queries, query_of, self.pending
        )
