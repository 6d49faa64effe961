"""How much text raises the recall of films that nobody has watched yet.

python -m benchmarks.cold_start FOLDER [INPUT...]

FOLDER is snapshots/100K of MovieTweetings (Dooms, De Pessemier and Martens, 2013; MIT), and each rating is a watch.
A model learns the first half. Each other film is one case, if a user from that half watches it later:
is it in the first such user's top K of all the unwatched films? A film counts once, so a list that is the same for
everyone scores no better than chance, and all of the gain is from matching films to users.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from nextwatch import Config, Trainer
from nextwatch.evaluation.ratios import Jackknife, Ratio

K = 100
FEATURES = {"about": {"kind": "text", "owner": "item"}, "embedding": {"kind": "vector", "owner": "item"}}


def embedded(films):
    from examples.embed_titles import embed  # It needs the `examples` extra.

    return films.select("item_id", embedding=embed((films["title"] + " " + films["about"]).to_list()))


INPUTS = {
    "title": lambda films: films.select("item_id", "title"),
    "text": lambda films: films,  # the title, and the genres as a text feature
    "vector": embedded,
}


def read(path, *columns):
    lines = pl.Series(path.read_text("utf-8").splitlines())
    return lines.str.splitn("::", len(columns)).struct.rename_fields(columns).struct.unnest()


def recall(items, learned, cases):
    features = {name: FEATURES[name] for name in items.columns if name in FEATURES}
    config = Config(features=features, retrieval={"max_wait": "1d"})  # Five minutes of this log hold two ratings.
    with tempfile.TemporaryDirectory() as folder, Trainer(config, folder) as trainer:
        trainer.feed(items.with_columns(type=pl.lit("item"), ts=learned["ts"].min()))
        trainer.feed(learned)
        users, watched = cases["user_id"].unique(maintain_order=True), learned["item_id"].unique()
        lists = trainer.recommender().retrieve(users, K, exclude=watched)
    scores = cases.join(lists, on=["user_id", "item_id"], how="left", maintain_order="left")["score"]
    return Ratio(scores.is_not_null().to_numpy(), np.ones(len(cases)))


def main(folder, *inputs):
    films = read(Path(folder, "movies.dat"), "item_id", "title", "about").unique("item_id", maintain_order=True)
    films = films.sample(fraction=1, shuffle=True, seed=0)  # Ids rise with the year, and ties go by this order.
    watches = read(Path(folder, "ratings.dat"), "user_id", "item_id", "rating", "ts")
    watches = watches.select("user_id", "item_id", pl.col("ts").cast(pl.Int64)).sort("ts", maintain_order=True)
    learned, later = watches[: len(watches) // 2], watches[len(watches) // 2 :]
    cases = later.join(learned, on="user_id", how="semi", maintain_order="left")
    cases = cases.join(learned, on="item_id", how="anti", maintain_order="left")
    cases = cases.unique("item_id", keep="first", maintain_order=True)
    unwatched, jackknife = len(films) - learned["item_id"].n_unique(), Jackknife(cases["user_id"].to_numpy())
    print(f"{len(cases)} cases among {unwatched} unwatched films; chance gives a recall@{K} of {K / unwatched:.3f}")
    bare = recall(films.select("item_id"), learned, cases)
    print(f"{'ids':8}{bare.value:.3f}", flush=True)
    for name in inputs or ("title", "text"):
        found = recall(INPUTS[name](films), learned, cases)
        gain, margin = found.value - bare.value, jackknife.margin(found, bare)
        print(f"{name:8}{found.value:.3f}  {gain:+.3f} ± {margin:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
