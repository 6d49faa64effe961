"""Logs in the shapes that other systems write them in, and mappings that mean the same in every format."""

import gzip
import json
import random
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from harness.helpers import START, nextwatch
from nextwatch import Config
from nextwatch.core.errors import ConfigError, InputError
from nextwatch.stream.formats import decoder
from nextwatch.stream.formats.batch import Payloads
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.schema import ACCEPTED, FILTERED, IMPRESSION, REJECTED
from nextwatch.stream.sources.files.replay import Replay, find_logs

WATCH = {"ts": str(START), "user_id": "'u'", "item_id": "'a'"}  # maps that leave one field to be tested


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(name, progress=None, limits=(), **rules):
    config = Config(sources={"mine": {"files": name} | rules}, input=dict(limits))
    with Replay(config, find_logs(config, []), progress) as replay:
        return pl.concat([*replay] or [pl.DataFrame()], how="diagonal").sort("_position", maintain_order=True)


def messages(payloads, **rules):
    config = Config(sources={"mine": rules})
    normaliser = Normaliser(config, "topic", config.sources["mine"], live=True)
    decode = decoder.Decoder(config.input, normaliser.projection, normaliser.source).decode_messages
    return normaliser.normalise(decode(Payloads.of(payloads), np.arange(1, len(payloads) + 1)))


def from_all(rows, schema=None, **rules):
    """The events of the same rows as Parquet, with its own types, as JSON Lines, and as messages."""
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows, schema), "log.parquet")
    lines = [json.dumps(row, default=lambda time: time.isoformat()).encode() for row in rows]
    saved("log.jsonl", b"\n".join(lines))
    return [read("log.parquet", **rules), read("log.jsonl", **rules), messages(lines, **rules)]


def watches(count):
    """Their texts have what parts objects, so that only a parser finds where one ends."""
    extra = {"note": '}{"ts": 1}, {\\', "parts": [{"n": 1}, {"n": 2}]}
    return [{"ts": START + n, "user_id": "u", "item_id": f"é{n}"} | extra for n in range(count)]


LAYOUTS = {
    "array": json.dumps,
    "indented array": lambda events: "\ufeff" + json.dumps(events, indent=2).replace("\n", "\r\n"),
    "array with an object a line": lambda events: "[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n",
    "array on each line": lambda events: "\n".join(json.dumps(events[n : n + 7]) for n in range(0, len(events), 7)),
    "end to end": lambda events: "".join(json.dumps(event, ensure_ascii=False) for event in events),
    "indented": lambda events: "\n".join(json.dumps(event, indent=1) for event in events),
    "lines, some with several": lambda events: "".join(json.dumps(x) + "\n" * (x["ts"] % 4 < 2) for x in events),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["log.json", "2026-03-14-10-ab12.gz"])
def test_json_is_read_however_it_is_laid_out(layout, name, monkeypatch):
    monkeypatch.setattr(decoder, "BLOCK", 3000)
    text = LAYOUTS[layout](watches(100)).encode()
    events = read(saved(name, gzip.compress(text) if name.endswith("gz") else text), limits={"max_event_size": 900})
    assert events.select("item_id", "_fate").rows() == [(f"é{n}", ACCEPTED) for n in range(100)]


@pytest.mark.parametrize(("start", "between", "end"), [("", "", ""), ("[", ",\n ", "]")])
@pytest.mark.parametrize("seed", range(4))
def test_a_broken_object_among_others_costs_only_itself(start, between, end, seed):
    dice, texts = random.Random(seed), [json.dumps(event | {"note": "x"}) for event in watches(60)]
    broken = sorted(dice.sample(range(1, 60), 8))
    for n in broken:
        flaws = [texts[n][: dice.randrange(2, 60)], texts[n].replace("x", "x" * 9000), texts[n].replace('"u"', "u")]
        texts[n] = dice.choice(flaws)
    events = read(saved("log.json", start + between.join(texts) + end), limits={"max_event_size": 900})
    assert events["_position"].to_list() == list(range(1, 61))
    assert events["_fate"].to_list() == [REJECTED if n in broken else ACCEPTED for n in range(60)]


