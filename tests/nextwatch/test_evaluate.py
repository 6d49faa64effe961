from pathlib import Path

import numpy as np
import polars as pl
import pytest

from harness.helpers import SMALL, START, as_flags, configured, nextwatch, simulated, watch
from nextwatch.evaluation.against import differing_settings, load_against
from nextwatch.simulation.site import Site


def evaluate(events, *arguments, lists=50):
    events.write_parquet("log.parquet")
    settings = as_flags(*SMALL, "evaluate.step=15m", f"evaluate.lists={lists}")
    return nextwatch("evaluate", "log.parquet", *settings, *arguments)


def against(settings):
    Path("other.toml").write_text(settings)
    return "--against", "other.toml"


def test_evaluate_shows_what_freshness_is_worth_and_writes_a_report_that_stands_alone():
    events = simulated(80_000, users=500, items=400).with_columns(pl.col("scene").replace("next", "<script>x"))
    results = evaluate(
        events, "--json", "-o", "report.html", *as_flags('objectives={like=30, "<script>y"=1}'), lists=300
    ).json
    models = results["models"]
    assert models["online"]["recall"] > models["hourly"]["recall"] > models["frozen"]["recall"]
    assert models["online"]["recall"] > models["trending"]["recall"] and models["trending"]["auc"] is None
    assert models["online"]["new_item_recall"] > 1.3 * models["frozen"]["new_item_recall"]
    assert models["online"]["auc"] > 0.65 and models["online"]["pcoc"] == pytest.approx(1, abs=0.15)
    assert models["online"]["served_recall"] > 2 * 20 / 400 and models["online"]["like_auc"] > 0.6
    assert 0 < models["online"]["served_new_share"] < 1 and 0.1 < models["online"]["served_coverage"] <= 1
    assert results["judged"]["lists"] == 300 and results["differences"]["frozen"]["recall"]["low"] > 0
    assert any("There is no <script>y_auc" in note for note in results["notes"])
    for rows in results["calibration"].values():
        assert sum(row["impressions"] for row in rows) == results["judged"]["impressions"]
    page = Path("report.html").read_text()
    assert "&lt;script&gt;x" in page and "<script" not in page and "http" not in page and page.count("<img") == 8
    assert "AUC of like" in page and "Online minus" in page and "It cannot show" in page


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
        pl.concat([shown.with_columns(type=pl.lit("impression")), watches], how="diagonal"), "--json", lists=400
    ).json["models"]["online"]
    assert online["auc"] == pytest.approx(0.5, abs=0.015)
    assert online["recall"] < 20 / 1000 * 1.25 and online["served_recall"] < 20 / 1000 * 2.5


