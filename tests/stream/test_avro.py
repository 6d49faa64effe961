"""The Avro decoder, against what fastavro writes and reads."""

import datetime
import decimal
import io
import json
import random
import uuid

import fastavro
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from nextwatch.core.errors import InputError
from nextwatch.stream.formats.avro import avro_reader, read_avro
from nextwatch.stream.formats.batch import Payloads, Projection
from nextwatch.stream.formats.binary import BadSchema
from nextwatch.stream.formats.spans import Spans

UTC = datetime.UTC


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": of} for key, of in fields.items()]}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name} | more


def encoded(schema, value):
    fastavro.schemaless_writer(written := io.BytesIO(), schema, value)
    return written.getvalue()


def decoded(schema, messages, fields=None, references=()):
    """The rows by message, and the errors by message."""
    projection = Projection(fields or [field["name"] for field in schema["fields"]])
    reader, rows, errors = avro_reader(json.dumps(schema), map(json.dumps, references)), {}, {}
    for batch in reader.read(Spans.of(Payloads.of(messages)), projection):
        for row, position in enumerate(batch.positions.tolist()):
            if row in batch.errors:
                errors[position] = batch.errors[row]
            else:
                rows.setdefault(position, []).append(batch.frame.row(row, named=True))
    return rows, errors


def round_trip(schema, values, fields=None):
    rows, errors = decoded(schema, [encoded(schema, value) for value in values], fields)
    assert not errors
    return [row for position in sorted(rows) for row in rows[position]]


PLAIN = record(
    "Event",
    flag="boolean",
    small="int",
    large=["long", "null"],
    single="float",
    double=["null", "double"],
    raw="bytes",
    text=["null", "string"],
    nothing="null",
    kind={"type": "enum", "name": "Kind", "namespace": "other", "symbols": ["A", "B", "C"]},
    kinds={"type": "array", "items": ["null", "other.Kind"]},
    digest={"type": "fixed", "name": "Digest", "size": 3},
    video=["null", record("Video", id="string", tags={"type": "array", "items": "string"})],
    videos={"type": "map", "values": "Video"},
    grid={"type": "array", "items": {"type": "array", "items": "int"}},
)


def plain_value(dice):
    def some(make):
        return [make() for _ in range(dice.choice([0, 1, 3]))]

    def text():
        return "".join(dice.choices("aé\n\0🎬", k=dice.choice([0, 2, 70])))

    def video():
        return {"id": text(), "tags": some(text)}

    return {
        "flag": dice.random() < 0.5,
        "small": dice.choice([0, -1, 2**31 - 1, -(2**31)]),
        "large": dice.choice([None, 64, 2**63 - 1, -(2**63)]),
        "single": float(np.float32(dice.uniform(-9, 9))),
        "double": dice.choice([None, dice.uniform(-9, 9)]),
        "raw": dice.randbytes(dice.randrange(4)),
        "text": dice.choice([None, text()]),
        "nothing": None,
        "kind": dice.choice("ABC"),
        "kinds": some(lambda: dice.choice([None, *"ABC"])),
        "digest": dice.randbytes(3),
        "video": dice.choice([None, video()]),
        "videos": dict(some(lambda: (text(), video()))),
        "grid": some(lambda: some(lambda: dice.randrange(99))),
    }


def test_every_type_is_read_as_it_was_written():
    dice = random.Random(0)
    values = [plain_value(dice) for _ in range(300)]
    assert round_trip(PLAIN, values) == values


def test_a_damaged_message_is_read_as_fastavro_reads_it_or_refused_and_spares_its_neighbours():
    dice, schema = random.Random(1), fastavro.parse_schema(PLAIN)
    values = [plain_value(dice) for _ in range(3000)]
    messages = [encoded(schema, value) for value in values]
    for row in range(1, len(messages), 2):
        whole, at = messages[row], dice.randrange(len(messages[row]))
        messages[row] = dice.choice([whole[:at], whole + b"\0", whole[:at] + dice.randbytes(1) + whole[at + 1 :]])
    rows, errors = decoded(PLAIN, messages)
    assert rows.keys() | errors.keys() == set(range(3000)) and 1000 < len(errors) < 1400
    assert [rows[row] for row in range(0, 3000, 2)] == [[value] for value in values[::2]]
    for row in sorted(rows)[1::2]:
        expected = fastavro.schemaless_reader(stream := io.BytesIO(messages[row]), schema)
        assert not stream.read()
        expected["small"] = int(np.int64(expected["small"]).astype(np.int32))
        assert repr(rows[row][0]) == repr(expected)


