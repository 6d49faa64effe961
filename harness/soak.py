"""Trains on users and items that never come back, and checks that memory and disk level off at their budgets."""

import contextlib

import numpy as np
import polars as pl
import psutil

from harness import LITTLE_REHEARSAL
from nextwatch import Config, Trainer

RATE, START, PARTS = 5000, 1_767_225_600_000, 10
BUDGETS = ["memory.users=128MB", "memory.items=64MB", "memory.embeddings=128MB", "memory.join=256MB", "join.disk=1GB"]
LIGHT = ["retrieval.layers=[32]", "ranker.layers=[32]", "ranker.rehearsal=0.1"]  # They save time, and little memory.
RULES = [*BUDGETS, *LIGHT, LITTLE_REHEARSAL, "join.window=1m", "checkpoint.every=20s"]
TOLERANCE = 1.1


def events(start, stop):
    """Each user and item is about for some thousand events. One event in 500 is junk."""
    random, n = np.random.default_rng(start), np.arange(start, stop)
    item, watched = n // 20 + random.integers(500, size=len(n)), random.random(len(n)) < 0.2
    columns = {
        "ts": START + n * 1000 // RATE,
        "user_id": n // 10 + random.integers(1000, size=len(n)),
        "item_id": item,
        "channel": item // 5,
        "watched": watched,
        "watch_seconds": np.where(n % 500, watched * random.exponential(60, len(n)), -1),
    }
    return pl.DataFrame(columns)


def disk(folder):
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def run(folder, total, rules=RULES, chunk=10_000):
    """For each tenth of the stream: the events so far, the peaks of memory and of disk, and the tables' occupancy."""
    with Trainer(Config.load(None, rules), folder) as trainer:
        for part in range(PARTS):
            peaks, stop = np.zeros(2, int), (part + 1) * total // PARTS
            for start in range(part * total // PARTS, stop, chunk):
                trainer.feed(events(start, min(start + chunk, stop)))
                peaks = np.maximum(peaks, (psutil.Process().memory_info().rss, disk(folder)))
            yield stop, *peaks.tolist(), trainer.status()["occupancy"]


def is_flat(peaks):
    return max(peaks[-3:]) <= TOLERANCE * max(peaks[4:-3])
