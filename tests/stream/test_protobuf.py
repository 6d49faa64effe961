"""The Protobuf decoder, against Google's own library."""

import datetime
import functools
import random
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.message import DecodeError

from harness.helpers import START, configured
from harness.registry import proto_classes
from nextwatch.stream.formats.batch import Payloads, Projection
from nextwatch.stream.formats.binary import BadSchema
from nextwatch.stream.formats.protobuf_schema import ProtobufFile
from nextwatch.stream.formats.spans import Spans
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.settings import SourceSettings

NUMBERS = {
    "bool": [False, True],
    **{kind: [0, -1, 300, 2**31 - 1, -(2**31)] for kind in ("int32", "sint32", "sfixed32")},
    **{kind: [0, -1, 300, 2**63 - 1, -(2**63)] for kind in ("int64", "sint64", "sfixed64")},
    **{kind: [0, 300, 2**32 - 1] for kind in ("uint32", "fixed32")},
    **{kind: [0, 300, 2**64 - 1] for kind in ("uint64", "fixed64")},
    "float": [0.0, -1.5, 2.0**100],
    "double": [0.0, 0.1, -1e300],
}
SCALARS = NUMBERS | {"string": ["", "a\n\0é", "x" * 200], "bytes": [b"", b"\xff\0"]}
LABELS = {"plain": "", "optional": "optional", "repeated": "repeated"}
FIELDS = [(label, kind) for label in LABELS for kind in SCALARS]
PROTO3 = f"""syntax = "proto3"; package site;
import "google/protobuf/duration.proto"; import "google/protobuf/empty.proto"; import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto"; import "google/type/date.proto";
enum Kind {{ A = 0; B = 1; C = -5; }}
message Video {{ string id = 1; repeated Kind kinds = 2; }}
message Every {{
  {" ".join(f"{LABELS[label]} {kind} {label}_{kind} = {7 * n + 20};" for n, (label, kind) in enumerate(FIELDS))}
  Kind kind = 1; Video video = 2; repeated Video videos = 3; map<int32, Video> by_place = 4;
  map<string, string> labels = 5; oneof choice {{ int32 number = 6; Video chosen = 7; }}
  repeated sint32 unpacked = 536870911 [packed = false];
}}
message Known {{
  google.protobuf.Timestamp at = 1; google.protobuf.Duration length = 2; google.protobuf.Int64Value count = 3;
  google.protobuf.Struct extra = 4; google.type.Date day = 5; google.protobuf.Empty mark = 6;
}}
message Link {{ int32 n = 1; Link next = 2; message Inner {{ int32 m = 1; }} }}
message Few {{ Video video = 2; }}
"""
PROTO2 = """syntax = "proto2";
message Old {
  optional bool available = 1 [default = true]; optional int32 n = 2; optional Size size = 3 [default = LARGE];
  repeated group Part = 4 { optional string name = 5; }
  map<string, int32> counts = 6; optional Old inner = 7;
  enum Size { SMALL = 1; LARGE = 2; }
}
message Newer { optional int32 n = 2; }
"""


@functools.cache
def compiled(text):
    return proto_classes({"schema.proto": text}), ProtobufFile.registered(text, {})


def decoded(text, name, messages):
    """The rows and the errors, by message."""
    classes, file = compiled(text)
    projection, rows, errors = Projection(classes(name).DESCRIPTOR.fields_by_name), {}, {}
    for batch in file.by_name(name).read(Spans.of(Payloads.of(messages)), projection):
        for row, position in enumerate(batch.positions.tolist()):
            if row in batch.errors:
                errors[position] = batch.errors[row]
            else:
                rows[position] = batch.frame.row(row, named=True)
    return rows, errors


def as_python(message):
    """What a program sees in the message, with None for a field that can be unset and is."""

    def one(field, value):
        if field.enum_type:
            return known.name if (known := field.enum_type.values_by_number.get(value)) else str(value)
        return as_python(value) if field.message_type else value

    def whole(field, value):
        if field.message_type and field.message_type.GetOptions().map_entry:
            return {key: one(field.message_type.fields[1], value[key]) for key in value}
        if field.is_repeated:
            return [one(field, item) for item in value]
        return None if field.has_presence and not message.HasField(field.name) else one(field, value)

    return {field.name: whole(field, getattr(message, field.name)) for field in message.DESCRIPTOR.fields}


