"""Divides the reading of files among ranks: they take turns to decode blocks, and each sorts a share of the rows."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from nextwatch.core.errors import InputError
from nextwatch.core.jit import Array
from nextwatch.core.state import joined
from nextwatch.core.team import Team
from nextwatch.stream.sources.ordering import order_keys, stack

_ROW_BITS = 32  # A row's number in the input is that of its block, followed by its place in the block.
_MERGED_BY = {"ts": pl.Int64, "type": pl.UInt8, "_order": pl.Int64, "_part": pl.UInt32, "_position": pl.Int64}


def dealt_out[T](
    team: Team, blocks: Iterable[tuple[T, Callable[[], pl.DataFrame]]]
) -> Iterator[tuple[T, pl.DataFrame, int]]:
    """For each block, in order: its tag, this rank's share of its events, and the last position among all of them.

    A block is a tag and a function that reads it, which one rank calls. Every rank gets every n-th row, since rows
    that are close in the file are often close in time, and whole blocks would leave all ranks but one idle.
    """
    # The others' functions are let go at once, as each holds its block's bytes.
    turns = ((tag, read if n % team.size == team.rank else None) for n, (tag, read) in enumerate(blocks))
    for number, some in enumerate(itertools.batched(turns, team.size, strict=False)):
        own, error = pl.DataFrame(), None
        try:
            own = next((read() for _, read in some if read), own)
        except InputError as raised:
            error = str(raised)
        errors, lasts = zip(*team.all_gather((error, _last_position(own))), strict=True)
        if any(errors):
            raise InputError(next(filter(None, errors)))
        shares = [own] if team.size == 1 else _exchanged(team, own, number * team.size + team.rank)
        yield from zip((tag for tag, _ in some), shares, lasts, strict=False)  # The last turns may have no block.


def _exchanged(team: Team, block: pl.DataFrame, number: int) -> list[pl.DataFrame]:
    block, messages = block.with_columns(_order=(number << _ROW_BITS) + np.arange(len(block))), []
    for rank in range(team.size):
        block.gather_every(team.size, rank).write_ipc_stream(message := io.BytesIO())
        messages.append(message.getvalue())
    return list(map(pl.read_ipc_stream, team.all_to_all(messages)))


def _last_position(events: pl.DataFrame) -> int:
    return int(events["_position"].to_numpy().max()) if len(events) else 0


class Chunk(NamedTuple):
    """Some consecutive events of the sorted input, of which this rank holds those at the places `own`."""

    events: pl.DataFrame
    own: Array | slice
    parts: Array  # the `_part` of every event
    positions: Array  # and its `_position`


def chunks(team: Team, frames: Iterable[pl.DataFrame], size: int) -> Iterator[Chunk]:
    """Merge the ranks' sorted shares into chunks of up to `size` events. With several ranks, `_order` orders them."""
    if team.size == 1:
        for events in (some for frame in frames for some in frame.iter_slices(size)):
            yield Chunk(events, slice(None), events["_part"].to_numpy(), events["_position"].to_numpy())
        return
    coming, held, offered = iter(frames), pl.DataFrame(schema=_MERGED_BY), max(size // team.size, 1)
    while True:
        while len(held) <= offered and (more := next(coming, None)) is not None:
            held = stack([held, more])
        head = held[:offered]
        columns = {name: head[name].to_numpy() for name in ("_order", "_part", "_position")}
        last = (np.arange(len(head)) == offered - 1) & (len(held) > offered)  # What follows it is not yet known.
        offers = team.all_gather_arrays(columns | {"key": order_keys(head), "last": last})
        if not len(order := np.lexsort((joined(offers, "_order"), joined(offers, "key")))):
            return
        order = order[: np.flatnonzero(joined(offers, "last")[order]).min(initial=len(order)) + 1]
        first = sum(len(offer["key"]) for offer in offers[: team.rank])
        own = np.flatnonzero((first <= order) & (order < first + len(head)))
        events, held = held[: len(own)].with_columns(_order=own), held[len(own) :]
        yield Chunk(events, own, joined(offers, "_part")[order], joined(offers, "_position")[order])