@pytest.mark.parametrize("first", ['"user_id": "u"}', '400, "a": {"b": 1}}', "[INFO] started", "2026-03-14 started"])
def test_json_lines_may_begin_with_a_line_that_is_no_object(first):
    events = read(saved("log.jsonl", "\n".join([first, "", *map(json.dumps, watches(2))])))
    assert events.select("_position", "_fate").rows() == [(1, REJECTED), (3, ACCEPTED), (4, ACCEPTED)]
    assert events["_raw"][0] == first


def test_empty_bytes_are_absent_like_empty_text():
    rows = [{"ts": START, "user_id": b"u", "item_id": b"a", "request_id": given} for given in (b"", b"r")]
    pl.DataFrame(rows).write_parquet("log.parquet")
    assert read("log.parquet").select("request_id", "_fate").rows() == [(None, ACCEPTED), ("r", ACCEPTED)]


def test_of_objects_end_to_end_only_the_new_ones_are_read_again():
    progress, text = {}, LAYOUTS["end to end"]
    read(saved("log.json", text(watches(5))), progress)
    # The last may have been half written, like a last line with no newline.
    assert read(saved("log.json", text(watches(7))), progress)["item_id"].to_list() == ["é4", "é5", "é6"]


def test_a_document_that_wraps_its_events_is_exploded():
    name = saved("log.json", json.dumps({"page": 1, "data": watches(3)}, indent=2))
    events = read(name, explode="data", map={field: f"data.{field}" for field in WATCH})
    assert events["item_id"].to_list() == ["é0", "é1", "é2"]


@pytest.mark.parametrize("separator", [",", "\t", "::", "\x01", " ", "^", "|~|", "§", "\\"])
def test_columns_may_be_named_and_parted_by_anything(separator):
    rows = [["007", "a", "x", str(START)], ["8", f'"b{separator}c"', "x", str(START + 1)], ["9", "d", "x", "soon"]]
    lines = [separator.join(row) for row in rows]
    rules = {"columns": ["user_id", "item_id", "", "ts"], "separator": separator}
    results = [read(saved("log.dat", "\n".join(lines)), **rules), messages([x.encode() for x in lines], **rules)]
    if separator in ",\t::\x01":
        results.append(read("log.dat", columns=rules["columns"]))
    saved("log.dat", "\n".join([separator.join(["user_id", "item_id", "x", "ts"]), *lines]))
    for events in [*results, read("log.dat", separator=separator)]:
        assert events.select("user_id", "item_id", "_raw").rows() == [
            ("007", "a", None),
            ("8", f"b{separator}c", None),
            ("9", "d", lines[2]),
        ]


def test_each_message_is_one_row_whatever_its_quotes():
    texts = [f'{START},u,"open', f'{START},u,shut"', "", f'{START},u,"two\nlines"\n', f"{START},u,a\n{START},u,b"]
    events = messages([text.encode() for text in texts], columns=["ts", "user_id", "item_id"])
    assert events["_fate"].to_list() == [REJECTED, ACCEPTED, REJECTED, ACCEPTED, REJECTED]
    assert events["item_id"][3] == "two\nlines"


@pytest.mark.parametrize(
    ("text", "rules", "message"),
    [
        (f"1,5001,900,pv,{START}\n1,5002,901,action,{START}\n", {}, "no header.*columns"),
        (f"1::10::5::{START}\n", {}, "no header"),
        ("ann,a,2026-03-14T10:00:00Z\n", {}, "no header"),
        ("who,what,time\nann,a,1\n", {}, "no column for ts"),
        (f"u,a,pv,{START}\n", {"columns": ["user_id", "item_id", "ts"]}, "3 names, but .* 4 cells"),
        (f"u^a^{START}\n", {"columns": ["user_id", "item_id", "ts"]}, "separator"),
        ("ts,user_id,item_id\n1,u,a\n", {"format": "parquet"}, "Parquet"),
    ],
)
def test_a_table_that_does_not_tell_its_columns_is_refused(text, rules, message):
    with pytest.raises(InputError, match=rf"log\.csv \(sources\.mine\): .*{message}"):
        read(saved("log.csv", text), **rules)


