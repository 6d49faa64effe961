"""Shares the model among requests: small ones share a batch, and a large one holds up neither them nor the loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from fastapi import HTTPException

BATCH = 16  # A larger one saves little, and its first request waits for its last.
MAX_SMALL, MAX_LARGE = 512, 64  # requests that may wait


class RequestQueue:
    """A work queue with one thread. A large request is cut into steps, and other requests run between them."""

    def __init__(self) -> None:
        self._thread, self._large = ThreadPoolExecutor(1, "answer"), asyncio.Lock()
        self._room = {False: MAX_SMALL, True: MAX_LARGE}

    @contextlib.contextmanager
    def _place(self, large: bool) -> Iterator[None]:
        if not self._room[large]:
            raise HTTPException(503, "too many requests are waiting; try again", {"Retry-After": "1"})
        self._room[large] -= 1
        try:
            yield
        finally:
            self._room[large] += 1

    async def run[T](self, lock: threading.RLock, step: Callable[[Any], T], parts: Sequence[Any]) -> list[T]:
        """The result of `step` for each part. `lock` is held throughout, so all results are of one version.

        The lock is re-entrant and all steps share one thread, so other requests are not shut out. Large requests go one
        at a time: if they overlapped, the lock might never be free for a new version.
        """

        def locked(part: Any) -> T:
            with lock:
                return step(part)

        with self._place(large=len(parts) > 1):
            if len(parts) == 1:
                return [await asyncio.wrap_future(self._thread.submit(locked, parts[0]))]
            async with self._large:
                self._thread.submit(lock.acquire)
                try:
                    return [await asyncio.wrap_future(self._thread.submit(step, part)) for part in parts]
                finally:
                    self._thread.submit(lock.release)

    def batched[R, T](self, work: Callable[[list[R]], list[T]]) -> Callable[[R], Awaitable[T]]:
        """From a function of many requests, make one of a single request.

        The requests that have come while the thread was busy go together, so none ever waits for a batch to fill.
        """
        waiting: deque[tuple[R, Future[T]]] = deque()

        def take() -> None:
            taken = [waiting.popleft() for _ in range(min(len(waiting), BATCH))]
            _answer(work, [(request, future) for request, future in taken if future.set_running_or_notify_cancel()])

        async def ask(request: R) -> T:
            with self._place(large=False):
                waiting.append((request, future := Future[T]()))
                self._thread.submit(take)
                return await asyncio.wrap_future(future)

        return ask


def _answer[R, T](work: Callable[[list[R]], list[T]], batch: list[tuple[R, Future[T]]]) -> None:
    """A batch that fails is halved, so that only the request at fault gets the error."""
    try:
        results = work([request for request, _ in batch]) if batch else []
    except Exception as error:
        if len(batch) == 1:
            return batch[0][1].set_exception(error)
        for half in (batch[::2], batch[1::2]):
            _answer(work, half)
    else:
        for (_, future), result in zip(batch, results, strict=True):
            future.set_result(result)
