"""Reads CSV and TSV as people save them. Every cell stays text; a broken row takes no neighbour with it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from nextwatch.core.errors import InputError
from nextwatch.core.jit import Array
from nextwatch.stream.ingest.raw import Raw, shown, too_large

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # lines from the top
MAX_CELL_LINES = 100  # A quote that stays open for longer is taken for a stray one.
_NULLS = ["", "NULL", r"\N"]

Block = tuple[list[bytes], Array]


def read_delimited(blocks: Iterator[Block], is_known: Callable[[str], bool], limit: int) -> Iterator[Raw]:
    """`is_known` says whether a column name means something; the line with most of those is the header."""
    first = next(blocks, None)
    if first is None:
        return
    at, delimiter, header = _find_header(first[0][:HEADER_WITHIN], is_known)
    for name, count in Counter(filter(is_known, header)).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}; rename or remove all but one")
    names = [name if name and header.count(name) == 1 else f"column {i + 1}" for i, name in enumerate(header)]
    rest = itertools.chain([(first[0][at + 1 :], first[1][at + 1 :])], blocks)
    for lines, numbers in _whole_records(rest):
        raw = _read_fast(lines, numbers, names, delimiter, limit) or _read_slowly(
            lines, numbers, names, delimiter, limit
        )
        yield _tidy(raw, header)


def _find_header(lines: list[bytes], is_known: Callable[[str], bool]) -> tuple[int, str, list[str]]:
    candidates = [
        (at, delimiter, [cell.strip() for cell in _cells([shown(line).lstrip("\ufeff#")], delimiter, strict=False)])
        for at, line in enumerate(lines)
        for delimiter in DELIMITERS
    ]
    # A data row may hold a cell such as "action", so one known name alone does not outweigh a row's width.
    return max(candidates, key=lambda c: (max(sum(map(is_known, c[2])), 1), sum(map(bool, c[2])), -c[0]))


def _cells(lines: Iterable[str], delimiter: str, strict: bool = True) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=True), [])
    except csv.Error:
        return []


def _whole_records(blocks: Iterator[Block]) -> Iterator[Block]:
    """Move a block's last lines to the next block if a quoted cell is still open there."""
    held: Block = ([], np.zeros(0, np.int64))
    for block in blocks:
        lines, numbers = held[0] + block[0], np.concatenate([held[1], block[1]])
        cut = len(lines)
        if b"".join(lines).count(b'"') % 2:
            odd = [at for at in range(max(cut - MAX_CELL_LINES, 0), cut) if lines[at].count(b'"') % 2]
            cut = odd[-1] if odd else cut
        held = (lines[cut:], numbers[cut:])
        yield lines[:cut], numbers[:cut]
    if held[0]:
        yield held


def _read_fast(lines: list[bytes], numbers: Array, names: list[str], delimiter: str, limit: int) -> Raw | None:
    """None unless each line is one regular row."""
    block = b"\n".join(lines)
    if not lines or max(map(len, lines)) > limit or (b'"' in block and _has_odd_quotes(block, delimiter)):
        return None
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(block) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    return Raw(pl.DataFrame(table), numbers, lines) if len(table) == len(lines) else None


def _has_odd_quotes(block: bytes, delimiter: str) -> bool:
    return bool(block.count(b'"') % 2) or f'{delimiter} "'.encode() in block


def _read_slowly(lines: list[bytes], numbers: Array, names: list[str], delimiter: str, limit: int) -> Raw:
    rows: list[list[str]] = []
    starts: list[int] = []
    problems: dict[int, tuple[str, bytes]] = {}
    at = 0
    while at < len(lines):
        cells, used = _record(lines, at, delimiter, len(names))
        text = b"\n".join(lines[at : at + used])
        if len(text) > limit:
            problems[len(rows)] = too_large(text, limit)
        elif any(cells[len(names) :]):
            problems[len(rows)] = (f"too many cells: {len(cells)} under a header of {len(names)}", text)
        elif text.strip() and not cells:
            problems[len(rows)] = ("broken quotes: a quoted cell does not end where it should", text)
        elif re.search("[\udc80-\udcff]", "".join(cells)):
            problems[len(rows)] = ('not UTF-8: save the file so, or set input.encoding, such as "cp1252"', text)
        cells = [] if len(rows) in problems else cells[: len(names)]
        rows.append(cells + [""] * (len(names) - len(cells)))
        starts.append(at)
        at += used
    frame = pl.DataFrame(rows, schema=dict.fromkeys(names, pl.String), orient="row")
    return Raw(frame, numbers[starts], [lines[start] for start in starts], problems)


def _record(lines: list[bytes], at: int, delimiter: str, width: int) -> tuple[list[str], int]:
    """The cells of the record that starts at line `at`, and the number of its lines."""
    line = lines[at].decode(errors="surrogateescape")
    if '"' not in line:
        return line.split(delimiter), 1
    taken: list[str] = []

    def following() -> Iterator[str]:
        for text in lines[at : at + MAX_CELL_LINES]:
            taken.append(text.decode(errors="surrogateescape") + "\n")
            yield taken[-1]

    cells = _cells(following(), delimiter)
    if cells and (len(taken) == 1 or len(cells) == width):
        return cells, len(taken)
    # TSV is often written without any quoting, so there a quote is only a character.
    return (line.split(delimiter) if delimiter == "\t" else []), 1


def _tidy(raw: Raw, header: list[str]) -> Raw:
    """Trim the cells, and drop empty rows and repeated headers."""
    trimmed = raw.frame.select(pl.all().str.strip_chars())
    frame = trimmed.select(pl.when(~pl.all().is_in(_NULLS)).then(pl.all()))
    again = [pl.col(column).eq_missing(name) for column, name in zip(frame.columns, header, strict=True) if name]
    useless = frame.select(pl.all_horizontal(pl.all().is_null()) | pl.all_horizontal(again or [False])).to_series()
    keep = ~useless.to_numpy()
    keep[list(raw.problems)] = True
    if keep.all():
        return Raw(frame, raw.positions, raw.texts, raw.problems)
    moved = np.cumsum(keep) - 1
    texts = list(itertools.compress(raw.texts or [], keep))
    problems = {int(moved[row]): problem for row, problem in raw.problems.items()}
    return Raw(frame.filter(keep), raw.positions[keep], texts, problems)
