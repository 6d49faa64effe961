import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import (
    FEW_STEPS,
    LARGE_BATCHES,
    as_flags,
    assert_same_state,
    configured,
    event,
    nextwatch,
    simulated,
    wait_for,
    watch,
)
from nextwatch import NextwatchError, Recommender, Trainer, indexer
from nextwatch.core.hashing import key_of
from nextwatch.core.keyed import KeyedTable
from nextwatch.evaluation.monitor import Monitor
from nextwatch.serving import exploration
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.kept import roll_back, thin_out
from nextwatch.stream.pipeline import Pipeline
from nextwatch.training.policy import LivePolicy

USERS = ["u1", "u2", "u3", "nobody"]
BY_HAND = (*FEW_STEPS, "publish.every=1d")


@pytest.fixture(scope="module")
def events():
    return simulated(20_000)


@pytest.fixture
def trainer(events):
    with Trainer(configured(*BY_HAND), "model") as trained:
        step(trained, events[:10_000])
        yield trained


def step(trainer, events):
    trainer.feed(events)
    trainer.publish()


def now(trainer):
    return {"ts": trainer.pipeline.clock.now // 1000}


def assert_same_answers(reader, trainer):
    assert_frame_equal(reader.recommend(USERS), trainer.recommender().recommend(USERS), rel_tol=1e-4)


def weights(source):
    model = source.model if isinstance(source, Trainer) else source._served.model
    return model.towers.network.flat.tolist(), model.ranker.network.flat.tolist()


@pytest.mark.parametrize("budgets", [(), ("memory.users=60kB", "memory.items=20kB", "memory.embeddings=20kB")])
def test_a_reader_that_follows_deltas_holds_exactly_what_the_trainer_holds(events, budgets):
    with Trainer(configured(*BY_HAND, *budgets), "model") as trainer:
        trainer.publish()
        reader = Recommender.open("model")
        served = reader._served
        for part in events.iter_slices(500):
            step(trainer, part)
            assert reader.refresh() and reader._served is served
            assert_same_state(served.features.state(), trainer.pipeline.features.state())
            assert_same_answers(reader, trainer)
        assert_same_answers(Recommender.open("model"), trainer)
        assert (min(trainer.status()["occupancy"][name] for name in ("users", "items")) == 1) == bool(budgets)


def test_a_delta_grows_with_what_changed_and_not_with_the_catalogue():
    sizes = []
    for items in (1000, 100_000):
        with Trainer(configured(*BY_HAND), f"model-{items}") as trainer:
            catalogue = pl.select(item_id=pl.int_range(items), user_id=pl.int_range(items), ts=watch(0)["ts"])
            step(trainer, catalogue)
            trainer.idle(Pipeline.drain)
            trainer.publish()
            step(trainer, [watch(1, f"u{n}", str(n)) for n in range(300)])
            sizes.append(trainer.directory.deltas.path(trainer.publisher.version).stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]


def test_disk_use_is_bounded_and_a_reader_that_was_left_behind_catches_up(events, trainer):
    reader, sizes = Recommender.open("model"), []
    for part in events[10_000:].iter_slices(50):
        step(trainer, part)
        sizes.append(sum(path.stat().st_size for path in Path("model/published").rglob("*.safetensors")))
    snapshot = trainer.directory.published.path(trainer.directory.published.numbers()[0]).stat().st_size
    assert max(sizes) < 4.5 * snapshot and reader.version + 1 not in trainer.directory.deltas.numbers()
    assert reader.refresh() and reader.version == trainer.publisher.version
    assert_same_answers(reader, trainer)


@pytest.mark.parametrize("wiped", [False, True])
def test_a_reader_follows_a_new_trainer(events, trainer, wiped):
    step(trainer, events[10_000:11_000])
    trainer.close()
    reader = Recommender.open("model")
    if wiped:
        shutil.rmtree("model")
        assert not reader.refresh() and len(reader.recommend(["u1"])) == 10
    with Trainer(configured(*BY_HAND), "model") as second:
        for part in events[11_000:15_000].iter_slices(1000):
            step(second, part)
        assert reader.refresh() and not reader.refresh()
        assert_same_answers(reader, second)


@pytest.mark.parametrize("budgets", [(), ("memory.users=60kB", "memory.items=20kB", "memory.embeddings=20kB")])
def test_a_restarted_trainers_snapshot_is_applied_in_place(events, budgets):
    with Trainer(configured(*BY_HAND, *budgets), "model") as first:
        step(first, events[:5000])
    shutil.copytree("model", "checkpointed")
    with Trainer(configured(*BY_HAND, *budgets), "model") as lost:  # The next trainer knows nothing of these events.
        step(lost, [watch(0, "lost", "jazz-2") | now(lost)])
    served = (reader := Recommender.open("model")).served
    shutil.rmtree("model")
    Path("checkpointed").rename("model")
    with Trainer(configured(*BY_HAND, *budgets), "model") as second:
        step(second, events[5000:9000])
        assert reader.refresh() and reader.served is served
        assert_same_state(served.features.state(), second.pipeline.features.state())
        assert_same_answers(reader, second)
        step(second, events[9000:10_000])
        assert reader.refresh() and reader.history("lost") == []
        assert_same_answers(reader, second)


def test_a_reader_that_has_followed_explores_the_same_items_as_a_new_one(trainer, monkeypatch):
    monkeypatch.setattr(exploration, "NEWEST", 8)
    reader, random = Recommender.open("model"), np.random.default_rng(0)
    for _ in range(12):  # Items come, and get other dates, many of them equal.
        dates = {f"new-{random.integers(20)}": now(trainer)["ts"] - int(random.integers(3)) * 10**9 for _ in range(4)}
        step(trainer, [event("item", 0, None, item, published_at=at) | now(trainer) for item, at in dates.items()])
        reader.refresh()
        fresh = exploration.Explorer(reader.served.features, reader.served.model.towers, 0)
        assert reader._steps.explorer._find_newest().tolist() == fresh._find_newest().tolist()


def test_a_reader_opens_no_file_that_is_not_yet_there(events, trainer, monkeypatch):
    """An NFS client would remember that it was missing."""
    reader, opened, real = Recommender.open("model"), [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *more, **named: opened.append(path) or real(path, *more, **named))
    assert not reader.refresh() and all(path.exists() for path in opened)
    step(trainer, events[10_000:10_500])
    assert reader.refresh() and trainer.directory.deltas.path(reader.version) in opened


def test_a_damaged_delta_is_never_served(events, trainer, caplog):
    reader = Recommender.open("model")
    before = reader.recommend(USERS)
    step(trainer, events[10_000:10_500])
    path = trainer.directory.deltas.path(trainer.publisher.version)
    path.write_bytes(path.read_bytes()[:-100])
    assert not reader.refresh() and "is damaged" in caplog.text
    assert_frame_equal(reader.recommend(USERS), before)
    trainer.publish(whole=True)
    assert reader.refresh()
    assert_same_answers(reader, trainer)


def test_a_large_catalogue_gets_an_approximate_index_whose_scores_are_current(monkeypatch):
    monkeypatch.setattr(indexer, "STRIDE", 512)
    config, events = configured(*BY_HAND, "index.exact_up_to=1000"), simulated(60_000, users=500, items=6000)
    with Trainer(config, "model") as trainer:
        trainer.feed(events[:50_000])
    with Trainer(configured(*BY_HAND), "model-exact") as exact:
        exact.feed(events[:50_000])
    reader, users = Recommender.open("model"), [f"u{n}" for n in range(100)]
    assert reader._served.model.indexer.index.lists
    both = exact.recommender().retrieve(users, 100).join(reader.retrieve(users, 100), ["user_id", "item_id"])
    assert len(both) > 9500 and both["score"].to_list() == pytest.approx(both["score_right"].to_list(), abs=1e-4)
    monkeypatch.setattr(indexer.Indexer, "refresh", mock.Mock())  # These must not wait for it.
    with Trainer(config, "model") as trainer:
        gone = both["item_id"][0]
        news = [event("item", 0, None, gone, available=False), event("item", 0, None, "new")]
        step(trainer, [one | now(trainer) for one in news])
        assert reader.refresh() and reader.retrieve(["u0"], only={"item_id": [gone, "new"]})["item_id"].to_list() == [
            "new"
        ]
        monkeypatch.undo()


def test_the_sweep_comes_by_every_item_within_its_bound(monkeypatch):
    monkeypatch.setattr(indexer, "STRIDE", 64)
    with Trainer(configured(*BY_HAND, "index.sweep=100s"), "model") as trainer:
        trainer.feed([event("item", 0, None, f"i{n}", channel="c") for n in range(1000)])
        trainer.feed([watch(0, f"u{n}", "i0") for n in range(256)])
        trainer.feed([event("user", second / 10, "clock", None) for second in range(-5, 1)])
        kept, table = trainer.model.indexer, trainer.towers.items.table
        kept.refresh()
        table["weights"][: len(table), 0] += 100  # as if the channel's row had learned
        shares = []
        for second in range(10, 101, 10):
            trainer.feed([event("user", second, "clock", None)])
            kept.refresh()
            shares.append((kept.index.vectors[:, 0] > 50).mean())
    assert shares == pytest.approx(np.linspace(0.1, 1, 10), abs=0.01)


def rollback(*flags):
    return nextwatch("rollback", "-m", "model", "--json", *flags).json


def test_a_rollback_pins_the_weights_while_histories_and_withdrawals_stay_live(events, trainer):
    good, reader = weights(trainer), Recommender.open("model")
    step(trainer, events[10_000:])
    trainer.checkpoint()
    assert rollback()["pinned"] == 1 and reader.refresh() and reader.pinned == 1
    first, second = reader.recommend(["u1"], 2)["item_id"]
    news = [watch(0, "u1", first), event("item", 0, None, second, available=False), event("item", 0, None, "brand new")]
    step(trainer, [one | now(trainer) for one in [*news, event("user", 0, "u2", None, forget=True)]])
    for one in (reader, Recommender.open("model")):
        one.refresh()
        found = set(one.recommend(["u1"], 1000)["item_id"])
        assert weights(one) == good != weights(trainer)
        assert not {first, second} & found and "brand new" in found and one.history("u2") == []
    assert rollback("--release")["pinned"] is None and reader.refresh() and reader.pinned is None
    assert_same_answers(reader, trainer)


@pytest.mark.parametrize("running", [True, False])
def test_the_trainer_goes_back_too_and_keeps_its_place_in_the_stream(events, trainer, running):
    good = weights(trainer)
    step(trainer, events[10_000:15_000])
    if not running:
        trainer.close()
    rollback("--trainer", "--release")
    with trainer if running else Trainer(configured(*BY_HAND), "model") as trainer:
        trainer.jobs.run_due()
        assert weights(trainer) == good and trainer.status()["events_read"] == 15_000
        step(trainer, events[15_000:])
        assert weights(trainer) != good and sum(trainer.status()["skipped_batches"].values()) == 0
        assert_same_answers(Recommender.open("model"), trainer)
    assert not Path("model/rewind").exists()


def test_kept_weights_fit_a_model_that_has_since_gained_a_feature(events, trainer):
    trainer.close()
    with Trainer(configured(*BY_HAND, 'features.mood={kind="category", owner="item"}'), "model") as wider:
        wider.feed(events[10_000:])
    rollback("--to", 1)
    assert Recommender.open("model").recommend(["u1"])["expected_watch_seconds"].is_finite().sum() == 10


def test_a_rollback_to_nowhere_is_explained(trainer):
    trainer.close()
    assert [row["version"] for row in rollback("--list")] == [1]
    assert "no earlier weights" in nextwatch("rollback", "-m", "model").err
    result = nextwatch("rollback", "-m", "model", "--to", 9)
    assert result.status == 2 and "The kept versions are: 1." in result.err


def test_a_day_of_kept_weights_thins_out_to_a_few_that_span_it(monkeypatch):
    directory, start = ModelDirectory("model"), time.time()
    for number in range(1, 3 * 144):
        monkeypatch.setattr(time, "time", lambda number=number: start + 600 * number)
        directory.weights.put({}, {}, number)
        os.utime(directory.weights.path(number), (time.time(), time.time()))
        thin_out(directory)
        hours = [(number - kept) / 6 for kept in directory.weights.numbers()]
        assert len(hours) <= 8 and max(hours) <= 24 and (number < 50 or max(hours) >= 6)


def test_weights_that_are_not_finite_are_held_back(events, trainer):
    good, reader = weights(trainer), Recommender.open("model")
    trainer.towers.network.flat[0] = np.nan
    step(trainer, events[10_000:12_000])
    assert "not finite" in trainer.status()["alerts"]["held_back"]
    trainer.close()
    for one in (reader, Recommender.open("model")):
        one.refresh()
        assert weights(one) == good and one.recommend(["u1"])["score"].is_finite().sum() == 10
        assert one.history("u1") == trainer.recommender().history("u1")
    rollback("--trainer", "--release")
    with Trainer(configured(*BY_HAND), "model") as mended:
        step(mended, events[12_000:])
        assert reader.refresh() and reader.pinned is None and not mended.status()["alerts"]


@pytest.fixture(scope="module")
def well_trained(tmp_path_factory):
    """A model's folder, and the events that follow."""
    folder, events = tmp_path_factory.mktemp("model"), simulated(240_000, users=300, items=400)
    with Trainer(configured(*BY_HAND), folder) as trainer:
        trainer.feed(events[:80_000])
    return folder, events[80_000:]


@pytest.mark.parametrize("part", ["towers", "ranker"])
def test_a_model_whose_quality_collapses_is_held_back_until_it_recovers(well_trained, part):
    frozen = [f"{model}.{rate}_rate=1e-9" for model in ("retrieval", "ranker") for rate in ("learning", "embedding")]
    shutil.copytree(well_trained[0], "model")
    parts = well_trained[1].iter_slices(2000)
    with Trainer(configured(*BY_HAND, *LARGE_BATCHES, *frozen), "model") as trainer:
        monitor, verdicts = Monitor(trainer.config, trainer.model, trainer.pipeline), []
        monitor._searches.share, trainer.on_samples = np.inf, monitor.observe
        factor, sound = 1, 0
        getattr(trainer, part).network.module.register_forward_hook(lambda network, inputs, outputs: factor * outputs)
        for factor in (1, -10, 1):  # noqa: B007
            for round in range(26):
                trainer.model.indexer.refresh()
                trainer.feed(next(parts))
                trainer.gate.check_quality(monitor)
                if round % 13 == 3:
                    trainer.publish()
                    trainer.publisher.keeper.keep(trainer.publisher.version)
            trainer.publish()
            pinned = Recommender.open("model").pinned
            verdicts.append(pinned and pinned <= sound)
            sound = trainer.publisher.version
    assert verdicts == [None, True, None]


def test_a_forgotten_user_leaves_servers_and_then_the_disk(events):
    def on_disk():
        """In how many files the user's key stands beside a watch, or a trail holds the item that only they watched."""
        directory, count = ModelDirectory("model"), 0
        for store in (directory.checkpoints, directory.published, directory.deltas, directory.weights):
            for state in (store.read(number).state for number in store.numbers()):
                personal = [x for name, x in state.items() if "catalogue" not in name and not name.endswith("owners")]
                count += any(np.int64(key_of("secret user")).tobytes() in x.tobytes() for x in personal)
                trails = [x for name, x in state.items() if name.endswith("pages")]
                count += any((x["key"] == key_of("secret video")).any() for x in trails)
        return count

    with Trainer(configured(*BY_HAND), "model") as trainer:
        trainer.feed(events[:5000])
        step(trainer, [watch(0, "secret user", item) | now(trainer) for item in ("secret video", "b")])
        step(trainer, events[5000:10_000])
        trainer.checkpoint()
        reader = Recommender.open("model")
        assert reader.history("secret user") and on_disk()
        step(trainer, [event("user", 0, "secret user", None, forget=True) | now(trainer)])
        assert reader.refresh() and reader.history("secret user") == []
        theirs, strangers = (reader.recommend([user], explore=False) for user in ("secret user", "nobody"))
        assert theirs.drop("user_id").equals(strangers.drop("user_id"))
        for part in events[10_000:].iter_slices(2500):
            trainer.feed(part)
            trainer.publish(whole=True)
            trainer.checkpoint()
    assert on_disk() == 0


def test_the_last_feed_is_published_though_no_other_follows(events):
    with Trainer(configured(*FEW_STEPS), "model") as trainer:
        step(trainer, events[:1000])
        reader = Recommender.open("model")
        for item in "abc":
            trainer.feed([watch(0, "last", item) | now(trainer)])
        assert reader.refresh() and reader.history("last") == ["a", "b", "c"]
        trainer.jobs._publishing_feeds.run_if_due = lambda job: None  # as after a long burst
        trainer.feed([event("user", 0, "last", None, forget=True) | now(trainer)])
        assert reader.refresh() and reader.history("last") == []


def test_after_a_crash_a_daemon_does_not_take_servers_back_in_time(events, trainer):
    trainer.checkpoint()
    step(trainer, events[10_000:12_000])
    shutil.copytree("model", "crashed")
    reader = Recommender.open("crashed")
    with Trainer(configured(*BY_HAND), "crashed") as restarted:
        restarted.policy = LivePolicy(restarted)
        step(restarted, events[10_000:11_000])
        assert not reader.refresh()
        step(restarted, events[11_000:13_000])
        assert reader.refresh()
        assert_same_answers(reader, restarted)


def test_a_reload_that_fails_is_tried_again(events, trainer, monkeypatch):
    trainer.close()
    reader = Recommender.open("model")
    with Trainer(configured(*BY_HAND), "model") as second:
        second.feed(events[10_000:11_000])
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(KeyedTable, "delta_to", mock.Mock(side_effect=MemoryError))
        reader.refresh()
    assert reader.refresh() and reader.version == second.publisher.version


def test_one_step_back_from_a_replay_is_to_before_it(events):
    for name, part in (("good", events[:10_000]), ("bad", events[10_000:])):
        part.write_parquet(f"{name}.parquet")
        nextwatch("replay", f"{name}.parquet", "-m", "model", *as_flags(*FEW_STEPS, "publish.every=0"))
    assert [row["events_read"] for row in rollback("--list")] == [20_000, 10_000]
    assert rollback()["events_read"] == 10_000


def test_damaged_weights_are_never_pinned_and_stop_no_trainer(events, trainer):
    trainer.close()
    path = trainer.directory.weights.path(1)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(NextwatchError, match="damaged"):
        roll_back(trainer.directory, 1, trainer=True)
    assert Recommender.open("model").pinned is None
    trainer.directory.rewind.set(1)
    path.write_bytes(b"")
    assert rollback("--list") == []
    with Trainer(configured(*BY_HAND), "model") as second:
        assert weights(second) == weights(trainer)


def test_pinned_weights_without_centroids_get_their_own():
    with Trainer(configured(*BY_HAND, "index.exact_up_to=1000"), "model") as trainer:
        step(trainer, simulated(5000, items=3000))
    rollback("--to", 1)
    reader = Recommender.open("model")
    assert not reader._served.model.indexer.index.lists
    wait_for(lambda: reader.refresh() or reader._served.model.indexer.index.lists, 30)


def test_a_hold_outlasts_a_restart_of_the_daemon_but_not_a_replay_or_a_rewind(events, trainer):
    trainer.gate.hold("it has collapsed")
    trainer.close()
    for live, rewound in ((True, False), (False, False), (True, True)):
        directory = shutil.copytree("model", f"model-{live}-{rewound}")
        if rewound:
            ModelDirectory(directory).rewind.set(1)
        with Trainer(configured(*BY_HAND), directory) as second:
            if live:
                second.policy = LivePolicy(second)
        assert Recommender.open(directory).pinned == (1 if live and not rewound else None)


def test_a_publish_from_another_thread_waits_for_the_feed_under_way(events, trainer):
    with ThreadPoolExecutor(1) as timer:
        publishing = []

        def publish_meanwhile(samples):
            publishing.append(timer.submit(trainer.publish))
            time.sleep(0.1)

        trainer.on_samples = publish_meanwhile
        trainer.feed(events[10_000:11_000])
        assert {one.result() for one in publishing} == {None}
    assert_same_answers(Recommender.open("model"), trainer)
