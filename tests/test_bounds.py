"""Kernels check no bounds, so a wrong index would corrupt memory in silence. Here they run with the checks on."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from harness.helpers import SMALL, configured, simulated
from harness.threads import on_ranks
from nextwatch import Recommender, Trainer
from nextwatch.core.changes import log_changes, new_log

ROOT = Path(__file__).parent.parent
RULES = (
    *SMALL,
    *("threads=1", "ranks.merge_every=1000", "history=70", "publish.every=0"),
    *("sampling.user_negative_ratio=3", "sampling.action_weights={like=3.0}"),
    *("features.plan={kind='list', owner='user'}", "features.slot={kind='number', owner='context'}"),
    *("memory.join=100000", "memory.users=100000", "memory.items=40000", "memory.embeddings=30000"),
    *("retrieval.rehearsal_size=300", "ranker.rehearsal_size=300"),
)


def test_no_kernel_reaches_out_of_bounds():
    variables = {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_OPT": "1",  # Compiling takes most of the time. At 0 the code cannot be cached.
        "NUMBA_CACHE_DIR": str(ROOT / "build" / "bounds-checked"),
        "PYTHONPATH": str(ROOT),
    }
    done = subprocess.run([sys.executable, __file__], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def scenario():
    with pytest.raises(IndexError):  # The checks are on, also in what a kernel calls.
        log_changes(new_log()[:-1], np.arange(1))

    # One user does a third of everything, and so outgrows every history.
    user = pl.when(pl.col("user_id").str.contains("[012]$")).then(pl.lit("fan")).otherwise("user_id")
    events = simulated(12_000, users=400, items=300).with_row_index("slot")
    events = events.with_columns(user_id=user, plan=pl.lit("a|b|c|d|e|f|g|h|i"))
    with Trainer(configured(*RULES), "model") as trainer:
        trainer.feed(events[:3000])
        trainer.publish()
        server = Recommender.open("model")
        for part in events[3000:8000].iter_slices(1700):
            trainer.feed(part)
            trainer.feed([{"type": "user", "ts": part["ts"].max(), "user_id": "u3", "forget": True}])
            trainer.publish()
            assert server.refresh()
            ask(server)
        trainer.idle(lambda pipeline: pipeline.tick(60))
        trainer.idle(lambda pipeline: pipeline.drain())
        features = trainer.pipeline.features
        tables = features.users, features.catalogue, features.counters, trainer.towers.items, trainer.ranker.embeddings
        assert all(part.table.keys.meta["evicted"][0] for part in tables)
        assert min(trainer.status()["steps"].values()) > 0

    def rank(team):
        with Trainer(configured(*RULES), "model", team) as resumed:
            resumed.feed(events[8000:])

    on_ranks(2, rank)
    ask(Recommender.open("model"))


def ask(server):
    found = server.recommend(["fan", "u3", "stranger"], 5, context={"scene": "home", "slot": 1})
    assert len(found) == 15 and len(server.history("fan")) > 0
    for history in ([], [f"v{n}" for n in range(300)]):
        assert len(server.recommend(["fan"], 5, history=history, include_watched=True)) == 5
    assert any(len(server.similar(item, 500)) for item in found["item_id"])
    assert server.score([{"user_id": "stranger", "item_id": "unknown"}])["watch_probability"][0] > 0


if __name__ == "__main__":
    scenario()
