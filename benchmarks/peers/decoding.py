"""Kafka to columns with other clients, and msgspec."""

import contextlib
import operator

import confluent_kafka
import kafka
import msgspec

PARTITIONS = 4


class Event(msgspec.Struct, gc=False):
    ts: int
    type: str
    user_id: str | None = None
    item_id: str | None = None
    request_id: str | None = None
    scene: str | None = None
    watch_seconds: float | None = None
    action: str | None = None
    query: str | None = None
    channel: str | None = None
    language: str | None = None
    tags: list[str] | None = None
    duration_seconds: float | None = None
    published_at: int | None = None
    user_language: str | None = None
    geo: str | None = None
    device: str | None = None


_decode = msgspec.json.Decoder(Event).decode_lines


def columns(events):
    """As Python lists, which is the least that counts as columns."""
    return {name: list(map(operator.attrgetter(name), events)) for name in Event.__struct_fields__}


def confluent(address, topic, count, partitions=PARTITIONS):
    options = {"bootstrap.servers": address, "group.id": "peer", "enable.auto.commit": False, "check.crcs": True}
    with contextlib.closing(confluent_kafka.Consumer(options | {"fetch.queue.backoff.ms": 10})) as consumer:
        consumer.assign([confluent_kafka.TopicPartition(topic, number, 0) for number in range(partitions)])
        while count:
            messages = consumer.consume(min(count, 5000), 1)
            count -= len(messages)
            yield _decode(b"\n".join(map(confluent_kafka.Message.value, messages)))


def stock(address, topic, count):
    with contextlib.closing(kafka.KafkaConsumer(bootstrap_servers=address)) as consumer:
        consumer.assign([kafka.TopicPartition(topic, number) for number in range(PARTITIONS)])
        consumer.seek_to_beginning()
        while count:
            values = [record.value for records in consumer.poll(1000, 5000).values() for record in records]
            count -= len(values)
            yield _decode(b"\n".join(values))
