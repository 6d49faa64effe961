"""`storage.remote`, on a real S3 server."""

import contextlib
import gzip
import json
import os
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from harness.broker import free_port
from harness.helpers import (
    FEW_STEPS,
    KEEP_ALL,
    as_flags,
    assert_same_state,
    background,
    configured,
    event,
    nextwatch,
    send,
    shown,
    simulated,
    wait_for,
    watch,
)
from harness.link import Link
from harness.threads import on_ranks
from nextwatch import ConfigError, NextwatchError, Recommender, Trainer
from nextwatch.core.hashing import key_of
from nextwatch.simulation import demo
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.forgets import Forgets
from nextwatch.storage.opening import open_model
from nextwatch.storage.remote import bucket, mirror
from nextwatch.storage.remote.manifest import MANIFEST, upload_of
from nextwatch.storage.remote.mirror import Mirror
from nextwatch.stream.screening.tombstones import FORGET

RULES = (*FEW_STEPS, "publish.every=1d")
SPILL = "memory.join=2MB"  # A few thousand events then go to segments.
USERS, ANN = ["u1", "u2", "nobody"], "ann@example.org"


@pytest.fixture(scope="module")
def parts():
    return list(simulated(3000).iter_slices(300))


@pytest.fixture
def url(s3):
    return s3.new_url()


@pytest.fixture
def link(s3, monkeypatch):
    """Clients that are made from now on go through it."""
    monkeypatch.setattr(bucket, "RETRIES", 0)
    with Link(s3) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


