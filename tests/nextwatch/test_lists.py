"""The list that a viewer is served: what the ranker knows of the towers, position bias and exploration."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import KEEP_ALL, SMALL, START, assert_same_state, clean, configured, copied, sample, shown, watch
from nextwatch import Recommender, Trainer
from nextwatch.evaluation.measures import concordance
from nextwatch.train_state import TrainState

USERS = [f"u{n}" for n in range(100)]


def pages(count, chance, items=200, size=5, seed=0):
    """A page every 5 seconds. `chance` is that of a watch, from the numbers of the user, the item and the position."""
    random = np.random.default_rng(seed)
    users, positions = random.integers(100, size=count).repeat(size), np.tile(np.arange(1, size + 1), count)
    chosen = items(random, positions) if callable(items) else random.integers(items, size=count * size)
    watched = random.random(count * size) < chance(users, chosen, positions)
    columns = {"ts": START + 5 * np.arange(count).repeat(size), "user_id": users, "item_id": chosen}
    log = pl.DataFrame(columns | {"position": positions, "watched": watched, "watch_seconds": 60.0 * watched})
    return log.with_columns(user_id=pl.format("u{}", "user_id"))


def by_taste(users, items, positions):
    return np.where(users % 4 == items % 4, 0.5, 0.03)


def trained(events, *assignments):
    trainer = Trainer(configured(*assignments), "model")
    trainer.feed(events)
    return trainer


def test_the_list_keeps_the_taste_that_the_towers_found_in_items_with_no_attributes():
    with trained(pages(6000, by_taste, items=400)) as trainer:
        lists = trainer.recommender().recommend(USERS, 10)
        trainer.feed([watch(30_000, "u0", "stray", watch_seconds=60)])
        assert len(trainer.recommender().recommend(USERS, 10).filter(item_id="stray")) <= 10
    own = pl.col("user_id").str.slice(1).cast(int) % 4 == pl.col("item_id").cast(int) % 4
    assert lists.select(own.mean()).item() > 0.9


def learned_samples(events, stride, *assignments):
    """The state after training in strides of this size, and the ranker's samples."""
    config = configured(KEEP_ALL, *SMALL, "retrieval.batch_size=32", *assignments)
    state, parts = TrainState(config), []
    state.learner.learn(state.pipeline.in_strides(clean(events, config), stride), parts.append)
    heads, _, values = (np.concatenate(column) for column in zip(*(part.impressions for part in parts), strict=True))
    return copied(state.state()), heads, values[:, state.pipeline.features.layout.tower_scores]


def test_the_towers_scores_are_from_before_they_learned_of_the_watch():
    """Watches are random, so only a leak could predict them. The towers are set to learn each one by heart."""
    events = pages(3000, lambda *_: 0.2, items=3000)
    _, heads, scores = learned_samples(events, 4096, "retrieval.embedding_rate=0.5", "retrieval.min_count=1")
    assert np.isfinite(scores).all() and scores.std(axis=0).all()
    assert [concordance(heads["watched"], score) for score in scores.T] == pytest.approx([0.5] * 3, abs=0.02)


@pytest.mark.parametrize("rule", ["retrieval.max_wait=20s", "retrieval.max_wait=1h", "memory.join=400kB"])
def test_the_towers_scores_do_not_depend_on_how_the_stream_is_cut(rule):
    events = pages(600, by_taste)
    whole, _, scores = learned_samples(events, 4096, rule)
    cut, _, others = learned_samples(events, 37, rule)
    assert np.isfinite(scores).all() and (scores == others).all()
    assert_same_state(whole, cut)


def test_training_and_serving_give_the_ranker_the_same_inputs():
    events, seen = pages(1000, by_taste), []
    last = events[-5:].with_columns(pl.col("ts") + 1, user_id=pl.lit("u7"), watched=False, watch_seconds=0.0)
    with trained(events, *SMALL) as trainer:
        trainer.feed(last[:1].select("ts", type=pl.lit("user"), user_id=pl.lit("clock")))
        served = trainer.recommender().score(last[:1])["watch_probability"].item()
        trainer.on_samples = seen.append
        trainer.feed(last[:1])
        assert trainer.ranker.predict(seen[0].shown)[0, 0] == pytest.approx(served, rel=1e-4)


def test_one_stray_watch_does_not_lift_an_item_into_everyones_list():
    """In a log of watches alone every item arrives with its first watch, which must not make arrival a good sign."""
    watches = pages(8000, by_taste, items=2000).filter("watched").select("ts", "user_id", "item_id")
    stray = watches[-1:].with_columns(item_id=pl.lit(-1, pl.Int64))
    with trained(pl.concat([watches, stray])) as trainer:
        assert len(trainer.recommender().recommend(USERS, 10).filter(item_id="-1")) <= 5


