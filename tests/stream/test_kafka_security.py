"""TLS and SASL, on a real broker."""

import base64
import contextlib
import http.server
import json
import os
import re
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from kafka.admin import UserScramCredentialUpsertion

from harness.broker import Broker, Listener, free_port, image_environment, java
from harness.helpers import as_flags, configured, nextwatch, send, wait_for, watch
from nextwatch import NextwatchError
from nextwatch.stream.sources.kafka.source import KafkaSource
from tests.conftest import broker_or_skip, or_skip

SECRET = "0987654321"
SCRAM = "sasl_mechanism=SCRAM-SHA-512", "sasl_plain_username=trainer", f"sasl_plain_password={SECRET}"
SASL_SSL = "security_protocol=SASL_SSL"
OAUTH = SASL_SSL, "sasl_mechanism=OAUTHBEARER"


class Secured(NamedTuple):
    broker: Broker
    listeners: dict
    key: Path
    certificate: Path

    def rules(self, listener, *options):
        """Each of `options` is a name in `kafka.options`, unless it is a whole key."""
        one = self.listeners.get(listener)
        port = (one.advertised_port or one.port) if one else self.broker.port
        options = f"ssl_cafile={self.certificate}", *options
        return f"kafka.brokers=127.0.0.1:{port}", *(o if o[:6] == "kafka." else f"kafka.options.{o}" for o in options)

    def source(self, listener, *options, topic="events"):
        return contextlib.closing(KafkaSource(configured(*self.rules(listener, *options)), [topic], {}))

    def count(self, listener, *options):
        with self.source(listener, *options) as source:
            return sum(map(len, source.read_to_end()))

    def run(self, listener, *options):
        flags = as_flags("metrics.port=0", *self.rules(listener, *options))
        return nextwatch("run", "-m", "model", "--topic", "events", "--until-caught-up", "--json", *flags)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    key, certificate = (tmp_path_factory.mktemp("tls") / name for name in ("key.pem", "certificate.pem"))
    subject = "-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    listeners = [
        Listener("SECURE", "SASL_SSL", free_port()),
        Listener("LOGIN", "SASL_PLAINTEXT", free_port()),
        Listener("MUTUAL", "SSL", free_port()),
        Listener("RELAYED", "PLAINTEXT", free_port(), free_port()),
    ]
    modules = {
        "secure.plain": f'plain.PlainLoginModule required user_trainer="{SECRET}"',
        "secure.scram-sha-512": "scram.ScramLoginModule required",
        "secure.oauthbearer": 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker"',
        "login.scram-sha-512": "scram.ScramLoginModule required",
    }
    settings = {
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.login.sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.mutual.ssl.client.auth": "required",
        "connections.max.reauth.ms": 3000,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.key": " ".join(key.read_text().split()),
        "ssl.keystore.certificate.chain": " ".join(certificate.read_text().split()),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.certificates": " ".join(certificate.read_text().split()),
    }
    for name, module in modules.items():
        settings[f"listener.name.{name}.sasl.jaas.config"] = f"org.apache.kafka.common.security.{module};"
    with broker_or_skip(settings, listeners) as broker:
        set_password(broker, "trainer", SECRET)
        send(broker, "events", [watch(n) for n in range(10)])
        yield Secured(broker, {one.name: one for one in listeners}, key, certificate)


def set_password(broker, user, password):
    with broker.admin() as admin:
        admin.alter_user_scram_credentials([UserScramCredentialUpsertion(user, "SCRAM-SHA-512", password)])


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.05,)).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def all_written(result):
    stored = b"".join(path.read_bytes() for path in Path("model").rglob("*") if path.is_file())
    return stored + (result.out + result.err).encode()


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_tls_and_sasl_work_and_the_secret_is_written_nowhere(secured, mechanism, monkeypatch):
    monkeypatch.setenv("NEXTWATCH_KAFKA__OPTIONS__SASL_MECHANISM", mechanism)
    monkeypatch.setenv("NEXTWATCH_KAFKA__OPTIONS__REQUEST_TIMEOUT_MS", "60000")
    monkeypatch.setenv("NEXTWATCH_KAFKA__OPTIONS__SASL_PLAIN_PASSWORD", SECRET)
    result = secured.run("SECURE", SASL_SSL, "sasl_plain_username=trainer")
    assert result.json["accepted"] == 10 and SECRET.encode() not in all_written(result)

    monkeypatch.setenv("NEXTWATCH_KAFKA__OPTIONS__SASL_PLAIN_PASSWORD", "mistaken")
    result = secured.run("SECURE", SASL_SSL, "sasl_plain_username=trainer")
    assert result.status == 1 and "Authentication" in result.err and b"mistaken" not in all_written(result)


def test_a_client_certificate_works(secured):
    files = f"ssl_certfile={secured.certificate}", f"ssl_keyfile={secured.key}"
    assert secured.count("MUTUAL", "security_protocol=ssl", *files) == 10


