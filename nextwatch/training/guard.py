"""Who may use a trainer: one process for each directory, one thread at a time, and nobody after a failure."""

import contextlib
import threading
from collections.abc import Iterator

from nextwatch.core.errors import NextwatchError
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.lock import lock


class Guard:
    """Holds the lock of the model directory until `close`, and a `mutex` around each use of the trainer's state.

    A step that raises leaves the state half changed. The trainer has then `failed` for good, so that this state is
    never checkpointed or published.
    """

    def __init__(self, directory: ModelDirectory, mutex: threading.RLock) -> None:
        self.mutex, self.failed, self.closed = mutex, False, False
        self._lock_file = lock(directory) if directory.team.leads else None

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

    def close(self) -> None:
        self.closed = True
        if self._lock_file:
            self._lock_file.close()
