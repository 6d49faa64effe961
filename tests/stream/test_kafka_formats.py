"""Avro, Protobuf, arrays, keys, headers and tombstones, on a real broker and a stand-in for the schema registry."""

import base64
import datetime
import json
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField

from harness.broker import free_port
from harness.helpers import SMALL, START, as_flags, background, configured, event, nextwatch, wait_for, watch
from harness.registry import StandIn, produce, proto_classes, serialised
from harness.threads import on_ranks
from nextwatch import NextwatchError
from nextwatch.core.errors import ConfigError
from nextwatch.stream.schema import ACCEPTED, FILTERED, REJECTED, TYPES
from nextwatch.stream.sources.kafka.preview import first_batches
from nextwatch.stream.sources.kafka.source import KafkaSource
from nextwatch.stream.sources.kafka.start_offsets import TopicProgress
from tests.stream.test_avro import encoded, logical, record
from tests.stream.test_kafka import polls, read, read_all, reading

SECRET = "s3cret/0987"
WATCH = record("Watch", type="string", ts="long", user_id="string", item_id="string")
PROTOS = {
    "site/video.proto": 'syntax = "proto3"; package site; message Video { uint64 id = 1; repeated string tags = 2; }',
    "events.proto": """syntax = "proto3"; import "site/video.proto"; import "google/protobuf/timestamp.proto";
        message Shown { google.protobuf.Timestamp ts = 1; string user_id = 2; site.Video video = 3; }
        message Player { message Played {
          google.protobuf.Timestamp ts = 1; string user_id = 2; site.Video video = 3; map<string, string> context = 4;
        } }""",
}


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr("nextwatch.stream.sources.kafka.registry.SECOND_TRY", 0.05)
    with StandIn() as running:
        yield running


@pytest.fixture
def topic(new_topic):
    return new_topic(1)


@pytest.fixture(scope="module")
def protos():
    return proto_classes(PROTOS)


def avro(registry, topic, values, schema=WATCH, **options):
    serialiser = AvroSerializer(registry.client, schema if isinstance(schema, Schema) else json.dumps(schema))
    return [serialised(serialiser, topic, value, **options) for value in values]


