"""One odd message or row costs no more than itself, and a `forget` is not lost over one."""

import json
import random
import time
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from harness.helpers import START, configured, shown, watch
from nextwatch.core.errors import ConfigError, InputError
from nextwatch.stream.formats.batch import Payloads
from nextwatch.stream.formats.decoder import Decoder
from nextwatch.stream.formats.delimited import Block, read_delimited
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.encode import Encoder
from nextwatch.stream.normalise.frames import FrameReader
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.normalise.serialise import as_json
from nextwatch.stream.schema import ACCEPTED, FILTERED, REJECTED, USER, Schema
from nextwatch.stream.screening.counts import dead_letters
from nextwatch.stream.settings import SourceSettings

CONFIG = configured()


def reader(live=True, only=None, **source):
    return Normaliser(CONFIG, "test", SourceSettings(**source), only, live)


def fetched(normaliser, messages):
    """The clean events of one fetch, which must also be fit to encode and to print."""
    lines = Payloads.of([one if isinstance(one, bytes) else json.dumps(one).encode() for one in messages])
    events = normaliser.normalise(
        Decoder(CONFIG.input, normaliser.projection).decode_messages(lines, np.arange(len(lines)))
    )
    Encoder(Schema(CONFIG), CONFIG).encode(events)
    assert len(as_json(events)) == len(dead_letters(events))
    return events


def by_message(events, count):
    found = [[] for _ in range(count)]
    for row in events.iter_rows(named=True):
        if row.get("forget") and abs((row["ts"] or 0) / 1e6 - time.time()) < 600:
            row["ts"] = "now"
        found[row.pop("_position")].append({name: value for name, value in row.items() if value is not None})
    return found


def table(text, delimiter=",", block=10**6, **rules):
    normaliser, lines = reader(live=False, **rules), text.replace("|", delimiter).encode().split(b"\n")
    numbers = np.arange(1, len(lines) + 1)
    blocks = (Block(lines[at : at + block], numbers[at : at + block]) for at in range(0, len(lines), block))
    raws = [raw for read in read_delimited(blocks, normaliser.projection.includes, 2**20) if len((raw := read()).frame)]
    normaliser.check_columns(raws[0].frame.columns)
    return pl.concat([normaliser.normalise(raw) for raw in raws], how="diagonal")


TIMES = [
    *("03/04/2026 10:00", "14/03/2026", "03/14/2026", "٠٣/٠٤/٢٠٢٦", "2026-03-14T10:00:00+02:00", "14 Mar 2026"),
    *(20260314, "20260314100000", 46095, "46095,5", "1767225600,5", "1,234", 9e21, -9e21, 1767225600.25, 2**63 - 1),
    *("0001-01-01T00:00:00Z", "9999-12-31T23:59:59-12:00", "+262142-01-01T00:00:00Z"),
]
SCALARS = [
    *(None, True, False, 0, 1, 7, -3, 42.0, 1.125, 1e21, 1e-7, 2**53 + 1, 2**64 - 1, 10**50, float("nan"), 1e999),
    *("", " ", "7", "007", "1,5", "1,234", "1.250", "yes", "no", "True", "n/a", "prod", "a\0b", "\ud83d", "é", 'a"b\\'),
]
NESTED = [
    *([], ["a", "b"], [1, 2.0, 1e21, True, None], ["cut \ud83d", "x"], [["a"]], [{"id": 1}], ['a"b', "c\nd"]),
    *("[1.0, 2]", "['a' 'b']", "[a, b", json.dumps(["cut \ud83d"]), "[" * 3000, "a|b;c", '{"id": 5}'),
    *({}, {"id": 7}, {"ID": "x", "watched": 1}, {'i"d': 1, "id": 2}, {"id": "\ud83d"}, {"id": 2**64 - 1}),
    *([{"key": "id", "value": 3}, {"name": "ID", "value": [4]}, 5], [1, 2], [0.5, 2**64]),
]
FIELDS = [
    *("type", "ts", "user_id", "userId", "item_id", "Item ID", "watched", "Watched", "watch_seconds", "watchSeconds"),
    *("tags", "geo", "age", "action", "actions", "query", "forget", "published_at", "a", "b", "t", "video", "unused"),
]
RULES = {
    "plain": {},
    "arithmetic": {"map": {"watch_seconds": "a / 1000.0", "geo": "a + b"}, "where": "coalesce(b, 1) % 2 = 1"},
    "casts": {"map": {"age": "CAST(a AS TINYINT)", "published_at": "DATE(t)", "channel": "coalesce(a, b)"}},
    "paths": {"map": {"channel": "video.id", "ts": "coalesce(t, ts)"}, "where": "a <> 'no' OR b = false OR a > b"},
    "lists": {"explode": ["a", "b"], "map": {"channel": "a", "language": "b.id"}},
    "stages": {"explode": ["coalesce(a, b) AS c", "c AS d"], "map": {"channel": "d", "age": "_index", "geo": "b.id"}},
    "times": {"map": {"published_at": "coalesce(t, a) + INTERVAL '1 day'"}, "where": "t > '2026-01-01' OR b IS NULL"},
    "arrays": {"map": {"channel": "a[1]", "age": "array_length(b)", "geo": "video.id"}},
    "catalogue": {"catalogue": True, "map": {"item_id": "concat(a, b)", "available": "b IS NULL"}},
}