def test_an_item_is_not_credited_with_its_position():
    """All are alike, but the first hundred mostly have the top of the page, which is watched five times as often."""

    def items(random, positions):
        return random.integers(100, size=len(positions)) + 100 * (
            (positions > 1) ^ (random.random(len(positions)) < 0.1)
        )

    def advantage(events):
        state = Trainer(configured(*SMALL), f"model-{events.width}")
        with state as trainer:
            trainer.feed(events)
            pairs = pl.DataFrame({"user_id": USERS}).join(pl.DataFrame({"item_id": range(200)}), how="cross")
            scored = trainer.recommender().score(pairs)
            recent = trainer.recommender().score(events[-5000:])["watch_probability"].mean()
        assert recent == pytest.approx(events["watched"].mean(), rel=0.1)
        top, rest = (scored.filter((pl.col("item_id") < 100) == side)["value"].mean() for side in (True, False))
        return top / rest

    events = pages(12_000, lambda users, items, positions: np.where(positions == 1, 0.5, 0.1), items, size=2)
    assert advantage(events.drop("position")) > 2.5
    assert advantage(events) == pytest.approx(1, abs=0.4)


def test_a_position_that_means_something_else_costs_no_event(caplog):
    events = [shown(n, item=f"v{n}", position=position) for n, position in enumerate(["top", "1", "-3", "1e99"])]
    assert sample(events).counts["accepted"] == 4 and "position is ignored" in caplog.text
    assert sample(events, "map.position=position").counts["rejected"] == 2
    assert sample(events, "map.position='NULL'").counts["accepted"] == 4
    own = sample(events, KEEP_ALL, "features.position={kind='category', owner='context'}")
    assert own.samples["position"].to_list() == ["top", "1", "-3", "1e99"]


@pytest.fixture(scope="module")
def with_uploads(tmp_path_factory):
    """A model of a thousand well-known items, and of twenty that have never been shown.

    Tastes are mild. Where known items are several times as good as an average one, to explore does not pay.
    """
    events = pages(8000, lambda users, items, positions: np.where(users % 4 == items % 4, 0.2, 0.1), items=1000)
    folder = tmp_path_factory.mktemp("model")
    uploads = pl.DataFrame({"item_id": range(1000, 1020)})
    with Trainer(configured(*SMALL), folder) as trainer:
        trainer.feed(events)
        trainer.feed(uploads.with_columns(type=pl.lit("item"), ts=events["ts"].max(), channel=pl.lit("new")))
    return folder


def test_new_items_get_onto_some_pages_but_do_not_take_them_over(with_uploads):
    lists = Recommender.open(with_uploads).recommend(USERS, 10)
    new = lists.filter(pl.col("item_id").cast(int) >= 1000)
    greedy = Recommender.open(with_uploads).recommend(USERS, 10, explore=False)
    assert (greedy["item_id"].cast(int) >= 1000).sum() < len(new) <= 500
    assert new["item_id"].n_unique() == 20 and new["item_id"].unique_counts().max() < 50
    assert lists["value"].mean() > 0.85 * greedy["value"].mean()
    for page in lists.partition_by("user_id"):
        assert page["item_id"].n_unique() == 10 and page["value"].is_sorted(descending=True)


def test_the_same_version_and_request_give_the_same_list(with_uploads):
    first, second = Recommender.open(with_uploads), Recommender.open(with_uploads)
    lists = first.recommend(USERS, 10)
    assert_frame_equal(lists, first.recommend(USERS, 10), check_exact=True)
    assert_frame_equal(lists.filter(user_id="u90"), second.recommend(["u90"], 10), rel_tol=1e-3)


def test_without_exploration_the_list_is_the_best_of_what_is_retrieved(with_uploads):
    reader = Recommender.open(with_uploads)
    best = reader.score(reader.retrieve(["u3"])).sort("value", descending=True)["item_id"][:10].to_list()
    assert reader.recommend(["u3"], 10, explore=False)["item_id"].to_list() == best
    turned_off = Recommender.open(with_uploads, configured("serving.exploration=0"))
    assert turned_off.recommend(["u3"], 10)["item_id"].to_list() == best


def test_exploration_keeps_to_what_a_request_allows(with_uploads):
    reader, new = Recommender.open(with_uploads), {str(item) for item in range(1000, 1020)}
    assert not new & set(reader.recommend(USERS, 10, exclude=new)["item_id"])
    assert sorted(reader.recommend(["u1"], 50, only={"channel": "new"})["item_id"]) == sorted(new)
    everything = reader.recommend(["u1"], 2000)["item_id"]
    assert everything.is_unique().all() and not set(everything) & set(reader.history("u1"))
    assert reader.recommend([]).is_empty()


def test_a_withdrawn_item_is_not_explored():
    events = pages(300, by_taste, items=20)
    withdrawals = events.select("item_id", ts=pl.max("ts"), type=pl.lit("item"), available=False).unique()
    with trained(events, *SMALL) as trainer:
        trainer.feed(withdrawals.filter(pl.col("item_id") > 0))
        assert trainer.recommender().recommend(["new"])["item_id"].to_list() == ["0"]
        trainer.feed(withdrawals.filter(item_id=0))
        assert trainer.recommender().recommend(["new"]).is_empty()
