"""The trainer, which runs events through the pipeline and has the models learn from the samples."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nextwatch.config import Config
from nextwatch.core.buckets import is_url
from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.core.state import joined
from nextwatch.core.team import ALONE, Team
from nextwatch.distributed.agreement import check_agreement
from nextwatch.distributed.synchroniser import Synchroniser
from nextwatch.serving.follower import Servable
from nextwatch.serving.recommender import Recommender
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.snapshot import Document
from nextwatch.storage.status import Status
from nextwatch.stream.normalise.frames import FrameReader
from nextwatch.stream.pipeline import Pipeline, Samples
from nextwatch.stream.screening.dead_letters import DeadLetterFile
from nextwatch.stream.shuffle import Shuffle
from nextwatch.stream.sources.files.replay import CHUNK, Replay, find_logs
from nextwatch.train_state import TrainState
from nextwatch.training.checkpoints import Checkpoints
from nextwatch.training.erasure import Eraser
from nextwatch.training.gate import QualityGate
from nextwatch.training.guard import Guard
from nextwatch.training.jobs import Jobs
from nextwatch.training.policy import BatchPolicy
from nextwatch.training.publisher import Publisher
from nextwatch.training.reporting import status_of, summed

STRIDE = 4096  # events that go through the pipeline while the models learn the ones before


class Trainer:
    """Trains the retrieval towers and the ranker online, from a stream of events.

    It keeps its state in `directory`, and resumes from the checkpoint there if there is one. Under torchrun, `team` is
    the process group, and every rank makes the same calls.

    The rest is left to its parts. `jobs` decides when to publish and checkpoint, by the batch or live `policy`; `gate`
    holds broken weights back from servers; `guard` does the locking; and `mirror` copies the directory to a bucket.
    """

    def __init__(self, config: Config, directory: str | Path, team: Team = ALONE) -> None:
        if is_url(directory):
            raise ConfigError("a trainer needs a local directory; name the bucket in the setting storage.remote")
        self.config, self.team = config, team
        self.directory = ModelDirectory(directory, config.checkpoint.keep, team)
        letters = DeadLetterFile(self.directory.dead_letters, config.input)
        self.train_state = state = TrainState(config, letters)
        self.pipeline, self.model, self.learner = state.pipeline, state.model, state.learner
        self.towers, self.ranker = self.model.towers, self.model.ranker
        self.on_samples: Callable[[Samples], None] = lambda samples: None  # called before they are learned
        self.on_rewind: Callable[[], None] = lambda: None
        self._frames, self._shuffle = FrameReader(config), Shuffle(team, self.pipeline, config.ranks.merge_every)
        self._recommender = Recommender(Servable(config, self.pipeline.features, self.model), self.refresh_index)
        self.checkpoints = Checkpoints(config, self.directory, state)
        self.jobs, self.policy = Jobs(self), BatchPolicy(self)
        self.guard = Guard(self.directory, config.storage, self._recommender.lock)
        self.mirror = self.guard.mirror
        try:
            self._resume(letters)
        except BaseException:
            self.guard.close()
            raise

    def _resume(self, letters: DeadLetterFile) -> None:
        """Load the newest checkpoint, and apply what has come since: the logged forgets, and a request to rewind."""
        config, directory, state, team = self.config, self.directory, self.train_state, self.team
        if team.size > 1:
            check_agreement(config, directory)
        document = self.checkpoints.resume()
        self.eraser = Eraser(directory, letters, team)
        if self.mirror:
            self.eraser.reflected_elsewhere = self.mirror.reflected
        self.gate = QualityGate(directory, document.get("held") if team.leads else None)
        self.publisher = Publisher(config, directory, state, self.gate, self.eraser)
        self._synchroniser = Synchroniser(team, state) if team.size > 1 else None
        if len(forgets := self.eraser.since(document)):
            with self._step():
                self._train(iter([self.pipeline.forget(forgets)]))
                self._forget_aliases()
        self.rewind_if_asked()

    def feed(self, events: Any, source: str | None = None) -> None:
        """Learn from a Polars, pandas or Arrow frame of events, in time order. `source` names a `[sources.NAME]`."""
        with self.guard.mutex:
            if (clean := self._frames.read(events, source, self.pipeline.event_counts.events_read)) is not None:
                self.pipeline.event_counts.read_from(["feed"])
                self.learn(clean)
                self.pipeline.event_counts.check()
                self.jobs.after_feed(clean)

    def replay(
        self,
        logs: Sequence[str | Path],
        items: Sequence[str | Path] = (),
        users: Sequence[str | Path] = (),
        on_progress: Callable[[int, int], bool] = lambda done, total: True,
    ) -> bool:
        """Learn from log files, skipping what this model has already read of them.

        `on_progress` can stop the replay by returning false. Returns whether it reached the end.
        """
        files = find_logs(self.config, logs, items, users)
        chunk = CHUNK if self.team.size == 1 else self.team.size * self.config.ranks.merge_every
        replay = Replay(self.config, files, self.checkpoints.files, self.pipeline.clock, chunk, self.team)
        with self.guard.mutex, self.publisher.keeper.paused(), replay:  # One rollback then undoes the whole replay.
            for events in replay:
                self.learn(events)
                self.jobs.run_due()
                if not self.team.everyone(on_progress(replay.done, replay.total)):
                    return False
        self.checkpoints.changes += 1  # The files are now marked as finished.
        return True

    def learn(self, events: pl.DataFrame) -> None:
        """Learn from normalised events. A forget among them is logged before anything can be published."""
        with self._step():
            for own in self._shuffle.rounds(events) if self._synchroniser else [events]:
                self._train(self.pipeline.in_strides(own, STRIDE))
            self.eraser.add(self.pipeline.tombstones.take_new())
            self._forget_aliases()

    def _forget_aliases(self) -> None:
        """Forget the ids that were merged into forgotten users. One that is in use again may now be someone else's."""
        pipeline, team = self.pipeline, self.team
        while len(due := joined(team.all_gather_arrays({"due": pipeline.aliases.take_due()}), "due")):
            in_use = np.max(team.all_gather(pipeline.features.users.table.find(due["user"]).tolist()), axis=0) >= 0
            if len(due := due[~in_use]):
                self._train(iter([pipeline.forget(due)]))
                self.eraser.add(due)

    def idle(self, advance: Callable[[Pipeline], Samples]) -> None:
        """Let `advance` move an idle stream's time on, and learn all samples that are waiting for a full batch."""
        with self._step():
            self._train(iter([advance(self.pipeline)]), flush=True)

    def _train(self, stream: Iterator[Samples], flush: bool = False) -> None:
        def before(samples: Samples) -> None:
            self.on_samples(samples)
            if self._synchroniser:
                self._synchroniser.note_changes()

        self.learner.learn(stream, before, flush)
        if self._synchroniser:
            self._synchroniser.merge()

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        """Wraps every change of the state."""
        with self.guard.step():
            yield
            self.publisher.outdated = True
            self.checkpoints.changes += 1

    def rewind_if_asked(self) -> None:
        """Go back to the weights that `rollback --trainer` has named. The request stands until they are saved."""
        if (kept := self.publisher.keeper.requested()) is None:
            return
        with self._step():
            self.publisher.keeper.rewind(kept)
            self._synchroniser = self._synchroniser and Synchroniser(self.team, self.train_state)
        self.gate.clear()
        self.publisher.lineage = None  # No delta can lead from the last version to these weights.
        self.on_rewind()
        self.checkpoint_to_disk()
        if self.team.leads:
            self.directory.rewind.clear()

    def refresh_index(self, briefly: bool = False) -> None:
        self.publisher.outdated |= self.model.indexer.maintain(briefly)  # Servers are to get new centroids.

    def counts(self) -> dict[str, int]:
        """What became of all events so far."""
        return summed(self.team, self.pipeline.counts()) | self.pipeline.event_counts.counts()

    def status(self) -> Status:
        """The counts, and the state of the model."""
        status, alert = status_of(self), self.mirror and self.mirror.alert()
        return status | {"alerts": status["alerts"] | {"remote": alert}} if alert else status

    def recommender(self) -> Recommender:
        """Answers from everything learned so far, and follows further feeds. A call waits for a feed to end."""
        if self.team.size > 1:
            raise NextwatchError("no one rank holds every user; use Recommender.open")
        return self._recommender

    def publish(self, wait: bool = True, whole: bool = False) -> None:
        """Make the present model the one that `Recommender.open` finds. `whole` writes it as one snapshot."""
        with self.guard.using():
            self.publisher.publish(whole, self.policy.served_events)
            self.publisher.finish_writes(wait)
            if wait and self.mirror:
                self.mirror.flush("deltas", "published")

    def checkpoint(self, wait: bool = True) -> None:
        """Save the state from which a new trainer on this directory would resume."""
        with self.guard.using():
            self.checkpoints.save(self._document)
            self.directory.checkpoints.finish_write(wait)
            if wait and self.mirror:
                self.mirror.flush("checkpoints")

    def checkpoint_to_disk(self) -> None:
        """Wait for the disk, but not for the bucket."""
        self.checkpoint(wait=False)
        self.directory.checkpoints.finish_write(wait=True)

    def _document(self) -> Document:
        return {"held": self.gate.held, "status": status_of(self), "forgets": self.eraser.forgets.total}

    def close(self) -> None:
        """Checkpoint, publish and release the directory. After a step that failed, the last checkpoint stands."""
        with self.guard.mutex, contextlib.closing(self.guard):
            if not self.guard.closed:
                self.jobs.run_last()

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # After an error, ranks are out of step. And a trainer that never began is to leave no empty model behind.
        if error and (self.team.size > 1 or not self.checkpoints.changes):
            self.guard.close()
        self.close()