def odd_message(dice):
    event = dice.choice([shown, watch])(dice.randrange(100))
    for name in dice.sample(FIELDS, dice.randrange(4)) + dice.sample(["a", "b", "t", "video"], 2):
        pool = TIMES if name in ("ts", "t", "published_at") and dice.random() < 0.8 else SCALARS + NESTED
        event[name] = dice.choice(pool)
    if dice.random() < 0.3:
        del event["type"]
    line = json.dumps(event, ensure_ascii=dice.random() < 0.7).encode(errors="surrogatepass")
    damaged = [b"", b"null", line[:-3], line + line, b"\xef\xbb\xbf" + line, line[:-1] + b', "user_id": "again"}']
    damaged += [line + b"\0", line[:-1] + b', "x": ' + b"[" * 2000 + b"]" * 2000 + b"}", line.replace(b"_", b"\\u005f")]
    return dice.choice(damaged) if dice.random() < 0.15 else line


@pytest.mark.parametrize("rules", RULES)
def test_a_message_gives_the_same_alone_as_in_any_batch(rules):
    dice = random.Random(rules)
    messages = [odd_message(dice) for _ in range(120)]
    alone = [by_message(fetched(reader(**RULES[rules]), [message]), 1)[0] for message in messages]
    assert {ACCEPTED, REJECTED} <= {event["_fate"] for events in alone for event in events}
    running = reader(**RULES[rules])
    for size in (120, 40, *[6] * 20):
        chosen = dice.sample(range(len(messages)), size)
        together = by_message(fetched(running, [messages[n] for n in chosen]), size)
        for n, got in zip(chosen, together, strict=True):
            assert got == alone[n], messages[n]


@pytest.mark.parametrize(
    ("ts", "expected"),
    [
        ("14/03/2026", "2026-03-14"),
        ("03/14/2026", "2026-03-14"),
        (20260314, "2026-03-14"),
        ("03/04/2026", "input.date_order"),
        ("٠٣/٠٤/٢٠٢٦", "ts is not ISO 8601"),
        (9e21, "ts is not ISO 8601"),
    ],
)
def test_a_date_on_a_topic_is_read_by_itself(ts, expected):
    events = fetched(reader(), [shown(0), shown(0) | {"ts": "25/12/2025"}, shown(0) | {"ts": ts}])
    assert events["_fate"][:2].to_list() == [ACCEPTED] * 2
    assert expected in (events["_problem"][2] if events["_fate"][2] else as_json(events)[2])


def test_sql_that_fails_on_one_row_rejects_that_row():
    rows = [watch(0, a=a) for a in ["5"] * 40 + ["five", 300] + [6] * 40]
    rules = {"map": {"age": "CAST(a AS TINYINT)"}}
    for events in (fetched(reader(**rules), rows), reader(live=False, **rules).normalise(decode_frame(rows))):
        assert events["age"].to_list() == [5] * 40 + [None, None] + [6] * 40
        assert events.filter(_fate=REJECTED)["_problem"].str.starts_with("--map age: cannot").to_list() == [True] * 2


