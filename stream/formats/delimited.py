"""Reads CSV and TSV as people save them. Every cell stays text; a broken row takes no neighbour with it."""

import codecs
import copy
import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import EXCERPT, DecodedBatch, Payloads, too_large
from nextwatch.stream.formats.text import escaped, is_unicode

DELIMITERS = ",;\t|"
SEPARATORS = (*DELIMITERS, "::", "\x01")  # those that are found without a setting; Hive writes the last
_STAND_IN = "\x1f"  # The parsers take one plain character, so this replaces a separator that is not in DELIMITERS.
HEADER_WITHIN = 50  # lines from the top
MAX_CELL_LINES = 100  # A quote that stays open for longer is taken for a stray one.
_NULLS = ["", "NULL", r"\N"]

CUT_OFF = "cut off: the last line has too few cells and no newline. If it is whole, end it with a newline."


class Block(NamedTuple):
    lines: list[bytes]
    numbers: Array
    unterminated: bool = False  # The last line has no newline, so it may be half written.


def read_delimited(
    blocks: Iterator[Block],
    is_known: Callable[[str], bool],
    limit: int,
    columns: Sequence[str] = (),
    separator: str | None = None,
) -> Iterator[Callable[[], DecodedBatch]]:
    """For each block, a function that gives its rows.

    Unless `columns` are given, the header is the line that has the most names for which `is_known` is true.
    """
    if (first := next(blocks, None)) is None:
        return
    csv.field_size_limit(max(csv.field_size_limit(), int(limit)))
    top = [
        (at, one, [cell.strip() for cell in _split(escaped(line).lstrip("\ufeff#"), one)])
        for at, line in enumerate(first.lines[:HEADER_WITHIN])
        for one in ([separator] if separator else SEPARATORS)
    ]
    if columns:
        at, separator, header = -1, _find_separator(top, len(columns)), list(columns)
    else:
        # A data row may hold a cell such as "action", so one known name alone does not outweigh a row's width.
        at, separator, header = max(top, key=lambda c: (max(sum(map(is_known, c[2])), 1), sum(map(bool, c[2])), -c[0]))
    for name, count in Counter(filter(is_known, header)).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}; rename or remove all but one")
    lines, numbers, unterminated = first.lines[at + 1 :], first.numbers[at + 1 :], first.unterminated

    def rows(lines: list[bytes], numbers: Array, stop: int, unterminated: bool) -> tuple[DecodedBatch, int]:
        batch, used = _read(lines, numbers, stop, _names(header), separator, limit)
        if unterminated and _ends_short(batch, separator, len(header)):
            batch.errors.setdefault(len(batch.frame) - 1, CUT_OFF)
        return _without_idle_rows(batch, header), used

    for following in itertools.chain(blocks, [None]):
        unterminated &= not following
        if b'"' in b"".join(lines):  # A quoted cell may go on in the next block, and only reading this one tells.
            batch, used = rows(lines, numbers, len(lines) - (MAX_CELL_LINES if following else 0), unterminated)
            yield partial(copy.copy, batch)
        else:
            used = len(lines)
            yield partial(lambda *block: rows(*block)[0], lines, numbers, used, unterminated)
        if following:
            lines, numbers = lines[used:] + following.lines, np.concatenate([numbers[used:], following.numbers])
            unterminated = following.unterminated


def _ends_short(batch: DecodedBatch, separator: str, width: int) -> bool:
    """Whether the last row lacks cells that the one before it has. Some writers leave out empty cells at the end."""
    rows = range(len(batch.frame))[-2:]
    widths = [len(_split(escaped(batch.text_of(row)), separator)) for row in rows]
    return len(widths) == 2 and widths[1] < width <= widths[0]


def read_rows(rows: Payloads, positions: Array, columns: Sequence[str], separator: str, limit: int) -> DecodedBatch:
    """One row for each message. No quoted cell goes on in the next."""
    if not columns:
        raise ConfigError("messages have no header, so a source of CSV messages needs `columns`")
    csv.field_size_limit(max(csv.field_size_limit(), int(limit)))
    lines = [rows[row].rstrip(b"\r\n") for row in range(len(rows))]
    return _read(lines, positions, len(lines), _names(columns), separator, limit, max_lines=1)[0]


def _names(header: Sequence[str]) -> list[str]:
    return [name if name and header.count(name) == 1 else f"column {i + 1}" for i, name in enumerate(header)]


def _find_separator(top: list[tuple[int, str, list[str]]], width: int) -> str:
    """The separator that gives the most lines this many cells. Empty cells at a line's end need no name."""
    fitting = Counter(one for _, one, cells in top if len(cells) >= width and not any(cells[width:]))
    most = max((len(cells) for *_, cells in top if any(cells)), default=width)
    if not fitting and most != width:
        advice = "; if another character parts them, give it as `separator`" if most < width else ""
        raise InputError(f"`columns` has {width} names, but the first rows have {most} cells{advice}")
    return fitting.most_common(1)[0][0] if fitting else top[0][1]


def _delimiter(separator: str) -> str:
    return separator if separator in [*DELIMITERS] else _STAND_IN


def _split(line: str, separator: str) -> list[str]:
    delimiter = _delimiter(separator)
    cells = _cells([line.replace(separator, delimiter)], delimiter, strict=False)
    return [cell.replace(delimiter, separator) for cell in cells]


