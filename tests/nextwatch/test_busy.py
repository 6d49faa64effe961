"""A stream with more than 200 watches a second gets less work for each."""

import numpy as np
import polars as pl
import pytest

from harness.helpers import KEEP_ALL, SMALL, START, assert_same_state, clean, configured, copied
from nextwatch.train_state import TrainState

pytestmark = pytest.mark.quality
SIZE, WATCH_RATE = 210_000, 0.25


def learned(per_second, *rules, stride=4096):
    """The state after a stream of so many impressions a second, and the heads of its last 4,000 samples."""
    dice, config = np.random.default_rng(0), configured(*SMALL, "join.window=2s", "memory.embeddings=8MB", *rules)
    ts = START * 1000 + np.arange(SIZE) * 1000 // per_second
    ids = {"user_id": dice.integers(20_000, size=SIZE), "item_id": dice.integers(500, size=SIZE)}
    seconds = 30 * (dice.random(SIZE) < WATCH_RATE)
    events = pl.DataFrame({"type": "impression", "ts": ts, **ids, "watch_seconds": seconds})
    state, heads = TrainState(config), []
    stream = state.pipeline.in_strides(clean(events, config), stride)
    state.learner.learn(stream, lambda samples: heads.append(samples.impressions.head))
    return copied(state.state()), np.concatenate(heads)[-4000:]


def rehearsed(state):
    return [len(state[f"learner.{model}.rehearsal.head"]) for model in ("towers", "ranker")]


def test_it_is_not_rehearsed_and_keeps_fewer_negatives_whatever_the_chunks():
    state, samples = learned(2000)
    assert rehearsed(state) == [256, 0]
    assert samples["watched"].mean() == pytest.approx(1 / 2, abs=0.02)
    assert np.average(samples["watched"], weights=samples["weight"]) == pytest.approx(WATCH_RATE, abs=0.015)
    assert samples["thinning"].mean() == pytest.approx(1 - 200 / 500, abs=0.03)
    assert samples["weight"].sum() == pytest.approx(np.ptp(samples["number"]), rel=0.03)
    exposure, watches, _ = state["learner.ranker.totals"]
    assert watches / exposure == pytest.approx(WATCH_RATE, abs=0.01)
    assert np.abs(state["ranker.calibration.shifts"]).max() < 0.1 and abs(state["ranker.watch_time.terms"][0, 0]) < 0.1
    assert_same_state(state, learned(2000, stride=3000)[0])


@pytest.mark.parametrize(
    ("per_second", "rules"), [(600, ()), (2000, (KEEP_ALL, "ranker.rehearsal=0.1", "retrieval.rehearsal=0.1"))]
)
def test_a_slower_stream_or_explicit_settings_keep_it_all(per_second, rules):
    state, samples = learned(per_second, *rules)
    assert min(rehearsed(state)) > 50_000 and (samples["weight"] == 1).all() and not samples["thinning"].any()
