"""`produce`, on a real broker."""

import contextlib
import json
import time

import polars as pl
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from harness.helpers import nextwatch, wait_for, watch


def records(broker, topic, count, partitions=4):
    found = []
    with contextlib.closing(KafkaConsumer(bootstrap_servers=broker.address)) as consumer:
        consumer.assign([TopicPartition(topic, number) for number in range(partitions)])
        consumer.seek_to_beginning()
        wait_for(lambda: found.extend(x for part in consumer.poll(100).values() for x in part) or len(found) >= count)
    return sorted(found, key=lambda record: (record.partition, record.offset))


def produce(broker, topic, events, *flags):
    pl.DataFrame(events).write_parquet("log.parquet")
    return nextwatch("produce", "log.parquet", "--brokers", broker.address, "--topic", topic, "--json", *flags)


def test_records_are_those_that_the_stock_producer_would_send(broker, new_topic):
    events = [watch(n, "ü" * (n % 9) + f"u{n % 101}", "v" * (1 + n % 300)) for n in range(9000)]
    ours, stock = new_topic(), new_topic()
    assert produce(broker, ours, events).json["sent"] == 9000
    found = records(broker, ours, 9000)
    with KafkaProducer(bootstrap_servers=broker.address) as producer:
        for event in events:
            producer.send(stock, event["item_id"].encode(), event["user_id"].encode())
    expected = [(x.partition, x.offset, x.key, x.value.decode()) for x in records(broker, stock, 9000)]
    assert [(x.partition, x.offset, x.key, json.loads(x.value)["item_id"]) for x in found] == expected
    assert all(abs(x.timestamp / 1000 - time.time()) < 300 for x in found)


def test_a_topic_with_a_low_limit_gets_smaller_batches_and_refuses_only_a_larger_event(broker, new_topic):
    topic, events = new_topic(1, **{"max.message.bytes": "4000"}), [watch(n, f"u{n**5}") for n in range(2000)]
    assert produce(broker, topic, events).json["sent"] == 2000
    assert [x.key.decode() for x in records(broker, topic, 2000, 1)] == [event["user_id"] for event in events]
    result = produce(broker, topic, [watch(0), watch(1, "u", "".join(str(n**9) for n in range(999))), watch(2)])
    assert result.status == 1 and "MessageSizeTooLarge" in result.err


def test_speed_keeps_the_gaps_between_events(broker, new_topic):
    topic = new_topic(1)
    produce(broker, topic, [watch(second) for second in (0, 0, 100, 300)], "--speed", "200")
    first, *_, last = (x.timestamp for x in records(broker, topic, 4, 1))
    assert last - first >= 1000