def every(dice):
    def some(make):
        return [make() for _ in range(dice.choice([0, 1, 3]))]

    def video():
        return {"id": dice.choice(SCALARS["string"]), "kinds": some(lambda: dice.choice([0, 1, -5, 99]))}

    fields = {
        f"{label}_{kind}": some(choose) if label == "repeated" else choose()
        for label, kind in dice.sample(FIELDS, 12)
        for choose in [functools.partial(dice.choice, SCALARS[kind])]
    }
    return compiled(PROTO3)[0]("site.Every")(
        **fields,
        **dice.choice([{}, {"number": 0}, {"chosen": video()}]),
        kind=dice.choice([0, 1, -5, 99]),
        video=dice.choice([None, {}, video()]),
        videos=some(video),
        by_place=dict(some(lambda: (dice.randrange(3), video()))),
        labels=dict(some(lambda: (dice.choice(["", "k"]), dice.choice(["", "v"])))),
        unpacked=some(lambda: dice.randrange(-200, 200)),
    )


def test_every_type_is_read_as_it_was_written_and_fields_that_the_schema_lacks_are_passed_over():
    dice = random.Random(0)
    sent = [every(dice) for _ in range(300)]
    messages = [message.SerializeToString() for message in sent]
    assert decoded(PROTO3, "site.Every", messages) == (dict(enumerate(map(as_python, sent))), {})
    expected = {row: {"video": as_python(message)["video"]} for row, message in enumerate(sent)}
    assert decoded(PROTO3, "site.Few", messages) == (expected, {})


def test_a_damaged_message_is_read_as_the_library_reads_it_or_refused_and_spares_its_neighbours():
    dice = random.Random(1)
    sent = [every(dice) for _ in range(2000)]
    messages = [message.SerializeToString() for message in sent]
    for row in range(1, len(messages), 2):
        whole, at = messages[row], dice.randrange(len(messages[row]))
        messages[row] = dice.choice([whole[:at], whole[:at] + dice.randbytes(1) + whole[at + 1 :]])
    rows, errors = decoded(PROTO3, "site.Every", messages)
    assert 500 < len(errors) < 900 and all(row % 2 for row in errors) and len(rows) + len(errors) == 2000
    differing = 0
    for row, found in rows.items():
        try:
            expected = as_python(type(sent[0]).FromString(messages[row]))
        except DecodeError:
            expected = None
        assert found == expected or row % 2
        differing += found != expected
    assert differing < 10  # NaN, and a damaged entry of a map, which the library drops


def test_messages_end_to_end_are_merged():
    kind = compiled(PROTO3)[0]("site.Every")
    first = kind(plain_int32=1, repeated_int32=[1], video={"id": "a", "kinds": [1]}).SerializeToString()
    second = kind(plain_int32=2, repeated_int32=[2], video={"kinds": [0]}).SerializeToString()
    assert decoded(PROTO3, "site.Every", [first + second])[0] == {0: as_python(kind.FromString(first + second))}


def test_well_known_types_become_what_they_stand_for():
    kind, moment = compiled(PROTO3)[0]("site.Known"), datetime.datetime(2026, 3, 14, 10, 0, 1, 250, datetime.UTC)
    full = kind(at=moment, length={"seconds": 90, "nanos": 5 * 10**8}, count={}, mark={})
    full.day.year, full.day.month, full.day.day = 2026, 3, 4
    full.extra.update({"place": 2, "tags": ["a"]})
    messages = [full.SerializeToString(), b"", b"\x22\x01\xff", kind(day={"month": 3}).SerializeToString()]
    rows, errors = decoded(PROTO3, "site.Known", messages)
    assert rows[0].pop("extra") in ('{"place": 2, "tags": ["a"]}', '{"tags": ["a"], "place": 2}')
    length = datetime.timedelta(seconds=90.5)
    assert rows[0] == {"at": moment, "length": length, "count": 0, "day": datetime.date(2026, 3, 4), "mark": True}
    assert set(rows[1].values()) == set(rows[3].values()) == {None} and errors[2].startswith("extra cannot be read")


def test_proto2_has_its_declared_defaults_and_its_groups():
    kind = compiled(PROTO2)[0]("Old")
    sent = kind(available=False, n=3, size=1, part=[{"name": "a"}, {}], counts={"a": 0}, inner={"n": 1})
    rows, _ = decoded(PROTO2, "Old", [sent.SerializeToString(), b""])
    empty = {"available": True, "n": None, "size": "LARGE", "part": [], "counts": {}, "inner": None}
    assert rows == {0: as_python(sent) | {"inner": empty | {"n": 1}}, 1: empty}
    assert decoded(PROTO2, "Newer", [sent.SerializeToString(), b"\x23"]) == (
        {0: {"n": 3}},
        {1: "not Protobuf of this schema: it ends too soon"},
    )


def test_a_field_of_another_type_is_refused_and_not_taken_for_zero():
    assert "does not fit its field" in decoded(PROTO3, "site.Link", [b"\x0d\0\0\x80\x3f"])[1][0]


