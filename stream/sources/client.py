"""Makes Kafka clients from the settings."""

from typing import Any

import kafka.errors
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer

from nextwatch.core.errors import ConfigError
from nextwatch.stream.settings import KafkaSettings

# Each event is taken exactly once only while these stay as they are.
_RESERVED = {"enable_auto_commit", "auto_offset_reset", "group_id", "key_deserializer", "value_deserializer"}


def connect(client: Any, settings: KafkaSettings, defaults: dict[str, Any]) -> Any:
    """`kafka.options` go to whichever of the consumer and the producer knows them."""
    if not settings.brokers:
        raise ConfigError("no broker is named: give --brokers HOST:PORT, or set kafka.brokers")
    known = KafkaConsumer.DEFAULT_CONFIG | KafkaProducer.DEFAULT_CONFIG | KafkaAdminClient.DEFAULT_CONFIG
    for name in settings.options:
        if name in _RESERVED or name not in known:
            why = "nextwatch must set this itself" if name in known else "kafka-python has no such option"
            raise ConfigError(f"kafka.options.{name}: {why}")
    options = {name: value for name, value in settings.options.items() if name in client.DEFAULT_CONFIG}
    brokers = [broker.strip() for entry in settings.brokers for broker in entry.split(",")]
    try:
        return client(**{"bootstrap_servers": brokers, "client_id": "nextwatch"} | defaults | options)
    except (kafka.errors.KafkaConfigurationError, ValueError, OSError) as error:
        raise ConfigError(f"kafka: {error}") from None
