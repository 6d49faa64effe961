"""Logs in a real S3 server, behind a proxy that counts what is downloaded and can cut it off."""

import contextlib
import gzip
import json
import socket
import socketserver
import threading
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import FEW_STEPS, START, as_flags, assert_same_state, configured, copied, nextwatch, simulated
from nextwatch import Trainer
from nextwatch.core.buckets import BucketError
from nextwatch.core.errors import ConfigError, InputError
from nextwatch.export import write_frames
from nextwatch.stream.sources.files import logs
from nextwatch.stream.sources.files.finding import expand
from nextwatch.stream.sources.files.replay import Replay, find_logs


class Proxy(socketserver.ThreadingTCPServer):
    """`received` counts the server's bytes. Each time that it passes one of `cuts`, that connection is dropped."""

    daemon_threads, request_queue_size = True, 64

    def __init__(self, port):
        self.port, self.received, self.cuts, self.requests, self.lock = port, 0, [], [], threading.Lock()
        super().__init__(("127.0.0.1", 0), None)

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self.port)) as server, contextlib.suppress(OSError):
            threading.Thread(target=self._forward, args=(client, server), daemon=True).start()
            while data := server.recv(4096):
                with self.lock:
                    self.received += len(data)
                    if self.cuts and self.received > self.cuts[0]:
                        del self.cuts[0]
                        return
                client.sendall(data)

    def _forward(self, client, server):
        with contextlib.suppress(OSError):
            while data := client.recv(65536):
                self.requests.append(data.partition(b"\r\n")[0].decode())
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def downloads(self):
        """The names of the objects that have been asked for since the last call."""
        requests, self.requests = self.requests, []
        return sorted(x.split()[1].rpartition("/")[2] for x in requests if x.startswith("GET") and "?" not in x)


@pytest.fixture
def proxy(s3, monkeypatch):
    with Proxy(s3.port) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{running.server_address[1]}")
        yield running
        running.shutdown()


def uploaded(s3, folder="logs"):
    client = s3.client(url := s3.new_url())
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        client.put(str(path), path.read_bytes())
    return url


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


def lines(start, stop):
    return "".join(
        json.dumps({"ts": START + n, "user_id": "u", "item_id": n}) + "\n" for n in range(start, stop)
    ).encode()


def items(*names, progress=None):
    config = configured()
    with Replay(config, find_logs(config, names), progress) as replay:
        return [int(item) for chunk in replay for item in chunk["item_id"]]


def trained(*names):
    with Trainer(configured(*FEW_STEPS), f"model-{len(list(Path().glob('model-*')))}") as trainer:
        trainer.replay(names)
        return trainer.counts(), copied(trainer.train_state.state())


