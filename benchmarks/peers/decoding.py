"""Kafka to columns with other clients: with msgspec for JSON, and with Confluent's deserialisers for the rest."""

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
    getter = operator.itemgetter if events and isinstance(events[0], dict) else operator.attrgetter
    return {name: list(map(getter(name), events)) for name in Event.__struct_fields__}


def confluent(address, topic, count, partitions=PARTITIONS):
    return (_decode(b"\n".join(values)) for values in _values(address, topic, count, partitions))


def deserialised(registry, proto, address, topic, count):
    """`proto` is the text of a Protobuf schema, or None for Avro. Protobuf is quicker with no registry."""
    # These would count in the memory of every other row.
    from confluent_kafka.schema_registry import SchemaRegistryClient
    from confluent_kafka.schema_registry.avro import AvroDeserializer
    from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
    from confluent_kafka.serialization import MessageField, SerializationContext

    from harness.serialisers import proto_class

    if proto:
        deserialise = ProtobufDeserializer(proto_class(proto))
    else:
        deserialise = AvroDeserializer(SchemaRegistryClient({"url": registry}))
    context = SerializationContext(topic, MessageField.VALUE)
    for values in _values(address, topic, count, PARTITIONS):
        yield [deserialise(value, context) for value in values]


def _values(address, topic, count, partitions):
    options = {"bootstrap.servers": address, "group.id": "peer", "enable.auto.commit": False, "check.crcs": True}
    with contextlib.closing(confluent_kafka.Consumer(options | {"fetch.queue.backoff.ms": 10})) as consumer:
        consumer.assign([confluent_kafka.TopicPartition(topic, number, 0) for number in range(partitions)])
        while count:
            messages = consumer.consume(min(count, 5000), 1)
            count -= len(messages)
            yield map(confluent_kafka.Message.value, messages)


def stock(address, topic, count):
    with contextlib.closing(kafka.KafkaConsumer(bootstrap_servers=address)) as consumer:
        consumer.assign([kafka.TopicPartition(topic, number) for number in range(PARTITIONS)])
        consumer.seek_to_beginning()
        while count:
            values = [record.value for records in consumer.poll(1000, 5000).values() for record in records]
            count -= len(values)
            yield _decode(b"\n".join(values))
