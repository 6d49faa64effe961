"""The consumer daemon: from Kafka into a trainer, until it is told to stop."""

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta

import polars as pl

from nextwatch.config import Config
from nextwatch.core.errors import ConfigError
from nextwatch.core.schedule import Schedule
from nextwatch.core.settings import NO_TIME, SECOND, micros
from nextwatch.evaluation.monitor import Monitor
from nextwatch.storage.status import Status, with_ages
from nextwatch.stream.normalise.times import TimeReader
from nextwatch.stream.pipeline import Pipeline
from nextwatch.stream.schema import ACCEPTED
from nextwatch.stream.screening.counts import MIN_DOUBTED, MIN_EVENTS
from nextwatch.stream.sources.kafka.source import KafkaSource
from nextwatch.training.metrics import serving_metrics
from nextwatch.training.policy import LivePolicy
from nextwatch.training.trainer import Trainer

IDLE_AFTER = 0.5  # seconds of silence after which waiting samples are learned
LOG_EVERY = 10  # seconds

log = logging.getLogger(__name__)


def parse_start(text: str | None, config: Config) -> str | int | None:
    if text in (None, "earliest", "latest"):
        return text
    ts: int | None = TimeReader(config.input)(pl.Series("--from", [text]))[0]
    if ts is None:
        raise ConfigError(f"--from {text}: write earliest, latest, or a time such as 2026-03-14T10:00:00Z")
    return ts


