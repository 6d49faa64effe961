"""The search for a start time, on partitions that are only lists of times."""

import numpy as np
import polars as pl
import pytest

from nextwatch.stream.sources.kafka.seeking import offset_at

HOUR = 3600


def search(times, ts, sound=None):
    """The offset found, and the number of fetches of a hundred messages that it took."""
    events = pl.DataFrame({"ts": times, "_position": np.arange(len(times)), "sound": sound is None or sound})
    steps, read, fetches = offset_at(0, len(times), ts), None, 0
    try:
        while True:
            offset = steps.send(read)
            read, fetches = (events[offset : offset + 100].filter("sound"), min(offset + 100, len(times))), fetches + 1
    except StopIteration as stop:
        return stop.value, fetches


@pytest.mark.parametrize("ts", [-1, 0, 1, 500_000, 777_777, 999_999, 2_000_000])
def test_sound_clocks_give_the_very_offset_in_few_fetches(ts):
    offset, fetches = search(np.arange(1_000_000), ts)
    assert offset == min(max(ts, 0), 1_000_000) and fetches < 50


@pytest.mark.parametrize("seed", range(60))
def test_runs_of_wrong_clocks_skip_no_sound_event(seed):
    dice = np.random.default_rng(seed)
    times, ts = np.arange(100_000), int(dice.integers(100_000))
    wrong = np.zeros(len(times), bool)
    # The first probe is in the middle, and the last ones are near the place.
    for middle in 50_000, ts + dice.integers(-2000, 2000), *dice.integers(100_000, size=3):
        reach = dice.choice([10, 200, 500, 5000])
        run = slice(max(middle - reach, 0), max(middle + reach, 0))
        times[run] += dice.choice([9 * HOUR, -72 * HOUR])
        wrong[run] = True
    offset, _ = search(times, ts)
    assert not ((times >= ts) & ~wrong)[:offset].any()


def test_a_stale_run_far_before_the_place_does_not_make_it_begin_early():
    times = np.arange(100_000)
    times[45_000:55_000] -= 72 * HOUR
    assert search(times, 80_000)[0] == 80_000


def test_unreadable_messages_are_not_skipped():
    times = np.arange(20_000)
    assert search(times, 15_000, sound=times < 0)[0] == 0
    assert search(times, 15_000, sound=times < 9000)[0] == 9000
