"""Shares the model among requests, so that a large one holds up neither small ones nor the event loop."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class RequestQueue:
    """A work queue with one thread. A large request is cut into steps, and other requests run between them."""

    def __init__(self) -> None:
        self._thread, self._long = ThreadPoolExecutor(1, "answer"), asyncio.Lock()

    async def run[T](self, lock: threading.RLock, step: Callable[[Any], T], parts: Sequence[Any]) -> list[T]:
        """The result of `step` for each part. `lock` is held throughout, so all results are of one version.

        The lock is re-entrant and all steps share one thread, so other requests are not shut out. Long requests go one
        at a time: if they overlapped, the lock might never be free for a new version.
        """

        def locked(part: Any) -> T:
            with lock:
                return step(part)

        if len(parts) == 1:
            return [await asyncio.wrap_future(self._thread.submit(locked, parts[0]))]
        async with self._long:
            self._thread.submit(lock.acquire)
            try:
                return [await asyncio.wrap_future(self._thread.submit(step, part)) for part in parts]
            finally:
                self._thread.submit(lock.release)
