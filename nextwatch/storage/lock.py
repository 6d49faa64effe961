"""The file lock that allows a model directory only one trainer at a time."""

import fcntl
import time
from typing import IO, TYPE_CHECKING

from nextwatch.core.errors import ConfigError, NextwatchError

if TYPE_CHECKING:
    from nextwatch.storage.directory import ModelDirectory


def lock(directory: ModelDirectory) -> IO[str]:
    """Become the one trainer of the directory, until the returned file is closed or the process ends."""
    if foreign := directory.foreign_files():
        raise ConfigError(f"{directory.path} is no model directory, and holds {foreign[0].name}; name another with -m")
    try:
        directory.path.mkdir(parents=True, exist_ok=True)
        file = directory.lock.open("a")
    except OSError as error:
        raise NextwatchError(f"cannot use {directory.path} as a model directory: {error}") from None
    for _ in range(10):  # `is_locked` holds the lock for an instant.
        if _try_lock(file, fcntl.LOCK_EX):
            directory.status.unlink(missing_ok=True)  # It is the report of an earlier trainer.
            return file
        time.sleep(0.05)
    file.close()
    raise NextwatchError(f"another trainer is using {directory.path}")


def is_locked(directory: ModelDirectory) -> bool:
    """Whether a trainer is running."""
    if not directory.lock.exists():
        return False
    with directory.lock.open() as file:
        return not _try_lock(file, fcntl.LOCK_SH)


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
