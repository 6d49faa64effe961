"""Who trains in a model directory, and how it is going. Nothing here needs torch, so `status` is quick."""

import fcntl
import json
import time
from typing import IO, Any

from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.core.files import replacing
from nextwatch.storage.directory import ModelDirectory

Status = dict[str, Any]


def lock(directory: ModelDirectory) -> IO[str]:
    """Become the one trainer of the directory, until the file is closed or the process ends."""
    if foreign := directory.foreign():
        raise ConfigError(f"{directory.path} is no model directory, and holds {foreign[0].name}; name another with -m")
    try:
        directory.path.mkdir(parents=True, exist_ok=True)
        file = directory.lock.open("a")
    except OSError as error:
        raise NextwatchError(f"cannot use {directory.path} as a model directory: {error}") from None
    for _ in range(10):  # `status` holds the lock for an instant.
        if _try_lock(file, fcntl.LOCK_EX):
            directory.status.unlink(missing_ok=True)
            return file
        time.sleep(0.05)
    file.close()
    raise NextwatchError(f"another trainer is using {directory.path}")


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_status(directory: ModelDirectory, status: Status) -> None:
    try:
        with replacing(directory.status) as unfinished:
            unfinished.write_text(json.dumps(status))
    except OSError as error:
        raise NextwatchError(f"cannot write to {directory.path}: {error}. What was saved before is intact.") from None


def read_status(directory: ModelDirectory) -> Status:
    """What a running trainer last reported; with none, what the checkpoint holds."""
    running = False
    if directory.lock.exists():
        with directory.lock.open() as file:
            running = not _try_lock(file, fcntl.LOCK_SH)
    if running and directory.status.exists():
        status = json.loads(directory.status.read_text())
    elif checkpoint := directory.checkpoints.newest(with_state=False):
        status = checkpoint.document["status"]
    else:
        raise NextwatchError(f"{directory.path} holds no model" + (" yet; its trainer is starting" if running else ""))
    return {"running": running} | with_ages(status, directory)


def with_ages(status: Status, directory: ModelDirectory) -> Status:
    """Times become ages in seconds, as of now."""
    now, rest = time.time(), dict(status)
    times = {
        "watermark_delay": rest["stream_time"],
        "checkpoint_age": directory.checkpoints.written_at(),
        "publish_age": rest.pop("published_at"),
    }
    return (
        rest
        | {"pinned": directory.pin.get()}
        | {name: None if at is None else round(now - at, 3) for name, at in times.items()}
    )
