"""Checks JSON lines in one compiled loop, and finds where each top-level key and value lies. It builds no values."""

import json
from dataclasses import dataclass

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from nextwatch.core.jit import Array, inlined, inner, kernel
from nextwatch.stream.formats.batch import Payloads

MAX_DEPTH = 200
REGULAR, IRREGULAR, TOO_DEEP = range(3)

# The kinds of value. The bytes of the first two are the value's text, and those of the third are JSON still.
VERBATIM, BOOLEAN, UNPARSED, NULL, _INVALID = range(5)
# One key of one line. `slot` is the key's place in the hash table, and the value has `size` bytes from `start` on.
MEMBER = np.dtype([("start", "i8"), ("size", "i4"), ("row", "i4"), ("slot", "i4"), ("kind", "i4")])

_SLOTS, _MAX_PROBES = 4096, 16  # of the hash table of keys
_START, _STOP, _HASH, _LINE = range(4)  # An entry: where the key lies, and the last line that had it, counted from 1.
_EXACT_DIGITS = 15  # A decimal number with no more digits than this is already the shortest text of its float.
_LONGEST_INTEGER = 100
_KEY, _COLON_NEXT, _VALUE, _COMMA_NEXT, _CLOSING = 1, 2, 4, 8, 16  # what the grammar allows next, as bits
_QUOTE, _BACKSLASH, _COMMA, _COLON, _SPACE, _BRACE, _END_BRACE, _TAB, _RETURN, _NEWLINE = b'"\\,: {}\t\r\n'
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _TWO, _E, _U = b"-+.092eu"
_TRUE, _FALSE, _NULL = (np.frombuffer(word, np.uint8) for word in (b"true", b"false", b"null"))
_IS_ESCAPE, _IS_HEX = (np.isin(np.arange(256), list(some)) for some in (b'"\\/bfnrt', b"0123456789abcdefABCDEF"))
_ONES = np.uint64(0x0101010101010101)  # 1 in each of eight bytes


@dataclass
class Scan:
    """The top-level keys and values of a batch of JSON lines.

    `flags` has shape [lines]. A line is REGULAR if it is one valid object whose keys all differ and are all in `keys`.
    `members` has a MEMBER for each key that was found. Its value is right only if its line is REGULAR.
    """

    flags: Array
    keys: dict[int, str]  # by slot of the hash table, in order of first appearance
    members: Array

    def rows_with(self, keys: list[str]) -> Array:
        """Which lines have any of these keys."""
        has = np.zeros(len(self.flags), bool)
        for slot in (slot for slot, key in self.keys.items() if key in keys):
            has[self.members["row"][self.members["slot"] == slot]] = True
        return has

    def places(self, keys: list[str]) -> Array:
        """For each slot, the place of its key among these, or -1."""
        places, place_of = np.full(_SLOTS, -1), {key: place for place, key in enumerate(keys)}
        places[list(self.keys)] = [place_of.get(key, -1) for key in self.keys.values()]
        return places


