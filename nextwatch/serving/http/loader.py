"""Follows a model in the background: its versions, and what its trainer reports."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from nextwatch.config import Config
from nextwatch.core import shared
from nextwatch.core.errors import NextwatchError
from nextwatch.core.schedule import Schedule
from nextwatch.serving.follower import Follower
from nextwatch.serving.http.request_queue import RequestQueue, unavailable
from nextwatch.serving.recommender import Recommender
from nextwatch.serving.replica import describe
from nextwatch.storage.opening import open_model
from nextwatch.storage.status import Status, read_status

POLL_EVERY, RETRY_EVERY, SAMPLE_EVERY = 0.05, 1, 2  # seconds
TIMELINE_LENGTH = 1800

log = logging.getLogger(__name__)


class ModelLoader:
    """Loads the newest published version in a background thread, and hot-reloads each later one.

    The model is in shared memory, and the workers of `queue` answer from it.

    `recommender` is None until a first version is loaded. `trouble` says why newer ones cannot be, and `timeline`
    samples the trainer's status for the plots on the operator's page.
    """

    def __init__(self, path: str | Path, config: Config, workers: int) -> None:
        self.queue = RequestQueue(workers, shared.share())
        self._directory, self._config = open_model(path), config
        self.recommender: Recommender | None = None
        self._failure: str | None = "the model is being loaded"
        self.timeline: deque[dict[str, Any]] = deque(maxlen=TIMELINE_LENGTH)

    @property
    def trouble(self) -> str | None:
        return self._failure or self._directory.slowness()

    def loaded(self) -> Recommender:
        if self.recommender is None:
            raise unavailable(self.trouble)
        return self.recommender

    def trainer_status(self) -> tuple[Status | None, list[str]]:
        """What the trainer reports, if that can be read, and all that an operator should be told."""
        try:
            status = read_status(self._directory)
        except (NextwatchError, OSError) as error:
            return None, [self.trouble or str(error)]
        return status, list(filter(None, [self.trouble, *status["alerts"].values()]))

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        """Keeps the thread and the workers running for as long as the ASGI application is."""
        stop, self._loop = threading.Event(), asyncio.get_running_loop()
        thread = threading.Thread(target=self._run, args=(stop,), name="follow", daemon=True)
        async with self.queue.running():
            thread.start()
            yield
        stop.set()
        while thread.is_alive() and not self._directory.slowness():  # A store may never answer.
            await asyncio.sleep(POLL_EVERY)

    def _run(self, stop: threading.Event) -> None:
        sampling = Schedule(SAMPLE_EVERY)
        while not stop.wait(RETRY_EVERY if self._catch_up() else POLL_EVERY):
            sampling.run_if_due(self._sample_status)

    def _catch_up(self) -> str | None:
        try:
            if self.recommender is None:
                recommender = Recommender(Follower(self._directory, self._config))
                recommender.recommend(["first request"])  # If loops must be compiled, that is done once, here.
                self.recommender, self._pause = recommender, _Pause(self.queue, self._loop, recommender)
                self._pause.end()
                log.info("serving version %d", recommender.version)
            self.recommender.refresh(briefly=True, lock=self._pause)
            self._failure = None
        except Exception as error:  # Whatever it is, the version at hand is still served.
            if str(error) != self._failure:
                log.error("%s; trying again", error)
            self._failure = str(error)
        return self._failure

    def _sample_status(self) -> None:
        self.timeline.append({"at": time.time()} | plotted(self.trainer_status()[0]))


class _Pause:
    """The lock under which the model is changed: no worker reads it meanwhile, and afterwards each gets the news."""

    def __init__(self, queue: RequestQueue, loop: asyncio.AbstractEventLoop, recommender: Recommender) -> None:
        self._queue, self._loop, self._recommender = queue, loop, recommender

    def __enter__(self) -> None:
        asyncio.run_coroutine_threadsafe(self._queue.pause(), self._loop).result()

    def __exit__(self, *error: object) -> None:
        self.end()

    def end(self) -> None:
        self._loop.call_soon_threadsafe(self._queue.resume, describe(self._recommender.served))


def plotted(status: Status | None) -> dict[str, Any]:
    """The figures that the operator's page plots."""
    status = status or {}
    rates = {name: status.get(name) for name in ("events_per_second", "lag", "publish_age")}
    return {**rates, **status.get("quality", {})}
