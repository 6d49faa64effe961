"""Trains a model of a million items and a million users into FOLDER, unless it is there, and measures it.

python -m benchmarks.large FOLDER [SIZE]
"""

import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import faiss
import numpy as np
import polars as pl

from benchmarks.timing import best_of, report, seconds
from nextwatch import Config, Recommender, Trainer
from nextwatch.index_updater.search import exact
from nextwatch.simulation.site import START, Site

EVENTS_PER_ITEM = 6


def train(folder, size):
    """A simulated day that ends now."""
    site, start = Site(size, size), datetime.fromtimestamp(START / 1e6, UTC)
    shift = datetime.now(UTC) - timedelta(days=1) - start
    with Trainer(Config(), folder) as trainer:
        trainer.feed(pl.select(type=pl.lit("user"), user_id=site.user_ids, ts=start + shift))
        for events in site.events(EVENTS_PER_ITEM * size):
            trainer.feed(events.with_columns(pl.col("ts", "published_at") + shift))


def measure_trainer(folder):
    start = time.perf_counter()
    with Trainer(Config(), folder) as trainer:
        report("restart", time.perf_counter() - start, "s")
        report("users", trainer.status()["users"]), report("items", trainer.status()["items"])
        report("a checkpoint stalls training for", seconds(lambda: trainer.checkpoint(wait=False)), "s")
        report("and is on disk after", seconds(lambda: trainer.directory.checkpoints.finish_write(wait=True)), "s")


def measure_index(recommender):
    served = recommender._served
    index, requests = served.model.indexer.index, served.features.schema.blank_events(300)
    requests.head["user"] = np.random.default_rng(7).choice(served.features.users.table.owners, requests.size)
    queries = served.model.towers.user_vectors(served.features.queries(requests))
    truth, found = exact(queries, index.vectors, 100), index.search(queries, 100)
    report("recall@100", np.mean([np.isin(*pair).mean() for pair in zip(truth.rows, found.rows, strict=True)]))
    flat = faiss.IndexFlatIP(queries.shape[1])
    flat.add(index.vectors)
    for title, batches in (("one query", queries[:50, None]), ("300 queries", [queries])):
        ours, theirs = (
            best_of(3, lambda one=one, batches=batches: [one.search(batch, 100) for batch in batches]) / len(batches)
            for one in (index, flat)
        )
        report(f"search, {title}", 1000 * ours, f"ms; {theirs / ours:.0f} times as fast as IndexFlatIP")


def main(folder, size=1_000_000):
    if not Path(folder).exists():
        report("training", (EVENTS_PER_ITEM + 1) * int(size) / seconds(lambda: train(folder, int(size))), "events/s")
    measure_trainer(folder)
    start = time.perf_counter()
    recommender = Recommender.open(folder)
    report("Recommender.open", time.perf_counter() - start, "s")
    measure_index(recommender)
    users = [f"u{n}" for n in range(10_000)]
    report("recommend, one user", best_of(3, lambda: [recommender.recommend([user]) for user in users[:200]]) * 5, "ms")
    report("recommend, 10,000 users", seconds(lambda: recommender.recommend(users)), "s")


if __name__ == "__main__":
    main(*sys.argv[1:])
