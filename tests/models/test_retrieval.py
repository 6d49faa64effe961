import numpy as np
import polars as pl
import pytest
import torch

from harness import example_age
from harness.helpers import SMALL, START, configured, event, shown, time_passes, watch
from nextwatch import Trainer
from nextwatch.models.losses import sampled_softmax


def trained(events, *rules):
    trainer = Trainer(configured(*SMALL, *rules), "model")
    trainer.feed(events if isinstance(events, list) else events.with_columns(ts=START + pl.int_range(pl.len())))
    return trainer


def chances(found):
    found = found.sort(pl.col("item_id").cast(int))
    return torch.softmax(torch.tensor(found["score"].to_list()), 0).numpy()


def share_of(found, wanted):
    return found["item_id"].cast(int).is_in(list(wanted)).mean()


def test_the_correction_reweighs_each_candidate():
    scores, weights = torch.tensor([[1.0, 2.0, 0.0]]), torch.tensor([2.0, 1.0, 5.0])
    loss = sampled_softmax(scores, weights.log(), torch.tensor([0]), torch.tensor([3.0]))
    assert loss.item() == pytest.approx(-3 * np.log(2 * np.e / (2 * np.e + np.e**2 + 5)))


@pytest.mark.parametrize("prior", ["true", "false"])
def test_the_sampled_softmax_recovers_each_groups_distribution_hot_items_included(prior):
    dice, size = np.random.default_rng(0), 120_000
    tail = 1 / np.arange(1, 300)
    truth = {"se": np.r_[0.5, 0.5 * tail / tail.sum()], "us": np.r_[0.05, 0.95 * tail[::-1] / tail.sum()]}
    swedish = dice.random(size) < 0.5
    items = np.where(swedish, *(dice.choice(300, size, p=truth[geo]) for geo in truth))
    events = pl.DataFrame({"user_id": np.arange(size), "item_id": items, "geo": np.where(swedish, "se", "us")})
    recommender = trained(events, f"retrieval.popularity_prior={prior}").recommender()
    for geo, expected in truth.items():
        found = chances(recommender.retrieve(["new"], 300, context={"geo": geo}))
        hot = expected > 0.04
        assert found[hot] == pytest.approx(expected[hot], rel=0.25)
        assert np.abs(found - expected).sum() / 2 < 0.1


def test_example_age_follows_an_upload_that_spikes_and_fades():
    aged = example_age.error(example_age.predicted_shares(**example_age.PAPER))
    ageless = example_age.error(example_age.predicted_shares(**example_age.PAPER, example_age=False))
    assert aged < ageless / 2


@pytest.mark.parametrize(
    ("field", "values"),
    [("gender", ["f", "m"]), ("device", ["tv", "phone"]), ("age", [15, 60]), ("plan", ["free", "paid"])],
)
def test_the_user_tower_learns_from_each_attribute(field, values):
    dice = np.random.default_rng(0)
    groups = dice.integers(2, size=20_000)
    events = pl.DataFrame(
        {"item_id": 20 * groups + dice.integers(20, size=len(groups)), field: np.take(values, groups)}
    )
    trainer = trained(events.with_row_index("user_id"), 'features.plan={kind="category", owner="user"}')
    for group, value in enumerate(values):
        found = trainer.recommender().retrieve(["new"], 10, context={field: value})
        assert share_of(found, range(20 * group, 20 * group + 20)) == 1


def test_searches_steer_retrieval_in_chinese_too():
    dice, queries, events = np.random.default_rng(0), ["精彩足球比赛", "jazz piano"], []
    for user in range(24_000):
        group = user % 2
        events.append(event("search", 2 * user, user, None, query=queries[group]))
        events.append(event("watch", 2 * user + 1, user, 20 * group + int(dice.integers(20))))
    events += [event("search", 48_000, -1, None, query="足球"), event("search", 48_000, -2, None, query="Jazz!")]
    recommender = trained(events).recommender()
    assert share_of(recommender.retrieve([-1], 10), range(20)) == 1
    assert share_of(recommender.retrieve([-2], 10), range(20, 40)) == 1


def two_channels(size=20_000):
    dice = np.random.default_rng(0)
    users = dice.integers(2000, size=size)
    return pl.DataFrame(
        {"user_id": users, "item_id": users % 2 + 2 * dice.integers(100, size=size), "channel": users % 2}
    )


def test_a_history_steers_retrieval():
    found = trained(two_channels().drop("channel")).recommender().retrieve([0], 20)
    assert share_of(found, range(0, 200, 2)) == 1


