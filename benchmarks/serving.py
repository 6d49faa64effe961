"""`GET /recommend` under wrk, while versions keep arriving: release 0.1.0, today's code, and a plain server.

python -m benchmarks.serving FOLDER [ITEMS ...] [--seconds 10] [--sides release today plain]

Each release trains its own model on the same events, with default settings. The models are kept in FOLDER and used
again. Versions are recorded in advance and published on time, so that no trainer competes for the cores.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from benchmarks import release
from harness.broker import free_port
from harness.helpers import wait_for
from nextwatch import Config
from nextwatch.simulation.site import Site

USERS, EVENTS, CONNECTIONS = 50_000, 600_000, 16
SETTLE, WARM_UP = 3, 2  # seconds for the other workers to start, and of load that is not measured
RATE, EVERY, VERSIONS = 5000, 0.5, 30  # The versions are those of a stream of RATE events a second.
HEAD = (
    "items",
    "server",
    "requests/s",
    "p50 ms",
    "p99 ms",
    "CPU ms a request",
    "versions",
    "memory MB",
    "own MB of each process",
    "peak MB in a reload",
)
SCRIPT = f"""
request = function() return wrk.format("GET", "/recommend?user_id=u" .. math.random(0, {USERS - 1})) end
done = function(summary, latency)
  local errors = summary.errors
  io.write(string.format("\\n[%f, %d, %d, %d]", summary.requests / summary.duration * 1e6, latency:percentile(50),
    latency:percentile(99), errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


def events(items):
    """A day, and then two busy spells. The second is cut into versions, and comes as the first one's windows close."""
    spell = int(RATE * EVERY * VERSIONS)
    frame = pl.concat(Site(USERS, items).events(items + EVENTS + 2 * spell))
    day, busy, place = frame[: -2 * spell], frame[-2 * spell :], np.arange(2 * spell)
    seconds = place % spell / RATE + place // spell * Config().join.window
    ts = pl.lit(day["ts"].max()) + pl.Series(seconds * 1e6).cast(pl.Duration("us"))
    version = pl.when(pl.Series(place >= spell)).then(pl.Series(place // int(RATE * EVERY)))
    return pl.concat([day, busy.with_columns(ts=ts, version=version)], how="diagonal")


def environment(side):
    return release.environment() if side == "release" else release.today()


def model(folder, items, side):
    path = folder / f"{items}-{'release' if side == 'release' else 'today'}"
    if not path.exists():
        with tempfile.NamedTemporaryFile(suffix=".parquet", dir=folder) as file:
            events(items).write_parquet(file.name)
            script = Path(__file__).with_name("serving_model.py")
            subprocess.run([sys.executable, "-P", script, file.name, path], env=environment(side), check=True)
    return path


def ask(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/recommend?user_id=u0") as answer:
        return json.load(answer)


@contextlib.contextmanager
def serving(side, path):
    command = (sys.executable, "-m", "benchmarks.peers.serving") if side == "plain" else (*release.COMMAND, "serve")
    port = free_port()
    with subprocess.Popen([*command, "-m", path, "--port", str(port)], env=environment(side)) as server:
        try:
            wait_for(lambda: server.poll() is not None or ask(f"http://127.0.0.1:{port}"), 600)
            time.sleep(SETTLE)
            yield f"http://127.0.0.1:{port}", psutil.Process(server.pid)
        finally:
            server.terminate()


def load(url, script, seconds, deltas, into):
    """Requests a second, and two percentiles in microseconds."""
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout", "10s", "-s", script, url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
        for delta in deltas[: int(seconds / EVERY)]:
            (into / delta.name).hardlink_to(delta)
            time.sleep(EVERY)
        *figures, errors = json.loads(wrk.communicate()[0].splitlines()[-1])
    if errors:
        raise RuntimeError(f"{errors} requests failed")
    return figures


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def reload_peak(url, processes, kept, into):
    """The most memory while the server takes the snapshot of a restarted trainer. The file's own pages are cache."""
    [snapshot], peak = (kept / "restarted").iterdir(), 0
    (into / snapshot.name).hardlink_to(snapshot)

    def reloaded():
        nonlocal peak
        maps = [one for process in processes for one in process.memory_maps() if not one.path.endswith(snapshot.suffix)]
        peak = max(peak, sum(one.pss for one in maps))
        return (ask(url) or {}).get("version") == int(snapshot.stem)

    wait_for(reloaded, 300)
    return f"{peak / 1e6:,.0f}"


def measure(side, kept, seconds):
    with tempfile.TemporaryDirectory(dir=kept.parent) as name:
        (deltas := Path(name) / "published" / "deltas").mkdir(parents=True)
        for snapshot in (kept / "published").iterdir():
            (deltas.parent / snapshot.name).hardlink_to(snapshot)
        (script := Path(name) / "requests.lua").write_text(SCRIPT)
        later, early = sorted((kept / "later").iterdir()), int(WARM_UP / EVERY)
        with serving(side, name) as (url, server):
            load(url, script, WARM_UP, later[:early], deltas)
            processes = server, *server.children(recursive=True)
            before, spent = ask(url)["version"], -cpu_seconds(processes)
            rate, median, p99 = load(url, script, seconds, later[early:], deltas)
            spent, versions = spent + cpu_seconds(processes), ask(url)["version"] - before
            memory = [process.memory_full_info() for process in processes]
            peak = "" if side == "plain" else reload_peak(url, processes, kept, deltas.parent)
    total, own = sum(one.pss for one in memory), ", ".join(f"{one.uss / 1e6:,.0f}" for one in memory)
    milliseconds = (f"{x:.1f}" for x in (median / 1000, p99 / 1000, 1000 * spent / seconds / rate))
    return f"{rate:,.0f}", *milliseconds, str(versions), f"{total / 1e6:,.0f}", own, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("items", type=int, nargs="*", default=[200_000, 1_000_000])
    parser.add_argument("--seconds", type=int, default=10, choices=range(1, int(VERSIONS * EVERY) - WARM_UP + 1))
    parser.add_argument("--sides", nargs="+", default=(sides := ["release", "today", "plain"]), choices=sides)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    models = {(n, side): model(args.folder.absolute(), n, side) for n in args.items for side in args.sides}
    print("|", " | ".join(HEAD), "|\n" + "| --- " * len(HEAD) + "|")
    for (items, side), kept in models.items():
        print("|", " | ".join([f"{items:,}", side, *measure(side, kept, args.seconds)]), "|", flush=True)


if __name__ == "__main__":
    main()
