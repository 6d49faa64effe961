import itertools
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from harness.helpers import SMALL, START, as_flags, configured, nextwatch, simulated, watch
from nextwatch import Trainer
from nextwatch.evaluation import measures
from nextwatch.evaluation.monitor import Monitor


def evaluate(events, *arguments):
    events.write_parquet("log.parquet")
    return nextwatch("evaluate", "log.parquet", *as_flags(*SMALL, "evaluate.step=15m"), *arguments)


@pytest.mark.parametrize("seed", range(3))
def test_concordance_is_the_share_of_pairs_in_order(seed):
    actual, predicted = np.random.default_rng(seed).integers([[2 + 3 * seed], [7]], size=(2, 60))
    pairs = [
        (p > q) + (p == q) / 2
        for (a, p), (b, q) in itertools.permutations(zip(actual, predicted, strict=True), 2)
        if a > b
    ]
    assert measures.concordance(actual, predicted) == pytest.approx(np.mean(pairs))
    assert measures.concordance(actual, 0 * predicted) == 0.5 and measures.concordance(0 * actual, predicted) is None


def test_the_per_user_loss_is_the_share_of_watch_time_that_was_outscored():
    table = pl.DataFrame(
        {"user": [1, 1, 1, 1, 2], "expected": [4.0, 3, 2, 1, 9], "seconds": [10, 0, 30, 0, 0], "ts": 0}
    )
    assert measures.per_user_loss(table.with_columns(watched=pl.col("seconds") > 0)) == 30 / (2 * 10 + 2 * 30)


def test_evaluate_shows_what_freshness_is_worth_and_writes_a_report_that_stands_alone():
    events = simulated(80_000, users=500, items=400).with_columns(pl.col("scene").replace("next", "<script>x"))
    results = evaluate(events, "--json", "-o", "report.html").json
    models = results["models"]
    assert models["online"]["recall"] > models["hourly"]["recall"] > models["frozen"]["recall"]
    assert models["online"]["recall"] > models["trending"]["recall"] and models["trending"]["auc"] is None
    assert models["online"]["new_item_recall"] > 1.3 * models["frozen"]["new_item_recall"]
    assert models["online"]["auc"] > 0.65 and models["online"]["pcoc"] == pytest.approx(1, abs=0.15)
    for rows in results["calibration"].values():
        assert sum(row["impressions"] for row in rows) == results["judged"]["impressions"]
    page = Path("report.html").read_text()
    assert "&lt;script&gt;x" in page and "<script" not in page and "http" not in page and page.count("<img") == 6


def test_evaluate_finds_nothing_where_there_is_nothing_to_learn():
    dice, size = np.random.default_rng(0), 40_000
    shown = pl.DataFrame(
        {
            "ts": START + 3 * np.arange(size),
            "user_id": dice.integers(9000, size=size),
            "item_id": dice.integers(1000, size=size),
        }
    )
    watches = shown.sample(fraction=0.5, seed=0).with_columns(pl.col("ts") + 250, type=pl.lit("watch"), watch_seconds=9)
    online = evaluate(
        pl.concat([shown.with_columns(type=pl.lit("impression")), watches], how="diagonal"), "--json"
    ).json["models"]["online"]
    assert online["auc"] == pytest.approx(0.5, abs=0.015)
    assert online["recall"] < 20 / 1000 * 1.25


def test_evaluate_takes_a_log_of_watches_alone_and_prints_a_table():
    lines = evaluate(simulated(5000).filter(type="watch"), "-o", "report.html").out.splitlines()
    assert [line.split()[0] for line in lines] == ["model", "online", "hourly", "daily", "frozen", "trending"]
    assert "Calibration" not in Path("report.html").read_text()


def test_the_monitor_keeps_rolling_figures_and_signals_drift_only_when_quality_falls():
    dice, size = np.random.default_rng(0), 120_000
    items = dice.integers(60, size=size)
    watched = dice.random(size) < np.where((items % 2 == 0) & (np.arange(size) < 100_000), 0.7, 0.2)
    events = pl.DataFrame({"ts": START + np.arange(size), "user_id": dice.integers(10**6, size=size), "item_id": items})
    events = events.with_columns(watched=watched, watch_seconds=10 * watched)
    trainer = Trainer(configured(*SMALL), "model")
    monitor = Monitor(trainer.model, trainer.pipeline)
    trainer.on_samples = monitor.observe
    for number, part in enumerate(events.iter_slices(500)):
        if number == 200:
            figures = monitor.figures()
            assert monitor.alerts() == {} and figures["auc"] == pytest.approx(0.75, abs=0.02)
            assert figures["pcoc"] == pytest.approx(1, abs=0.03) and 0.4 < figures["recall"] < 0.65
        trainer.feed(part)
        trainer.recommender().retrieve(["anyone"])
    assert "auc" in monitor.alerts()["drift"]


def test_the_warm_up_counts_no_filtered_rejected_or_catalogue_rows():
    watches = pl.DataFrame([watch(60 * n, f"u{n % 7}", f"v{n % 11}", bot=False) for n in range(600)])
    unused = [watch(n, bot=True) for n in range(200)] + [watch(n, user=None, bot=False) for n in range(200)]
    pl.DataFrame({"item_id": [f"v{n % 11}" for n in range(200)]}).write_csv("items.csv")
    source = as_flags('sources.site={files="log.parquet", where="bot = false"}')
    results = evaluate(pl.concat([pl.DataFrame(unused), watches]), "--json", "--items", "items.csv", *source).json
    assert (results["filtered"], results["rejected"], results["accepted"]) == (200, 200, 800)
    assert (results["judged"]["from"], results["judged"]["watches"]) == ("2026-01-01T05:00:00+00:00", 300)
