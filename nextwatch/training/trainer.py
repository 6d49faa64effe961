"""The trainer: the pipeline, the models and their directory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import polars as pl

from nextwatch.config import Config
from nextwatch.core.errors import InputError, NextwatchError
from nextwatch.core.jit import Array
from nextwatch.core.schedule import Schedule
from nextwatch.core.team import ALONE, Team
from nextwatch.distributed.agreement import check_agreement
from nextwatch.distributed.synchroniser import Synchroniser
from nextwatch.serving.follower import Served
from nextwatch.serving.recommender import Recommender
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.snapshot import Document
from nextwatch.storage.status import Status, lock, write_status
from nextwatch.stream.formats.frames import FrameReader
from nextwatch.stream.pipeline import Pipeline, Samples
from nextwatch.stream.screening.counts import MIN_DOUBTED
from nextwatch.stream.screening.dead_letters import DeadLetterFile
from nextwatch.stream.shuffle import Shuffle
from nextwatch.stream.sources.files.replay import CHUNK, Replay, find_logs
from nextwatch.train_state import TrainState
from nextwatch.training import rewind
from nextwatch.training.checkpoints import Checkpoints
from nextwatch.training.erasure import COPIES, Eraser
from nextwatch.training.publisher import Publisher
from nextwatch.training.reporting import counts_of, status_of

STRIDE = 4096  # events that go through the pipeline while the ranker learns the ones before
REPORT_EVERY, INDEX_EVERY, ERASE_EVERY = 1, 1, 60  # seconds
# The share of the time that publishing, or the index, may take: working off files or a backlog, and on a live stream.
BATCH_SHARE, LIVE_SHARE = 0.05, 0.5


class Trainer:
    """Learns from events, and keeps its state in `directory`, going on from the checkpoint there if there is one.

    `team` is for the commands under torchrun: every rank then makes the same calls.
    """

    def __init__(self, config: Config, directory: str | Path, team: Team = ALONE) -> None:
        self.config, self.team = config, team
        self.directory = ModelDirectory(directory, config.checkpoint.keep, team)
        letters = DeadLetterFile(self.directory.dead_letters, config.input)
        self.train_state = state = TrainState(config, letters)
        self.pipeline, self.model, self.learner = state.pipeline, state.model, state.learner
        self.towers, self.ranker = self.model.towers, self.model.ranker
        self.checkpoints = Checkpoints(config, state, self.directory.checkpoints, team)
        self.on_samples: Callable[[Samples], None] = lambda samples: None  # before they are learned
        self.on_status: Callable[[Status], Status] = lambda status: status
        self.on_rewind: Callable[[], None] = lambda: None
        self.reported: Status = {}
        self._frames, self._shuffle = FrameReader(config), Shuffle(team, self.pipeline, config.ranks.merge_every)
        self._checkpointing = Schedule(config.checkpoint.every, team=team)
        self._reporting = Schedule(REPORT_EVERY, team=team)
        self._publishing = Schedule(config.publish.every, team=team)
        self._publishing_feeds = Schedule(0, BATCH_SHARE, burst=1, team=team)
        self._erasing = Schedule(ERASE_EVERY, team=team)
        self._indexing = Schedule(INDEX_EVERY)
        self.prefer_freshness(False)
        self._live, self._open = False, True
        self._sound = True  # false while a step is half done, and for good if one fails
        self._recommender = Recommender(Served(config, self.pipeline.features, self.model), self._refresh_index)
        self._turn = self._recommender.lock
        with contextlib.ExitStack() as held:
            if team.leads:
                held.enter_context(lock(self.directory))
            if team.size > 1:
                check_agreement(team, config, self.directory)
            self.publisher = Publisher(config, self.directory, self.pipeline, self.model, self.learner, team)
            document = self.checkpoints.resume()
            self.publisher.resume(document.get("held"))
            self._share_afresh()
            self._eraser = Eraser(self.directory, letters, team)
            self._forget_again(self._eraser.since(document))
            self._rewind_if_asked()
            self._held = held.pop_all()

    def _share_afresh(self) -> None:
        self._synchroniser = (
            Synchroniser(self.team, self.pipeline, self.model, self.learner) if self.team.size > 1 else None
        )

    def _forget_again(self, forgets: Array) -> None:
        """These were logged after the checkpoint that this trainer goes on from."""
        if len(forgets):
            with self._changing():
                self._learn(iter([self.pipeline.forget(forgets)]))
        self.publisher.forgets = self._eraser.forgets.total

    def _rewind_if_asked(self) -> None:
        if (kept := rewind.asked_for(self.directory, self.team)) is None:
            return
        with self._changing():
            rewind.rewind(self.model, self.learner, kept, self.config)
            self._share_afresh()
        self.publisher.begin_anew()
        self.on_rewind()
        self.checkpoint()
        if self.team.leads:
            self.directory.rewind.clear()

    def prefer_freshness(self, over_throughput: bool) -> None:
        """All ranks wait while the leader publishes, so for throughput it does that less often the more there are."""
        self._publishing.share = self._indexing.share = LIVE_SHARE if over_throughput else BATCH_SHARE / self.team.size

    def go_live(self) -> None:
        """From here on, no write holds up training, and a quick stop counts for more than a tidy one."""
        self._live = True
        for store in (self.directory.checkpoints, self.directory.published, self.directory.weights):
            store.prompt = True
        self.publisher.go_live()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # After an error, ranks are out of step. And a trainer that never began is to leave no empty model behind.
        if error and (self.team.size > 1 or not self.checkpoints.changes):
            self._open = False
            self._held.close()
        self.close()

    def feed(self, events: Any, source: str | None = None) -> None:
        """Learn from a Polars, pandas or Arrow frame of events, in time order. `source` names a `[sources.NAME]`."""
        with self._turn:
            if (clean := self._frames.read(events, source, self.pipeline.event_counts.events_read)) is not None:
                self.pipeline.event_counts.read_from(["feed"])
                self.take(clean)
                self.pipeline.event_counts.check()
                self.keep_up()
                self._publish_feed(clean.to_dict())

    def _publish_feed(self, fields: dict[str, pl.Series]) -> None:
        """No other feed may follow for a long time, and a withdrawal or a `forget` must not wait for one."""
        if self.config.publish.every > 1:
            return
        if ("forget" in fields and fields["forget"].any()) or ("available" in fields and not fields["available"].all()):
            self.publish(wait=False)
        else:
            self._publishing_feeds.run_if_due(lambda: self.publish(wait=False))

    def replay(
        self,
        logs: Sequence[str | Path],
        items: Sequence[str | Path] = (),
        users: Sequence[str | Path] = (),
        on_progress: Callable[[int, int], bool] = lambda done, total: True,
    ) -> bool:
        """Learn from files, less what this model has had. Returns false if `on_progress` stopped it by doing so."""
        files, done = find_logs(self.config, logs, items, users), 0
        chunk = CHUNK if self.team.size == 1 else self.team.size * self.config.ranks.merge_every
        replay = Replay(self.config, files, self.checkpoints.files, self.pipeline.clock, chunk)
        with self._turn, self.publisher.not_keeping(), replay:  # One step back is then to before this replay.
            if not self.team.alike(replay.digests):
                raise InputError("the ranks have found different logs; every node must see the same files")
            for events in replay:
                self.take(events)
                self.keep_up()
                done += len(events)
                if not self.team.everyone(on_progress(done, replay.total)):
                    return False
        self.checkpoints.changes += 1  # The files are now marked as finished.
        return True

    def take(self, events: pl.DataFrame) -> None:
        """Learn from clean events, as a source gives them."""
        with self._changing():
            for mine in self._shuffle.rounds(events) if self._synchroniser else [events]:
                self._learn(self.pipeline.in_strides(mine, STRIDE))
            self._eraser.add(self.pipeline.tombstones.take_new())
            self.publisher.forgets = self._eraser.forgets.total

    def vouch(self, at_least: int) -> None:
        """Fail for good if nearly all of the recent events were bad, so that no checkpoint passes over them."""
        self._check_usable()
        self._sound = False
        if self.team.leads:  # It has the reason.
            self.pipeline.event_counts.check(at_least)
        self._sound = True

    def idle(self, step: Callable[[Pipeline], Samples]) -> None:
        """Let a silent stream's time pass, and learn all samples that wait for a batch."""
        with self._changing():
            self._learn(iter([step(self.pipeline)]), flush=True)

    def _learn(self, stream: Iterator[Samples], flush: bool = False) -> None:
        def before(samples: Samples) -> None:
            self.on_samples(samples)
            if self._synchroniser:
                self._synchroniser.note_changes()

        self.learner.learn(stream, before, flush)
        if self._synchroniser:
            self._synchroniser.merge()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._check_usable()
        with self._turn:
            self._sound = False
            yield
            self._sound = self.publisher.outdated = True
            self.checkpoints.changes += 1

    def _check_usable(self) -> None:
        if not (self._sound and self._open):
            raise NextwatchError("this trainer is closed or has failed; open a new one on the same directory")

    def keep_up(self) -> None:
        """Do the periodic jobs whose time has come."""
        self._rewind_if_asked()
        self.publisher.finish_writes()
        self._publishing.run_if_due(lambda: self.publish(wait=False))
        if self.team.leads and (self._live or self.model.indexer.large):
            self._indexing.run_if_due(lambda: self._refresh_index(briefly=True))
        doubted = self._live and self.team.broadcast(self.pipeline.event_counts.is_nearly_all_bad(MIN_DOUBTED))
        if self.directory.checkpoints.finish_write() and not doubted:
            self._checkpointing.run_if_due(lambda: self.checkpoint(wait=False))
        if not doubted:
            self._erasing.run_if_due(self._erase)
        self._reporting.run_if_due(self.report)

    def _erase(self, urgently: bool = False) -> None:
        """One step towards having no forgotten user in any file."""

        def checkpoint() -> None:
            self.checkpoints.changes += 1
            self.checkpoint(wait=False)

        self._eraser.replace_stale(checkpoint, lambda: self.publish(wait=False, whole=True), urgently)
        self._eraser.tidy()

    def counts(self) -> dict[str, int]:
        """What became of all events so far."""
        return counts_of(self.pipeline, self.team)

    def status(self) -> Status:
        """The counts, and the state of the model."""
        return status_of(self.pipeline, self.model, self.learner, self.publisher, self.team)

    def report(self) -> None:
        """Tell `nextwatch status`."""
        self.reported = self.on_status(self.status())
        if self.team.leads:
            write_status(self.directory, self.reported)

    def recommender(self) -> Recommender:
        """Answers from everything learned so far, and follows further feeds. A call waits for a feed to end."""
        if self.team.size > 1:
            raise NextwatchError("no one rank holds every user; use Recommender.open")
        return self._recommender

    def _refresh_index(self, briefly: bool = False) -> None:
        self.publisher.outdated |= self.model.indexer.maintain(briefly)  # Servers are to get new centroids.

    def publish(self, wait: bool = True, whole: bool = False) -> None:
        """Make the present model the one that `Recommender.open` finds. `whole` writes it as one snapshot."""
        self._check_usable()
        with self._turn:
            self.publisher.publish(whole)
            self.publisher.finish_writes(wait)

    def checkpoint(self, wait: bool = True) -> None:
        self._check_usable()
        with self._turn:
            self.checkpoints.save(self._document)
            self.directory.checkpoints.finish_write(wait)

    def _document(self) -> Document:
        return {"held": self.publisher.held, "status": self.status(), "forgets": self._eraser.forgets.total}

    def close(self) -> None:
        """Checkpoint and publish. After a step that broke off, the last checkpoint stands instead."""
        if not self._open:
            return
        with self._turn, self._held, contextlib.ExitStack() as afterwards:
            afterwards.callback(setattr, self, "_open", False)
            self.directory.checkpoints.finish_write(wait=True)
            if self._sound:
                self.checkpoint(wait=False)
                if self.team.size == 1:  # It is worth having even if publishing fails.
                    afterwards.callback(self.directory.checkpoints.finish_write, wait=True)
                self._publish_last()
                self.directory.checkpoints.finish_write(wait=True)
                self._erase_fully()

    def _erase_fully(self) -> None:
        self.publisher.servers_ahead_at = 0  # It is better that servers go back a little than that a user stays.
        for _ in range(COPIES):
            self._erase(urgently=True)
            self.directory.checkpoints.finish_write(wait=True)
            self.publisher.finish_writes(wait=True)
        self._eraser.tidy()

    def _publish_last(self) -> None:
        if self._live:
            self.publish(wait=False)
            self.publisher.hurry()
        else:
            if self.team.leads:
                self.model.indexer.finish()
            self.publish(wait=False, whole=True)
            self.publisher.keep()
        self.publisher.finish_writes(wait=True)