def test_a_served_list_knows_nothing_of_the_request_that_it_is_judged_on():
    """Each page is of items that are new with it. It comes twice, and is watched in the next step."""
    n = pl.int_range(400)
    pages = pl.select(ts=START + 300 * (n // 2), user_id=n // 2 % 50, item_id=n, type=pl.lit("impression"))
    watches = pages.with_columns(pl.col("ts") + 1000, type=pl.lit("watch"))
    results = evaluate(pl.concat([pages, pages, watches]), "--json", lists=30).json
    assert results["judged"]["list_watches"] == 2 * results["judged"]["lists"] > 50
    assert {row["served_recall"] for row in results["models"].values()} == {0}


def test_evaluate_takes_a_log_of_watches_alone_and_prints_tables():
    text = evaluate(simulated(5000).filter(type="watch"), "-o", "report.html").out
    models, differences, notes = (part.splitlines() for part in text.split("\n\n"))
    assert [line.split()[0] for line in models] == ["model", "online", "hourly", "daily", "frozen", "trending"]
    assert models[0].split()[1:3] == ["recall", "served_recall"] and "+/-" in differences[2]
    assert "A/B test" in " ".join(notes) and "Calibration" not in Path("report.html").read_text()


def test_a_tiny_log_with_no_warm_up_gets_differences_without_intervals():
    events = pl.DataFrame([watch(1000 * n, f"u{n % 3}", f"v{n % 5}") for n in range(12)])
    results = evaluate(
        events, "--json", "-o", "report.html", *as_flags("evaluate.warm_up=0", "map.incumbent_score=NULL")
    ).json
    assert any("no incumbent:" in note for note in results["notes"])
    assert results["differences"]["frozen"]["recall"]["low"] is None
    assert any("too few users" in note for note in results["notes"])


@pytest.mark.parametrize(
    ("first", "last", "reasons"),
    [
        (0, 20, {"daily": "never took place"}),
        (12, 28, {"daily": "never grew as stale"}),
        (0, 0.9, {"hourly": "never took place", "daily": "never took place"}),
        (0, 60, {}),
    ],
)
def test_a_row_for_which_the_log_is_too_short_is_named_and_not_compared(first, last, reasons):
    times = np.linspace(3600 * first, 3600 * last, 40).tolist()
    events = pl.DataFrame([watch(ts, f"u{n}", f"v{n % 7}") for n, ts in enumerate(times)])
    results = evaluate(events, "--json", "-o", "report.html", lists=0).json
    assert results["too_short"].keys() == reasons.keys() == {"hourly", "daily"} - results["differences"].keys()
    page = Path("report.html").read_text()
    for name, reason in reasons.items():
        assert reason in results["too_short"][name] and f"too short for the {name} model" in page
    assert ("Refreshed daily" in page) == ("daily" not in reasons)


def test_a_config_against_itself_differs_in_nothing():
    events = simulated(8000).rename({"item_id": "video"})
    results = evaluate(events, "--json", "--map", "item_id=video", *against("")).json
    assert results["models"]["against"] == results["models"]["online"] and results["differing_settings"] == []
    differences = results["differences"]["against"]
    assert {"recall", "served_recall", "auc", "ndcg_in_request", "pcoc"} <= differences.keys()
    assert all(one == {"difference": 0, "low": 0, "high": 0} for one in differences.values())


def test_against_finds_a_worse_config_and_judges_both_on_the_same_samples():
    other = against("""
        objectives = {watch_seconds = -1, like = 0}
        join.horizon = 0
        sampling.max_per_user = 5
        features.hour = {kind = "category", owner = "context"}
    """)
    events = simulated(12_000).with_columns(hour=pl.col("ts").dt.hour())
    alone, results = evaluate(events, "--json").json, evaluate(events, "--json", *other).json
    models, differences = results["models"], results["differences"]["against"]
    assert differences["auc_in_request"]["low"] > 0.2 and differences["served_recall"]["difference"] > 0
    for (
        name,
        one,
    ) in differences.items():  # It is taken on shared samples, so this holds only if the rows have no others.
        assert one["difference"] == pytest.approx(models["online"][name] - models["against"][name])
    assert 0 < results["judged"]["watches"] < alone["judged"]["watches"]
    assert models["against"]["like_auc"] > 0.5 and models["online"]["like_auc"] is None
    assert "features.hour" in results["differing_settings"]


def test_the_other_config_reads_the_log_alike_but_takes_nothing_else_from_the_first():
    first = configured(
        *("history=9", "seed=3", "evaluate.warm_up=0.1", 'features.mood={kind="category", owner="user"}'),
        *('map={item_id="video", mood="feeling"}', 'sources.a={files="x", map={mood="m", ts="at"}}'),
    )
    other = load_against(Path(against("seed = 4\nevaluate.warm_up = 0.9")[1]), first, ["seed=3", "threads=1"])
    assert (other.seed, other.threads, other.map, other.sources["a"].map) == (4, 1, {"item_id": "video"}, {"ts": "at"})
    differing = ["features.mood", "history", "map.mood", "seed", "sources.a.map.mood", "threads"]
    assert differing_settings(first, other) == differing


def test_against_refuses_a_config_that_reads_other_events():
    result = evaluate(simulated(1000), *against("""sources.a = {files = "log.parquet", where = "type = 'watch'"}"""))
    assert result.status == 2 and "must read the same events" in result.err


def test_an_incumbent_that_knows_the_truth_wins_and_one_that_is_noise_loses():
    site = Site(200, 100)
    events = pl.concat(site.events(12_000))
    users, items = (
        events[name].str.extract(r"(\d+)$").fill_null("0").cast(int).to_numpy() for name in ("user_id", "item_id")
    )
    noise = pl.Series(np.random.default_rng(0).random(len(events))).scatter(np.flatnonzero(users % 2), None)
    events = events.with_columns(truth=site.watch_probability(users, items), noise=noise)
    truth, noise = (
        evaluate(events, "--json", "--map", f"incumbent_score={x}", lists=0).json for x in ("truth", "noise")
    )
    assert truth["differences"]["incumbent"]["auc"]["high"] < 0 and truth["models"]["incumbent"]["pcoc"] is None
    assert any("Position bias favours the incumbent" in note for note in truth["notes"])
    assert noise["models"]["incumbent"]["auc_in_request"] == pytest.approx(0.5, abs=0.07)
    assert noise["differences"]["incumbent"]["auc_in_request"]["low"] > 0
    assert any(f"Only {noise['judged']['incumbent_impressions']:,} of" in note for note in noise["notes"])


@pytest.mark.parametrize(("request_id", "auc"), [("NULL", 1), ("user_id", 0.75)])
def test_impressions_with_no_request_id_are_one_request_if_they_share_user_and_time(request_id, auc):
    """Each user has two pages, a second apart. The incumbent orders each rightly, but scores the second higher."""
    n = pl.int_range(4000)
    events = pl.select(
        ts=START + 20 * (n // 4) + n // 2 % 2, user_id=n // 4, item_id=n % 4, watched=n % 2, incumbent_score=n % 4
    )
    results = evaluate(events, "--json", "--map", f"request_id={request_id}", lists=0).json
    assert results["models"]["incumbent"]["auc_in_request"] == pytest.approx(auc)


def test_the_warm_up_counts_no_filtered_rejected_or_catalogue_rows():
    watches = pl.DataFrame([watch(60 * n, f"u{n % 7}", f"v{n % 11}", bot=False) for n in range(600)])
    unused = [watch(n, bot=True) for n in range(200)] + [watch(n, user=None, bot=False) for n in range(200)]
    pl.DataFrame({"item_id": [f"v{n % 11}" for n in range(200)]}).write_csv("items.csv")
    source = as_flags('sources.site={files="log.parquet", where="bot = false"}')
    results = evaluate(pl.concat([pl.DataFrame(unused), watches]), "--json", "--items", "items.csv", *source).json
    assert (results["filtered"], results["rejected"], results["accepted"]) == (200, 200, 800)
    assert (results["judged"]["from"], results["judged"]["watches"]) == ("2026-01-01T05:00:00+00:00", 300)
