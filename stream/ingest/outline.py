"""Finds the keys of JSON lines without parsing their values, since Polars reads only the keys that it is told."""

import json
from dataclasses import dataclass

import numpy as np

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.stream.ingest.raw import Lines

MAX_DEPTH = 200
REGULAR, IRREGULAR, TOO_DEEP = range(3)

_SLOTS, _MAX_PROBES = 4096, 16  # of the hash table of keys
_QUOTE, _BACKSLASH, _COMMA, _SPACE, _BRACE, _BRACKET, _END_BRACE, _END_BRACKET = b'"\\, {[}]'


@dataclass
class Outline:
    """A regular line is one object whose keys are all different, and are all in `keys`."""

    shapes: Array
    keys: dict[int, str]
    rows: Array  # For each key of each line: its line,
    slots: Array  # and its place in `keys`.


def outline(lines: Lines) -> Outline:
    data, table = np.frombuffer(lines.block, np.uint8), np.zeros((_SLOTS, 3), np.int64)
    shapes, members = np.zeros(len(lines), np.uint8), np.empty((len(data) // 2, 2), np.int32)
    members = members[: _scan(data, lines.ends, table, shapes, members)]
    keys = {}
    for slot in np.flatnonzero(table[:, 1]).tolist():
        try:
            keys[slot] = json.loads(lines.block[table[slot, 0] - 1 : table[slot, 1] + 1].decode())
        except ValueError:
            shapes[members[members[:, 1] == slot, 0]] |= IRREGULAR
    if len(set(keys.values())) < len(keys):  # Escapes can hide that a line has one key twice.
        shapes |= IRREGULAR
    return Outline(shapes, keys, members[:, 0], members[:, 1])


@kernel
def _scan(data: Array, ends: Array, table: Array, shapes: Array, members: Array) -> int:
    """Each entry of `table` is where a key starts and stops, and the last line that had it, counted from 1."""
    at = count = 0
    for row in range(len(ends)):
        end, depth, objects, shape, is_key = ends[row], 0, 0, REGULAR, False
        while at < end:
            byte = data[at]
            at += 1
            if depth == 0 and byte > _SPACE:
                objects += 1 if byte == _BRACE else 2
            if byte == _QUOTE:
                start = at
                while at < end and data[at] != _QUOTE:
                    if data[at] == _BACKSLASH:
                        at += 1
                        if depth > 1 and data[at] == _QUOTE:  # Polars prints a nested key without its escapes.
                            shape |= IRREGULAR
                    at += 1
                if is_key and at < end:
                    slot = _slot(data, start, at, table)
                    if slot < 0 or table[slot, 2] == row + 1:
                        shape |= IRREGULAR
                    else:
                        table[slot, 2], members[count, 0], members[count, 1] = row + 1, row, slot
                        count += 1
                at, is_key = at + 1, False
            elif byte == _COMMA:
                is_key = depth == 1
            elif byte == _BRACE or byte == _BRACKET:  # noqa: SIM109
                depth += 1
                is_key = depth == 1
                if depth > MAX_DEPTH:
                    shape |= TOO_DEEP
            elif byte == _END_BRACE or byte == _END_BRACKET:  # noqa: SIM109
                depth -= 1
        shapes[row] = shape if depth == 0 and objects == 1 else shape | IRREGULAR
        at = end + 1
    return count


@inner
def _slot(data: Array, start: int, stop: int, table: Array) -> int:
    """The key's entry, which is made if the key is new; -1 if there is no room."""
    key = data[start:stop]
    code = 0
    for i in range(len(key)):
        code = code * 31 + key[i]
    for probe in range(_MAX_PROBES):
        slot = (code + probe * probe) & (_SLOTS - 1)
        if table[slot, 1] == 0:
            table[slot, 0], table[slot, 1] = start, stop
            return slot
        other = data[table[slot, 0] : table[slot, 1]]
        if len(other) == len(key):
            differences = 0
            for i in range(len(key)):
                differences |= key[i] ^ other[i]
            if not differences:
                return slot
    return -1
