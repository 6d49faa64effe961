"""What the join keeps on disk gives the same samples as memory would, within a budget."""

import gc
import random
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.helpers import KEEP_ALL, START, clean, configured, event, sample, shown, watch
from nextwatch.stream.join.disk import index
from nextwatch.stream.join.disk.folder import SegmentFolder
from nextwatch.stream.join.disk.segment import Segment
from nextwatch.stream.pipeline import Pipeline
from nextwatch.stream.sampling import sample_table

HOUR = 3600
SPILLING = "memory.join=400kB"
DEPTH = 'features.depth={kind="number", owner="context"}'


@pytest.fixture
def one_folder(monkeypatch):
    """A pipeline that is restarted finds the segments of the one before."""
    monkeypatch.setattr(SegmentFolder, "path", Path("segments").absolute())


def unruly(dice, pages=1500):
    """Few users and items, so that they meet again. There are films, likes, forgets, repeats and long delays."""
    timed = [(at, event("user", at, f"steady{at % 7}", None)) for at in range(0, 16 * HOUR, 20)]

    def deliver(at, sent):
        delay = dice.choice([0] * 8 + [dice.uniform(0, 600), dice.uniform(0, 5 * HOUR)])
        timed.append((at + delay, sent))
        if dice.random() < 0.1:
            again = sent | {"depth": dice.random()} if sent["type"] == "impression" else sent
            timed.append((at + delay + dice.choice([1, 250, 2 * HOUR]), again))

    for page in range(pages):
        user, at = f"u{dice.randrange(40)}", dice.choice([dice.uniform(0, 8 * HOUR), dice.uniform(HOUR, HOUR + 1200)])
        if dice.random() < 0.02:
            timed.append((at + 900, event("user", at, user, None, forget=True)))
        for item in dice.sample(range(60), 3):
            keys = {"user": user, "item": f"i{item}", "request_id": f"r{page}" if page % 3 else None}
            deliver(at, shown(at, **keys, depth=dice.random()))
            start = at + dice.choice([1, 1, 1, 2000, 5000])
            for seconds in dice.choice([[]] * 8 + [[20], [30, 60, 500], [7200], range(900, 9000, 900)]):
                deliver(start + seconds, watch(start + seconds, **keys, watch_seconds=seconds))
            if dice.random() < 0.05:
                deliver(start + 700, event("action", start + 700, **keys, action="like"))
    return [sent for _, sent in sorted(timed, key=lambda pair: pair[0])]


@pytest.mark.parametrize("seed", [0, 2])
def test_the_samples_are_the_same_from_disk_as_from_memory_however_chunked_and_restarted(seed, one_folder, monkeypatch):
    dice, rules = random.Random(seed), (DEPTH, "objectives.like=1", "sampling.negative_ratio=2")
    events = unruly(dice)
    expected, cuts = sample(events, *rules), dice.sample(range(len(events)), 60)
    assert not Path("segments").exists() and expected.samples["late"].sum() > 500
    monkeypatch.setattr(sample_table, "_IDS_IN_PART", 1000)
    found = sample(events, *rules, SPILLING, cuts=cuts, restarts=cuts[::4])
    assert len(list(Path("segments").iterdir())) > 100
    assert_frame_equal(found.samples, expected.samples, check_exact=True)
    assert found.counts == expected.counts


def films(count=6000):
    """Every other impression is watched to the end, which is reported up to three hours later."""
    dice, events = random.Random(0), []
    for n in range(count):
        events.append(shown(2 * n, f"u{n}", "film"))
        seconds = dice.randrange(600, 3 * HOUR)
        events += [watch(2 * n + seconds, f"u{n}", "film", watch_seconds=seconds)] * (n % 2)
    return sorted(events, key=lambda sent: sent["ts"])


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def test_a_full_disk_thins_old_samples_without_bias_and_says_so(one_folder, caplog):
    events, budget = films(), 1_000_000
    whole = sample(events, KEEP_ALL, SPILLING).samples
    assert size_of("segments") > 1.2 * budget and "join.disk" not in caplog.text
    Path("segments").rename("whole")
    thinned = sample(events, KEEP_ALL, SPILLING, f"join.disk={budget}").samples
    assert size_of("segments") <= budget and "join.disk is full" in caplog.text
    assert thinned.filter(~pl.col("late")).equals(whole.filter(~pl.col("late")))
    late = thinned.filter("late")
    assert len(late) < 0.9 * whole["late"].sum()
    for band in (pl.col("watch_seconds") <= HOUR, pl.col("watch_seconds") > 2 * HOUR):
        seconds, weight = late.filter(band).select("watch_seconds", "weight").to_numpy().T
        error = np.sqrt(np.sum(seconds**2 * weight * (weight - 1)))
        assert seconds @ weight == pytest.approx(whole.filter(band)["watch_seconds"].sum(), abs=3 * error + 1)


