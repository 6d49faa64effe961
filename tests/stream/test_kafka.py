"""The Kafka source, on a real broker."""

import contextlib
import copy
import dataclasses
import itertools
import json
import random
import shutil
import threading
import time

import polars as pl
import pytest
from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.protocol.admin import AlterClientQuotasRequest
from polars.testing import assert_frame_equal

from harness.broker import JavaBroker
from harness.helpers import START, as_flags, configured, nextwatch, send, shown, simulated, wait_for, watch
from harness.threads import on_ranks
from nextwatch import NextwatchError
from nextwatch.core.team import ALONE
from nextwatch.stream.sources.kafka.batches import in_whole_fetches
from nextwatch.stream.sources.kafka.source import KafkaSource
from nextwatch.stream.sources.kafka.start_offsets import TopicProgress
from tests.conftest import or_skip


@contextlib.contextmanager
def reading(broker, topic, *rules, progress=None, start="earliest", team=ALONE):
    config = configured(f"kafka.brokers={broker.address}", *rules)
    topics = [topic] if isinstance(topic, str) else topic
    with contextlib.closing(KafkaSource(config, topics, {} if progress is None else progress, start, team)) as source:
        yield source


def read(source, count):
    """The seconds of the next `count` events."""
    seconds = []

    def enough():
        events = source.poll()
        seconds.extend([] if events is None else (events["ts"] // 10**6 - START).to_list())
        return len(seconds) >= count

    wait_for(enough, 60)
    return seconds


def read_all(broker, topic, *rules, **options):
    with reading(broker, topic, *rules, **options) as source:
        return [second for events in source.read_to_end() for second in events["ts"] // 10**6 - START]


def polls(source, seconds):
    """What each poll gives, for so long."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        events = source.poll()
        yield [] if events is None or not len(events) else (events["ts"] // 10**6 - START).to_list()


@contextlib.contextmanager
def transactions(broker, topic, name="one"):
    """Gives the producer, and a function that begins a transaction with watches at the given seconds."""

    def begin(seconds):
        producer.begin_transaction()
        for event in watches(seconds):
            producer.send(topic, json.dumps(event).encode(), event["user_id"].encode(), partition=0)
        producer.flush()

    with KafkaProducer(bootstrap_servers=broker.address, transactional_id=f"{topic}-{name}") as producer:
        producer.init_transactions()
        yield producer, begin


def watches(seconds):
    return [watch(second, f"u{second % 7}") for second in seconds]


def test_a_file_and_a_filled_topic_give_the_same_samples(broker, new_topic):
    simulated(60_000, users=2000, items=500).write_parquet("log.parquet")
    topic, rules = new_topic(), as_flags("sampling.negative_ratio=2")
    nextwatch("produce", "log.parquet", "--brokers", broker.address, "--topic", topic)
    from_file = nextwatch("samples", "log.parquet", "-o", "file.parquet", "--json", *rules).json
    from_topic = nextwatch(
        "samples", "--brokers", broker.address, "--topic", topic, "-o", "topic.parquet", "--json", *rules
    ).json
    assert from_topic == from_file and from_file["duplicate"] > 0
    order = ["ts", "user_id", "item_id", "late", "watch_seconds"]
    assert_frame_equal(pl.read_parquet("topic.parquet").sort(order), pl.read_parquet("file.parquet").sort(order))


def test_a_partition_that_is_far_behind_is_merged_by_time_and_an_empty_one_holds_nothing_up(broker, new_topic):
    topic = new_topic(3)
    send(broker, topic, watches(range(30_000, 60_000)), partition=0)
    send(broker, topic, watches(range(30_000)), partition=1)
    with reading(broker, topic) as source:
        assert read(source, 60_000) == list(range(60_000))
        assert source.caught_up


@pytest.mark.parametrize("wrong", [1, 3000])
def test_wrong_clocks_do_not_hold_up_their_partition(broker, new_topic, wrong):
    topic = new_topic(2)
    send(broker, topic, watches([0, *[10**6] * wrong, *range(2, 20_000, 2)]), partition=0)
    send(broker, topic, watches(range(1, 20_000, 2)), partition=1)
    assert [second for second in read_all(broker, topic) if second < 10**6] == list(range(20_000))


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_every_codec_is_read(broker, new_topic, codec):
    topic = new_topic(1)
    send(broker, topic, watches(range(200)), compression_type=codec)
    assert read_all(broker, topic) == list(range(200))


def test_aborted_transactions_are_not_read(broker, new_topic):
    topic = new_topic(1)
    with KafkaProducer(bootstrap_servers=broker.address, transactional_id=topic) as producer:
        producer.init_transactions()
        for second, committed in enumerate([True, False, True, False]):
            producer.begin_transaction()
            producer.send(topic, json.dumps(watch(second)).encode()).get()
            (producer.commit_transaction if committed else producer.abort_transaction)()
    with reading(broker, topic) as source:
        assert read(source, 2) == [0, 2]
        wait_for(lambda: source.poll() is None and source.caught_up, 20)


def test_a_compacted_topic_with_gaps_is_read_to_its_end(broker, new_topic):
    topic = new_topic(1, **{"cleanup.policy": "compact", "segment.ms": "1", "min.cleanable.dirty.ratio": "0"})
    send(broker, topic, watches(range(70)))
    time.sleep(0.1)
    send(broker, topic, [watch(70, "other")])
    wait_for(lambda: read_all(broker, topic) == list(range(63, 71)), 60)


def test_tombstones_and_garbage_spare_their_neighbours(broker, new_topic):
    topic = new_topic(1)
    send(broker, topic, [shown(0), None, b"\xff\x00", b"{\n" + json.dumps(shown(1)).encode()[1:], b"{}{}", shown(2)])
    counts = nextwatch("samples", "--brokers", broker.address, "--topic", topic, "-o", "out.parquet", "--json").json
    assert (counts["accepted"], counts["rejected"]) == (3, 3)
    letters = pl.read_ndjson("out.parquet.dead-letters.jsonl")
    assert letters.select("source", "position").rows() == [(f"{topic}/0", offset) for offset in (1, 2, 4)]


def test_added_partitions_are_read_from_their_start(broker, new_topic):
    topic = new_topic(1)
    with reading(broker, topic, start="latest") as source:
        wait_for(lambda: source.poll() is None and source.caught_up)
        with broker.admin() as admin:
            admin.create_partitions({topic: 2})
        send(broker, topic, watches([1, 2]), partition=1)
        assert read(source, 2) == [1, 2]


def test_a_missing_topic_is_named_and_waited_for_but_not_made(broker, new_topic):
    with reading(broker, "not-yet") as source:
        wait_for(lambda: source.poll() is None and source.trouble)
        assert "'not-yet' does not exist" in source.trouble
        with broker.admin() as admin:
            assert "not-yet" not in admin.list_topics()
        send(broker, new_topic(1, "not-yet"), watches([1]))
        assert read(source, 1) == [1]


@pytest.mark.parametrize("while_reading", [False, True])
def test_a_topic_that_was_made_again_is_refused_unless_the_user_skips(broker, new_topic, while_reading):
    topic, progress = new_topic(1), {}
    send(broker, topic, watches(range(3)))
    with reading(broker, topic, progress=progress) as source:
        read(source, 3)
        with broker.admin() as admin:
            admin.delete_topics([topic])
            wait_for(lambda: topic not in admin.list_topics())
        send(broker, new_topic(1, topic), watches(range(10, 15)))
        with pytest.raises(NextwatchError, match="made again"):
            read(source, 5) if while_reading else read_all(broker, topic, progress=progress)
    with reading(broker, topic, "kafka.skip_lost=true", progress=progress) as source:
        assert read(source, 5) == list(range(10, 15))


def test_expired_offsets_are_counted_and_refused_unless_the_user_skips(broker, new_topic):
    topic, progress = new_topic(1), {}
    send(broker, topic, watches(range(5)))
    read_all(broker, topic, progress=progress)
    send(broker, topic, watches(range(5, 20)))
    with broker.admin() as admin:
        admin.delete_records({TopicPartition(topic, 0): 12})
    with pytest.raises(NextwatchError, match=r"^7 messages were deleted.*kafka.skip_lost"):
        read_all(broker, topic, progress=progress)
    assert read_all(broker, topic, "kafka.skip_lost=true", progress=progress) == list(range(12, 20))


@pytest.mark.parametrize("second", [-5, 0, 1, 4321, 9999, 20_000])
def test_a_start_time_goes_by_the_events_and_not_by_when_they_were_sent(broker, new_topic, second):
    topic = new_topic()
    send(broker, topic, watches(range(10_000)))
    assert read_all(broker, topic, start=(START + second) * 10**6) == list(range(max(second, 0), 10_000))


def test_a_stalled_broker_is_reported_and_waited_for(broker, new_topic):
    topic = new_topic(1)
    send(broker, topic, watches([1]))
    with reading(broker, topic) as source:
        assert read(source, 1) == [1]
        with broker.stalled():
            assert not any(source.trouble for _ in polls(source, 6)), "so far it is only slow"
            assert not source.caught_up
            wait_for(lambda: source.poll() is None and source.trouble, 14)
        threading.Thread(target=send, args=(broker, topic, watches([2]))).start()
        assert read(source, 1) == [2]
        assert source.trouble is None


@pytest.mark.parametrize("codec", [None, "zstd"])
@pytest.mark.parametrize("batch_size", [1, 16384])
def test_whole_fetches_hold_what_the_stock_consumer_reads(broker, new_topic, codec, batch_size):
    partition, dice = TopicPartition(new_topic(1, **{"retention.ms": "-1"}), 0), random.Random(0)
    with KafkaProducer(
        bootstrap_servers=broker.address, compression_type=codec, batch_size=batch_size, linger_ms=50
    ) as producer:
        for _ in range(400):
            key, value = (dice.choice([None, b"", dice.randbytes(dice.choice([5, 63, 64, 9000]))]) for _ in range(2))
            headers = [("trace", dice.randbytes(200))] * dice.randrange(3)
            producer.send(
                partition.topic,
                value,
                b"k" if key is None is value else key,
                headers,
                timestamp_ms=dice.randrange(2**40),
            )
        producer.flush()

    def read(prepare):
        with contextlib.closing(prepare(KafkaConsumer(bootstrap_servers=broker.address))) as consumer:
            consumer.assign([partition])
            consumer.seek(partition, 7)  # within a batch
            while consumer.position(partition) < 400:
                yield from consumer.poll(1000).get(partition, [])

    stock = [(record.offset, record.value or b"") for record in read(lambda consumer: consumer)]
    ours = [(offset, part.values[row]) for part in read(in_whole_fetches) for row, offset in enumerate(part.offsets)]
    assert ours == stock and len(stock) == 393


def test_pretty_printed_messages_are_read_and_their_dead_letters_keep_their_newlines(broker, new_topic):
    topic, events = new_topic(1), [watch(0), watch(1) | {"age": "old"}, watch(2)]
    messages = [json.dumps(event, indent=2) + "\n" for event in events] + ['{\n"ts":\n']
    send(broker, topic, [message.encode() for message in messages])
    counts = nextwatch("samples", "--brokers", broker.address, "--topic", topic, "-o", "out.parquet", "--json").json
    assert (counts["accepted"], counts["rejected"]) == (2, 2)
    letters = pl.read_ndjson("out.parquet.dead-letters.jsonl").sort("position")
    assert letters.select("position", "event").rows() == [(1, messages[1]), (3, messages[3])]


def test_a_log_that_was_cut_back_is_noticed_also_when_it_has_grown_again():
    grown, short, whole, progress = "grown", "short", "whole", {}
    with or_skip(JavaBroker, None, {"num.partitions": 1}, ()) as broker:
        logs = broker.settings["log.dirs"]
        for topic in grown, short, whole:
            send(broker, topic, watches(range(80)))
            shutil.copytree(logs / f"{topic}-0", topic, ignore=shutil.ignore_patterns("*index"))
            send(broker, topic, watches(range(80, 100)))
        assert len(read_all(broker, [grown, short, whole], progress=progress)) == 300
        stored = json.dumps({topic: dataclasses.asdict(one) for topic, one in progress.items()})

        def restart(topic, *rules):
            return read_all(broker, topic, *rules, progress={topic: TopicProgress(**json.loads(stored)[topic])})

        with reading(broker, grown) as running:
            read(running, 100)
            assert not any(polls(running, 0.5))  # Empty fetches must not make it forget the epoch.
            broker.stop()
            for topic in grown, short:
                shutil.rmtree(logs / f"{topic}-0")
                shutil.copytree(topic, logs / f"{topic}-0")
            broker.start()
            send(broker, grown, watches(range(200, 250)))
            with pytest.raises(NextwatchError, match=r"cut back grown/0.*skip_lost"):
                read(running, 1)
        for topic in grown, short:
            with pytest.raises(NextwatchError, match=f"cut back {topic}/0"):
                restart(topic)
        assert restart(grown, "kafka.skip_lost=true") == list(range(200, 250))
        assert restart(short, "kafka.skip_lost=true") == []
        send(broker, whole, watches([100]))
        assert restart(whole) == [100], "a new epoch alone is no loss"


def test_progress_that_was_stored_without_epochs_goes_on(broker, new_topic):
    topic = new_topic(1)
    send(broker, topic, watches(range(9)))
    progress = {topic: TopicProgress(None, {"0": 7})}
    assert read_all(broker, topic, progress=progress) == [7, 8] and progress[topic].epochs["0"] >= 0


def test_batches_and_markers_that_compaction_has_emptied_are_passed(broker, new_topic):
    eager = {"segment.ms": "1", "min.cleanable.dirty.ratio": "0", "delete.retention.ms": "1"}
    topic, sent = new_topic(1, **{"cleanup.policy": "compact", **eager}), itertools.count(100)
    for name, committed in ("aborts", False), ("commits", True):
        with transactions(broker, topic, name) as (producer, begin):
            begin([7])
            (producer.commit_transaction if committed else producer.abort_transaction)()
    with transactions(broker, topic) as (_, begin):
        begin([7])
        with transactions(broker, topic):  # A restart aborts it, and the cleaner keeps such a marker's empty batch.
            pass
    send(broker, topic, watches([14]), compression_type="zstd")
    send(broker, topic, watches([21, 22]))

    def emptied_markers():
        send(broker, topic, [watch(next(sent), "last")])  # The cleaner works only on a log that grows.
        with contextlib.closing(KafkaConsumer(bootstrap_servers=broker.address)) as consumer:
            batches = []
            consumer._fetcher.PartitionRecords = lambda offset, partition, records, **_: batches.extend(
                copy.copy(records)
            )
            consumer.assign([TopicPartition(topic, 0)])
            consumer.seek(TopicPartition(topic, 0), 0)
            wait_for(lambda: consumer.poll(100) or batches)
        return [batch for batch in batches if batch.is_control_batch and not batch.records_count]

    wait_for(emptied_markers, 60)
    seconds = read_all(broker, topic)
    assert seconds[:2] == [21, 22] and seconds[-1] == next(sent) - 1
    assert read_all(broker, topic, start=(START + 22) * 10**6)[0] == 22


def test_a_quota_is_no_outage_and_a_start_time_is_found_under_it(broker, new_topic):
    topic = new_topic(1)
    send(broker, topic, watches(range(12_000)))
    quota = AlterClientQuotasRequest(
        entries=[([("client-id", topic)], [("consumer_byte_rate", 50_000.0, False)])], validate_only=False
    )
    with broker.admin() as admin:
        assert not admin._manager.run(admin._manager.send, quota).entries[0].error_code
    with reading(broker, topic, f"kafka.options.client_id={topic}", start=(START + 6000) * 10**6) as source:
        seconds = []
        for given in polls(source, 60):
            seconds += given
            assert source.trouble is None
            if source.caught_up:
                break
        assert seconds == list(range(6000, 12_000))
        assert source._cluster.consumer.metrics()["consumer-metrics"]["throttle-time-max"] > 2000


@pytest.mark.parametrize("error", [-3 * 86400, 9 * 3600])
def test_a_run_of_wrong_clocks_does_not_make_a_start_time_skip_events(broker, new_topic, error):
    topic = new_topic(1)
    send(broker, topic, watches([*range(4000), *range(4000 + error, 4400 + error), *range(4000, 8000)]))
    for start in 1000, 3900, 6000:
        assert set(read_all(broker, topic, start=(START + start) * 10**6)) >= set(range(start, 8000))


def test_an_open_transaction_is_lag_and_holds_the_others_back(broker, new_topic, monkeypatch):
    topic = new_topic(2)
    send(broker, topic, watches([0]), partition=1)
    with reading(broker, topic) as source, transactions(broker, topic) as (producer, begin):
        assert read(source, 1) == [0]
        begin([100, 101])
        send(broker, topic, watches(range(102, 10_102, 10)), partition=1)
        wait_for(lambda: source.poll() is None and source.lag == 1002)
        for given in polls(source, 2):
            assert (given, source.caught_up, source.trouble) == ([], False, None)
        with monkeypatch.context() as patch:
            patch.setattr("nextwatch.stream.sources.kafka.source.LONG_TRANSACTION", 1)
            assert source.poll() is None and f"holds back {topic}/0 from offset 0" in source.trouble
            with pytest.raises(NextwatchError, match="transaction has been open"):
                read_all(broker, topic)
        producer.commit_transaction()
        assert read(source, 1002) == [100, 101, *range(102, 10_102, 10)]
        wait_for(lambda: source.poll() is None and source.caught_up and not source.lag and not source.trouble, 10)


def test_a_transaction_that_is_always_open_delays_nothing_else_and_a_batch_job_ends(broker, new_topic):
    topic, stop, written = new_topic(2), threading.Event(), []

    def write():
        with transactions(broker, topic, "a") as first, transactions(broker, topic, "b") as second:
            first[1]([0])
            for n in itertools.takewhile(lambda _: not stop.wait(0.3), range(1, 300)):
                (ending, _), (_, begin) = (first, second) if n % 2 else (second, first)
                begin([n])
                written.append(n)
                ending.commit_transaction()

    writer = threading.Thread(target=write)
    writer.start()
    try:
        due, seconds = wait_for(lambda: len(written)), []
        with reading(broker, topic) as source:
            for given in polls(source, 10):
                seconds += given
                if source.caught_up:
                    break
            assert source.caught_up and seconds == list(range(len(seconds))) and len(seconds) > due
            assert read(source, 3)[0] == len(seconds) and len(written) < len(seconds) + 20
        due = len(written)
        assert read_all(broker, topic)[: due + 1] == list(range(due + 1))
    finally:
        stop.set()
        writer.join()


def test_latest_is_fixed_at_the_start_also_for_a_topic_that_is_yet_to_be_made(broker, new_topic):
    old, progress = new_topic(2), {}
    send(broker, old, watches([1, 2]), partition=1)
    with reading(broker, [old, f"{old}-new"], progress=progress, start="latest") as source:
        wait_for(lambda: source.poll() is None and progress)
    assert {topic: one.offsets for topic, one in progress.items()} == {old: {"0": 0, "1": 2}, f"{old}-new": {}}
    send(broker, old, watches([3]))
    send(broker, new_topic(2, f"{old}-new"), watches([4]))
    assert read_all(broker, [old, f"{old}-new"], progress=progress, start="latest") == [3, 4]


def test_ranks_agree_on_where_latest_is(broker, new_topic):
    topic = new_topic()

    def first_progress(team):
        progress = {}
        with reading(broker, topic, progress=progress, start="latest", team=team) as source:
            for second in itertools.count():
                if not team.leads:  # So each rank sees other ends.
                    send(broker, topic, watches(range(7 * second, 7 * second + 7)))
                source.poll()
                if progress:
                    return progress[topic].offsets

    first, second = on_ranks(2, first_progress)
    assert first == second and len(first) == 4
