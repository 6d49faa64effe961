"""docker/kubernetes.yaml: a real API server takes it, and its commands and probes work as processes on loopback."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import polars as pl
import pytest
import yaml

from harness.helpers import NEXTWATCH, send, simulated, started, wait_for
from harness.operations import get, needs
from harness.s3 import free_ports
from nextwatch.stream.formats.json_lines import to_json

pytestmark = [pytest.mark.operations, pytest.mark.timeout(1200)]

MANIFEST, TOKEN = Path(__file__).parents[2] / "docker" / "kubernetes.yaml", "test-token"


@needs("etcd", "kube-apiserver", "kubectl", "openssl")
def test_an_api_server_takes_it_under_the_restricted_pod_security_standard():
    store, peer, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    subprocess.run(["openssl", "genrsa", "-out", "key.pem"], check=True)
    Path("tokens.csv").write_text(f"{TOKEN},test,1,system:masters\n")
    etcd = {"listen-client-urls": store, "advertise-client-urls": store, "listen-peer-urls": peer}
    options = {
        "etcd-servers": f"http://{store}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": api.partition(":")[2],
        "endpoint-reconciler-type": "none",
        "cert-dir": ".",
        "token-auth-file": "tokens.csv",
        "service-account-issuer": "test",
        "service-account-key-file": "key.pem",
        "service-account-signing-key-file": "key.pem",
    }

    def kubectl(*words):
        login = f"--server=https://{api}", f"--token={TOKEN}", "--certificate-authority=apiserver.crt"
        own = f"--kubeconfig={os.devnull}", "--cache-dir=cache"
        return subprocess.run(["kubectl", *login, *own, "--warnings-as-errors", *words], capture_output=True, text=True)

    with (
        started(["etcd", *(f"--{name}=http://{address}" for name, address in etcd.items())], "etcd.txt"),
        started(["kube-apiserver", *(f"--{name}={value}" for name, value in options.items())], "api.txt"),
    ):
        label = "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"
        wait_for(lambda: kubectl(*label).returncode == 0, 300)
        done = kubectl("apply", "--validate=strict", "-f", MANIFEST)
        assert done.returncode == 0, done.stderr
        for right, wrong in (("runAsNonRoot: true", "runAsNonRoot: false"), ("livenessProbe", "lifeProbe")):
            Path("wrong.yaml").write_text(MANIFEST.read_text().replace(right, wrong))
            assert kubectl("apply", "--validate=strict", "-f", "wrong.yaml").returncode != 0


def test_its_commands_pass_their_probes_and_stop_in_time(broker, new_topic, s3, monkeypatch):
    monkeypatch.setenv("NEXTWATCH_SERVING__TOKEN", TOKEN)
    ports, text = dict(zip(("metrics", "http"), free_ports(2), strict=True)), MANIFEST.read_text()
    here = {"kafka:9092": broker.address, '"events"': f'"{(topic := new_topic())}"', "s3://bucket": s3.new_url()}
    for there, value in (here | {"0.0.0.0": "127.0.0.1", "/data/": "", "/etc/nextwatch/": ""}).items():
        text = text.replace(there, value)
    objects = {one["kind"]: one for one in yaml.safe_load_all(text)}
    Path("trainer.toml").write_text(objects["ConfigMap"]["data"]["trainer.toml"])
    send(broker, topic, to_json(simulated(2000)).cast(pl.Binary))
    moved = {"StatefulSet": ("--set", f"metrics.port={ports['metrics']}"), "Deployment": ("--port", ports["http"])}
    with contextlib.ExitStack() as stack:
        pods = []
        for kind, port in moved.items():
            pod = objects[kind]["spec"]["template"]["spec"]
            [container] = pod["containers"]
            pods.append((pod, stack.enter_context(started([*NEXTWATCH, *container["args"], *port], "log.txt"))))
            for probe in (value["httpGet"] for key, value in container.items() if key.endswith("Probe")):
                wait_for(lambda probe=probe: get(ports[probe["port"]], probe["path"]), 600)
        wait_for(lambda: json.loads(get(ports["http"], "/recommend?user_id=u1", TOKEN))["items"])
        for pod, process in pods:
            process.terminate()
            assert process.wait(pod["terminationGracePeriodSeconds"]) == 0
