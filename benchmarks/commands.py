"""Times each command from start to exit, beside release 0.1.0, on logs of the given sizes.

python -m benchmarks.commands [EVENTS...] [WORD...]     with words, only the commands whose title has one of them
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import release
from harness.broker import new_broker

FORMATS = ("parquet", "csv", "jsonl.zst")


def simulate(events, path):
    size = max(events // 10, 10)
    return f"simulate -o {path} --events {events} --users {size} --items {size} --seed 9"


def commands(events, logs, kafka):
    """Each title, with its command. Those that need a model come after `replay`, and `run` after `produce`."""
    yield "--help", "--help"
    for kind in FORMATS:
        yield f"simulate, {kind}", simulate(events, f"log.{kind}")
    for kind in FORMATS:
        yield f"samples, {kind}", f"samples {logs}.{kind} -o samples.parquet"
    yield "replay", f"replay {logs}.parquet -m model"
    yield "status", "status -m model"
    yield "recommend", "recommend u1 -m model"
    yield "evaluate", f"evaluate {logs}.parquet -o report.html"
    yield "produce", f"produce {logs}.parquet {kafka}"
    yield "run", f"run -m live {kafka} --until-caught-up --set metrics.port=0"


def measure(command, folder, environment):
    """Seconds, processor seconds, and the peak memory in GB."""
    folder.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*release.COMMAND, *command.split()], cwd=folder, env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert not status, log.read()
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def print_row(title, events, now, then):
    cells = (f"{seconds:.1f} s ({busy:.1f} s), {memory:.1f} GB" for seconds, busy, memory in (now, then))
    print(f"| `{title}` | {events:,} |", " | ".join(cells), f"| {then[0] / now[0]:.1f} |", flush=True)


def main(*arguments):
    sizes, words = [int(x) for x in arguments if x.isdigit()], [x for x in arguments if not x.isdigit()]
    sides = {"now": release.today(), "then": release.environment()}

    def is_wanted(title):
        return not words or any(word in title for word in words)

    print("| command | events | time (on the processors), memory | release 0.1.0 | ratio |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder, new_broker() as broker:
        scratch = Path(folder)

        def on_both(events, timed):
            logs = scratch / f"log-{events}-{timed}"
            for kind in FORMATS if is_wanted("samples") else FORMATS[:1]:
                measure(simulate(events, f"{logs}.{kind}"), scratch, sides["now"])
            kafka = f"--brokers {broker.address} --topic {logs.name}"
            for pair in zip(*(commands(events, logs, f"{kafka}-{side}") for side in sides), strict=True):
                if is_wanted(title := pair[0][0]):
                    figures = [
                        measure(one, logs / side, sides[side]) for (_, one), side in zip(pair, sides, strict=True)
                    ]
                    if timed:
                        print_row(title, events, *figures)

        if is_wanted(title := "demo, the first run"):
            empty = {side: variables | {"NUMBA_CACHE_DIR": str(scratch / side)} for side, variables in sides.items()}
            print_row(title, 150_000, *(measure("demo", scratch, variables) for variables in empty.values()))
        on_both(1000, timed=False)  # compiles
        for events in sizes or (1000, 1_000_000):
            on_both(events, timed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
