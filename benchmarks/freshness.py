"""From producing an event to the HTTP answer that reflects it, under load, with the model of `benchmarks.memory`.

python -m benchmarks.freshness FOLDER [SECONDS [s3]]

The broker, the producer, the trainer and the server are processes of their own, on default settings. With `s3`, the
server follows the trainer through a real S3 server, which is one more process. Each of RATES lasts for SECONDS.
"""

import contextlib
import http.client
import itertools
import json
import multiprocessing
import shutil
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlencode

import confluent_kafka
import numpy as np
import polars as pl
import psutil

from benchmarks.timing import report, seconds
from harness.broker import free_port, new_broker
from harness.helpers import background, wait_for
from harness.s3 import S3Server
from nextwatch.simulation.site import Site
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.remote.bucket import Bucket
from nextwatch.storage.status import read_status
from nextwatch.stream.formats.json_lines import to_json

RATES, WARM_UP, POLL_EVERY = (1000, 2500, 5000), 40, 0.05
_PROBES = itertools.count()


def load(address, size, rate, flowing):
    """Simulated traffic, dated as it is sent."""
    producer, due, sent = confluent_kafka.Producer({"bootstrap.servers": address, "linger.ms": 20}), None, 0
    for events in Site(size, size).events(max(6 * size, 6_000_000)):
        events = events.filter(pl.col("type") != "item").with_columns(request_id="live" + pl.col("request_id"))
        for part in events.drop("ts").iter_slices(2000):
            for key, message in zip(part["user_id"], to_json(part), strict=True):
                if sent % 100 == 0:
                    due = (due or time.time()) + 100 / rate.value
                    flowing.set()
                    producer.poll(0)
                    time.sleep(max(due - time.time(), 0))
                producer.produce("events", f'{{"ts":{time.time():.3f},{message[1:]}', key)
                sent += 1


class Client:
    """Counts answers that fail, go back a version, or differ from another answer of their version."""

    def __init__(self, port):
        self._connection = http.client.HTTPConnection("127.0.0.1", port)
        self.answers = self.wrong = self.version = 0
        self._told = {}

    def status(self, path):
        with contextlib.suppress(ConnectionError), contextlib.closing(self._connection):
            self._connection.request("GET", path)
            return self._connection.getresponse().status

    def items(self, path, **query):
        self._connection.request("GET", f"{path}?{urlencode(query)}")
        response = self._connection.getresponse()
        answer = json.load(response)
        self.answers += 1
        if response.status != 200 or answer["version"] < self.version:
            self.wrong += 1
            return []
        if answer["version"] > self.version:
            self.version, self._told = answer["version"], {}
        if path == "/recommend":
            told = {
                (query["user_id"], x["item_id"]): (x["score"], x["expected_watch_seconds"]) for x in answer["items"]
            }
            self.wrong += not np.allclose(
                [self._told.setdefault(*pair) for pair in told.items()], [*told.values()], 1e-4
            )
        return answer["items"]


def probe(client, producer, n):
    """The seconds until a watch is in the history, until it has trained a vector, and until a withdrawal counts."""

    def offered():
        return {item["item_id"]: item["score"] for item in client.items("/recommend", user_id="stranger", k=200)}

    scores, item = offered(), f"probe-{n}"
    favourite = max(scores, key=scores.get)
    # An item without attributes has a vector of zeros, and so no similar items, until its second watch trains it.
    events = [{"type": "watch", "user_id": f"{user}-{n}", "item_id": item} for user in ("first", "second")]
    start = time.time()
    for event in [*events, {"type": "item", "item_id": favourite, "available": False}]:
        producer.produce("events", json.dumps(event | {"ts": start}), event.get("user_id", favourite))
    producer.flush()
    checks = [
        lambda: client.items("/history", user_id=f"first-{n}") == [item],
        lambda: client.items("/similar", item_id=item),
        lambda: favourite not in offered(),
    ]
    delays = {}
    while len(delays) < len(checks) and time.time() - start < 60:
        time.sleep(POLL_EVERY)
        delays |= {place: time.time() - start for place, check in enumerate(checks) if place not in delays and check()}
    return [delays.get(place, np.inf) for place in range(len(checks))]


def under_load(address, client, duration, directory, processes):
    producer, dice = confluent_kafka.Producer({"bootstrap.servers": address}), np.random.default_rng(0)
    client.items("/history", user_id="stranger")
    first, delays, memory = client.version, [], np.zeros(len(processes))
    start, before = time.time(), read_status(directory)["events_read"]
    while time.time() < start + duration:
        time.sleep(dice.random() / 2)
        delays.append(probe(client, producer, next(_PROBES)))
        memory = np.maximum(memory, [psutil.Process(process.pid).memory_info().rss for process in processes])
    report("events learned", (read_status(directory)["events_read"] - before) / (time.time() - start), "a second")
    report("probes", len(delays)), report("publishes", client.version - first)
    for name, column in zip(("history", "item vector", "withdrawal"), np.transpose(delays), strict=True):
        report(
            f"{name}, p99",
            np.quantile(column, 0.99, method="higher"),
            f"s; median {np.median(column):.2f}, most {column.max():.2f}",
        )
    report("failed or mixed answers", client.wrong, f"of {client.answers:,}")
    report("trainer's peak memory", memory[0] / 1e9, "GB"), report("server's", memory[1] / 1e9, "GB")


@contextlib.contextmanager
def bucket():
    with S3Server() as store, store.for_a_long_run():
        yield store.new_url()


def main(source, duration=300, through=None):
    remote = {None: contextlib.nullcontext, "s3": bucket}[through]()
    with tempfile.TemporaryDirectory() as scratch, new_broker() as broker, remote as url:
        directory, port = ModelDirectory(shutil.copytree(source, Path(scratch, "model"))), free_port()
        size, client, log = read_status(directory)["items"], Client(port), Path(scratch, "log.txt")
        with broker.admin() as admin:
            admin.create_topics(["events"], wait_for_metadata=True)
        context = multiprocessing.get_context("spawn")
        rate, flowing = context.Value("i", RATES[0]), context.Event()
        site = context.Process(target=load, args=(broker.address, size, rate, flowing), daemon=True)
        flags = "--brokers", broker.address, "--topic", "events", *(["--set", f"storage.remote={url}"] if url else [])
        with (
            background("run", "-m", directory.path, *flags, log=log) as trainer,
            background("serve", "-m", url or directory.path, "--port", port, log=log) as server,
        ):
            wait_for(lambda: client.status("/healthz") == 200 and "lag" in read_status(directory), 600)
            store = url and Bucket(url)
            wait_for(lambda: not url or store.read_manifest().newest("checkpoints"), 600)  # the first full copy
            site.start()
            flowing.wait(300)
            time.sleep(WARM_UP)
            for rate.value in RATES:
                print(f"At {rate.value:,} events a second:", flush=True)
                under_load(broker.address, client, int(duration), directory, (trainer, server))
            report(
                "SIGTERM to exit",
                seconds(lambda: (trainer.terminate(), trainer.wait())),
                f"s; status {trainer.returncode}",
            )
            site.kill()
            time.sleep(3)
            times = [seconds(lambda n=n: client.items("/recommend", user_id=f"u{n}")) for n in range(3000)]
            report("GET /recommend, p99", 1000 * np.quantile(times, 0.99), f"ms; median {1000 * np.median(times):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
