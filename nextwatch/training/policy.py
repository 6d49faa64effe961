"""All that differs between batch training, from files or frames, and live training from Kafka."""

import contextlib
import time
from typing import TYPE_CHECKING

from nextwatch.storage.snapshot import Damaged
from nextwatch.stream.screening.counts import MIN_DOUBTED

if TYPE_CHECKING:
    from nextwatch.training.trainer import Trainer

BATCH_SHARE, LIVE_SHARE = 0.05, 0.5  # of the time, that publishing or the index may take
BACKLOG = 100_000  # messages. With this much lag, catching up does more for freshness than publishing.
QUIET_PUBLISH_EVERY = 30  # seconds, at most
FORK_ABOVE = 64 * 2**20  # bytes. A smaller snapshot is written before a fork would pay.


class BatchPolicy:
    """Puts throughput first, and leaves a tidy model at the end. Every trainer begins with this policy."""

    fork_factor = 8  # Only very large files are written in the background, so a call seldom leaves a writer behind.

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.served_events = 0  # Until so many events are read, a new version would take servers back in time.
        for store in (trainer.directory.checkpoints, trainer.directory.published, trainer.directory.weights):
            store.fork_above = FORK_ABOVE * self.fork_factor

    def time_share(self) -> float:
        """The share of the time that publishing may take, and the index too. All ranks wait for the leader's."""
        return BATCH_SHARE / self._trainer.team.size

    def refreshes_index(self) -> bool:
        """A small index is refreshed only when it is searched. A large one needs its centroids trained meanwhile."""
        return self._trainer.model.indexer.large

    def may_publish(self) -> bool:
        return True

    def may_checkpoint(self) -> bool:
        return True

    def publish_last(self) -> None:
        """At close: one snapshot with a finished index, and a copy of the weights."""
        if self._trainer.team.leads:
            self._trainer.model.indexer.finish()
        self._trainer.publish(wait=False, whole=True)
        self._trainer.publisher.keeper.keep(self._trainer.publisher.version)


class LivePolicy(BatchPolicy):
    """Puts freshness first: no write holds up training, and a quick stop counts for more than a tidy one."""

    fork_factor = 1
    lag, quiet_for = BACKLOG, 0.0  # messages, and seconds since the last; the daemon keeps them up to date

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        trainer.gate.resume()
        for store in (trainer.directory.published, trainer.directory.deltas):  # After a crash, servers are ahead.
            with contextlib.suppress(Damaged):
                if newest := store.read(trainer.publisher.version, with_state=False):
                    self.served_events = newest.document["events"]

    def time_share(self) -> float:
        return LIVE_SHARE if self.lag < BACKLOG else super().time_share()

    def refreshes_index(self) -> bool:
        """Always, as the quality monitor searches it."""
        return True

    def may_publish(self) -> bool:
        """A quiet stream changes little but its clock. So the longer it is quiet, the more rarely it is published."""
        publisher, pause = self._trainer.publisher, min(self.quiet_for / 2, QUIET_PUBLISH_EVERY)
        if not (pause and publisher.lineage and publisher.published_at):
            return True
        return self._trainer.team.broadcast(time.time() - publisher.published_at >= pause)

    def may_checkpoint(self) -> bool:
        """Not while nearly all events are bad, so that they can be read again once the settings are mended."""
        return not self._trainer.team.broadcast(self._trainer.pipeline.event_counts.is_nearly_all_bad(MIN_DOUBTED))

    def publish_last(self) -> None:
        """At close: only a delta."""
        self._trainer.publish(wait=False)
        self._trainer.publisher.abandon_writes()
