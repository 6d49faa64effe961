"""Kills the daemon and breaks what it depends on while events flow, then checks that each event counted once."""

import json
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from kafka import KafkaProducer

from harness import LITTLE_REHEARSAL
from harness.helpers import wait_for
from nextwatch.storage.opening import open_model

RATE, USERS, START = 2000, 5000, 1_767_225_600_000
COMMAND = [sys.executable, "-m", "nextwatch", "run", "--topic", "events", "--set", "metrics.port=0"]
# Every sample is kept, so that the models' own counts can be checked. The broker's absence makes nothing late.
RULES = [
    LITTLE_REHEARSAL,
    *("retrieval.rehearsal_size=4096", "ranker.rehearsal_size=4096", "memory.embeddings=8MB"),  # for small checkpoints
    "checkpoint.every=0.3",
    "sampling.negative_ratio=inf",
    "join.window=2s",
    "memory.join=8MB",  # So most of the join's state is in segments.
    "join.horizon=1h",
    "sampling.abnormal_activity=inf",
]


def load(address, rate, stop, expected):
    """Impressions, every fourth one watched; some are sent twice, and some messages are junk."""
    dice, failures, began = random.Random(0), [], time.monotonic()
    with KafkaProducer(bootstrap_servers=address, linger_ms=20, enable_idempotence=True) as producer:

        def send(user, event, fate):
            producer.send("events", json.dumps(event).encode(), user.encode()).add_errback(failures.append)
            expected.update(["events_read", fate])

        while not stop.is_set():
            n, user = expected["impressions"], f"u{dice.randrange(USERS)}"
            event = {
                "type": "impression",
                "ts": START + n,
                "user_id": user,
                "item_id": dice.randrange(1000),
                "request_id": n,
            }
            expected["impressions"] += 1
            send(user, event, "accepted")
            if n % 4 == 0:
                event |= {"type": "watch", "watch_seconds": 1 + n % 50}
                expected.update(watches=1, seconds=event["watch_seconds"])
                send(user, event, "accepted")
            if n % 97 == 0:
                send(user, event, "duplicate")
            if n % 1009 == 0:
                send(user, "junk", "rejected")
            time.sleep(max(began + expected["events_read"] / rate - time.monotonic(), 0))
        producer.flush()
    expected["undelivered"] = len(failures)


class Outages:
    """Restarts the S3 server in the background, so that daemons are killed and started while it is away."""

    def __init__(self, store):
        self._store, self._restarting = store, None

    def begin(self):
        self.wait()
        self._store.stop()
        self._restarting = threading.Timer(3, self._store.start)
        self._restarting.start()

    def wait(self):
        if self._restarting:
            self._restarting.join()


def events_saved(model):
    checkpoint = open_model(model).checkpoints.newest(with_state=False)
    return checkpoint.document["status"]["events_read"] if checkpoint else 0


def run(broker, folder, kills, restarts, store=None, wipes=0, outages=0, rate=RATE):
    """What the last checkpoint holds, and what was sent.

    With a `store`, to which the environment must lead, the daemon keeps its model there too. Its disk is then wiped
    after some kills, the store is restarted before others, and the last checkpoint is taken from the store.
    """
    from nextwatch import Config, Trainer
    from nextwatch.stream.pipeline import Pipeline

    model, dice, url, restarter = folder / "model", random.Random(0), store and store.new_url(), Outages(store)
    rules = [*RULES, *([f"storage.remote={url}", "storage.lease=3s"] if store else [])]
    command = [*COMMAND, "-m", model, "--brokers", broker.address, *(f"--set={rule}" for rule in rules)]
    with broker.admin() as admin:
        admin.create_topics(["events"], wait_for_metadata=True)
    stop, expected = threading.Event(), Counter(models_begun=1)
    producer = threading.Thread(target=load, args=(broker.address, rate, stop, expected))
    producer.start()
    early = range(9, kills, 10)  # These die while they start.
    restart_at, wipe_at = dice.sample(range(kills), restarts), dice.sample(range(1, kills), wipes)
    outage_at = dice.sample([kill for kill in range(1, kills) if kill not in early], outages)
    with (folder / "log.txt").open("w") as log:
        try:
            for kill in range(kills):
                if kill in wipe_at:
                    restarter.wait()  # With neither a disk nor the store, a daemon cannot start.
                    if model.exists():  # It goes at one stroke, as a killed daemon's writer may still add to it.
                        shutil.rmtree(model.rename(folder / f"wiped-{kill}"), ignore_errors=True)
                before = events_saved(url if kill in wipe_at else model)
                daemon = subprocess.Popen(command, stdout=log, stderr=log)
                try:
                    deadline = time.monotonic() + (8 * dice.random() if kill in early else 120)
                    while events_saved(model) <= before and time.monotonic() < deadline and not daemon.poll():
                        time.sleep(0.05)
                    if store and not kill:
                        wait_for(lambda: events_saved(url))
                    if kill in outage_at:
                        restarter.begin()
                    if kill in restart_at:
                        broker.stop()
                        broker.start()
                    time.sleep(2 * dice.random())
                    if daemon.poll() is not None:
                        raise RuntimeError(f"the daemon ended by itself:\n{Path(log.name).read_text()[-2000:]}")
                finally:
                    daemon.kill()
                    daemon.wait()
        finally:
            stop.set()
            producer.join()
            restarter.wait()
        subprocess.run([*command, "--until-caught-up"], stdout=log, stderr=log, check=True, timeout=3600)
    if store:
        shutil.rmtree(model)
    with Trainer(Config.load(None, rules), model) as trainer:
        trainer.idle(Pipeline.drain)
        state = trainer.train_state.state()
    _, _, seconds = state["ranker.calibration.traffic"]
    learned = {
        "impressions": trainer.ranker.samples,
        "watches": state["towers.quantiles.seen"].item(),
        "seconds": int(seconds),
    }
    # A daemon that began anew and read all events again would count each once too.
    begun = Path(log.name).read_text().count("a new model begins")
    found = trainer.pipeline.event_counts.counts() | learned | {"undelivered": 0, "models_begun": begun}
    return found, {name: expected[name] for name in found}
