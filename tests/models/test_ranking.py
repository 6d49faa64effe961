import numpy as np
import polars as pl
import pytest

from benchmarks import films
from harness.helpers import SMALL, START, clean, configured, event, shown, simulated, time_passes, watch
from nextwatch import Trainer
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.requests import RequestReader
from nextwatch.stream.pipeline import Pipeline

QUICK = (*SMALL, "retrieval.batch_size=1024", "retrieval.rehearsal=0", "ranker.batch_size=512", "ranker.rehearsal=0.5")


def traffic(rate, size, late=1 / 3, seed=0):
    """Two impressions a second. Users and items differ, times are heavy-tailed, and some watches come late."""
    dice = np.random.default_rng(seed)
    users, items = dice.integers(3000, size=size), dice.integers(50, size=size)
    watched = dice.random(size) < rate * (0.75 + users % 2 / 2) * (0.75 + items % 2 / 2)
    impressions = pl.DataFrame(
        {
            "ts": START + np.arange(size) / 2,
            "user_id": users,
            "item_id": items,
            "request_id": np.arange(size),
            "scene": np.where(items % 2, "home", "next"),
            "true_watched": watched,
            "true_seconds": watched * dice.lognormal(2 + items % 3 / 2, 1.0),
        }
    )
    delays = np.where(dice.random(watched.sum()) < late, 900, 10)
    watches = impressions.filter("true_watched").with_columns(pl.col("ts") + delays, watch_seconds="true_seconds")
    kinds = impressions.with_columns(type=pl.lit("impression")), watches.with_columns(type=pl.lit("watch"))
    return pl.concat(kinds, how="diagonal").sort("ts")


