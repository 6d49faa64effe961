"""After a forget, nothing dated before it returns by any path, and the user leaves every file."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote, urlencode

import numpy as np
import polars as pl
import pytest

from harness.helpers import (
    KEEP_ALL,
    SMALL,
    as_flags,
    assert_same_state,
    configured,
    event,
    nextwatch,
    send,
    shown,
    simulated,
    watch,
)
from harness.threads import on_ranks
from nextwatch import Recommender, Trainer
from nextwatch.core.hashing import key_of
from nextwatch.storage import snapshot
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.kept import roll_back
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.screening.dead_letters import mentions
from nextwatch.training import jobs, policy

ANN, DAY = "ann@example.org", 86400
CONFIG = configured(*SMALL, KEEP_ALL)
ALIASES = (ANN, "tablet"), ("tablet", "member"), ("shared", "member")
ITEM_KEYS = FeatureStore(CONFIG).layout.places.profile


def forget(seconds, user=ANN):
    return event("user", seconds, user, None, forget=True)


def traffic(start, stop, every=5):
    return [shown(at, f"u{at % 53}", f"v{at % 37}", watched=at % 3 == 0) for at in range(start, stop, every)]


def with_ann(start, stop):
    """She has watched, searched and been shown things, and has sent some events that cannot be used."""
    hers = [shown(at, ANN, f"private{at}", watched=True, geo="se") for at in range(start, stop, 50)]
    hers += [event("search", stop - 2, ANN, None, query="private"), watch(stop - 1, ANN, watch_seconds=-1)]
    return [*sorted(traffic(start, stop) + hers, key=lambda sent: sent["ts"]), watch(start - 9 * DAY, ANN)]


def traces():
    """The files that hold her id, its key, or a history with what only she has watched."""
    found, private = [], [key_of(f"private{at}") for at in range(0, 2000, 50)]
    for path in filter(Path.is_file, Path("model").rglob("*")):
        content = path.read_bytes()
        if ANN.encode() in content or np.int64(key_of(ANN)).tobytes() in content:
            found.append(path)
        elif path.suffix == ".safetensors":
            for name, array in snapshot.read(path).state.items():
                keys = array["key"] if name.endswith("pages") else array[:, 1:] if name.endswith(".keys") else []
                if name.startswith("learner.towers") and name.endswith(".keys"):  # These end in any item at all.
                    keys = keys[:, :-ITEM_KEYS]
                found += [path] if np.isin(keys, private).any() else []
    return found


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_forget_reaches_what_was_learned_under_the_ids_that_were_merged_into_the_user(ranks):
    merges = [event("user", 1001 + n, to, None, merge_from=old) for n, (old, to) in enumerate(ALIASES)]

    def train(team):
        with Trainer(CONFIG, "model", team) as trainer:
            trainer.feed([*with_ann(0, 1000), *merges, watch(1005, "shared", "v1"), *traffic(1010, 1500)])
            trainer.checkpoint()
            assert traces()
            team.barrier()
            trainer.feed([forget(1500, "member")])

    on_ranks(ranks, train)
    assert not traces() and Recommender.open("model").history("shared") == ["v1"]


def history(directory="model"):
    return Recommender.open(directory).history(ANN)


@pytest.mark.parametrize("seed", range(6))
def test_nothing_dated_before_a_forget_returns_whatever_the_order_and_the_restarts(seed):
    dice = random.Random(seed)
    before = [watch(100 + n, ANN, f"private{50 * n}", geo="se") for n in range(6)] + [watch(99, ANN, watched="?")]
    arrivals = [*before, *before, forget(200), forget(200)]
    dice.shuffle(arrivals)
    for part in (traffic(0, 300), *([sent] for sent in arrivals), [watch(201, ANN, "later"), forget(200)]):
        with Trainer(CONFIG, "model") as trainer:
            trainer.feed(part)
    assert history() == ["later"] and all(ANN not in path.read_text() for path in Path("model").glob("dead*"))
    table = trainer.pipeline.features.users.table
    assert not table["tokens"][table.find(np.array([key_of(ANN)]))].any()


def test_a_forget_holds_though_the_users_device_is_ahead_of_it():
    rows = [*traffic(0, 300), shown(320, ANN, "private0", watched=True), watch(321, ANN, "private50"), forget(300)]
    with Trainer(CONFIG, "model") as trainer:
        for _ in range(2):
            trainer.feed(rows)
            trainer.checkpoint()
            assert trainer.recommender().history(ANN) == []
        trainer.feed([watch(330, ANN, "private100"), forget(-3600)])
        assert trainer.recommender().history(ANN) == []


@pytest.mark.parametrize("user", ["åsa@x.se", "a b", "org:1", "domain\\ann", "😀"])
def test_an_id_is_found_in_a_line_however_it_is_escaped(user):
    line = json.dumps({"who": user, "item": "a"})
    lines = pl.Series([line[:-3], json.dumps(line), f"GET /w?{urlencode({'u': user}, quote_via=quote)}&i=a", "others"])
    assert mentions(lines, lambda keys: keys == key_of(user)).tolist() == [True, True, True, False]


def test_an_undated_table_of_users_does_not_bring_back_a_profile():
    pl.DataFrame({"user_id": [ANN, "bo"], "geo": "se"}).write_csv("users.csv")
    with Trainer(CONFIG, "model") as trainer:
        trainer.feed([*traffic(0, 100), forget(100)])
        trainer.replay([], users=["users.csv"])
        assert trainer.counts()["filtered"] == 1
    assert traces() == []


def test_a_file_of_forgets_or_withdrawals_is_never_too_late():
    files = {
        "day": with_ann(0, 2000) + traffic(2000, DAY, 50),
        "forgets": [forget(2000), *(forget(n, f"x{n}") for n in range(50))],
        "withdrawals": [event("item", 0, None, f"v{n}", available=False) for n in range(37)],
    }
    with Trainer(CONFIG, "model") as trainer:
        for name, events in files.items():
            pl.DataFrame(events, infer_schema_length=None).write_ndjson(f"{name}.jsonl")
            trainer.replay([f"{name}.jsonl"])
    found = Recommender.open("model").recommend(["new"], 100)["item_id"]
    assert history() == [] and not found.str.starts_with("v").any() and traces() == []


def test_a_fed_forget_survives_a_kill():
    with Trainer(CONFIG, "model") as trainer:
        trainer.feed(with_ann(0, 1000))
    program = f"""
