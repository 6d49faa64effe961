import numpy as np
import polars as pl
import pytest

from harness.helpers import SMALL, START, assert_same_state, clean, configured, event, shown, simulated, watch
from nextwatch import Trainer
from nextwatch.core.hashing import hash_text
from nextwatch.core.team import rank_of
from nextwatch.evaluation.monitor import LISTS_AT_ONCE, Monitor
from nextwatch.evaluation.served import ServedLists
from nextwatch.model import Model


def test_the_monitor_keeps_rolling_figures_and_signals_drift_only_when_quality_falls():
    dice, size = np.random.default_rng(0), 120_000
    items = dice.integers(60, size=size)
    watched = dice.random(size) < np.where((items % 2 == 0) & (np.arange(size) < 100_000), 0.7, 0.2)
    events = pl.DataFrame({"ts": START + np.arange(size), "user_id": dice.integers(10**6, size=size), "item_id": items})
    events = events.with_columns(watched=watched, watch_seconds=10 * watched)
    trainer = Trainer(configured(*SMALL), "model")
    monitor = Monitor(trainer.config, trainer.model, trainer.pipeline)
    trainer.on_samples = monitor.observe
    for number, part in enumerate(events.iter_slices(500)):
        if number == 200:
            figures = monitor.figures()
            assert monitor.alerts() == {} and figures["auc"] == pytest.approx(0.75, abs=0.02)
            assert figures["pcoc"] == pytest.approx(1, abs=0.03) and 0.4 < figures["recall"] < 0.65
        trainer.feed(part)
        trainer.recommender().retrieve(["anyone"])
    assert "auc" in monitor.alerts()["drift"]


def test_the_monitor_judges_the_served_list_and_changes_nothing_that_is_learned():
    config = configured(*SMALL, "objectives={like=30}", "publish.every=1d")
    watched, alone = Trainer(config, "watched"), Trainer(config, "alone")
    monitor = Monitor(config, watched.model, watched.pipeline)
    monitor._serving.share, watched.on_samples = np.inf, monitor.observe
    parts = list(clean(simulated(20_000, items=400), config).iter_slices(1000))
    for part in parts:
        monitor.preview(part)
        for trainer in (watched, alone):
            trainer.learn(part)
            trainer.model.indexer.refresh()
    assert_same_state(watched.train_state.state(), alone.train_state.state())
    figures = monitor.figures()
    assert figures["served_recall"] > 2 * 20 / 400 and 0 < figures["served_new_share"] < figures["served_coverage"] <= 1
    assert all(0.55 < figures[name] < 1 for name in ("auc_in_request", "ndcg_in_request", "like_auc"))
    assert len(monitor._lists.table(0)) == (len(parts) - 1) * LISTS_AT_ONCE


@pytest.fixture
def trainer():
    features = 'features={moods={kind="list", owner="user"}, volume={kind="number", owner="context"}}'
    trainer = Trainer(configured(*SMALL, features), "model")
    trainer.feed(simulated(6000))
    trainer.model.indexer.refresh()
    return trainer


def later(trainer, *events):
    """Clean events, whose times count from the trainer's clock."""
    offset = trainer.pipeline.features.now // 1000 - START * 1000
    return clean(pl.DataFrame(events).with_columns(pl.col("ts") + offset), trainer.config)


def test_a_request_gets_the_list_that_recommend_gives_and_the_watches_that_follow_it(trainer):
    lists = ServedLists(trainer.config, trainer.pipeline.features, keep=2)
    trainer.on_samples = lambda samples: lists.label(samples.outputs)
    context = {"scene": "home", "geo": "se", "moods": ["calm", "a,b"], "volume": 0.1}
    expected = trainer.recommender().recommend(["u1"], 20, context=context)["item_id"]
    pages = [shown(0, "seen"), shown(1, "oldest"), shown(2, "u1", "a", **context), shown(2, "u1", "b", **context)]
    events = later(trainer, *pages, shown(3, "u1", "c"), shown(4, "u2"), shown(5, "one too many"))
    watches = later(trainer, watch(900, "u1", "b"), watch(901, "u1", "c"), watch(902, "u2", "never shown"))
    assert lists.serve(events, 3, [trainer.model]) == 3
    trainer.learn(events)
    trainer.learn(watches)
    assert lists.table(0)["items"][0].to_list() == hash_text(expected).tolist()
    assert lists.table(0)["watched"].to_list() == [hash_text(pl.Series(["b"])).tolist(), []]


def test_a_stale_copy_serves_no_item_that_has_been_withdrawn(trainer):
    copy = Model(trainer.config, trainer.pipeline.features)
    copy.restore(trainer.model.state())
    copy.indexer.refresh()
    best = trainer.recommender().recommend(["u1"], 3)["item_id"]
    trainer.learn(later(trainer, *(event("item", 0, None, item, available=False) for item in best)))
    lists = ServedLists(trainer.config, trainer.pipeline.features, keep=1)
    lists.serve(later(trainer, shown(1, "u1")), 1, [copy])
    assert len(items := lists.table(0)["items"][0]) == 20 and not set(items) & set(hash_text(best).tolist())


def test_among_several_ranks_only_the_leaders_users_are_served(trainer):
    lists = ServedLists(trainer.config, trainer.pipeline.features, keep=9, ranks=3)
    assert lists.serve(later(trainer, *(shown(1, f"u{n}") for n in range(50))), 9, [trainer.model]) == 9
    assert not rank_of(lists.table(0)["user"].to_numpy(), 3).any()
