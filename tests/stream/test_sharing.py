"""Files that several ranks read together."""

import copy
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import configured, simulated
from harness.threads import on_ranks
from nextwatch.core.errors import InputError
from nextwatch.export import write_frames
from nextwatch.stream.formats import decoder
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.sources.files.replay import Replay, find_logs

CONFIG = configured()


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(decoder, "BLOCK", 30_000)


def read(ranks, logs, progress=None, frames=None):
    """The events of the first `frames` frames, put together again, and the progress."""

    def work(team):
        own = copy.deepcopy(progress or {})
        with Replay(CONFIG, find_logs(CONFIG, logs), own, chunk=300, team=team) as replay:
            shares = [events for _, events in zip(range(frames or 10**6), replay, strict=False)]
            assert frames or replay.done == replay.total
            return shares, own

    shares, progresses = zip(*on_ranks(ranks, work), strict=True)
    assert all(one == progresses[0] for one in progresses)
    whole = (pl.concat(parts, how="diagonal") for parts in zip(*shares, strict=True))
    ordered = [events.sort("_order").drop("_order") if ranks > 1 else events for events in whole]
    return pl.concat(ordered, how="diagonal"), progresses[0]


def same(first, second):
    assert_frame_equal(first, second, check_column_order=False)


@pytest.fixture
def logs():
    """They overlap in time, one is shuffled, and many events share an instant."""
    events = simulated(3000).with_columns(pl.col("ts").dt.truncate("20m"))
    write_frames([events[::3].sample(fraction=1, shuffle=True, seed=0)], Path("a.jsonl"))
    write_frames([events[1::3]], Path("b.csv"))
    write_frames([events[2::3]], Path("c.parquet"))
    write_frames([events[:1]], Path("d.jsonl"))
    with Path("a.jsonl").open("a") as file:
        file.write("broken\n")
    return ["a.jsonl", "b.csv", "c.parquet", "d.jsonl"]


@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_get_what_one_reader_does_and_any_number_goes_on_from_there(logs, ranks):
    expected, finished = read(1, logs)
    begun, progress = read(ranks, logs, frames=4)
    for others in (1, 3):
        rest, final = read(others, logs, progress)
        same(pl.concat([begun, rest], how="diagonal"), expected)
        assert final == finished and 0 < len(rest) < len(expected)


def test_a_block_is_normalised_once_but_for_the_first_of_a_file(logs, monkeypatch):
    sizes, normalise = [], Normaliser.normalise
    monkeypatch.setattr(Normaliser, "normalise", lambda self, batch: sizes.append(1) or normalise(self, batch))
    read(1, logs)
    alone, sizes[:] = len(sizes), []
    read(2, logs)
    assert alone > 8 and len(sizes) == alone + 2  # Two of the files have several blocks.


def test_every_rank_learns_how_dates_are_written_from_the_first_block():
    rows = ["13/01/2026 10:00,u,a", *["01/02/2026 10:00,u,a"] * 5000]
    Path("log.csv").write_text("\n".join(["ts,user_id,item_id", *rows, ""]))
    same(read(3, ["log.csv"])[0], read(1, ["log.csv"])[0])


@pytest.mark.parametrize(("rows", "words"), [("01/02/2026 10:00,u,a\n", "is ambiguous"), ("x,u,a\n", "cannot be used")])
def test_every_rank_refuses_what_one_has_found(rows, words):
    Path("good.csv").write_text("ts,user_id,item_id\n1767225600,u,a\n")
    Path("log.csv").write_text("ts,user_id,item_id\n" + rows * 500)

    def work(team):
        with pytest.raises(InputError, match=rf"log\.csv.*{words}"):
            Replay(CONFIG, find_logs(CONFIG, ["good.csv", "log.csv"]), team=team).__enter__()

    on_ranks(3, work)