import os, nextwatch
trainer = nextwatch.Trainer(nextwatch.Config.load(None, {[*SMALL, "publish.every=1d"]}), "model")
trainer.feed([{forget(1000)}])
os.kill(os.getpid(), 9)"""
    assert history() and subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert history() == []
    with Trainer(CONFIG, "model") as trainer:
        trainer.feed([watch(999, ANN, "private0")])
        assert trainer.recommender().history(ANN) == []
    assert traces() == []


@pytest.mark.parametrize("mishap", ["snapshot", "delta", "checkpoint", "rollback"])
def test_no_older_file_serves_a_forgotten_user(mishap):
    with Trainer(CONFIG, "live") as trainer:
        trainer.feed(with_ann(0, 1000))
        trainer.checkpoint()
        stranger = trainer.recommender().recommend(["nobody"], explore=False).drop("user_id")
        trainer.feed([forget(1000)])
        trainer.checkpoint()
        if mishap == "snapshot":
            trainer.publish(whole=True)
        shutil.copytree("live", "model")
    directory = ModelDirectory("model")
    for store in {"snapshot": [directory.published], "checkpoint": [directory.checkpoints]}.get(mishap, []):
        store.path(store.numbers()[0]).write_bytes(b"junk")
    directory.deltas.remove(directory.deltas.numbers())
    if mishap == "rollback":
        roll_back(directory, 1, trainer=True)
    reader = Recommender.open("model")
    assert reader.history(ANN) == [] and reader.history("u3")
    assert reader.recommend([ANN], explore=False).drop("user_id").equals(stranger)
    with Trainer(CONFIG, "model") as trainer:
        assert trainer.recommender().history(ANN) == []
        trainer.feed([watch(1001, ANN, "later")])
    assert reader.refresh() and reader.history(ANN) == ["later"]


@pytest.mark.parametrize(("ranks", "fork_above"), [(1, 2**40), (1, 0), (2, 2**40)])
def test_the_user_is_in_no_file_once_the_trainer_has_closed_and_there_is_still_a_fallback(
    ranks, fork_above, monkeypatch
):
    monkeypatch.setattr(policy, "FORK_ABOVE", fork_above)

    def feed(events):
        def work(team):
            with Trainer(configured(*SMALL, KEEP_ALL, "checkpoint.keep=4"), "model", team) as trainer:
                trainer.feed(events)

        on_ranks(ranks, work)

    for start in range(0, 2000, 500):
        feed(with_ann(start, start + 500))
    assert {"checkpoints", "published", "model"} <= {path.parent.name for path in traces()}
    feed([watch(2000, "bo", watch_seconds=-1), forget(2000)])
    directory = ModelDirectory("model")
    assert traces() == [] and '"bo"' in directory.dead_letters.read_text()
    assert len(directory.checkpoints.numbers()) == len(directory.published.numbers()) == 2
    assert Recommender.open("model").history("u3")


def test_lines_that_cannot_be_parsed_leave_the_dead_letters_before_and_after_a_forget():
    def log(name, *events):
        torn = [json.dumps(watch(0, user))[:-9] for user in (ANN, f"not-{name}")]
        Path(name).write_text("\n".join([*torn, *map(json.dumps, events)]) + "\n")
        return name

    with Trainer(CONFIG, "model") as trainer:
        trainer.replay([log("first.jsonl", *traffic(0, 100), forget(100))])
    with Trainer(CONFIG, "model") as trainer:
        trainer.replay([log("second.jsonl", *traffic(100, 200))])
        assert traces() == [] and len(pl.read_ndjson("model/dead-letters.jsonl")) == 2
    nextwatch("samples", "first.jsonl", "-o", "out.parquet")
    assert pl.read_ndjson("out.parquet.dead-letters.jsonl")["position"].to_list() == [2]


def test_a_daemon_on_a_quiet_topic_erases_the_user_while_it_runs(broker, new_topic, monkeypatch):
    topic = new_topic(1)
    rules = as_flags(*SMALL, "metrics.port=0", "checkpoint.every=1d")
    run = "run", "-m", "model", "--brokers", broker.address, "--topic", topic, *rules
    send(broker, topic, with_ann(0, 1000))
    assert nextwatch(*run, "--until-caught-up").status == 0 and traces()
    send(broker, topic, [forget(1000)])

    class Erased(Exception):
        pass

    steps, erase = [], jobs.Jobs._erase

    def step(own):
        erase(own)
        if own._trainer.counts()["events_read"] == len(with_ann(0, 1000)) + 1:
            steps.append(traces())
            if len(steps) == 4:  # The manual allows five.
                raise Erased

    monkeypatch.setattr(jobs, "ERASE_EVERY", 0.2)
    monkeypatch.setattr(jobs.Jobs, "_erase", lambda own, urgently=False: erase(own, True) if urgently else step(own))
    with pytest.raises(Erased):
        nextwatch(*run)
    assert steps[0] and steps[-1] == []


def test_forgets_leave_the_weights_independent_of_chunks_checkpoints_and_restarts():
    dice, events = random.Random(0), simulated(12_000).with_columns(forget=None)
    leaving = pl.int_range(pl.len()) % 150 == 149
    events = events.with_columns(forget=pl.when(leaving & pl.col("user_id").is_not_null()).then(True))
    with Trainer(CONFIG, "whole") as whole:
        whole.feed(events)
    cuts = [0, *sorted(dice.sample(range(len(events)), 19)), len(events)]
    for first in range(0, 20, 5):
        with Trainer(CONFIG, "pieces") as pieces:
            for n in range(first, first + 5):
                pieces.feed(events[cuts[n] : cuts[n + 1]])
                pieces.checkpoint()
    assert len(whole.pipeline.tombstones) > 30
    assert_same_state(pieces.train_state.state(), whole.train_state.state())
