"""Periodic jobs, in wall time."""

import time
from collections.abc import Callable

from nextwatch.core.team import ALONE, Team


class Schedule:
    """Runs a job every so many seconds, or more rarely if it would take more than its `share` of the time.

    The share works as a token bucket that holds `burst` seconds. In a `team`, the leader's clock decides for all.
    """

    def __init__(self, every: float, share: float = 0.2, burst: float = 0, team: Team = ALONE) -> None:
        self._every, self.share, self._burst, self._team = every, share, burst, team
        self._last, self._debt = (
            time.monotonic(),
            0.0,
        )  # when it last ran, and by how many seconds it was over its share

    def run_if_due(self, job: Callable[[], object]) -> None:
        start = time.monotonic()
        debt = max(0, self._debt - (start - self._last) * self.share)
        if self._team.broadcast(start - self._last >= self._every and debt <= self._burst):
            job()
            self._last, self._debt = start, debt + time.monotonic() - start
