"""What a second rank gives, from files and from Kafka, and what a round costs. Every rank has one thread.

python -m benchmarks.ranks [EVENTS]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

from benchmarks.timing import report
from harness.broker import free_port, new_broker
from harness.helpers import NEXTWATCH
from harness.threads import on_ranks
from nextwatch import Config, Trainer
from nextwatch.simulation.site import Site
from nextwatch.storage.directory import ModelDirectory

USERS, ITEMS = 20_000, 10_000
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


def whole_command(ranks, folder, *arguments):
    """Seconds from starting torchrun to its exit, and the events read."""
    place = "--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1", "--master-port", str(free_port())
    with tempfile.TemporaryDirectory(dir=folder) as model:
        command = sys.executable, "-m", "torch.distributed.run", *place, "-m", "nextwatch", *arguments, "-m", model
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=os.environ | ONE_THREAD, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        status = ModelDirectory(model).checkpoints.newest(with_state=False).document["status"]
        return time.perf_counter() - start, status["events_read"]


def measure_speed(events):
    with tempfile.TemporaryDirectory() as folder, new_broker() as broker:
        kafka = "--brokers", broker.address, "--topic"
        pl.concat(Site(USERS, ITEMS).events(events)).write_parquet(Path(folder, "log.parquet"))
        pl.concat(Site(50, 50).events(5000)).write_parquet(Path(folder, "small.parquet"))
        for name in ("log", "small"):
            command = *NEXTWATCH, "produce", f"{name}.parquet", *kafka, name
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        whole_command(2, folder, "replay", "small.parquet")  # compiles
        commands = {
            "replay": lambda name: ("replay", f"{name}.parquet"),
            "run": lambda name: ("run", *kafka, name, "--until-caught-up", "--set", "metrics.port=0"),
        }
        for title, command in commands.items():
            rates = []
            for ranks in (1, 2):
                (idle, few), (busy, read) = (whole_command(ranks, folder, *command(name)) for name in ("small", "log"))
                assert read == events
                rates.append((read - few) / (busy - idle))
                report(f"{title}, {ranks} ranks", rates[-1], f"events/s, and {idle:.0f} s to start and stop")
            report(f"{title}, gain", rates[1] / rates[0])


def measure_rounds(ranks, users, items):
    """The ranks are threads here, so this is each one's processor time, without the network."""
    size = ranks * Config().ranks.merge_every
    rounds = list(pl.concat(Site(users, items).events(items + 6 * size)).iter_slices(size))

    def work(team):
        with Trainer(Config(threads=1), folder, team) as trainer:
            merge, costs = trainer._synchroniser.merge, []

            def timed_merge():
                start, sent = time.thread_time(), team.bytes_shared
                merge()
                costs.append((time.thread_time() - start, team.bytes_shared - sent))

            trainer._synchroniser.merge = timed_merge
            for events in rounds:
                trainer.feed(events)
        return pl.DataFrame(costs[-4:-1], orient="row").mean().row(0)

    with tempfile.TemporaryDirectory() as folder:
        seconds, sent = on_ranks(ranks, work)[-1]
    report(f"a merge of {ranks} ranks, {items:,} items", 1000 * seconds, f"ms; each sends {sent / 1e6:.1f} MB of rows")


def main(events=2_000_000):
    measure_speed(int(events))
    for ranks in (2, 4):
        measure_rounds(ranks, 10 * USERS, 10 * ITEMS)


if __name__ == "__main__":
    main(*sys.argv[1:])
