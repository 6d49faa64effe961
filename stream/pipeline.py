"""The one path from clean events to samples, whatever their source."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.settings import micros
from nextwatch.core.state import Scope, State, Stateful, stored
from nextwatch.stream.features.layout import COMPUTED, Computed
from nextwatch.stream.features.popularity import new_mixture
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.join.dedup import Dedup
from nextwatch.stream.join.join import Join
from nextwatch.stream.join.outage import Outage
from nextwatch.stream.join.pending import PendingSamples
from nextwatch.stream.normalise.encode import Encoder
from nextwatch.stream.sampling.sampler import Sampler
from nextwatch.stream.schema import ACCEPTED, DRAIN, TICK, USER, YES
from nextwatch.stream.screening.clock import Clock
from nextwatch.stream.screening.counts import EventCounts
from nextwatch.stream.screening.tombstones import Tombstones
from nextwatch.stream.settings import StreamSettings

FULL = "memory.join is full, so the horizon is shorter than join.horizon"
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

    def set_tower_scores(self, scores: Array) -> None:
        """Fill in the features of `shown` that come from the towers. Call it before the pipeline takes more events."""
        self.pending.set_tower_scores(self.shown, scores, self.impressions)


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
    outage: Outage = stored("outage")
    _sampler: Sampler = stored("sampler")
    pending: PendingSamples = stored("pending")
    _mixture: Array = stored("popularity_before", Scope.LOCAL)

    def __init__(
        self, settings: StreamSettings, dead_letters: Callable[[pl.DataFrame], None], computed: Computed = COMPUTED
    ) -> None:
        self.features = FeatureStore(settings, computed)
        self.encoder = Encoder(self.features.schema, settings)
        self.tombstones = Tombstones()
        self.event_counts = EventCounts(settings, dead_letters, self.tombstones)
        self.clock = Clock(settings.join)
        budget = settings.memory.join
        self._dedup = Dedup(settings.join, budget // 16)
        self._join = Join(settings, self.features.schema, budget * 7 // 16)
        self.outage = Outage(settings.join)
        self._sampler = Sampler(settings, settings.memory.users // 8)
        self.pending = PendingSamples(self.features.layout, budget // 2)
        self._mixture, self._warned = new_mixture(), False

    def state(self) -> State:
        self._join.scrub(self.pending.samples())
        return super().state()

    def counts(self) -> dict[str, int]:
        windows = {"unheard": self.outage.unheard, "open_windows": len(self.pending)}
        return self.event_counts.counts() | self._join.counts() | windows

    @property
    def full(self) -> bool:
        return self.occupancy()["join"] >= 1 and not self.clock.is_waiting

    def occupancy(self) -> dict[str, float]:
        """The share of its budget that each table takes."""
        return {
            "join": min(max(self._dedup.occupancy, self._join.occupancy, self.pending.occupancy), 1),
            "users": self.features.users.occupancy,
            "items": self.features.catalogue.table.occupancy,
            "counters": self.features.counters.table.occupancy,
        }

    @property
    def oldest_impression(self) -> int:
        """No impression with a lower number can still be corrected."""
        return self._join.oldest

    def process(self, frame: pl.DataFrame) -> Samples:
        """Take in a non-empty frame from a `Normaliser`, or from a `Shuffle`, which has screened it."""
        return self._take(frame, self.encoder.encode(frame))

    def in_strides(self, frame: pl.DataFrame, stride: int) -> Iterator[Samples]:
        """`process`, so many events at a time. Each call into Polars has a cost, so it encodes several strides."""
        for block in frame.iter_slices(_STRIDES_ENCODED * stride):
            events = self.encoder.encode(block)
            for start in range(0, len(block), stride):
                yield self._take(block[start : start + stride], events.between(start, start + stride))

    def screen(self, events: Array) -> None:
        """The steps that need the events of all ranks: give each its time, and mark those that are not to be used."""
        self.tombstones.mark(events)
        self.clock.stamp(events)
        self.event_counts.note_recent(events)

    def _take(self, frame: pl.DataFrame, events: Rows) -> Samples:
        if not (shuffled := "_now" in frame.columns):
            self.screen(events.head)
        samples = self._run(events)
        if "item_id" in frame.columns:
            catalogue, items = self.features.catalogue, events.head["item"]
            catalogue.name(items, frame["item_id"])
            catalogue.keep_texts(items * (events.head["fate"] == ACCEPTED), events.keys, frame.to_dict())
        self.event_counts.enter(frame, events.head["fate"], ~frame["_copy"].to_numpy() if shuffled else slice(None))
        if not self._warned and self.full:
            self._warned = True
            log.warning(FULL)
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
        outputs = self._join.process(events)
        self.outage.mark(outputs, events.head)
        self._sampler.weigh(outputs, events.head)
        (shown, queries, query_of), watches = self.features.record(
            outputs, events, self._join.contexts, self._join.notes, self._mixture
        )
        for samples in (shown, watches):
            samples.head["event"] += self.event_counts.events_read
        impressions = self.pending.process(outputs, events, shown, self._join.oldest)
        return Samples(
            watches, impressions, self.features.now, shown, outputs, events.head, queries, query_of, self.pending
        )
