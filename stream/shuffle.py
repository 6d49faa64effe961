"""Among several ranks, sends each event to the rank that holds its user."""

import io
from collections.abc import Iterator

import numpy as np
import polars as pl

from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import joined
from nextwatch.core.team import Team, rank_of
from nextwatch.stream.pipeline import Pipeline
from nextwatch.stream.schema import ACCEPTED, EVENT, ITEM, TICK, USER
from nextwatch.stream.screening.clock import TIMING, timing_of
from nextwatch.stream.sources.ordering import in_order, stack

FIRST_ROUND = 1024  # events
GROWTH = 64  # Later, a round has at most one event for so many that the model has had.
_STAMPS = ("now", "watermark", "steady")
_NOTHING = pl.DataFrame(
    schema={"ts": pl.Int64, "type": pl.UInt8, "_fate": pl.UInt8, "_catalogue": pl.Boolean, "_order": pl.Int64}
)


class Shuffle:
    """A hash shuffle by user, so that it does not matter how topics are keyed or partitioned.

    Every rank screens the times of all events, so each gets the time and the fate that a single trainer would give it.
    The events are then cut into rounds, of up to `size` for each rank, after each of which the ranks synchronise.
    """

    def __init__(self, team: Team, pipeline: Pipeline, size: int) -> None:
        self._team, self._pipeline, self._round = team, pipeline, size * team.size

    def rounds(self, events: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """This rank's events of each round. Each ends in a tick, so a rank with no traffic keeps time too.

        `events` are what this rank alone has read, with their `_order` among all. Without that column, every rank
        has been given the same.
        """
        if len(events) and "_order" not in events.columns:
            events = events.with_columns(_order=pl.int_range(pl.len())).gather_every(self._team.size, self._team.rank)
        events, timeline = self._screened(stack([_NOTHING, events]))
        mine = self._exchanged(events)
        for start, stop in self._cuts(len(timeline), self._team.broadcast(self._pipeline.event_counts.events_read)):
            first, last = np.searchsorted(mine["_order"].to_numpy(), [start, stop]).tolist()
            tick = {f"_{name}": timeline[name][stop - 1].item() for name in _STAMPS}
            tick |= {"type": TICK, "_fate": ACCEPTED, "_copy": True}
            yield stack([mine[first:last], pl.DataFrame([tick], {name: mine.schema[name] for name in tick})])
            self._hand_over(mine[first:last])

    def _cuts(self, events: int, earlier: int) -> Iterator[tuple[int, int]]:
        """A young model has short rounds. In a long one, each rank would give its embeddings a meaning of its own."""
        start = 0
        while left := events - start:
            longest = min(max((earlier + start) // GROWTH, FIRST_ROUND), self._round)
            stop = start + left // -(-left // longest)
            yield start, stop
            start = stop

    def _screened(self, events: pl.DataFrame) -> tuple[pl.DataFrame, Array]:
        """The events with their time, their fate and their place among all ranks' events; and the times of those."""
        heads = timing_of(events)
        own = {name: heads[name] for name in TIMING} | {"order": events["_order"].to_numpy()}
        everyones = self._team.all_gather_arrays(own)
        order = np.argsort(joined(everyones, "order"), kind="stable")
        timeline, places = np.zeros(len(order), EVENT), np.empty_like(order)
        for name in TIMING:
            timeline[name] = joined(everyones, name)[order]
        self._pipeline.screen(timeline)
        places[order] = np.arange(len(order))
        places = places[sum(len(one["order"]) for one in everyones[: self._team.rank]) :][: len(events)]
        stamps = {f"_{name}": timeline[name][places] for name in (*_STAMPS, "fate")}
        ts = pl.Series(timeline["ts"][places]).replace(NO_TIME, None)
        return events.with_columns(**stamps, ts=ts, _order=places, _copy=False), timeline

    def _exchanged(self, events: pl.DataFrame) -> pl.DataFrame:
        """Bad events go to the leader, which keeps the dead letters. Every other rank gets a copy of an item event."""
        good = events["_fate"].to_numpy() == ACCEPTED
        users = hash_text(events["user_id"]) if "user_id" in events.columns else np.zeros(len(events), np.int64)
        ranks, items = rank_of(users * good, self._team.size), good & (events["type"].to_numpy() == ITEM)
        notices, senders = _merge_notices(events.with_columns(_rank=ranks).filter(good))
        messages = []
        for rank in range(self._team.size):
            copies = events.filter(items & (ranks != rank)).drop("user_id", strict=False).with_columns(_copy=True)
            parts = [events.filter(ranks == rank), copies, notices.filter(senders != rank)]
            stack(parts).write_ipc_stream(message := io.BytesIO())
            messages.append(message.getvalue())
        mine = stack([pl.read_ipc_stream(message) for message in self._team.all_to_all(messages)])
        return in_order(mine, mine["_order"].to_numpy())

    def _hand_over(self, events: pl.DataFrame) -> None:
        """After a round, send the histories that merges have left with other ranks' users to those ranks."""
        features, team = self._pipeline.features, self._team
        users = np.unique(hash_text(events["_merge_into"].drop_nulls()))
        users = users[(rank_of(users, team.size) != team.rank) & (features.users.table.find(users) >= 0)]
        if team.anyone(len(users) > 0):
            moving = features.new_users()
            moving.take_over(features.users, users)
            for state in team.all_gather_arrays(moving.state()):
                moving.restore(state)
                users = moving.table.owners
                features.users.take_over(moving, users[rank_of(users, team.size) == team.rank])


def _merge_notices(events: pl.DataFrame) -> tuple[pl.DataFrame, Array]:
    """A copy of each merge and forget for the other ranks, and the rank that has the event itself.

    A merge takes place on whichever rank has the history, which is handed over when the round ends. A forget must
    reach a history that is waiting for that, so its copy is a merge into nobody.
    """
    absent = {"user_id": pl.String, "merge_from": pl.String, "forget": pl.Boolean}
    events = events.filter(pl.col("type") == USER).with_columns(
        pl.lit(None, dtype).alias(name) for name, dtype in absent.items() if name not in events.columns
    )
    forget = pl.col("forget").fill_null(False)
    events = events.filter(pl.col("user_id").is_not_null() & (forget | pl.col("merge_from").is_not_null()))
    notices = events.select(
        *("ts", "type", "_fate", "_catalogue", "_order", *(f"_{name}" for name in _STAMPS)),
        merge_from=pl.when(forget).then("user_id").otherwise("merge_from"),
        _merge_into=pl.when(~forget).then("user_id"),
    )
    return notices.with_columns(_copy=True), events["_rank"].to_numpy()
