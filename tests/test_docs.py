"""The docs' examples run, and print what the docs say."""

import contextlib
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import polars as pl
import pytest
from pydantic import BaseModel
from torch.distributed.run import parse_args as parse_torchrun

from harness.broker import free_port
from harness.helpers import background, nextwatch, send, simulated, wait_for
from nextwatch import Config, Recommender
from nextwatch.export import write_frames
from nextwatch.stream.formats.json_lines import to_json

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_shell(script):
    setup, *commands = re.split(r"^nextwatch ", script.replace("\\\n", ""), flags=re.MULTILINE)
    subprocess.run(["sh", "-ec", setup], check=True)
    for command in commands:
        result = nextwatch(*shlex.split(command))
        assert result.status == 0, result.err
    return result.out


def run_python(program):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        exec(program, {})
    return out.getvalue()


@pytest.mark.quality
@pytest.mark.parametrize("name", ["events", "sampling", "serving", "feeds"])
def test_the_worked_examples(name):
    printed = None
    for language, text in blocks(ROOT / "docs" / f"{name}.md"):
        if language == "text":
            assert printed.startswith(text)
        elif language in ("sh", "python"):
            printed = (run_shell if language == "sh" else run_python)(text)
    assert printed is not None
    if "u1" in (ROOT / "docs" / f"{name}.md").read_text():
        assert Recommender.open("model").history("u1")


def test_the_walk_through_on_made_up_files_of_the_same_form():
    Path("ratings.dat").write_text("".join(f"{n % 7}::{n:07}::8::{1365029107 + n}\n" for n in range(40)))
    Path("movies.dat").write_text("".join(f"{n:07}::Film: {n} (1915)::Genre {n}|Short {n % 3}\n" for n in range(40)))
    *_, printed = (run_shell(text) for language, text in blocks(ROOT / "docs/walkthrough.md") if language == "sh")
    assert printed.count("(1915)") == 5


def deploy(line, broker, topic):
    """Run a line that is meant for a site's own machines, on this one."""
    line = re.sub(r"\w+:9092", broker.address, line).replace("--topic events", f"--topic {topic}")
    program, *words = shlex.split(re.sub(r"/(var/lib|shared)/nextwatch", "model", line), comments=True)
    words += ["--until-caught-up", "--set", "metrics.port=0"] if "run" in words else []
    if program == "pip" or words == ["demo"]:  # test_packaging.py and test_cli.py see to these.
        return
    if program == "torchrun":
        here = "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())
        options = parse_torchrun(words)  # test_torchrun.py runs the options for several nodes.
        if options.nnodes == "1:1":
            command = sys.executable, "-m", "torch.distributed.run", *here, *words[words.index("-m") :]
            subprocess.run(command, check=True, capture_output=True)
    elif words[0] == "serve":
        with background(*words, "--port", port := free_port()):
            wait_for(lambda: "serving version" in Path("log.txt").read_text())
            assert json.load(urlopen(f"http://127.0.0.1:{port}/recommend?user_id=u1"))["items"]
    else:
        assert (result := nextwatch(*words)).status == 0, result.err


@pytest.mark.parametrize("name", ["README.md", "docs/production.md", "docs/scaling.md"])
def test_the_commands_for_a_site(name, broker, new_topic):
    events, topic = simulated(3000), new_topic()
    Path("last-month").mkdir()
    write_frames([events[:2500]], Path("last-month/day.csv"))
    write_frames([events[:2500].rename({"item_id": "video_id"})], Path("log.csv"))
    events.filter(type="item").write_parquet("videos.parquet")
    send(broker, topic, to_json(events[2500:]).cast(pl.Binary))
    scripts = [text.replace("\\\n", "") for language, text in blocks(ROOT / name) if language == "sh"]
    for line in "".join(scripts).splitlines():
        deploy(line, broker, topic)
    assert nextwatch("status", "-m", "model", "--json").json["accepted"] > 450


@pytest.mark.parametrize("text", [text for page in PAGES for language, text in blocks(page) if language == "toml"])
def test_each_config_loads(text):
    Path("my.toml").write_text(text)
    assert Config.load("my.toml") != Config()


def settings_in(table, prefix=""):
    for name, value in table:
        yield from settings_in(value, f"{prefix}{name}.") if isinstance(value, BaseModel) else [prefix + name]


def settings_in_tables(text):
    """The full names that have a row in a table of settings."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows if head[0] in ("key", "`sampling.`") else []:
            prefixes = [""] if head[0] == "key" else ["sampling."]
            if "retrieval" in head:  # A model has a setting if its column gives a default.
                prefixes = [f"{model}." for model in ("retrieval", "ranker") if row[head.index(model)]]
            yield from (prefix + name for prefix in prefixes for name in re.findall(r"`(.+?)`", row[0]))


def test_the_tables_of_settings_hold_every_setting_and_no_other():
    text = "".join((ROOT / "docs" / f"{name}.md").read_text() for name in ("settings", "sampling"))
    in_prose = [
        name for name in ("map", "sources", "features", "drop_features") if re.search(rf"[`\[]{name}[`.]", text)
    ]
    assert {*settings_in_tables(text), *in_prose} == set(settings_in(Config()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]
