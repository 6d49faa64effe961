"""Decides when the join's queues spill to disk and let go of old rows, and keeps the disk within its budget."""

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.settings import micros
from nextwatch.core.state import Scope, Stateful, stored
from nextwatch.stream.join.dedup import Dedup
from nextwatch.stream.join.disk.folder import SegmentFolder
from nextwatch.stream.join.disk.segments import Segments
from nextwatch.stream.join.join import Join
from nextwatch.stream.join.pending import PendingSamples
from nextwatch.stream.join.spilled import SpilledSamples
from nextwatch.stream.settings import StreamSettings

_KEYS_SHARE = 3 / 4  # of the budget, that entries and fingerprints may take. They cannot be thinned.


class Spiller(Stateful):
    """It runs between events, after each `period` of them. Chunks that end there get the same results however cut."""

    _left: int = stored("left", Scope.LOCAL)

    def __init__(
        self, settings: StreamSettings, folder: SegmentFolder, dedup: Dedup, join: Join, pending: PendingSamples
    ) -> None:
        rules = settings.join
        self._folder, self._dedup, self._join, self._pending = folder, dedup, join, pending
        self._budget, self._bound = rules.disk, False
        # A playback starts as the horizon ends, lasts as long as any may, and is reported as late as it may be.
        self._hold = micros(rules.window + rules.horizon + settings.input.max_watch_time + rules.allowed_lateness)
        self.period = min(max(settings.memory.join // 2048, 64), 16384)
        self._left = self.period

    @property
    def left(self) -> int:
        """The events that can be taken in before it must run again."""
        return min(self._left, self.period) or self.period

    @property
    def occupancy(self) -> float:
        """It stays at 1 while the budget binds, though thinning makes a little room each time."""
        share = sum(part.size for part in self.parts) / max(self._budget, 1)
        return 1.0 if self._bound and share > 1 / 2 else min(share, 1.0)

    @property
    def parts(self) -> tuple[Segments, Segments, SpilledSamples, SpilledSamples]:
        return self._dedup.spilled, self._join.spilled, self._pending.spilled_open, self._pending.spilled_kept

    def before(self, events: Array) -> None:
        """Call with the heads of the events that are about to be taken in, once they have their times."""
        if not self._left:
            self._run(int(events["now"][0]), int(events["watermark"][0]) - self._hold)
        self._left = max(self.left - len(events), 0)

    def _run(self, now: int, before: int) -> None:
        fingerprints, entries, waiting, kept = self.parts
        fingerprints.expire(now, before)
        entries.expire(now, before, self._join.closed)
        waiting.drop(np.flatnonzero(waiting.files["high"] < self._join.closing))
        kept.expire(now, before)
        fingerprints.spill(now)
        entries.spill(now, len(entries.queue) - self._join.closed)
        for samples in (waiting, kept):
            samples.spill(now, self.period)  # The newest may still lack their tower scores.
        while fingerprints.size + entries.size > _KEYS_SHARE * self._budget:
            oldest = min((fingerprints, entries), key=lambda part: part.files["written"].min(initial=now + 1))
            oldest.drop(np.array([0]))
            self._bound = True
        while sum(part.size for part in self.parts) > self._budget and len(kept.files) > 1:
            kept.thin()
            self._bound = True
        self._folder.close()
