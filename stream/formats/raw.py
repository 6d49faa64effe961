"""Rows as they were read, before they are understood."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import polars as pl

from nextwatch.core.jit import Array

BLOCK = 8 * 2**20
EXCERPT = 4096  # the bytes kept of an event that is too large


class Lines:
    """Many lines in one block, so that none needs an object of its own. Each ends in a newline."""

    def __init__(self, block: bytes, ends: Array) -> None:
        self.block, self.ends = block, ends

    @classmethod
    def of(cls, lines: Sequence[bytes]) -> "Lines":
        return cls(b"\n".join([*lines, b""]), np.fromiter(map(len, lines), np.int64).cumsum() + np.arange(len(lines)))

    @classmethod
    def joined(cls, parts: Sequence["Lines"]) -> "Lines":
        starts = np.cumsum([0, *(len(part.block) for part in parts[:-1])])
        ends = [part.ends + start for part, start in zip(parts, starts, strict=True)]
        return cls(b"".join(part.block for part in parts), np.concatenate(ends))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> bytes:
        return self.block[self.ends[row - 1] + 1 if row else 0 : self.ends[row]]

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))

    def sizes(self) -> Array:
        return np.diff(self.ends, prepend=-1) - 1


@dataclass
class Raw:
    frame: pl.DataFrame
    positions: Array  # line, row or offset
    texts: list[bytes] | Lines | None = None  # each row as it was written, if that is at hand
    problems: dict[int, tuple[str, bytes]] = field(default_factory=dict)  # unreadable rows: why, and their text
    garbled: list[int] = field(default_factory=list)  # those of them whose cells may lie in the wrong columns
    lacks_watched: Array | None = None  # Unlike the rows of a table, an object may not have the field at all.


def too_large(text: bytes, limit: int) -> tuple[str, bytes]:
    return f"too large: more than input.max_event_size, which is {limit} bytes", text[:EXCERPT]


def line_blocks(file: IO[str], limit: int) -> Iterator[tuple[list[bytes], Array]]:
    """Lines with their numbers, some megabytes at a time. Only the start of an endless line is held."""
    number = 1
    while text := file.read(BLOCK):
        rest = file.readline(limit + 1)
        text += rest
        while len(rest) > limit and not rest.endswith("\n"):
            rest = file.readline(limit + 1)
        lines = text.removesuffix("\n").encode(errors="surrogateescape").split(b"\n")
        yield lines, np.arange(number, number + len(lines))
        number += len(lines)


def shown(text: bytes) -> str:
    return text.decode(errors="backslashreplace")
