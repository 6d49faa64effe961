"""The compiled reader of JSON, against Python's."""

import json
import random

import numpy as np
import pytest

from nextwatch.stream.formats.batch import Payloads, Projection
from nextwatch.stream.formats.json_lines import parse_json
from nextwatch.stream.formats.json_scan import REGULAR, scan_lines
from nextwatch.stream.formats.names import Spellings
from nextwatch.stream.formats.text import as_text, is_unicode

FIELDS = ["a", "b", "a_rather_long_name"]
NUMBERS = (
    "0 -0 7 -12 90.0 100.00 0.0 -0.0 0.10 12.5 0.000001 1e3 1.5E-7 2e+30 0.30000000000000004 0.1000000000000000055"
)
TEXTS = ["", "x", "twelve bytes", "thirteen byte", "é" * 9, "line\nbreak", 'a "quote"', "\\", "😀", "{[", "true"]


def value(rng, depth=0):
    gap, choice = rng.choice(["", "", " ", "\t", "\r\n"]), rng.randrange(7 if depth < 3 else 5)
    if choice == 5:
        return "[" + f",{gap}".join(value(rng, depth + 1) for _ in range(rng.randrange(3))) + f"{gap}]"
    if choice == 6:
        return record(rng, depth + 1)
    return [
        rng.choice([*NUMBERS.split(), "true", "false", "null"]),
        str(rng.randrange(10 ** rng.randrange(1, 30))),
        f"{rng.uniform(-1, 1) * 10 ** rng.randrange(12):.{rng.randrange(1, 12)}f}",
        json.dumps(rng.choice(TEXTS)),
        json.dumps(rng.choice(TEXTS), ensure_ascii=False),
    ][choice]


def record(rng, depth=0):
    gap, keys = rng.choice(["", "", " "]), rng.sample([*FIELDS, "unused"], rng.randrange(5))
    return "{" + f",{gap}".join(f'"{key}"{gap}:{gap}{value(rng, depth)}' for key in keys) + f"{gap}}}"


def damaged(rng, line):
    at = rng.randrange(len(line))
    return (
        line[:at]
        + bytes(rng.sample(b'{}[]":,\\0-.eu \x01\xff\xc0\xe0\xed\xf4\x80\xa0', rng.randrange(2)))
        + line[at + rng.randrange(2) :]
    )


def by_python(line):
    """The row, or None if the line is to be rejected."""
    try:
        event = json.loads(line.replace(b"\n", b" ").decode(errors="surrogateescape"))
    except ValueError:
        return None
    if not isinstance(event, dict):
        return None
    spellings = Spellings(filter(str.isprintable, event))
    given = {name: [event[key] for key in spellings.of(name) if event[key] is not None] for name in FIELDS}
    row = {name: as_text(values[0]) for name, values in given.items() if values}
    return row if all(map(is_unicode, row.values())) else None


@pytest.mark.parametrize("size", [3, 3000])  # In a small batch, no odd value can send the others to Python.
def test_sound_and_damaged_lines_are_read_as_python_reads_them(size):
    rng = random.Random(size)
    lines = [record(rng).encode() for _ in range(3000)]
    lines = [damaged(rng, line) if n % 2 else line for n, line in enumerate(lines)]
    for start in range(0, len(lines), size):
        some = lines[start : start + size]
        batch = parse_json(Payloads.of(some), np.arange(len(some)), Projection(FIELDS), 10**6)
        for n, (line, row) in enumerate(zip(some, batch.frame.to_dicts(), strict=True)):
            found = None if n in batch.errors else {name: text for name, text in row.items() if text is not None}
            assert found == by_python(line), line


def test_usual_lines_do_not_need_python():
    rng = random.Random(0)
    lines = [line.encode() for _ in range(1000) if '\\"' not in (line := record(rng)) and "-0" not in line]
    assert (scan_lines(Payloads.of(lines)).flags == REGULAR).all()
