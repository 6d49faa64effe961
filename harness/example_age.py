"""Figure 4 of Covington et al. 2016: an upload's true and predicted popularity, with and without example age."""

import tempfile

import numpy as np
import polars as pl

from nextwatch import Config, Trainer

HOURS, WATCHES_PER_HOUR, ITEMS, UPLOAD_AT = 30, 1500, 100, 8
START = 1_767_225_600
# As in the paper, old examples train everything and no count of popularity helps. So the model must be quick itself.
PAPER = {
    "popularity_prior": False,
    "rehearsal": 4,
    "rehearse_embeddings": True,
    "layers": [64, 32, 32],
    "dimension": 16,
}
PAPER |= {"learning_rate": 0.003, "embedding_rate": 0.3, "max_wait": 120}


def true_share(hours):
    return np.where(hours < UPLOAD_AT, 0, 0.005 + 0.4 * np.exp(-(hours - UPLOAD_AT) / 3))


def predicted_shares(seed=0, **retrieval):
    """At the end of each hour, the chance that the towers give the upload among all items."""
    dice, shares = np.random.default_rng(seed), []
    with tempfile.TemporaryDirectory() as folder, Trainer(Config(seed=seed, retrieval=retrieval), folder) as trainer:
        for hour in range(HOURS):
            times = hour + np.sort(dice.random(WATCHES_PER_HOUR))
            items = np.where(dice.random(len(times)) < true_share(times), 0, dice.integers(1, ITEMS, len(times)))
            users = hour * WATCHES_PER_HOUR + np.arange(len(times))
            trainer.feed(pl.DataFrame({"ts": START + 3600 * times, "user_id": users, "item_id": items}))
            found = trainer.recommender().retrieve(["visitor"], ITEMS)
            chances = np.exp(found["score"] - found["score"].max())
            shares.append(chances.filter(found["item_id"] == "0").sum() / chances.sum())
    return np.array(shares)


def error(shares):
    """The mean distance from the truth, once the upload is out."""
    return np.abs(shares - true_share(np.arange(1, HOURS + 1)))[UPLOAD_AT:].mean()
