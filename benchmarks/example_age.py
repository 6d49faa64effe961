"""Figure 4 of Covington et al. 2016: an upload's true and predicted popularity, with and without example age.

python -m benchmarks.example_age docs/example-age.svg
"""

import sys
import tempfile

import numpy as np
import polars as pl
from matplotlib.figure import Figure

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


def main(path):
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes, fine = figure.subplots(), np.linspace(0, HOURS, 600)
    axes.plot(fine - UPLOAD_AT, true_share(fine), color="black", linewidth=1, label="true")
    curves = {
        "with example age": predicted_shares(**PAPER),
        "without example age": predicted_shares(**PAPER, example_age=False),
        "default settings": predicted_shares(),
    }
    for name, shares in curves.items():
        axes.plot(np.arange(1, HOURS + 1) - UPLOAD_AT, shares, ".-", label=name)
        print(f"{name}: mean error {error(shares):.4f}")
    axes.set(xlabel="hours since upload", ylabel="share of all watches")
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])
