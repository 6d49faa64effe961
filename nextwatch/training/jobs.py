"""When a trainer publishes, checkpoints, refreshes its index, erases forgotten users and reports."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import polars as pl

from nextwatch.core.allocator import trim_heap
from nextwatch.core.schedule import Schedule
from nextwatch.storage.status import Status, write_status
from nextwatch.training.erasure import COPIES
from nextwatch.training.policy import BATCH_SHARE

if TYPE_CHECKING:
    from nextwatch.training.trainer import Trainer

REPORT_EVERY, INDEX_EVERY, ERASE_EVERY, TRIM_EVERY = 1, 1, 60, 5  # seconds


class Jobs:
    """The scheduler of a trainer's periodic jobs. It has no thread: the jobs run between batches of events.

    Most jobs call collectives, so the leader's clock decides for all ranks what is due.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, config, team = trainer, trainer.config, trainer.team
        self._publishing = Schedule(config.publish.every, team=team)
        self._publishing_feeds = Schedule(0, BATCH_SHARE, burst=1, team=team)
        self._indexing = Schedule(INDEX_EVERY)
        self._checkpointing = Schedule(config.checkpoint.every, team=team)
        self._erasing = Schedule(ERASE_EVERY, team=team)
        self._trimming = Schedule(TRIM_EVERY, share=0.01)
        self._reporting = Schedule(REPORT_EVERY, team=team)
        self.get_status: Callable[[], Status] = trainer.status  # The daemon's has more figures.
        self.reported: Status = {}

    def run_due(self) -> None:
        trainer, policy = self._trainer, self._trainer.policy
        self._publishing.share = self._indexing.share = policy.time_share()
        trainer.guard.check_lease()
        trainer.rewind_if_asked()
        trainer.publisher.finish_writes()
        if policy.may_publish():
            self._publishing.run_if_due(lambda: trainer.publish(wait=False))
        if trainer.team.leads and policy.refreshes_index():
            self._indexing.run_if_due(lambda: trainer.refresh_index(briefly=True))
        store_is_free = trainer.directory.checkpoints.is_rested()
        if policy.may_checkpoint():
            if store_is_free:
                self._checkpointing.run_if_due(lambda: trainer.checkpoint(wait=False))
            self._erasing.run_if_due(self._erase)
        self._reporting.run_if_due(self.report)
        self._trimming.run_if_due(trim_heap)

    def after_feed(self, events: pl.DataFrame) -> None:
        """Publish too, as no other feed may follow for a long time. A withdrawal or a forget is never put off."""
        self.run_due()
        if self._trainer.config.publish.every > 1:
            return
        fields = events.to_dict()
        if ("forget" in fields and fields["forget"].any()) or ("available" in fields and not fields["available"].all()):
            self._trainer.publish(wait=False)
        else:
            self._publishing_feeds.run_if_due(lambda: self._trainer.publish(wait=False))

    def run_last(self) -> None:
        """At close: checkpoint, publish, and finish erasing. A trainer that has failed only ends a write under way."""
        trainer, checkpoints = self._trainer, self._trainer.directory.checkpoints
        checkpoints.finish_write(wait=True)
        if trainer.guard.failed:
            return
        trainer.checkpoint(wait=False)
        try:
            trainer.policy.publish_last()
            self._wait_for_writes()
            trainer.policy.served_events = 0  # It is better that servers go back a little than that a user stays.
            for _ in range(COPIES):
                self._erase(urgently=True)
                self._wait_for_writes()
            trainer.eraser.tidy()
            self._finish_uploads()
        finally:
            if trainer.team.size == 1:  # The checkpoint is worth having even if publishing fails.
                checkpoints.finish_write(wait=True)

    def report(self) -> None:
        """Write the status file, for `nextwatch status`."""
        self.reported = self.get_status()
        if self._trainer.team.leads:
            write_status(self._trainer.directory, self.reported)

    def _erase(self, urgently: bool = False) -> None:
        """One step towards having no forgotten user in any file."""
        trainer = self._trainer

        def checkpoint() -> None:
            trainer.checkpoints.changes += 1  # so that one is written even on a quiet stream
            trainer.checkpoint(wait=False)

        trainer.eraser.replace_stale(checkpoint, lambda: trainer.publish(wait=False, whole=True), urgently)
        trainer.eraser.tidy()

    def _finish_uploads(self) -> None:
        """A forget stays in the log until the bucket reflects it too, so it takes two rounds and is never hurried."""
        trainer, mirror = self._trainer, self._trainer.mirror
        if len(trainer.eraser.forgets.records):
            if mirror:
                mirror.stops_quickly = False
                mirror.finish()
            trainer.eraser.tidy()
        if mirror:
            mirror.finish()

    def _wait_for_writes(self) -> None:
        self._trainer.publisher.finish_writes(wait=True)
        self._trainer.directory.checkpoints.finish_write(wait=True)
