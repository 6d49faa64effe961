"""What Avro and Protobuf share: a schema as a graph of types, and the cells into which a message is parsed.

Each format has one compiled loop, which follows the graph and writes a cell for each value of a message. A message
that does not fit its schema gets an error code, and the loop goes on to the next. `cell_columns.py` then gathers the
cells of the wanted fields into columns.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.jit import Array, inlined

MAX_DEPTH = 200  # of records and lists within each other
MAX_VALUES = 4_000_000  # in one message
CELLS_AT_ONCE = 2**20  # Messages are parsed until they fill so many, and then made into columns.

# The kinds of type. An OPTIONAL is a union with at most one branch that is not null, and needs no cells of its own.
NULL, VARINT, ZIGZAG, FIXED32, FIXED64, BYTES, FIXED, RECORD, LIST, UNION, OPTIONAL = range(11)

CUT_OFF, LEFT_OVER, MISMATCH, TOO_DEEP, TOO_MANY = range(-1, -6, -1)
ERRORS = {
    CUT_OFF: "it ends too soon",
    LEFT_OVER: "bytes are left over after it",
    MISMATCH: "a value does not fit its field",
    TOO_DEEP: f"it is nested more than {MAX_DEPTH} deep",
    TOO_MANY: f"it has more than {MAX_VALUES:,} values",
}

# What a cell holds depends on its type:
#   a number            `value` has its bits
#   bytes or text       `value` is where they begin in the data, and `size` their length
#   a record or union   `value` is the first of a run of cells, one for each field or branch
#   a list              `value` is the cell of its last item, and `size` its length; an item has the `previous` one
CELL = np.dtype([("value", np.int64), ("size", np.int32), ("previous", np.int32)])
ABSENT = -1  # as a cell's size. Cell 0 is always absent.

# A type as the loops read it. Its parts are `edges[first : first + count]`.
NODE = np.dtype([("kind", np.int64), ("size", np.int64), ("first", np.int64), ("count", np.int64)])
EDGE = np.dtype([("node", np.int64), ("number", np.int64)])
# A record or a list that a loop is in the middle of.
FRAME = np.dtype([(name, np.int64) for name in ("node", "cell", "next", "stop", "group")])


@dataclass(eq=False)
class Type:
    """How one type of a schema is encoded, and what column it makes. A record may be among its own parts."""

    kind: int
    name: str = ""  # of a record
    parts: dict[str, Type] = field(default_factory=dict, repr=False)  # its fields or branches, or a list's item
    numbers: list[int] = field(default_factory=list)  # of a Protobuf message's fields
    size: int = 0  # of a FIXED in bytes; of an Avro enum or boolean, how many values it has
    dtype: str = "int64"  # what a number's bits are, by numpy's name
    to_text: Callable[[bytes], str | None] | None = None  # for bytes that stand for text; it may raise ValueError
    convert: Callable[[pl.Series], pl.Series] | None = None  # the last step, such as from a count to a date
    default: Any = None  # what a field of this type holds if its message leaves it out
    omits_zero: bool = False  # A message leaves this field out when it is zero or empty.


class Workspace(NamedTuple):
    """The arrays that a loop works with: the schema's NODEs and EDGEs, CELLs to fill, and FRAMEs."""

    nodes: Array
    edges: Array
    cells: Array
    stack: Array


def as_arrays(root: Type) -> tuple[Array, Array]:
    """The NODEs and EDGEs of all the types that `root` leads to. It is node 0."""
    types, places, nodes, edges = [root], {root: 0}, [], list[tuple[int, int]]()
    for one in types:
        nodes.append((one.kind, one.size, len(edges), len(one.parts)))
        for part, number in zip(one.parts.values(), one.numbers or [0] * len(one.parts), strict=True):
            if part not in places:
                places[part] = len(types)
                types.append(part)
            edges.append((places[part], number))
    return np.array(nodes, NODE), np.array(edges, EDGE)


@inlined
def put(cells: Array, cell: int, value: int, size: int) -> None:
    cells[cell].value, cells[cell].size = value, size


@inlined
def open_record(cells: Array, cell: int, fields: int, used: int) -> int:
    """Make `cell` a record whose fields are all absent. Returns how many cells are then used."""
    put(cells, cell, used, 0)
    for new in range(used, used + fields):
        put(cells, new, 0, ABSENT)
    return used + fields


@inlined
def append(cells: Array, cell: int, item: int) -> None:
    """Make the unused cell `item` the last of the list in `cell`."""
    put(cells, item, 0, ABSENT)
    cells[item].previous = cells[cell].value
    put(cells, cell, item, max(cells[cell].size, 0) + 1)
