"""Runs each stage beside its peer, each in a process of its own, and prints the table.

python -m benchmarks.peers_table [WORD...]     only the rows whose title has one of the words
"""

import functools
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import confluent_kafka
import polars as pl

from benchmarks import stages
from benchmarks.peers import decoding
from harness.broker import new_broker
from nextwatch.simulation.site import Site
from nextwatch.stream.formats.json_lines import to_json

EVENTS, FRAMED, FEW, USERS, ITEMS = 1_000_000, 500_000, 60_000, 20_000, 10_000
ONE_CORE = dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


def _with_memory(function, *arguments):
    rate = function(*arguments)
    # Linux only. `getrusage` would count the peak of the process that started this one.
    return rate, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _apart(environment, *call):
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_memory, *call).result()


def _fill(broker, topic, events, key="user_id", partitions=4, encode=to_json, **options):
    with broker.admin() as admin:
        admin.create_topics({topic: {"num_partitions": partitions, "replication_factor": 1}}, wait_for_metadata=True)
    settings = {"bootstrap.servers": broker.address, "batch.size": 16384, "linger.ms": 100, "enable.idempotence": True}
    producer = confluent_kafka.Producer(settings | options)
    for part in events.iter_slices(50_000):
        for owner, message in zip(part.select(pl.coalesce(key, "item_id")).to_series(), encode(part), strict=True):
            producer.produce(topic, message, owner)
        producer.flush()
    return broker.address, topic


def _rows(broker, registry, log):
    """Title, unit, the ratio aimed at, the environment, nextwatch's call, the peer's name and its call."""
    from harness.serialisers import as_avro, as_protobuf, proto_text

    events = pl.concat(Site(USERS, ITEMS).events(EVENTS)).with_columns(pl.col(pl.Datetime).dt.epoch("ms"))
    events.write_parquet(log)
    many, ordered = _fill(broker, "many", events), _fill(broker, "ordered", events, partitions=1)
    single = _fill(broker, "single", events[-FEW:], **{"batch.num.messages": 1})
    pairs = events[-FEW:].filter(pl.col("type").is_in(["impression", "watch"]))
    for (kind,), part in pairs.with_columns(key=pl.concat_str("request_id", "item_id")).group_by("type"):
        _fill(broker, kind, part, "key", 1)
    s, proto, framed = stages, proto_text(events.schema), []
    for name, serialiser, text in ("Avro", as_avro, None), ("Protobuf", as_protobuf, proto):
        encode = functools.partial(serialiser, client=registry.client(text), topic=name)
        topic = _fill(broker, name, events[-FRAMED:], encode=encode)
        framed.append(
            (
                f"Kafka to columns, {name}",
                "messages a CPU second",
                3,
                ONE_CORE | {"NEXTWATCH_KAFKA__SCHEMA_REGISTRY": registry.url},
                (s.decode_nextwatch, *topic, FRAMED),
                "confluent-kafka + its deserialiser",
                (s.decode_peer, *topic, FRAMED, functools.partial(decoding.deserialised, registry.url, text)),
            )
        )
    return [
        (
            "Kafka to columns, 16 KB batches",
            "messages a CPU second",
            2,
            ONE_CORE,
            (s.decode_nextwatch, *many, EVENTS),
            "confluent-kafka + msgspec",
            (s.decode_peer, *many, EVENTS, decoding.confluent),
        ),
        (
            "Kafka to columns, 1 record a batch",
            "messages a CPU second",
            1,
            ONE_CORE,
            (s.decode_nextwatch, *single, FEW),
            "kafka-python + msgspec",
            (s.decode_peer, *single, FEW, decoding.stock),
        ),
        *framed,
        (
            "join, features and sampling",
            "events/s",
            5,
            ONE_CORE,
            (s.join_nextwatch, log),
            "Python dicts",
            (s.join_dict, log),
        ),
        (
            "join, features and sampling",
            "events/s",
            50,
            ONE_CORE,
            (s.join_nextwatch, log),
            "Quix Streams, the join alone",
            (s.join_quix, broker.address, "impression", "watch", len(pairs)),
        ),
        (
            "retrieval step",
            "samples/s",
            2,
            ONE_CORE,
            (s.step_nextwatch, "retrieval"),
            "FBGEMM + torch",
            (s.step_fbgemm, "retrieval"),
        ),
        (
            "ranker step",
            "samples/s",
            2,
            ONE_CORE,
            (s.step_nextwatch, "ranker"),
            "FBGEMM + torch",
            (s.step_fbgemm, "ranker"),
        ),
        (
            "whole daemon, two cores",
            "events/s",
            3,
            {},
            (s.daemon_nextwatch, *many, "single", EVENTS),
            "confluent-kafka, dicts, FBGEMM, FAISS",
            (s.daemon_peer, *ordered, EVENTS),
        ),
        (
            "index refresh, 1% of 1M",
            "refreshes/s",
            50,
            {},
            (s.refresh_nextwatch,),
            "FAISS IVF rebuild",
            (s.refresh_faiss,),
        ),
    ]


def _rate(rate):
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def main(*words):
    from harness.registry import Apicurio  # Each row's process imports this module, and its memory is measured.

    with tempfile.TemporaryDirectory() as folder, new_broker() as broker, Apicurio() as registry:
        print(
            "| work | unit | nextwatch | peer | its rate | ratio | aim | peak MB, nextwatch / peer |\n"
            + "| --- " * 8
            + "|"
        )
        for title, unit, aim, environment, ours, peer, theirs in _rows(broker, registry, Path(folder, "log.parquet")):
            if not words or any(word in title for word in words):
                (rate, memory), (rival, its_memory) = _apart(environment, *ours), _apart(environment, *theirs)
                cells = (
                    title,
                    unit,
                    _rate(rate),
                    peer,
                    _rate(rival),
                    f"{rate / rival:.1f}",
                    aim,
                    f"{memory:.0f} / {its_memory:.0f}",
                )
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
