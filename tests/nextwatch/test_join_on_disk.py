"""The join's segments in a model directory: checkpoints, crashes, other ranks, other features and forgets."""

import random
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from harness.helpers import FEW_STEPS, KEEP_ALL, START, assert_same_state, configured, event, shown, simulated, watch
from harness.threads import on_ranks
from nextwatch import Trainer
from nextwatch.core.hashing import key_of
from nextwatch.storage.directory import ModelDirectory
from nextwatch.stream.join.disk.index import search
from nextwatch.stream.join.disk.segment import Segment
from nextwatch.stream.pipeline import Pipeline

RULES = (*FEW_STEPS, KEEP_ALL, "threads=1", "ranker.rehearsal=0.1", "retrieval.rehearsal=0", "join.window=30m")
SPILLING = "memory.join=2MB"
ANN = "ann@example.org"


@pytest.fixture(scope="module")
def events():
    """One event in ten comes hours late, and some of those have come before."""
    rows, dice = simulated(6000), np.random.default_rng(0)
    delays = dice.integers(1, 1500, len(rows)) * (dice.random(len(rows)) < 0.1) * (rows["type"] != "item").to_numpy()
    rows = rows.with_columns(place=pl.int_range(pl.len()) + delays, depth=dice.random(len(rows)))
    again = rows.gather_every(20).with_columns(pl.col("place") + 700)
    return pl.concat([rows, again]).sort("place", maintain_order=True).drop("place")


def train(events, *rules, ranks=1, directory="model", drain=False):
    """The counts, and what was learned: each sample's time, item, history and outcome."""
    learned = []

    def work(team):
        with Trainer(configured(*RULES, *rules), directory, team) as trainer:
            history = slice(*trainer.pipeline.features.layout.history)

            def note(samples):
                head, keys, _ = samples.impressions
                head = head.copy()
                # A wait ends at its rank's next event, so the ranks decide whether a late report is in time for it.
                head[["watched", "seconds"]][head["delayed"]] = 0
                outcomes = head[["ts", "watched", "seconds", "late"]].tolist()
                learned.extend(zip(outcomes, keys[:, 0].tolist(), keys[:, history].tolist(), strict=True))

            trainer.on_samples = note
            trainer.feed(events)
            if drain:
                trainer.idle(Pipeline.drain)
            return trainer.counts()

    return on_ranks(ranks, work)[0], learned


@pytest.fixture(scope="module")
def in_memory(events, tmp_path_factory):
    counts, learned = train(events, directory=(folder := tmp_path_factory.mktemp("in-memory")), drain=True)
    assert not (folder / "segments").exists() and sum(outcome[-1] for outcome, *_ in learned) > 30
    return counts, sorted(learned)


def files():
    return {path.name for path in Path("model/segments").iterdir()}


def listed():
    store = ModelDirectory("model").checkpoints
    return [set(store.read(number, with_state=False).document["segments"]) for number in store.numbers()]


def test_segments_follow_their_users_to_other_ranks_and_only_listed_ones_stay(events, in_memory):
    learned = []
    for ranks, part in zip((1, 2, 3, 1), events.iter_slices(1600), strict=True):
        counts, more = train(part, SPILLING, ranks=ranks, drain=len(part) < 1600)
        learned += more
        assert files() == set.union(*listed()) != set()
    assert (counts, sorted(learned)) == in_memory


def test_a_lost_segment_raises_an_alert(events):
    with Trainer(configured(*RULES, SPILLING), "model") as trainer:
        trainer.feed(events[:3000])
        assert "join_damaged" not in trainer.status()["alerts"]
        for name in files():
            (trainer.directory.segments / name).unlink()
        trainer.feed(events[3000:])
        assert "missing or damaged" in trainer.status()["alerts"]["join_damaged"]


def test_segments_are_fitted_to_changed_features_and_objectives(events):
    added = 'features.depth={kind="number", owner="context"}', 'features.a={kind="list", owner="context"}'
    changes = [(), (*added, "objectives.like=1"), ("drop_features=['depth', 'a', 'like']",)]
    for rules, part in zip(changes, events.iter_slices(2100), strict=True):
        assert train(part, SPILLING, *rules) == train(part, *rules, directory="in-memory")


def test_crashes_and_checkpoints_change_no_bit_while_users_are_forgotten_and_the_disk_is_full(events):
    leaving = (pl.int_range(pl.len()) % 400 == 399) & pl.col("user_id").is_not_null()
    events, dice = events.with_columns(forget=pl.when(leaving).then(True)), random.Random(0)
    config = configured(*RULES, SPILLING, "join.disk=900kB")
    with Trainer(config, "whole") as whole:
        whole.feed(events)
        assert "join.disk is full" in whole.status()["alerts"]["join_full"]
    for start in range(0, len(events), 1600):
        cut, stop = start + dice.randrange(1, 1400), start + 1600
        with Trainer(config, "model") as pieces:
            pieces.feed(events[start:cut])
            pieces.checkpoint()
            pieces.feed(events[cut:stop])
            pieces.checkpoint()
            pieces.feed(events[stop : stop + 390])  # The crash takes these, which write and release segments.
            shutil.copytree("model", "crashed")
        shutil.rmtree("model")
        Path("crashed").rename("model")
    with Trainer(config, "model") as pieces:
        assert_same_state(pieces.train_state.state(), whole.train_state.state())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_forget_reaches_every_segment(ranks):
    def traces():
        segments = [Segment(Path("model/segments", name)) for name in files()]
        keys = np.array([key_of(ANN), *(key_of(f"private{at}") for at in range(0, 4000, 100))])
        rows = [segment.read() for segment in segments]
        columns = [one["head"][name] for one in rows for name in {"user", "item"} & {*one["head"].dtype.names}]
        columns += [one["keys"] for one in rows if "keys" in one] + [search(one.users, keys) for one in segments]
        return sum(np.isin(column, keys).sum() for column in columns) + sum(map(len, columns[-len(segments) :]))

    hers = [shown(at, ANN, f"private{at}", watched=True) for at in range(0, 4000, 100)]
    stream = sorted([*hers, *(shown(at, f"u{at % 53}", f"v{at}") for at in range(0, 8000, 2))], key=lambda x: x["ts"])
    for start in range(0, len(stream), 700):
        train(stream[start : start + 700], SPILLING, "checkpoint.keep=4", ranks=ranks)
    assert traces() > 100
    train([event("user", 1000, ANN, None, forget=True)], SPILLING, "checkpoint.keep=4", ranks=ranks)
    assert traces() == 0 and files() == set.union(*listed())

    later = [hers[12], watch(1300, ANN, "private1200"), watch(1300, "u6", "v6", watch_seconds=9)]
    counts, learned = train(later, SPILLING, ranks=ranks)
    assert (counts["duplicate"], counts["unmatched"]) == (1, 1)
    assert [outcome for outcome, *_ in learned] == [((START + 6) * 10**6, True, 9, True)]
