"""Shares the model among requests, so that a large one holds up neither small ones nor the event loop."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class RequestQueue:
    """A work queue with one thread. A large request is cut into steps, and other requests run between them."""

    def __init__(self) -> None:
        self._thread, self._long = ThreadPoolExecutor(1, "answer"), asyncio.Lock()

    async def run(self, lock: threading.RLock, steps: Sequence[Callable[[], T]]) -> list[T]:
        """The result of each step. `lock` is held throughout, so all are of one version.

        The lock is re-entrant and all steps share one thread, so others are not shut out. Long requests go one at a
        time: if they overlapped, the lock might never be free for a new version.
        """
        if len(steps) == 1:
            return [await self._submit(lock, steps[0])]
        async with self._long:
            self._thread.submit(lock.acquire)
            try:
                return [await self._submit(lock, step) for step in steps]
            finally:
                self._thread.submit(lock.release)

    def _submit(self, lock: threading.RLock, step: Callable[[], T]) -> asyncio.Future[T]:
        def locked() -> T:
            with lock:
                return step()

        return asyncio.wrap_future(self._thread.submit(locked))
