"""Decodes Protobuf messages. `protobuf_schema.py` gives the types."""

from nextwatch.core.jit import Array, inlined, inner, kernel
from nextwatch.stream.formats.binary import BinaryReader
from nextwatch.stream.formats.cells import (
    ABSENT,
    BYTES,
    CELLS_AT_ONCE,
    CUT_OFF,
    FIXED32,
    FIXED64,
    LIST,
    MAX_VALUES,
    MISMATCH,
    RECORD,
    TOO_DEEP,
    TOO_MANY,
    VARINT,
    ZIGZAG,
    Type,
    Workspace,
    append,
    open_record,
    put,
)
from nextwatch.stream.formats.spans import little_endian, signed, varint

_VARINT, _I64, _LEN, _START_GROUP, _END_GROUP, _I32 = range(6)  # the wire types
_UNKNOWN = -1  # as the node of a field that the schema does not have


def protobuf_reader(message: Type) -> BinaryReader:
    return BinaryReader("Protobuf", message, _parse)


@kernel
def _parse(data: Array, starts: Array, stops: Array, first: int, space: Workspace, roots: Array) -> int:
    """See `BinaryReader`."""
    used = 1
    for row in range(first, len(starts)):
        filled = _parse_one(data, starts[row], stops[row], space, used)
        roots[row], used = (used, filled) if filled > 0 else (filled, used)
        if used >= CELLS_AT_ONCE:
            return row + 1
    return len(starts)


@inner
def _parse_one(data: Array, at: int, stop: int, space: Workspace, root: int) -> int:
    """Parse a message into the cells from `root` on. Returns the next free cell, or an error code.

    A message within it ends at its frame's `stop`. A group ends at a tag with the field number in its frame's `group`.
    """
    nodes, edges, cells, stack = space
    used, depth, room = open_record(cells, root, nodes[0].count, root + 1), 1, root + MAX_VALUES
    _push(stack, 0, 0, root, stop, 0)
    while depth:
        frame = stack[depth - 1]
        if at == frame.stop and not frame.group:
            depth -= 1
            continue
        tag, at = varint(data, at, frame.stop)
        number, wire = tag >> 3, tag & 7
        if at > frame.stop:
            return CUT_OFF
        if number <= 0 or wire > _I32 or (wire == _END_GROUP and number != frame.group):
            return MISMATCH
        if wire == _END_GROUP:
            depth -= 1
            continue
        value, at = _read(data, at, frame.stop, wire)
        if at > frame.stop:
            return CUT_OFF

        node, cell = _UNKNOWN, 0
        if frame.node != _UNKNOWN:
            outer = nodes[frame.node]
            for _ in range(outer.count):  # Fields mostly come in order, so the search goes on from the last one.
                if edges[outer.first + frame.next].number == number:
                    node, cell = edges[outer.first + frame.next].node, cells[frame.cell].value + frame.next
                    break
                frame.next = frame.next + 1 if frame.next + 1 < outer.count else 0
        if node != _UNKNOWN and nodes[node].kind == LIST:
            node = edges[nodes[node].first].node
            if wire == _LEN and _wire_type(nodes[node].kind) != _LEN:
                used = _unpack(data, value, at, nodes[node].kind, cells, cell, used, room)
                if used < 0:
                    return used
                continue
            append(cells, cell, used)
            cell, used = used, used + 1
        if used + (nodes[node].count if node != _UNKNOWN else 0) >= room:
            return TOO_MANY

        kind = nodes[node].kind if node != _UNKNOWN else _UNKNOWN
        if kind != _UNKNOWN and wire != _wire_type(kind) and not (kind == RECORD and wire == _START_GROUP):
            return MISMATCH  # Other readers pass over such a field, which would make its value a silent zero.
        if kind == RECORD or wire == _START_GROUP:
            if depth == len(stack):
                return TOO_DEEP
            if kind == RECORD and cells[cell].size == ABSENT:  # A message that is given twice is merged.
                used = open_record(cells, cell, nodes[node].count, used)
            if wire == _LEN:
                _push(stack, depth, node, cell, at, 0)
                at = value
            else:
                _push(stack, depth, node, cell, frame.stop, number)
            depth += 1
        elif kind != _UNKNOWN:
            put(cells, cell, signed(value) if kind == ZIGZAG else value, at - value if kind == BYTES else 0)
    return used


@inlined
def _read(data: Array, at: int, stop: int, wire: int) -> tuple[int, int]:
    """A number's bits, or where some bytes begin. Also where the value ends; past `stop` if it is cut off."""
    if wire == _VARINT:
        return varint(data, at, stop)
    if wire == _LEN:
        size, at = varint(data, at, stop)
        return at, at + size if 0 <= size <= stop - at else stop + 1
    return little_endian(data, at, 8 if wire == _I64 else 4 if wire == _I32 else 0, stop)


@inner
def _unpack(data: Array, at: int, stop: int, kind: int, cells: Array, cell: int, used: int, room: int) -> int:
    """Add packed numbers to the list in `cell`. Returns the next free cell, or an error code."""
    while at < stop and used < room:
        value, at = _read(data, at, stop, _wire_type(kind))
        append(cells, cell, used)
        put(cells, used, signed(value) if kind == ZIGZAG else value, 0)
        used += 1
    return TOO_MANY if used >= room else used if at == stop else CUT_OFF


@inlined
def _wire_type(kind: int) -> int:
    return _VARINT if kind in (VARINT, ZIGZAG) else _I32 if kind == FIXED32 else _I64 if kind == FIXED64 else _LEN


@inlined
def _push(stack: Array, depth: int, node: int, cell: int, stop: int, group: int) -> None:
    frame = stack[depth]
    frame.node, frame.cell, frame.next, frame.stop, frame.group = node, cell, 0, stop, group