def events(broker, topic, *rules, progress=None, **source):
    """The clean events of a topic. `source` has the settings of its source, as `--set` takes them."""
    own = [f"sources.s.{key}={value}" for key, value in ({"topic": topic} | source).items()]
    with reading(broker, [], *own, *rules, progress=progress) as consumer:
        found = pl.concat(consumer.read_to_end(), how="diagonal")
    return found.with_columns(ts=pl.col("ts") // 10**6 - START, type=pl.Series(TYPES).gather(found["type"]))


def using(registry):
    return f"kafka.schema_registry={registry.url}"


def as_json(value):
    return json.dumps(value).encode()


def moment(second):
    return datetime.datetime.fromtimestamp(START + second, datetime.UTC)


def test_a_topic_may_mix_formats_and_schemas_that_change_and_refer_to_others(broker, topic, registry, protos):
    video = record("site.Video", id="long", tags={"type": "array", "items": "string"})
    registry.client.register_schema("video/avro", Schema(json.dumps(video), "AVRO"))
    fields = {"ts": logical("long", "timestamp-millis"), "user_id": "string", "video": "site.Video"}
    newer = record("Played", **fields, context={"type": "map", "values": "string"})
    older, newer = (
        Schema(json.dumps(one), "AVRO", [SchemaReference("site.Video", "video/avro", 1)])
        for one in (record("Shown", **fields), newer)
    )

    def values(second, **more):
        return {"ts": moment(second), "user_id": "u", "video": {"id": 2**62 + second, "tags": ["a", "b"]}} | more

    def proto(name, value):
        return serialised(ProtobufSerializer(protos(name), registry.client), topic, protos(name)(**value))

    def text(second):
        return values(second, ts=moment(second).isoformat(), context={"Scene": "json"})

    framed = JSONSerializer(json.dumps({"title": "Played", "type": "object"}), registry.client)
    sent = [
        *avro(registry, topic, [values(0)], older),
        proto("Player.Played", values(1, context={"scene": "proto"})),
        *avro(registry, topic, [values(2, context={"scene": "avro"})], newer),
        proto("Shown", values(3)),
        serialised(framed, topic, text(4)),
        as_json(text(5)),
        *avro(registry, topic, [values(6)], older),
    ]
    produce(broker, topic, sent)
    kind = "CASE WHEN _schema = 'Shown' THEN 'impression' ELSE 'watch' END"
    maps = f'{{ type = "{kind}", item_id = "video.id", tags = "video.tags", scene = "context.scene" }}'
    found = events(broker, topic, using(registry), map=maps)
    scenes = [None, "proto", "avro", None, "json", "json", None]
    assert found.select("_position", "_fate", "ts", "type", "item_id", "tags", "scene").rows() == [
        (n, ACCEPTED, n, "watch" if scene else "impression", str(2**62 + n), ["a", "b"], scene)
        for n, scene in enumerate(scenes)
    ]


def test_a_broken_message_costs_only_itself_and_its_dead_letter_keeps_its_bytes(broker, topic, registry):
    good = avro(registry, topic, [watch(n) for n in range(3)] + [watch(3, "")])
    registry.client.register_schema("wrong", Schema('{"type": "nonsense"}', "AVRO"))
    bad = {
        good[0][:-1]: "ends too soon",
        good[0] + b"\\x00": "left over",
        good[0][:5]: "ends too soon",
        b"\0\0\0\1\0" + good[0][5:]: "schema 256 cannot be used: the registry does not have it",
        b"\0\xff\xff\xff\xff" + good[0][5:]: "schema 4294967295 cannot be used: the registry does not have it",
        b"\0\0\0\0\2" + good[0][5:]: "schema 2 cannot be used: it is not an Avro schema",
        b"\7" + good[0][1:]: "names no schema",
        b"\0\0": "names no schema",
        good[3]: "user_id is missing",
    }
    produce(broker, topic, [good[0], *bad, good[1], good[0] + bytes(9000), good[2]])
    flags = as_flags(using(registry), "input.max_event_size=8000")
    counts = nextwatch("samples", "--brokers", broker.address, "--topic", topic, "-o", "o.csv", "--json", *flags).json
    assert (counts["accepted"], counts["rejected"]) == (3, len(bad) + 1)
    *letters, (reason, excerpt) = pl.read_ndjson("o.csv.dead-letters.jsonl").sort("position")["reason", "event"].rows()
    assert [base64.b64decode(event.removeprefix("base64:")) for _, event in letters] == list(bad)
    assert all(cause in reason for cause, (reason, _) in zip(bad.values(), letters, strict=True)), letters
    assert reason.startswith("too large") and len(excerpt) < 6000


def test_framed_json_needs_no_registry_and_other_messages_name_the_setting(broker, topic, registry):
    sent = [b"\0\0\0\0\x0a" + as_json(watch(0)), *avro(registry, topic, [watch(1)]), encoded(WATCH, watch(2))]
    produce(broker, topic, sent)
    found = events(broker, topic)
    assert found["_fate"].to_list() == [ACCEPTED, REJECTED, REJECTED]
    assert found["_problem"][1].endswith("it names schema 1 and is not JSON: set kafka.schema_registry")
    assert found["_problem"][2].endswith("set kafka.schema_registry or the source's schema_file")


def test_the_framing_may_be_in_a_header(broker, topic, registry, protos):
    options, played = {"schema.id.serializer": header_schema_id_serializer}, protos("Player.Played")
    values = {
        AvroSerializer(registry.client, json.dumps(WATCH), conf=options): watch(0),
        ProtobufSerializer(played, registry.client, options): played(ts=moment(1), user_id="u", video={"id": 7}),
    }
    sent = [
        {"headers": (headers := [("trace", b"1")]), "value": serialised(one, topic, value, headers)}
        for one, value in values.items()
    ]
    produce(broker, topic, [*sent, *avro(registry, topic, [watch(2)])])
    found = events(broker, topic, using(registry), map='{ item_id = "COALESCE(item_id, video.id)" }')
    assert found["_fate", "ts", "item_id"].rows() == [(ACCEPTED, 0, "a"), (ACCEPTED, 1, "7"), (ACCEPTED, 2, "a")]


def test_schema_files_need_no_registry(broker, new_topic, protos):
    schema, avros, others = (
        record("R", zero="int", **{f["name"]: f["type"] for f in WATCH["fields"]}),
        *map(new_topic, (1, 1)),
    )
    Path("watch.avsc").write_text(json.dumps(schema), "utf-16")
    bare = encoded(schema, watch(0, zero=0))
    produce(broker, avros, [bare, b"\0\0\0\0\1" + bare])
    found = events(broker, avros, schema_file="watch.avsc")
    assert found["_fate"].to_list() == [ACCEPTED, REJECTED] and "set kafka.schema_registry" in found["_problem"][1]

    Path("site").mkdir()
    for name, text in PROTOS.items():
        Path(name).write_text(text)
    bare = protos("Shown")(ts=moment(1), user_id="u", video={"id": 7}).SerializeToString()
    produce(broker, others, [bare, b"\0\0\0\0\x09\4\2\0" + bare, b""])
    source = {"schema_file": "events.proto", "map": '{ item_id = "video.id", scene = "_schema" }'}
    found = events(broker, others, **source, message_type="Shown")
    assert found["_fate", "scene"].rows() == [(ACCEPTED, "Shown"), (ACCEPTED, "Played"), (REJECTED, "Shown")]
    with pytest.raises(ConfigError, match=r"events\.proto: set message_type to one of Shown, Player"):
        events(broker, others, **source)


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ("sources.s.schema_file=absent.avsc", "absent.avsc.*No such file"),
        ("sources.s.format=avro", "needs kafka.schema_registry or a schema_file"),
        ("kafka.schema_registry=registry:8081", "must be a URL"),
        (f"kafka.schema_registry=http://me:{SECRET}@127.0.0.1", "must be a URL"),
        ("kafka.schema_registry=http://me:12/34@127.0.0.1", "must be a URL"),
    ],
)
def test_wrong_settings_are_refused_at_once(rule, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        KafkaSource(configured("kafka.brokers=127.0.0.1:1", "sources.s.topic=t", rule), [], {})
    assert "s3cret" not in str(caught.value)


def test_without_the_extra_protobuf_names_it(monkeypatch):
    for name in "nextwatch.stream.formats.protobuf_schema", "nextwatch.stream.formats.protoc":
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "grpc_tools", None)
    Path("a.proto").touch()
    with pytest.raises(ConfigError, match=r"install nextwatch\[protobuf\]"):
        KafkaSource(configured("sources.s.topic=t", "sources.s.schema_file=a.proto"), [], {})


