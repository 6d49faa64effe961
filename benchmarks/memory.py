"""The daemon's memory, disk and time to stop, on default settings, at 5,000 events a second of stream time.

python -m benchmarks.memory [MINUTES [SIZE [FOLDER]]]

SIZE is the number of users and of items. One item in 20 is a film. The daemon reads a backlog, as fast as it can.
The model is kept in FOLDER, for `benchmarks.freshness`.
"""

import contextlib
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import safetensors

from benchmarks.busy import topic_of, write_log
from benchmarks.timing import report, seconds
from harness.helpers import background, wait_for
from harness.soak import disk
from nextwatch import Recommender
from nextwatch.simulation.site import START, Site
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.status import read_status

PARTS = 10


def memory_of(process):
    """Resident memory, and the pages of the forked writers that are no longer shared with it."""
    own, writers = process.memory_info().rss, 0
    for child in process.children():
        with contextlib.suppress(psutil.Error):
            writers += child.memory_full_info().uss
    return own, own + writers


def largest_parts(checkpoint):
    sizes = Counter()
    with safetensors.safe_open(checkpoint, "numpy") as file:
        for name in file.keys():  # noqa: SIM118 (It is no dictionary.)
            sizes[".".join(name.split(".")[:3])] += file.get_tensor(name).nbytes
    return sizes.most_common(12)


def report_pcoc(site, model):
    """Predicted over true watch time, for items that the site would show."""
    users = np.random.default_rng(0).choice(len(site.activity), 50_000, p=site.activity / site.activity.sum())
    items = site.recommended(users, START)
    scored = Recommender.open(model).score({"user_id": site.user_ids[users], "item_id": site.item_ids[items]})
    predicted = scored["expected_watch_seconds"].to_numpy()
    true = site.watch_probability(users, items) * site.expected_seconds(users, items)
    for title, which in (("over", site.duration[items] > 3600), ("under", site.duration[items] <= 3600)):
        report(f"PCOC, videos of {title} an hour", predicted[which].sum() / true[which].sum())


def main(minutes=65, size=1_000_000, folder=None):
    site = Site(size, size, days=0)
    site.duration[::20] = 7200
    with tempfile.TemporaryDirectory() as scratch:
        directory = ModelDirectory(folder or Path(scratch, "model"))
        events, log = Path(scratch, "log"), Path(scratch, "log.txt")
        total = write_log(site, minutes, events)
        with topic_of(events) as topic, background("run", "-m", directory.path, *topic, log=log) as trainer:
            wait_for(directory.status.exists, 600)
            process, start = psutil.Process(trainer.pid), time.monotonic()
            for part in range(1, PARTS + 1):
                peaks = memory_of(process)
                while (status := read_status(directory))["events_read"] < total * part // PARTS:
                    assert trainer.poll() is None, log.read_text()
                    peaks = tuple(map(max, peaks, memory_of(process), strict=True))
                    time.sleep(0.25)
                sizes = f"memory {peaks[0] / 1e9:.2f} GB, {peaks[1] / 1e9:.2f} with writers"
                sizes += f"  segments {disk(directory.segments) / 1e9:.2f} GB"
                print(f"{status['events_read']:11,} events  {time.monotonic() - start:4.0f} s  {sizes}", flush=True)
            took = seconds(lambda: (trainer.terminate(), trainer.wait()))
        report("SIGTERM to exit", took, f"s; status {trainer.returncode}")
        for name in ("users", "items", "too_late", "unmatched"):
            report(name, status[name])
        print("alerts:", ", ".join(status["alerts"]) or "none")
        for name, held in largest_parts(directory.checkpoints.path(directory.checkpoints.numbers()[0])):
            report(name, held / 1e6, "MB in the checkpoint")
        report_pcoc(site, directory.path)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
