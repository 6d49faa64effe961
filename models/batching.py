"""Cuts the stream of samples into batches. The cuts do not depend on the chunks in which samples arrive."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows, SampleQueue
from nextwatch.core.settings import micros
from nextwatch.core.state import Resharding, Scope, State, Stateful, stored
from nextwatch.models.settings import ModelSettings


class Due(NamedTuple):
    """When a batch fell due."""

    time: int
    event: int  # that of its last sample


def is_busy(batch: Rows) -> bool:
    """By most of its samples, as one that was delayed tells of an earlier time."""
    return bool(2 * np.count_nonzero(batch.head["busy"]) > batch.size)


class Batcher(Stateful):
    """Buffers samples until there are `batch_size` of them, or the oldest has waited `max_wait` in stream time.

    A row with `forget` set is a tombstone for its user. Their buffered samples are dropped, and the callback `forget`
    gets their key, to erase those that were already batched.
    """

    _pending: SampleQueue = stored("pending", Scope.USER)

    def __init__(self, empty: Rows, settings: ModelSettings, forget: Callable[[Array], None]) -> None:
        self._pending, self._forget = SampleQueue("at", **empty._asdict()), forget
        self._size, self._wait = settings.batch_size, micros(settings.max_wait)

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        state = super().combine(selected, resharding)
        if "traffic" in (state["pending.head"].dtype.names or ()):  # Calibration follows the growth of these totals.
            state["pending.head"]["traffic"] = resharding.traffic
        return state

    def batches(self, samples: Rows, now: int, flush: bool) -> Iterator[tuple[Rows, Due]]:
        """Each batch that is due by `now`."""
        self._pending.push(*samples)
        while len(self._pending):
            batch = Rows(*self._pending.live()).between(0, self._size)
            released, events = batch.head["at"], batch.head["event"]
            start, deadline = int(released[0]), int(released[0]) + self._wait
            # A batch also ends where the watermark has gone back.
            size = int(np.append((start <= released) & (released < deadline), False).argmin())
            batch = self._without_forgotten(batch.between(0, size))
            if size == len(self._pending) < self._size and start <= now < deadline and not flush:
                return
            self._pending.drop(size)
            if batch.size:
                yield batch, Due(int(released[-1]) if size == self._size else min(deadline, now), int(events[size - 1]))

    def _without_forgotten(self, rows: Rows) -> Rows:
        """Forgotten users' rows are also blanked in the buffer itself, so that no checkpoint holds them."""
        head = rows.head
        if not head["forget"].any():
            return rows
        if len(tombstones := np.flatnonzero(head["forget"] & (head["user"] != 0))):
            self._forget(head["user"][tombstones])
            for tombstone in tombstones.tolist():
                theirs = np.flatnonzero(head["user"][: tombstone + 1] == head["user"][tombstone])
                head["forget"][theirs] = True
                rows.anonymise(theirs)
        return rows.take(np.flatnonzero(~head["forget"]))