MISTAKES = [
    ("SECURE", (), "speaks SASL_SSL with the sasl_mechanism .*SCRAM-SHA-512.* is PLAINTEXT"),
    ("SECURE", ("security_protocol=SSL",), "speaks SASL_SSL .* is SSL"),
    ("SECURE", ("security_protocol=SASL_PLAINTEXT", *SCRAM), "speaks SASL_SSL .* is SASL_PLAINTEXT"),
    ("LOGIN", SCRAM, "speaks SASL_PLAINTEXT .* is PLAINTEXT"),
    ("LOGIN", (SASL_SSL, *SCRAM), "speaks SASL_PLAINTEXT .* is SASL_SSL"),
    ("PLAINTEXT", ("security_protocol=SSL",), "speaks PLAINTEXT, .* is SSL"),
    ("PLAINTEXT", ("security_protocol=SASL_PLAINTEXT", *SCRAM), "does not use SASL.* to PLAINTEXT"),
    ("MUTUAL", (), "speaks TLS, .* is PLAINTEXT"),
    ("MUTUAL", ("security_protocol=SSL",), "client certificate"),
    ("SECURE", (SASL_SSL, *SCRAM, "sasl_mechanism=SCRAM-SHA-256"), "is SCRAM-SHA-256, but it offers .*PLAIN"),
    ("SECURE", (SASL_SSL, *SCRAM, "sasl_plain_username=nobody"), "refuses the SCRAM-SHA-512 credentials"),
    ("SECURE", (SASL_SSL, *SCRAM, "ssl_cafile="), "certificate verify failed.*ssl_cafile"),
    ("SECURE", (SASL_SSL, *SCRAM, "ssl_cafile=missing.pem"), "ssl_cafile.*No such file"),
    ("SECURE", (SASL_SSL, *SCRAM[:2]), "needs kafka.options.sasl_plain_password"),
    ("SECURE", (SASL_SSL, *SCRAM[1:]), "needs kafka.options.sasl_mechanism"),
    ("SECURE", (SASL_SSL, *SCRAM, "sasl_mechanism=SCRAM"), "sasl_mechanism: one of .*SCRAM-SHA-512"),
    ("SECURE", ("security_protocol=TLS",), "security_protocol must be one of"),
    ("SECURE", OAUTH, "needs either kafka.oauth.token_file"),
    ("SECURE", (*OAUTH, "kafka.oauth.token_file=missing"), "token_file cannot be read"),
]


@pytest.mark.parametrize(("listener", "options", "cause"), MISTAKES)
def test_a_mistake_stops_it_with_the_cause(secured, listener, options, cause, monkeypatch):
    monkeypatch.setattr("nextwatch.stream.sources.kafka.client.SECOND_TRY", 0)
    with (
        pytest.raises(NextwatchError, match=cause) as raised,
        secured.source(listener, *options, "bootstrap_timeout_ms=100") as source,
    ):
        wait_for(lambda: source.poll() is not None, 20)
    assert SECRET not in str(raised.value)


def test_produce_names_a_mistake_too(secured):
    Path("log.jsonl").write_text(json.dumps(watch(0)) + "\n")
    rules = secured.rules("LOGIN")
    result = nextwatch("produce", "log.jsonl", "--topic", "events", *as_flags(*rules))
    assert result.status == 1 and "speaks SASL_PLAINTEXT" in result.err


def test_a_password_that_goes_bad_later_stops_it(secured):
    set_password(secured.broker, "leaver", SECRET)
    with secured.source("SECURE", SASL_SSL, *SCRAM, "sasl_plain_username=leaver") as source:
        wait_for(lambda: source.poll() is None and source.caught_up)
        set_password(secured.broker, "leaver", "another")
        with pytest.raises(NextwatchError, match="refuses the SCRAM-SHA-512 credentials"):
            wait_for(lambda: source.poll() is not None, 30)


@pytest.mark.parametrize("protocol", ["PLAINTEXT", "SASL_SSL"])
def test_a_proxy_that_hangs_up_for_a_broker_that_is_down_is_waited_for_and_nothing_leaks(secured, protocol):
    with serving(socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler)) as proxy:
        options = f"kafka.brokers=127.0.0.1:{proxy.server_address[1]}", "bootstrap_timeout_ms=100"
        threads = set(threading.enumerate())
        with secured.source("SECURE", f"security_protocol={protocol}", *SCRAM, *options) as source:
            assert "no answer" in wait_for(lambda: source.poll() is None and source.trouble, 20)
        wait_for(lambda: set(threading.enumerate()) <= threads, 5)


def token(seconds):
    """An unsigned JSON web token, which the broker's default validator takes."""
    parts = {"alg": "none"}, {"sub": "trainer", "iat": time.time() - 60, "exp": time.time() + seconds}
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