def test_logical_types_are_those_of_parquet():
    moment, identity = datetime.datetime(2026, 3, 14, 10, 0, 1, 250_000, UTC), uuid.UUID(int=2**100 + 7)
    cases = {
        "millis": (logical("long", "timestamp-millis"), moment),
        "micros": (["null", logical("long", "timestamp-micros")], moment),
        "local": (logical("long", "local-timestamp-micros"), moment.replace(tzinfo=None)),
        "day": (logical("int", "date"), moment.date()),
        "time": (logical("int", "time-millis"), moment.time()),
        "fine_time": (logical("long", "time-micros"), moment.time()),
        "price": (logical("bytes", "decimal", precision=9, scale=2), decimal.Decimal("-12.50")),
        "fixed": (logical("fixed", "decimal", name="F", size=9, precision=20, scale=3), decimal.Decimal("0.001")),
        "uuid": (logical("string", "uuid"), str(identity)),
        "unknown": (logical("int", "colour"), 7),
    }
    value = {name: value for name, (_, value) in cases.items()}
    assert round_trip(record("R", **{name: of for name, (of, _) in cases.items()}), [value]) == [value]
    schema = record("R", a=logical("long", "timestamp-nanos"), b=logical("fixed", "uuid", name="U", size=16))
    message = encoded("long", int(moment.timestamp() * 1000) * 10**6) + identity.bytes
    assert decoded(schema, [message])[0] == {0: [{"a": moment, "b": str(identity)}]}


def test_a_union_of_several_types_is_text_and_one_of_records_has_all_their_fields():
    schema = record(
        "R",
        id=["null", "long", "string", {"type": "array", "items": "int"}],
        body=["null", record("Shown", item="string", place="int"), record("Played", item="long"), record("Left")],
    )
    values = [
        {"id": 2**62 + 1, "body": ("Shown", {"item": "a", "place": 2})},
        {"id": "007", "body": ("Played", {"item": 7})},
        {"id": [1, 2], "body": ("Left", {})},
        {"id": None, "body": None},
    ]
    assert round_trip(schema, values) == [
        {"id": str(2**62 + 1), "body": {"_schema": "Shown", "item": "a", "place": 2}},
        {"id": "007", "body": {"_schema": "Played", "item": "7", "place": None}},
        {"id": "[1, 2]", "body": {"_schema": "Left", "item": None, "place": None}},
        {"id": None, "body": None},
    ]


def test_a_date_beyond_all_years_changes_no_other_row():
    schema = record("R", day=["string", logical("int", "date")])
    rows, _ = decoded(schema, [b"\2" + encoded("int", days) for days in (1, 2**31 - 1)])
    assert rows[0] == [{"day": "1970-01-02"}]


def test_a_message_may_be_one_of_several_referenced_records_or_a_list_of_them():
    shown, played = record("a.Shown", item="string"), record("a.Played", seconds="int")
    written = ["null", {"type": "array", "items": [shown, played]}, "a.Shown", "int"]
    values = [[{"item": "a"}, {"seconds": 5}, {"item": "b"}], {"item": "c"}, [], None, 4]
    messages = [encoded(written, value) for value in values]
    schema = ["null", {"type": "array", "items": ["a.Shown", "a.Played"]}, "a.Shown", "int"]
    rows, errors = decoded(schema, messages, ["item", "seconds", "_schema"], [shown, played])
    assert {row: [tuple(one.values()) for one in found] for row, found in rows.items()} == {
        0: [("a", "Shown"), ("b", "Shown"), (5, "Played")],
        1: [("c", "Shown")],
    }
    assert errors.keys() == {3, 4} and all("not a record" in error for error in errors.values())