def test_a_replay_from_a_bucket_equals_the_local_one_also_when_connections_drop(s3, proxy, monkeypatch):
    monkeypatch.setattr(logs, "PART", 40_000)  # Some objects then come in several parts.
    names = ["a.parquet", "scene=up next/b #1+%20é?.jsonl", "c.csv.gz", "deep/er/d.jsonl", "e.parquet"]
    events = simulated(4000)
    for name, part in zip(names, events.iter_slices(800), strict=True):
        Path("logs", name).parent.mkdir(parents=True, exist_ok=True)
        write_frames([part.drop("scene", strict=False)], Path("logs", name))
    Path("logs/e.parquet").rename("logs/export")
    saved("logs/_temporary/0.jsonl", lines(0, 9))
    url, size = uploaded(s3), sum(path.stat().st_size for path in Path("logs").rglob("*") if path.is_file())
    counts, state = trained("logs")
    assert counts["events_read"] == 4000
    for cuts in ([], range(size // 10, size, size // 10)):
        proxy.received, proxy.cuts = 0, list(cuts)
        remote_counts, remote_state = trained(f"{url}/logs/")
        assert remote_counts == counts and proxy.cuts == []
        assert_same_state(remote_state, state)
        assert size < proxy.received < (2 if cuts else 1.2) * size


def test_a_listing_that_is_cut_off_loses_no_object(s3, proxy):
    client = s3.client(url := s3.new_url())
    for n in range(60):
        client.put(f"{n}.log", lines(n, n + 1))
    for pattern in (url, f"{url}/*.log"):
        for cut in (2000, 23_000):
            proxy.received, proxy.cuts = 0, [cut]
            assert items(pattern) == list(range(60)) and proxy.cuts == []


def test_what_a_model_has_had_is_not_downloaded_again(s3, proxy):
    for name, content in {
        "a.log": lines(0, 3),
        "b.log": lines(3, 5),
        "copy.log.gz": gzip.compress(lines(0, 3)),
    }.items():
        saved(f"logs/{name}", content)
    url = uploaded(s3)

    def replay(*names):
        return nextwatch("replay", *names, "-m", "model", "--json", *as_flags(*FEW_STEPS)).json["events_read"]

    assert replay("logs/b.log") == 2
    assert (replay(f"{url}/logs"), proxy.downloads()) == (3, ["a.log", "b.log", "copy.log.gz"])
    assert (replay(f"{url}/logs"), proxy.downloads()) == (0, [])
    s3.client(url).put("logs/b.log", lines(3, 9))
    s3.client(url).put("logs/a.log", lines(0, 3).replace(b'"u"', b'"v"'))  # of the same size as before
    assert (replay(f"{url}/logs"), proxy.downloads()) == (4 + 3, ["a.log", "b.log"])


def test_a_stopped_replay_goes_on_from_where_it_was(s3):
    s3.client(url := s3.new_url()).put("a.log", lines(0, 9))
    config, progress = configured(), {}
    with Replay(config, find_logs(config, [url]), progress, chunk=4) as replay:
        next(iter(replay))
    assert items(url, progress=progress) == [4, 5, 6, 7, 8]


def test_names_and_globs_find_in_a_bucket_what_they_find_on_a_disk(s3):
    for name in (
        "x.log",
        "a/x.log",
        "a/.y.log",
        "a/b/y.log",
        "a/b/c/z.log",
        "a-b/1",
        "a/notes.md",
        "_e/x.log",
        "[x].log",
    ):
        saved(f"logs/{name}", lines(0, 1))
    url = uploaded(s3)
    s3.client(url).put("logs/a_$folder$", b"")
    for pattern in ["", "/a", "/a/", "/x.log", "/[x].log", "/*", "/*/*.log", "/**/*.log", "/a/**/[xy].log", "/a*/b"]:
        found = [str(path).removeprefix(f"{url}/") for path in expand(f"{url}/logs{pattern}")]
        assert found == list(map(str, expand(f"logs{pattern}"))), pattern
    for pattern in ("/log", "/logs/*.csv", "/none/*"):
        with pytest.raises(InputError, match=f"{url}.*no such file"):
            expand(url + pattern)


def test_an_object_that_changes_after_it_was_listed_is_not_read(s3):
    s3.client(url := s3.new_url()).put("a.log", lines(0, 3))
    files = find_logs(config := configured(), [url])
    s3.client(url).put("a.log", lines(3, 9))
    with pytest.raises(BucketError, match=r"a\.log was changed"), Replay(config, files):
        pass


def test_a_table_in_a_bucket_is_refused(s3):
    saved("logs/_delta_log/00000000000000000000.json", b"{}")
    saved("logs/day=1/part-0.parquet", b"PAR1")
    url = uploaded(s3)
    for pattern in ("", "/logs/day=1", "/logs/*/*.parquet"):
        with pytest.raises(InputError, match=f"{url}/logs is a Delta Lake table"):
            expand(url + pattern)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_preview_downloads_only_the_start_of_an_object(s3, proxy, suffix, monkeypatch):
    monkeypatch.setattr("nextwatch.stream.formats.decoder.BLOCK", 10_000)
    rows = pl.select(ts=START + pl.int_range(800_000 if suffix == "parquet" else 150_000), user_id=1)
    rows = rows.with_columns(item_id=pl.col("ts").hash())
    Path("logs").mkdir()
    write_frames(rows.iter_slices(131072), path := Path(f"logs/a.{suffix}"))
    [preview] = nextwatch("preview", uploaded(s3), "-n", 1, "--json").json
    assert preview["events"][0]["event"]["item_id"] == str(rows["item_id"][0])
    assert proxy.received < path.stat().st_size / 2


def test_a_refused_login_is_explained_without_the_secret(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    result = nextwatch("samples", s3.new_url(), "-o", "out.parquet")
    assert result.status == 1 and "SignatureDoesNotMatch" in result.err and "not-the-secret" not in result.err


@pytest.mark.parametrize("url", ["s3://key:hush@bucket/logs", "hdfs://user:hush@host/logs"])
def test_a_url_that_cannot_be_used_is_not_repeated(url):
    with pytest.raises(ConfigError, match="s3://") as caught:
        expand(url)
    assert "hush" not in str(caught.value)


def test_samples_from_a_bucket_may_replace_a_file(s3):
    saved("logs/a.log", lines(0, 3).replace(b"}", b', "watched": true}'))
    results = []
    for name in ("logs", uploaded(s3)):
        assert nextwatch("samples", name, "-o", "out.parquet", "--json").json["samples"] == 3
        results.append(pl.read_parquet("out.parquet"))
    assert_frame_equal(*results)
