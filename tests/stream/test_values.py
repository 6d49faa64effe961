"""A value means the same from every source and format, and in a request."""

import csv
import json
import random
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import KEEP_ALL, START, as_flags, configured, nextwatch, send, shown, watch
from nextwatch.core.errors import InputError
from nextwatch.stream.features.layout import COMPUTED, Layout
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.encode import Encoder
from nextwatch.stream.normalise.frames import FrameReader
from nextwatch.stream.normalise.requests import RequestReader
from nextwatch.stream.pipeline import Pipeline
from nextwatch.stream.sampling.sample_table import SampleTable
from nextwatch.stream.schema import ACCEPTED, REJECTED, Schema
from nextwatch.stream.sources.files.replay import Replay, find_logs

FEATURES = [
    f"features.{name}.{key}={value}"
    for name, kind, owner in [("premium", "category", "item"), ("slots", "list", "context"), ("new", "number", "user")]
    for key, value in [("kind", kind), ("owner", owner)]
]
FILES = ("log.jsonl", "log.csv", "log.tsv", "log.parquet")


def write_all(rows):
    """Each format as its usual writer makes it. Returns the frame."""
    names = list({name: None for row in rows for name in row})
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Path("log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([names, *([row.get(name) for name in names] for row in rows)])
    with Path("log.tsv").open("w", newline="") as file:
        cells = (
            [json.dumps(x) if isinstance(x, list | dict | bool) else x for x in map(row.get, names)] for row in rows
        )
        csv.writer(file, delimiter="\t").writerows([names, *cells])
    frame = pl.DataFrame(rows, infer_schema_length=None)
    for name in frame.select(pl.col(pl.Int128)).columns:
        frame = frame.cast({name: pl.UInt64})
    frame.write_parquet("log.parquet")
    return frame


def read(name, config):
    with Replay(config, find_logs(config, [name])) as replay:
        return pl.concat(replay, how="diagonal")


def from_all(rows, *assignments):
    write_all(rows)
    return [read(name, configured(*assignments)) for name in FILES]


def awkward_events(dice):
    unit = dice.choice([1, 10**3, 10**6, 10**9, None])
    choices = {
        "user_id": dice.choice([[7, 2**53 + 1, 2**63, 2**64 - 1], ["007", "7", "True", "true", "Åsa", "1e5"]]),
        "item_id": dice.choice([[1.0, 2.0, 3.0, 4.0], [-(2**63), 2**63 - 1, 0], ['a"b', "c,d", "[18-24]", "e\tf\ng"]]),
        "watchSeconds": [None, 0.0, 0.1, 1.125, 30.0, 1e-5, -1.0],
        "Channel": [None, 1.0, 1.5, 0.1],
        "premium": [None, True, False],
        "new": [None, True, False],
        "tags": [None, [], ["a,b", "it's", "日本"], ["1.0", "", None, "TRUE"], [str(n) for n in range(11)]],
        "slots": dice.choice([[None, [1.0, 2.5]], [None, [True, False]], [None, [2**62 + 1]]]),
        "geo": [None, {"country": "SE", "city": "Lund"}],
        "device": [None, "{phone}", "[1]", "a\\b", "😀"],
        "published_at": [None, "2025-12-01", "2025-12-01T10:00:00+02:00", "20251201", "soon"],
        "age": [None, 0, 31],
    }
    events = []
    for second in range(0, 900, 3):
        kind = dice.choice(["impression", "impression", "watch", "action"])
        ts = (START + second) * unit if unit else datetime.fromtimestamp(START + second, UTC).isoformat()
        event = {"type": kind, "ts": ts, "action": "like" if kind == "action" else None}
        event |= {name: dice.choice(values) for name, values in choices.items()}
        events.append({name: value for name, value in event.items() if value is not None or dice.random() < 0.5})
    return events


@pytest.mark.parametrize("seed", range(4))
def test_the_same_events_give_the_same_samples_from_every_source(seed, broker, new_topic):
    events, rules, topic = awkward_events(random.Random(seed)), [KEEP_ALL, *FEATURES], new_topic(1)
    frame, config = write_all(events), configured(*rules)
    send(broker, topic, [json.dumps(event).encode() for event in events])
    results = {}
    for source in [*([name] for name in FILES), ["--brokers", broker.address, "--topic", topic]]:
        counts = nextwatch("samples", *source, "-o", "out.parquet", "--json", *as_flags(*rules)).json
        results[source[0]] = counts["rejected"], pl.read_parquet("out.parquet")
    for n, fed in enumerate([frame, frame.to_arrow(), pd.DataFrame(events), events]):
        pipeline = Pipeline(config, lambda letters: None)
        samples = pl.concat(SampleTable(pipeline).frames([FrameReader(config).read(fed, None, 0)]))
        results[n] = pipeline.counts()["rejected"], samples
    bad = sum(event.get("watchSeconds") == -1 or event.get("published_at") == "soon" for event in events)
    assert {source: rejected for source, (rejected, _) in results.items()} == dict.fromkeys(results, bad)
    assert len(results[0][1]) > 50
    for _, samples in results.values():
        assert_frame_equal(samples, results[0][1], check_exact=True)


def test_a_spelling_may_first_occur_anywhere_and_in_a_path():
    rows = [watch(0)] * 1500 + [watch(1, watchSeconds=30, Video={"Owner ID": "x"}), watch(2, **{"WATCH-SECONDS": 40})]
    for events in from_all(rows[:-1], "map.channel=video.owner_id")[::3]:
        assert events.select("watch_seconds", "channel").row(-1) == (30, "x")
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert read("log.jsonl", configured())["watch_seconds"][-2:].to_list() == [30, 40]


@pytest.mark.parametrize("ids", [[2**64 - 1, 2**63 + 2, 2**53 + 1, 6], [-(2**63), 2**63 - 1, 1234567890123456789, -5]])
@pytest.mark.parametrize(
    ("sql", "oracle"),
    [
        ("id + 1", lambda n: n + 1),
        ("id + id", lambda n: 2 * n),
        ("abs(id) % 1000", lambda n: abs(n) % 1000),
        ("floor(id / 4096)", lambda n: n // 4096),
        ("id * 10 / 5", lambda n: 2 * n),
        ("id & 255", lambda n: n & 255),
        ("coalesce(id, 0) - 1", lambda n: n - 1),
        ("id = 18446744073709551614 OR id = 1234567890123456788 OR id = 6", lambda n: str(n == 6).lower()),
    ],
)
def test_arithmetic_on_long_ids_is_exact(ids, sql, oracle):
    for events in from_all([watch(second, id=n) for second, n in enumerate(ids)], f"map.channel={sql}"):
        assert events["channel"].to_list() == [str(oracle(n)) for n in ids]


@pytest.mark.parametrize(
    ("field", "sql", "values", "expected"),
    [
        ("age", "x / 1000", [1500, 1, None], [1.5, 0.001, None]),
        ("channel", "x / 49", [49, 98], ["1", "2"]),
        ("age", "x / 86400000.0", [1], [1 / 86400000]),
        ("age", "CASE WHEN x > 0 THEN 6 / x ELSE 0 END", [4, 0], [1.5, 0]),
        ("channel", "concat(x, '!')", ["007", "no", "1.50", "7"], ["007!", "no!", "1.50!", "7!"]),
        ("channel", "concat(x, '!')", [42.0, 1.5], ["42!", "1.5!"]),
        ("channel", "CASE WHEN x = true THEN 'a' ELSE 'b' END", [True, False], ["a", "b"]),
        ("watched", "coalesce(x, 'en') = 'no'", ["no", "f", None], [True, False, False]),
        ("watched", "NOT x", ["yes", "no", "0"], [False, True, True]),
        ("watched", "x IN ('1', 'a')", ["1", "2", "a"], [True, False, True]),
    ],
)
def test_sql_means_the_same_in_every_format(field, sql, values, expected):
    for events in from_all([watch(second, x=x) for second, x in enumerate(values)], f"map.{field}={sql}"):
        assert events[field].to_list() == (pytest.approx(expected, abs=1e-16) if field == "age" else expected)
        assert not events["_fate"].sum()


def test_a_record_or_list_is_no_category_and_costs_no_event():
    nested = {"geo": {"city": "Lund"}, "channel": ["a"], "tags": [{"id": 1}], "slots": {"a": 1}, "query": {"q": "x"}}
    for events in from_all([shown(0, **nested, age={"min": 1}, device="[18-24]")], *FEATURES):
        assert events.select("_fate", *nested, "age", "device").row(0) == (
            ACCEPTED,
            None,
            None,
            [],
            *[None] * 3,
            "[18-24]",
        )
    for events in from_all([shown(0, user={"id": 1})], "input.max_bad_share=1"):
        assert events["_fate"].item() == REJECTED and "user_id is not an id" in events["_problem"].item()


def test_a_number_in_json_has_a_point_whatever_the_text_beside_it_has():
    Path("log.jsonl").write_text("".join(json.dumps(watch(0, watch_seconds=x)) + "\n" for x in [1.125, "2,5", "3,5"]))
    assert read("log.jsonl", configured())["watch_seconds"].to_list() == [1.125, 2.5, 3.5]


@pytest.mark.parametrize(
    ("in_event", "in_requests"),
    [
        (False, [False, np.False_, "false", "False", "FALSE"]),
        (3.0, [3, 3.0, np.int8(3), np.float32(3), "3.0"]),
        (0.1, [0.1, np.float32(0.1), np.float64(0.1)]),
        (2**64 - 1, [2**64 - 1, np.uint64(2**64 - 1)]),
    ],
)
def test_a_value_in_a_request_gives_the_key_that_it_gives_in_an_event(in_event, in_requests):
    config = configured(*FEATURES)
    encoder, requests = Encoder(Schema(config), config), RequestReader(config, Schema(config))
    start = Layout(Schema(config), config.history, COMPUTED).item["premium"][0] - 1  # An event's keys lack the id.
    for events in from_all([shown(0, premium=in_event, scene=in_event, slots=[in_event])], *FEATURES):
        keys = encoder.encode(events).keys[0]
        for value in in_requests:
            wanted = requests.item_values("premium", [value, "other", 9])
            assert keys[start] == wanted[0] == requests.item_values("premium", [value]).item() != 0
            context = {"scene": value, "slots": [value]}
            pairs = [{"user_id": 1, "item_id": 1, "premium": x, "scene": x, "slots": [x]} for x in (value, "other")]
            assert (requests.pairs(decode_frame(pairs)).keys[0] == keys).all()
            assert set(requests.context(context).keys[0]) == set(keys) - {keys[start]}


@pytest.mark.parametrize("value", [{"a": 1}, "\ud83d", float("nan")])
def test_a_filter_on_what_is_no_category_is_refused(value):
    with pytest.raises(InputError, match="channel"):
        RequestReader(configured(), Schema(configured())).item_values("channel", [value])
