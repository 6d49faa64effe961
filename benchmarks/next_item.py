"""The papers' test of sequence models: each user's last item is held out, and ranked among all that they have not seen.

python -m benchmarks.next_item FILE
python -m benchmarks.next_item FILE SECONDS

FILE has a line `user item` for each watch, in order, as data/ml-1m.txt of SASRec (Kang and McAuley, 2018) has.
With SECONDS, RecTools' SASRec trains for so long in place of nextwatch. It needs an environment of its own.
"""

import sys
import tempfile
from datetime import timedelta

import numpy as np
import pandas as pd

from benchmarks.timing import report, seconds

K = 10


def nextwatch_lists(past):
    from nextwatch import Config, Trainer

    with tempfile.TemporaryDirectory() as folder, Trainer(Config(), folder) as trainer:
        report("training", seconds(lambda: trainer.feed(past.sort_values("ts", kind="stable"))), "s")
        recommender, lists, overlaps = trainer.recommender(), {}, []
        for user, items in past.groupby("user_id")["item_id"].agg(list).items():
            lists[user], narrow = (
                recommender.retrieve([user], K, exclude=items, history=history)["item_id"].cast(int).to_list()
                for history in (None, items[-1:])
            )
            overlaps.append(len({*lists[user]} & {*narrow}) / K)
    report("also in the list for the last watch alone", np.mean(overlaps))
    return lists


def sasrec_lists(past, limit):
    from pytorch_lightning import Trainer
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    def trainer():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return Trainer(max_time=timedelta(seconds=limit), max_epochs=-1, accelerator="cpu", **quiet)

    dataset = Dataset.construct(past.assign(datetime=pd.to_datetime(past["ts"], unit="s"), weight=1.0))
    # About the paper's size. RecTools' default is four times as wide, and would get far fewer epochs.
    size = {"n_factors": 64, "n_heads": 2, "session_max_len": 200, "batch_size": 32, "lr": 0.003}
    model = SASRecModel(**size, get_trainer_func=trainer).fit(dataset)
    report("epochs", model.fit_trainer.current_epoch)
    found = model.recommend(past["user_id"].unique(), dataset, K, filter_viewed=True)
    return found.groupby("user_id")["item_id"].agg(list).to_dict()


def main(path, limit=None):
    log = pd.read_csv(path, sep=" ", names=["user_id", "item_id"])
    left = log.groupby("user_id").cumcount(ascending=False)
    # The file has no times. Each user's watches are put ten minutes apart, and all users end together.
    log["ts"] = 1_700_000_000 - 600 * left + log["user_id"] % 600
    past, last = log[left > 0], log[left == 0]
    lists = sasrec_lists(past, float(limit)) if limit else nextwatch_lists(past)
    hits = np.array([lists[user] for user in last["user_id"]]) == last[["item_id"]].to_numpy()
    report(f"HR@{K}", hits.sum() / len(last))
    report(f"NDCG@{K}", (hits / np.log2(2 + np.arange(K))).sum() / len(last))


if __name__ == "__main__":
    main(*sys.argv[1:])
