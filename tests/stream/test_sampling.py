import functools

import numpy as np
import polars as pl
import pytest

from harness.helpers import KEEP_ALL, START, clean, configured, event, sample, shown, time_passes, watch
from nextwatch.stream.features import popularity
from nextwatch.stream.pipeline import Pipeline

SIZE = 200_000


@functools.cache
def traffic(first_rate=0.05, last_rate=0.05):
    dice = np.random.default_rng(0)
    watched = dice.random(SIZE) < np.geomspace(first_rate, last_rate, SIZE)
    return pl.DataFrame(
        {
            "ts": START * 1000 + 100 * np.arange(SIZE),
            "user_id": (4000 * dice.random(SIZE) ** 1.5).astype(int),
            "item_id": dice.integers(500, size=SIZE),
            "watched": watched,
            "watch_seconds": watched * dice.integers(1, 100, SIZE),
        }
    )


@pytest.mark.parametrize(
    "rules",
    [
        ["negative_ratio=3"],
        ["negative_ratio=inf", "user_negative_ratio=4"],
        ["negative_ratio=inf", "idle_user_keep=0.2"],
        ["negative_ratio=3", "user_negative_ratio=6", "idle_user_keep=0.5"],
    ],
)
def test_weights_undo_the_sampling(rules):
    samples = sample(traffic(), *(f"sampling.{rule}" for rule in rules)).samples
    assert len(samples) < 0.85 * SIZE
    assert samples["weight"].sum() == pytest.approx(SIZE, rel=0.02)
    assert (samples["weight"] * samples["watch_seconds"]).sum() == traffic()["watch_seconds"].sum()


def test_the_negative_ratio_follows_a_drifting_watch_rate():
    samples = sample(traffic(0.2, 0.02), "sampling.negative_ratio=2").samples
    for _, part in samples.group_by(pl.col("ts").dt.epoch("s").sub(START) // 5000):
        assert (~part["watched"]).sum() / part["watched"].sum() == pytest.approx(2, rel=0.15)


def test_user_negative_ratio_bounds_the_negatives_of_users_who_watch():
    samples = sample(traffic(), KEEP_ALL, "sampling.user_negative_ratio=3", "sampling.idle_user_keep=0").samples
    assert 1.5 < (~samples["watched"]).sum() / samples["watched"].sum() <= 3


def test_idle_user_keep_is_the_chance_for_a_user_who_never_watched():
    samples = sample(traffic().with_columns(watched=False), KEEP_ALL, "sampling.idle_user_keep=0.1").samples
    assert samples["weight"].unique().to_list() == [10]
    assert len(samples) == pytest.approx(SIZE / 10, rel=0.03)


def test_negatives_may_be_limited_to_users_who_watched():
    events = [shown(0, "idle"), shown(1, "keen"), shown(2, "keen", "b"), watch(3, "keen", "b")]
    assert sample(events, KEEP_ALL, "sampling.watching_users_only=true").samples["user_id"].to_list() == ["keen"] * 2


def watch_samples(events, *rules):
    config = configured(*rules)
    return Pipeline(config, print).process(clean(events, config)).watches.head


def test_the_cap_on_a_user_holds_in_both_models_and_opens_again():
    events = [shown(at, item=f"i{at}", watched=True) for at in range(200)]
    rules = "sampling.max_per_user=7", "sampling.user_window=100"
    assert len(sample(events, *rules).samples) == len(watch_samples(events, *rules)) == 14


def test_only_a_bot_is_damped_by_default():
    bot = traffic()[:20000].with_columns(
        pl.col("ts") + 1, user_id=pl.lit(-1, pl.Int64), item_id=pl.lit(7, pl.Int64), watched=True
    )
    events = pl.concat([traffic()[:20000], bot]).sort("ts")
    samples = sample(events, KEEP_ALL).samples
    assert samples.filter(pl.col("user_id") != "-1")["emphasis"].unique().to_list() == [1]
    assert samples.filter(user_id="-1")["emphasis"].sum() < 600
    assert samples["weight"].unique().to_list() == [1]
    assert watch_samples(events)["emphasis"].sum() < traffic()[:20000]["watched"].sum() + 600


WEIGHTS = "sampling.scene_weights={home=2.0}", "sampling.action_weights={order=5.0, like=3.0}"


@pytest.mark.parametrize(
    "events",
    [
        [shown(0, scene="home", watched=True, watch_seconds=9, actions=["like", "order"])],
        [shown(0, scene="home"), watch(9, watch_seconds=9), event("action", 10, action="order")],
        [shown(0, scene="home"), event("action", 5, action="order"), watch(9, watch_seconds=9)],
        [
            shown(0, scene="home"),
            watch(9, watch_seconds=9),
            *time_passes(10, 500),
            event("action", 501, action="order"),
        ],
    ],
    ids=["column", "event", "before the watch", "after the window"],
)
def test_scenes_and_actions_give_emphasis_in_both_models_and_leave_the_weight(events):
    samples = sample(events, *WEIGHTS).samples
    assert samples.select("emphasis", "weight").row(-1) == (10, 1)
    assert samples["watch_seconds"].sum() == 9
    assert watch_samples(events, *WEIGHTS)["emphasis"].sum() == 10


@pytest.mark.parametrize("weight", [0, 0.25])
@pytest.mark.parametrize("acted_at", [5, 10, 501])
def test_an_action_weight_below_one_counts_whenever_the_action_came(weight, acted_at):
    events = [shown(0), watch(9, watch_seconds=9), event("action", acted_at, action="skip"), *time_passes(10, 500)]
    events, rule = sorted(events, key=lambda sent: sent["ts"]), f"sampling.action_weights={{skip={weight}}}"
    assert sample(events, rule).samples["emphasis"][-1] == weight == watch_samples(events, rule)["emphasis"].sum()
    config = configured(rule)
    pipeline = Pipeline(config, print)
    pipeline.process(clean(events, config))
    activity = pipeline.features.catalogue.table["activity"]["counts"][0]
    assert activity[0, popularity.WATCHED] == pytest.approx(weight, abs=0.001)


def test_a_late_row_inherits_the_weight_of_its_sample():
    rows = traffic()[:30000].with_columns(request_id=pl.int_range(pl.len()))
    impressions = rows.drop("watched", "watch_seconds").with_columns(type=pl.lit("impression"))
    watches = (
        rows.filter("watched")
        .drop("watched")
        .with_columns(pl.col("ts") + pl.col("item_id") % 2 * 400_000, type=pl.lit("watch"))
    )
    samples = sample(
        pl.concat([impressions, watches], how="diagonal").sort("ts", maintain_order=True), "sampling.negative_ratio=10"
    ).samples
    late = samples.filter("late").join(samples.filter(~pl.col("late")), on="request_id")
    assert len(late) == samples["late"].sum() > 100
    assert (late["weight"] == late["weight_right"]).all() and late["weight"].mean() > 2
    assert (samples["weight"] * samples["watch_seconds"]).sum() == pytest.approx(rows["watch_seconds"].sum(), rel=0.08)
