"""Periodic jobs, in wall time."""

import time
from collections.abc import Callable


class Schedule:
    """Runs a job every so many seconds, or more rarely if it would take more than its `share` of the time."""

    def __init__(self, every: float, share: float = 0.2) -> None:
        self._every, self.share, self._due = every, share, time.monotonic() + every

    def run_if_due(self, job: Callable[[], object]) -> None:
        start = time.monotonic()
        if start >= self._due:
            job()
            self._due = start + max(self._every, (time.monotonic() - start) / self.share)


class Allowance:
    """Lets a job run as often as it likes, while that takes no more than its `share` of the time, plus a `burst`."""

    def __init__(self, share: float, burst: float) -> None:
        self._share, self._burst = share, burst
        self._left, self._at = burst, time.monotonic()

    def run_if_left(self, job: Callable[[], object]) -> None:
        start = time.monotonic()
        self._left, self._at = min(self._left + self._share * (start - self._at), self._burst), start
        if self._left > 0:
            job()
            self._left -= time.monotonic() - start