def test_a_sources_format_outweighs_a_files_name_and_first_character():
    assert read(saved("a.json", f"{{id}},ts,user_id,item_id\n1,{START},u,a"), format="csv")["item_id"].item() == "a"
    events = read(saved("a.csv", "starting up\n" + json.dumps(watches(1)[0])), format="json")
    assert events["_fate"].to_list() == [REJECTED, ACCEPTED]


def test_an_expression_makes_the_list_to_explode():
    rows = [
        {"user": "U1", "shown": "N11-0 N12-1 N13-0"},
        {"user": "U2", "shown": "N14-1"},
        {"user": "U3", "shown": "7"},
    ]
    maps = WATCH | {"user_id": "user", "item_id": "split_part(X, '-', 1)", "watched": "X LIKE '%-1'"}
    for name, entry in [("shown", "string_to_array(shown, ' ')"), ("one", "string_to_array(shown, ' ') as one")]:
        named = {field: sql.replace("X", name) for field, sql in maps.items()} | {"position": "_index"}
        for events in from_all(rows, explode=entry, map=named):
            assert events.select("user_id", "item_id", "watched", "position").rows() == [
                ("U1", "N11", False, 1),
                ("U1", "N12", True, 2),
                ("U1", "N13", False, 3),
                ("U2", "N14", True, 1),
                ("U3", "7", False, 1),
            ]
            assert set(events["type"]) == {IMPRESSION}


def test_lists_within_lists_are_exploded_in_stages():
    def click(item, shown, scores, seconds):
        return {"itemId": item, "shown": shown, "scores": scores, "more": json.dumps({"seconds": seconds})}

    first = [click("a", ["a", "b", "c"], [3, 2, 1], 12), click("x", ["x"], [1, 2], 0), click("y", [], [], 0)]
    rows = [{"index": 9, "clicks": first}, {"index": 8, "clicks": [click("e", ["d", "e"], [5, 4], 20)]}]
    maps = {"item_id": "item", "watched": "item = clicks.itemId", "watch_seconds": "clicks.more.seconds"}
    maps |= {"position": "_index", "incumbent_score": "clicks.scores", "channel": "index"}
    for events in from_all(rows, explode=["clicks", "clicks.shown AS item", "clicks.scores"], map=WATCH | maps):
        assert events.filter(_fate=ACCEPTED).select(*maps).rows() == [
            ("a", True, 12, 1, 3, "9"),
            ("b", False, 12, 2, 2, "9"),
            ("c", False, 12, 3, 1, "9"),
            ("d", False, 20, 1, 5, "8"),
            ("e", True, 20, 2, 4, "8"),
        ]
        assert "lists of different lengths" in events["_problem"].drop_nulls().item()


def test_ids_are_compared_even_if_only_some_look_like_numbers():
    ids = ["12", "a7", "12e45678", "34e56789", "no", "2026-03-14", str(2**64 - 1)]
    for events in from_all([{"a": a, "b": b} for a in ids for b in ids], map=WATCH | {"watched": "a = b"}):
        assert events.select("watched", "_fate").rows() == [(a == b, ACCEPTED) for a in ids for b in ids]


def test_a_long_list_is_not_copied_for_each_of_its_items():
    rows = [{"videos": list(range(100_000))}]  # That would take 80 GB.
    for events in from_all(rows, explode="videos", map=WATCH | {"item_id": "videos"}):
        assert events["item_id"].to_list() == list(map(str, range(100_000)))


