"""Periodic jobs, in wall time."""

import time
from collections.abc import Callable

from nextwatch.core.team import ALONE, Team


class Schedule:
    """Runs a job every so many seconds, or more rarely if it would take more than its `share` of the time.

    It may overspend that share by a `burst` of seconds. In a `team`, the leader's watch counts.
    """

    def __init__(self, every: float, share: float = 0.2, burst: float = 0, team: Team = ALONE) -> None:
        self._every, self.share, self._burst, self._team = every, share, burst, team
        self._due = self._paid_up = time.monotonic()
        self._due += every

    def run_if_due(self, job: Callable[[], object]) -> None:
        start = time.monotonic()
        if self._team.leaders(start >= self._due):
            job()
            self._paid_up = max(self._paid_up, start) + (time.monotonic() - start) / self.share
            self._due = max(start + self._every, self._paid_up - self._burst / self.share)
