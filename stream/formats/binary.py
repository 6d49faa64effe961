"""Decodes messages by an Avro or a Protobuf schema. One that is broken spoils none of the others."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import DecodedBatch, Projection, nulls
from nextwatch.stream.formats.cell_columns import SCHEMA, CellColumns, required, texts_of
from nextwatch.stream.formats.cells import (
    ABSENT,
    CELL,
    CELLS_AT_ONCE,
    ERRORS,
    FRAME,
    LIST,
    MAX_DEPTH,
    MAX_VALUES,
    RECORD,
    UNION,
    Type,
    Workspace,
    as_arrays,
)
from nextwatch.stream.formats.names import Spellings
from nextwatch.stream.formats.spans import Spans


class BadSchema(Exception):
    """A schema cannot be used, for the reason in the message."""


class _Parsed(NamedTuple):
    """Some consecutive messages, in cells."""

    columns: CellColumns
    rows: Array  # of the messages that fit the schema
    roots: Array  # the cell of each of those
    errors: dict[int, str]  # by row, for the others


class BinaryReader:
    """Reads the messages of one schema, whose outermost type is `root`.

    `parse(data, starts, stops, first, workspace, roots)` is the format's compiled loop. From row
    `first` on, it writes each message's cell, or an error code, into `roots`. It returns the row at which it stopped,
    once CELLS_AT_ONCE are used.
    """

    def __init__(self, format_name: str, root: Type, parse: Callable[..., int]) -> None:
        self._format, self._root, self._parse, self._graph = format_name, root, parse, as_arrays(root)

    def read(self, messages: Spans, projection: Projection, with_unused: bool = False) -> Iterator[DecodedBatch]:
        """Batches whose positions are rows of `messages`.

        A list of records gives a row for each. Each branch of a union gets its own batch, as do the broken messages.
        `with_unused` adds the fields that are not in `projection`, for a person to look at.
        """
        for columns, rows, roots, errors in self._parsed(messages):
            for record, at, origins in _records(columns, self._root, roots, rows, errors):
                columns.errors.clear()
                fields = _fields(columns, record, at, projection.includes)
                unreadable = _by_row(columns.errors, messages)
                if with_unused:
                    fields |= _fields(columns, record, at, lambda name: not projection.includes(name))
                if SCHEMA in projection.fields:
                    fields.setdefault(SCHEMA, pl.repeat(record.name, len(at), eager=True))
                batch = table_batch(fields, origins, list(record.parts))
                batch.implicit = [name for name, part in record.parts.items() if part.omits_zero]
                for row, error in unreadable.items():
                    batch.errors |= dict.fromkeys(range(*np.searchsorted(origins, [row, row + 1])), error)
                yield batch
            if errors:
                yield broken(errors)

    def texts(self, messages: Spans) -> tuple[pl.Series, dict[int, str]]:
        """Each whole message as text, in which a record is JSON. Also, by row, why some could not be read."""
        texts, all_errors = nulls(len(messages)), dict[int, str]()
        for columns, rows, roots, errors in self._parsed(messages):
            texts = texts.scatter(rows, texts_of(columns.column("it", self._root, roots)))
            all_errors |= errors | _by_row(columns.errors, messages)
        return texts, all_errors

    def _parsed(self, messages: Spans) -> Iterator[_Parsed]:
        # Only the cells that are written take memory.
        cells = np.empty(CELLS_AT_ONCE + MAX_VALUES, CELL)
        space = Workspace(*self._graph, cells, np.empty(MAX_DEPTH, FRAME))
        cells[0], roots, first = (0, ABSENT, 0), np.empty(len(messages), np.int64), 0
        while first < len(messages):
            last = self._parse(messages.data, messages.starts, messages.stops, first, space, roots)
            rows, first = np.arange(first, last), last
            fit = roots[rows] > 0
            errors = {row: f"not {self._format} of this schema: {ERRORS[roots[row]]}" for row in rows[~fit].tolist()}
            yield _Parsed(CellColumns(messages.data, cells), rows[fit], roots[rows[fit]], errors)


def broken(errors: dict[int, str]) -> DecodedBatch:
    """A batch with a row for each message that could not be decoded. `errors` has the reasons, by position."""
    positions = sorted(errors)
    batch = table_batch({}, np.array(positions, np.int64), [])
    batch.errors = {row: errors[position] for row, position in enumerate(positions)}
    return batch


def table_batch(fields: dict[str, pl.Series], positions: Array, names: list[str]) -> DecodedBatch:
    """A batch in which every row has the fields of these `names`, as in a table."""

    def has_field(name: str) -> Array:
        return np.full(len(positions), bool(Spellings(names).of(name)))

    frame = pl.DataFrame(fields or {"": nulls(len(positions))})
    return DecodedBatch(frame, positions, has_field=has_field, keys=names, decimal_point=True)


def _fields(columns: CellColumns, record: Type, at: Array, wanted: Callable[[str], bool]) -> dict[str, pl.Series]:
    return {name: columns.column(name, of, cells) for name, of, cells in columns.parts(record, at, wanted)}


def _records(
    columns: CellColumns, of: Type, at: Array, rows: Array, errors: dict[int, str]
) -> Iterator[tuple[Type, Array, Array]]:
    """Each type of record that is in these cells, with its cells and their rows. Other values are noted as errors."""
    of, present = required(of), columns.present(at)
    errors |= dict.fromkeys(rows[~present].tolist(), "it is null, not a record")
    at, rows = at[present], rows[present]
    if not len(at):
        return
    if of.kind == RECORD:
        yield of, at, rows
    elif of.kind == UNION:
        is_null = np.ones(len(at), bool)
        for _, branch, cells in columns.parts(of, at):
            is_null &= ~(chosen := columns.present(cells))
            yield from _records(columns, branch, cells[chosen], rows[chosen], errors)
        errors |= dict.fromkeys(rows[is_null].tolist(), "it is null, not a record")
    elif of.kind == LIST and not of.convert:
        items, offsets = columns.items(at)
        yield from _records(columns, of.parts["item"], items, rows.repeat(np.diff(offsets)), errors)
    else:
        errors |= dict.fromkeys(rows.tolist(), "it is not a record, or a list of records")


def _by_row(errors: dict[int, str], messages: Spans) -> dict[int, str]:
    """From errors by their place in the data."""
    rows = np.searchsorted(messages.stops, list(errors), "right")
    return dict(zip(rows.tolist(), errors.values(), strict=True))
