"""The status file, through which a trainer reports to other processes. It needs no torch, so `status` is quick."""

import json
import time

from nextwatch.core.errors import NextwatchError
from nextwatch.core.files import replacing
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.reading import Status as Status
from nextwatch.storage.reading import StoredModel

# A daemon reports every second. After so many seconds without a report, its rates are unknown; later it has stalled.
OLD_AFTER, STALLED_AFTER = 30, 300
STOPPED = "No trainer is running, so the model learns nothing new."


def write_status(directory: ModelDirectory, status: Status) -> None:
    try:
        with replacing(directory.status) as unfinished:
            unfinished.write_text(json.dumps(status))
    except OSError as error:
        raise NextwatchError(f"cannot write to {directory.path}: {error}. What was saved before is intact.") from None


def read_status(directory: StoredModel) -> Status:
    """What the running trainer last reported or, if none is running, the status in the newest checkpoint."""
    running = directory.has_trainer()
    if not (status := directory.report() if running else None):
        if not (checkpoint := directory.checkpoints.newest(with_state=False)):
            starting = " yet; its trainer is starting" if running else ""
            raise NextwatchError(f"{directory.location} holds no model{starting}")
        status = checkpoint.document["status"]
    if not running:
        status = status | {"alerts": {"stopped": STOPPED} | status["alerts"]}
    return {"running": running} | with_ages(status, directory)


def with_ages(status: Status, directory: StoredModel) -> Status:
    """Add what can change after a report: the pin, ages in seconds, and what follows from the report's own age."""
    now, status = time.time(), status | {"pinned": directory.pin.get()}
    times = {
        "watermark_delay": status["stream_time"],
        "checkpoint_age": directory.checkpoints.written_at(),
        "publish_age": status.pop("published_at"),
    }
    if "reported_at" in status:  # Only a daemon's has it, since a trainer that a program feeds may rightly rest.
        times["report_age"] = status.pop("reported_at")
    status |= {name: None if at is None else round(now - at, 3) for name, at in times.items()}
    if (silence := status.get("report_age", 0)) > OLD_AFTER:
        status |= {"lag": None, "events_per_second": None}
    if silence > STALLED_AFTER:
        status["alerts"] = status["alerts"] | {"stalled": f"the trainer has not moved for {silence:.0f} s"}
    return status
