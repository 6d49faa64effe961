"""Predicted over true watch time (PCOC) on a site with a few films among its clips. A watch is reported when it ends.

python -m benchmarks.films [IMPRESSIONS] [HOURS] [SEED] [DURATIONS]

With DURATIONS 0, the events do not say how long a video is.
"""

import sys
import tempfile

import numpy as np
import polars as pl

from benchmarks.timing import report
from harness.helpers import START, configured
from nextwatch import Trainer

SMALL_TOWERS = "retrieval.rehearsal=0", "retrieval.layers=[16]", "retrieval.dimension=8", "retrieval.batch_size=1024"
HOUR, ITEMS, WATCH_RATE, MEAN_SHARE = 3600, 200, 0.25, 0.75


def pcoc(trainer, impressions, hours, seed, with_durations=True):
    """For films and for clips: predicted over true watch time, in the second half of the stream."""
    dice = np.random.default_rng(seed)
    durations = np.where(np.arange(ITEMS) % 10, dice.uniform(60, 600, ITEMS), dice.uniform(5400, 10800, ITEMS))
    ts, items = np.sort(dice.uniform(0, hours * HOUR, impressions)), dice.integers(ITEMS, size=impressions)
    columns = {"ts": ts, "user_id": dice.integers(impressions // 40, size=impressions), "item_id": items}
    shown = pl.DataFrame(columns).with_columns(
        type=pl.lit("impression"), request_id=pl.int_range(pl.len()), duration_seconds=durations[items]
    )
    seconds = durations[items] * dice.uniform(2 * MEAN_SHARE - 1, 1, impressions)
    watches = shown.with_columns(type=pl.lit("watch"), ts=ts + seconds, watch_seconds=seconds)
    events = pl.concat([shown, watches.filter(dice.random(impressions) < WATCH_RATE)], how="diagonal").sort("ts")
    events = events.filter(pl.col("ts") < hours * HOUR).with_columns(ts=((START + pl.col("ts")) * 1000).cast(int))
    events = events.rename({} if with_durations else {"duration_seconds": "length"})
    parts, ratios = list(events.iter_slices(len(events) // 200 + 1)), []
    for n, part in enumerate(parts):
        if n >= len(parts) // 2:  # Each part is predicted before it is learned.
            pairs = part.filter(type="impression").head(500)
            predicted = trainer.recommender().score(pairs.select("user_id", "item_id"))["expected_watch_seconds"]
            ratios.append(pl.DataFrame({"length": durations[pairs["item_id"]], "predicted": predicted}))
        trainer.feed(part)
    true = pl.col("length").sum() * WATCH_RATE * MEAN_SHARE
    bands = pl.concat(ratios).group_by(clip=pl.col("length") < HOUR).agg(pl.sum("predicted") / true)
    return tuple(bands.sort("clip")["predicted"])


def main(impressions=400_000, hours=120, seed=0, with_durations=1):
    with tempfile.TemporaryDirectory() as folder, Trainer(configured(*SMALL_TOWERS), folder) as trainer:
        films, clips = pcoc(trainer, impressions, hours, seed, with_durations)
    report("PCOC, films of 1.5 to 3 hours", films), report("PCOC, clips of 1 to 10 minutes", clips)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
