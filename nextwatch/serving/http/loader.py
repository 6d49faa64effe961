"""Follows a model in the background: its versions, and what its trainer reports."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from nextwatch.config import Config
from nextwatch.core.errors import NextwatchError
from nextwatch.core.schedule import Schedule
from nextwatch.serving.follower import Follower
from nextwatch.serving.recommender import Recommender
from nextwatch.storage.opening import open_model
from nextwatch.storage.status import Status, read_status

POLL_EVERY, RETRY_EVERY, SAMPLE_EVERY = 0.05, 1, 2  # seconds
TIMELINE_LENGTH = 1800

log = logging.getLogger(__name__)


class ModelLoader:
    """Loads the newest published version in a background thread, and hot-reloads each later one.

    `recommender` is None until a first version is loaded. `trouble` says why newer ones cannot be, and `timeline`
    samples the trainer's status for the plots on the operator's page.
    """

    def __init__(self, path: str | Path, config: Config) -> None:
        self._directory, self._config = open_model(path), config
        self.recommender: Recommender | None = None
        self._failure: str | None = "the model is being loaded"
        self.timeline: deque[dict[str, Any]] = deque(maxlen=TIMELINE_LENGTH)

    @property
    def trouble(self) -> str | None:
        return self._failure or self._directory.slowness()

    def trainer_status(self) -> tuple[Status | None, list[str]]:
        """What the trainer reports, if that can be read, and all that an operator should be told."""
        try:
            status = read_status(self._directory)
        except (NextwatchError, OSError) as error:
            return None, [self.trouble or str(error)]
        return status, list(filter(None, [self.trouble, *status["alerts"].values()]))

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        """Keeps the thread running for as long as the ASGI application is."""
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(stop,), name="follow", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            while thread.is_alive() and not self._directory.slowness():  # A store may never answer.
                thread.join(POLL_EVERY)

    def _run(self, stop: threading.Event) -> None:
        sampling = Schedule(SAMPLE_EVERY)
        while not stop.wait(RETRY_EVERY if self._catch_up() else POLL_EVERY):
            sampling.run_if_due(self._sample_status)

    def _catch_up(self) -> str | None:
        try:
            if self.recommender is None:
                recommender = Recommender(Follower(self._directory, self._config))
                recommender.recommend(["first request"])  # loads the compiled loops
                self.recommender = recommender
                log.info("serving version %d", recommender.version)
            self.recommender.refresh(briefly=True)
            self._failure = None
        except Exception as error:  # Whatever it is, the version at hand is still served.
            if str(error) != self._failure:
                log.error("%s; trying again", error)
            self._failure = str(error)
        return self._failure

    def _sample_status(self) -> None:
        self.timeline.append({"at": time.time()} | plotted(self.trainer_status()[0]))


def plotted(status: Status | None) -> dict[str, Any]:
    """The figures that the operator's page plots."""
    status = status or {}
    rates = {name: status.get(name) for name in ("events_per_second", "lag", "publish_age")}
    return {**rates, **status.get("quality", {})}
