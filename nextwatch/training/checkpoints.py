"""A checkpoint is the state of every rank, with the place in the files and topics at which it stood."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable

from nextwatch.config import Config
from nextwatch.core.errors import NextwatchError
from nextwatch.core.state import nest, unnest
from nextwatch.storage.compatibility import check_budgets, check_changes, fitting, unchanged
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.snapshot import Damaged, Document, Snapshot
from nextwatch.storage.store import SnapshotStore
from nextwatch.stream.join.disk.folder import remove_all_but
from nextwatch.stream.sources.files.progress import FileProgress, Progress
from nextwatch.stream.sources.kafka.start_offsets import TopicProgress
from nextwatch.train_state import TrainState

Topics = dict[str, TopicProgress]

log = logging.getLogger(__name__)


class Checkpoints:
    """Saves and restores the training state, together with the read positions in files and the offsets in topics.

    The sources keep `files` and `topics` up to date. Whoever changes the state adds one to `changes`, so that a
    checkpoint of an unchanged state can be skipped.
    """

    def __init__(self, config: Config, directory: ModelDirectory, state: TrainState) -> None:
        self._config, self._state, self._store, self._team = config, state, directory.checkpoints, directory.team
        state.pipeline.segments.path = directory.segments
        self.files: Progress = {}
        self.topics: Topics = {}
        self.changes = 0
        self.on_saved: Callable[[Topics], None] = lambda topics: None
        self._saved: tuple[int, Topics] | None = None

    def resume(self) -> Document:
        """Restore the newest checkpoint that is not damaged. Returns its document, which is empty if there is none."""
        if not self._team.alike(self._store.numbers()):
            raise NextwatchError(f"the nodes see different files in {self._store.folder}; start again in a moment")
        if not (snapshot := self._store.newest_by(self._read)):
            log.info("a new model begins in %s", self._store.folder.parent)
            return {}
        document = snapshot.document
        check_changes(Config.stored(document["config"]), self._config)
        fit = fitting(document, self._config)
        check_budgets(snapshot.state, document, self._config)
        self._state.restore(fit(snapshot.state))
        if fit is not unchanged:
            self._state.pipeline.refit_segments(lambda rows: unnest("pipeline", fit(nest("pipeline", rows))))
        log.info("the model goes on from %d events", document["status"]["events_read"])
        self.files = {digest: FileProgress(**file) for digest, file in document["files"].items()}
        self.topics = {name: TopicProgress(**topic) for name, topic in document["topics"].items()}
        return document

    def _read(self, number: int) -> Snapshot | None:
        """A checkpoint with this rank's state, resharded if need be. If any rank finds damage, all raise `Damaged`."""
        found, damage = None, None
        try:
            if found := self._store.read(number, with_state=False):
                if found.ranks == self._team.size:
                    found = found._replace(state=self._store.part(number, self._team.rank))
                else:
                    parts = (self._store.part(number, rank) for rank in range(found.ranks))
                    found = found._replace(state=self._state.resharded(parts, found.ranks, self._team))
        except Damaged as error:
            damage = str(error)
        if damages := list(filter(None, self._team.all_gather(damage))):
            raise Damaged(damages[0])
        return found

    def save(self, more: Callable[[], Document]) -> None:
        """Begin to write a checkpoint, unless nothing has changed. `more` gives further entries for its document."""
        # Offsets also move without events: past aborted transactions, and when `--from` is first applied.
        moment = self.changes, copy.deepcopy(self.topics)

        def saved() -> None:
            self._saved = moment
            self._remove_unused_segments()
            self.on_saved(moment[1])

        if self._team.broadcast(self._saved != moment):
            document = {
                "config": self._config.model_dump(mode="json"),
                "files": {digest: dataclasses.asdict(file) for digest, file in self.files.items()},
                "topics": {name: dataclasses.asdict(topic) for name, topic in self.topics.items()},
            }
            state = self._state.state()
            self._state.pipeline.segments.sync()
            self._store.put(document | {"segments": self._segments_in_use()} | more(), state, then=saved)

    def _segments_in_use(self) -> list[str]:
        return sorted({name for names in self._team.all_gather(self._state.pipeline.segment_names()) for name in names})

    def _remove_unused_segments(self) -> None:
        used = self._segments_in_use()
        if self._team.leads:
            remove_all_but(self._state.pipeline.segments.path, {*used, *listed_segments(self._store)})
        self._team.barrier()


def listed_segments(checkpoints: SnapshotStore) -> set[str]:
    """The join's files that these checkpoints need, for all ranks."""
    names: set[str] = set()
    for number in checkpoints.numbers():
        with contextlib.suppress(Damaged):
            if found := checkpoints.read(number, with_state=False):
                names.update(found.document.get("segments", []))
    return names