class Daemon:
    """The poll loop of `nextwatch run`: it consumes topics, trains on them, and monitors the model's quality.

    Offsets are stored in the trainer's checkpoints, with the state that they belong to, so each event counts exactly
    once. Among several ranks, the leader serves the metrics, and measures quality on its own users.
    """

    def __init__(self, trainer: Trainer, topics: Sequence[str], start: str | int | None = None) -> None:
        self._trainer, self._team, config = trainer, trainer.team, trainer.config
        if not self._team.alike([sorted(topics), start]):
            raise ConfigError("the ranks differ in --topic or --from; give all the same")
        clock, progress = trainer.pipeline.clock, trainer.checkpoints.topics
        self._files_ended = clock.now if clock.now != NO_TIME and not progress else None
        if start is not None and progress:
            log.info("--from counts only for new topics; the others go on from their stored offsets")
        # What is read again of the last horizon is still recognised as duplicate.
        reached = clock.now if clock.watermark == NO_TIME else clock.watermark
        resume = "earliest" if reached == NO_TIME else reached - micros(config.join.horizon)
        self._source = KafkaSource(config, topics, progress, resume if start is None else start, self._team, clock)
        self._stored_topics: float = math.inf if start is None else len(progress)
        trainer.pipeline.event_counts.read_from(["kafka", *sorted(topics)])
        self._start_monitor()
        self._last_event = self._last_tick = self._team.broadcast(time.monotonic())
        self._counts = deque([(time.monotonic(), trainer.pipeline.event_counts.events_read)], maxlen=6)
        self._logged, self._address = trainer.pipeline.event_counts.events_read, ""

    def run(self, stop: threading.Event, until_caught_up: bool = False) -> None:
        trainer, source, logging_progress = self._trainer, self._source, Schedule(LOG_EVERY)
        trainer.on_rewind, trainer.jobs.get_status = self._start_monitor, self._status
        trainer.policy = self._policy = LivePolicy(trainer)
        trainer.jobs.report()
        with contextlib.closing(source):
            with contextlib.ExitStack() as metrics:
                if self._team.leads:
                    trainer.checkpoints.on_saved = source.commit
                    self._address = metrics.enter_context(serving_metrics(trainer.config.metrics, self._latest_status))
                    log.info("metrics are at %s/metrics", self._address)
                while not self._team.anyone(stop.is_set() or (until_caught_up and source.caught_up)):
                    self._poll()
                    trainer.jobs.run_due()
                    logging_progress.run_if_due(self._log_progress)
            self._check_input(MIN_DOUBTED)
            trainer.publisher.abandon_writes()
            trainer.directory.checkpoints.abandon()  # The last one replaces it, and a stop must not wait for both.
            if stop.is_set() and not len(trainer.eraser.forgets.records):  # Erasing a user removes earlier checkpoints.
                trainer.directory.checkpoints.hurry()
            trainer.checkpoint_to_disk()
            if trainer.mirror:  # Whatever does not reach the bucket in time is still in Kafka.
                trainer.mirror.stops_quickly = stop.is_set()

    def _start_monitor(self) -> None:
        trainer = self._trainer
        self._monitor = Monitor(trainer.config, trainer.model, trainer.pipeline, self._team.size)
        if self._team.leads:
            trainer.on_samples = self._monitor.observe

    def _poll(self) -> None:
        events = self._source.poll()
        self._policy.lag = self._source.lag
        if events is not None:
            self._learn(events)
        self._store_start()
        now = self._team.broadcast(time.monotonic())
        if self._source.caught_up:
            self._policy.served_events = 0  # Nothing is left to read, so there is nothing to wait for.
        if events is not None or not self._source.caught_up:
            self._last_event = self._last_tick = now
        elif now - self._last_tick >= IDLE_AFTER:
            self._pass_time(now)
        self._policy.quiet_for = now - self._last_event

    def _learn(self, events: pl.DataFrame) -> None:
        trainer, event_counts = self._trainer, self._trainer.pipeline.event_counts
        self._report_gap(events)
        if self._team.leads:
            self._monitor.preview(events)
        trainer.learn(events)
        # Good events may be queued behind a batch of late ones. Meanwhile, no checkpoint passes over it.
        if self._source.caught_up or not self._team.broadcast(event_counts.mostly_late):
            self._check_input(MIN_EVENTS)
        trainer.gate.check_quality(self._monitor)

    def _check_input(self, at_least: int) -> None:
        """Fail the trainer if nearly all recent events were bad, so that no checkpoint moves the offsets past them."""
        with self._trainer.guard.step():
            if self._team.leads:  # It knows why they were bad.
                self._trainer.pipeline.event_counts.check(at_least)

    def _store_start(self) -> None:
        """Checkpoint the start offsets of new topics. After a crash, "latest" would be later, and skip events."""
        if self._team.anyone(len(self._trainer.checkpoints.topics) > self._stored_topics):
            self._stored_topics = len(self._trainer.checkpoints.topics)
            self._trainer.checkpoint()

    def _report_gap(self, events: pl.DataFrame) -> None:
        if self._files_ended:
            first = events.filter(_fate=ACCEPTED, _catalogue=False).select(pl.min("ts")).item() if len(events) else None
            if firsts := [ts for ts in self._team.all_gather(first) if ts is not None]:
                gap, self._files_ended = (min(firsts) - self._files_ended) // SECOND, None
                if gap > self._trainer.config.join.window:
                    log.warning("there is a gap of %s between the end of the files and Kafka", timedelta(seconds=gap))

    def _pass_time(self, now: float) -> None:
        """Advance the watermark of an idle stream by wall time, and by at most one join window."""
        silent_for = self._last_tick - self._last_event
        if silent_for <= self._trainer.config.join.window:
            elapsed = now - self._last_tick
            self._trainer.idle(lambda pipeline: pipeline.tick(elapsed))
            if silent_for + elapsed > self._trainer.config.join.window:
                self._trainer.idle(Pipeline.drain)
        self._last_tick = now

    def _status(self) -> Status:
        """The trainer's status, with the consumer's figures and the rolling quality."""
        status = self._trainer.status()
        self._counts.append((time.monotonic(), status["events_read"]))
        (then, before), (now, after) = self._counts[0], self._counts[-1]
        trouble = next(({"kafka": one} for one in self._team.all_gather(self._source.trouble) if one), {})
        return status | {
            "lag": self._source.lag,
            "events_per_second": round((after - before) / max(now - then, 1), 1),
            "quality": self._monitor.figures(),
            "alerts": status["alerts"] | self._monitor.alerts() | trouble,
            "metrics": self._address,
            "reported_at": time.time(),
        }

    def _latest_status(self) -> Status:
        """The last report, for the threads that serve the metrics."""
        return with_ages(self._trainer.jobs.reported, self._trainer.directory)

    def _log_progress(self) -> None:
        status = self._trainer.jobs.reported
        if status["events_read"] != self._logged:
            self._logged = status["events_read"]
            log.info("read %(events_read)d events (%(too_late)d too late, %(rejected)d rejected); lag %(lag)d", status)
