"""A real S3 server on loopback: SeaweedFS, whose program `weed` must be on the PATH."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from pathlib import Path
from unittest import mock

from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import get_session
from obstore.exceptions import BaseError
from obstore.store import S3Store

from harness.broker import Unavailable

BUCKET = "test"
KEY, SECRET = "test-key", "test-secret"
TIDY_EVERY, ABORT_AFTER = 10, 600  # seconds. A large upload may take five minutes.
PARTS = "s3", "master", "volume", "filer"
PORTS = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class S3Server:
    """Runs inside a `with` block. After `stop`, `start` brings it back on the same port, with the same objects.

    `environment` holds the variables that lead a client to this server, and keep it from looking anywhere else.
    """

    def __init__(self):
        if not shutil.which("weed"):
            raise Unavailable("this test needs SeaweedFS (the package seaweedfs of conda-forge)")
        self._ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.process = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="s3-"))
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    @contextlib.contextmanager
    def for_a_long_run(self):
        """Lead this process and its children here, and keep freeing the disk space of what clients have left."""

        def tidy():
            while not stop.wait(TIDY_EVERY):
                with contextlib.suppress(OSError, http.client.HTTPException, BotoCoreError, ClientError):
                    self._abort_old_uploads(first_seen)
                    self._vacuum()

        stop, first_seen = threading.Event(), {}
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        try:
            with mock.patch.dict(os.environ, others | self.environment, clear=True):
                threading.Thread(target=tidy, daemon=True).start()
                yield self
        finally:
            stop.set()

    def _abort_old_uploads(self, first_seen):
        """As a lifecycle rule would, for the parts that a killed client has left."""
        login = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        with contextlib.closing(get_session().create_client("s3", endpoint_url=self.endpoint, **login)) as client:
            for upload in client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", []):
                if time.monotonic() - first_seen.setdefault(upload["UploadId"], time.monotonic()) > ABORT_AFTER:
                    client.abort_multipart_upload(Bucket=BUCKET, Key=upload["Key"], UploadId=upload["UploadId"])

    def _vacuum(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._ports["master.port"], 60)) as master:
            master.request("GET", "/vol/vacuum?garbageThreshold=0.8")
            master.getresponse()

    def new_url(self):
        """A prefix that nothing has used."""
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"

    def client(self, url=f"s3://{BUCKET}"):
        """An obstore store, whatever the environment holds."""
        return S3Store.from_url(
            url,
            config={"endpoint": self.endpoint, "access_key_id": KEY, "secret_access_key": SECRET},
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def start(self):
        options = self._ports | {
            "ip": "127.0.0.1",
            "dir": ".",
            "s3.config": "users.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
            "master.telemetry": "false",
            "master.peers": "none",  # A lone master needs no election.
            "master.volumeSizeLimitMB": 256,
            "volume.max": 400,
        }
        command = [shutil.which("weed"), "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        with (self._folder / "log").open("w") as log:
            # It gets none of our environment, in which it would find other settings and credentials.
            environment = {"HOME": str(self._folder), "TMPDIR": str(self._folder)}
            self.process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        self._wait_until_ready()

    def stop(self):
        """Kill it, as a crash would."""
        if self.process:
            self.process.kill()
            self.process.wait()
            for part in PARTS:  # No option moves these sockets into its folder.
                Path(f"/tmp/seaweedfs-{part}-grpc-{self._ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)

    def _wait_until_ready(self):
        deadline, client = time.monotonic() + 90, self.client()
        while time.monotonic() < deadline and self.process.poll() is None:
            with contextlib.suppress(BaseError, OSError):
                client.put("ready", b"no")  # The first write makes the bucket.
                client.put("ready", b"yes")  # Any other is held until the server has run for 15 s.
                if client.get("ready").bytes() == b"yes":
                    return
            time.sleep(0.1)
        raise RuntimeError(f"the S3 server did not start:\n{(self._folder / 'log').read_text()[-3000:]}")
