"""The status file, through which a trainer reports to other processes. It needs no torch, so `status` is quick."""

import json
import time
from typing import Any

from nextwatch.core.errors import NextwatchError
from nextwatch.core.files import replacing
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.lock import is_locked

Status = dict[str, Any]


def write_status(directory: ModelDirectory, status: Status) -> None:
    try:
        with replacing(directory.status) as unfinished:
            unfinished.write_text(json.dumps(status))
    except OSError as error:
        raise NextwatchError(f"cannot write to {directory.path}: {error}. What was saved before is intact.") from None


def read_status(directory: ModelDirectory) -> Status:
    """What the running trainer last reported or, if none is running, the status in the newest checkpoint."""
    if (running := is_locked(directory)) and directory.status.exists():
        status = json.loads(directory.status.read_text())
    elif checkpoint := directory.checkpoints.newest(with_state=False):
        status = checkpoint.document["status"]
    else:
        raise NextwatchError(f"{directory.path} holds no model" + (" yet; its trainer is starting" if running else ""))
    return {"running": running} | with_ages(status, directory)


def with_ages(status: Status, directory: ModelDirectory) -> Status:
    """Add what can change after a report: the pin, and the ages in seconds of the watermark and the newest files."""
    now, status = time.time(), status | {"pinned": directory.pin.get()}
    times = {
        "watermark_delay": status["stream_time"],
        "checkpoint_age": directory.checkpoints.written_at(),
        "publish_age": status.pop("published_at"),
    }
    return status | {name: None if at is None else round(now - at, 3) for name, at in times.items()}
