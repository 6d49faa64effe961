"""Makes Kafka clients from the settings."""

import importlib.util
import time
from typing import Any

import kafka.errors
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.cluster import collect_hosts
from kafka.net.compat import KafkaNetClient
from kafka.net.sasl import SASL_MECHANISMS
from kafka.net.transport import KafkaSSLTransport
from pydantic import TypeAdapter, ValidationError

from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.stream.settings import KafkaSettings
from nextwatch.stream.sources.kafka.login import CONNECTION_ERRORS, TIMEOUT, log_in
from nextwatch.stream.sources.kafka.oauth import NoToken, TokenProvider

WAIT_MS = 2000
SECOND_TRY = 1  # seconds after a refusal

_KNOWN = KafkaProducer.DEFAULT_CONFIG | KafkaAdminClient.DEFAULT_CONFIG | KafkaConsumer.DEFAULT_CONFIG
_PROTOCOLS = "PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"
# Each event is taken exactly once only while these stay as they are.
_RESERVED = {"enable_auto_commit", "auto_offset_reset", "group_id", "isolation_level"}
_RESERVED |= {"key_deserializer", "value_deserializer"}  # Records must reach the decoder as bytes.


class Unavailable(Exception):
    """The brokers or the token endpoint cannot be reached now, but may come back."""


class Brokers:
    """Connects clients to one Kafka cluster. Settings that no broker could accept are refused at once."""

    def __init__(self, settings: KafkaSettings) -> None:
        if not settings.brokers:
            raise ConfigError("no broker is named: give --brokers HOST:PORT, or set kafka.brokers")
        addresses = [broker.strip() for entry in settings.brokers for broker in entry.split(",")]
        given = {name: _typed(name, value) for name, value in settings.options.items()}
        self.name = f"Kafka at {', '.join(addresses)}"
        self._options = {"bootstrap_servers": addresses, "client_id": "nextwatch"} | given
        try:
            self._hosts = [host[:2] for host in collect_hosts(self._options["bootstrap_servers"])]
        except ValueError as error:
            raise ConfigError(f"kafka.brokers: {error}") from None
        self._options |= _security(_KNOWN | self._options, settings)

    def connect(self, client: Any, defaults: dict[str, Any]) -> Any:
        """`kafka.options` go to whichever of the consumer and the producer knows them."""
        options = defaults | {name: value for name, value in self._options.items() if name in client.DEFAULT_CONFIG}
        try:
            return _new(client, {"bootstrap_timeout_ms": WAIT_MS} | options)
        except kafka.errors.KafkaTimeoutError:
            self.check()
            return _new(client, {"bootstrap_timeout_ms": 1000 * TIMEOUT} | options)

    def check(self) -> None:
        """Raises unless some broker accepts a login. The error is `Unavailable` if it is worth waiting."""
        try:
            self._log_in()
        except NextwatchError:  # The credentials may just be changing, or the broker starting.
            if isinstance(tokens := self._options.get("sasl_oauth_token_provider"), TokenProvider):
                tokens.expire()
            time.sleep(SECOND_TRY)
            self._log_in()

    def _log_in(self) -> None:
        failure: Exception = Unavailable(f"no answer from {self.name}")
        for host, port in self._hosts:
            try:
                return log_in(host, port, _KNOWN | self._options)
            except NextwatchError as refusal:
                failure = NextwatchError(f"Kafka at {host}:{port}: {refusal}")
            except NoToken as error:
                raise Unavailable(*error.args) from None
            except CONNECTION_ERRORS:
                continue
        raise failure


def _new(client: Any, options: dict[str, Any]) -> Any:
    def network(**config: Any) -> Any:
        made.append(KafkaNetClient(**config))
        made[0].cluster.config["allow_auto_create_topics"] = client is KafkaProducer  # The option never gets there.
        return made[0]

    made: list[Any] = []
    try:
        return client(**{"kafka_client": network} | options)
    except Exception as error:
        for unfinished in made:  # kafka-python would leave its thread and sockets behind, at every attempt.
            unfinished.close()
        if isinstance(error, kafka.errors.KafkaConfigurationError | ValueError | OSError):
            raise ConfigError(f"kafka: {error}") from None
        raise


def _typed(name: str, value: Any) -> Any:
    """Convert an option to its type: the environment gives only text, and `--set` makes a number of digits."""
    if name in _RESERVED or name not in _KNOWN:
        why = "nextwatch must set this itself" if name in _KNOWN else "kafka-python has no such option"
        raise ConfigError(f"kafka.options.{name}: {why}")
    if name.endswith(("password", "username")):
        return str(value)
    if name in ("security_protocol", "sasl_mechanism"):
        return str(value).upper()
    if not isinstance(_KNOWN[name], bool | int | float):
        return value
    try:
        return TypeAdapter(type(_KNOWN[name])).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"kafka.options.{name}: {error.errors()[0]['msg']}") from None


def _security(options: dict[str, Any], settings: KafkaSettings) -> dict[str, Any]:
    """Check the security options, and build those that are objects, which a settings file cannot give."""
    protocol, mechanism, made = options["security_protocol"], options["sasl_mechanism"], {}
    if protocol not in _PROTOCOLS:
        raise ConfigError(f"kafka.options.security_protocol must be one of {', '.join(_PROTOCOLS)}")
    if protocol.endswith("SSL"):
        try:
            # Without a password, OpenSSL would wait at the terminal for that of an encrypted key.
            password = {"ssl_password": options["ssl_password"] or ""}
            made["ssl_context"] = KafkaSSLTransport._build_ssl_context(options | password)
        except (OSError, TypeError) as error:
            files = ", ".join(name for name in options if name.startswith("ssl_") and isinstance(options[name], str))
            raise ConfigError(f"kafka.options: TLS cannot be set up from {files}: {error}") from None
    if not protocol.startswith("SASL"):
        return made
    if mechanism not in SASL_MECHANISMS:
        raise ConfigError(f"{protocol} needs kafka.options.sasl_mechanism: one of {', '.join(SASL_MECHANISMS)}")
    if mechanism == "PLAIN" or mechanism.startswith("SCRAM"):
        if missing := [name for name in ("sasl_plain_username", "sasl_plain_password") if not options[name]]:
            raise ConfigError(f"{mechanism} needs kafka.options.{' and '.join(missing)}")
    elif mechanism == "OAUTHBEARER" and not hasattr(options["sasl_oauth_token_provider"], "token"):
        made["sasl_oauth_token_provider"] = TokenProvider(settings.oauth, options["ssl_cafile"] if made else None)
    elif mechanism == "AWS_MSK_IAM" and not importlib.util.find_spec("botocore"):
        raise ConfigError("AWS_MSK_IAM needs botocore: install nextwatch[aws]")
    return made
