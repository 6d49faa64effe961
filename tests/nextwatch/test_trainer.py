import random

import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from harness.helpers import FEW_STEPS, assert_same_state, configured, event, shown, simulated, watch
from nextwatch import Config, ConfigError, InputError, NextwatchError, Recommender, Trainer


@pytest.fixture(scope="module")
def events():
    return simulated(20_000)


@pytest.fixture
def trainer(events):
    with Trainer(configured(*FEW_STEPS), "model") as trained:
        trained.feed(events)
        yield trained


def test_the_weights_do_not_depend_on_chunks_restarts_or_being_asked(events, trainer):
    cuts = [0, *sorted(random.Random(0).sample(range(len(events)), 24)), len(events)]
    for first in range(0, 25, 5):
        with Trainer(configured(*FEW_STEPS), "pieces") as pieces:
            for n in range(first, first + 5):
                pieces.feed(events[cuts[n] : cuts[n + 1]])
                pieces.recommender().recommend(["u1"])
    assert_same_state(pieces.train_state.state(), trainer.train_state.state())


def test_the_seed_changes_the_weights(events, trainer):
    with Trainer(configured(*FEW_STEPS, "seed=1"), "other") as other:
        other.feed(events)
    assert not other.towers.network.flat.equal(trainer.towers.network.flat)


def test_ten_watches_give_recommendations_in_retrieval_order():
    with Trainer(Config(), "model") as trainer:
        trainer.feed([watch(n, f"u{n}", item) for n, item in enumerate("aaaaabbbcc")])
        found = trainer.recommender().recommend(["stranger", "u0"], 5)
    assert found.select("user_id", "item_id").rows() == [("stranger", item) for item in "abc"] + [
        ("u0", "b"),
        ("u0", "c"),
    ]
    assert found["expected_watch_seconds"].is_null().all()


def test_an_empty_model_recommends_nothing():
    with Trainer(Config(), "model") as trainer:
        trainer.feed(pl.DataFrame())
    assert Recommender.open("model").recommend(["u"]).shape == (0, 6)


def test_a_quiet_site_learns_before_a_batch_is_full():
    with Trainer(Config(), "model") as trainer:
        trainer.feed([shown(200 * n, item=f"i{n % 3}", watched=n % 2 == 0) for n in range(12)])
        assert min(trainer.status()["steps"].values()) > 0


def test_another_process_gets_the_same_answers_and_catches_up(events, trainer):
    trainer.publish()
    reader, users = Recommender.open("model"), ["u1", "u2", "nobody"]
    assert_frame_equal(reader.recommend(users), trainer.recommender().recommend(users))
    assert not reader.refresh()
    best = reader.recommend(["u1"])["item_id"][0]
    trainer.feed([watch(0, "u1", best) | {"ts": events["ts"].max()}])
    trainer.publish()
    assert reader.recommend(["u1"])["item_id"][0] == best
    assert reader.refresh() and best not in reader.recommend(["u1"])["item_id"]
    assert best in reader.retrieve(["u1"], 100, include_watched=True)["item_id"]


def test_results_are_best_first_and_score_keeps_its_order(trainer):
    recommender = trainer.recommender()
    for _, found in recommender.retrieve(["u1", "u2"], 30).group_by("user_id"):
        assert len(found) == 30 and found["score"].is_sorted(descending=True)
    best = recommender.recommend(["u1"], 10, context={"scene": "home"})
    assert best["expected_watch_seconds"].is_sorted(descending=True)
    scored = recommender.score(best.select("user_id", "item_id", scene=pl.lit("home")).reverse())
    assert scored["expected_watch_seconds"].to_list() == pytest.approx(
        best["expected_watch_seconds"].to_list()[::-1], rel=1e-4
    )


def test_filters_and_withdrawals_leave_k_eligible_items(events, trainer):
    recommender, now = trainer.recommender(), {"ts": events["ts"].max()}
    swedish = set(events.filter(language="sv")["item_id"])
    first, second, third = recommender.recommend(["new"], 3, only={"language": ["sv"]})["item_id"]
    trainer.feed([event("item", 0, None, first, available=False) | now])
    found = recommender.recommend(["new"], 1000, only={"language": "sv"}, exclude=[second])
    assert set(found["item_id"]) == swedish - {first, second} and third in swedish
    trainer.feed([event("item", 0, None, first, available=True) | now])
    assert first in recommender.recommend(["new"], 1000)["item_id"]