def test_the_order_of_a_history_matters():
    dice, events = np.random.default_rng(0), []
    for user in range(3000):  # The third watch is decided by the first, and not by the second.
        first, second = dice.choice(8, 2, replace=False)
        events += [(user, first), (user, second), (user, 100 + first)]
    events += [(-1, 2), (-1, 5), (-2, 5), (-2, 2)]
    recommender = trained(
        pl.DataFrame(events, ["user_id", "item_id"], orient="row"), "retrieval.rehearsal=16"
    ).recommender()
    assert recommender.retrieve([-1, -2], 1)["item_id"].to_list() == ["102", "105"]


def test_a_list_does_not_collapse_onto_the_last_watch():
    dice, users = np.random.default_rng(0), np.arange(16_000) % 1000
    genres = np.where(dice.random(len(users)) < 0.85, users % 8, dice.integers(8, size=len(users)))
    events = pl.DataFrame({"user_id": users, "item_id": 50 * genres + dice.integers(50, size=len(users))})
    stray = pl.DataFrame({"user_id": -1, "item_id": [*range(10), 399]}, events.schema)
    found = trained(pl.concat([events, stray])).recommender().retrieve([-1], 20)
    assert share_of(found, range(50)) >= 0.9


def test_a_new_item_is_its_cluster_until_it_graduates_warm():
    trainer = trained(two_channels(), "retrieval.min_count=3", "retrieval.max_wait=100")
    trainer.feed([event("item", 20_000, None, f"new-{channel}", channel=channel) for channel in (0, 1)])
    found = trainer.recommender().retrieve([0], 202, include_watched=True)["item_id"].to_list()
    assert found.index("new-0") <= 100 < found.index("new-1")

    features, towers = trainer.pipeline.features, trainer.towers
    keys, _ = features.items(np.array([200]))
    for watches in range(1, 4):
        cluster = towers.look_up_items(keys * (np.arange(keys.shape[1]) > 0)).pooled
        start = 20_000 + 200 * (watches - 1)
        trainer.feed([event("watch", start, 2 * watches, "new-0"), *time_passes(start + 10, start + 200)])
        assert (towers.items.table.find(keys[:, 0])[0] >= 0) == (watches == 3)
    assert 0 < np.linalg.norm(towers.look_up_items(keys).pooled - cluster) < np.linalg.norm(cluster) / 2


def test_stale_items_and_users_make_room_and_leave_nothing_behind():
    size = 40_000
    events = pl.DataFrame({"user_id": np.arange(size) // 4, "item_id": np.arange(size) // 5})
    trainer = trained(events, "memory.users=400000", "memory.items=200000", "memory.embeddings=200000")
    status, recommender = trainer.status(), trainer.recommender()
    assert status["users"] < 500 and status["items"] < 700 and status["occupancy"]["item_embeddings"] == 1
    assert recommender.history(0) == [] and recommender.history(9999) == ["7999"]
    assert recommender.history(9900) == ["7920"]
    assert recommender.retrieve(["new"], 1000)["item_id"].cast(int).min() > 6000


def test_impressions_make_room_before_any_watch_is_forgotten():
    watches = [watch(user, user, f"w{user}") for user in range(200)]
    impressions = [shown(200 + n / 10, n // 200 % 200, n, watched=False) for n in range(40_000)]
    with Trainer(configured(*SMALL, "memory.users=600kB"), "model") as trainer:
        trainer.feed(watches + impressions)
        assert trainer.status()["occupancy"]["users"] == 1
        assert [trainer.recommender().history(user) for user in range(200)] == [[f"w{user}"] for user in range(200)]


def recommended_after(events, *rules, context=None):
    with Trainer(configured(*SMALL, *rules), "model") as trainer:
        trainer.feed(events)
        return [trainer.recommender().retrieve(["new"], 1, context=one)["item_id"].item() for one in context or [{}]]


@pytest.mark.parametrize(("kind", "values"), [("category", "ab"), ("list", [["a"], ["b", "c"]]), ("number", [1, 9])])
def test_the_towers_learn_a_context_that_only_the_impressions_carry(kind, values):
    events = []
    for n in range(6000):
        keys = {"user": f"u{n}", "item": f"for {n % 2}", "request_id": f"r{n}"}
        events += [shown(n, **keys, slot=values[n % 2]), watch(n + 0.5, **keys)]
    rule = f'features.slot={{kind="{kind}", owner="context"}}'
    contexts = [{"slot": value} for value in values]
    assert recommended_after(events, rule, "retrieval.batch_size=32", context=contexts) == ["for 0", "for 1"]


@pytest.mark.parametrize("delay", [-0.1, 0.1])
def test_an_item_whose_watches_are_weighed_down_is_retrieved_less_whenever_the_action_came(delay):
    events = [watch(n, f"u{n}", "skipped" if n % 3 else "liked") for n in range(6000)]
    events += [event("action", n + delay, f"u{n}", "skipped", action="skip") for n in range(6000) if n % 3]
    events.sort(key=lambda sent: sent["ts"])
    assert recommended_after(events, "sampling.action_weights={skip=0.1}") == ["liked"]
