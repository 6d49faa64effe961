"""The whole loop on a simulated stream, and a viewer whose taste changes."""

import itertools
import tempfile
from collections.abc import Iterator
from datetime import timedelta

import polars as pl
from rich.console import Console
from rich.table import Table

from nextwatch.config import Config, StorageSettings
from nextwatch.console import progress_bar
from nextwatch.simulation.site import Site
from nextwatch.training.trainer import Trainer

EVENTS, USERS, ITEMS = 150_000, 2500, 1000
VISITS = (("cooking", 4), ("football", 3), ("football", 7))


def run(config: Config) -> Iterator[tuple[str, pl.DataFrame]]:
    """Train, then yield the viewer's recommendations after each visit, with a caption."""
    config = config.model_copy(update={"storage": StorageSettings()})  # Made-up events must not reach a real model.
    site = Site(USERS, ITEMS, config.seed)
    with tempfile.TemporaryDirectory() as directory, Trainer(config, directory) as trainer:
        with progress_bar("Training (a first run compiles)") as advance:
            for events in site.events(EVENTS):
                trainer.feed(events)
                advance(trainer.pipeline.event_counts.events_read, EVENTS)
        now = events.select(pl.max("ts")).item()
        recommender = trainer.recommender()
        yield "A new viewer, who has watched nothing yet", recommender.recommend(["you"], 5)
        seconds = itertools.count(1)
        for topic, count in VISITS:
            videos = recommender.retrieve(["you"], count, only={"tags": topic, "language": "en"})["item_id"]
            times = [now + timedelta(seconds=next(seconds)) for _ in videos]
            visit = pl.DataFrame({"ts": times, "item_id": videos})
            trainer.feed(
                visit.with_columns(user_id=pl.lit("you"), user_language=pl.lit("en"), watched=True, watch_seconds=90)
            )
            yield f"After watching {count} videos on {topic}", recommender.recommend(["you"], 5)


def show(caption: str, recommendations: pl.DataFrame) -> None:
    table = Table("video", "watch probability", "expected seconds", title=caption, title_justify="left")
    for row in recommendations.iter_rows(named=True):
        table.add_row(row["item_id"], f"{row['watch_probability']:.0%}", f"{row['expected_watch_seconds']:.0f}")
    Console().print(table)