def pcoc(events, *rules):
    """Predicted over true watches and watch time in the last two thirds, each predicted before it is learned."""
    trainer, scored = Trainer(configured(*QUICK, *rules), "model"), []
    for number, part in enumerate(events.iter_slices(len(events) // 30)):
        if number >= 10:
            scored.append(trainer.recommender().score(part.filter(type="impression")))
        trainer.feed(part)
    total = (
        pl.concat(scored)
        .select("watch_probability", "true_watched", "expected_watch_seconds", "true_seconds")
        .sum()
        .row(0)
    )
    return total[0] / total[1], total[2] / total[3]


@pytest.mark.parametrize(("rate", "size"), [(0.02, 900_000), (0.15, 200_000), (0.6, 100_000)])
def test_predictions_are_calibrated_at_any_watch_rate(rate, size):
    assert pcoc(traffic(rate, size)) == pytest.approx((1, 1), abs=0.03)


@pytest.mark.parametrize(
    "rule",
    [
        "negative_ratio=1",
        "user_negative_ratio=1",
        "idle_user_keep=0.1",
        "watching_users_only=true",
        "max_per_user=20",
        "scene_weights={home=5.0}",
        "action_weights={like=5.0}",
    ],
)
def test_predictions_are_calibrated_under_every_sampler(rule):
    events = traffic(0.2, 200_000).with_columns(action=pl.when(pl.col("watch_seconds") > 20).then(pl.lit("like")))
    assert pcoc(events, f"sampling.{rule}") == pytest.approx((1, 1), abs=0.03)


def test_a_young_model_tells_films_from_clips_though_no_event_gives_a_duration():
    with Trainer(configured(*QUICK), "model") as trainer:
        assert films.pcoc(trainer, 100_000, 48, 0, with_durations=False) == pytest.approx((1, 1), abs=0.1)


def test_a_young_model_on_a_fast_stream_is_not_misled_by_watches_that_are_reported_when_they_end():
    dice, size = np.random.default_rng(0), 250_000
    durations, rates = dice.uniform(30, 600, 300), dice.uniform(0.1, 0.4, 300)
    ts, items = np.sort(dice.uniform(0, 1500, size)), dice.integers(300, size=size)
    columns = {"ts": START + ts, "user_id": dice.integers(size // 8, size=size), "item_id": items}
    impressions = pl.DataFrame(columns | {"duration_seconds": durations[items]}).with_columns(type=pl.lit("impression"))
    seconds = durations[items] * dice.uniform(0.5, 1, size)
    watches = impressions.with_columns(pl.col("ts") + seconds, type=pl.lit("watch"), watch_seconds=seconds)
    events = pl.concat([impressions, watches.filter(dice.random(size) < rates[items])], how="diagonal").sort("ts")
    with Trainer(configured(*QUICK), "model") as trainer:
        trainer.feed(events.filter(pl.col("ts") < START + 1500))
        scored = trainer.recommender().score({"user_id": range(300), "item_id": range(300)})
    predicted, true = scored["expected_watch_seconds"].to_numpy(), rates * durations * 0.75
    assert np.corrcoef(predicted, true)[0, 1] > 0.9 and predicted.sum() == pytest.approx(true.sum(), rel=0.2)


def test_the_papers_loss_overestimates_by_one_over_the_unwatched_share():
    _, time = pcoc(traffic(0.4, 100_000, late=0), "ranker.loss=paper")
    assert time == pytest.approx(1 / 0.55, rel=0.12)


def test_the_ranker_does_not_learn_that_nobody_watches_when_watches_stop(caplog):
    events, trainer = traffic(0.3, 90_000, late=0), Trainer(configured(*QUICK), "model")
    pairs = events.filter(type="impression")[:2000]
    before, during, after = (part for part in events.iter_slices(len(events) // 3 + 1))
    trainer.feed(before)
    trainer.feed(during.filter(type="impression"))
    steps = trainer.status()["steps"]["ranker"]
    assert "no_watches" in trainer.status()["alerts"] and "the ranker is paused" in caplog.text
    # The weights stand still, but over these four hours the items age and their popularity fades.
    assert trainer.recommender().score(pairs)["watch_probability"].mean() == pytest.approx(0.3, rel=0.15)
    trainer.feed(after[:5000])
    assert trainer.status()["alerts"] == {} and trainer.status()["steps"]["ranker"] > steps
    assert trainer.status()["unheard"] == pytest.approx(30_000, rel=0.03)
    assert trainer.recommender().score(pairs)["watch_probability"].mean() == pytest.approx(0.3, rel=0.1)


def test_a_real_fall_in_the_watch_rate_does_not_pause_the_ranker():
    later = traffic(0.01, 20_000, seed=1).with_columns(pl.col("ts") + 10_000, pl.col("request_id") + 10**6)
    trainer = Trainer(configured(*QUICK), "model")
    trainer.feed(pl.concat([traffic(0.6, 20_000), later]).sort("ts"))
    assert trainer.status()["unheard"] == 0


def test_serving_computes_the_features_that_training_does():
    config = configured('features.slot={kind="number", owner="context"}', "sampling.negative_ratio=inf")
    pipeline = Pipeline(config, print)
    features, requests = pipeline.features, RequestReader(config, pipeline.features.schema)
    history = simulated(20_000, users=30)
    pipeline.process(clean(history, config))
    items, now = history["item_id"].drop_nulls().unique().sort(), history["ts"].dt.epoch("s").max() - START
    pipeline.process(clean(time_passes(now + 10, now := now + 2000), config))
    for n in range(1, 30):
        user, item, at = f"u{n}", items[n], now + 20 * n
        pipeline.process(clean([event("user", at - tick, "clock", None) for tick in (4, 3, 2, 1, 0)], config))
        pair = {"user_id": user, "item_id": item, "scene": "home", "slot": n}
        served = features.pairs(requests.pairs(decode_frame([pair])))
        bare = {"user_id": user, "item_id": item}
        asked = [features.queries(requests.pairs(decode_frame([one]))) for one in (pair, bare)]
        samples = pipeline.process(clean([shown(at) | pair, watch(at + 1) | pair], config))
        np.testing.assert_array_equal(served.keys, samples.shown.keys)
        np.testing.assert_array_equal(served.values, samples.shown.values)
        # Half the watches are learned without their context.
        query = slice(features.layout.places.profile, features.layout.places.negative)
        assert any(
            (one.keys[:, query] == samples.watches.keys[:, query]).all()
            and np.array_equal(one.values, samples.watches.values, equal_nan=True)
            for one in asked
        )
    assert np.count_nonzero(served.keys) > 20 and np.isfinite(served.values).mean() > 0.8