def scan_lines(lines: Payloads) -> Scan:
    data, table = np.frombuffer(lines.block, np.uint8), np.zeros((_SLOTS, 4), np.int64)
    flags, members = np.zeros(len(lines), np.uint8), np.empty(len(data) // 3, MEMBER)  # The least is `,""`.
    words = np.ndarray(max(len(data) - 7, 0), np.uint64, lines.block, strides=1)  # the eight bytes from each place on
    count = _scan(data, words, lines.ends, table, np.zeros(MAX_DEPTH + 1, np.uint8), flags, members)
    members, keys = members[:count], {}
    for slot in sorted(np.flatnonzero(table[:, _STOP]).tolist(), key=lambda slot: table[slot, _START]):
        try:
            keys[slot] = json.loads(lines.block[table[slot, _START] - 1 : table[slot, _STOP] + 1].decode())
        except ValueError:
            flags[members["row"][members["slot"] == slot]] |= IRREGULAR
    if len(set(keys.values())) < len(keys):  # Escapes can hide that a line has one key twice.
        flags |= IRREGULAR
    return Scan(flags, keys, members)


@kernel
def _scan(data: Array, words: Array, ends: Array, table: Array, opened: Array, flags: Array, members: Array) -> int:
    """Fill `table`, `flags` and `members`, and return the number of members. `opened` has each depth's bracket.

    It goes on past a mistake, since Python's parser, which allows more, must not be given a line that is too deep.
    Indices into `data` are made unsigned, which spares numba a test for a negative one at every byte.
    """
    at = count = 0
    for row in range(len(ends)):
        end, depth, flag, allowed, first, nested = ends[row], 0, REGULAR, _VALUE, count, 0
        while at < end:
            start, byte = at, data[np.uint64(at)]
            at += 1
            if byte == _QUOTE:
                at, kind = _text(data, words, at, end, depth > 1)
                if allowed & _KEY:
                    if depth == 1 and at <= end:
                        slot = _slot(data, start + 1, at - 1, table)
                        if slot < 0 or table[slot, _LINE] == row + 1:
                            flag |= IRREGULAR
                        else:
                            table[slot, _LINE], members[count].row, members[count].slot = row + 1, row, slot
                            count += 1
                    flag, allowed = flag | (kind == _INVALID), _COLON_NEXT
                    continue
                start, stop = (start + 1, at - 1) if kind == VERBATIM else (start, at)
            elif byte == _COLON:
                flag, allowed = flag | (allowed != _COLON_NEXT), _VALUE
                continue
            elif byte == _COMMA:
                flag |= not allowed & _COMMA_NEXT
                allowed = _KEY if opened[min(max(depth, 0), MAX_DEPTH)] == _BRACE else _VALUE
                continue
            elif byte == _SPACE or byte == _TAB or byte == _RETURN or byte == _NEWLINE:  # noqa: SIM109
                continue
            elif byte | _SPACE == _BRACE:  # or a bracket, which differs in this one bit
                flag |= not allowed & _VALUE or (depth == 0 and byte != _BRACE)
                depth, allowed = depth + 1, _CLOSING | (_KEY if byte == _BRACE else _VALUE)
                if depth > MAX_DEPTH:
                    flag |= TOO_DEEP
                elif depth > 0:
                    opened[depth], nested = byte, start if depth == 2 else nested
                continue
            elif byte | _SPACE == _END_BRACE:  # Each closing bracket comes two after its opening one in ASCII.
                flag |= not allowed & _CLOSING or opened[min(max(depth, 0), MAX_DEPTH)] + 2 != byte
                depth, allowed, start, stop, kind = depth - 1, _VALUE, nested, at, UNPARSED
                if depth == 0:
                    allowed = 0
                    continue
            else:
                at, stop, kind = _scalar(data, start, end)
            flag |= not allowed & _VALUE or kind == _INVALID or depth <= 0
            allowed = _COMMA_NEXT | _CLOSING
            if depth == 1 and count > first:
                member = members[count - 1]
                member.start, member.size, member.kind = start, stop - start, kind
        flags[row] = flag | (depth != 0 or allowed != 0)
        at = end + 1
    return count


@inlined
def _text(data: Array, words: Array, at: int, end: int, is_nested: bool) -> tuple[int, int]:
    """Where the string whose content begins at `at` ends, after its quote, and its kind."""
    kind = VERBATIM
    at = _skip_text(words, at, end)
    while at < end:
        byte = data[np.uint64(at)]
        if byte == _QUOTE:
            return at + 1, kind
        if byte == _BACKSLASH:
            at += 1
            kind = max(kind, UNPARSED if _is_escape(data, at, end, is_nested) else _INVALID)
        elif byte >= 0x80:
            following = _continuation_bytes(data, at)
            at, kind = at + following, kind if following else _INVALID
        elif byte < _SPACE:
            kind = _INVALID
        at = _skip_text(words, at + 1, end)
    return end + 1, _INVALID


@inner
def _skip_text(words: Array, at: int, end: int) -> int:
    """Move on to the next quote, backslash or byte that is not printable ASCII, eight at a time. It may stop short."""
    while at < min(end, len(words)):
        word = words[np.uint64(at)]
        quotes, backslashes = word ^ (_ONES * np.uint64(_QUOTE)), word ^ (_ONES * np.uint64(_BACKSLASH))
        # A byte that matches is now zero. The first byte below n is the first whose top bit is set by subtracting n.
        found = (quotes - _ONES) & ~quotes | (backslashes - _ONES) & ~backslashes
        found = (found | (word - _ONES * np.uint64(_SPACE)) | word) & (_ONES << np.uint64(7))
        if found:
            return at + int(np.int64(trailing_zeros(found))) // 8
        at += 8
    return at


@inner
def _continuation_bytes(data: Array, at: int) -> int:
    """How many more bytes the UTF-8 character at `at` has; 0 if it is overlong, a surrogate or otherwise invalid."""
    first = data[at]
    low = 0xA0 if first == 0xE0 else 0x90 if first == 0xF0 else 0x80
    high = 0x9F if first == 0xED else 0x8F if first == 0xF4 else 0xBF
    count = 0 if first < 0xC2 or first > 0xF4 else 1 if first < 0xE0 else 2 if first < 0xF0 else 3
    for n in range(count):
        if not low <= data[at + 1 + n] <= high:
            return 0
        low, high = 0x80, 0xBF
    return count


@inner
def _is_escape(data: Array, at: int, end: int, is_nested: bool) -> bool:
    """Whether what follows a backslash is valid. A nested quote counts as not, as Polars prints it bare in a key."""
    if data[at] != _U:
        return bool(_IS_ESCAPE[data[at]]) and not (is_nested and data[at] == _QUOTE)
    for digit in range(at + 1, at + 5):
        if digit >= end or not _IS_HEX[data[digit]]:
            return False
    return not (is_nested and data[at + 3] == data[at + 4] == _TWO)


@inner
def _is_word(data: Array, at: int, end: int, word: Array) -> bool:
    same = at + len(word) <= end
    for n in range(len(word) * same):
        same &= data[at + n] == word[n]
    return same


@inner
def _scalar(data: Array, start: int, end: int) -> tuple[int, int, int]:
    """Where the number or word at `start` ends, where its text does, and its kind. A line ends before its newline."""
    if data[start] > _NINE:
        if _is_word(data, start, end, _NULL):
            return start + 4, start + 4, NULL
        size = 4 if _is_word(data, start, end, _TRUE) else 5 if _is_word(data, start, end, _FALSE) else 1
        return start + size, start + size, BOOLEAN if size > 1 else _INVALID
    first = start + (data[start] == _MINUS)
    point = at = _skip_digits(data, first)
    if at == first or (data[first] == _ZERO and at > first + 1) or at - first > _LONGEST_INTEGER:
        return max(at, start + 1), at, _INVALID
    if data[at] == _POINT:
        at = _skip_digits(data, point + 1)
        if at == point + 1:
            return at, at, _INVALID
    if data[at] | _SPACE == _E:
        exponent = at + 1 + (data[at + 1] == _MINUS or data[at + 1] == _PLUS)
        at = _skip_digits(data, exponent)
        return at, at, UNPARSED if at > exponent else _INVALID
    if at == point:
        return at, at, _INVALID if first > start and data[first] == _ZERO else VERBATIM  # Python reads -0 as 0.
    stop = at
    while data[stop - 1] == _ZERO:
        stop -= 1
    return (at, stop - (stop == point + 1), VERBATIM) if stop - first - 1 <= _EXACT_DIGITS else (at, at, UNPARSED)


@inner
def _skip_digits(data: Array, at: int) -> int:
    while _ZERO <= data[np.uint64(at)] <= _NINE:
        at += 1
    return at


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
