"""Finds the keys of JSON lines without parsing their values, since Polars reads only the keys that it is told."""

import json
from dataclasses import dataclass

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.stream.formats.batch import Payloads

MAX_DEPTH = 200
REGULAR, IRREGULAR, TOO_DEEP = range(3)

_SLOTS, _MAX_PROBES = 4096, 16  # of the hash table of keys
_START, _STOP, _HASH, _LINE = range(4)  # An entry: where the key lies, and the last line that had it, counted from 1.
_QUOTE, _BACKSLASH, _COMMA, _SPACE, _BRACE, _END_BRACE, _U, _TWO = b'"\\, {}u2'
_ONES = np.uint64(0x0101010101010101)  # 1 in each of eight bytes


@dataclass
class KeyScan:
    """The top-level keys of a batch of JSON lines.

    `flags` has flag [lines]. A line is REGULAR if it is one object whose keys are all different, and all in `keys`.
    `members` has flag [keys of all lines, 2], and holds the line and the slot of each key that was found.
    """

    flags: Array
    keys: dict[int, str]  # by slot of the hash table, in order of first appearance
    members: Array

    def rows_with(self, keys: list[str]) -> Array:
        """Which lines have any of these keys."""
        has = np.zeros(len(self.flags), bool)
        for slot in (slot for slot, key in self.keys.items() if key in keys):
            has[self.members[self.members[:, 1] == slot, 0]] = True
        return has


def scan_keys(lines: Payloads) -> KeyScan:
    data, table = np.frombuffer(lines.block, np.uint8), np.zeros((_SLOTS, 4), np.int64)
    flags, members = np.zeros(len(lines), np.uint8), np.empty((len(data) // 2, 2), np.int32)
    words = np.ndarray(max(len(data) - 7, 0), np.uint64, lines.block, strides=1)  # the eight bytes from each place on
    members, keys = members[: _scan(data, words, lines.ends, table, flags, members)], {}
    for slot in sorted(np.flatnonzero(table[:, _STOP]).tolist(), key=lambda slot: table[slot, _START]):
        try:
            keys[slot] = json.loads(lines.block[table[slot, _START] - 1 : table[slot, _STOP] + 1].decode())
        except ValueError:
            flags[members[members[:, 1] == slot, 0]] |= IRREGULAR
    if len(set(keys.values())) < len(keys):  # Escapes can hide that a line has one key twice.
        flags |= IRREGULAR
    return KeyScan(flags, keys, members)


@kernel
def _scan(data: Array, words: Array, ends: Array, table: Array, flags: Array, members: Array) -> int:
    """Fill `table`, `flags` and `members`, and return the number of members.

    Indices into `data` are made unsigned, which spares numba a test for a negative one at every byte.
    """
    at = count = 0
    for row in range(len(ends)):
        end, depth, objects, flag, is_key = ends[row], 0, 0, REGULAR, False
        while at < end:
            byte = data[np.uint64(at)]
            at += 1
            if depth == 0 and byte > _SPACE:
                objects += 1 if byte == _BRACE else 2
            if byte == _QUOTE:
                start, at = at, _skip_text(words, at, end)
                while at < end and data[np.uint64(at)] != _QUOTE:
                    if data[np.uint64(at)] == _BACKSLASH:
                        at += 1
                        if depth > 1 and _escapes_quote(data, at, end):  # Polars prints a nested key unescaped.
                            flag |= IRREGULAR
                    at += 1
                if is_key and at < end:
                    slot = _slot(data, start, at, table)
                    if slot < 0 or table[slot, _LINE] == row + 1:
                        flag |= IRREGULAR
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
                    flag |= TOO_DEEP
            elif byte | _SPACE == _END_BRACE:
                depth -= 1
        flags[row] = flag if depth == 0 and objects == 1 else flag | IRREGULAR
        at = end + 1
    return count


@inner
def _skip_text(words: Array, at: int, end: int) -> int:
    """Move on to the next quote or backslash, eight bytes at a time. It may stop short, or go past `end`."""
    while at < min(end, len(words)):
        word = words[np.uint64(at)]
        quotes, backslashes = word ^ (_ONES * np.uint64(_QUOTE)), word ^ (_ONES * np.uint64(_BACKSLASH))
        # A byte that matches is now zero. The first such byte is the first whose top bit is set by subtracting 1.
        found = ((quotes - _ONES) & ~quotes | (backslashes - _ONES) & ~backslashes) & (_ONES << np.uint64(7))
        if found:
            return at + int(np.int64(trailing_zeros(found))) // 8
        at += 8
    return at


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