def test_sql_that_fits_no_row_refuses_a_table():
    with pytest.raises(InputError, match="cannot compute"):
        table(f"ts|user_id|item_id\n{START}|u|a", map={"age": "upper(item_id) * 2"})


@pytest.mark.parametrize("sql", ["a - min(a)", "lag(a) OVER (ORDER BY t)"])
def test_sql_over_several_rows_is_refused(sql):
    with pytest.raises(ConfigError, match="one event"):
        reader(map={"age": sql})


def test_a_quote_in_a_nested_key_hides_no_field():
    message = json.dumps(watch(0, video={'x"': 1, "id": 2})).encode()
    events = fetched(reader(map={"channel": "video.id"}), [message, message.replace(b'\\"', b"\\u0022")])
    assert events["channel"].to_list() == ["2", "2"]


def test_endless_spellings_are_all_read():
    names = ["watch" + "_" * a + "seconds" + "-" * b for a in range(70) for b in range(70)]
    assert fetched(reader(), [watch(0) | {name: 3} for name in names])["watch_seconds"].to_list() == [3] * len(names)


@pytest.mark.parametrize(
    ("column", "usual", "odd"),
    [
        ("ts", "2026-03-14 10:00", "03/04/2026 10:00"),
        ("ts", "20260314", "1767225600"),
        ("ts", "1767225600", "20260314"),
        ("ts", "1767225600", "1,234"),
        ("ts", "14/03/2026", "03/14/2026"),
        ("ts", "14/03/2026", "٠٣/٠٤/٢٠٢٦"),
        ("published_at", "2026-03-14", "9e21"),
        ("watch_seconds", "5", "1,234"),
        ("watch_seconds", "1.250", "1,5"),
        ("watch_seconds", "2,5", "1.5"),
        ("tags", "[1.0, 2e0]", '["cut \\ud83d"]'),
    ],
)
def test_one_odd_row_changes_no_other_row_of_a_file_or_frame(column, usual, odd):
    def read(cells):
        frame = pl.DataFrame({"ts": str(START), "user_id": "u", "item_id": "a"} | {column: cells})
        return table(frame.write_csv(separator="\t").strip(), "\t"), FrameReader(CONFIG).read(frame, None, 0)

    expected = read([usual] * 5)[0].select(column, "_fate")
    assert not expected["_fate"].sum()
    for events in read([odd] + [usual] * 5):
        assert events[1:].select(column, "_fate").equals(expected)


def test_a_file_of_ambiguous_dates_is_refused_despite_an_odd_row():
    with pytest.raises(InputError, match=r"input\.date_order"):
        table("ts|user_id|item_id\n" + "99/01/2026|u|a\n" + "03/04/2026|u|a\n" * 5)
    with pytest.raises(InputError, match=r"input\.date_order"):
        table("ts|user_id|item_id\n" + "03/03/2026|u|a\n" * 5 + "03/04/2026|u|a\n" * 2)
    with pytest.raises(InputError, match=r"input\.time_format"):
        table("ts|user_id|item_id\n" + "soon|u|a\n" + "46095.5|u|a\n" * 5)


@pytest.mark.parametrize(
    "form", [list, pd.DataFrame, lambda rows: {name: [row[name] for row in rows] for name in rows[0]}]
)
def test_one_odd_python_value_changes_no_other(form):
    usual = {"ts": datetime(2026, 1, 1), "user_id": 2**63 + 1, "item_id": "a", "tags": ["x"], "geo": True}
    odd = {"ts": "soon", "user_id": "\ud83d", "item_id": 1.5, "tags": "y", "geo": {"city": "Lund"}}
    events = FrameReader(CONFIG).read(form([odd, usual]), None, 0)
    assert events["_fate"].to_list() == [REJECTED, ACCEPTED]
    assert events.select(list(usual)).row(1) == (START * 10**6, str(2**63 + 1), "a", ["x"], "true")


@pytest.mark.parametrize(
    "far", [pl.Series([0, 2**62]).cast(pl.Datetime("ms")), pl.Series([0, 2**31 - 1]).cast(pl.Date)]
)
def test_a_far_date_in_a_frame_rejects_its_row(far):
    frame = pl.DataFrame({"ts": START, "user_id": "u", "item_id": "a", "published_at": far})
    assert dead_letters(FrameReader(CONFIG).read(frame, None, 0).filter(_fate=REJECTED))["position"].to_list() == [1]


