"""Makes Kafka clients from the settings."""

import contextlib
import logging
import ssl
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import kafka.errors
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from pydantic import TypeAdapter, ValidationError

from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.stream.settings import KafkaSettings

# Each event is taken exactly once only while these stay as they are.
_RESERVED = {
    "enable_auto_commit",
    "auto_offset_reset",
    "group_id",
    "isolation_level",
    "key_deserializer",
    "value_deserializer",
}


def connect(client: Any, settings: KafkaSettings, defaults: dict[str, Any]) -> Any:
    """`kafka.options` go to whichever of the consumer and the producer knows them."""
    if not settings.brokers:
        raise ConfigError("no broker is named: give --brokers HOST:PORT, or set kafka.brokers")
    known = KafkaConsumer.DEFAULT_CONFIG | KafkaProducer.DEFAULT_CONFIG | KafkaAdminClient.DEFAULT_CONFIG
    for name in settings.options:
        if name in _RESERVED or name not in known:
            why = "nextwatch must set this itself" if name in known else "kafka-python has no such option"
            raise ConfigError(f"kafka.options.{name}: {why}")
    options = {
        name: _typed(name, value, known[name])
        for name, value in settings.options.items()
        if name in client.DEFAULT_CONFIG
    }
    brokers = [broker.strip() for entry in settings.brokers for broker in entry.split(",")]
    try:
        with _naming_refusals(brokers):
            return client(**{"bootstrap_servers": brokers, "client_id": "nextwatch"} | defaults | options)
    except (kafka.errors.KafkaConfigurationError, ValueError, OSError) as error:
        raise ConfigError(f"kafka: {error}") from None


@contextlib.contextmanager
def _naming_refusals(brokers: list[str]) -> Iterator[None]:
    """kafka-python reports a wrong password or certificate as a time-out, and only logs the cause."""
    causes: list[object] = []
    listener, logger = logging.Filter(), logging.getLogger("kafka.net.manager")
    listener.filter = lambda record: not causes.extend(record.args or ())  # type: ignore[method-assign, func-returns-value]
    logger.addFilter(listener)
    try:
        yield
    except kafka.errors.KafkaTimeoutError:
        for cause in causes:
            refusals = kafka.errors.SaslAuthenticationFailedError, ssl.SSLCertVerificationError
            if isinstance(cause, refusals) or "CERTIFICATE_VERIFY_FAILED" in str(cause):
                raise NextwatchError(f"Kafka at {', '.join(brokers)}: {cause}") from None
        raise
    finally:
        logger.removeFilter(listener)


def _typed(name: str, value: Any, default: Any) -> Any:
    """The environment gives only text, and `--set` takes a password of digits for a number."""
    if name.endswith(("password", "username")):
        return str(value)
    if not isinstance(default, bool | int | float):
        return value
    try:
        return TypeAdapter(type(default)).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"kafka.options.{name}: {error.errors()[0]['msg']}") from None


class Topic(NamedTuple):
    id: str | None
    partitions: list[int]  # none if it does not exist


def describe_topics(consumer: Any, topics: Collection[str], timeout_ms: int) -> dict[str, Topic]:
    """Ask the broker. This uses kafka-python's insides: its public calls can wait for ever, and hide a topic's id."""
    cluster, manager = consumer._cluster, consumer._manager
    cluster.config["allow_auto_create_topics"] = False  # The consumer's option of this name never gets here.
    for topic in topics:
        try:
            cluster.add_topic(topic)
        except ValueError as error:
            raise ConfigError(str(error)) from None
    for _ in range(2):  # The first answer may be to a request that was under way.
        consumer._net.run(manager.wait_for, manager.call_soon(cluster.refresh_metadata), timeout_ms)
        if all(map(cluster.partitions_for_topic, topics)):
            break
    ids = {topic: cluster.topic_id(topic) for topic in topics}
    return {
        topic: Topic(id and str(id), sorted(cluster.partitions_for_topic(topic) or ())) for topic, id in ids.items()
    }


def positions(consumer: Any) -> dict[Any, int]:
    """Of all assigned partitions. The public `position` walks them all for each one, and may raise `poll`'s errors."""
    assigned = consumer._subscription.assignment
    return {partition: state.position.offset for partition, state in assigned.items() if state.position}
