"""Times each command from start to exit, and takes its peak memory, on logs of the given sizes.

python -m benchmarks.commands [EVENTS...]
"""

import os
import subprocess
import sys
import tempfile
import time

from harness.broker import new_broker

FORMATS = ("parquet", "csv", "jsonl.zst")


def commands(events, address):
    size = max(events // 10, 10)
    kafka = f"--brokers {address} --topic events-{events}"
    yield "--help", "--help"
    for kind in FORMATS:
        yield f"simulate, {kind}", f"simulate -o log.{kind} --events {events} --users {size} --items {size} --seed 9"
    for kind in FORMATS:
        yield f"samples, {kind}", f"samples log.{kind} -o samples.parquet"
    yield "replay", "replay log.parquet -m model"
    yield "status", "status -m model"
    yield "recommend", "recommend u1 -m model"
    yield "evaluate", "evaluate log.parquet -o report.html"
    yield "produce", f"produce log.parquet {kafka}"
    yield "run", f"run -m live {kafka} --until-caught-up --set metrics.port=0"


def measure(command, folder):
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "nextwatch", *command.split()], cwd=folder, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert not status, log.read()
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1e6:.1f} GB"


def main(*sizes):
    print("| command |", " | ".join(f"{size:,} events" for size in sizes), "|\n" + "| --- " * (len(sizes) + 1) + "|")
    with tempfile.TemporaryDirectory() as scratch, new_broker() as broker:
        measure("demo", scratch)  # compiles
        folders = [tempfile.mkdtemp(dir=scratch) for _ in sizes]
        for row in zip(*(commands(size, broker.address) for size in sizes), strict=True):
            cells = (measure(command, folder) for (_, command), folder in zip(row, folders, strict=True))
            print(f"| `{row[0][0]}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:] or (1000, 1_000_000)))