@pytest.mark.parametrize("block", [10**6, 3])
@pytest.mark.parametrize("titles", [['"Best', "plain", 'disk 5"'], ['"Best" of', '"', '"'], ['"a', 'b"', '5" x']])
def test_quotes_in_an_unquoted_tsv_swallow_nothing(titles, block):
    for row in ("{ts}|u|{title}|a", "{ts}|u|a|{title}"):
        header = row.format(ts="ts", title="channel").replace("|u|", "|user_id|").replace("|a", "|item_id")
        rows = [row.format(ts=START, title=title) for title in titles]
        assert table("\n".join([header, *rows]), "\t", block)["channel"].to_list() == titles


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("block", [10**6, 2, 3])
def test_a_quoted_cell_may_span_lines_and_blocks_beside_a_stray_quote(delimiter, block):
    events = table(f'ts|user_id|item_id|channel\n{START}|u|a|5" x\n{START}|u|b|"two\nlines"', delimiter, block)
    assert events["channel"].to_list() == ['5" x', "two\nlines"]


def test_the_dead_letter_of_a_row_that_spans_lines_has_all_of_them():
    row = f'{START},u,a,"two\nlines",old'
    assert dead_letters(table(f"ts,user_id,item_id,channel,age\n{row}"))["event"].to_list() == [row]


FORGET = {"type": "user", "ts": START, "user_id": "ann", "forget": True}


@pytest.mark.parametrize(
    "flaw",
    [
        *({"age": "old"}, {"type": "erase"}, {"item_id": True}, {"item_id": {"a": 1}}, {"geo": "\ud83d"}),
        *({"watch_seconds": -1}, {"published_at": "03/04/2026"}, {"a": "x"}, {"videos": []}, {"pad": "x" * 2**20}),
        {"videos": [1, 2], "ranks": [1]},
    ],
)
def test_a_forget_is_not_lost_over_another_field(flaw):
    rules = {"map": {"duration_seconds": "CAST(a AS INT)"}, "where": "a * 2 > 1", "explode": ["videos", "ranks"]}
    events = fetched(reader(**rules), [FORGET | flaw, shown(0)])
    assert events.select("_fate", "type", "ts", "user_id", "forget").row(0) == (
        ACCEPTED,
        USER,
        START * 10**6,
        "ann",
        True,
    )
    assert events["_fate"][1] == FILTERED and "_problem" not in events.columns


@pytest.mark.parametrize("ts", [None, "soon", "03/04/2026", "2999-01-01", -5, 9e21])
@pytest.mark.parametrize("rules", [{}, {"live": False}, {"catalogue": True}, {"live": False, "only": USER}])
def test_a_forget_without_a_sound_time_counts_from_now(ts, rules):
    before = time.time()
    events = fetched(reader(**rules), [FORGET | {"ts": ts}])
    assert events["_fate"].item() == ACCEPTED and before - 0.001 <= events["ts"].item() / 1e6 <= time.time()


def test_a_table_of_forgets_needs_only_its_users():
    events = table("user_id|forget\nann|true\n|true\nbo|true|x", map={"item_id": "video"})
    assert events.select("_fate", "type").rows() == [(ACCEPTED, USER), (REJECTED, USER), (REJECTED, USER)]


def test_a_rejected_row_keeps_its_user_and_time():
    flaws = [{"age": "old"}, {"geo": "\ud83d"}, {"item_id": True}, {"pad": "x" * 2**20}]
    rows = table(f'ts|user_id|item_id\n{START}|u|a|b\n{START}|u|"a')
    for events in (fetched(reader(), [shown(0) | flaw for flaw in flaws]), rows):
        assert set(events.select("_fate", "user_id", "ts").rows()) == {(REJECTED, "u", START * 10**6)}


def test_an_escape_at_any_place_in_a_text_hides_no_later_field():
    texts = ["x" * before + odd + "x" * after for odd in '"\\' for before in range(18) for after in range(10)]
    events = fetched(reader(), [{"channel": text, "Geo": "se"} | watch(0) for text in texts] + [b'"', b'{"a'])
    assert events.select("channel", "geo").rows() == [(text, "se") for text in texts] + [(None, None)] * 2
