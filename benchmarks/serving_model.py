"""Trains a model for serving.py, with whichever release is on the path.

python -P benchmarks/serving_model.py EVENTS FOLDER

The events that have a `version` become one delta each. Those are left in FOLDER/later, for the benchmark to publish.
FOLDER/restarted has the first snapshot of the next run.
"""

import shutil
import sys
from pathlib import Path

import polars as pl

from nextwatch import Config, Trainer


def keep_newest(source, target):
    newest = max(source.glob("[0-9]*"))
    target.mkdir(parents=True, exist_ok=True)
    (target / newest.name).hardlink_to(newest)


def main(path, folder):
    events, trained = pl.read_parquet(path), Path(f"{folder}.training")
    shutil.rmtree(trained, ignore_errors=True)
    settings = {"publish": {"every": "1d"}, "checkpoint": {"every": "1d"}}
    # The index is built at the end, so that its centroids fit the trained vectors.
    with Trainer(Config(**settings, index={"exact_up_to": 10**9}), trained) as trainer:
        for part in events.filter(pl.col("version").is_null()).drop("version").iter_slices(100_000):
            trainer.feed(part)
    with Trainer(Config(**settings), trained) as trainer:
        trainer.model.indexer.finish()
        trainer.publish(whole=True)
        keep_newest(trained / "published", trained / "kept" / "published")
        for part in events.drop_nulls("version").partition_by("version", include_key=False):
            trainer.feed(part)
            trainer.publish()
            keep_newest(trained / "published" / "deltas", trained / "kept" / "later")
    with Trainer(Config(**settings), trained) as trainer:
        trainer.publish(whole=True)
        keep_newest(trained / "published", trained / "kept" / "restarted")
    (trained / "kept").rename(folder)
    shutil.rmtree(trained)


if __name__ == "__main__":
    main(*sys.argv[1:])
