"""Schema registries on loopback, and Confluent's own serialisers to produce with.

`Apicurio` is a real one, built from the jars that Maven resolves. This version builds from Maven Central alone,
but knows neither references nor GUIDs. `StandIn` has those, and can be made to fail.
"""

import contextlib
import http.server
import json
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path
from urllib.parse import unquote, urlsplit

import confluent_kafka
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from harness.broker import JVM, cached, free_port

VERSION = "2.1.5.Final"
MAVEN = "3.8.9"  # The Quarkus plugin of that version does not run under a newer one.
PROJECT = {
    "pom.xml": f"""<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>io.apicurio</groupId><artifactId>apicurio-registry</artifactId><version>{VERSION}</version><relativePath/>
  </parent>
  <artifactId>registry</artifactId>
  <dependencies>
    <dependency>
      <groupId>io.apicurio</groupId><artifactId>apicurio-registry-app</artifactId><version>{VERSION}</version>
      <exclusions><exclusion>
        <groupId>com.github.everit-org.json-schema</groupId><artifactId>*</artifactId>
      </exclusion></exclusions>
    </dependency>
    <dependency>
      <groupId>com.github.erosb</groupId><artifactId>everit-json-schema</artifactId><version>1.14.1</version>
    </dependency>
  </dependencies>
</project>""",
    "src/main/resources/application.properties": """quarkus.index-dependency.app.group-id=io.apicurio
quarkus.index-dependency.app.artifact-id=apicurio-registry-app
""",
    # The parent lists other repositories, from which nothing is needed.
    "settings.xml": """<settings><mirrors><mirror>
  <id>others</id><mirrorOf>*,!central</mirrorOf><url>file:///nonexistent</url>
</mirror></mirrors></settings>""",
}


class Apicurio:
    """It keeps its schemas in memory."""

    def __init__(self):
        self._jar = cached(f"apicurio-{VERSION}", _build) / f"registry-{VERSION}-runner.jar"
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}/apis/ccompat/v6"

    def __enter__(self):
        self._log = tempfile.TemporaryFile()
        options = "-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self._port}"
        self.process = subprocess.Popen([*JVM, *options, "-jar", self._jar], stdout=self._log, stderr=self._log)
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self.process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/subjects", timeout=10):
                return self
            time.sleep(0.2)
        self._log.seek(0)
        said = self._log.read()[-3000:].decode(errors="replace")
        self.__exit__()
        raise RuntimeError(f"the registry did not start:\n{said}")

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def client(self, proto=None):
        """Confluent's Python serialiser registers Protobuf as a descriptor, but this registry takes only text.

        So the client sends `proto` in its place, as Confluent's Java serialiser would.
        """
        client = SchemaRegistryClient({"url": self.url})
        if proto:
            register = client.register_schema_full_response
            client.register_schema_full_response = lambda subject, *_, **__: register(
                subject, Schema(proto, "PROTOBUF")
            )
        return client


def _build(scratch):
    options = "--quiet", "--batch-mode", "--global-settings", "settings.xml"
    for name, text in PROJECT.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text(text)
    maven = f"-Dartifact=org.apache.maven:apache-maven:{MAVEN}:tar.gz:bin"
    subprocess.run(["mvn", *options, "dependency:unpack", maven, "-DoutputDirectory=."], cwd=scratch, check=True)
    goals = "resources:resources", "jar:jar", "io.quarkus:quarkus-maven-plugin:build"
    subprocess.run(["sh", f"apache-maven-{MAVEN}/bin/mvn", *options, *goals], cwd=scratch, check=True)
    return scratch / "target"


class StandIn(http.server.ThreadingHTTPServer):
    """Serves what has been registered with `client`, which is Confluent's own mock.

    `status`, if set, is the answer to every request. `authorization`, if set, is the header that it demands.
    """

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.client = SchemaRegistryClient.new_client({"url": "mock://"})
        self.status, self.authorization, self.requests = None, None, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def find(self, path):
        match list(map(unquote, path.split("/")[1:])):
            case ["schemas", "ids", number] if int(number) < 2**31:  # Real ones take no more than Java's `int`.
                return self.client.get_schema(int(number))
            case ["schemas", "guids", guid]:
                return self.client.get_schema_by_guid(guid)
            case ["subjects", subject, "versions", version]:
                return self.client.get_version(subject, int(version)).schema


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, body = self.server, {}
        server.requests.append(self.headers)
        status = server.status or (200 if server.authorization in (None, self.headers["Authorization"]) else 401)
        if status == 200:
            try:
                schema = server.find(urlsplit(self.path).path)
                status, body = (200, schema.to_dict()) if schema else (404, {"error_code": 404})
            except SchemaRegistryError:
                status, body = 404, {"error_code": 40403}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def proto_classes(files):
    """Compile these texts, by their file names. Gives a function from a message type's full name to its class."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        installed = Path(descriptor_pb2.__file__).parents[2]  # It has google/type.
        command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-I{installed}", "--include_imports", "-oset"]
        subprocess.run([*command, *files], cwd=folder, check=True)
        descriptors = descriptor_pb2.FileDescriptorSet.FromString(Path(folder, "set").read_bytes())
    pool = descriptor_pool.DescriptorPool()
    for file in descriptors.file:
        pool.AddSerializedFile(file.SerializeToString())
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def serialised(serialiser, topic, value, headers=None, field=MessageField.VALUE):
    return serialiser(value, SerializationContext(topic, field, headers))


def produce(broker, topic, records):
    """With Confluent's producer. A record is its value, or the arguments of `Producer.produce`."""
    failures = []
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": broker.address, "on_delivery": lambda error, _: error and failures.append(error)}
    )
    for record in records:
        producer.produce(topic, **(record if isinstance(record, dict) else {"value": record}))
    assert not producer.flush(60) and not failures, failures
