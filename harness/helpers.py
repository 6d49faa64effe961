import contextlib
import io
import itertools
import json
import logging
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import polars as pl
from kafka import KafkaProducer

from nextwatch import Config, cli
from nextwatch.simulation.site import Site
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.pipeline import Pipeline
from nextwatch.stream.sampling.sample_table import SampleTable
from nextwatch.stream.settings import SourceSettings

START = 1_767_225_600  # 2026-01-01
KEEP_ALL = "sampling.negative_ratio=inf"
SMALL = ("retrieval.layers=[32,16,16]", "retrieval.dimension=16", "ranker.layers=[32,16,16]", "ranker.dimension=4")
# For tests that do not mind what is learned. A simulated day takes 288 steps by default, however few its events.
FEW_STEPS = (*SMALL, "retrieval.max_wait=30m", "ranker.max_wait=30m")
LARGE_BATCHES = ("retrieval.batch_size=1024", "ranker.batch_size=2048", "ranker.rehearsal=0.25")  # for long streams
NEXTWATCH = (sys.executable, "-m", "nextwatch")


def configured(*assignments):
    return Config.load(None, assignments)


def as_flags(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


def event(kind, seconds, user="u", item="a", **fields):
    return {"type": kind, "ts": round((START + seconds) * 1000), "user_id": user, "item_id": item} | fields


def shown(seconds, user="u", item="a", **fields):
    return event("impression", seconds, user, item, **fields)


def watch(seconds, user="u", item="a", **fields):
    return event("watch", seconds, user, item, **fields)


def time_passes(start, stop, every=10):
    """Events that do nothing but move the clock."""
    return [event("user", seconds, "clock", None) for seconds in range(start, stop + 1, every)]


def simulated(events, users=200, items=100, seed=0):
    return pl.concat(Site(users, items, seed).events(events))


def clean(events, config):
    return Normaliser(config, "test", SourceSettings()).normalise(decode_frame(events))


def copied(state):
    return {name: array.copy() for name, array in state.items()}


def _meaning(array):
    """Its bytes, less the links of hash chains, which are rebuilt, and the join's count of facts in the last chunk."""
    fields = [name for name in array.dtype.names or () if not name.endswith("link") and name != "outputs"]
    return [array[name].tobytes() for name in fields] or array.tobytes()


def assert_same_state(first, second):
    assert first.keys() == second.keys()
    differing = [name for name in first if _meaning(first[name]) != _meaning(second[name])]
    assert not differing, differing


class Sampled(NamedTuple):
    samples: pl.DataFrame
    counts: dict
    letters: list


def sample(events, *assignments, cuts=(), restarts=()):
    """Run events through the pipeline, cut into chunks at `cuts`, and saved and restored at those in `restarts`."""
    config, letters = configured(*assignments), []
    events = clean(events, config)

    def new_pipeline():
        return Pipeline(config, lambda frame: letters.extend(frame.to_dicts()))

    def chunks():
        edges = sorted({0, *cuts, len(events)})
        for start, stop in itertools.pairwise(edges):
            if start in restarts:
                restored = new_pipeline()
                restored.restore(copied(pipeline.state()))
                pipeline.__dict__ = restored.__dict__
            yield events[start:stop]

    pipeline = new_pipeline()
    return Sampled(pl.concat(SampleTable(pipeline).frames(chunks())), pipeline.counts(), letters)


def send(broker, topic, events, partition=None, **options):
    """Each event is a dictionary, or the message itself."""
    with KafkaProducer(bootstrap_servers=broker.address, linger_ms=20, **options) as producer:
        for sent in events:
            key, message = (sent["user_id"] or "", json.dumps(sent).encode()) if isinstance(sent, dict) else ("", sent)
            last = producer.send(topic, message, key.encode(), partition=partition)
        producer.flush()
        last.get()


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def nextwatch(*arguments):
    """Run a command in this process, which saves importing torch again."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with (
        mock.patch.object(sys, "argv", ["nextwatch", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as ending:
            status = ending.code
    logging.getLogger("nextwatch").handlers = []
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return Result(status, out.getvalue(), err.getvalue())


@contextlib.contextmanager
def started(command, log, **options):
    """Run any program, and kill it at the end."""
    with (
        Path(log).open("a") as file,
        subprocess.Popen(map(str, command), stdout=file, stderr=file, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def background(*arguments, log="log.txt", **options):
    """`started`, for a command of nextwatch."""
    return started([*NEXTWATCH, *arguments], log, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result
