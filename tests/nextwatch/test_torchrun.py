"""Real ranks under torchrun: on a real broker, with real kills, and on two nodes."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import polars as pl
import psutil
import pytest

from harness.broker import free_port
from harness.helpers import FEW_STEPS, KEEP_ALL, NEXTWATCH, as_flags, configured, nextwatch, send, simulated, wait_for
from nextwatch import Recommender, Trainer
from nextwatch.storage.directory import ModelDirectory
from nextwatch.stream.formats.json_lines import to_json
from nextwatch.stream.pipeline import Pipeline

RULES = (*FEW_STEPS, KEEP_ALL, "checkpoint.every=0", "metrics.port=0", "ranks.merge_every=1000", "ranks.timeout=2m")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--max-restarts", "2")
USERS = [f"u{n}" for n in range(200)]


@contextlib.contextmanager
def started(*command):
    with Path("out.txt").open("a") as out, Path("log.txt").open("a") as log:
        process = psutil.Popen(list(map(str, command)), stdout=out, stderr=log)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.wait()


def torchrun(ranks, *arguments):
    place = "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()
    return started(*TORCHRUN, *place, "-m", "nextwatch", *arguments, "-m", "model", "--json", *as_flags(*RULES))


def launch(ranks, *arguments):
    options = "--nproc-per-node", ranks, "--max-restarts", 2
    return started(*NEXTWATCH, "launch", *options, *arguments, "-m", "model", "--json", *as_flags(*RULES))


def saved():
    checkpoint = ModelDirectory("model").checkpoints.newest(with_state=False)
    return checkpoint.document["status"]["events_read"] if checkpoint else 0


def find_rank(agent, rank):
    for child in agent.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.environ().get("RANK") == str(rank):
                return child


def outcome(directory, events=()):
    """What became of the events, how many samples were learned from, and what a server knows of the users."""
    with Trainer(configured(*RULES), directory) as trainer:
        trainer.feed(events)
        trainer.idle(Pipeline.drain)
    reader = Recommender.open(directory)
    return (
        trainer.pipeline.event_counts.counts(),
        trainer.ranker.samples,
        [sorted(reader.history(user)) for user in USERS],
    )


def test_a_killed_rank_and_changes_from_two_to_three_to_one_lose_and_repeat_nothing(broker, new_topic):
    """The topics are not keyed by user, and differ in their number of partitions; one rank of three has none."""
    events = simulated(24_000).sort("ts", maintain_order=True)
    pages, plays = new_topic(2), new_topic(1)
    run = "run", "--brokers", broker.address, "--topic", pages, "--topic", plays

    def produce(part):
        for topic, count, kinds in ((pages, 2, pl.col("type") != "watch"), (plays, 1, pl.col("type") == "watch")):
            for partition in range(count):
                messages = to_json(part.filter(kinds).gather_every(count, partition)).cast(pl.Binary)
                send(broker, topic, messages, partition)

    produce(events[:12_000])
    with launch(2, "--shutdown-timeout", 1, *run) as agent:
        wait_for(saved)
        find_rank(agent, 1).kill()
        wait_for(lambda: Path("log.txt").read_text().count("metrics are at") == 2 and saved() == 12_000)
        assert nextwatch("status", "-m", "model", "--json").json["ranks"] == 2
        produce(events[12_000:12_200])
        (slow := find_rank(agent, 1)).suspend()  # The stop now takes longer than torchrun would allow.
        for member in (agent, find_rank(agent, 0)):  # as systemd does
            member.terminate()
        time.sleep(2)
        slow.resume()
        assert agent.wait(60) == 0 and "Traceback" not in Path("log.txt").read_text()
    assert json.loads(Path("out.txt").read_text())["events_read"] == saved()

    produce(events[12_200:18_000])
    with torchrun(3, *run, "--until-caught-up") as agent:
        assert agent.wait(200) == 0 and saved() == 18_000, Path("log.txt").read_text()
    produce(events[18_000:])
    assert nextwatch(*run, "--until-caught-up", "-m", "model", *as_flags(*RULES)).status == 0
    assert outcome("model") == outcome("single", events)


def test_the_launcher_listens_only_on_loopback_and_a_second_signal_ends_ranks_that_are_stuck():
    simulated(1000).write_parquet("log.parquet")
    with launch(2, "replay", "log.parquet") as agent:
        ranks = [wait_for(partial(find_rank, agent, rank)) for rank in range(2)]
        for rank in ranks:
            rank.suspend()
        assert {one.laddr.ip for one in agent.net_connections() if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        try:
            for _ in range(2):
                time.sleep(0.5)
                agent.terminate()
            assert agent.wait(10) == -signal.SIGTERM
            wait_for(lambda: not any(map(is_alive, ranks)), 10)
        finally:
            for rank in filter(is_alive, ranks):
                rank.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


NODES = """
ip link set lo up
unshare --net sleep 600 & other=$!
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
ip link add wire type veth peer name wire netns $other
node='ip link set lo up; ip address add 10.77.0.$0/24 dev wire; ip link set wire up; export PET_LOCAL_ADDR=10.77.0.$0
export PET_RDZV_CONF=is_host=$((2 - $0)) GLOO_SOCKET_IFNAME=wire; exec "$@"'
nsenter --net=/proc/$other/ns/net sh -ec "$node" 2 "$@" > second.txt & second=$!
sh -ec "$node" 1 "$@"
wait $second
kill $other
"""


def test_two_nodes_in_separate_network_namespaces_train_one_model_though_the_leader_is_killed():
    namespace = "unshare", "--map-root-user", "--net"
    if subprocess.run([*namespace, "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    events = simulated(40_000)
    events.write_parquet("log.parquet")
    nodes = "--nnodes", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "10.77.0.1:29400", "--rdzv-id", "job"
    replay = "-m", "nextwatch", "replay", "log.parquet", "-m", "model", "--json", *as_flags(*RULES)
    with started(*namespace, "sh", "-ec", NODES, "nodes", *TORCHRUN, *nodes, *replay) as job:
        wait_for(saved)
        find_rank(job, 0).kill()
        assert saved() < len(events)
        assert job.wait(300) == 0, Path("log.txt").read_text()
    assert json.loads(Path("out.txt").read_text() + Path("second.txt").read_text())["ranks"] == 2
    assert outcome("model") == outcome("single", events)
