"""A tower or a ranker that the user has written is trained, stored, merged and served like the built-in ones."""

import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from torch import nn

from harness.helpers import SMALL, as_flags, assert_same_state, configured, copied, nextwatch, simulated, watch
from harness.threads import on_ranks
from nextwatch import ConfigError, Recommender, Trainer
from nextwatch.core.hashing import key_of
from nextwatch.models.retrieval.towers import BLOCK
from nextwatch.storage import snapshot
from nextwatch.storage.migration import migrated
from nextwatch.stream.pipeline import Pipeline

ROOT = Path(__file__).parents[2]
EXAMPLE = ("retrieval.module=my_models:Tower", "ranker.module=my_models:Ranker")
USERS = ["u1", "u2", "nobody"]


class Unusual(nn.Module):
    """Dropout, an unpooled input, parameters that are frozen, tied or unused, and buffers of several kinds."""

    sequences = ("history",)

    def __init__(self, shapes, settings):
        super().__init__()
        width = np.prod(shapes["history.sequence"])
        self.layers = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(width), nn.Linear(width, settings.outputs))
        self.tied, self.unused = self.layers[2], nn.Linear(1, 1, dtype=torch.float64)
        self.frozen = nn.Parameter(torch.ones(1), requires_grad=False)
        self.register_buffer("causal", torch.full((2, 2), -torch.inf).triu(1))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, batch):
        self.calls = self.calls + self.training
        return self.frozen * self.layers(batch.sequence("history")[0].flatten(1))


class SecondNewest(nn.Module):
    sequences = ("history",)

    def __init__(self, shapes, settings):
        super().__init__()

    def forward(self, batch):
        self.history, self.mask = batch.sequence("history")
        return self.history[:, 1, :-1]


class Misspelt(SecondNewest):
    def forward(self, batch):
        return batch["histroy"]


def own(name, *models):
    return [f"{model}.module={__name__}:{name}" for model in models or ("retrieval", "ranker")]


@pytest.fixture(autouse=True)
def _examples_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.fixture(scope="module")
def events():
    return simulated(8000)


def train(parts, *rules, directory="model", **team):
    with Trainer(configured(*SMALL, *rules), directory, **team) as trainer:
        for part in parts:
            trainer.feed(part)
    return trainer


def answers(*rules):
    return Recommender.open("model", configured(*rules)).recommend(USERS)


def test_the_example_learns_the_users_tastes_and_is_served():
    def watches(count):  # Each user watches the items of one of four tastes.
        dice = np.random.default_rng(0)
        pairs = zip(dice.integers(400, size=count).tolist(), dice.integers(50, size=count).tolist(), strict=True)
        return [watch(n, f"u{user}", str(4 * item + user % 4)) for n, (user, item) in enumerate(pairs)]

    train([pl.DataFrame(watches(20_000))], *EXAMPLE)
    assert nextwatch("recommend", "u1", "-m", "model", *as_flags(*EXAMPLE)).status == 0
    found = Recommender.open("model", configured(*EXAMPLE)).retrieve([f"u{user}" for user in range(40)], 10)
    assert np.mean([int(item) % 4 == int(user[1:]) % 4 for user, item, _ in found.rows()]) > 0.9


@pytest.mark.parametrize("modules", [EXAMPLE, own("Unusual")])
def test_training_is_reproducible_across_threads_and_a_restart_and_servers_agree(events, modules):
    parts, generator = [events[:4000], events[4000:]], torch.get_rng_state()
    whole = train(parts, *modules, "threads=2", directory="whole")
    assert torch.get_rng_state().equal(generator)
    torch.rand(1)
    train(parts[:1], *modules, "threads=1")
    server = Recommender.open("model", configured(*modules))
    with Trainer(configured(*SMALL, *modules, "threads=1"), "model") as resumed:
        resumed.publish()
        server.refresh()
        resumed.feed(parts[1])
        resumed.publish()
        assert server.refresh() and not resumed.status()["alerts"]
        assert_frame_equal(server.recommend(USERS), resumed.recommender().recommend(USERS))
        assert server.recommend(USERS)["expected_watch_seconds"].is_finite().sum() == 30
        assert server.recommend([]).is_empty()
    for part in ("towers", "ranker", "learner"):
        assert_same_state(getattr(whole, part).state(), getattr(resumed, part).state())


def test_dropout_and_buffers_work_only_in_training_and_a_skipped_batch_leaves_no_trace(events):
    trainer = train([events], *own("Unusual"))
    optimiser, served = trainer.learner.ranker.optimiser, trainer.ranker.network
    assert served.module.calls == optimiser.steps > 0 and served.module.frozen == 1
    before, inputs = copied(optimiser.network.state()), torch.ones(4, len(served.inputs.labels))
    first = optimiser.forward(inputs.cumsum(0))
    assert optimiser.step(first.sum() * torch.nan, 4, []) is None
    second = optimiser.forward(inputs.cumsum(0))
    assert optimiser.step(second.sum() * torch.nan, 4, []) is None and not first.equal(second)
    assert len(np.unique(optimiser.network.predict(inputs.numpy()).round(4), axis=0)) == 1
    assert_same_state(optimiser.network.state(), before)
    assert optimiser.step(optimiser.forward(inputs[:1]).sum(), 1, []) == []