def _read(
    lines: list[bytes],
    numbers: Array,
    stop: int,
    names: list[str],
    separator: str,
    limit: int,
    max_lines: int = MAX_CELL_LINES,
) -> tuple[DecodedBatch, int]:
    """At least the records that start before line `stop`, with their cells trimmed, and how many lines they take."""
    if (delimiter := _delimiter(separator)) != separator:
        lines = [line.replace(separator.encode(), delimiter.encode()) for line in lines]
    batch, used = _read_fast(lines, numbers, names, delimiter, limit), len(lines)
    if batch is None:
        batch, used = _read_slowly(lines, numbers, stop, names, delimiter, limit, max_lines)
    if delimiter != separator:
        batch.frame = batch.frame.select(pl.all().str.replace_all(delimiter, separator, literal=True))
        batch.texts = [
            batch.text_of(row).replace(delimiter.encode(), separator.encode()) for row in range(len(batch.frame))
        ]
    trimmed = batch.frame.select(pl.all().str.strip_chars())
    batch.frame = trimmed.select(pl.when(~pl.all().is_in(_NULLS)).then(pl.all()))
    return batch, used


def _cells(lines: Iterable[str], delimiter: str, strict: bool = True) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=True), [])
    except csv.Error:
        return []


def _read_fast(lines: list[bytes], numbers: Array, names: list[str], delimiter: str, limit: int) -> DecodedBatch | None:
    """The fast path, through Arrow. It returns None unless each line is exactly one well-formed row."""
    block = b"\n".join(lines)
    if not lines or max(map(len, lines)) > limit or block.startswith(codecs.BOM_UTF8):
        return None
    if b'"' in block and not _is_well_quoted(lines, delimiter):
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
    return DecodedBatch(pl.DataFrame(table), numbers, lines) if len(table) == len(lines) else None


def _is_well_quoted(lines: list[bytes], delimiter: str) -> bool:
    """Whether each cell that starts with a quote also ends with one, on its line."""
    cell = rf'(?:"(?:[^"]|"")*"| *(?:[^" {delimiter}][^{delimiter}]*)?)'
    try:
        return pl.Series(lines).cast(pl.String).str.contains(f"^{cell}(?:[{delimiter}]{cell})*$").all()
    except pl.exceptions.PolarsError:  # not UTF-8
        return False


def _read_slowly(
    lines: list[bytes], numbers: Array, stop: int, names: list[str], delimiter: str, limit: int, max_lines: int
) -> tuple[DecodedBatch, int]:
    """The slow path. It returns the records that start before line `stop`, and how many lines they take."""
    rows: list[list[str]] = []
    starts: list[int] = []
    texts: list[bytes] = []
    errors: dict[int, str] = {}
    at, misaligned = 0, []
    while at < stop:
        cells, used = _record(lines[at : at + max_lines], delimiter, len(names))
        row, text = len(rows), b"\n".join(lines[at : at + used])
        if len(text) > limit:
            errors[row], text = too_large(limit), text[:EXCERPT]
        elif any(cells[len(names) :]):
            errors[row] = f"too many cells: {len(cells)} under a header of {len(names)}"
        elif not cells:
            errors[row] = "broken quotes: a quoted cell does not end where it should"
            cells = escaped(text).replace('"', "").split(delimiter)
        if row in errors:
            misaligned.append(row)
        if not is_unicode("".join(cells)):
            errors.setdefault(row, 'not UTF-8: save the file so, or set input.encoding, such as "cp1252"')
            cells = [cell if is_unicode(cell) else "" for cell in cells]
        rows.append(cells[: len(names)] + [""] * (len(names) - len(cells)))
        texts.append(text)
        starts.append(at)
        at += used
    frame = pl.DataFrame(rows, schema=dict.fromkeys(names, pl.String), orient="row")
    return DecodedBatch(frame, numbers[starts], texts, errors, misaligned), at


def _record(lines: list[bytes], delimiter: str, width: int) -> tuple[list[str], int]:
    """The cells of the first record, and the number of its lines."""
    line = lines[0].decode("utf-8-sig", "surrogateescape")
    unquoted = line.split(delimiter)
    if '"' not in line:
        return unquoted, 1
    taken: list[str] = []

    def following() -> Iterator[str]:
        for text in lines:
            taken.append(text.decode("utf-8-sig", "surrogateescape") + "\n")
            yield taken[-1]

    cells = _cells(following(), delimiter)
    if delimiter in ("\t", _STAND_IN):
        # TSV is often written without any quoting. Two quotes then seem to enclose the cells or rows between them.
        if len(taken) > 1:
            has_rows = any("\n" in cell and cell.count(delimiter) >= min(width - 1, 2) for cell in cells)
            return (cells, len(taken)) if len(cells) == width and not has_rows else (unquoted, 1)
        return (unquoted if not cells or len(cells) < len(unquoted) == width else cells), 1
    if cells and (len(taken) == 1 or len(cells) == width):
        return cells, len(taken)
    cells = _cells([line + "\n"], delimiter, strict=False)  # Text may follow a closing quote.
    return (cells if len(cells) == width and not cells[-1].endswith("\n") else []), 1


def _without_idle_rows(batch: DecodedBatch, header: list[str]) -> DecodedBatch:
    """Drop empty rows and repeated headers."""
    frame = batch.frame
    again = [pl.col(column).eq_missing(name) for column, name in zip(frame.columns, header, strict=True) if name]
    useless = frame.select(pl.all_horizontal(pl.all().is_null()) | pl.all_horizontal(again or [False])).to_series()
    keep = ~useless.to_numpy()
    keep[list(batch.errors)] = True
    if keep.all():
        return batch
    moved = np.cumsum(keep) - 1
    texts = list(map(batch.text_of, np.flatnonzero(keep).tolist()))
    errors = {int(moved[row]): error for row, error in batch.errors.items()}
    return DecodedBatch(frame.filter(keep), batch.positions[keep], texts, errors, moved[batch.misaligned].tolist())
