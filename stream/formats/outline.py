"""Finds the keys of JSON lines without parsing their values, since Polars reads only the keys that it is told."""

import json
from dataclasses import dataclass

import numpy as np

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.stream.formats.raw import Lines

MAX_DEPTH = 200
REGULAR, IRREGULAR, TOO_DEEP = range(3)

_SLOTS, _MAX_PROBES = 4096, 16  # of the hash table of keys
_START, _STOP, _HASH, _LINE = range(4)  # An entry: where the key lies, and the last line that had it, counted from 1.
_QUOTE, _BACKSLASH, _COMMA, _SPACE, _BRACE, _END_BRACE, _U, _TWO = b'"\\, {}u2'


@dataclass
class Outline:
    """A regular line is one object whose keys are all different, and are all in `keys`."""

    shapes: Array
    keys: dict[int, str]
    rows: Array  # For each key of each line: its line,
    slots: Array  # and its place in `keys`.


def outline(lines: Lines) -> Outline:
    data, table = np.frombuffer(lines.block, np.uint8), np.zeros((_SLOTS, 4), np.int64)
    shapes, members = np.zeros(len(lines), np.uint8), np.empty((len(data) // 2, 2), np.int32)
    members = members[: _scan(data, lines.ends, table, shapes, members)]
    keys = {}
    for slot in np.flatnonzero(table[:, _STOP]).tolist():
        try:
            keys[slot] = json.loads(lines.block[table[slot, _START] - 1 : table[slot, _STOP] + 1].decode())
        except ValueError:
            shapes[members[members[:, 1] == slot, 0]] |= IRREGULAR
    if len(set(keys.values())) < len(keys):  # Escapes can hide that a line has one key twice.
        shapes |= IRREGULAR
    return Outline(shapes, keys, members[:, 0], members[:, 1])


@kernel
def _scan(data: Array, ends: Array, table: Array, shapes: Array, members: Array) -> int:
    """Indices into `data` are made unsigned, which spares numba a test for a negative one at every byte."""
    at = count = 0
    for row in range(len(ends)):
        end, depth, objects, shape, is_key = ends[row], 0, 0, REGULAR, False
        while at < end:
            byte = data[np.uint64(at)]
            at += 1
            if depth == 0 and byte > _SPACE:
                objects += 1 if byte == _BRACE else 2
            if byte == _QUOTE:
                start = at
                while at < end and data[np.uint64(at)] != _QUOTE:
                    if data[np.uint64(at)] == _BACKSLASH:
                        at += 1
                        if depth > 1 and _escapes_quote(data, at, end):  # Polars prints a nested key unescaped.
                            shape |= IRREGULAR
                    at += 1
                if is_key and at < end:
                    slot = _slot(data, start, at, table)
                    if slot < 0 or table[slot, _LINE] == row + 1:
                        shape |= IRREGULAR
                    else:
                        table[slot, _LINE], members[count, 0], members[count, 1] = row + 1, row, slot
                        count += 1
                at, is_key = at + 1, False
            elif byte == _COMMA:
                is_key = depth == 1
            elif byte | _SPACE == _BRACE:  # or a bracket, which differs in this one bit
                depth += 1
                is_key = depth == 1
                if depth > MAX_DEPTH:
                    shape |= TOO_DEEP
            elif byte | _SPACE == _END_BRACE:
                depth -= 1
        shapes[row] = shape if depth == 0 and objects == 1 else shape | IRREGULAR
        at = end + 1
    return count


@inner
def _escapes_quote(data: Array, at: int, end: int) -> bool:
    """Whether what follows a backslash is a quote, or its code, which ends in 22."""
    return bool(data[at] == _QUOTE or (at + 4 < end and data[at] == _U and data[at + 3] == data[at + 4] == _TWO))


@inner
def _slot(data: Array, start: int, stop: int, table: Array) -> int:
    """The key's entry, which is made if the key is new; -1 if there is no room."""
    code = np.uint64(0xCBF29CE484222325)
    for at in range(start, stop):
        code = (code ^ np.uint64(data[np.uint64(at)])) * np.uint64(0x100000001B3)
    for probe in range(_MAX_PROBES):
        slot = (np.int64(code) + probe) & (_SLOTS - 1)
        if table[slot, _STOP] == 0:
            table[slot, _START], table[slot, _STOP], table[slot, _HASH] = start, stop, np.int64(code)
        if table[slot, _HASH] == np.int64(code):
            return slot  # type: ignore[return-value]
    return -1
