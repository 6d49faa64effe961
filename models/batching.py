"""Cuts samples into batches, by count or by stream time, in the same places however they arrive."""

from collections.abc import Iterator

import numpy as np

from nextwatch.core.rows import Queue, Rows
from nextwatch.core.settings import micros
from nextwatch.core.state import Stateful
from nextwatch.models.settings import ModelSettings


class Batcher(Stateful):
    saved = ("_pending",)

    def __init__(self, empty: Rows, settings: ModelSettings) -> None:
        self._pending = Queue(*empty)
        self._size, self._wait = settings.batch_size, micros(settings.max_wait)

    def batches(self, samples: Rows, now: int, flush: bool) -> Iterator[tuple[Rows, int]]:
        """Each batch that is due by `now`, with the time at which it fell due."""
        self._pending.push(*samples)
        while len(self._pending):
            batch = Rows(*self._pending.live()).between(0, self._size)
            released = batch.head["at"]
            deadline = int(released[0]) + self._wait
            size = int(np.searchsorted(released, deadline))
            if size < self._size and now < deadline and not flush:
                return
            self._pending.drop(size)
            yield batch.between(0, size), int(released[-1]) if size == self._size else min(deadline, now)
