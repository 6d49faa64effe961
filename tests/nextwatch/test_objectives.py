"""Actions: as objectives of the ranker, and as a way to hide an item."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import KEEP_ALL, SMALL, START, clean, configured, event, shown, time_passes, watch
from nextwatch import ConfigError, InputError, Recommender, Trainer
from nextwatch.evaluation.measures import concordance
from nextwatch.stream.features.users import MAX_HIDDEN
from nextwatch.stream.pipeline import Pipeline

LIKE, REPORT = "objectives.like=30", "objectives.report=-300"


def traffic(count, delay=10, start=0):
    """An impression a second. Odd items are liked, often without a watch, and even ones are watched twice as long."""
    random = np.random.default_rng(start)
    items = random.integers(40, size=count)
    impressions = pl.DataFrame(
        {"ts": START + start + np.arange(count), "user_id": random.integers(500, size=count), "item_id": items}
    ).with_columns(request_id="ts", type=pl.lit("impression"))

    def outcome(chance, kind, after, **fields):
        rows = impressions.with_columns(**fields).filter(random.random(count) < chance)
        return rows.with_columns(pl.col("ts") + after, type=pl.lit(kind))

    watches = outcome(0.05, "watch", 5, watch_seconds=100 - 50 * (pl.col("item_id") % 2))
    likes = outcome(np.where(items % 2, 0.2, 0.02), "action", delay, action=pl.lit("like"))
    reports = outcome(np.where(items < 4, 0.2, 0.002), "action", delay, action=pl.lit("report"))
    events = pl.concat([impressions, watches, likes, reports], how="diagonal").sort("ts", maintain_order=True)
    return events.filter(pl.col("ts") < START + start + count)


def predictions(reader, **options):
    pairs = pl.DataFrame({"user_id": range(100)}).join(pl.DataFrame({"item_id": range(40)}), how="cross")
    return reader.score(pairs, **options).with_columns(odd=pl.col("item_id") % 2 == 1)


@pytest.mark.parametrize(("delay", "ratio"), [(10, 8), (600, 8), (600, 4)])
def test_each_action_gets_a_calibrated_probability_however_late_and_however_sampled(delay, ratio):
    with Trainer(configured(*SMALL, LIKE, REPORT, f"sampling.negative_ratio={ratio}"), "model") as trainer:
        moments = []
        for part in (events := traffic(60_000, delay)).iter_slices(len(events) // 12 + 1):
            trainer.feed(part)
            moments.append(last := predictions(trainer.recommender()))
    found = pl.concat(moments[6:])  # Calibration has a short memory, so one moment alone is off by up to a tenth.
    assert found["like_probability"].mean() == pytest.approx(0.11, rel=0.1)
    assert found.filter("odd")["like_probability"].mean() == pytest.approx(0.2, rel=0.2)
    assert found["report_probability"].mean() == pytest.approx(0.0218, rel=0.2)
    assert concordance((last["item_id"] < 4).to_numpy(), last["report_probability"].to_numpy()) > 0.98
    assert found["watch_probability"].mean() == pytest.approx(0.05, rel=0.1)


def test_the_list_is_ordered_by_the_value_of_all_outcomes_and_a_call_can_weigh_them_anew():
    with Trainer(configured(*SMALL, LIKE, REPORT), "model") as trainer:
        trainer.feed(traffic(40_000))
    reader = Recommender.open("model")
    found = reader.recommend(["new"], 40)
    value = found["expected_watch_seconds"] + 30 * found["like_probability"] - 300 * found["report_probability"]
    assert found["value"].to_list() == pytest.approx(sorted(value, reverse=True), abs=1e-3)
    assert set(found["item_id"][-4:]) == {"0", "1", "2", "3"}

    def odd_share(**objectives):
        return (reader.recommend(["new"], 10, objectives=objectives)["item_id"].cast(int) % 2).mean()

    assert odd_share(like=100) == 1 and odd_share(like=0, report=0) <= 0.2
    chances = predictions(reader, objectives={"watch": 1, "watch_seconds": 0, "like": 0, "report": 0})
    assert chances["value"].equals(chances["watch_probability"])
    for objectives, complaint in [({"share": 1}, "only watch, watch_seconds, like, report"), ({"like": "x"}, "number")]:
        with pytest.raises(InputError, match=complaint):
            reader.recommend(["new"], objectives=objectives)


@pytest.mark.parametrize("objectives", [{"like": float("nan")}, {" like": 1}, {f"a{n}": 1 for n in range(33)}])
def test_objectives_that_cannot_work_are_refused(objectives):
    with pytest.raises(ConfigError, match=r"^objectives"):
        configured().load(objectives=objectives)


def test_an_objective_can_be_added_to_a_stored_model_and_taken_out_again():
    """`like` sorts before `report`, so what is stored of reports has to move."""
    with Trainer(configured(*SMALL, REPORT), "model") as trainer:
        trainer.feed(traffic(20_000))
        before = predictions(trainer.recommender())
        acted = trainer.pipeline.state()["join.entries.head"]["acted"].copy()
    with Trainer(configured(*SMALL, REPORT, LIKE), "model") as trainer:
        assert_frame_equal(predictions(trainer.recommender())[before.columns], before, rel_tol=1e-3, abs_tol=1e-3)
        assert acted.any() and (trainer.pipeline.state()["join.entries.head"]["acted"] == 2 * acted).all()
        trainer.feed(traffic(20_000, start=20_000))
        after = predictions(trainer.recommender())
    assert after["like_probability"].mean() == pytest.approx(0.11, rel=0.15)
    assert concordance(after["odd"].to_numpy(), after["like_probability"].to_numpy()) > 0.95
    with pytest.raises(ConfigError, match=r"this model has objectives\.report"):
        Trainer(configured(*SMALL, LIKE), "model")
    with Trainer(configured(*SMALL, LIKE, "drop_features=['report']"), "model") as trainer:
        assert "report_probability" not in predictions(trainer.recommender()).columns
        trainer.feed(traffic(2000, start=40_000))


def action(seconds, name, item="a", **fields):
    return event("action", seconds, item=item, action=name, **fields)


def test_an_action_is_learned_once_whenever_it_comes():
    config = configured(KEEP_ALL, LIKE, REPORT)
    events = [
        action(0, "like", "early"),
        *(shown(1, item=item) for item in ("early", "prompt", "late", "twice", "other")),
        shown(1, item="own", actions=["report", "like"]),
        *(action(50, name, item) for name, item in [("like", "prompt"), ("like", "twice"), ("share", "other")]),
        *time_passes(60, 900),
        *(action(900, name, item) for name, item in [("report", "late"), ("like", "twice")]),
    ]
    head = Pipeline(config, pytest.fail).process(clean(events, config)).impressions.head
    assert head[["acted", "earlier_acted", "late"]].tolist() == [
        *((bits, 0, False) for bits in (1, 1, 0, 1, 0, 3)),
        (2, 0, True),
    ]


WATCHED = [shown(0), watch(5, watch_seconds=5)]


@pytest.mark.parametrize(
    "events",
    [
        [*WATCHED, action(9, "dislike")],
        [shown(0), action(3, "not_interested"), watch(5, watch_seconds=5)],
        [watch(5, actions=["hide"])],
        [*WATCHED, shown(0, actions=["dislike"])],
        [*WATCHED, *time_passes(10, 900), action(900, "report"), action(901, "dislike")],
    ],
)
def test_a_hidden_item_is_gone_from_the_next_version_and_its_watch_is_no_liking(events):
    emphasis = []
    with Trainer(configured(*SMALL), "model") as trainer:
        trainer.feed([watch(0, "other", item) for item in "abc"])
        trainer.publish()
        reader = Recommender.open("model")
        trainer.on_samples = lambda samples: emphasis.extend(samples.watches.head["emphasis"])
        trainer.feed(events)
        trainer.publish()
        assert reader.refresh() and sum(emphasis) == 0
    for source in (reader, Recommender.open("model")):
        assert source.history("u") == []
        for options in ({}, {"include_watched": True}, {"history": []}):
            assert sorted(source.recommend(["u"], **options)["item_id"]) == ["b", "c"]
            assert sorted(source.retrieve(["u"], **options)["item_id"]) == ["b", "c"]
        assert "a" in source.recommend(["stranger"])["item_id"]


def test_the_actions_that_hide_are_a_setting():
    with Trainer(configured(*SMALL, "serving.hide_after=['skip']"), "model") as trainer:
        trainer.feed([action(0, "dislike", "a"), action(1, "skip", "b")])
        assert trainer.recommender().recommend(["u"])["item_id"].to_list() == ["a"]


def test_items_stay_hidden_up_to_the_limit_and_until_the_user_is_forgotten():
    with Trainer(configured(*SMALL), "model") as trainer:
        trainer.feed([watch(0, "other", "free"), *(action(n / 10, "hide", f"v{n}") for n in range(MAX_HIDDEN))])
        trainer.feed([shown(1000 + n, item="free") for n in range(1000)])
    with Trainer(configured(*SMALL), "model") as trainer:
        assert trainer.recommender().recommend(["u"])["item_id"].to_list() == ["free"]
        trainer.feed([event("user", 2000, item=None, forget=True)])
        assert len(trainer.recommender().recommend(["u"])) == 10