def test_a_record_within_itself_is_followed_three_levels_down_and_passed_over_below():
    schema = record("R", chain=record("Link", n="int", next=["null", "Link"]), after="int")

    def chain(length):
        return b"".join(encoded("int", n) + b"\2" for n in range(length - 1)) + b"\0\0" + encoded("int", 9)

    rows, errors = decoded(schema, [chain(150), chain(5000)])
    assert rows == {0: [{"chain": {"n": 0, "next": {"n": 1, "next": {"n": 2, "next": None}}}, "after": 9}]}
    assert "nested more than 200 deep" in errors[1]


def test_blocks_with_sizes_are_read_and_an_endless_list_of_nothing_is_refused():
    schema = record("R", numbers={"type": "array", "items": "int"}, nothings={"type": "array", "items": "null"})
    sized = b"".join(encoded("long", n) for n in (-2, 2, 5, 6, 1, 7, 0, 0))
    rows, errors = decoded(schema, [sized, b"\0" + encoded("long", 2**60) + b"\0", b"\0" + b"\xfe\xff\x7f" * 9])
    assert rows == {0: [{"numbers": [5, 6, 7], "nothings": []}]}
    assert ["more than 4,000,000 values" in error for error in errors.values()] == [True, True]


def test_text_that_is_not_utf_8_matters_only_in_a_field_that_is_used():
    schema = record("R", a="string", b={"type": "array", "items": "string"})
    messages = [b"\2a\2\2b\0", b"\2a\2\2\xff\0", b"\2c\0"]
    assert decoded(schema, messages, ["a"]) == ({0: [{"a": "a"}], 1: [{"a": "a"}], 2: [{"a": "c"}]}, {})
    rows, errors = decoded(schema, messages)
    assert list(rows) == [0, 2] and errors[1].startswith("b cannot be read")


@pytest.mark.parametrize("schema", ["{", '"Unknown"', '{"type": "record"}', "[]", '[["int"]]', "7", "[" * 10**5])
def test_a_wrong_schema_is_named(schema):
    with pytest.raises(BadSchema, match="not an Avro schema"):
        avro_reader(schema)


def container(schema, values, codec="null"):
    fastavro.writer(written := io.BytesIO(), schema, values, codec, sync_interval=4000, sync_marker=b"s" * 16)
    return written.getvalue()


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_a_container_file_is_read_from_a_stream_that_cannot_seek(codec, monkeypatch):
    monkeypatch.setattr("nextwatch.stream.formats.avro.BYTES_AT_ONCE", 20_000)
    dice = random.Random(2)
    values = [plain_value(dice) for _ in range(300)]
    packed = pa.compress(container(PLAIN, values, codec), "gzip")
    batches = list(read_avro(pa.input_stream(packed, compression="gzip"), Projection(values[0].keys() - {"raw"})))
    assert len(batches) > 2 and np.concatenate([batch.positions for batch in batches]).tolist() == list(range(1, 301))
    rows, shown = [row for batch in batches for row in batch.frame.to_dicts()], len(batches[0].frame)
    assert rows == values[:shown] + [value | {"raw": None} for value in values[shown:]]


def test_a_file_of_more_values_than_are_parsed_at_once_is_read_whole():
    schema = record("R", n="int", **{f"unused{n}": "null" for n in range(999)})
    batches = list(read_avro(io.BytesIO(container(schema, ({"n": n} for n in range(2500)))), Projection(["n"])))
    assert len(batches) == 3 and pl.concat(batch.frame["n"] for batch in batches).to_list() == list(range(2500))


def test_a_file_whose_schema_has_an_invalid_default_is_read():
    schema = record("R", a=["null", "string"])
    schema["fields"][0]["default"] = None
    file = container(schema, [{"a": "x"}]).replace(b'"default": null', b'"default": 1234')
    assert next(read_avro(io.BytesIO(file), Projection(["a"]))).frame.rows() == [("x",)]


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_a_file_that_is_cut_short_or_damaged_is_refused(codec):
    file = container(record("R", text="string"), [{"text": f"number {n}"} for n in range(2000)], codec)
    middle = file.index(b"s" * 16) + 40
    for broken in file[:30], file[:middle], file[:-1], file[:middle] + b"\xff" * 30 + file[middle + 30 :]:
        with pytest.raises(InputError, match="damaged or cut short"):
            list(read_avro(io.BytesIO(broken), Projection(["text"])))
