"""The ends of the range: tiny feeds, an idle daemon, and a very large catalogue.

python -m benchmarks.extremes
"""

import tempfile
import time
from pathlib import Path

import polars as pl
import psutil

from benchmarks.timing import report, seconds
from harness.broker import new_broker
from harness.helpers import background, send, simulated, wait_for, watch
from nextwatch import Config, Trainer
from nextwatch.simulation.site import Site
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.status import read_status

USERS, EVENTS, IDLE = 100_000, 1_000_000, 30


def tiny_feeds():
    events = simulated(120_000, 2000, 1000)
    with tempfile.TemporaryDirectory() as folder, Trainer(Config(), folder) as trainer:
        trainer.feed(events[:100_000])
        parts = list(events[100_000:].iter_slices(10))
        report("feed, 10 events", 1000 * seconds(lambda: list(map(trainer.feed, parts))) / len(parts), "ms")


def idle_daemon():
    with tempfile.TemporaryDirectory() as folder, new_broker() as broker:
        send(broker, "events", [watch(n) for n in range(1000)])
        flags = "--brokers", broker.address, "--topic", "events", "--set", "metrics.port=0"
        directory = ModelDirectory(Path(folder, "model"))
        with background("run", "-m", directory.path, *flags, log=Path(folder, "log.txt")) as daemon:
            wait_for(lambda: directory.status.exists() and read_status(directory)["events_read"] == 1000)
            time.sleep(5)
            report("an idle daemon", psutil.Process(daemon.pid).cpu_percent(IDLE), "% of a core")


def throughput(items):
    """Of the traffic, once the whole catalogue is known."""
    traffic = []
    with tempfile.TemporaryDirectory() as folder, Trainer(Config(), folder) as trainer:
        for events in Site(USERS, items).events(items + EVENTS):
            uploads = events.filter(type="item")
            trainer.feed(uploads.with_columns(ts=pl.datetime(2026, 1, 1, time_zone="UTC")))
            traffic.append(events.filter(pl.col("type") != "item"))
        trainer.model.indexer.finish()
        trainer.publish()
        return sum(map(len, traffic)) / seconds(lambda: list(map(trainer.feed, traffic)))


def main():
    tiny_feeds()
    idle_daemon()
    small, large = throughput(100_000), throughput(5_000_000)
    report("feed, 100,000 items", small, "events/s")
    report("feed, 5,000,000 items", large, f"events/s; {large / small:.0%} of that")


if __name__ == "__main__":
    main()
