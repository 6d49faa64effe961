import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import polars as pl
import pytest

from harness.helpers import FEW_STEPS, as_flags, nextwatch, simulated, watch
from nextwatch import Recommender


def replay(*logs):
    return nextwatch("replay", *logs, "-m", "model", "--json", *as_flags(*FEW_STEPS))


def test_help_imports_nothing_heavy():
    code = (
        "import sys, nextwatch.cli; print(sorted({'torch', 'polars', 'numba', 'numpy', 'kafka'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert nextwatch("--version") == (0, f"nextwatch {project['version']}\n", "")


@pytest.mark.quality
def test_the_demo_follows_a_change_of_taste():
    steps = nextwatch("demo", "--json").json
    topics = [[row["item_id"].split("-")[0] for row in step["items"]] for step in steps]
    assert topics[1].count("cooking") >= 3 and topics[-1].count("football") >= 3


def test_simulate_replay_recommend_and_status():
    assert nextwatch("simulate", "-o", "day.jsonl.gz", "--events", 5000, "--json").json["events"] == 5000
    counts = replay("day.jsonl.gz").json
    assert counts["events_read"] == 5000 == counts["accepted"] + counts["duplicate"]
    rows = nextwatch("recommend", "u1", "u2", "-m", "model", "-k", 3, "--json").json
    assert [row["user_id"] for row in rows] == ["u1"] * 3 + ["u2"] * 3 and rows[0]["expected_watch_seconds"] > 0
    assert f"{counts['duplicate']}\n" in nextwatch("status", "-m", "model").out


def test_a_finished_file_is_skipped_with_a_word_and_a_grown_one_gives_its_new_lines():
    events = simulated(3000).drop("tags")
    events[:2000].write_csv("log.csv")
    replay("log.csv")
    Path("copy.csv").write_bytes(Path("log.csv").read_bytes())
    again = replay("copy.csv")
    assert again.json["events_read"] == 0 and "copy.csv is skipped" in again.err
    events.write_csv("log.csv")
    assert replay("log.csv").json["events_read"] == 1000


def test_a_log_that_is_all_too_late_is_refused_and_changes_nothing():
    pl.DataFrame([watch(86400 + 100 * n) for n in range(9)]).write_csv("today.csv")
    pl.DataFrame([watch(n) for n in range(9)]).write_csv("yesterday.csv")
    replay("today.csv")
    result = replay("yesterday.csv")
    assert result.status == 1 and "too late" in result.err
    assert nextwatch("status", "-m", "model", "--json").json["events_read"] == 9


def test_ids_cannot_drive_the_terminal():
    pl.DataFrame([watch(0, item="\x1b[2J[red]\nx")]).write_parquet("log.parquet")
    replay("log.parquet")
    assert r"\x1b[2J[red]\nx" in nextwatch("recommend", "new", "-m", "model").out


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("replay nothing.csv -m model", 1, "nothing.csv: there is no such file"),
        ("replay -m model", 2, "there is nothing to read"),
        ("replay x -m model --set join.window=soon", 2, "join.window: 'soon' is not a duration"),
        ("replay x -m model --map ts", 2, "FIELD=EXPRESSION"),
        ("replay x -m model -c none.toml", 2, "none.toml"),
        ("replay x", 2, "--model"),
        ("recommend u -m nowhere", 1, "holds no published model"),
        ("status -m nowhere", 1, "holds no model"),
        ("run -m model --topic t", 2, "--brokers"),
        ("run -m model --topic t --from lunchtime", 2, "earliest, latest, or a time"),
        ("run -m model --topic t --brokers 127.0.0.1:1 --set kafka.options.group_id=g", 2, "kafka.options.group_id"),
        ("evaluate x -o log.csv", 2, ".html"),
        ("evaluate x --against none.toml", 2, "none.toml"),
        ("simulate -o day.xlsx", 2, ".parquet"),
    ],
)
def test_mistakes_are_explained_with_the_right_exit_status(command, status, words):
    result = nextwatch(*command.split())
    assert (result.status, result.out) == (status, "") and words in result.err


@pytest.mark.parametrize("name", ["checkpoints/3.safetensors", "weights/unfinished-1.txt", "status.json"])
def test_a_folder_of_other_peoples_files_is_refused_and_left_alone(name):
    pl.DataFrame([watch(0)]).write_csv("log.csv")
    path = Path("model", name)
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    result = replay("log.csv")
    assert result.status == 2 and "no model directory" in result.err and path.read_text() == "mine"


def test_a_replay_that_cannot_begin_leaves_no_empty_model():
    assert replay("absent.csv").status == 1
    assert "no published model" in nextwatch("recommend", "u", "-m", "model").err


def test_a_start_says_where_the_model_stands_and_which_settings_have_changed():
    pl.DataFrame([watch(0)]).write_csv("log.csv")
    assert "a new model begins" in replay("log.csv", "--set", "join.window=2m").err
    told = replay("log.csv").err
    assert "goes on from 1 events" in told and "join.window was 120.0, and is now 300.0" in told
    told = replay("log.csv", "--set", "feeds.home.k=3").err
    assert "feeds.home.k was None, and is now 3" in told and told.count("and is now") == 1


def test_a_table_whose_outcome_may_have_been_overlooked_is_pointed_out():
    pl.DataFrame([watch(0, clicked=0)]).drop("type").write_csv("log.csv")
    warning = replay("log.csv").err
    assert "every row counts as a watch" in warning and "unused columns are: clicked." in warning
    shutil.rmtree("model")
    assert "every row" not in replay("log.csv", "--map", "watched=clicked").err


def test_a_forget_counts_whatever_its_source_says_of_types_and_filters():
    watches = [{"ts": n, "who": "ann", "item_id": f"v{n}", "is_bot": False} for n in (1, 2)]
    pl.DataFrame([*watches, {"ts": 3, "who": "ann", "forget": True}]).write_ndjson("log.jsonl")
    source = """sources.plays={files="log.jsonl", where="not is_bot", map={type="'watch'", user_id="who"}}"""
    assert replay("--set", source).json["accepted"] == 3
    assert Recommender.open("model").history("ann") == []


def test_a_field_that_no_message_has_and_a_filter_that_lets_none_through_are_named():
    pl.DataFrame([watch(n, is_bot=False, played=5) for n in range(300)]).write_ndjson("log.jsonl")
    told = replay("--set", """sources.a={files="log.jsonl", where="not is_bott", map={watch_seconds="played"}}""").err
    assert "has 'is_bott'" in told and "left out all" in told and "'played'" not in told