def test_the_budget_holds_where_there_are_no_samples_to_thin(one_folder, caplog):
    sample([watch(at, f"u{at}") for at in range(5000)], SPILLING, "join.disk=200kB")
    assert size_of("segments") <= 200_000 and "join.disk is full" in caplog.text


def run(pipeline, events, config):
    return [samples.impressions for samples in pipeline.in_strides(clean(events, config), 4096)]


def test_old_segments_are_removed_and_a_temporary_folder_goes_with_its_pipeline():
    config = configured(SPILLING, "join.horizon=10m", "join.lateness=20m", "input.max_watch_time=10m")
    pipeline, sizes = Pipeline(config, print), []
    for hour in range(4):
        run(pipeline, [shown(hour * HOUR + at, f"u{at}", watched=True) for at in range(0, HOUR, 2)], config)
        sizes.append(size_of(folder := pipeline.segments.path))
    assert 0 < sizes[-1] < 1.2 * sizes[1]
    del pipeline
    gc.collect()
    assert not folder.exists()


def test_what_has_been_too_late_stays_so_when_the_lateness_is_raised():
    short, events = configured("join.lateness=1h"), [watch(at, f"u{at % 53}") for at in range(0, 6 * HOUR, 10)]
    before, after = Pipeline(short, print), Pipeline(configured(), lambda letters: None)
    run(before, events, short)
    after.restore(before.state())
    run(after, [watch(5, "old"), watch(5.5 * HOUR, "recent")], short)
    assert (after.counts()["too_late"], after.counts()["accepted"]) == (1, len(events) + 1)


def overwrite_a_block(path):
    content = path.read_bytes()
    at = content.index(b"\x28\xb5\x2f\xfd") + 50  # A zstd frame begins with these bytes.
    path.write_bytes(content[:at] + bytes(99) + content[at + 99 :])


def flip_a_bit_of_the_index(path):
    content = bytearray(path.read_bytes())
    content[content.index(Segment(path).keys.tobytes()) + 7] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "index": flip_a_bit_of_the_index,
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "torn": lambda path: path.write_bytes(path.read_bytes()[:-500]),
    "overwritten": overwrite_a_block,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_segment_costs_only_what_it_held_and_is_logged(damage, caplog):
    config, events = configured(KEEP_ALL, SPILLING), films(1000)
    pipeline, later = Pipeline(config, print), [sent for sent in events if sent["ts"] > (START + 2000) * 1000]
    run(pipeline, events[: -len(later)], config)
    DAMAGE[damage](pipeline.segments.path / pipeline.pending.spilled_kept.names[3])
    corrections = sum(rows.head["late"].sum() for rows in run(pipeline, later, config))
    assert len(later) - 32 <= corrections < len(later) and caplog.text.count("is missing or damaged") == 1


def test_the_index_finds_every_row_also_where_one_key_has_most_of_them():
    dice = np.random.default_rng(0)
    keys = np.where(dice.random(20_000) < 0.6, 7, dice.integers(-(2**63), 2**63, 20_000))
    built = np.sort(index.index_of(keys, 0, np.arange(len(keys))))
    for wanted in (keys[keys != 7], keys[:50], dice.integers(2**63, size=100), np.array([-(2**63), 0, 2**63 - 1])):
        assert index.search(built, wanted).tolist() == np.flatnonzero(np.isin(keys, wanted)).tolist()
