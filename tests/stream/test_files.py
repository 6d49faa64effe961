"""Finding log files, reading them, and knowing which of their lines a model has had."""

import bz2
import dataclasses
import errno
import glob
import gzip
import hashlib
import io
import json
import lzma
import os
import random
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import fastavro
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.parquet
import pytest

from harness.helpers import START, configured, nextwatch, send
from nextwatch.core.errors import InputError
from nextwatch.export import write_frames
from nextwatch.stream.schema import ACCEPTED, TYPES
from nextwatch.stream.sources.files.finding import expand
from nextwatch.stream.sources.files.progress import FileProgress
from nextwatch.stream.sources.files.replay import Replay, find_logs
from nextwatch.stream.sources.ordering import Sorter

HEADER = "ts,user_id,item_id\n"


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def line(n, ts=None, **more):
    return json.dumps({"ts": START + (n if ts is None else ts), "user_id": "u", "item_id": f"v{n}"} | more) + "\n"


def lines(start, stop):
    return "".join(map(line, range(start, stop)))


def names(start, stop):
    return [f"v{n}" for n in range(start, stop)]


def read(*logs, progress=None, chunks=None, settings=()):
    """The events that a replay gives, in chunks of three, if it is stopped after so many `chunks`."""
    config, events = configured(*settings), []
    with Replay(config, find_logs(config, logs), progress, chunk=3) as replay:
        for number, chunk in enumerate(replay, 1):
            events += chunk.to_dicts()
            if number == chunks:
                break
        else:
            assert len(events) == replay.total
    for key, record in (progress or {}).items():  # as a checkpoint stores it
        progress[key] = FileProgress(**json.loads(json.dumps(dataclasses.asdict(record))))
    return events


def items(*logs, **options):
    return [event["item_id"] for event in read(*logs, **options) if event["_fate"] == ACCEPTED]


def kinds(*logs, **options):
    return [(TYPES[event["type"]], event.get("scene")) for event in read(*logs, **options)]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv", "tsv.gz"])
def test_folder_names_give_columns_however_the_file_is_named(suffix, monkeypatch):
    folders = ["type=impression/Scene=up%2Fnext%20%C3%A9/10", "type=watch/Scene=__HIVE_DEFAULT_PARTITION__/10"]
    for folder in folders:  # The two files are equal byte for byte.
        Path("logs", folder).mkdir(parents=True)
        write_frames([pl.DataFrame([json.loads(line(0))])], Path("logs", folder, f"part.{suffix}"))
    expected = [("impression", "up/next é"), ("watch", None)]
    assert kinds("logs") == kinds("logs/*/*/*/part.*") == expected
    progress = {}
    assert [kinds(f"logs/{folder}/part.{suffix}", progress=progress)[0] for folder in folders] == expected
    assert kinds("logs", progress=progress) == []
    Path("latest").symlink_to(Path("logs", folders[0]))
    assert kinds("latest") == expected[:1]
    monkeypatch.chdir(Path("logs", folders[0]))
    assert kinds(".") == expected[:1]


def test_a_folders_column_serves_maps_and_gives_way_to_a_rows_own_value():
    saved("logs/_shown=1/type=impression/a.jsonl", line(0) + line(1, type="watch"))
    assert kinds("logs", settings=['map.scene="_shown"']) == [("impression", "1"), ("watch", "1")]


def test_rotated_and_numbered_files_are_read_and_others_are_named(caplog):
    logs = ["events.log", "events.log.1", "events.jsonl-20260314", "events.log.2026-03-14_10", "part-00000", "events.3"]
    for n, name in enumerate(logs):
        saved(f"logs/{name}", line(n))
    saved("logs/events.log.2.gz", gzip.compress(line(6).encode()))
    saved("logs/events.json-20260313.bz2", bz2.compress(line(7).encode()))
    pl.DataFrame([json.loads(line(8))]).write_parquet("logs/000000_0")
    Path("logs/linked").symlink_to(Path(saved("elsewhere/a.log", line(9))).parent.absolute())
    Path("logs/circle").symlink_to(".")
    others, bookkeeping = (
        ["SHA256SUMS", "notes.md", "events.log.bak", "_old.log"],
        ["_SUCCESS", ".a.crc", "_temporary/1.log"],
    )
    for name in others + bookkeeping:
        saved(f"logs/{name}", line(99))
    assert items("logs") == names(0, 10)
    assert [name for name in others + bookkeeping if name in caplog.text] == others
    saved("logs/events.log.3.xz", lzma.compress(line(10).encode()))
    with pytest.raises(InputError, match=r"events\.log\.3\.xz.*unpack"):
        read("logs")


def avro(*numbers, codec="null"):
    fields = [
        {"name": name, "type": kind} for name, kind in [("ts", "long"), ("user_id", "string"), ("item_id", "string")]
    ]
    records = [json.loads(line(n)) for n in numbers]
    fastavro.writer(file := io.BytesIO(), {"type": "record", "name": "Watch", "fields": fields}, records, codec)
    return file.getvalue()


