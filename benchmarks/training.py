"""`replay` and `run` on a busy stream, from start to exit, beside release 0.1.0; and how good the models' lists are.

python -m benchmarks.training [MINUTES [SIZE [COMMAND]]]

SIZE is the number of users and of items. The lists are judged by the simulator's own truth.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import release
from benchmarks.busy import topic_of, write_log
from harness.helpers import as_flags, simulated
from nextwatch.simulation.site import Site

SIDES = {"0.1.0": release.environment, "today": release.today}
LISTS = "import nextwatch, sys; print(nextwatch.Recommender.open(sys.argv[1]).recommend(sys.argv[2:], 10).write_csv())"


def run(side, *arguments):
    """Seconds of wall time and of processor time."""
    start, before = time.perf_counter(), sum(os.times()[2:4])
    done = subprocess.run([*release.COMMAND, *arguments], env=SIDES[side](), capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return time.perf_counter() - start, sum(os.times()[2:4]) - before


def true_seconds(side, model, site):
    """What 2,000 users, drawn by their activity, would watch of an item in their list: the mean and its error."""
    shares = site.activity / site.activity.sum()
    users = site.user_ids[np.random.default_rng(0).choice(len(shares), 2000, replace=False, p=shares)]
    answer = subprocess.check_output([sys.executable, "-P", "-c", LISTS, model, *users], env=SIDES[side]())
    pairs = pl.read_csv(answer.strip()).select(pl.col("user_id", "item_id").str.extract(r"(\d+)$").cast(int))
    users, items = pairs.to_numpy().T
    pages = (site.watch_probability(users, items) * site.expected_seconds(users, items)).reshape(-1, 10).mean(axis=1)
    return pages.mean(), pages.std() / len(pages) ** 0.5


def main(minutes=15, size=200_000, only=None):
    site = Site(size, size, days=0)
    with tempfile.TemporaryDirectory() as scratch:
        log, small, model = (Path(scratch, name) for name in ("log", "small.parquet", "model"))
        total = write_log(site, minutes, log)
        simulated(20_000).write_parquet(small)
        for side in SIDES:  # This compiles their kernels.
            run(side, "replay", small, "-m", Path(scratch, side), *as_flags("memory.join=1MB"))
        print("| command | code | events/s | ratio | cores busy | true seconds an item |\n" + "| --- " * 6 + "|")
        with contextlib.nullcontext(()) if only == "replay" else topic_of(log) as topic:
            commands = {"replay": ("replay", log), "run": ("run", *topic, "--until-caught-up")}
            for command in [commands[only]] if only else commands.values():
                first = None
                for side in SIDES:
                    wall, cpu = run(side, *command, "-m", model)
                    first, (mean, error) = first or wall, true_seconds(side, model, site)
                    figures = f"{total / wall:,.0f} | {first / wall:.2f} | {cpu / wall:.2f} | {mean:.1f} ± {error:.1f}"
                    print(f"| `{command[0]}` | {side} | {figures} |", flush=True)
                    shutil.rmtree(model)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
