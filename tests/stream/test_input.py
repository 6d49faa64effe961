import gzip
import json
import random
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import KEEP_ALL, START, as_flags, clean, configured, nextwatch, shown, simulated, watch
from nextwatch.stream.normalise.tokens import tokenise
from nextwatch.stream.screening.dead_letters import DeadLetterFile
from nextwatch.stream.settings import InputSettings
from nextwatch.stream.sources.ordering import Sorter

CLEAN = """ts,user_id,item_id,watched,watch_seconds
2026-03-14T10:00:00Z,42,007,true,12.5
2026-03-14T10:00:05Z,42,7,false,0
2026-03-14T10:00:09Z,9007199254740993,007,true,3.25
"""
EXPECTED = [
    (datetime(2026, 3, 14, 10, 0, 0, tzinfo=UTC), "42", "007", True, 12.5),
    (datetime(2026, 3, 14, 10, 0, 5, tzinfo=UTC), "42", "7", False, 0),
    (datetime(2026, 3, 14, 10, 0, 9, tzinfo=UTC), "9007199254740993", "007", True, 3.25),
]


def run(*arguments):
    return nextwatch("samples", *arguments, "-o", "out.parquet", "--json", *as_flags(KEEP_ALL))


def samples_of(*arguments):
    counts = run(*arguments).json
    assert counts["events_read"] == sum(
        counts[fate] for fate in ("accepted", "duplicate", "filtered", "too_late", "rejected")
    )
    return pl.read_parquet("out.parquet")


def rows_of(*arguments):
    return samples_of(*arguments).select("ts", "user_id", "item_id", "watched", "watch_seconds").rows()


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def json_lines(name, events):
    return saved(name, "".join(json.dumps(event) + "\n" for event in events))


def letters():
    return [json.loads(line) for line in Path("out.parquet.dead-letters.jsonl").read_text().splitlines()]


AS_SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "header case and spaces": CLEAN.replace("ts,user_id,item_id", " TS ,User ID,itemId"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": "Viewing report, March 2026\n\n" + CLEAN,
    "float ids": CLEAN.replace(",42,", ",42.0,"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces after commas": CLEAN.replace(",", ", "),
    "day first": CLEAN.replace("2026-03-14T", "14/03/2026 ").replace("Z", ""),
    "month first": CLEAN.replace("2026-03-14T", "3/14/2026 ").replace("Z", " AM"),
    "another zone": CLEAN.replace("T10", "T12").replace("Z", "+02:00"),
    "unsorted": "\n".join(CLEAN.splitlines()[:1] + CLEAN.splitlines()[:0:-1]),
    "header repeated": CLEAN + CLEAN.splitlines()[0],
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_result_of_the_clean_one(form):
    assert rows_of(saved("log.csv", AS_SAVED[form])) == EXPECTED


@pytest.mark.parametrize("unit", [1, 10**3, 10**6, 10**9])
def test_epoch_times_tell_their_own_unit(unit):
    assert clean([shown(0) | {"ts": START * unit}], configured())["ts"].to_list() == [START * 10**6]


def test_all_formats_give_the_same_samples():
    results = []
    for name in ("a.parquet", "a.jsonl", "a.csv", "a.tsv", "a.jsonl.gz", "a.csv.zst"):
        nextwatch("simulate", "-o", name, "--events", 3000)
        results.append(samples_of(name))
    assert len(results[0]) > 1500
    for result in results[1:]:
        assert_frame_equal(result, results[0])


def test_all_kinds_of_frame_give_the_same_events():
    events, config = simulated(1000), configured()
    for frame in (events.to_pandas(), events.to_arrow(), events.lazy(), events.to_dicts()):
        assert_frame_equal(clean(frame, config), clean(events, config))


def test_a_pandas_column_may_mix_kinds_of_id():
    frame = pd.DataFrame({"ts": [START] * 4, "user_id": [42, "a7", 42.0, None], "item_id": [1.0, 2.0, 3.0, np.nan]})
    assert clean(frame, configured()).select("user_id", "item_id").rows() == [
        ("42", "1"),
        ("a7", "2"),
        ("42", "3"),
        (None, None),
    ]


def test_json_ids_keep_every_digit_whatever_their_type():
    events = [shown(n, user=user) for n, user in enumerate([42, "42", 2**64 - 1, "007", 42.0])]
    assert samples_of(json_lines("log.jsonl", events))["user_id"].to_list() == ["42", "42", str(2**64 - 1), "007", "42"]


def test_folders_and_globs_of_unsorted_files_are_read_in_time_order():
    events = simulated(3000).unique("ts", maintain_order=True)
    events.write_parquet("whole.parquet")
    Path("logs/deeper").mkdir(parents=True)
    for n, part in enumerate(events.sample(fraction=1, shuffle=True, seed=0).iter_slices(100)):
        part.write_parquet(f"logs/{'deeper/' * (n % 2)}{n}.parquet")
    saved("logs/_SUCCESS", "")
    assert_frame_equal(samples_of("logs"), samples_of("whole.parquet"))
    assert_frame_equal(samples_of("logs/**/*.parquet"), samples_of("whole.parquet"))


@pytest.mark.parametrize("distinct_times", [1, 7, 10**6])
def test_the_sort_on_disk_is_stable_and_comes_in_small_pieces(tmp_path, distinct_times):
    dice = random.Random(0)
    events = pl.DataFrame({"ts": [dice.randrange(distinct_times) for _ in range(20000)], "type": 0}).with_row_index()
    sorter = Sorter(tmp_path, run=1024)
    for part in events.iter_slices(256):
        sorter.add(part)
    pieces = list(sorter)
    assert_frame_equal(pl.concat(pieces), events.sort("ts", maintain_order=True))
    assert max(map(len, pieces)) <= 1024


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("2026-03-14T", "03/04/2026 ").replace("Z", ""), ["03/04/2026", "input.date_order"]),
        (CLEAN.replace(",", ";").replace("12.5", "1,250").replace("3.25", "3"), ["1,250", "input.decimal"]),
        (CLEAN.replace("item_id", "video"), ["ts, user_id, video, watched", "--map item_id=COLUMN"]),
        (CLEAN.encode("utf-16"), ["input.encoding"]),
        (CLEAN.partition("\n")[2], ["log.csv", "no header", "columns = "]),
        (CLEAN.replace("2026-03-14T", "noon "), ["100% of the events", "ts is not ISO 8601"]),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, words):
    result = run(saved("log.csv", content))
    assert result.status == 1 and not Path("out.parquet").exists()
    assert [word for word in words if word not in result.err] == []