def test_a_path_leads_into_keys_and_values():
    def pair(key, text=None, number=None):
        return {"key": key, "value": {"string_value": text, "int_value": number}}

    params = [
        [pair("url", "old"), pair("url", "v1"), pair("played", number=30)],
        [pair("Played", number=45), pair("url", "v2")],
        [pair("url", "v3")],
        [],
        None,
    ]
    rows = [{"params": one, "geo": {"country": "SE"}, "device": {"category": "tv"}} for one in params]
    maps = {"channel": "params.url.string_value", "watch_seconds": "params.played.int_value * 2", "geo": "geo.country"}
    for events in from_all(rows, map=WATCH | maps):
        assert events.select(*maps, "device", "_fate").rows() == [
            (url, seconds, "SE", None, ACCEPTED)
            for url, seconds in [("v1", 60), ("v2", 90), ("v3", None), (None, None), (None, None)]
        ]


def test_a_map_in_parquet_is_read_like_an_object_in_json():
    rows = [{"more": {"video.id": "v1"}}, {"more": {}}, {"more": {"x": "y", "video.id": "v2"}}]
    schema = pa.schema({"more": pa.map_(pa.string(), pa.string())})
    for events in from_all(rows, schema, map=WATCH | {"channel": "more.video_id", "scene": "more"}):
        assert events.select("channel", "scene").rows() == [("v1", None), (None, None), ("v2", None)]


@pytest.mark.parametrize("word", ["user", "session_user", "end", "group", "interval", "from"])
def test_a_column_may_be_named_with_a_word_of_sql(word):
    name = saved("log.csv", f"ts,{word},item_id\n{START},Ann,a\n")
    assert read(name, map={"user_id": word})["user_id"].item() == "Ann"
    if "user" in word:
        assert read(name, map={"user_id": f"lower({word}) || ' user'"})["user_id"].item() == "ann user"


TEN = datetime(2026, 3, 14, 10)
AT_TEN = 1_773_482_400 * 10**6
OF_TIMES = [
    ("ts", "CAST(t AS TIMESTAMP)", AT_TEN),
    ("ts", "t::timestamptz", AT_TEN),
    ("ts", "TRY_CAST(coalesce(t, t) AS TIMESTAMP WITH TIME ZONE) + INTERVAL '1 second'", AT_TEN + 10**6),
    ("ts", "t - INTERVAL '10 hours'", AT_TEN - 36_000 * 10**6),
    ("ts", "DATE(t)", AT_TEN - 36_000 * 10**6),
    ("ts", "CAST(concat(day, ' ', '10:00') AS TIMESTAMP)", AT_TEN),
    ("ts", "CAST(epoch AS TIMESTAMP)", AT_TEN),
    ("ts", "epoch + INTERVAL '1 second'", AT_TEN + 10**6),
    ("age", "EXTRACT(hour FROM epoch)", 10),
    ("ts", "greatest(t, day)", AT_TEN),
    ("age", "EXTRACT(hour FROM t)", 10),
    ("age", "year(t)", 2026),
    ("ts", "CAST(t AS TIMESTAMP) AT TIME ZONE 'Europe/Stockholm'", AT_TEN - 3600 * 10**6),
    ("age", "date_part('day', day)", 14),
    ("watch_seconds", "t - CAST(day AS TIMESTAMP)", 36_000),
    ("channel", "strftime(t, '%H:%M')", "10:00"),
    ("channel", "substr(t, 1, 7)", "2026-03"),
    ("channel", "CASE WHEN t > '2026-03-14 09:59' AND t < '2026-03-14T10:01:00Z' THEN 'in' END", "in"),
    ("watched", "t BETWEEN '2026-03-14' AND '2026-03-14 10:00:00'", True),
    ("watched", "t > TIMESTAMP '2026-03-14 10:00:00' OR day <> '2026-03-14'", False),
]


