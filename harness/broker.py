"""A real Apache Kafka broker on loopback: in Docker where that runs, else from the jars that Maven resolves.

`python -m harness.broker PORT` runs one in the foreground.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from kafka import KafkaAdminClient
from kafka.errors import KafkaError

VERSION = "4.1.0"
POM = f"""<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>nextwatch</groupId><artifactId>broker</artifactId><version>1</version><packaging>pom</packaging>
  <dependencies><dependency>
    <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{VERSION}</version>
  </dependency></dependencies>
</project>"""
JVM = "java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"
CLUSTER_ID = "bmV4dHdhdGNoLXRlc3RzLg"


class Unavailable(Exception):
    pass


class Listener(NamedTuple):
    """The Docker image demands key store files and a JAAS file if a name ends in SSL or has SASL_, so give others."""

    name: str
    protocol: str
    port: int
    advertised_port: int | None = None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def new_broker(port=None, settings=None, listeners=()):
    """A broker that is not yet started. `settings` are server properties, and `listeners` those beside `port`."""
    if shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0:
        return DockerBroker(port, settings, listeners)
    return JavaBroker(port, settings, listeners)


class Broker:
    def __init__(self, port, settings, listeners):
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._listeners = [Listener("PLAINTEXT", "PLAINTEXT", self.port), *listeners]
        protocols = ",".join(f"{one.name}:{one.protocol}" for one in self._listeners)
        self.settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": f"CONTROLLER:PLAINTEXT,{protocols}",
            "advertised.listeners": ",".join(
                f"{one.name}://127.0.0.1:{one.advertised_port or one.port}" for one in self._listeners
            ),
            "num.partitions": 4,
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.backoff.ms": 500,
            "log.cleaner.dedupe.buffer.size": 2**22,
        }
        self.settings |= settings or {}

    def _listen(self, host, controller_port):
        listeners = ",".join(f"{one.name}://{host}:{one.port}" for one in self._listeners)
        self.settings["listeners"] = f"{listeners},CONTROLLER://127.0.0.1:{controller_port}"
        self.settings["controller.quorum.voters"] = f"1@127.0.0.1:{controller_port}"

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def admin(self):
        return contextlib.closing(KafkaAdminClient(bootstrap_servers=self.address, bootstrap_timeout_ms=1000))

    def _wait_until_ready(self):
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and self._alive():
            with contextlib.suppress(KafkaError, OSError):
                socket.create_connection(("127.0.0.1", self.port), 1).close()
                with self.admin() as admin:
                    if admin.describe_cluster()["brokers"]:
                        return
            time.sleep(0.2)
        raise RuntimeError(f"the broker did not start:\n{self._log()[-3000:]}")


class JavaBroker(Broker):
    def __init__(self, port, settings, listeners):
        super().__init__(port, settings, listeners)
        self._java = java()
        self._folder = Path(tempfile.mkdtemp(prefix="kafka-"))
        self._properties, self._process = self._folder / "server.properties", None
        self._listen("127.0.0.1", free_port())
        self.settings["log.dirs"] = self._folder / "data"
        self._properties.write_text("".join(f"{name}={value}\n" for name, value in self.settings.items()))
        command = [*self._java, "kafka.tools.StorageTool", "format", "-t", CLUSTER_ID, "-c", self._properties]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)

    def start(self):
        with (self._folder / "broker.log").open("a") as log:
            self._process = subprocess.Popen([*self._java, "kafka.Kafka", self._properties], stdout=log, stderr=log)
        self._wait_until_ready()

    def stop(self):
        self._process.terminate()
        self._process.wait(60)

    @contextlib.contextmanager
    def stalled(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def __exit__(self, *_):
        if self._process:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._folder)

    def _alive(self):
        return self._process.poll() is None

    def _log(self):
        return (self._folder / "broker.log").read_text()


class DockerBroker(Broker):
    def __init__(self, port, settings, listeners):
        from testcontainers.core.container import DockerContainer

        super().__init__(port, settings, listeners)
        self._listen("0.0.0.0", 29093)
        self._container, self._made = DockerContainer(f"apache/kafka:{VERSION}"), False
        for listener in self._listeners:
            self._container.with_bind_ports(listener.port, ("127.0.0.1", listener.port))
        for name, value in image_environment(self.settings).items():
            self._container.with_env(name, value)

    def start(self):
        (self._container.get_wrapped_container() if self._made else self._container).start()
        self._made = True
        self._wait_until_ready()

    def stop(self):
        self._container.get_wrapped_container().stop()

    @contextlib.contextmanager
    def stalled(self):
        self._container.get_wrapped_container().pause()
        try:
            yield
        finally:
            self._container.get_wrapped_container().unpause()

    def __exit__(self, *_):
        self._container.stop()

    def _alive(self):
        self._container.reload()
        return self._container.status != "exited"

    def _log(self):
        return b"".join(self._container.get_logs()).decode()


def image_environment(settings):
    """The variables from which the Docker image makes these server properties."""
    spelling = str.maketrans({"_": "__", "-": "___", ".": "_"})
    variables = {f"KAFKA_{name.upper().translate(spelling)}": str(value) for name, value in settings.items()}
    return variables | {"CLUSTER_ID": CLUSTER_ID}


def java():
    return [*JVM, "-cp", f"{cached(f'kafka-{VERSION}', _resolve_jars)}/*"]


def cached(name, build):
    """A Java program's folder in the user's cache. The first time, `build` makes it within a scratch folder."""
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "nextwatch" / name
    if not shutil.which("java") or not (folder.exists() or shutil.which("mvn")):
        raise Unavailable(f"{name} needs Maven and Java 17; a Kafka broker can also run in Docker")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            built = build(Path(scratch))
            if not folder.exists():  # Another test process may have been quicker.
                built.rename(folder)
    return folder


def _resolve_jars(scratch):
    (scratch / "pom.xml").write_text(POM)
    command = ["mvn", "--quiet", "--batch-mode", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
    subprocess.run(command, cwd=scratch, check=True)
    return scratch / "jars"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), new_broker(int(sys.argv[1])) as broker:
            print(f"Kafka {VERSION} is listening on {broker.address}. Ctrl-C stops it and drops its data.", flush=True)
            signal.pause()
    except Unavailable as reason:
        sys.exit(str(reason))
