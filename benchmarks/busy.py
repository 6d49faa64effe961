"""A busy site's events, 5,000 a second of stream time, for the benchmarks of training."""

import contextlib
import subprocess

import polars as pl

from harness.broker import new_broker
from harness.helpers import NEXTWATCH

RATE = 5000


def write_log(site, minutes, folder):
    """A profile for each user and an upload for each item, and then the traffic. Returns the number of events."""
    folder.mkdir()
    site.profiles().cast({"ts": pl.Datetime("us", "UTC")}).drop("published_at").write_parquet(folder / "0.parquet")
    left = wanted = len(site.item_ids) + minutes * 60 * RATE
    for number, events in enumerate(site.events(86400 * RATE), 1):  # They span a day.
        events[:left].write_parquet(folder / f"{number}.parquet")
        if (left := left - len(events)) <= 0:
            return len(site.user_ids) + wanted


@contextlib.contextmanager
def topic_of(log):
    """The arguments with which `nextwatch run` reads that log from a broker."""
    with new_broker() as broker:
        with broker.admin() as admin:
            admin.create_topics({"events": {"num_partitions": 4, "replication_factor": 1}}, wait_for_metadata=True)
        where = "--brokers", broker.address, "--topic", "events"
        subprocess.run([*NEXTWATCH, "produce", log, *where], check=True, stdout=subprocess.DEVNULL)
        yield *where, "--set", "metrics.port=0"
