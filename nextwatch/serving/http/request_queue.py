"""Shares the workers among requests: small ones share a batch, and a large one does not hold them up."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import HTTPException

from nextwatch.serving.http.answers import WARM_UP
from nextwatch.serving.http.worker import Work, Worker

BATCH = 16  # A larger one saves little, and its first request waits for its last.
MAX_SMALL, MAX_LARGE = 512, 64  # requests that may wait
TIMEOUT, RESTART_AFTER = 60, 0.5  # seconds; a worker that takes longer over a batch is replaced
LINGER, MAX_LINGER = 0.2, 0.005  # A busy worker waits for a batch for this share of its last, and so many seconds.
TRIES = 2  # A request may be what ends its workers.

log = logging.getLogger(__name__)


def unavailable(reason: str | None) -> HTTPException:
    return HTTPException(503, reason, {"Retry-After": "1"})


@dataclass
class _Job:
    work: Work
    request: Any
    result: asyncio.Future[Any]
    tries: int = 0


class _Gate:
    """A readers-writer lock. Readers enter it; a writer closes it, and so waits for those inside."""

    def __init__(self) -> None:
        self._inside, self._open, self._empty = 0, asyncio.Event(), asyncio.Event()
        self._empty.set()

    async def __aenter__(self) -> None:
        while not self._open.is_set():
            await self._open.wait()
        self._inside += 1
        self._empty.clear()

    async def __aexit__(self, *error: object) -> None:
        self._inside -= 1
        if not self._inside:
            self._empty.set()

    async def close(self) -> None:
        self._open.clear()
        await self._empty.wait()

    def open(self) -> None:
        self._open.set()


class RequestQueue:
    """A work queue for `count` processes, which it keeps alive. All its methods run on the event loop.

    The workers read one copy of the model, so that changes only between `pause` and `resume`. The queue starts paused.
    """

    def __init__(self, count: int, memory: int) -> None:
        self._count, self._memory = count, memory
        self.workers: dict[int, Worker] = {}
        self.restarts = 0
        self._description: Sequence[bytes] = ()
        self._waiting, self._news = deque[_Job](), asyncio.Event()
        self._unanswered, self._large = {False: 0, True: 0}, asyncio.Lock()
        # What takes long holds a gate of its own, so that batches go on while a new version waits for it.
        self._long, self._batch = _Gate(), _Gate()

    @property
    def ready(self) -> int:
        """How many workers can answer."""
        return sum(worker.ready for worker in list(self.workers.values()))

    async def pause(self) -> None:
        await self._long.close()
        await self._batch.close()

    def resume(self, description: Sequence[bytes]) -> None:
        self._description = description
        self._long.open()
        self._batch.open()
        self._news.set()

    async def ask(self, work: Work, request: Any) -> Any:
        """The requests that have come while the workers were busy go together. An idle server waits for no batch."""
        with self._place(large=False):
            return await self._submit(work, request)

    async def ask_in_parts(self, work: Work, parts: Sequence[Any]) -> list[Any]:
        """All results are of one version. Large requests go one at a time, so that a new version waits for only one."""
        if len(parts) == 1:
            return [await self.ask(work, parts[0])]
        results = []
        with self._place(large=True):
            async with self._large, self._long:
                for some in itertools.batched(parts, self._count, strict=False):
                    # Each has its own copy of `work`, so that no two share a batch.
                    results += await asyncio.gather(*(self._submit(partial(work), part) for part in some))
        return results

    @contextlib.contextmanager
    def _place(self, large: bool) -> Iterator[None]:
        if self._unanswered[large] >= (MAX_LARGE if large else MAX_SMALL):
            raise unavailable("too many requests are waiting; try again")
        self._unanswered[large] += 1
        try:
            yield
        finally:
            self._unanswered[large] -= 1

    def _submit(self, work: Work, request: Any) -> asyncio.Future[Any]:
        self._waiting.append(job := _Job(work, request, asyncio.get_running_loop().create_future()))
        self._news.set()
        return job.result

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with ThreadPoolExecutor(self._count, "wait") as threads:
            tasks = [asyncio.create_task(self._keep_alive(number, threads)) for number in range(self._count)]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _keep_alive(self, number: int, threads: ThreadPoolExecutor) -> None:
        while True:
            try:
                with contextlib.closing(Worker(self._memory)) as worker:
                    self.workers[number], feeding = worker, asyncio.create_task(self._feed(worker))
                    feeding.add_done_callback(lambda _, worker=worker: worker.process.kill())  # type: ignore[misc]
                    try:
                        status = await asyncio.wrap_future(threads.submit(worker.process.wait))
                    finally:
                        del self.workers[number]
                        feeding.cancel()
                log.error("worker %d has ended with status %d; starting another", number, status)
            except OSError as error:
                log.error("worker %d cannot start: %s; trying again", number, error)
            self.restarts += 1
            await asyncio.sleep(RESTART_AFTER)

    async def _feed(self, worker: Worker) -> None:
        with contextlib.suppress(EOFError, OSError):  # It has died, or has timed out.
            await worker.connect()
            async with self._long:  # It loads the compiled loops, which takes a second.
                await worker.call(self._description, *WARM_UP)
            worker.ready = True
            while True:
                while not self._waiting and worker.description is self._description:
                    self._news.clear()
                    await self._news.wait()
                async with self._batch, asyncio.timeout(TIMEOUT):
                    start = time.monotonic()
                    await self._answer(worker, jobs := self._take())
                if len(jobs) > 1:
                    await self._linger(len(jobs), LINGER * (time.monotonic() - start))

    async def _linger(self, count: int, seconds: float) -> None:
        """Callers that have been answered together soon ask again. The first of them would get a batch to itself."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, MAX_LINGER)):
                while len(self._waiting) < count:
                    self._news.clear()
                    await self._news.wait()

    def _take(self) -> list[_Job]:
        """The first jobs that have the same work. It is only a fair share, so that no other worker is left idle."""
        most = min(math.ceil(self._unanswered[False] / self.ready), BATCH)
        jobs = [self._waiting.popleft()] if self._waiting else []
        while self._waiting and len(jobs) < most and self._waiting[0].work is jobs[0].work:
            jobs.append(self._waiting.popleft())
        return jobs

    async def _answer(self, worker: Worker, jobs: list[_Job]) -> None:
        """Without jobs, the worker only prepares for a new version, so that the next request need not wait."""
        try:
            results = await worker.call(self._description, jobs[0].work if jobs else None, [x.request for x in jobs])
        except BaseException:
            for job in reversed(jobs):
                job.tries += 1
                if job.tries < TRIES:
                    self._waiting.appendleft(job)
                else:
                    _settle(job.result, unavailable("a worker has ended while answering; try again"))
            self._news.set()
            raise
        for job, result in zip(jobs, results, strict=True):
            _settle(job.result, result)


def _settle(future: asyncio.Future[Any], result: Any) -> None:
    if not future.cancelled():
        (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