def parquet(*numbers):
    pl.DataFrame([json.loads(line(n)) for n in numbers]).write_parquet(file := io.BytesIO())
    return file.getvalue()


def test_parquet_and_avro_are_known_by_their_first_bytes():
    logs = {
        "export": parquet(0),
        "part-a.c000": parquet(1),
        "a.avro": avro(2, 3, codec="deflate"),
        "FlumeData": avro(4),
    }
    logs |= {"b.avro.gz": gzip.compress(avro(5)), "misnamed.json": parquet(6)}
    for name, content in (logs | {"export.tmp": parquet(9), "_metadata": parquet(9), "README": line(9)}).items():
        saved(f"logs/{name}", content)
    os.mkfifo("logs/pipe")
    assert items("logs", progress=(progress := {})) == names(0, 7)
    assert items("logs", progress=progress) == []
    with pytest.raises(InputError, match=r"cut\.avro"):
        read(saved("cut.avro", avro(0, 1)[:-20]))


@pytest.mark.parametrize(
    ("kind", "bookkeeping"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json"),
        ("Iceberg", "metadata/00001-5a1c.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
@pytest.mark.parametrize("file", ["part-0.parquet", "20260314_101500_00001_abcde_5a1c"])
def test_the_files_of_a_lakehouse_table_are_refused_however_they_are_named(kind, bookkeeping, file):
    name = saved(f"lake/views/data/day=1/{file}", parquet(0))
    saved("lake/views/metadata/notes.md", "")
    assert items("lake") == ["v0"]
    saved(f"lake/views/{bookkeeping}", "{}")
    Path("link").symlink_to("lake/views/data")
    for pattern in ("lake", "lake/views", f"lake/**/{file}", name, "link"):
        with pytest.raises(InputError, match=f"lake/views is an? {kind} table"):
            read(pattern)
    with pytest.raises(InputError, match=kind):
        read(saved("a.log", line(0)), settings=["sources.videos={files = 'lake', catalogue = true}"])


@pytest.mark.parametrize("pattern", ["*/*.log", "**/*.log", "a/**/[xy].log", "?/.*", "*/b/../x.log", "{cwd}/*/*/*.log"])
def test_a_glob_means_what_it_means_to_python(pattern):
    for name in ("x.log", "a/x.log", "a/.y.log", "a/b/y.log", "a/b/c/z.log", ".d/x.log", "_e/x.log"):
        saved(name, "")
    pattern = pattern.format(cwd=Path.cwd())
    assert expand(pattern) == sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


@pytest.mark.parametrize("pattern", ["logs", "logs/*/*.log", "logs/**/*.log"])
def test_a_folder_that_cannot_be_listed_is_an_error(pattern, monkeypatch):
    def failing(real):
        def listing(path):
            if Path(path).name == "b":
                raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
            return real(path)

        return listing

    saved("logs/a/1.log", line(0))
    saved("logs/b/1.log", line(1))
    with monkeypatch.context() as patched:  # Permissions would not stop root.
        patched.setattr(os, "scandir", failing(os.scandir))
        patched.setattr(os, "listdir", failing(os.listdir))
        with pytest.raises(InputError, match="logs/b: Input/output error"):
            read(pattern)
        with pytest.raises(InputError, match="logs/b: Input/output error"):
            read("logs/a", settings=[f'sources.all.files="{pattern}"'])


def test_a_link_to_a_log_that_is_gone_is_an_error():
    saved("logs/1.log", line(0))
    Path("logs/2.log").symlink_to("unmounted/2.log")
    with pytest.raises(InputError, match=r"2\.log: No such file"):
        read("logs")


def test_far_dates_in_int96_do_not_wrap_round():
    times = [datetime(2026, 1, 1), datetime(2610, 1, 1)]  # The second would wrap round to 2025.
    table = pa.table({"ts": times, "user_id": ["u"] * 2, "item_id": ["a", "b"], "published_at": times[::-1]})
    pyarrow.parquet.write_table(table, "log.parquet", use_deprecated_int96_timestamps=True)
    sound, far = read("log.parquet")
    assert (sound["ts"], sound["published_at"]) == (START * 10**6, 20_196_432_000 * 10**6)
    assert "ahead of this machine's clock" in far["_problem"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_last_line_is_read_again_only_if_it_has_become_longer(newline, encoding):
    text, progress = f"{HEADER}{START},u,first\n{START},u,second\n{START},u,third\n".replace("\n", newline), {}
    states = [text.index("cond"), text.index("cond") + 4, text.index("cond") + 5, len(text)]
    options = {"progress": progress, "settings": [f"input.encoding={encoding}"]}
    found = [items(saved("log.csv", text[:size].encode(encoding)), **options) for size in states]
    assert found == [["first", "se"], ["second"], [], ["third"]]


@pytest.mark.parametrize("seed", range(12))
def test_each_line_is_had_once_however_a_log_grows_and_rotates_and_replays_are_stopped(seed):
    dice, progress, had, written, rotations = random.Random(seed), {}, [], 0, 0
    text = "".join(line(n, ts=n + dice.randrange(20)) for n in range(100))
    log, options = Path(saved("logs/events.log", "")), {"progress": progress}
    while written < len(text):
        rotate, size = dice.random() < 0.3, min(max(written + dice.randrange(1200), 100), len(text))
        size = text.find("\n", size) + 1 or size if rotate or dice.random() < 0.3 else size
        log.write_text(log.read_text() + text[written:size])
        written = size
        if rotate:
            rotations += 1
            log.rename(f"{log}.{rotations}")
            log.touch()
        for old in sorted(log.parent.glob("*[0-9]")):
            if dice.random() < 0.4:
                saved(f"{old}.gz", gzip.compress(old.read_bytes()))
                old.unlink()
        had += items("logs", chunks=dice.choice([None, 1, 2, 3]), **options)
    assert sorted(had + items("logs", **options)) == sorted(names(0, 100))
    assert read("logs", progress=progress) == []


def test_half_a_line_does_not_make_a_replay_fail():
    progress = {}
    found = [items(saved("a.log", text), progress=progress) for text in (line(0), lines(0, 2)[:-9], lines(0, 2))]
    assert found == [["v0"], [], ["v1"]]


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_half_written_row_of_a_table_is_learned_only_once_it_is_whole(quote):
    rows = [f"{START + n},{quote}u{quote},v{n}0,60" for n in range(3)]
    text, progress = "\n".join(["ts,user_id,item_id,watch_seconds", *rows]), {}
    found = [items(saved("a.csv", text[:end]), progress=progress) for end in (-len(rows[2]), -len("0,60"), None)]
    assert found == [["v00", "v10"], [], ["v20"]]


def test_a_compressed_log_may_grow_and_be_unpacked():
    progress = {}
    assert items(saved("a.log.gz", gzip.compress(lines(0, 5).encode())), progress=progress) == names(0, 5)
    assert items(saved("a.log.gz", gzip.compress(lines(0, 8).encode())), progress=progress) == names(5, 8)
    assert items(saved("b.log", lines(0, 9)), progress=progress) == names(8, 9)
    assert items("a.log.gz", saved("a.log", lines(0, 8))) == names(0, 8)


def test_what_is_appended_while_a_log_is_read_is_left_for_the_next_replay():
    config = configured()
    [(_, file)] = find_logs(config, [saved("a.log", lines(0, 3))])
    with file.opened():
        saved("a.log", lines(0, 5))
        Path("a.log").rename("a.log.1")
        assert pl.concat(read() for read in file.blocks([]))["item_id"].to_list() == names(0, 3)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("taken", "finished"), [(5, True), (2, False)])
def test_progress_in_the_first_format_is_honoured(pack, taken, finished):
    name, stored = "a.log" if pack is bytes else "a.log.gz", pack(lines(0, 5).encode())
    record = {"name": name, "size": len(stored), "start": 0, "end": 5, "taken": taken, "finished": finished}
    for more in (b"", pack(lines(5, 7).encode())):
        progress = {hashlib.sha256(b"\0" + stored).hexdigest(): FileProgress(**record)}
        assert items(saved(f"type=watch/{name}", stored + more), progress=progress) == names(taken, 7 if more else 5)


def test_a_sort_of_many_runs_holds_few_descriptors():
    events = pl.DataFrame({"ts": random.Random(0).sample(range(60_000), 60_000), "type": 0})
    for run in (600, 25_000):
        sorter, before, done = Sorter(run=run), psutil.Process().num_fds(), 0
        for part in events.iter_slices(run):
            sorter.add(part)
        for piece in sorter:
            assert piece["ts"].to_list() == list(range(done, done + len(piece)))
            assert psutil.Process().num_fds() <= before + 2
            done += len(piece)
        sorter.close()
        assert done == len(events)


def test_a_kill_during_a_sort_leaves_nothing_in_the_temporary_folder():
    pl.select(ts=START + pl.int_range(1_100_000), user_id=1, item_id=1).write_parquet("log.parquet")
    Path("scratch").mkdir()
    program = """
import os
from nextwatch.stream.settings import StreamSettings
from nextwatch.stream.sources.files.replay import Replay, find_logs
with Replay(StreamSettings(), find_logs(StreamSettings(), ["log.parquet"])):
    os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(Path("scratch").absolute())})
    assert done.returncode == -signal.SIGKILL
    assert [path for path in Path("scratch").rglob("*") if path.is_file()] == []


def test_samples_of_a_topic_of_a_few_bad_messages_fail_and_leave_no_output(broker, new_topic):
    send(broker, topic := new_topic(1), [b'{"ts": 1767225600}'] * 3)
    result = nextwatch("samples", "--brokers", broker.address, "--topic", topic, "-o", "out.parquet")
    assert result.status == 1 and "user_id is missing" in result.err
    assert [path.name for path in Path().glob("*out*")] == ["out.parquet.dead-letters.jsonl"]