def test_the_history_comes_unpooled_with_a_mask_and_its_gradient_reaches_the_rows():
    rules = *own("SecondNewest", "retrieval"), "retrieval.min_count=1", "retrieval.rehearsal=0"
    trainer = Trainer(configured(*SMALL, *rules), "model")
    table, module = trainer.towers.history.table, trainer.towers.network.module

    def rows_after(*watches):
        trainer.feed(pl.DataFrame(watches))
        trainer.idle(Pipeline.drain)
        return table["weights"][table.find(np.array([key_of(item) for item in "abc"]))]

    others = [watch(0, "other", item) for item in "wxyz"]
    before = rows_after(*others, *(watch(n, "u", item) for n, item in enumerate("abc")))
    trainer.recommender().retrieve(["u"])
    assert module.mask.tolist() == [[True] * 3 + [False] * 27] * BLOCK  # The one query is repeated to fill a block.
    assert (module.history[0, :3].numpy() == before[::-1]).all()
    assert (rows_after(watch(1000, "u", "z")) != before).any(axis=1).tolist() == [False, True, False]


def test_ranks_end_with_the_same_parameters_and_buffers(events):
    rules = *own("Unusual"), "threads=1", "ranks.merge_every=500"
    first, second = on_ranks(2, lambda team: train([events], *rules, team=team))
    for part in ("towers", "ranker"):
        states = [getattr(trainer, part).network.state() for trainer in (first, second)]
        assert_same_state(*states)
        assert states[0]["calls"] > 0 and states[0]["layers.1.running_mean"].any()


def test_a_rollback_restores_it_and_the_command_imports_nothing(events):
    earlier = copied(train([events[:4000]], *EXAMPLE).ranker.network.state())
    train([events[4000:]], *EXAMPLE)
    del sys.modules["my_models"]
    assert nextwatch("status", "-m", "model").status == nextwatch("rollback", "-m", "model", "--trainer").status == 0
    assert "my_models" not in sys.modules
    assert_same_state(Recommender.open("model", configured(*EXAMPLE))._served.model.ranker.network.state(), earlier)
    assert_same_state(train([], *EXAMPLE).ranker.network.state(), earlier)


def test_a_module_that_only_the_directory_names_is_never_imported(events):
    train([events], *EXAMPLE)
    del sys.modules["my_models"]
    with pytest.raises(ConfigError, match=r'set retrieval\.module = "my_models:Tower"'):
        Recommender.open("model")
    with pytest.raises(ConfigError, match=r'set ranker\.module = "my_models:Ranker"'):
        answers(EXAMPLE[0], "ranker.module=other:Ranker")
    with pytest.raises(ConfigError, match=r"retrieval\.module is None, but this model was trained with 'my_models"):
        train([])
    with tarfile.open(ROOT / "tests/nextwatch/format-1.tar.xz") as archive:
        archive.extractall("old", filter="data")
    with mock.patch("nextwatch.storage.migration.migrated", lambda document, state: state):
        old = snapshot.read(next(Path("old").rglob("checkpoints/*.safetensors")))
    old.document["config"]["ranker"]["module"] = "my_models:Ranker"
    assert "ranker.network.first.weight" in migrated(old.document, old.state)
    assert "my_models" not in sys.modules


def test_a_feature_can_be_added_unless_the_weights_would_no_longer_fit(events):
    plan, tier = (f"features.{name}={{kind='category',owner='user'}}" for name in ("plan", "tier"))
    before = train([events], *EXAMPLE).recommender().recommend(USERS)
    assert_frame_equal(train([], *EXAMPLE, plan).recommender().recommend(USERS), before)
    train([events[-10:]], *EXAMPLE, plan)
    with pytest.raises(ConfigError, match=r"features\.plan, features\.tier: with your own module my_models:Tower"):
        train([], *EXAMPLE, tier, "drop_features=['plan']")
    takes_all_inputs = "ranker.module=nextwatch.models.ranking.ranker:RankingMLP"
    train([events[:1000]], takes_all_inputs, directory="all")
    with pytest.raises(ConfigError, match=r"(?s)ranker\.module does not fit its weights.*first\.weight"):
        train([], takes_all_inputs, plan, directory="all")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("nowhere:Ranker", "No module named 'nowhere'"),
        ("my_models:Rankr", "has no attribute 'Rankr'"),
        ("my_models", "is no subclass of torch.nn.Module"),
        (f"{__name__}:Misspelt", "no input 'histroy', only item_id, .*item_watch_lift"),
        (f"{__name__}:SecondNewest", r"must return the shape \[2, 2\], not \[2, 3\]"),
    ],
)
def test_a_mistake_in_a_module_is_named_before_training(module, message):
    with pytest.raises(ConfigError, match=f"ranker.module: .*{message}"):
        train([], f"ranker.module={module}")
    assert not Path("model").exists()