def direct(s3, make):
    """A client that does not go through the link."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        return make()


def everything(method, path):
    return True


def trainer_of(url, directory="model", *rules, **more):
    return Trainer(configured(*RULES, f"storage.remote={url}", *rules), directory, **more)


def step(trainer, events):
    trainer.feed(events)
    trainer.publish()


def crash(trainer, link):
    """It stops without a further word to the store."""
    link.cut = everything
    trainer.guard.close()
    link.mend()


def objects(s3, url):
    client = s3.client(url)
    return {one["path"]: bytes(client.get(one["path"]).bytes()) for one in client.list().collect()}


def events_read(trainer):
    return trainer.counts()["events_read"]


def assert_same_answers(reader, trainer):
    assert_frame_equal(reader.recommend(USERS), trainer.recommender().recommend(USERS), rel_tol=1e-4)


def test_a_reader_follows_by_deltas_and_old_objects_are_removed(s3, url, parts):
    s3.client(url).put("files/notes.txt", b"not ours")
    with trainer_of(url) as trainer:
        step(trainer, parts[0])
        served = (reader := Recommender.open(url))._served
        for part in parts[1:]:
            step(trainer, part)
            trainer.checkpoint()
            assert reader.refresh() and reader._served is served and not reader.refresh()
            assert_same_state(served.features.state(), trainer.pipeline.features.state())
        assert_same_answers(reader, trainer)
        assert nextwatch("status", "-m", url, "--json").json["running"]
    found, local = objects(s3, url), list(Path("model").rglob("*.safetensors"))
    copies = {content for key, content in found.items() if key.endswith(".safetensors")}
    assert copies == {path.read_bytes() for path in local} and found["files/notes.txt"] == b"not ours"
    assert len(found) == len(local) + 4  # the manifest, each checkpoint's list of segments, and the notes
    assert not any(b"test-secret" in content for content in [*found.values(), gzip.decompress(found[MANIFEST])])
    status = nextwatch("status", "-m", url, "--json").json
    assert (status["running"], status["events_read"]) == (False, events_read(trainer))
    assert nextwatch("recommend", "u1", "-m", url, "--json") == nextwatch("recommend", "u1", "-m", "model", "--json")


@pytest.mark.parametrize("size", [1, 2])
def test_a_replay_that_loses_its_disk_ends_with_the_same_state_bit_for_bit(url, size, monkeypatch, caplog):
    simulated(12_000).write_parquet("log.parquet")
    rules = "threads=1", "ranks.merge_every=2000", SPILL

    def replay(remote, directory, until=np.inf):
        def rank(team):
            with trainer_of(remote, directory, *rules, team=team) as trainer:
                before = events_read(trainer)
                trainer.replay(["log.parquet"], on_progress=lambda done, total: done < until)
            return before, trainer.train_state.state()

        return on_ranks(size, rank)

    monkeypatch.setattr("nextwatch.training.trainer.CHUNK", 4000)
    whole, _, resumed = replay('""', "whole"), replay(url, "lost", until=8000), replay(url, "new")
    assert any(Path("lost/segments").iterdir()) and "passed over" not in caplog.text
    for (_, first), (before, second) in zip(whole, resumed, strict=True):
        assert 8000 <= before < 12_000
        assert_same_state(first, second)
    users = [f"u{n}" for n in range(20)]
    assert list(map(Recommender.open(url).history, users)) == list(map(Recommender.open("whole").history, users))


def test_a_second_trainer_is_refused_even_with_a_copy_of_the_directory(url, parts):
    with trainer_of(url, "first", "storage.lease=2s") as first:
        step(first, parts[0])
        first.checkpoint()
        shutil.copytree("first", "copy")
        for directory in ("empty", "copy"):
            with pytest.raises(NextwatchError, match=r"another trainer is using s3://.*first"):
                trainer_of(url, directory)
        step(first, parts[1])
        assert_same_answers(Recommender.open(url), first)


def test_of_trainers_that_start_at_once_one_gets_the_lease(url):
    mirrors, barrier = [Mirror(url, ModelDirectory(f"model{n}"), 2) for n in range(6)], threading.Barrier(6)

    def start(n):
        Path(f"model{n}").mkdir()
        barrier.wait()
        mirrors[n].open()

    with ThreadPoolExecutor(6) as pool:
        errors = [future.exception() for future in [pool.submit(start, n) for n in range(6)]]
    for one in mirrors:
        one.close()
    assert Counter("another trainer" in str(error) if error else None for error in errors) == {None: 1, True: 5}


def test_a_trainer_that_wakes_cannot_overwrite_its_successor(s3, url, link, parts):
    first = trainer_of(url, "first", "storage.lease=1s")
    step(first, parts[0])
    first.checkpoint()
    link.delay = lambda *request: 25  # Its requests are held, and arrive after those of its successor.
    first.feed(parts[1])
    first.publish(wait=False, whole=True)
    first.checkpoint(wait=False)
    with direct(s3, lambda: trainer_of(url, "second")) as second:
        assert events_read(second) == len(parts[0])
        for part in parts[1:4]:
            step(second, part)
    before = objects(s3, url)
    link.mend()
    with pytest.raises(NextwatchError, match=r"the trainer at .*second has taken over"), first:
        wait_for(lambda: first.feed([watch(0)]), 20)
    assert before.items() <= objects(s3, url).items()
    with trainer_of(url, "first") as again:  # What it learned alone is given up.
        assert_same_state(again.train_state.state(), second.train_state.state())
    uploads = set(map(upload_of, objects(s3, url)))
    assert uploads == {None, *open_model(url).manifest.uploads()}


def test_training_and_serving_go_on_while_the_store_is_away_or_slow(url, link, parts, monkeypatch):
    monkeypatch.setattr(bucket, "SLOW_AFTER", 0.2)
    with trainer_of(url) as trainer:
        step(trainer, parts[0])
        reader = Recommender.open(url)
        for fault, message, some in (("cut", "cannot use", parts[1:7]), ("delay", "slow", parts[7:])):
            setattr(link, fault, lambda *request: 25)
            version = reader.version
            for part in some:  # Meanwhile the directory drops deltas that the bucket never got.
                trainer.feed(part)
                trainer.publish(wait=False, whole=True)
            trainer.checkpoint()
            wait_for(lambda message=message: message in trainer.status()["alerts"].get("remote", ""), 20)
            with ThreadPoolExecutor(1) as pool:
                refreshing = pool.submit(reader.refresh)
                assert len(reader.recommend(["u1"])) == 10 and reader.version == version
                assert not refreshing.done() if fault == "delay" else "cannot use" in str(refreshing.exception())
                link.mend()
            wait_for(lambda: (reader.refresh(), reader.version == trainer.publisher.version)[1], 20)
            wait_for(lambda: not trainer.status()["alerts"], 20)
            assert_same_answers(reader, trainer)


def test_a_trainer_restarts_while_the_store_is_away_unless_its_disk_is_empty(url, link, parts, monkeypatch):
    with trainer_of(url) as trainer:
        step(trainer, parts[0])
    link.cut = everything
    with pytest.raises(NextwatchError, match="cannot use s3://"):
        trainer_of(url, "empty")
    trainer = trainer_of(url, "model", "storage.lease=1s")
    step(trainer, parts[1])
    assert "remote" in trainer.status()["alerts"]
    with pytest.raises(NextwatchError, match="the next run there uploads it"):
        trainer.close()
    link.delay = lambda *request: 25
    monkeypatch.setattr(mirror, "SLOW_AFTER", 0.2), monkeypatch.setattr(bucket, "SLOW_AFTER", 0.2)
    with trainer_of(url) as trainer:
        assert "slow" in trainer.status()["alerts"]["remote"]
        link.mend()
    assert_same_answers(Recommender.open(url), trainer)
    assert nextwatch("status", "-m", url, "--json").json["events_read"] == len(parts[0]) + len(parts[1])


def test_a_trainer_that_began_without_the_store_stops_if_another_has_written_since(url, link, parts):
    for directory, part in zip(("first", "second"), parts, strict=False):
        with trainer_of(url, directory) as trainer:
            step(trainer, part)
    link.cut = everything
    with pytest.raises(NextwatchError, match="another trainer has written"), trainer_of(url, "first") as stale:
        link.mend()
        wait_for(lambda: stale.feed([watch(0)]), 20)
    assert_same_answers(Recommender.open(url), trainer)


@pytest.mark.parametrize("failure", [None, 409])
def test_a_write_that_was_made_but_not_confirmed_does_no_harm(url, link, parts, failure, monkeypatch):
    monkeypatch.setattr(bucket, "RETRIES", 3)
    writes = Counter()

    def answer(method, path, status):
        writes[path] += method == "PUT" and path.endswith(MANIFEST) and status == 200
        return failure if method == "PUT" and status == 200 and writes[path] % 3 == 1 else status

    link.answer = answer
    with trainer_of(url) as trainer:
        for part in parts[:3]:
            step(trainer, part)
    assert max(writes.values()) > 6
    assert_same_answers(Recommender.open(url), trainer)


@pytest.mark.parametrize("missing_at_first", [False, True])
def test_a_late_write_of_its_own_last_run_does_not_stop_a_trainer(s3, url, link, parts, missing_at_first):
    with trainer_of(url) as first:
        first.feed(parts[0])
    store, manifest = s3.client(url), bucket.Bucket(url).read_manifest()
    manifest.lease.renewals += 1
    late = [manifest.encode()]
    if missing_at_first:
        store.delete(MANIFEST)

    def write_before_it(method, path):
        if method == "PUT" and late:
            store.put(MANIFEST, late.pop())
        return 0

    link.delay = write_before_it
    with trainer_of(url) as second:
        second.feed(parts[1])
    with trainer_of(url, "elsewhere") as third:
        assert not late and events_read(third) == len(parts[0]) + len(parts[1])


def test_rollback_works_through_the_bucket_and_outlasts_the_disk(url, link, parts):
    def weights(model):
        return model.towers.network.flat.tolist()

    with trainer_of(url) as good:
        good.feed(parts[0])
    with trainer_of(url, "model", "storage.lease=1s") as trainer:
        for part in parts[1:4]:
            trainer.feed(part)
        trainer.publish()
        reader, version = Recommender.open(url), good.publisher.version
        assert version in [kept["version"] for kept in nextwatch("rollback", "-m", url, "--list", "--json").json]
        assert nextwatch("rollback", "-m", url, "--to", version, "--json").json["pinned"] == version
        assert reader.refresh() and weights(reader._served.model) == weights(good.model) != weights(trainer.model)
        wait_for(lambda: trainer.directory.pin.get() == version, 20)
        nextwatch("rollback", "-m", "model", "--release")
        wait_for(lambda: reader.refresh() and reader.pinned is None, 20)
    assert nextwatch("rollback", "-m", url, "--to", version, "--trainer", "--release", "--json").json["pinned"] is None
    link.cut = lambda method, path: method != "GET" and "checkpoints" in path
    lost = trainer_of(url, "lost", "storage.lease=1s")
    lost.publish()
    crash(lost, link)  # It has gone back, but the bucket has no checkpoint of that.
    with trainer_of(url, "new") as trainer:
        assert weights(trainer.model) == weights(lost.model) == weights(good.model)
    assert open_model(url).rewind.get() is None


def test_a_forget_reaches_servers_at_once_and_is_erased_from_the_bucket(s3, url, link, parts):
    def traces():
        found = objects(s3, url).items()
        return [key for key, content in found if ANN.encode() in content or np.int64(key_of(ANN)).tobytes() in content]

    trainer = trainer_of(url, "lost", "storage.lease=1s", SPILL, KEEP_ALL)
    trainer.feed([shown(0, ANN, "private", watched=True)])
    step(trainer, [shown(n // 5, f"u{n % 50}", f"v{n}") for n in range(6000)])
    trainer.checkpoint()
    now = {"ts": trainer.pipeline.clock.now // 1000}
    reader = Recommender.open(url)
    assert reader.history(ANN) == ["private"] and any(key.endswith(".arrow") for key in traces())
    link.cut = lambda method, path: method != "GET" and "files" in path and "forgets" not in path
    trainer.feed([event("user", 0, ANN, None, forget=True) | now])
    wait_for(lambda: (reader.refresh(), not reader.history(ANN))[1], 20)
    with pytest.raises(NextwatchError, match="cannot use"):
        trainer.close()  # Its directory is clean now, but the bucket's files are still from before.
    link.mend()
    assert not Recommender.open(url).history(ANN)
    with trainer_of(url, "new", SPILL, KEEP_ALL) as trainer:
        assert not trainer.recommender().history(ANN)
    assert not traces()


@pytest.mark.parametrize("need", ["flush", "forget", "new lineage"])
def test_a_large_file_is_uploaded_gently_until_it_is_needed(url, monkeypatch, need):
    monkeypatch.setattr(bucket, "GENTLE_RATE", 1)
    directory, large = ModelDirectory("model"), {"array": np.zeros(2**21)}
    directory.path.mkdir()
    with contextlib.closing(copy := Mirror(url, directory, 20)):
        copy.open()
        directory.published.put({}, large, 1)
        wait_for(lambda: bucket.Bucket(url).read_manifest().newest("published") == 1)
        directory.deltas.put({}, {"array": np.zeros(1)}, 2)
        directory.published.put({}, large, 2)
        time.sleep(1.5)
        manifest = bucket.Bucket(url).read_manifest()
        assert (manifest.newest("published"), manifest.newest("deltas")) == (1, 2)
        if need == "flush":
            copy.flush("published")
        elif need == "forget":
            Forgets(np.zeros(1, FORGET), 1).write(directory.forgets)
        else:
            directory.published.put({}, large, 3)
        wait_for(lambda: bucket.Bucket(url).read_manifest().newest("published") >= 2, 30)


def test_segments_are_uploaded_once_and_a_checkpoint_counts_only_with_them(s3, url, link, monkeypatch):
    monkeypatch.setattr(bucket, "PART", 5 * 2**20)
    contents = {f"{n}.arrow": os.urandom(size) for n, size in enumerate([10, 11 * 2**20, 10, 10])}

    def run(path, names):
        (directory := ModelDirectory(path)).segments.mkdir(parents=True)
        (copy := Mirror(url, directory, 1)).open()
        found = {file.name: file.read_bytes() for file in directory.segments.iterdir()}
        try:
            for name in names:
                (directory.segments / name).write_bytes(contents[name])
            directory.checkpoints.put({"segments": names}, {"array": np.zeros(1)})
            copy.finish()
        finally:
            copy.close()
        return found

    run("a", ["0.arrow", "1.arrow"])
    link.cut = lambda method, path: path.endswith("3.arrow")
    with pytest.raises(NextwatchError, match="cannot use"):
        run("b", ["1.arrow", "3.arrow"])
    link.mend()
    assert run("c", ["1.arrow", "2.arrow"]) == {name: contents[name] for name in ("0.arrow", "1.arrow")}
    run("d", ["1.arrow", "2.arrow"])
    assert sorted(key[-7:] for key in objects(s3, url) if key.endswith(".arrow")) == ["1.arrow", "2.arrow"]
    assert sum(method == "PUT" and "1.arrow" in path for method, path in link.requests) == 3  # its parts


@pytest.mark.parametrize("damage", [lambda client, key: client.delete(key), lambda client, key: client.put(key, b"?")])
def test_a_damaged_object_is_passed_over_for_the_one_before(s3, url, parts, damage):
    with trainer_of(url, "lost") as trainer:
        step(trainer, parts[0])
        trainer.checkpoint()
        trainer.feed(parts[1])
    manifest = open_model(url).manifest
    for kind in ("checkpoints", "published"):
        damage(s3.client(url), manifest.snapshots[kind][manifest.newest(kind)].key(kind, manifest.newest(kind), 0))
    assert_same_answers(Recommender.open(url), trainer)
    with trainer_of(url, "new") as trainer:
        assert events_read(trainer) == len(parts[0])


def test_a_model_is_never_given_up_for_another(s3, url, parts):
    def train(remote, directory, part):
        with trainer_of(remote, directory) as trainer:
            trainer.feed(part)

    train('""', "first", parts[0])
    train(url, "first", parts[1])  # A model that was trained without the bucket is uploaded.
    train(url, "second", parts[2])
    train('""', "first", parts[2])
    train(s3.new_url(), "other", parts[0])
    before = objects(s3, url)
    for directory in ("first", "other"):
        with pytest.raises(ConfigError, match="holds another model"):
            trainer_of(url, directory)
    assert objects(s3, url) == before
    assert nextwatch("status", "-m", url, "--json").json["events_read"] == sum(map(len, parts[:3]))


def test_versions_that_a_power_cut_took_are_published_anew(url, link, parts):
    trainer = trainer_of(url)
    for part in parts[:3]:
        step(trainer, part[:10])
    trainer.checkpoint()
    crash(trainer, link)
    reader = Recommender.open(url)
    shutil.rmtree("model/published")
    with trainer_of(url) as trainer:
        for part in parts[3:5]:
            step(trainer, part)
            reader.refresh()
            assert_same_answers(reader, trainer)


def test_what_is_wrong_is_named(s3, url, link, monkeypatch):
    def refusal(*arguments):
        result = nextwatch(*arguments)
        assert result.status and "secret" not in result.err
        return result.err

    assert "holds no model" in refusal("status", "-m", url)
    assert "holds no model" in refusal("rollback", "-m", url)
    assert "holds no published model" in refusal("recommend", "u1", "-m", url)
    assert "NoSuchBucket" in refusal("status", "-m", "s3://absent/model")
    assert "without credentials" in refusal("status", "-m", "s3://key:secret@test/model")
    assert "storage.remote" in refusal("replay", "log.csv", "-m", url)
    assert "write s3://" in refusal("replay", "log.csv", "-m", "model", "--set", "storage.remote=/mnt/models")
    link.answer = lambda method, path, status: 200 if status == 412 else status
    assert "ignores conditional writes" in refusal("replay", "log.csv", "-m", "model", f"--set=storage.remote={url}")
    s3.client(url).put(MANIFEST, gzip.compress(b'{"format": 99}'))
    assert "upgrade" in refusal("status", "-m", url)
    s3.client(url).put(MANIFEST, b"junk")
    assert "is damaged" in refusal("status", "-m", url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    assert "SignatureDoesNotMatch" in refusal("status", "-m", url)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "nextwatch[cloud]" in refusal("status", "-m", url)


def test_credentials_come_from_a_profile_too(s3, url, monkeypatch):
    key, secret = (s3.environment[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
    Path("credentials").write_text(f"[site]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "credentials"), monkeypatch.setenv("AWS_PROFILE", "site")
    assert "holds no model" in nextwatch("status", "-m", url).err


def test_the_demo_leaves_the_bucket_alone(s3, url, monkeypatch):
    monkeypatch.setattr(demo, "EVENTS", 1000)
    assert next(demo.run(configured(*RULES, f"storage.remote={url}"))) and not objects(s3, url)


def test_a_daemon_and_a_server_share_only_the_bucket(broker, new_topic, url, link):
    def ask(path):
        try:
            with urlopen(f"http://127.0.0.1:{port}{path}") as answer:
                return json.load(answer)
        except OSError:
            return {}

    def watched(item):
        send(broker, topic, [watch(0, ANN, item) | {"ts": round(1000 * time.time())}])

    def reported():
        return nextwatch("status", "-m", "model", "--json").json

    topic, port = new_topic(), free_port()
    flags = "--brokers", broker.address, "--topic", topic, *as_flags(*FEW_STEPS, "metrics.port=0")
    with (
        background("run", "-m", "model", *flags, "--set", f"storage.remote={url}") as daemon,
        background("serve", "-m", url, "--port", port) as server,
    ):
        watched("first")
        wait_for(lambda: ask(f"/history?user_id={ANN}").get("items") == ["first"])
        time.sleep(5)
        link.requests.clear()
        time.sleep(5)
        methods = Counter(method for method, _ in link.requests)
        assert methods["GET"] <= 20 and methods.total() - methods["GET"] <= 8, link.requests
        link.cut = everything
        watched("second")
        wait_for(lambda: ask("/healthz") == {"healthy": True, "following": False})
        wait_for(lambda: "remote" in reported()["alerts"] and reported()["events_read"] == 2)
        with urlopen(f"{reported()['metrics']}/metrics") as metrics:
            assert b'nextwatch_alert{name="remote"} 1' in metrics.read()
        assert ask(f"/history?user_id={ANN}")["items"] == ["first"]
        link.mend()
        wait_for(lambda: len(ask(f"/history?user_id={ANN}")["items"]) == 2 and ask("/status")["trainer"]["running"])
        link.delay = lambda *request: 120
        wait_for(lambda: "slow" in (ask("/status")["trouble"] or ""), 20)
        for process in (daemon, server):
            process.send_signal(signal.SIGTERM)
        assert (daemon.wait(20), server.wait(20)) == (0, 0)
