"""The procedures of docs/operations.md, with its own commands, while a client asks."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import polars as pl
import pytest

from benchmarks import release
from harness.broker import free_port
from harness.helpers import FEW_STEPS, NEXTWATCH, START, event, nextwatch, send, simulated, started, wait_for, watch
from harness.operations import Client, get
from nextwatch.storage.directory import ModelDirectory
from nextwatch.stream.formats.json_lines import to_json
from nextwatch.training.checkpoints import listed_segments

pytestmark = [pytest.mark.operations, pytest.mark.timeout(1200)]  # The first release has its own code to compile.

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
FATES = "events_read", "accepted", "duplicate", "too_late", "rejected"
DAY = simulated(6000).with_columns(pl.col("ts").dt.epoch("ms"))
END = DAY["ts"].max() // 1000 - START + 100  # in seconds, as `watch` takes them


class Site(contextlib.ExitStack):
    """A topic with trainers and servers, of today's code or of the first release."""

    def __init__(self, broker, topic):
        super().__init__()
        self.broker, self.topic, self.sent = broker, topic, 0

    def send(self, events):
        is_frame = isinstance(events, pl.DataFrame)
        send(self.broker, self.topic, to_json(events).cast(pl.Binary) if is_frame else events)
        self.sent += len(events)

    def start(self, *words, old=False):
        command, environment = (release.COMMAND, release.environment()) if old else (NEXTWATCH, None)
        return self.enter_context(started([*command, *words], "log.txt", env=environment))

    def train(self, model, old=False):
        return self.start("run", "-m", model, "--brokers", self.broker.address, "--topic", self.topic, old=old)

    def serve(self, model, old=False):
        server = self.start("serve", "-m", model, "--port", port := free_port(), old=old)
        wait_for(lambda: get(port, "/healthz"), 600)
        return server, port

    def follow(self, heading):
        """Run the commands under a heading of the page."""
        script = re.search(rf"^## {heading}.*?^```sh\n(.*?)^```", PAGE.read_text(), re.M | re.S)[1]
        script = script.replace("kafka:9092", self.broker.address).replace("--topic events", f"--topic {self.topic}")
        subprocess.run(["sh", "-ec", f'nextwatch() {{ {shlex.join(NEXTWATCH)} "$@"; }}\n{script}'], check=True)

    def caught_up(self, model):
        return wait_for(lambda: (now := status(model)).get("lag") == 0 and now["events_read"] >= self.sent and now, 600)

    def watch(self, item, port=None):
        """Ann watches an item, and the server at `port` comes to know it. Returns the event."""
        self.send([watched := watch(END + self.sent / 1000, "ann", item)])
        if port:
            wait_for(lambda: history(port)[-1:] == [item], 600)
        return watched


@pytest.fixture
def site(broker, new_topic, monkeypatch):
    for rule in (*FEW_STEPS, "metrics.port=0", "checkpoint.every=2s", "threads=1"):
        key, value = rule.split("=")
        monkeypatch.setenv(f"NEXTWATCH_{key.replace('.', '__').upper()}", value)
    with Site(broker, new_topic()) as running:
        yield running


def status(model):
    result = nextwatch("status", "-m", model, "--json")
    return result.json if result.status == 0 else {}


def history(port, user="ann"):
    return json.loads(get(port, f"/history?user_id={user}"))["items"]


def stop(process):
    process.terminate()
    assert process.wait(120) == 0


def test_an_upgrade_from_the_first_release(site):
    site.send(DAY)
    old_trainer = site.train("model-1", old=True)
    old_server, port = site.serve("model-1", old=True)
    site.watch("before", port)
    with Client(port) as client:
        _, port = site.serve("model-1")
        client.move_to(port)
        old_server.terminate()
        last = site.watch("old-trainer", port)
        stop(old_trainer)
        site.follow("Backing up")
        before = status("model-1")
        site.watch("no-trainer")
        site.send([last])
        site.train("model-1")
        site.watch("new-trainer", port)
        assert history(port) == ["before", "old-trainer", "no-trainer", "new-trainer"]
        after = site.caught_up("model-1")
    assert [after[fate] - before[fate] for fate in FATES] == [3, 2, 1, 0, 0]
    assert before["events_read"] == len(DAY) + 2
    site.train("backup", old=True)  # the way back
    assert site.caught_up("backup")["events_read"] == site.sent


def test_a_rebuild_from_corrected_logs(site):
    wrong, right = (pl.DataFrame([watch(3600, "ann", item)]) for item in ("wrong", "right"))
    Path("corrected").mkdir()
    pl.concat([DAY, right], how="diagonal").write_parquet("corrected/day.parquet")
    site.send(pl.concat([DAY, wrong], how="diagonal").sort("ts"))
    trainer = site.train("model-1")
    Path("current").symlink_to("model-1")
    _, port = site.serve("current")
    site.watch("since-the-logs", port)
    assert history(port) == ["wrong", "since-the-logs"]
    with Client(port):
        site.follow("Rebuilding")
        site.watch("meanwhile", port)
        stop(trainer)
        site.train("model-2")
        site.caught_up("model-2")
        site.follow("Switching")
        site.watch("after", port)
        assert history(port) == ["right", "since-the-logs", "meanwhile", "after"]


def test_a_restore_after_the_directory_is_lost(site, monkeypatch):
    monkeypatch.setenv("NEXTWATCH_MEMORY__JOIN", "2MB")  # so that the join writes segments
    site.send(DAY[:4000])
    trainer = site.train("model-1")
    Path("current").symlink_to("model-1")
    _, port = site.serve("current")
    wait_for(lambda: listed_segments(ModelDirectory("model-1").checkpoints), 600)
    wait_for(lambda: history(port, DAY.filter(type="watch")["user_id"][0]))
    with Client(port):
        site.send(DAY[4000:5000])
        site.follow("Backing up")
        site.send(pl.concat([DAY[5000:], DAY[3000:3100]]))  # Only the segments know these for duplicates.
        site.send([watch(END - 60, "bo", "secret"), event("user", END - 30, "bo", None, forget=True)])
        site.watch("since-the-backup", port)
        expected, users = site.caught_up("model-1"), [f"u{n}" for n in range(20)]
        histories = [history(port, user) for user in users]
        trainer.kill()
        trainer.wait()
        shutil.rmtree("model-1")
        site.follow("Restoring")
        site.train("model-2")
        restored = site.caught_up("model-2")
        site.follow("Switching")
        site.watch("after", port)
        assert history(port) == ["since-the-backup", "after"] and not history(port, "bo")
        assert [history(port, user) for user in users] == histories
    assert [restored[fate] for fate in FATES] == [expected[fate] for fate in FATES]
    assert list(Path("backup/segments").iterdir()) and expected["duplicate"] > 100
