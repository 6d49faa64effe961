"""The ranker gets the sample of a long video once, when that could have ended."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

from harness.helpers import KEEP_ALL, START, clean, configured, copied, event, shown, time_passes, watch
from nextwatch.stream.pipeline import Pipeline
from tests.stream.test_segments import unruly


def released(events, *rules, cuts=()):
    """The heads of all samples. The pipeline is restarted at each cut, and drained at the end."""
    config, heads = configured(KEEP_ALL, *rules), []
    events, pipeline = clean(events, config), Pipeline(config, print)
    for start, stop in itertools.pairwise(sorted({0, *cuts, len(events)})):
        state, pipeline = copied(pipeline.state()), Pipeline(config, print)
        pipeline.segments.path = Path("segments").absolute()
        pipeline.restore(state)
        heads += [samples.impressions.head for samples in pipeline.in_strides(events[start:stop], 4096)]
    return np.concatenate([*heads, pipeline.drain().impressions.head])


def learned(*events, **film):
    """For each sample that the ranker takes: the minute of its release, and its outcome."""
    stream = sorted([shown(0, duration_seconds=7200, **film), *events, *time_passes(0, 9000)], key=lambda e: e["ts"])
    head = released(stream)
    head = head[~head["early"] & ~head["forget"]]
    return [((at // 10**6 - START) // 60, *rest) for at, *rest in head[["at", "watched", "seconds", "late"]].tolist()]


def test_a_film_is_learned_once_it_could_have_ended_and_is_corrected_after_that():
    assert learned() == [(125, False, 0, False)]
    reports = [watch(at + 900, watch_seconds=at) for at in (600, 3600, 7200)]
    assert learned(*reports) == [(125, True, 3600, False), (135, True, 7200, True)]


def test_a_row_that_states_its_outcome_does_not_wait():
    assert learned(watched=True, watch_seconds=50) == [(5, True, 50, False)]


def test_a_forget_ends_the_wait_with_no_sample():
    assert learned(event("user", 3000, item=None, forget=True)) == []


@pytest.mark.parametrize("memory", ["2GB", "200kB"])
def test_waiting_loses_no_watch_and_does_not_depend_on_chunks(memory):
    dice = random.Random(0)
    events = unruly(dice, 700)
    events = [
        sent | {"duration_seconds": 90 * int(sent["item_id"][1:])} if sent["item_id"] else sent for sent in events
    ]
    whole = released(events, f"memory.join={memory}")
    pieces = released(events, f"memory.join={memory}", cuts=dice.sample(range(len(events)), 25))
    assert whole.tobytes() == pieces.tobytes() and (np.diff(whole["at"]) >= 0).all()

    stayed = whole[~np.isin(whole["user"], whole["user"][whole["forget"]])]
    exported, taken = stayed[~stayed["delayed"]], stayed[~stayed["early"]]
    assert taken["delayed"].sum() > 500 and (~taken["late"]).sum() == (~exported["late"]).sum()
    assert (taken["seconds"] - taken["earlier_seconds"]).sum() == (
        exported["seconds"] - exported["earlier_seconds"]
    ).sum()
