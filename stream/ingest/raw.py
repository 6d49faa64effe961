"""Rows as they were read, before they are understood."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import polars as pl

from nextwatch.core.jit import Array

BLOCK = 8 * 2**20
EXCERPT = 4096  # the bytes kept of an event that is too large


@dataclass
class Raw:
    frame: pl.DataFrame
    positions: Array  # line, row or offset
    texts: list[bytes] | None = None  # each row as it was written, if that is at hand
    problems: dict[int, tuple[str, bytes]] = field(default_factory=dict)  # unreadable rows: why, and their text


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
