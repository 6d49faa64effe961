"""Recall and AUC with one rank and with several, on a log of impressions and watches with request ids.

python -m benchmarks.ranks_quality CONFIG.toml FOLDER [RANKS...]

The first half of the log goes in full rounds. Each hour of the second is tested through a server, then learned.
"""

import contextlib
import sys
import tempfile

import polars as pl

from benchmarks.timing import report
from harness.threads import on_ranks
from nextwatch import Config, Recommender, Trainer
from nextwatch.core.settings import SECOND
from nextwatch.evaluation.measures import K, concordance
from nextwatch.stream.schema import ACCEPTED, IMPRESSION, WATCH
from nextwatch.stream.sources.files.replay import Replay, find_logs
from nextwatch.stream.sources.ordering import stack

KEY = ["user_id", "item_id", "request_id"]


def judged(server, hour, watches):
    shown = hour.filter(type=IMPRESSION, _fate=ACCEPTED).select(*KEY, "scene")
    shown = shown.join(watches, on=KEY, how="left", maintain_order="left").fill_null(False)
    firsts = shown.filter("watched").unique("user_id", keep="first")
    hits = firsts.join(server.retrieve(firsts["user_id"], K), on=["user_id", "item_id"])
    return server.score(shown), len(hits), len(firsts)


def quality(config, events, ranks):
    hours = events[len(events) // 2 :].group_by(pl.col("ts") // (3600 * SECOND), maintain_order=True)
    hours, verdicts = [hour for _, hour in hours], []
    watches = events.filter(type=WATCH, _fate=ACCEPTED).select(*KEY, watched=True).unique()

    def work(team):
        with Trainer(config, folder, team) as trainer:
            trainer.learn(events[: len(events) // 2])
            trainer.publish()
            server = Recommender.open(folder)
            for hour in hours:
                if team.leads:
                    server.refresh()
                    verdicts.append(judged(server, hour, watches))
                trainer.learn(hour)
                trainer.publish()

    with tempfile.TemporaryDirectory() as folder:
        on_ranks(ranks, work)
    scored, hits, asked = zip(*verdicts, strict=True)
    auc = concordance(*(pl.concat(scored)[name].to_numpy() for name in ("watched", "watch_probability")))
    report(f"{ranks} ranks", sum(hits) / sum(asked), f"recall@{K}; AUC {auc:.4f}")


def main(path, folder, *ranks):
    config = Config.load(path, threads=1)
    with contextlib.chdir(folder), Replay(config, find_logs(config, [])) as replay:
        events = stack(list(replay))
    for size in ranks or (1, 2, 8):
        quality(config, events, int(size))


if __name__ == "__main__":
    main(*sys.argv[1:])
