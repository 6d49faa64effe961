"""The consumer daemon: from Kafka into a trainer, until it is told to stop."""

import logging
import threading
import time
from collections.abc import Sequence

from nextwatch.stream.pipeline import Pipeline
from nextwatch.stream.sources.kafka import KafkaSource
from nextwatch.trainer import Schedule, Trainer

IDLE_AFTER = 0.5  # seconds of silence after which waiting samples are learned
REPORT_EVERY = 10

log = logging.getLogger(__name__)


class Daemon:
    def __init__(self, trainer: Trainer, topics: Sequence[str], start: str | None = None) -> None:
        self._trainer = trainer
        self.source = KafkaSource(trainer.config, topics, trainer.topics, start or "earliest")
        self._last_event = self._last_tick = time.monotonic()
        self._reported = 0

    def run(self, stop: threading.Event, until_caught_up: bool = False) -> None:
        trainer, source, reports = self._trainer, self.source, Schedule(REPORT_EVERY)
        trainer.on_checkpoint = source.mirror
        try:
            while not stop.is_set() and not (until_caught_up and source.caught_up):
                self._turn()
                trainer.keep_up()
                reports.run_if_due(self._report)
            trainer.checkpoint()
        finally:
            trainer.on_checkpoint = lambda: None
            source.close()

    def _turn(self) -> None:
        events, now = self.source.poll(), time.monotonic()
        if events is not None:
            self._trainer.take(events, judged=True)
        if events is not None or not self.source.caught_up:
            self._last_event = self._last_tick = time.monotonic()
        elif now - self._last_tick >= IDLE_AFTER:
            self._pass_time(now)

    def _pass_time(self, now: float) -> None:
        """Wall time moves the stream's clock only here, when nothing is left to read, and by at most one window."""
        silent_for = self._last_tick - self._last_event
        if silent_for <= self._trainer.config.join.window:
            elapsed = now - self._last_tick
            self._trainer.idle(lambda pipeline: pipeline.tick(elapsed))
            if silent_for + elapsed > self._trainer.config.join.window:
                self._trainer.idle(Pipeline.drain)
        self._last_tick = now

    def _report(self) -> None:
        counts = self._trainer.pipeline.counts()
        if counts["events_read"] != self._reported:
            self._reported = counts["events_read"]
            log.info(
                "read %(events_read)d events (%(too_late)d too late, %(rejected)d rejected); lag %(lag)d",
                counts | {"lag": self.source.lag},
            )
