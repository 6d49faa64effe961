import random

import numpy as np
import pytest
import torch

from nextwatch.models.layers.embeddings import Bag, Embeddings, EmbeddingTrainer, bags
from nextwatch.models.layers.inputs import InputLayer
from nextwatch.models.layers.network import Network
from nextwatch.models.layers.optimiser import Optimiser
from nextwatch.models.layers.quantiles import Quantiles
from nextwatch.models.losses import logistic_loss, watch_time_loss
from nextwatch.models.ranking.ranker import RankingMLP
from nextwatch.models.settings import RankerSettings


def test_pooling_and_its_gradient_agree_with_torch():
    embeddings, keys = Embeddings(4, 10**6), np.array([[1, 2, 0, 3], [2, 2, 9, 0]])
    trainer = EmbeddingTrainer(embeddings, 0.1, 1, 1.0, 0)
    trainer.admit(np.array([1, 2, 3]))
    before = torch.tensor(embeddings.table["weights"][:3], requires_grad=True)
    expected = torch.stack([torch.cat([before[:2].mean(0), before[2]]), torch.cat([before[1], torch.zeros(4)])])
    lookup = embeddings.pool(keys, bags([(0, 3), (3, 4)]))
    assert lookup.pooled == pytest.approx(expected.detach().numpy())

    gradient = torch.arange(16.0).view(2, 8)
    expected.backward(gradient)
    trainer.update(lookup, gradient.numpy())
    step = 0.1 * before.grad / (before.grad.square().mean(1, keepdim=True) + 0.01).sqrt()
    assert embeddings.table["weights"][:3] == pytest.approx((before - step).detach().numpy(), abs=1e-6)


def test_a_decayed_mean_weighs_each_key_by_its_place_and_a_penalty_shrinks_the_rows():
    embeddings = Embeddings(4, 10**6)
    trainer = EmbeddingTrainer(embeddings, 0.1, 1, 1.0, 0)
    trainer.admit(np.array([1, 2, 3]))
    before = torch.tensor(embeddings.table["weights"][:3], requires_grad=True)
    expected = torch.cat([before[0], (before[0] + 0.25 * before[1]) / 1.25])
    lookup = embeddings.pool(np.array([[1, 9, 2]]), bags([Bag(0, 1), Bag(0, 3, decay=0.5)]))
    assert lookup.pooled[0] == pytest.approx(expected.detach().numpy())

    expected.backward(torch.arange(8.0))
    trainer.update(lookup, np.arange(8, dtype=np.float32)[None], penalty=5)
    rate = 0.1 / (before.grad.square().mean(1, keepdim=True) + 0.01).sqrt()
    after = ((before - rate * before.grad) / (1 + 5 * rate)).detach().numpy()
    assert embeddings.table["weights"][:3] == pytest.approx(np.vstack([after[:2], before[2].detach()]), abs=1e-6)


def test_a_reused_row_starts_afresh_and_every_key_keeps_its_own():
    dice, embeddings = random.Random(0), Embeddings(4, 8000)
    trainer, values = EmbeddingTrainer(embeddings, 0.1, 1, 0, 0), {}
    for _ in range(5000):
        keys = np.array([[dice.choice([1, dice.randrange(2, 400) * 64])]])  # Such keys collide in the table.
        key, was_there = keys.item(), embeddings.table.find(keys).item() >= 0
        trainer.admit(keys)
        lookup = embeddings.pool(keys, bags([(0, 1)]))
        assert lookup.pooled[0, 0] == (values[key] if was_there else 0)
        trainer.update(lookup, np.ones((1, 4), np.float32))
        values[key] = embeddings.pool(keys, bags([(0, 1)])).pooled[0, 0]
    assert len(embeddings.table) == embeddings.table.limit < 100
    assert embeddings.table.find(embeddings.table.owners).tolist() == list(range(len(embeddings.table)))


def test_numbers_are_fed_as_their_quantile_its_square_and_its_root():
    dice, quantiles = np.random.default_rng(0), Quantiles(["x"])
    values = dice.lognormal(0, 3, (50_000, 1)).astype(np.float32)
    for part in np.split(values, 50):
        quantiles.observe(part, dice)
    levels = np.array([0.1, 0.5, 0.9])
    forms = quantiles(np.quantile(values, levels).astype(np.float32)[:, None], np.empty((3, 4), np.float32), 0)
    expected = np.transpose([2 * levels - 1, 2 * levels**2 - 2 / 3, 2 * np.sqrt(levels) - 4 / 3])
    assert forms[:, :3] == pytest.approx(expected, abs=0.07)
    assert np.isfinite(quantiles(np.array([[np.nan], [1e30], [-1e30]], np.float32), forms, 0)).all()


def test_each_loss_is_least_at_the_truth_and_a_late_watch_adds_up():
    one, logit = torch.tensor(1.0), torch.tensor(np.log(3 / 7), requires_grad=True)
    assert torch.autograd.grad(logistic_loss(logit, 10 * one, 3 * one), logit)[0] == pytest.approx(0, abs=1e-6)
    assert torch.autograd.grad(watch_time_loss(logit, 7 * one, 3 * one), logit)[0] == pytest.approx(0, abs=1e-6)
    late = logistic_loss(logit, one, 0 * one) + logistic_loss(logit, 0 * one, one)
    assert late.item() == pytest.approx(logistic_loss(logit, one, one).item())


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 1e12])
def test_a_broken_batch_is_counted_and_never_reaches_the_weights(poison):
    network = Network(
        RankingMLP, InputLayer({}, Quantiles([]), (), {"x": (3,)}), RankerSettings(layers=[4]), 0, torch.device("cpu")
    )
    optimiser = Optimiser(network, 0.01)

    def step(target):
        return optimiser.step((optimiser.forward(torch.ones(2, 3)) - target).square().sum(), 2, [])

    assert step(1.0) == []
    weights, moments = network.flat.clone(), optimiser.state()["moments"].copy()
    assert step(poison) is None
    assert torch.equal(network.flat, weights) and (optimiser.state()["moments"] == moments).all()
    assert step(1.0) == [] and (optimiser.steps, optimiser.skipped) == (2, 1)