@pytest.mark.quality
def test_the_model_learns_the_simulators_ground_truth():
    from nextwatch.simulation.site import TOPICS, Site

    site = Site(500, 300)
    with Trainer(Config(), "model") as trainer:
        for events in site.events(100_000):
            trainer.feed(events)
    active = site.activity.argsort()[-100:]
    found = Recommender.open("model").recommend(site.user_ids[active], 5)
    tastes = [TOPICS[site.taste[int(user[1:])]] for user in found["user_id"]]
    assert found["item_id"].str.starts_with(pl.Series(tastes)).mean() > 0.6  # By chance it would be 1/8.


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda r: r.recommend(["u"], 0), "k must be from 1"),
        (lambda r: r.recommend([None]), "not a valid user_id"),
        (lambda r: r.recommend(["u"], only={"colour": "red"}), "'colour' is none of"),
        (lambda r: r.recommend(["u"], context={"age": "old"}), "'old' is not a number"),
        (lambda r: r.score({"user_id": ["u"]}), "no column item_id"),
    ],
)
def test_a_wrong_request_is_explained(ask, words):
    with Trainer(Config(), "model") as trainer, pytest.raises(InputError, match=words):
        ask(trainer.recommender())


def test_feeding_what_is_nearly_all_too_late_raises_with_the_reason(events, trainer):
    with pytest.raises(InputError, match="too late"):
        for _ in range(100):
            trainer.feed(events[:10_000].with_columns(pl.col("ts") - pl.duration(days=1)))


def test_a_restart_does_not_make_a_stale_batch_count_for_more(events, trainer):
    trainer.close()
    with Trainer(configured(*FEW_STEPS), "model") as reopened:
        reopened.feed(events[:2000].filter(type="impression").with_columns(pl.col("ts") - pl.duration(days=1)))
        assert reopened.counts()["too_late"] > 1000


def test_a_closed_trainer_refuses_events(trainer):
    trainer.close()
    with pytest.raises(NextwatchError, match="closed"):
        trainer.feed([watch(0)])


def test_settings_come_from_arguments_then_the_file_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTWATCH_JOIN__PAUSE", "1m")
    monkeypatch.setenv("NEXTWATCH_JOIN__WINDOW", "1m")
    (tmp_path / "my.toml").write_text('\ufeff[join]\nwindow = "2m"\nhorizon = "2m"')
    assert Config.load("my.toml", ["join.horizon=1h30m"]).join.model_dump(include={"pause", "window", "horizon"}) == {
        "pause": 60,
        "window": 120,
        "horizon": 5400,
    }
    with pytest.raises(ConfigError, match=r"join\.windw: there is no such setting"):
        Config(join={"windw": 1})


def test_a_catalogue_that_has_to_drop_items_raises_an_alert():
    with Trainer(configured(*FEW_STEPS, "memory.items=40kB"), "model") as trainer:
        trainer.feed([watch(0)])
        assert not trainer.status()["alerts"]
        trainer.feed([watch(1, item=f"new-{n}") for n in range(100)])
        assert list(trainer.status()["alerts"]) == ["items_full"]


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(ConfigError, match="there is no cuda:99"):
        Trainer(configured("device=cuda:99"), "model")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_learns_what_the_cpu_does_and_a_server_needs_none():
    pairs, found = {"user_id": ["u1", "u2"], "item_id": ["jazz-2", "jazz-10"]}, []
    for device in ("cpu", "cuda"):
        for part in simulated(4000).iter_slices(2000):
            with Trainer(configured(*FEW_STEPS, f"device={device}"), device) as trainer:
                trainer.feed(part)
        found.append(Recommender.open(device).score(pairs)["watch_probability"].to_list())
    assert found[1] == pytest.approx(found[0], rel=0.05)