def test_a_setting_decides_an_ambiguous_date():
    name = saved("log.csv", CLEAN.replace("2026-03-14T", "03/04/2026 ").replace("Z", ""))
    assert rows_of(name, "--set", "input.date_order=dmy")[0][0] == datetime(2026, 4, 3, 10, tzinfo=UTC)


def test_a_cut_off_archive_is_refused():
    result = run(saved("log.csv.gz", gzip.compress((CLEAN * 1000).encode())[:-30]))
    assert result.status == 1 and "log.csv.gz" in result.err


def test_maps_are_sql_over_columns_and_paths():
    rows = [{"t": START * 1000, "payload": {"user": {"id": 7}}, "video": "v", "ms": 1500}]
    maps = ["ts=t", "user_id=payload.user.id", "item_id=upper(video)", "watch_seconds=ms/1000.0", "type='impression'"]
    pl.DataFrame(rows).write_parquet("log.parquet")
    for name in (json_lines("log.jsonl", rows), "log.parquet"):
        assert rows_of(name, *(f"--map={entry}" for entry in maps))[0][1:] == ("7", "V", True, 1.5)


def test_sources_have_their_own_names_filters_and_lists():
    pages = [
        {"at": START, "uid": 1, "videos": ["a", "b"], "env": "prod"},
        {"at": START, "uid": 2, "videos": ["a"], "env": "test"},
    ]
    json_lines("pages.jsonl", pages)
    saved("plays.csv", f"when,viewer,video,ms\n{START + 9},1,b,9000\n")
    saved("videos.csv", f"id,owner,ts\nb,new,{START - 10**6}\nb,old,{START - 10**7}\n")
    saved(
        "my.toml",
        """
        [sources.pages]
        files = "pages.jsonl"
        where = "env = 'prod'"
        explode = "videos"
        map = {ts = "at", user_id = "uid", item_id = "videos", type = "'impression'"}
        [sources.plays]
        files = "plays.csv"
        map = {ts = '"when"', user_id = "viewer", item_id = "video", watch_seconds = "ms / 1000.0"}
        [sources.videos]
        files = "videos.csv"
        catalogue = true
        map = {item_id = "id", channel = "owner"}
        """,
    )
    assert samples_of("-c", "my.toml").select("item_id", "watch_seconds", "channel").rows() == [
        ("a", 0, None),
        ("b", 9, "new"),
    ]
    counts = run("-c", "my.toml").json
    assert (counts["events_read"], counts["filtered"], counts["too_late"]) == (6, 1, 0)


