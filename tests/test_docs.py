"""The docs' examples run, and print what the docs say."""

import contextlib
import io
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from pydantic import BaseModel

from nextwatch import Config
from tests.helpers import nextwatch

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


@pytest.mark.parametrize("name", ["events", "sampling", "serving"])
def test_the_worked_examples(name):
    printed = None
    for language, text in blocks(ROOT / "docs" / f"{name}.md"):
        if language == "text":
            assert printed.startswith(text)
        elif language in ("sh", "python"):
            printed = (run_shell if language == "sh" else run_python)(text)
    assert printed is not None


@pytest.mark.parametrize("text", [text for page in PAGES for language, text in blocks(page) if language == "toml"])
def test_each_config_loads(text):
    Path("my.toml").write_text(text)
    assert Config.load("my.toml") != Config()


def test_every_setting_is_documented():
    text = "".join((ROOT / "docs" / f"{name}.md").read_text() for name in ("settings", "sampling"))
    tables = [table for _, table in Config() if isinstance(table, BaseModel)]
    names = [name for table in (Config(), *tables) for name, value in table if not isinstance(value, BaseModel)]
    assert [name for name in names if not re.search(rf"[`.\[]{name}[`.\]]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]
