"""A real broker, a real schema registry and Confluent's own serialisers. `make test-registry` runs these."""

import signal
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import FEW_STEPS, as_flags, assert_same_state, background, nextwatch, simulated, wait_for
from harness.registry import Apicurio, produce
from harness.serialisers import as_avro, as_json_schema, as_protobuf, proto_text
from nextwatch.storage.directory import ModelDirectory
from nextwatch.stream.formats.json_lines import to_json
from tests.conftest import or_skip

pytestmark = [pytest.mark.registry, pytest.mark.timeout(900)]  # The first run builds the registry.

EVENTS, CHANGE = 12_000, 6000
SERIALISERS = pytest.mark.parametrize(
    "serialiser", [as_avro, as_protobuf, as_json_schema], ids=lambda one: one.__name__
)


@pytest.fixture(scope="module")
def registry():
    with or_skip(Apicurio) as running:
        yield running


@pytest.fixture(scope="module")
def versions():
    """The events in two parts. The later schema has lost `query`, has gained `device`, and has another order."""
    events = simulated(EVENTS)
    older, newer = events[:CHANGE].drop("device"), events[CHANGE:].filter(pl.col("type") != "search").drop("query")
    return older, newer.select(reversed(newer.columns))


@pytest.fixture
def filled(broker, new_topic, registry, versions):
    """Makes a topic of the events, and gives the arguments that read it. With no serialiser, they are plain JSON."""

    def fill(serialiser=None):
        topic = new_topic(1)
        for events in versions:
            client = registry.client(proto_text(events.schema) if serialiser is as_protobuf else None)
            produce(broker, topic, serialiser(events, client, topic) if serialiser else to_json(events))
        assert not serialiser or client.get_versions(f"{topic}-value") == [1, 2]
        return "--brokers", broker.address, "--topic", topic, *as_flags(f"kafka.schema_registry={registry.url}")

    return fill


@SERIALISERS
def test_each_format_gives_the_samples_that_json_gives(filled, versions, serialiser):
    expected = nextwatch("samples", *filled(), "-o", "json.parquet", "--json").json
    assert nextwatch("samples", *filled(serialiser), "-o", "other.parquet", "--json").json == expected
    assert expected["events_read"] == sum(map(len, versions)) and expected["rejected"] == 0
    samples = pl.read_parquet("json.parquet")
    assert_frame_equal(pl.read_parquet("other.parquet"), samples)
    assert 0 < samples["device"].count() < len(samples) and samples["watched"].any()


@SERIALISERS
def test_a_daemon_that_is_killed_around_the_change_ends_as_one_that_read_json(filled, serialiser):
    def run(model, source):
        rules = *FEW_STEPS, "metrics.port=0", "checkpoint.every=0", "kafka.options.max_partition_fetch_bytes=16384"
        return "run", "-m", model, *source, "--until-caught-up", "--json", *as_flags(*rules)

    def stored(model="killed", with_state=False):
        return ModelDirectory(Path(model)).checkpoints.newest(with_state)

    def events_read():
        return newest.document["status"]["events_read"] if (newest := stored()) else 0

    total, source = nextwatch(*run("whole", filled())).json["events_read"], filled(serialiser)
    for after, before in (0, CHANGE), (CHANGE, total):
        with background(*run("killed", source)) as daemon:
            wait_for(lambda: events_read() > after)  # noqa: B023
        assert daemon.returncode == -signal.SIGKILL and events_read() < before
    assert nextwatch(*run("killed", source)).json["events_read"] == total
    killed, whole = (dict(stored(model, True).state) for model in ("killed", "whole"))
    del killed["pipeline.counts.input"], whole["pipeline.counts.input"]  # a hash of the topic's name
    assert_same_state(killed, whole)


def test_an_id_that_the_registry_lacks_is_a_dead_letter_but_a_wrong_address_is_not(broker, new_topic, registry):
    topic = new_topic(1)
    good = list(as_avro(simulated(200), registry.client(), topic))
    produce(broker, topic, [b"\0\0\1\0\0" + good[0][5:], *good])

    def samples(url):
        source = "--brokers", broker.address, "--topic", topic, *as_flags(f"kafka.schema_registry={url}")
        return nextwatch("samples", *source, "-o", "out.parquet", "--json")

    assert "check kafka.schema_registry" in samples(f"{registry.url}/wrong").err
    assert samples(registry.url).json["rejected"] == 1
    assert "schema 65536 cannot be used" in pl.read_ndjson("out.parquet.dead-letters.jsonl")["reason"].item()


def test_a_broken_message_that_seems_to_name_a_guid_or_a_huge_id_holds_up_no_other(broker, new_topic, registry):
    topic, broken = new_topic(1), [b"\1" + bytes(range(30)), b"\0" + b"\xff" * 30, b"\0\0\xff\xff\xff"]
    produce(broker, topic, [*broken, *to_json(simulated(100))])
    flags = "--brokers", broker.address, "--topic", topic, *as_flags(f"kafka.schema_registry={registry.url}")
    [preview] = nextwatch("preview", "--json", *flags).json
    assert preview["counts"]["rejected"] == len(broken) and preview["counts"]["accepted"]
    assert all("the registry does not have it" in event["reason"] for event in preview["events"][: len(broken)])
