import errno
import json
import os
import random
import resource
import shutil
import time
from pathlib import Path

import polars as pl
import pytest
import safetensors.torch
from polars.testing import assert_frame_equal

from harness import soak
from harness.helpers import (
    FEW_STEPS,
    LARGE_BATCHES,
    as_flags,
    assert_same_state,
    background,
    configured,
    copied,
    nextwatch,
    simulated,
    wait_for,
)
from harness.threads import on_ranks
from nextwatch import Config, ConfigError, NextwatchError, Recommender, Trainer
from nextwatch.storage import snapshot, store
from nextwatch.storage.directory import ModelDirectory
from nextwatch.stream.features.layout import COMPUTED
from nextwatch.stream.pipeline import Pipeline
from nextwatch.train_state import TrainState
from nextwatch.training import policy


@pytest.fixture(scope="module")
def events():
    return simulated(12_000)


@pytest.fixture(params=["inline", "forked"])
def either_writer(request, monkeypatch):
    monkeypatch.setattr(policy, "FORK_ABOVE", 0 if request.param == "forked" else 2**40)


def train(events, *rules):
    with Trainer(configured(*FEW_STEPS, *rules), "model") as trainer:
        trainer.feed(events)
    return trainer


def checkpoints():
    return sorted(Path("model/checkpoints").iterdir())


def events_read():
    return nextwatch("status", "-m", "model", "--json").json["events_read"]


def test_a_replay_that_is_killed_ends_with_the_same_weights_bit_for_bit():
    simulated(200_000, users=3000, items=1000).write_parquet("log.parquet")
    dice, store, flags = (
        random.Random(0),
        ModelDirectory("model").checkpoints,
        as_flags(*FEW_STEPS, *LARGE_BATCHES, "checkpoint.every=0"),
    )
    nextwatch("replay", "log.parquet", "-m", "undisturbed", *flags)
    for _ in range(3):
        before = store.numbers()
        with background("replay", "log.parquet", "-m", "model", *flags):
            wait_for(lambda before=before: store.numbers() != before)
            time.sleep(dice.random() / 4)
        assert 0 < events_read() < 200_000
    nextwatch("replay", "log.parquet", "-m", "model", *flags)
    assert_same_state(store.newest().state, ModelDirectory("undisturbed").checkpoints.newest().state)


def test_a_checkpoint_holds_its_own_moment_though_training_goes_on(events, either_writer):
    with Trainer(configured(*FEW_STEPS), "model") as trainer:
        trainer.feed(events[:6000])
        moment = copied(trainer.train_state.state())
        trainer.checkpoint(wait=False)
        trainer.feed(events[6000:])
        trainer.directory.checkpoints.finish_write(wait=True)
        assert_same_state(trainer.directory.checkpoints.newest().state, moment)


def test_the_stored_names_and_record_types_are_those_of_the_format():
    """If this fails, what is stored has changed; see CONTRIBUTING.md."""
    state = TrainState(Config()).state()
    found = [f"{name} {' '.join(state[name].dtype.names or [str(state[name].dtype)])}" for name in sorted(state)]
    assert found == (Path(__file__).parent / "format-2.txt").read_text().splitlines()


def test_weights_are_ordinary_named_tensors(events):
    trainer = train(events[:2000])
    tensors = safetensors.torch.load_file(checkpoints()[-1])
    assert tensors["ranker.network.first.weight"].equal(trainer.ranker.network.module.first.weight)
    assert tensors["towers.items.table.weights"].shape == (len(trainer.towers.items.table), 16)


def test_old_checkpoints_are_pruned(events):
    for part in events.iter_slices(2400):
        train(part)
    assert [path.name for path in checkpoints()] == ["000000004.safetensors", "000000005.safetensors"]


