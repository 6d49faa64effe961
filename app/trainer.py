"""The trainer: the pipeline, the models and their directory."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

import polars as pl

from nextwatch.compatibility import fitted
from nextwatch.config import Config
from nextwatch.core.errors import NextwatchError
from nextwatch.core.schedule import Allowance, Schedule
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.state import Stateful
from nextwatch.model import Learner, Model
from nextwatch.publishing import rewind
from nextwatch.publishing.follower import Served
from nextwatch.publishing.publisher import NOT_FINITE, Hold, Publisher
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
from nextwatch.stream.sources.replay import FileProgress, Progress, Replay, find_logs

STRIDE = 4096  # events that go through the pipeline while the ranker learns the ones before
REPORT_EVERY, INDEX_EVERY = 1, 1  # seconds
# The share of the time that publishing, or the index, may take: working off files, and on a live stream.
BATCH_SHARE, LIVE_SHARE = 0.05, 0.5


class Trainer(Stateful):
    """Learns from events, and keeps its state in `directory`, going on from the checkpoint there if there is one."""

    saved = ("pipeline", "towers", "ranker", "learner")

    def __init__(self, config: Config, directory: str | Path) -> None:
        self.config, self.directory = config, ModelDirectory(directory, config.checkpoint.keep)
        self.pipeline = Pipeline(config, DeadLetterFile(self.directory.dead_letters, config.input))
        self.model = Model(config, self.pipeline.features)
        self.towers, self.ranker = self.model.towers, self.model.ranker
        self.learner = Learner(self.model, self.pipeline.features.layout, config)
        self.files: Progress = {}
        self.topics: dict[str, TopicProgress] = {}
        self.on_samples: Callable[[Samples], None] = lambda samples: None  # before they are learned
        self.on_checkpoint: Callable[[dict[str, TopicProgress]], None] = lambda topics: None
        self.on_status: Callable[[Status], Status] = lambda status: status
        self.on_rewind: Callable[[], None] = lambda: None
        self.reported: Status = {}
        self.servers_ahead_at = 0  # Until so many events are read, a version would take servers back in time.
        self._stored_hold: Hold | None = None
        self._spare = Allowance(BATCH_SHARE, burst=1)
        self._feeds: dict[str | None, Normaliser] = {}
        self._checkpoints, self._reports = Schedule(config.checkpoint.every), Schedule(REPORT_EVERY)
        self._publications = Schedule(config.publish.every, BATCH_SHARE)
        self._indexing = Schedule(INDEX_EVERY, BATCH_SHARE)
        self._live = False
        self._changes, self._published, self._published_batches = 0, -1, -1
        self._published_at = self.directory.published.written_at()
        self._saved: tuple[int, dict[str, TopicProgress]] | None = None
        self._sound = True  # false while a step is half done, and for good if one fails
        self._recommender = Recommender(Served(config, self.pipeline.features, self.model), self._refresh_index)
        self._turn = self._recommender.lock
        self._lock = lock(self.directory)
        try:
            self.publisher = Publisher(
                config,
                self.directory,
                self.pipeline.features,
                self.model,
                partial(rewind.weights_of, self.model, self.learner),
                lambda: self.pipeline.ledger.events_read,
            )
            self._resume()
            self._rewind_if_asked()
        except BaseException:
            self._lock.close()
            raise

    def _resume(self) -> None:
        if snapshot := self.directory.checkpoints.newest():
            self.restore(fitted(snapshot.state, Config.stored(snapshot.document["config"]), self.config))
            self.files = {digest: FileProgress(**file) for digest, file in snapshot.document["files"].items()}
            self.topics = {name: TopicProgress(**topic) for name, topic in snapshot.document["topics"].items()}
            self._stored_hold = snapshot.document["held"] and Hold(*snapshot.document["held"])
            if self._stored_hold and self._stored_hold.reason == NOT_FINITE:
                self.publisher.held = self._stored_hold

    def _rewind_if_asked(self) -> None:
        if (kept := rewind.asked_for(self.directory)) is None:
            return
        with self._changing():
            rewind.rewind(self.model, self.learner, kept, self.config)
        self.publisher.begin_anew()
        self._stored_hold = None
        self.on_rewind()
        self.checkpoint()
        self.directory.rewind.clear()

    def go_live(self) -> None:
        """From here on, freshness counts for more than throughput, and a quick stop for more than a tidy one."""
        self._live, self._publications.share, self._indexing.share = True, LIVE_SHARE, LIVE_SHARE
        for shelf in (self.directory.checkpoints, self.directory.published, self.directory.weights):
            shelf.prompt = True
        self.publisher.held = self._stored_hold  # Only the daemon measures quality, and so could lift it.
        self.servers_ahead_at = self.publisher.events_published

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
            with self._turn:
                clean = self._feeds[source].normalise(raw)
                self.take(clean)
                self.pipeline.ledger.check()
                self.keep_up()
                self._publish_feed(clean)

    def _publish_feed(self, events: pl.DataFrame) -> None:
        """No other feed may follow for a long time, and a withdrawal or a `forget` must not wait for one."""
        if self.config.publish.every <= 1:
            flags = events.to_dict()
            if ("forget" in flags and flags["forget"].any()) or ("available" in flags and not flags["available"].all()):
                self.publish(wait=False)
            else:
                self._spare.run_if_left(lambda: self.publish(wait=False))

    def replay(
        self,
        logs: Sequence[str | Path],
        items: Sequence[str | Path] = (),
        users: Sequence[str | Path] = (),
        on_progress: Callable[[int, int], bool] = lambda done, total: True,
    ) -> bool:
        """Learn from files, less what this model has had. Returns false if `on_progress` stopped it by doing so."""
        files, done = find_logs(self.config, logs, items, users), 0
        self.publisher.keeps_regularly = False  # One step back is then to before this replay.
        with self._turn, Replay(self.config, files, self.files, self.pipeline.clock.now) as replay:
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
            self.learner.learn(map(self.pipeline.process, events.iter_slices(STRIDE)), self.on_samples)
            if judged:
                self.pipeline.ledger.check()

    def idle(self, step: Callable[[Pipeline], Samples]) -> None:
        """Let a silent stream's time pass, and learn all samples that wait for a batch."""
        with self._changing():
            self.learner.learn([step(self.pipeline)], self.on_samples, flush=True)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._check_usable()
        with self._turn:
            self._sound = False
            yield
            self._sound = True
            self._changes += 1

    def _check_usable(self) -> None:
        if not self._sound or self._lock.closed:
            raise NextwatchError("this trainer is closed or has failed; open a new one on the same directory")

    def keep_up(self) -> None:
        """Do the periodic jobs whose time has come."""
        self._rewind_if_asked()
        self.publisher.settle()
        self._publications.run_if_due(lambda: self.publish(wait=False))
        if self._live or self.model.indexer.large:
            self._indexing.run_if_due(lambda: self._refresh_index(briefly=True))
        if self.directory.checkpoints.settle():
            self._checkpoints.run_if_due(lambda: self.checkpoint(wait=False))
        self._reports.run_if_due(self.report)

    def status(self) -> Status:
        """What became of all events so far, and the state of the model."""
        pipeline, features = self.pipeline, self.pipeline.features
        alerts = {"no_watches": (pipeline.outage.active, NO_WATCHES), "join_full": (pipeline.full, FULL)}
        if held := self.publisher.held:
            alerts["held_back"] = True, f"{held.reason}, so servers stay with earlier weights"
        tuner = self.model.indexer.tuner
        return {
            **pipeline.counts(),
            "stream_time": None if pipeline.clock.now == NO_TIME else pipeline.clock.now / SECOND,
            "users": len(features.users.table),
            "items": len(features.catalogue),
            **self.learner.status(),
            "occupancy": pipeline.occupancy() | self.model.occupancy(),
            "index": {"recall": tuner.recall, "effort": tuner.effort},
            "version": self.publisher.version,
            "published_at": self._published_at,
            "alerts": {name: message for name, (stands, message) in alerts.items() if stands},
        }

    def report(self) -> None:
        """Tell `nextwatch status`."""
        self.reported = self.on_status(self.status())
        write_status(self.directory, self.reported)

    def recommender(self) -> Recommender:
        """Answers from everything learned so far, and follows further feeds. A call waits for a feed to end."""
        return self._recommender

    def _refresh_index(self, briefly: bool = False) -> None:
        if self.model.indexer.maintain(briefly):
            self._published = -1  # Servers are to get the new centroids.

    def publish(self, wait: bool = True, whole: bool = False) -> None:
        """Make the present model the one that `Recommender.open` finds. `whole` writes it as one snapshot."""
        self._check_usable()
        with self._turn:
            wanted = whole or self._published != self._changes
            if wanted and self.pipeline.ledger.events_read >= self.servers_ahead_at:
                self.publisher.publish(self.learner.batches != self._published_batches, whole)
                self._published, self._published_batches = self._changes, self.learner.batches
                self._published_at = time.time()
            self.publisher.settle(wait)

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
                "held": self.publisher.held,
                "status": self.status(),
            }
            self.directory.checkpoints.put(document, self.state(), then=saved)
        self.directory.checkpoints.settle(wait)

    def close(self) -> None:
        """Checkpoint and publish. After a step that broke off, the last checkpoint stands instead."""
        if not self._lock.closed:
            with self._turn, self._lock:
                self.directory.checkpoints.settle(wait=True)
                if self._sound:
                    self.checkpoint(wait=False)
                    try:
                        self._publish_last()
                    finally:
                        self.directory.checkpoints.settle(wait=True)

    def _publish_last(self) -> None:
        if not self._live:
            self.model.indexer.finish()
        self.publish(wait=False, whole=not self._live)
        if self._live:
            self.publisher.hurry()
        else:
            self.publisher.keep()
        self.publisher.settle(wait=True)
