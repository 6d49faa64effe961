"""The trainer: the pipeline, the models and their directory."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import filelock
import polars as pl

from nextwatch.compatibility import check_compatible
from nextwatch.config import Config
from nextwatch.core.errors import NextwatchError
from nextwatch.core.state import Stateful, nest
from nextwatch.model import Learner, Model
from nextwatch.recommender import Recommender
from nextwatch.storage import ModelDirectory
from nextwatch.stream.ingest.frames import to_raw
from nextwatch.stream.ingest.normalise import Normaliser
from nextwatch.stream.ledger import DeadLetterFile
from nextwatch.stream.pipeline import Pipeline, Samples
from nextwatch.stream.settings import SourceSettings
from nextwatch.stream.sources.kafka import TopicProgress
from nextwatch.stream.sources.replay import CHUNK, FileProgress, Progress, Replay, find_logs

log = logging.getLogger(__name__)


class Schedule:
    """Says when a periodic job is due. However slow the job, it gets at most a fifth of the time."""

    def __init__(self, every: float) -> None:
        self._every, self._due = every, time.monotonic() + every

    def run_if_due(self, job: Callable[[], object]) -> None:
        start = time.monotonic()
        if start >= self._due:
            job()
            self._due = start + max(self._every, 5 * (time.monotonic() - start) if self._every else 0)


class Trainer(Stateful):
    """Learns from events, and keeps its state in `directory`, going on from the checkpoint there if there is one."""

    saved = ("pipeline", "towers", "ranker", "learner")

    def __init__(self, config: Config, directory: str | Path) -> None:
        self.config, self.directory = config, ModelDirectory(directory, config.checkpoint.keep)
        self.pipeline = Pipeline(config, DeadLetterFile(self.directory.dead_letters, config.input))
        self.model = Model(config, self.pipeline.features.layout)
        self.towers, self.ranker = self.model.towers, self.model.ranker
        self.learner = Learner(self.model, self.pipeline.features.layout, config.seed)
        self.files: Progress = {}
        self.topics: dict[str, TopicProgress] = {}
        self.on_checkpoint: Callable[[], None] = lambda: None
        self._feeds: dict[str | None, Normaliser] = {}
        self._checkpoints, self._publications = Schedule(config.checkpoint.every), Schedule(config.publish.every)
        self._changes, self._indexed, self._published, self._saved = 0, -1, -1, -1
        self._sound = True  # false while a step is half done, and for good if one fails
        self._recommender = Recommender(config, self.pipeline.features, self.model, self._refresh_index)
        self._lock = self._acquire()
        try:
            self._resume()
        except BaseException:
            self._lock.release()
            raise

    def _acquire(self) -> filelock.BaseFileLock:
        lock = filelock.FileLock(self.directory.lock, timeout=0, thread_local=False)
        try:
            self.directory.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise NextwatchError(f"another trainer is using {self.directory.path}") from None
        except OSError as error:
            raise NextwatchError(f"cannot use {self.directory.path} as a model directory: {error}") from None
        return lock

    def _resume(self) -> None:
        if snapshot := self.directory.checkpoints.newest():
            check_compatible(snapshot.document["config"], self.config)
            self.restore(snapshot.state)
            self.files = {digest: FileProgress(**file) for digest, file in snapshot.document["files"].items()}
            self.topics = {name: TopicProgress(**topic) for name, topic in snapshot.document["topics"].items()}

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def feed(self, events: Any, source: str | None = None) -> None:
        """Learn from a Polars, pandas or Arrow frame of events, in time order. `source` names a `[sources.NAME]`."""
        if source not in self._feeds:
            if source is not None and source not in self.config.sources:
                raise NextwatchError(f"there is no [sources.{source}] in the config")
            rules = SourceSettings() if source is None else self.config.sources[source]
            self._feeds[source] = Normaliser(self.config, source or "feed", rules)
        raw = to_raw(events, self.pipeline.ledger.events_read)
        if len(raw.frame):
            self._feeds[source].check_columns(raw.frame.columns)
            self.take(self._feeds[source].normalise(raw))
            self.pipeline.ledger.check()
            self.keep_up()

    def replay(
        self,
        logs: Sequence[str | Path],
        items: Sequence[str | Path] = (),
        users: Sequence[str | Path] = (),
        on_progress: Callable[[int, int], bool] = lambda done, total: True,
    ) -> bool:
        """Learn from files, less what this model has had. Returns false if `on_progress` stopped it by doing so."""
        files, done = find_logs(self.config, logs, items, users), 0
        with Replay(self.config, files, self.files, self.pipeline.clock.now) as replay:
            for events in replay:
                self.take(events)
                self.keep_up()
                done += len(events)
                if not on_progress(done, replay.total):
                    return False
        self._changes += 1  # The files are now marked as finished.
        return True

    def take(self, events: pl.DataFrame, judged: bool = False) -> None:
        """Learn from clean events, as a source gives them.

        If they are `judged` and nearly all are bad, the trainer fails, so that no checkpoint passes over them.
        """
        with self._changing():
            for chunk in events.iter_slices(CHUNK):
                self.learner.learn(self.pipeline.process(chunk))
            if judged:
                self.pipeline.ledger.check()

    def idle(self, step: Callable[[Pipeline], Samples]) -> None:
        """Let a silent stream's time pass, and learn all samples that wait for a batch."""
        with self._changing():
            self.learner.learn(step(self.pipeline), flush=True)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        if not self._sound or not self._lock.is_locked:
            raise NextwatchError("this trainer is closed or has failed; open a new one on the same directory")
        self._sound = False
        yield
        self._sound = True
        self._changes += 1

    def keep_up(self) -> None:
        """Publish and checkpoint, if their time has come."""
        self._publications.run_if_due(self.publish)
        self._checkpoints.run_if_due(self.checkpoint)

    def status(self) -> dict[str, Any]:
        """What became of all events so far, and the size of the model."""
        features = self.pipeline.features
        sizes = {"users": len(features.users.table), "items": len(features.catalogue)}
        steps = {
            "retrieval_steps": self.learner.towers.optimiser.steps,
            "ranker_steps": self.learner.ranker.optimiser.steps,
        }
        return self.pipeline.counts() | sizes | steps

    def recommender(self) -> Recommender:
        """Answers from everything learned so far, and follows further feeds. Use it on the thread that feeds."""
        return self._recommender

    def _refresh_index(self) -> None:
        if self._indexed != self._changes:
            self.model.refresh_index(self.pipeline.features)
            self._indexed = self._changes

    def publish(self) -> None:
        """Make the present model the one that `Recommender.open` finds."""
        if self._published != self._changes:
            self._refresh_index()
            state = nest("features", self.pipeline.features.state()) | nest("model", self.model.state())
            self.directory.published.put({"config": self.config.model_dump(mode="json")}, state, durable=False)
            self._published = self._changes

    def checkpoint(self) -> None:
        if self._saved != self._changes:
            document = {
                "config": self.config.model_dump(mode="json"),
                "files": {digest: dataclasses.asdict(file) for digest, file in self.files.items()},
                "topics": {name: dataclasses.asdict(topic) for name, topic in self.topics.items()},
            }
            self.directory.checkpoints.put(document, self.state())
            self._saved = self._changes
            self.on_checkpoint()

    def close(self) -> None:
        """Checkpoint and publish. After a step that broke off, the last checkpoint stands instead."""
        if self._lock.is_locked:
            try:
                if self._sound:
                    self.checkpoint()
                    self.publish()
            finally:
                self._lock.release()
