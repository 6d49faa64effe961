"""Finds out why a broker cannot be used, by logging in step by step on a socket of its own.

To kafka-python a wrong password, a wrong protocol and a broker that is down all look like a time-out. A hang-up alone
proves nothing, as a proxy also hangs up for a broker that is down. So a mistake is named only on the broker's answer.
"""

import contextlib
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any

import kafka.errors
from kafka.net.inet import create_connection
from kafka.net.sasl import get_sasl_mechanism
from kafka.net.selector import NetworkSelector
from kafka.protocol.metadata import MetadataRequest
from kafka.protocol.parser import KafkaProtocol
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslHandshakeRequest

from nextwatch.core.errors import NextwatchError
from nextwatch.stream.sources.kafka.oauth import NoToken, TokenRefused

TIMEOUT = 15  # seconds. A broker that answers within these is slow, but not away.
CONNECTION_ERRORS = OSError, kafka.errors.KafkaError

Ask = Callable[[Any], Any]


def log_in(host: str, port: int, options: dict[str, Any]) -> None:
    """Raises `NextwatchError` if the settings are at fault, and one of `CONNECTION_ERRORS` for any other failure."""
    protocol = options["security_protocol"]
    try:
        with _connection(host, port, options, options["ssl_context"] if protocol.endswith("SSL") else None) as ask:
            if protocol.startswith("SASL"):
                _authenticate(ask, host, options)
            ask(MetadataRequest(version=4, topics=[], allow_auto_topic_creation=False))
    except ssl.SSLCertVerificationError as error:
        raise NextwatchError(f"{error}; check kafka.options.ssl_cafile, and the broker's name") from None
    except (ConnectionError, ssl.SSLError, kafka.errors.KafkaProtocolError) as error:
        if _is_alert(error):
            raise NextwatchError(
                f"it refuses the TLS handshake ({error}); it may want a client certificate that it trusts, "
                "in kafka.options.ssl_certfile and ssl_keyfile"
            ) from None
        _check_protocol(host, port, options)
        raise


def _authenticate(ask: Ask, host: str, options: dict[str, Any]) -> None:
    name = options["sasl_mechanism"]
    offer = ask(SaslHandshakeRequest(version=1, mechanism=name))
    if offer.error_code == kafka.errors.IllegalSaslStateError.errno:
        plain = options["security_protocol"].removeprefix("SASL_")
        raise NextwatchError(f"it does not use SASL on this port; set kafka.options.security_protocol to {plain}")
    if offer.error_code:
        raise NextwatchError(f"kafka.options.sasl_mechanism is {name}, but it offers {', '.join(offer.mechanisms)}")
    with _naming_errors(name):
        mechanism = get_sasl_mechanism(name)(host=host, **options)
    while not mechanism.is_done():
        with _naming_errors(name):
            message = mechanism.auth_bytes()
        answer = ask(SaslAuthenticateRequest(version=0, auth_bytes=message))
        if answer.error_code:
            raise NextwatchError(f"it refuses the {name} credentials: {answer.error_message}")
        with _naming_errors(name):
            mechanism.receive(answer.auth_bytes)


@contextlib.contextmanager
def _naming_errors(mechanism: str) -> Iterator[None]:
    """Name the mechanism in the errors of its own library, such as that for a missing Kerberos ticket."""
    try:
        yield
    except TokenRefused as refusal:
        raise NextwatchError(*refusal.args) from None
    except NoToken:
        raise
    except Exception as error:
        raise NextwatchError(f"cannot log in by {mechanism}: {error}") from None


def _check_protocol(host: str, port: int, options: dict[str, Any]) -> None:
    """Ask with and without TLS which mechanisms it offers. No credentials are sent, so any certificate will do."""
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    given = options["security_protocol"]
    for spoken, tls in ("SSL", trusting), ("PLAINTEXT", None):
        try:
            with _connection(host, port, options, tls) as ask:
                offered = ", ".join(ask(SaslHandshakeRequest(version=1, mechanism="PLAIN")).mechanisms)
        except CONNECTION_ERRORS as error:
            if given.endswith("SSL") or not _is_alert(error):
                continue
            raise NextwatchError(f"it speaks TLS, but kafka.options.security_protocol is {given}") from None
        if offered:
            spoken, offered = f"SASL_{spoken}", f" with the sasl_mechanism {offered}"
        if spoken != given:
            raise NextwatchError(f"it speaks {spoken}{offered}, but kafka.options.security_protocol is {given}")
        return


def _is_alert(error: Exception) -> bool:
    """Whether the other end has said, in TLS, that it does not accept us."""
    reason = str(error.reason) if isinstance(error, ssl.SSLError) else ""
    return "ALERT" in reason and "INTERNAL_ERROR" not in reason


@contextlib.contextmanager
def _connection(host: str, port: int, options: dict[str, Any], tls: ssl.SSLContext | None) -> Iterator[Ask]:
    def ask(request: Any) -> Any:
        parser.send_request(request)
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):  # An alert that says why may wait to be read.
            channel.sendall(parser.send_bytes())
        while data := channel.recv(65536):
            for _, response in parser.receive_bytes(data):
                return response
        raise ConnectionResetError

    parser = KafkaProtocol(client_id=options["client_id"])
    with contextlib.closing(NetworkSelector()) as net:
        proxy, deadline = options["proxy_url"] or options["socks5_proxy"], time.monotonic() + TIMEOUT
        plain: socket.socket = net.run(create_connection, net, host, port, (), proxy, deadline)
    plain.settimeout(TIMEOUT)
    with plain, tls.wrap_socket(plain, server_hostname=host.rstrip(".")) if tls else plain as channel:
        yield ask