class TokenEndpoint(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"]))
        login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic "))
        sound = (form, login) == (b"grant_type=client_credentials&scope=read", f"my%3Aid:{SECRET}".encode())
        self.send_response(self.server.status if sound else 401)
        self.end_headers()
        self.server.given.append(token(2))
        self.wfile.write(json.dumps({"access_token": self.server.given[-1], "expires_in": 2}).encode())

    def log_message(self, *_):
        pass


def test_oauth_tokens_are_renewed_and_an_endpoint_that_is_down_is_waited_for(secured):
    with serving(http.server.HTTPServer(("127.0.0.1", 0), TokenEndpoint)) as endpoint:
        endpoint.status, endpoint.given = 200, []
        client = f"token_url=http://127.0.0.1:{endpoint.server_port}/token", "client_id=my:id", "scope=read"
        options = *OAUTH, *(f"kafka.oauth.{rule}" for rule in (*client, f"client_secret={SECRET}"))
        send(secured.broker, "growing", [watch(0)])
        with secured.source("SECURE", *options, topic="growing") as source:
            wait_for(lambda: source.poll() is None and len(endpoint.given) >= 2 and source.caught_up, 20)
            endpoint.status = 503
            wait_for(lambda: source.poll() is None and "status 503" in str(source.trouble), 30)
            endpoint.status = 200
            send(secured.broker, "growing", [watch(1)])
            wait_for(lambda: source.poll() is not None, 30)
        result = secured.run("SECURE", *options)
        assert result.json["accepted"] == 10
        assert not [secret for secret in (SECRET, *endpoint.given) if secret.encode() in all_written(result)]
        with pytest.raises(NextwatchError, match=r"status 401.*client_secret"):
            secured.count("SECURE", *options, "kafka.oauth.client_secret=12345")


def test_an_oauth_token_comes_from_a_file(secured):
    Path("token").write_text(token(600) + "\n")
    assert secured.count("SECURE", *OAUTH, "kafka.oauth.token_file=token") == 10
    Path("token").write_text(token(-30))
    with pytest.raises(NextwatchError, match=r"refuses the OAUTHBEARER credentials.*invalid_token"):
        secured.count("SECURE", *OAUTH, "kafka.oauth.token_file=token")


class IamGate(socketserver.BaseRequestHandler):
    """Stands in for Amazon MSK: it ends TLS and answers the login itself, and passes all else to the broker."""

    def handle(self):
        def frame(stream):
            return stream.read(int.from_bytes(stream.read(4)))

        with (
            contextlib.suppress(OSError),
            self.server.tls.wrap_socket(self.request, server_side=True) as client,
            socket.create_connection(("127.0.0.1", self.server.broker_port)) as broker,
            client.makefile("rb") as requests,
            broker.makefile("rb") as answers,
        ):
            while request := frame(requests):
                kind, version = struct.unpack_from(">hh", request)
                if kind == 17:  # SaslHandshake
                    answer = request[4:8] + struct.pack(">hih", 0, 1, 11) + b"AWS_MSK_IAM"
                elif kind == 36:  # SaslAuthenticate
                    self.server.logins.append(json.loads(re.search(rb'{"version.*}', request)[0]))
                    bodies = struct.pack(">hhi2s", 0, -1, 2, b"{}"), struct.pack(">hhi2sq", 0, -1, 2, b"{}", 0)
                    answer = request[4:8] + (*bodies, struct.pack(">bhbb2sqb", 0, 0, 0, 3, b"{}", 0, 0))[version]
                else:
                    broker.sendall(len(request).to_bytes(4) + request)
                    answer = frame(answers)
                client.sendall(len(answer).to_bytes(4) + answer)


def test_msk_iam_signs_with_the_credentials_of_the_environment(secured, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    aws = {"ACCESS_KEY_ID": "DUMMY", "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}
    for name, value in (aws | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    listener, options = secured.listeners["RELAYED"], (SASL_SSL, "sasl_mechanism=AWS_MSK_IAM")
    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", listener.advertised_port), IamGate)) as gate:
        gate.broker_port, gate.logins, gate.tls = listener.port, [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        gate.tls.load_cert_chain(secured.certificate, secured.key)
        with pytest.raises(NextwatchError, match="AWS_DEFAULT_REGION"):
            secured.count("RELAYED", *options)
        monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
        assert secured.count("RELAYED", *options) == 10
    assert re.fullmatch(r"DUMMY/\d{8}/eu-west-1/kafka-cluster/aws4_request", gate.logins[0]["x-amz-credential"])


def test_the_docker_image_would_make_the_same_broker_of_its_variables(secured):
    """This runs the image's own Java step. The shell step before it only checks what some listener names demand."""
    settings = secured.broker.settings | {"log.dirs": Path("data").absolute()}
    assert not re.search("SSL://|SASL_.*://", settings["advertised.listeners"])
    folders = [word for kind in ("default", "mounted", "final") for word in (f"--{kind}-configs-dir", kind)]
    for folder in folders[1::2]:
        Path(folder).mkdir()
    command = [*or_skip(java), "kafka.docker.KafkaDockerWrapper", "setup", *folders]
    subprocess.run(command, env={"PATH": os.environ["PATH"]} | image_environment(settings), check=True)
    made = dict(line.split("=", 1) for line in Path("final/server.properties").read_text().splitlines() if line)
    assert made == {name: str(value) for name, value in settings.items()}
    assert Path("data/meta.properties").exists()
