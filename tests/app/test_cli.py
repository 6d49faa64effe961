import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from tests.helpers import SMALL, as_flags, nextwatch, simulated, watch


def replay(*logs):
    return nextwatch("replay", *logs, "-m", "model", "--json", *as_flags(*SMALL))


def test_help_imports_nothing_heavy():
    code = (
        "import sys, nextwatch.cli; print(sorted({'torch', 'polars', 'numba', 'numpy', 'kafka'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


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
    pl.DataFrame([watch(86400 + n) for n in range(9)]).write_csv("today.csv")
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
        ("simulate -o day.xlsx", 2, ".parquet"),
    ],
)
def test_mistakes_are_explained_with_the_right_exit_status(command, status, words):
    result = nextwatch(*command.split())
    assert (result.status, result.out) == (status, "") and words in result.err