@pytest.mark.parametrize("zone", [None, UTC, timezone(timedelta(hours=-3))])
@pytest.mark.parametrize(("field", "sql", "expected"), OF_TIMES)
def test_sql_over_times_means_the_same_in_every_format(field, sql, expected, zone):
    time = TEN.replace(tzinfo=UTC).astimezone(zone) if zone else TEN
    rows = [{"t": time, "day": date(2026, 3, 14), "epoch": AT_TEN // 1000}, {"t": None, "day": None, "epoch": None}]
    for events in from_all(rows, map=WATCH | {field: sql}):
        assert events[field].to_list() == [expected, None]
        assert events["_fate"].to_list() == [ACCEPTED, REJECTED if field == "ts" else ACCEPTED]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("words[2]", "b"),
        ("array_length(words)", "2"),
        ("array_contains(words, 'a') AND 'b' = ANY(words)", "true"),
        ("array_to_string(words, '+')", "a+b"),
        ("numbers[1] + numbers[2]", str(2**62 + 3)),
        ("words LIKE '%\"b\"%'", "true"),
        ("array_sum(shares)", "1.5"),
        ("array_length(records)", "1"),
        ("video->'owner'->>'id'", "7"),
    ],
)
def test_sql_over_lists_and_records_means_the_same_in_every_format(sql, expected):
    row = {"words": ["a", "b"], "numbers": [2**62, 3], "shares": [0.5, 1.0], "records": [{"id": 1}]}
    row |= {"video": {"owner": {"id": 7}}}
    for events in from_all([row, dict.fromkeys(row)], map=WATCH | {"channel": sql}):
        assert events.select("channel", "_fate").rows() == [(expected, ACCEPTED), (None, ACCEPTED)]


def test_a_value_that_is_no_time_rejects_only_its_row():
    rows = [{"t": "2026-03-14T10:00:00Z"}, {"t": "soon"}, {"t": "2026-03-13 10:00"}, {"t": "0000-00-00"}]
    for events in from_all(rows, map=WATCH, where="CAST(t AS DATE) = '2026-03-14'"):
        assert events["_fate"].to_list() == [ACCEPTED, REJECTED, FILTERED, REJECTED]
        assert "t is not ISO 8601" in events["_problem"][1]
    for events in from_all(rows, map=WATCH | {"published_at": "TRY_CAST(t AS TIMESTAMP)"}):
        assert events.select("published_at", "_fate").rows()[:2] == [(AT_TEN, ACCEPTED), (None, ACCEPTED)]


@pytest.mark.parametrize(
    ("rules", "setting"),
    [
        ({"map": {"age": "1 +"}}, "map.age"),
        ({"map": {"agee": "1"}}, "map.agee"),
        ({"where": "a ="}, "where"),
        ({"explode": "split(a,) AS b"}, "explode"),
        ({"explode": "coalesce(a, b)"}, "explode"),
    ],
)
def test_a_wrong_rule_is_refused_with_the_name_of_its_source(rules, setting):
    with pytest.raises(ConfigError, match=rf"^sources\.mine\.{setting}: "):
        messages([b"{}"], **rules)


def test_a_rejection_names_the_source_whose_rules_failed():
    events = messages([b'{"a": "x"}', b"{}"], map=WATCH | {"item_id": "CAST(a AS TINYINT)"})
    assert events["_problem"][0].startswith("sources.mine.map.item_id: cannot compute")
    assert events["_problem"][1] == "in sources.mine, item_id is missing"
    saved("log.csv", f"ts,user_id,item_id\n{START},u,a\n")
    sources = [f"--set=sources.{x}" for x in ("good.files=log.csv", "bad.files=log.csv", "bad.map.item_id=video")]
    assert "log.csv (sources.bad): there is no column 'video'" in nextwatch("samples", "-o", "a.csv", *sources).err


@pytest.mark.parametrize("unequal", ["<>", "!="])
def test_a_test_for_inequality_leaves_the_text_of_a_time_as_it_is(unequal):
    maps = WATCH | {"request_id": f"CASE WHEN page {unequal} 'home' THEN opened ELSE page END"}
    events = messages([b'{"page": "search", "opened": "2026-03-14T10:00:00Z"}'], map=maps)
    assert events["request_id"].to_list() == ["2026-03-14T10:00:00Z"]
