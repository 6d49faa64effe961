"""Periodic jobs, in wall time."""

import time
from collections.abc import Callable


class Schedule:
    """Runs a job every so many seconds, or more rarely if it would take more than its `share` of the time."""

    def __init__(self, every: float, share: float = 0.2) -> None:
        self._every, self.share, self._due = every, share, time.monotonic() + every

    @property
    def due_in(self) -> float:
        return max(self._due - time.monotonic(), 0)

    def run_if_due(self, job: Callable[[], object]) -> None:
        start = time.monotonic()
        if start >= self._due:
            job()
            self._due = start + max(self._every, (time.monotonic() - start) / self.share)
