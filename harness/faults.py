"""Kills the daemon and restarts the broker at random while events flow, then checks that each event counted once."""

import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from kafka import KafkaProducer

from harness import LITTLE_REHEARSAL
from nextwatch.storage.directory import ModelDirectory

RATE, USERS, START = 2000, 5000, 1_767_225_600_000
COMMAND = [sys.executable, "-m", "nextwatch", "run", "--topic", "events", "--set", "metrics.port=0"]
# Every sample is kept, so that the models' own counts can be checked. The broker's absence makes nothing late.
RULES = [
    LITTLE_REHEARSAL,
    "checkpoint.every=0.3",
    "sampling.negative_ratio=inf",
    "join.window=2s",
    "join.horizon=1h",
    "sampling.abnormal_activity=inf",
]


def load(address, stop, expected):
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
            time.sleep(max(began + expected["events_read"] / RATE - time.monotonic(), 0))
        producer.flush()
    expected["undelivered"] = len(failures)


def run(broker, folder, kills, restarts):
    """What the last checkpoint holds, and what was sent."""
    from nextwatch import Config, Trainer
    from nextwatch.stream.pipeline import Pipeline

    directory, dice = ModelDirectory(folder / "model"), random.Random(0)
    command = [*COMMAND, "-m", directory.path, "--brokers", broker.address, *(f"--set={rule}" for rule in RULES)]
    with broker.admin() as admin:
        admin.create_topics(["events"], wait_for_metadata=True)
    stop, expected = threading.Event(), Counter()
    producer = threading.Thread(target=load, args=(broker.address, stop, expected))
    producer.start()
    restart_at = dice.sample(range(kills), restarts)
    with (folder / "log.txt").open("w") as log:
        try:
            for kill in range(kills):
                before, daemon = directory.checkpoints.numbers(), subprocess.Popen(command, stdout=log, stderr=log)
                try:
                    deadline = time.monotonic() + (
                        120 if kill % 10 < 9 else 8 * dice.random()
                    )  # Some die while starting.
                    while directory.checkpoints.numbers() == before and time.monotonic() < deadline:
                        time.sleep(0.01)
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
        subprocess.run([*command, "--until-caught-up"], stdout=log, stderr=log, check=True, timeout=900)
    with Trainer(Config.load(None, RULES), directory.path) as trainer:
        trainer.idle(Pipeline.drain)
        state = trainer.train_state.state()
    _, _, seconds = state["ranker.calibration.traffic"]
    learned = {
        "impressions": trainer.ranker.samples,
        "watches": state["towers.quantiles.seen"].item(),
        "seconds": int(seconds),
    }
    found = trainer.pipeline.event_counts.counts() | learned | {"undelivered": 0}
    return found, {name: expected[name] for name in found}
