"""The Kafka source, on a real broker."""

import contextlib
import json
import random
import threading
import time

import polars as pl
import pytest
from kafka import KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.errors import LogTruncationError
from polars.testing import assert_frame_equal

from nextwatch import NextwatchError
from nextwatch.stream.sources.batches import in_whole_fetches
from nextwatch.stream.sources.kafka import KafkaSource
from tests.helpers import START, as_flags, configured, nextwatch, send, shown, simulated, wait_for, watch


@contextlib.contextmanager
def reading(broker, topic, *rules, progress=None, start="earliest"):
    config = configured(f"kafka.brokers={broker.address}", *rules)
    with contextlib.closing(KafkaSource(config, [topic], {} if progress is None else progress, start)) as source:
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


def test_one_wrong_clock_does_not_hold_up_its_partition(broker, new_topic):
    topic = new_topic(2)
    send(broker, topic, watches([0, 10**6, *range(2, 20_000, 2)]), partition=0)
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
            wait_for(lambda: source.poll() is None and source.trouble, 20)
            assert not source.caught_up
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

    stock = [(record.offset, (record.value or b"").replace(b"\n", b" ")) for record in read(lambda consumer: consumer)]
    ours = [(offset, part.values[row]) for part in read(in_whole_fetches) for row, offset in enumerate(part.offsets)]
    assert ours == stock and len(stock) == 393


def test_a_log_that_a_new_leader_has_cut_back_is_refused_or_read_again_from_the_cut(broker, new_topic):
    """One broker cannot lose an election, so the library's verdict is given by hand."""
    topic = new_topic(1)
    send(broker, topic, watches(range(100)))
    cut = LogTruncationError({TopicPartition(topic, 0): OffsetAndMetadata(80, "", 1)})
    for skip in ("false", "true"):
        with reading(broker, topic, f"kafka.skip_lost={skip}") as source:
            read(source, 100)
            source._consumer._fetcher._cached_log_truncation = cut
            with contextlib.nullcontext() if skip == "true" else pytest.raises(NextwatchError, match="cut back"):
                assert read(source, 20) == list(range(80, 100))
