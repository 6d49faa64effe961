"""A busy site's events, 5,000 a second of stream time, for the benchmarks of training."""

import contextlib
import subprocess
import time

import polars as pl

from harness.broker import new_broker
from harness.helpers import NEXTWATCH
from nextwatch.simulation.site import START

RATE = 5000


def write_log(site, minutes, folder):
    """A profile for each user, an upload for each item, and traffic that ends about now. Returns how many events."""
    later = pl.duration(seconds=int(time.time() - 60 * minutes - START / 1e6))
    folder.mkdir()
    profiles = site.profiles().drop("published_at").with_columns(pl.col("ts").cast(pl.Datetime("us", "UTC")) + later)
    profiles.write_parquet(folder / "0.parquet")
    left = wanted = len(site.item_ids) + minutes * 60 * RATE
    for number, events in enumerate(site.events(86400 * RATE), 1):  # They span a day.
        events[:left].with_columns(pl.col("ts", "published_at") + later).write_parquet(folder / f"{number}.parquet")
        if (left := left - len(events)) <= 0:
            return len(site.user_ids) + wanted


@contextlib.contextmanager
def topic_of(log):
    """The arguments with which `nextwatch run` reads that log from a broker."""
    with new_broker() as broker:
        with broker.admin() as admin:
            admin.create_topics({"busy": {"num_partitions": 4, "replication_factor": 1}}, wait_for_metadata=True)
        where = "--brokers", broker.address, "--topic", "busy"
        subprocess.run([*NEXTWATCH, "produce", log, *where], check=True, stdout=subprocess.DEVNULL)
        yield *where, "--set", "metrics.port=0"