def test_nesting_has_a_limit():
    def chain(length):
        link = first = compiled(PROTO3)[0]("site.Link")()
        for n in range(length):
            link.n, link = n, link.next
        return first.SerializeToString()

    rows, errors = decoded(PROTO3, "site.Link", [chain(150), chain(250), b"\x1b" * 10**5])
    assert rows[0]["next"]["next"]["n"] == 2 and ["more than 200 deep" in one for one in errors.values()] == [True] * 2


def test_well_known_types_and_maps_may_be_absent_at_any_depth():
    text = 'syntax = "proto3"; import "google/protobuf/timestamp.proto"; message L8 {}'
    for n in range(8):
        text += f"message L{n} {{ L{n + 1} next = 1; google.protobuf.Timestamp at = 2; map<string, L8> all = 3; }}"
    sent = [link := compiled(text)[0]("L0")(), type(link)()]
    for _ in range(7):
        link = link.next
    link.SetInParent()
    rows = decoded(text, "L0", [message.SerializeToString() for message in sent])[0]
    assert rows == dict(enumerate(map(as_python, sent)))


def test_a_type_is_found_by_its_indexes_or_its_name():
    file = compiled(PROTO3)[1]
    assert file.by_indexes([3, 0]) is file.by_name("Link.Inner") is file.by_name("site.Link.Inner")
    assert file.by_indexes([0]) is file.by_name("Video") is not file.by_name("Every")
    with pytest.raises(BadSchema, match="no message type"):
        file.by_indexes([0, 0])
    for name in None, "Other":
        with pytest.raises(BadSchema, match=r"set message_type to one of site\.Video, site\.Every"):
            file.by_name(name)


def test_a_file_finds_its_imports_in_the_folders_above_it_and_may_be_a_descriptor_set():
    Path("protos/site/v1").mkdir(parents=True)
    Path("protos/site/v1/video.proto").write_text('syntax = "proto3"; package site.v1; message Video { int32 id = 1; }')
    text = 'syntax = "proto3"; import "site/v1/video.proto";\r\n'
    text += "message Place { int32 n = 1; } message Event { site.v1.Video video = 1; Place place = 2; }"
    Path("protos/site/v1/event.proto").write_text(text, "utf-8-sig")
    protoc = sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", "--include_imports", "-oevent.desc"
    subprocess.run([*protoc, "site/v1/event.proto"], check=True)
    for path in "protos/site/v1/event.proto", "event.desc":
        reader = ProtobufFile.open(Path(path)).by_name(None)
        (batch,) = reader.read(Spans.of(Payloads.of([b"\x0a\x02\x08\x07"])), Projection(["video"]))
        assert batch.frame.rows() == [({"id": 7},)] and batch.keys == ["video", "place"]


def test_the_imports_that_confluent_takes_for_granted_are_there():
    text = """syntax = "proto3"; import "confluent/meta.proto"; import "confluent/type/decimal.proto";
    message Row {
      confluent.type.Decimal price = 1 [(confluent.field_meta) = { params: [{ key: "scale", value: "2" }] }];
    }"""
    reader = ProtobufFile.registered(text, {}).by_indexes([0])
    (batch,) = reader.read(Spans.of(Payloads.of([b"\x0a\x06\x0a\x02\xfb\x1e\x18\x02", b""])), Projection(["price"]))
    assert batch.frame["price"].to_list() == ["-12.50", None]


def test_a_wrong_schema_is_explained_and_a_reference_is_never_written_outside_its_folder(tmp_path):
    with pytest.raises(BadSchema, match=r'protoc says: .*"Nothing" is not defined'):
        ProtobufFile.registered('syntax = "proto3"; message A { Nothing n = 1; }', {})
    for name in str(tmp_path / "outside.proto"), f"{'../' * 20}{tmp_path}/outside.proto", "":
        with pytest.raises(BadSchema, match="a reference cannot be named"):
            ProtobufFile.registered(PROTO2, {name: PROTO2})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("label", "on_impression"), [("", None), ("optional", False)])
def test_a_zero_that_may_never_have_been_set_says_nothing_of_the_item(label, on_impression):
    classes, file = compiled(
        'syntax = "proto3"; message Event { string type = 1; int64 ts = 2; string user_id = 3; string item_id = 4; '
        f"{label} bool available = 5; int32 duration_seconds = 6; int64 published_at = 7; int32 age = 8; }}"
    )
    sent = [{"type": "impression"}, {"type": "item"}, {"type": "watch", "available": True, "age": 30}]
    common = {"ts": START, "user_id": "u", "item_id": "a", "available": False}
    messages = Payloads.of([classes("Event")(**common | one).SerializeToString() for one in sent])
    rules = Normaliser(configured(), "topic", SourceSettings(), live=True)
    [batch] = file.by_name("Event").read(Spans.of(messages), rules.projection)
    assert rules.normalise(batch).select("available", "duration_seconds", "published_at", "age").rows() == [
        (on_impression, None, None, None),
        (False, None, None, None),
        (True, None, None, 30),
    ]
