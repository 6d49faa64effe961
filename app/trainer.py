"""The trainer: the pipeline, the models and their directory."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import polars as pl

from nextwatch.compatibility import fitted
from nextwatch.config import Config
from nextwatch.core.errors import NextwatchError
from nextwatch.core.schedule import Schedule
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.state import Stateful, nest
from nextwatch.model import Learner, Model
from nextwatch.recommender import Recommender
from nextwatch.status import Status, lock, write_status
from nextwatch.storage import ModelDirectory
from nextwatch.stream.ingest.frames import to_raw
from nextwatch.stream.ingest.normalise import Normaliser
from nextwatch.stream.ledger import DeadLetterFile
from nextwatch.stream.outage import NO_WATCHES
from nextwatch.stream.pipeline import FULL, Pipeline, Samples
from nextwatch.stream.settings import SourceSettings
from nextwatch.stream.sources.kafka import TopicProgress
from nextwatch.stream.sources.replay import CHUNK, FileProgress, Progress, Replay, find_logs

REPORT_EVERY = 1  # second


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
        self.on_samples: Callable[[Samples], None] = lambda samples: None  # before they are learned
        self.on_checkpoint: Callable[[dict[str, TopicProgress]], None] = lambda topics: None
        self.on_status: Callable[[Status], Status] = lambda status: status
        self.reported: Status = {}
        self._feeds: dict[str | None, Normaliser] = {}
        self._checkpoints, self._publications = Schedule(config.checkpoint.every), Schedule(config.publish.every)
        self._reports = Schedule(REPORT_EVERY)
        self._changes, self._indexed, self._published = 0, -1, -1
        self._saved: tuple[int, dict[str, TopicProgress]] | None = None
        self._sound = True  # false while a step is half done, and for good if one fails
        self._recommender = Recommender(config, self.pipeline.features, self.model, self._refresh_index)
        self._lock = lock(self.directory)
        try:
            self._resume()
        except BaseException:
            self._lock.close()
            raise

    def _resume(self) -> None:
        if snapshot := self.directory.checkpoints.newest():
            self.restore(fitted(snapshot.state, Config.stored(snapshot.document["config"]), self.config))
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
                self._learn(self.pipeline.process(chunk))
            if judged:
                self.pipeline.ledger.check()

    def idle(self, step: Callable[[Pipeline], Samples]) -> None:
        """Let a silent stream's time pass, and learn all samples that wait for a batch."""
        with self._changing():
            self._learn(step(self.pipeline), flush=True)

    def _learn(self, samples: Samples, flush: bool = False) -> None:
        self.on_samples(samples)
        self.learner.learn(samples, flush)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._check_usable()
        self._sound = False
        yield
        self._sound = True
        self._changes += 1

    def _check_usable(self) -> None:
        if not self._sound or self._lock.closed:
            raise NextwatchError("this trainer is closed or has failed; open a new one on the same directory")

    def keep_up(self) -> None:
        """Publish, checkpoint and report, if their time has come."""
        if self.directory.published.settle():
            self._publications.run_if_due(lambda: self.publish(wait=False))
        if self.directory.checkpoints.settle():
            self._checkpoints.run_if_due(lambda: self.checkpoint(wait=False))
        self._reports.run_if_due(self.report)

    def status(self) -> Status:
        """What became of all events so far, and the state of the model."""
        pipeline, features = self.pipeline, self.pipeline.features
        alerts = {"no_watches": (pipeline.outage.active, NO_WATCHES), "join_full": (pipeline.full, FULL)}
        return {
            **pipeline.counts(),
            "stream_time": None if pipeline.clock.now == NO_TIME else pipeline.clock.now / SECOND,
            "users": len(features.users.table),
            "items": len(features.catalogue),
            **self.learner.status(),
            "occupancy": pipeline.occupancy() | self.model.occupancy(),
            "alerts": {name: message for name, (stands, message) in alerts.items() if stands},
        }

    def report(self) -> None:
        """Tell `nextwatch status`."""
        self.reported = self.on_status(self.status())
        write_status(self.directory, self.reported)

    def recommender(self) -> Recommender:
        """Answers from everything learned so far, and follows further feeds. Use it on the thread that feeds."""
        return self._recommender

    def _refresh_index(self) -> None:
        if self._indexed != self._changes:
            self.model.refresh_index(self.pipeline.features)
            self._indexed = self._changes

    def publish(self, wait: bool = True) -> None:
        """Make the present model the one that `Recommender.open` finds."""
        self._check_usable()
        if self._published != self._changes:
            self._refresh_index()
            state = nest("features", self.pipeline.features.state()) | nest("model", self.model.state())
            self.directory.published.put({"config": self.config.model_dump(mode="json")}, state)
            self._published = self._changes
        self.directory.published.settle(wait)

    def checkpoint(self, wait: bool = True) -> None:
        self._check_usable()
        changes, topics = self._changes, copy.deepcopy(self.topics)

        def saved() -> None:
            self._saved = changes, topics
            self.on_checkpoint(topics)

        # Offsets also move without events: past aborted transactions, and when `--from` is first applied.
        if self._saved != (changes, topics):
            document = {
                "config": self.config.model_dump(mode="json"),
                "files": {digest: dataclasses.asdict(file) for digest, file in self.files.items()},
                "topics": {name: dataclasses.asdict(topic) for name, topic in topics.items()},
                "status": self.status(),
            }
            self.directory.checkpoints.put(document, self.state(), saved)
        self.directory.checkpoints.settle(wait)

    def close(self) -> None:
        """Checkpoint and publish. After a step that broke off, the last checkpoint stands instead."""
        if not self._lock.closed:
            with self._lock:
                self.directory.checkpoints.settle(wait=True)
                if self._sound:
                    self.checkpoint(wait=False)
                    try:
                        self.publish()
                    finally:
                        self.directory.checkpoints.settle(wait=True)