def test_tables_of_items_and_users_need_no_times():
    tables = (
        "--items",
        saved("items.csv", 'item_id,tags,type\n007,"spy,film",movie\n'),
        "--users",
        saved("users.csv", "user_id,age\n42,31\n"),
    )
    samples = samples_of(saved("log.csv", CLEAN), *tables)
    assert samples.select("tags", "age").rows() == [(["spy", "film"], 31), ([], 31), (["spy", "film"], None)]


BAD_EVENTS = {
    '{"ts": 1767225600, "user_id": "u"': "not a JSON event",
    "[1, 2]": "not a JSON event",
    "null": "not a JSON event",
    '{"a":' * 5000 + "1" + "}" * 5000: "nested more than 200 deep",
    json.dumps(shown(1, user=None)): "user_id is missing",
    json.dumps(shown(1, user={"id": 1})): "user_id is not an id",
    json.dumps(shown(1, item=True)): "item_id is not an id",
    json.dumps(shown(1) | {"type": "click"}): "type is none of",
    json.dumps(shown(1) | {"ts": "yesterday"}): "ts is not ISO 8601",
    json.dumps(shown(1) | {"ts": "2999-01-01T00:00:00Z"}): "ahead of this machine's clock",
    json.dumps(shown(1, watched="perhaps")): "watched is not true or false",
    json.dumps(watch(1, watch_seconds=float("nan"))): "watch_seconds is not between",
    json.dumps(watch(1, watch_seconds=-4)): "watch_seconds is not between",
    json.dumps(watch(1, watch_seconds=1e9)): "watch_seconds is not between",
    json.dumps(watch(1, watch_seconds="long")): "watch_seconds is not a number",
    json.dumps(watch(1, padding="x" * 2**20)): "too large",
}


@pytest.mark.parametrize(("bad", "reason"), BAD_EVENTS.items(), ids=range(len(BAD_EVENTS)))
def test_a_bad_event_is_set_aside_with_its_place_and_reason_and_spares_its_neighbours(bad, reason):
    name = saved("log.jsonl", "\n".join([json.dumps(shown(0, item="before")), bad, json.dumps(shown(2, item="after"))]))
    assert samples_of(name)["item_id"].to_list() == ["before", "after"]
    [letter] = letters()
    assert (letter["source"], letter["position"], letter["event"][:100]) == ("log.jsonl", 2, bad[:100])
    assert reason in letter["reason"]


@pytest.mark.parametrize("bad", ['2026-03-14T10:00:01Z,"42,7,true,1', "2026-03-14T10:00:01Z,4,2,7,true,1", "x"])
def test_a_broken_csv_row_spares_its_neighbours(bad):
    lines = CLEAN.splitlines()
    assert rows_of(saved("log.csv", "\n".join([*lines[:2], bad, *lines[2:]]))) == EXPECTED
    assert [(letter["position"], letter["event"]) for letter in letters()] == [(3, bad)]


def test_the_dead_letter_file_stays_within_its_size_and_keeps_the_newest():
    keep = DeadLetterFile(Path("dead.jsonl"), InputSettings(dead_letter_size=10_000))
    for start in range(0, 5000, 500):
        keep(pl.DataFrame({"position": range(start, start + 500), "reason": "bad"}))
    assert sum(path.stat().st_size for path in Path().iterdir()) <= 10_000
    assert json.loads(Path("dead.jsonl").read_text().splitlines()[-1])["position"] == 4999


def test_arrow_dictionaries_and_large_ids_are_read():
    table = pa.table(
        {"ts": [START], "user_id": pa.array([2**64 - 1], pa.uint64()), "item_id": pa.array(["a"]).dictionary_encode()}
    )
    assert clean(table, configured()).select("user_id", "item_id").row(0) == (str(2**64 - 1), "a")


def test_unspaced_text_gives_pairs_of_characters():
    tokens = tokenise(pl.Series(["Best JAZZ, 2026!", "足球比赛 live"])).to_list()
    assert [sorted(words) for words in tokens] == [["2026", "best", "jazz"], sorted(["live", "足球", "球比", "比赛"])]


def test_a_spreadsheets_serial_days_are_not_taken_for_seconds():
    Path("log.csv").write_text("ts,user_id,item_id,watched\n46095.416666667,u,a,1\n")
    command = "samples", "log.csv", "-o", "out.parquet"
    assert "input.time_format=spreadsheet" in nextwatch(*command).err
    for form, expected in (("spreadsheet", "2026-03-14 10:00:00"), ("epoch", "1970-01-01 12:48:15")):
        nextwatch(*command, "--set", f"input.time_format={form}")
        assert str(pl.read_parquet("out.parquet")["ts"][0]).startswith(expected)
    Path("log.csv").write_text("ts,user_id,item_id,published_at\n2026-03-14 10:00,u,a,46073\n")
    assert "'46073' in published_at is ambiguous" in nextwatch(*command).err
