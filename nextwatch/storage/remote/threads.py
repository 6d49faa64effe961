"""Threads for requests. They are daemon threads, so that a store which does not answer cannot hold up an exit."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future

AT_ONCE = 8
LOOK_EVERY = 1  # seconds


def in_parallel[T, R](work: Callable[[T], R], items: Iterable[T], at_once: int = AT_ONCE) -> list[Future[R]]:
    """Do the work for a few items at a time, and wait for it. After a failure, the items not yet begun fail alike."""
    jobs = [(item, Future[R]()) for item in items]
    waiting, failures = iter(jobs), list[Exception]()

    def run() -> None:
        for item, future in waiting:
            try:
                if failures:
                    future.set_exception(failures[0])
                else:
                    future.set_result(work(item))
            except Exception as error:
                future.set_exception(error)
                failures.append(error)

    threads = [threading.Thread(target=run, daemon=True) for _ in jobs[1:at_once]]
    for thread in threads:
        thread.start()
    run()
    for thread in threads:
        thread.join()
    return [future for _, future in jobs]


def map_in_parallel[T, R](work: Callable[[T], R], items: Iterable[T], at_once: int = AT_ONCE) -> list[R]:
    return [future.result() for future in in_parallel(work, items, at_once)]


def ends_within(seconds: float, work: Callable[[], object]) -> bool:
    """Whether it succeeds or fails in that time. Work that takes longer goes on unwatched."""

    def run() -> None:
        with contextlib.suppress(Exception):
            work()

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(seconds)
    return not thread.is_alive()


class Worker:
    """Calls `step` in a thread until that returns false for "nothing to do", and again when woken, or after `every`.

    A step that raises is tried again, and `error` stands until one succeeds.
    """

    def __init__(self, step: Callable[[], bool], every: float = LOOK_EVERY) -> None:
        self._every = every
        self._step, self._woken, self._stopped = step, threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="remote")
        self.error: Exception | None = None
        self.failing_since = math.inf
        self.done_up_to = -math.inf  # All work that there was at this time, by `time.monotonic`, is done.
        self.wanted_up_to = -math.inf  # Someone has waited for the work that there was at this time.

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self.wake()

    def join(self, seconds: float) -> None:
        if self._thread.is_alive():
            self._thread.join(seconds)

    def _run(self) -> None:
        while not self._stopped.is_set():
            self._woken.clear()
            began = time.monotonic()
            try:
                busy = self._step()
            except Exception as error:
                self.error, self.failing_since = error, min(self.failing_since, time.monotonic())
                self._stopped.wait(self._every)
                continue
            self.error, self.failing_since = None, math.inf
            if not busy:
                self.done_up_to = began
                self._woken.wait(self._every)