@pytest.mark.parametrize(("status", "start"), [(503, "earliest"), (404, "earliest"), (503, (START + 1) * 10**6)])
def test_while_the_registry_is_away_no_offset_passes_a_message(broker, new_topic, registry, status, start):
    topic, progress, registry.status = new_topic(2), {}, status
    sent = avro(registry, topic, [watch(n) for n in range(6)])
    produce(broker, topic, [{"value": message, "partition": n % 2} for n, message in enumerate(sent)])
    with reading(broker, topic, using(registry), progress=progress, start=start) as source:
        wait_for(lambda: source.poll() is None and source.trouble, 20)
        assert registry.url in source.trouble and f"status {status}" in source.trouble
        assert not any(polls(source, 0.7)) and not source.caught_up and source.trouble
        assert not any(offset for one in progress.values() for offset in one.offsets.values())
        registry.status, first = None, int(start != "earliest")
        assert read(source, 6 - first) == list(range(first, 6)) and source.trouble is None
        registry.status = status  # A schema that is known needs the registry no more.
        produce(broker, topic, avro(registry, topic, [watch(6)]))
        assert read(source, 1) == [6]


def test_a_registry_that_hangs_raises_the_alert_and_does_not_keep_the_daemon_from_stopping(broker, topic, registry):
    def status():
        result = nextwatch("status", "-m", "model", "--json")
        return result.json if result.status == 0 else {"alerts": {}}

    produce(broker, topic, avro(registry, topic, [watch(n) for n in range(50)]))
    run = "run", "-m", "model", "--brokers", broker.address, "--topic", topic, *as_flags(*SMALL, "metrics.port=0")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://me:s3cret@127.0.0.1:{silent.getsockname()[1]}"
        with background(*run, "--set", f"kafka.schema_registry={url}") as daemon:
            assert "no answer from the schema registry" in wait_for(lambda: status()["alerts"].get("kafka"))
            daemon.send_signal(signal.SIGTERM)
            assert daemon.wait(30) == 0
    assert not any(b"s3cret" in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    counts = nextwatch(*run, "--set", using(registry), "--until-caught-up", "--json").json
    assert counts["events_read"] == counts["accepted"] == 50


def test_the_login_is_sent_and_a_wrong_one_stops_with_the_reason(broker, topic, registry):
    produce(broker, topic, avro(registry, topic, [watch(0)]))
    login, registry.authorization = (
        "kafka.schema_registry_login",
        f"Basic {base64.b64encode(b'me:' + SECRET.encode()).decode()}",
    )
    assert read_all(broker, topic, using(registry), f"{login}.username=me", f"{login}.password={SECRET}") == [0]
    urls = f"http://127.0.0.1:{free_port()},{registry.url.replace('//', '//me:s3cret%2F0987@')}/"
    assert read_all(broker, topic, f"kafka.schema_registry={urls}") == [0]
    with (
        reading(broker, topic, using(registry), f"{login}.username=you", f"{login}.password={SECRET}") as source,
        pytest.raises(NextwatchError, match=f"refuses the login with status 401; check {login}$"),
    ):
        read(source, 1)
    Path("token").write_text("abc\n")
    registry.authorization = "Bearer abc"
    rules = f"{login}.oauth.token_file=token", f"{login}.oauth.extensions.logicalCluster=lsrc-1"
    assert read_all(broker, topic, using(registry), *rules) == [0]
    assert registry.requests[-1]["target-sr-cluster"] == "lsrc-1"


def test_a_registry_may_demand_tls_with_a_client_certificate(broker, topic):
    names = "-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key", "-out", "cert"
    subprocess.run(["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *names], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="cert")
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain("cert", "key")
    with StandIn(tls) as registry:
        produce(broker, topic, avro(registry, topic, [watch(0)]))
        files = [f"kafka.schema_registry_login.{one}" for one in ("cafile=cert", "certfile=cert", "keyfile=key")]
        assert read_all(broker, topic, using(registry), *files) == [0]
        with pytest.raises(NextwatchError, match=r"certificate verify failed.*cafile"):
            read_all(broker, topic, using(registry))


@pytest.mark.parametrize("clock", ["CreateTime", "LogAppendTime"])
def test_the_rules_can_use_the_time_the_key_and_the_headers(broker, new_topic, registry, clock):
    topic, began = new_topic(2, **{"message.timestamp.type": clock, "retention.ms": "-1"}), datetime.datetime.now()
    key = avro(registry, topic, [{"id": 42}], record("Key", id="long"), field=MessageField.KEY)[0]
    sent = [
        (b"ann", [("Scene", b"old"), ("Scene", b"home"), ("\u00e9", None)], {"key": "no", "time": 5}),
        (b"b\xffo", [("bot", b"true")], {}),
        (key, None, {}),
        (None, [("scene", b"up")], {"_key": "own"}),
        (b"\0\0\0\7", None, {}),
    ]
    records = [
        {"key": key, "headers": headers, "value": as_json({"item_id": "a"} | more)}
        | {"timestamp": (START + n) * 1000, "partition": n % 2}
        for n, (key, headers, more) in enumerate(sent)
    ]
    produce(broker, topic, records)
    maps = '{ ts = "_time", user_id = "COALESCE(_key.id, _key)", scene = "_headers.scene" }'
    found = events(broker, topic, using(registry), map=maps, where="_headers.bot IS NULL")
    found = found.sort(2 * pl.col("_position") + pl.col("_source").cast(pl.String).str.tail(1).cast(int))
    assert found["_fate", "user_id", "scene"].rows() == [
        (ACCEPTED, "ann", "home"),
        (FILTERED, "b\\xffo", None),
        (ACCEPTED, "42", None),
        (ACCEPTED, "own", "up"),
        (REJECTED, None, None),
    ]
    assert "key_format" in found["_problem"][4]
    if clock == "CreateTime":
        assert found["ts"].to_list() == [0, 1, 2, 3, 4]
    else:
        assert found["ts"].min() >= int(began.timestamp()) - START


def test_keys_may_be_javas_integers(broker, topic):
    keys = (7).to_bytes(4), (2**40).to_bytes(8), (-1).to_bytes(8, signed=True), b"seven"
    produce(broker, topic, [{"key": key, "value": as_json(watch(0))} for key in keys])
    found = events(broker, topic, key_format="integer", map='{ user_id = "_key" }')
    assert found["_fate", "user_id"].rows() == [*((ACCEPTED, str(n)) for n in (7, 2**40, -1)), (REJECTED, None)]


def test_a_message_may_be_an_array_of_events(broker, topic, registry):
    odd = watch(1, 'a"},{"b', tags=["[", "]"])
    sent = [
        json.dumps([watch(0), odd, 5, watch(2, None)], indent=2).encode(),
        b" []",
        as_json(watch(3)),
        as_json([watch(4), watch(4)])[:-5],
        b"\0\0\0\0\1" + as_json([watch(5), watch(6)]),
        *avro(registry, topic, [[watch(7), watch(8, "")]], {"type": "array", "items": WATCH}),
    ]
    sent[4] = b"\0" + registry.client.register_schema("j", Schema("{}", "JSON")).to_bytes(4) + sent[4][5:]
    produce(broker, topic, sent)
    found = events(broker, topic, using(registry), progress=(progress := {}))
    accepted, rejected = found.filter(_fate=ACCEPTED), found.filter(_fate=REJECTED)
    assert accepted["_position", "ts"].rows() == [(0, 0), (0, 1), (2, 3), (4, 5), (4, 6), (5, 7)]
    assert accepted["user_id"][1] == odd["user_id"] and progress[topic].offsets == {"0": 6}
    assert rejected["_position"].to_list() == [0, 0, 3, 5] and rejected["_raw"][2].encode() == sent[3]
    assert [json.loads(rejected["_raw"][n]) for n in (0, 1, 3)] == [5, watch(2, None), watch(8, "")]


def test_a_tombstone_withdraws_the_item_of_its_key(broker, new_topic, registry):
    topic = new_topic(1, **{"retention.ms": "-1"})

    def framed(schema, value):
        return avro(registry, topic, [value], schema, field=MessageField.KEY)[0]

    keys = [b"1", b'"2"', b'{"id": 3, "shard": 9}', framed("string", "4"), framed(record("K", pk="long"), {"pk": 5})]
    item = {"key": b"1", "value": as_json({"video": {"id": 1}, "ts": START, "public": True})}
    tombstones = [{"key": key, "timestamp": (START + 9) * 1000} for key in (*keys, b"user 6", None)]
    produce(broker, topic, [item, *tombstones, {"key": b"1", "value": b""}])
    source = {"catalogue": "true", "map": """{ item_id = "'v' || video.id" }"""}
    found = events(broker, topic, using(registry), **source, where="public")
    assert found["_fate"].to_list() == [*[ACCEPTED] * 7, REJECTED, REJECTED] and "needs a key" in found["_problem"][7]
    assert found["type", "item_id", "available", "ts"][1:6].rows() == [("item", f"v{n}", False, 9) for n in range(1, 6)]
    assert events(broker, topic, using(registry), **source, where="_key NOT LIKE 'user%'")["_fate"][6] == FILTERED
    assert events(broker, topic, using(registry))["_problem"][1:8].str.contains("only a catalogue").all()


def test_the_tombstones_of_a_topic_of_users_withdraw_nothing_also_after_a_restart(broker, topic):
    produce(broker, topic, [{"key": b"7", "value": as_json({"user_id": 7, "geo": "SE"})}])
    events(broker, topic, catalogue="true", progress=(progress := {}))
    stored = {topic: TopicProgress(**json.loads(json.dumps(vars(progress[topic]))))}
    produce(broker, topic, [{"key": b"7"}])
    assert "this topic has users" in events(broker, topic, catalogue="true", progress=stored)["_problem"].item()


@pytest.mark.parametrize("dated", [False, True])
def test_an_item_comes_back_after_its_tombstone_but_not_after_another_withdrawal(broker, new_topic, dated):
    def message(item, **more):
        return {"key": item, "value": as_json({"item_id": item} | ({"ts": START} if dated else {}) | more)}

    def available_after(topic, *records):
        produce(broker, topic, records)
        assert nextwatch(*run, "--until-caught-up", "--json").json["rejected"] == 0
        assert nextwatch("export", "-m", "model", "-o", "items.parquet").status == 0
        return "".join(sorted(pl.read_parquet("items.parquet")["item_id"]))

    videos, stats, plays = map(new_topic, (1, 1, 1))
    catalogues = [f'sources.{topic}={{ topic = "{topic}", catalogue = true }}' for topic in (videos, stats)]
    run = "run", "-m", "model", "--brokers", broker.address, "--topic", plays
    run += (*as_flags(*SMALL, "metrics.port=0", *catalogues),)
    produce(broker, videos, map(message, "abcd"))
    assert (
        available_after(plays, as_json(watch(0, item="d")), as_json(event("item", 0, None, "c", available=False)))
        == "abd"
    )
    assert available_after(videos, *({"key": item} for item in "abc")) == "d"
    assert available_after(stats, message("a", tags=["x"])) == "d"
    assert available_after(videos, message("b", channel="new"), message("c", channel="new")) == "bd"


def test_every_rank_knows_that_a_topic_has_users(broker, new_topic):
    def traits(team):
        rules, progress = (f"sources.s.topic={topic}", "sources.s.catalogue=true"), {}
        for _ in range(2):
            with reading(broker, [], *rules, progress=progress, team=team) as source:
                list(source.read_to_end())
        return progress[topic].traits

    produce(broker, topic := new_topic(2), [{"partition": 0, "value": as_json({"user_id": 7})}])
    assert list(on_ranks(2, traits)) == [["has users"]] * 2


def test_a_preview_has_the_first_records_and_commits_nothing(broker, new_topic, registry):
    topic = new_topic(3, **{"retention.ms": "-1"})
    sent = avro(registry, topic, [watch(n) for n in range(40)])
    produce(broker, topic, [{"value": one, "partition": n % 2, "timestamp": 1 + n} for n, one in enumerate(sent)])
    config = configured(f"kafka.brokers={broker.address}", f"kafka.group={topic}", using(registry))
    ((rules, batch),) = first_batches(config, [topic], 5)
    assert sorted(rules.normalise(batch)["ts"] // 10**6 - START) == [0, 1, 2, 3, 4] and batch.keys == list(watch(0))
    assert sorted(batch.positions) == [0, 0, 1, 1, 2] and first_batches(config, [new_topic()], 5) == []
    with broker.admin() as admin:
        assert topic not in str(admin.list_groups())
    with pytest.raises(NextwatchError, match="does not exist"):
        first_batches(config, ["no-such-topic"], 5)
    registry.status = 503
    with pytest.raises(NextwatchError, match="status 503"):
        first_batches(config, [topic], 5)
