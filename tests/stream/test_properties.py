import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import KEEP_ALL, event, sample, shown, simulated, watch
from nextwatch.stream.join.disk import segments
from nextwatch.stream.join.disk.folder import SegmentFolder
from tests.stream import reference

WINDOW, LATENESS, PAUSE, HISTORY, LENGTH = 100, 1100, 30, 5, 2500
RULES = (
    KEEP_ALL,
    f"join.window={WINDOW}",
    "join.horizon=1000",
    f"join.lateness={LATENESS}",
    f"join.pause={PAUSE}",
    f"history={HISTORY}",
)


@pytest.fixture(autouse=True)
def small_segments(monkeypatch, tmp_path):
    """They lie in one folder, so that a pipeline that is restarted finds them."""
    monkeypatch.setattr(SegmentFolder, "path", tmp_path / "segments")
    monkeypatch.setattr(segments, "_MIN_ROWS", 16)


def random_stream(dice, request_ids):
    """With request ids, anything may come early, late, too late or twice. Without, only twice."""
    timed = [(event("item", 0, None, f"i{n}", channel=f"c{n % 3}"), 0) for n in range(8)]
    timed += [(event("user", at, f"steady{at % 15}", None), 0) for at in range(0, LENGTH + 2000, 3)]
    free_seconds = list(range(1, LENGTH + 400))  # Two watches of one instant have no defined order in a history.

    def deliver(sent, may_be_lost=False):
        delays = [0, 0, 0, dice.randrange(20), dice.randrange(300), 1500 * may_be_lost] if request_ids else [0]
        delay = dice.choice(delays)
        timed.append((sent, delay))
        if dice.random() < 0.15:
            timed.append((sent, delay + dice.choice([0, 3, 200, 1500])))

    for page in range(120):
        user, at = f"u{dice.randrange(8)}", dice.randrange(1, LENGTH)
        for item in dice.sample(range(8), dice.randint(1, 3)):
            keys = {"user": user, "item": f"i{item}"} | ({"request_id": f"r{page}"} if request_ids else {})
            deliver(shown(at, **keys))
            for after in sorted(dice.sample(range(1, 250), dice.choice([0, 0, 1, 1, 3]))):
                if at + after in free_seconds:
                    free_seconds.remove(at + after)
                    seconds = after if request_ids else dice.randint(1, 99)
                    report = watch(at + after, **keys, watch_seconds=seconds)
                    deliver(report | {"ts": report["ts"] - 10}, may_be_lost=True)
    events = [sent for sent, _ in sorted(timed, key=lambda pair: pair[0]["ts"] + 1000 * pair[1])]
    return events if request_ids else _without_ambiguous_watches(events)


def _without_ambiguous_watches(events):
    """A watch dated just before an impression of its item may belong to either, depending on which arrives first."""
    times = [(e["user_id"], e["item_id"], e["ts"]) for e in events if e["type"] == "impression"]
    return [
        e
        for e in events
        if e["type"] != "watch"
        or not any((user, item) == (e["user_id"], e["item_id"]) and 0 < ts - e["ts"] < 6000 for user, item, ts in times)
    ]


@pytest.mark.parametrize("request_ids", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_the_pipeline_agrees_with_the_reference_however_it_is_chunked_and_restarted(seed, request_ids):
    dice = random.Random(seed)
    events = random_stream(dice, request_ids)
    cuts = dice.sample(range(len(events)), dice.choice([0, 5, 60]))
    samples, counts, letters = sample(events, *RULES, *["memory.join=50kB"] * (seed % 2), cuts=cuts, restarts=cuts[::4])
    fates, rows = reference.join(events, WINDOW * 1000, LATENESS * 1000, PAUSE * 1000, HISTORY)

    assert {fate: counts[fate] for fate in ("accepted", "duplicate", "too_late")} == dict(fates)
    assert len(letters) == fates["too_late"]
    identity = ["ts", "user_id", "item_id", "request_id"]
    found = samples.with_columns(
        pl.col("seconds_since_channel_watch").round(),
        ever_watched=pl.col("watched").sum().over(identity),
        all_seconds=pl.col("watch_seconds").sum().over(identity),
    ).with_columns(pl.col("ts").dt.epoch("ms"))
    assert samples["late"].any()
    assert found.filter(~pl.col("late")).select(*rows[0]).to_dicts() == rows


@pytest.mark.parametrize("seed", range(4))
def test_chunks_and_restarts_change_no_sample_with_every_sampler_on_and_memory_short(seed):
    dice, events = random.Random(seed), simulated(6000, users=300, items=150, seed=seed)
    rules = [
        *("sampling.negative_ratio=2", "sampling.user_negative_ratio=3", "sampling.idle_user_keep=0.3"),
        *("sampling.max_per_user=50", "sampling.scene_weights={home=2.0}", "sampling.action_weights={like=3.0}"),
        *(["memory.join=60000", "join.disk=500kB", "memory.users=200000", "memory.items=40000"] if seed % 2 else []),
    ]
    cuts = dice.sample(range(len(events)), 80)
    whole, pieces = sample(events, *rules), sample(events, *rules, cuts=cuts, restarts=cuts[::5])
    assert len(whole.samples) > 1000
    assert_frame_equal(whole.samples, pieces.samples, check_exact=True)
    assert whole.counts == pieces.counts
