"""The command that shows how the first events are understood."""

import json
import time
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
from kafka import KafkaProducer

from harness.helpers import START, nextwatch, send

ROWS = [
    {"at": START, "user_id": "bot", "video": "a", "played": 1, "note": None},
    {"at": START, "user_id": "ann", "video": "007", "played": 40, "note": "first"},
    {"at": START, "user_id": "ann", "video": None, "played": 5, "note": "second"},
    {"at": START, "user_id": "ann", "video": "b", "played": -1, "note": None},
    {"at": START, "user_id": "ann", "video": "c", "played": -2, "note": None},
]
RULES = """
[sources.plays]
where = "user_id <> 'bot'"
map = {ts = "at", item_id = "video", watch_seconds = "played"}
"""


def assert_understood(preview, first):
    """`first` is the position of the first row."""
    assert preview["error"] is None and preview["counts"] == {"accepted": 1, "filtered": 1, "rejected": 3}
    event = {"type": "watch", "ts": "2026-01-01T00:00:00Z", "user_id": "ann", "item_id": "007", "watch_seconds": 40}
    assert preview["events"][0] == {"at": first + 1, "fate": "accepted", "reason": None, "event": event}
    assert [x["reason"] for x in preview["events"][1:]] == ["in sources.plays, item_id is missing"]
    assert [(x["count"], x["at"]) for x in preview["rejections"]] == [(2, first + 3), (1, first + 2)]
    assert "watch_seconds is not between" in preview["rejections"][0]["reason"]
    assert "-1" in preview["rejections"][0]["record"]
    assert preview["unused"] == {"note": "first"}


@pytest.mark.parametrize(("kind", "first"), [("ndjson", 1), ("json", 1), ("csv", 2), ("parquet", 1)])
def test_a_preview_of_a_file_has_events_reasons_and_unused_columns(kind, first):
    getattr(pl.DataFrame(ROWS), f"write_{kind}")(f"log.{kind}")
    Path("my.toml").write_text(f'{RULES}files = "log.*"')
    [preview] = nextwatch("preview", "-c", "my.toml", "-n", 2, "--json").json
    assert preview["source"] == f"log.{kind} (sources.plays)"
    assert_understood(preview, first)
    assert sorted(path.name for path in Path().iterdir()) == [f"log.{kind}", "my.toml"]


def test_a_preview_of_a_topic_is_the_same_and_commits_nothing(broker, new_topic):
    topic, empty, group = new_topic(1), new_topic(1), "previewing"
    send(broker, topic, ROWS)
    Path("my.toml").write_text(f'{RULES}topic = "{topic}"\n[kafka]\nbrokers = "{broker.address}"\ngroup = "{group}"')
    [preview] = nextwatch("preview", "-c", "my.toml", "-n", 2, "--json").json
    assert preview["source"] == f"{topic} (sources.plays)"
    assert_understood(preview, 0)
    assert f"{empty}: it has no events" in nextwatch("preview", "-c", "my.toml", "--topic", empty).out
    with broker.admin() as admin:
        assert group not in str(admin.list_groups())


def test_csv_messages_are_read_with_the_records_time_and_key_beside_columns_of_like_names(broker, new_topic):
    with KafkaProducer(bootstrap_servers=broker.address) as producer:
        producer.send(
            topic := new_topic(1), b"ann;noon;v", b"1", timestamp_ms=(sent := int(time.time()) - 60) * 1000
        ).get()
    source = {"topic": topic, "columns": '["user_id", "time", "key"]', "separator": ";", "map.ts": "_time"}
    sets = [f"--set=sources.a.{key}={value}" for key, value in source.items()]
    [preview] = nextwatch("preview", "--brokers", broker.address, *sets, "--map=item_id=key || _key", "--json").json
    assert preview["unused"] == {"time": "noon"} and preview["counts"]["accepted"] == 1
    event = preview["events"][0]["event"]
    assert (event["item_id"], datetime.fromisoformat(event["ts"]).timestamp()) == ("v1", sent)


@pytest.mark.parametrize("kind", ["ndjson", "csv"])
def test_with_no_mapping_it_fails_but_shows_what_there_is_to_map(kind):
    getattr(pl.DataFrame(ROWS), f"write_{kind}")(f"log.{kind}")
    result = nextwatch("preview", f"log.{kind}")
    assert result.status == 1 and ("no column for ts" if kind == "csv" else "ts is missing") in result.out
    unused = [line.split() for line in result.out.partition("unused column")[2].strip().splitlines()[1:]]
    assert unused == [["at", str(START)], ["video", "a"], ["played", "1"], ["note", "first"]]


def test_a_column_that_a_map_overrides_is_unused():
    Path("log.csv").write_text(f"ts,user_id,item_id,type\n{START},u,a,click\n")
    assert nextwatch("preview", "log.csv", "--map", "type='watch'", "--json").json[0]["unused"] == {"type": "click"}


def test_a_file_that_cannot_be_read_hides_no_other_and_only_a_few_are_shown():
    Path("0.parquet").write_text("no Parquet")
    Path("1.log").touch()
    for n in range(2, 6):
        Path(f"{n}.log").write_text(json.dumps({"ts": START, "user_id": "u", "item_id": n}))
    result = nextwatch("preview", ".")
    assert result.status == 1 and "3 more files" in result.err
    broken, empty, sound = (line for line in result.out.splitlines() if ": " in line)
    assert broken.startswith("0.parquet: Parquet") and empty == "1.log: it has no events"
    assert sound.startswith("2.log: 1 accepted")


def test_what_an_event_holds_cannot_drive_the_terminal_or_break_the_json():
    odd = {"ts": START, "user_id": "\x1b[2J", "item_id": "a", "note": "\x1b[2J\ud83d", "ratio": float("nan")}
    Path("log.jsonl").write_text(f"{json.dumps(odd)}\n\x1b[2J\n")
    shown = nextwatch("preview", "log.jsonl").out
    assert "\x1b" not in shown and shown.count(r"\x1b[2J") == 3
    assert json.loads(nextwatch("preview", "log.jsonl", "--json").out, parse_constant=pytest.fail)