DAMAGE = {
    "torn": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "a flipped bit": lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:],
    "a wrong offset": lambda data: data.replace(b'events_read\\": 9000', b'events_read\\": 9001'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_loudly_and_does_not_push_out_the_good_one(events, damage, caplog):
    train(events[:6000]), train(events[6000:9000])
    good, newest = checkpoints()
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    assert train(events[6000:7000]).status()["events_read"] == 7000
    assert "is damaged" in caplog.text and good.exists()


def test_with_every_checkpoint_damaged_the_trainer_does_not_start_afresh(events):
    train(events)
    checkpoints()[0].write_bytes(b"junk")
    with pytest.raises(NextwatchError, match="every snapshot"):
        train(events)


def test_a_disk_that_takes_no_more_gives_a_clear_error_and_keeps_the_last_state(events, either_writer):
    train(events[:6000])
    before, limits = checkpoints(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(NextwatchError, match=r"cannot write to .*What was saved before is intact"):
            train(events[6000:])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints() == before and events_read() == 6000
    assert train(events[6000:]).status()["events_read"] == 12_000


def test_a_listing_that_fails_is_not_taken_for_an_empty_folder(events, monkeypatch):
    train(events[:1000]), train(events[1000:2000])
    before = checkpoints()

    def failing(real):
        def listing(folder="."):
            if str(folder).endswith("checkpoints"):
                raise OSError(errno.EIO, "Input/output error")
            return real(folder)

        return listing

    with monkeypatch.context() as patch, pytest.raises(NextwatchError, match=r"cannot list .*checkpoints"):
        for name in ("listdir", "scandir"):
            patch.setattr(os, name, failing(getattr(os, name)))
        train(events[2000:3000])
    assert checkpoints() == before and events_read() == 2000


def test_a_second_trainer_is_refused(events):
    with Trainer(configured(), "model"), pytest.raises(NextwatchError, match="another trainer"):
        train(events)


def test_a_newer_format_is_refused(events, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "FORMAT", snapshot.FORMAT + 1)
        train(events)
    for opening in (lambda: train(events), lambda: Recommender.open("model")):
        with pytest.raises(NextwatchError, match="upgrade nextwatch"):
            opening()


def compute_more_features(monkeypatch):
    """As a later version might. No kernel fills them, but a network has inputs other than 0 for an absent number."""
    monkeypatch.setitem(COMPUTED, "ranker_numbers", [*COMPUTED["ranker_numbers"], "not_yet_computed"])
    monkeypatch.setitem(COMPUTED, "tower_numbers", [*COMPUTED["tower_numbers"], "not_yet_computed"])
    monkeypatch.setitem(COMPUTED, "tower_lists", COMPUTED["tower_lists"] | {"not_yet_listed": 4})


@pytest.mark.parametrize("more_features", [False, True])
def test_a_model_of_format_1_opens_and_trains_on(more_features, monkeypatch):
    if more_features:
        compute_more_features(monkeypatch)
    shutil.unpack_archive(Path(__file__).parent / "format-1.tar.xz", filter="data")
    expected, config = pl.read_csv("model/answers.csv"), ("-c", "model/settings.toml")

    def assert_answers_as_before():
        answers = Recommender.open("model").recommend(["u1", "u2", "new"], 5, explore=False).drop("value")
        assert_frame_equal(answers, expected, check_dtypes=False, rel_tol=1e-3)

    assert_answers_as_before()
    shutil.rmtree("model/published")
    assert nextwatch("replay", "model/before.parquet", "-m", "model", *config, "--json").json["events_read"] == 0
    assert_answers_as_before()
    assert nextwatch("replay", "model/after.parquet", "-m", "model", *config, "--json").json["accepted"] > 450


def test_a_model_of_format_1_keeps_a_feature_of_its_own_that_is_called_title():
    shutil.unpack_archive(Path(__file__).parent / "format-1-title.tar.xz", filter="data")
    expected, served = pl.read_csv("model/answers.csv"), Recommender.open("model")
    with Trainer(Config.load("model/settings.toml"), "model") as trainer:
        for reader in (served, trainer.recommender()):
            answers = reader.recommend(["u1", "new"], 3, only={"title": ["Dr No"]}, explore=False)
            assert_frame_equal(answers[expected.columns], expected, check_dtypes=False, rel_tol=1e-2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_checkpoint_of_format_1_from_two_ranks_goes_on_with_its_open_windows_and_dedup(ranks):
    """`expected.json` is what version 0.1.0 made of the same events, a hundred of which come a second time."""
    shutil.unpack_archive(Path(__file__).parent / "format-1-ranks.tar.xz", filter="data")
    config, expected = Config.load("model/settings.toml"), json.loads(Path("model/expected.json").read_text())

    def work(team):
        with Trainer(config, "model", team) as trainer:
            trainer.feed(
                pl.concat([pl.read_parquet("model/before.parquet")[500:], pl.read_parquet("model/after.parquet")])
            )
            trainer.idle(Pipeline.drain)
            return trainer.counts(), trainer.ranker.samples

    assert on_ranks(ranks, work)[0] == (expected["counts"], expected["samples"])
    reader = Recommender.open("model")
    assert {user: reader.history(user) for user in expected["histories"]} == expected["histories"]


def test_the_deltas_kept_weights_and_pin_of_format_1_from_two_ranks_are_served_as_they_were():
    shutil.unpack_archive(Path(__file__).parent / "format-1-ranks.tar.xz", filter="data")
    newest, rolled_back = json.loads(Path("model/expected.json").read_text())["served"]
    users = [f"u{n}" for n in range(30)]
    for version, pinned, scores, histories in (rolled_back, newest):
        reader = Recommender.open("model")
        assert (reader.version, reader.pinned) == (version, pinned)
        assert reader.retrieve(users[:5], 3)["score"].to_list() == pytest.approx(scores, rel=1e-4)
        assert [reader.history(user) for user in users] == histories
        ModelDirectory("model").pin.clear()


def test_a_forget_reaches_the_samples_in_a_checkpoint_of_format_1():
    shutil.unpack_archive(Path(__file__).parent / "format-1-ranks.tar.xz", filter="data")
    with Trainer(Config.load("model/settings.toml"), "model") as trainer:
        trainer.feed(pl.read_parquet("model/before.parquet").select("ts", "user_id", forget=True).drop_nulls())
    state = ModelDirectory("model").checkpoints.newest().state
    for name in ("pipeline.pending.open.keys", "pipeline.pending.kept.keys", "learner.ranker.rehearsal.inputs"):
        assert state[name].size and not state[name].any()


@pytest.mark.parametrize(
    "rule", ["history=5", "retrieval.dimension=8", "ranker.layers=[8]", "ranker.loss=paper", "memory.embeddings=1000"]
)
def test_a_setting_that_cannot_change_is_refused_by_name(events, rule):
    train(events[:6000])
    with pytest.raises(ConfigError, match=f"^{rule.split('=')[0]} is "):
        train(events[6000:], rule)
    assert events_read() == 6000


def test_other_settings_apply_to_a_stored_model(events):
    train(events[:6000], "retrieval.min_count=1")
    steps = train(events[:0]).status()["steps"]["ranker"]
    trainer = train(
        events[6000:], "join.window=1s", "ranker.batch_size=8", "memory.users=100MB", "ranker.rehearsal_size=50"
    )
    assert trainer.status()["open_windows"] < 20 and trainer.status()["steps"]["ranker"] > steps + 600


FEATURES = [
    f'features.{owner}_{kind}_x={{kind="{kind}", owner="{owner}"}}'
    for kind in ("category", "list", "number", "text")
    for owner in ("item", "user", "context")
]


NAMES = [rule.split(".")[1].split("=")[0] for rule in FEATURES]
DROP = f"drop_features={[*NAMES, 'a_first']}"


def with_features(events):
    return events.with_columns(**dict.fromkeys(NAMES, pl.int_range(pl.len()) % 3))


def answers(trainer):
    return trainer.recommender().recommend(["u1", "u2", "u3"], 20, context={"scene": "home"})


def test_new_features_start_with_no_effect_and_removing_them_restores_everything(events):
    events, kept = with_features(events), FEATURES[6:]
    before = train(events[:8000], *kept)
    wider = train(events[:0], *FEATURES, 'features.a_first={kind="number", owner="item"}')
    assert_frame_equal(answers(wider), answers(before), rel_tol=1e-4)
    with pytest.raises(ConfigError, match=r"has features\.a_first, and these settings lack it"):
        train(events[:0], *kept)
    assert_same_state(train(events[:0], *kept, DROP).train_state.state(), before.train_state.state())


def test_new_computed_features_start_with_no_effect_in_servers_and_trainers(events, monkeypatch):
    with Trainer(configured(*FEW_STEPS), "model") as trainer:
        for part in events[:8000].iter_slices(4000):
            trainer.feed(part)
            trainer.publish()
    assert ModelDirectory("model").deltas.numbers()
    before = Recommender.open("model").recommend(["u1", "u2", "u3"], 20, context={"scene": "home"})
    compute_more_features(monkeypatch)
    served = Recommender.open("model").recommend(["u1", "u2", "u3"], 20, context={"scene": "home"})
    assert_frame_equal(served, before, rel_tol=1e-4)
    assert_frame_equal(answers(train(events[:0])), before, rel_tol=1e-4)
    trainer = train(events[8000:])
    assert trainer.status()["accepted"] > 11_500 and sum(trainer.status()["skipped_batches"].values()) == 0


def test_training_goes_on_after_features_come_and_go(events):
    events = with_features(events)
    train(events[:4000], *FEATURES[:5])
    trainer = train(events[4000:], *FEATURES[3:], DROP)
    assert trainer.status()["accepted"] > 11_500 and sum(trainer.status()["skipped_batches"].values()) == 0
    slots = [
        trainer.recommender().score([{"user_id": "u1", "item_id": "jazz-2", "context_number_x": n}]) for n in (0, 2)
    ]
    assert slots[0]["watch_probability"][0] != slots[1]["watch_probability"][0]
    with pytest.raises(ConfigError, match=r"^features\.user_list_x is "):
        train(events[:0], 'features.user_list_x={kind="number", owner="user"}', DROP)


def test_memory_and_disk_level_off_with_ever_new_users_and_items():
    budgets = "memory.users=1MB", "memory.items=200kB", "memory.embeddings=300kB", "memory.join=64MB", "join.disk=20MB"
    rest = (
        "input.dead_letter_size=20kB",
        "retrieval.rehearsal_size=5000",
        "ranker.rehearsal_size=5000",
        "join.window=1s",
    )
    rules = *FEW_STEPS, *LARGE_BATCHES, *budgets, *rest, "checkpoint.every=0"
    _, memory, disk, occupancy = zip(*soak.run(Path("model"), 500_000, rules, chunk=5000), strict=True)
    assert {share for name, share in occupancy[4].items() if name != "join"} == {1}
    assert soak.is_flat(memory) and soak.is_flat(disk)


def test_a_checkpoint_that_is_given_up_leaves_nothing_and_is_made_good_by_the_next(events, monkeypatch):
    monkeypatch.setattr(policy, "FORK_ABOVE", 0)
    with Trainer(configured(*FEW_STEPS), "model") as trainer:
        trainer.feed(events[:1000])
        with monkeypatch.context() as patch:
            patch.setattr(store, "sync", lambda path: time.sleep(60))
            trainer.checkpoint(wait=False)
            wait_for(checkpoints)
            trainer.directory.checkpoints.abandon()
        assert checkpoints() == []
    assert events_read() == 1000
