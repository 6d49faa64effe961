"""Who may use a trainer: one process for each directory, one thread at a time, and nobody after a failure."""

import contextlib
import threading
from collections.abc import Iterator

from nextwatch.config import StorageSettings
from nextwatch.core.errors import NextwatchError
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.lock import lock
from nextwatch.storage.remote.mirror import Mirror
from nextwatch.storage.remote.origin import note_detached


class Guard:
    """Holds the directory's lock and the bucket's lease until `close`, and a `mutex` around each use of the state.

    A step that raises leaves the state half changed. The trainer has then `failed` for good, so that this state is
    never checkpointed or published.
    """

    def __init__(self, directory: ModelDirectory, storage: StorageSettings, mutex: threading.RLock) -> None:
        self.mutex, self.failed, self.closed = mutex, False, False
        self.mirror: Mirror | None = None  # The leader has one, if there is a bucket.
        with contextlib.ExitStack() as held:
            if directory.team.leads:
                held.enter_context(lock(directory))
                if storage.remote:
                    self.mirror = held.enter_context(
                        contextlib.closing(Mirror(storage.remote, directory, storage.lease))
                    )
                    self.mirror.open()
                else:
                    note_detached(directory)
            self._held = held.pop_all()

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        with self.mutex:
            if self.failed or self.closed:
                raise NextwatchError("this trainer is closed or has failed; open a new one on the same directory")
            yield

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Like `using`, but the trainer has failed unless the block runs to its end."""
        with self.using():
            self.failed = True
            yield
            self.failed = False

    def check_lease(self) -> None:
        """Fail the trainer if another has taken over the bucket."""
        if self.mirror:
            with self.step():
                self.mirror.check()

    def close(self) -> None:
        self.closed = True
        self._held.close()
