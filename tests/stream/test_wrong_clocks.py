"""A minority of wrong clocks costs at most its own events: in order of arrival, from partitions, and from files."""

import json
import random

import numpy as np
import polars as pl
import pytest

from harness.helpers import (
    FEW_STEPS,
    KEEP_ALL,
    SMALL,
    START,
    clean,
    configured,
    event,
    sample,
    shown,
    time_passes,
    watch,
)
from nextwatch import InputError, Trainer
from nextwatch.core.hashing import hash_text
from nextwatch.core.settings import SECOND
from nextwatch.stream.pipeline import Pipeline
from nextwatch.stream.sources.kafka.merge import Merger

HOUR, DAY = 3600, 86400
PAGES, PAGE = 2000, 3


def traffic(dice, gap):
    """Pages about `gap` seconds apart, as (time, event). A third of the impressions are watched."""
    timed, at = [], 0
    for page in range(PAGES):
        at, user = at + dice.expovariate(1 / gap), f"u{dice.randrange(500)}"
        for item in dice.sample(range(50), PAGE):
            timed.append((at, shown(at, user, f"i{item}", request_id=f"r{page}")))
            if dice.random() < 1 / 3:
                end = at + dice.uniform(1, 60)
                timed.append((end, watch(end, user, f"i{item}", request_id=f"r{page}", watch_seconds=1)))
    return sorted(timed, key=lambda pair: pair[0])


def with_wrong_clocks(dice, timed):
    """The events in order of arrival, with those of some users called "wrong" among them."""
    length, wrong = timed[-1][0], []
    offset = dice.choice([1, 1, -1]) * dice.choice([50 * 60, 9 * HOUR, 20 * DAY])
    start = dice.choice([0, length, dice.uniform(0, length), dice.uniform(0, length)])
    shape = dice.choice(["page", "device", "burst", "host", "skews"])
    if shape == "page":
        wrong = [(start, start + offset, 0)] * 20
    elif shape == "device":  # It uploads what it has gathered, all at once.
        wrong = [(start, start + offset + n / 10, 0) for n in range(2000)]
    elif shape == "burst":
        wrong = [(start, start + offset + n * dice.choice([0.1, 1]), n) for n in range(400)]
    for n in range(PAGES // 5 if shape in ("host", "skews") else 0):
        at = dice.uniform(0, length)
        wrong.append((at, at + offset * (dice.random() if shape == "skews" else 1), n))
    wrong = [(at - 1e-6, shown(ts, f"wrong{user}", f"x{n}")) for n, (at, ts, user) in enumerate(wrong)]
    return [sent for _, sent in sorted(timed + wrong, key=lambda pair: pair[0])]


def stream(seed):
    dice = random.Random(seed)
    timed = traffic(dice, dice.choice([2, 10, 40]))
    return dice, [sent for _, sent in timed], with_wrong_clocks(dice, timed)


def outcomes(samples):
    """Each sound impression's total, whether it came in the window or as a correction."""
    sound = samples.filter(~pl.col("user_id").str.starts_with("wrong"))
    return sorted(sound.group_by("request_id", "item_id").agg(pl.sum("watched", "watch_seconds")).rows())


def assert_only_wrong_events_are_lost(events, sound):
    samples, _, letters = sample(events, KEEP_ALL)
    lost = [json.loads(letter["event"]) for letter in letters if not letter["user_id"].startswith("wrong")]
    # Where a crowd of wrong clocks comes before all others, it takes two sound pages to show that.
    pages = {sent["request_id"] for sent in lost}
    assert len(pages) <= 2 * all(sent["user_id"].startswith("wrong") for sent in events[:30])
    expected = outcomes(sample(sound, KEEP_ALL).samples)
    assert [row for row in outcomes(samples) if row[0] not in pages] == [row for row in expected if row[0] not in pages]
    config = configured(KEEP_ALL)
    head = Pipeline(config, lambda letters: None).process(clean(events, config)).impressions.head
    assert not np.isin(head["user"][head["unheard"]], hash_text(pl.Series(sent["user_id"] for sent in sound))).any()


@pytest.mark.parametrize("seed", range(40))
def test_in_order_of_arrival(seed):
    _, sound, events = stream(seed)
    assert_only_wrong_events_are_lost(events, sound)

    # Wherever the wrong ones came, time is right again, and windows close, once sound ones have followed.
    config, end = configured(), sound[-1]["ts"] // 1000 - START
    pipeline = Pipeline(config, lambda letters: None)
    pipeline.process(clean(events + [watch(end + n, f"u{n}") for n in range(1, 1500)], config))
    assert pipeline.clock.now == pytest.approx((START + end + 1500) * SECOND, abs=60 * SECOND)
    assert pipeline.counts()["open_windows"] == 0


def merged(partitions, fetch):
    """As a Kafka source merges a backlog, when it gets `fetch` events of a partition at a time."""
    config = configured()
    merger = Merger(Pipeline(config, print).clock)
    merger.lanes = {number: merger.new_lane() for number in range(len(partitions))}
    frames = [clean(events, config).with_columns(partition=number) for number, events in enumerate(partitions)]
    for start in range(0, max(map(len, frames)) + fetch, fetch):
        for number, frame in enumerate(frames):
            merger.lanes[number].add(frame[start : start + fetch])
        caught_up = {number: start + fetch >= len(frame) for number, frame in enumerate(frames)}
        while (released := merger.release(caught_up, final=True)) is not None:
            yield from (partitions[number][row] for number, row in released.select("partition", "_position").rows())


@pytest.mark.parametrize("seed", range(100, 130))
def test_from_the_partitions_of_a_backlog(seed):
    dice, sound, events = stream(seed)
    partitions = [[] for _ in range(dice.choice([2, 4]))]
    for sent in events:
        partitions[int(sent["user_id"][1:]) % len(partitions) if sent["user_id"][0] == "u" else 0].append(sent)
    found = list(merged(partitions, dice.choice([100, 5000])))
    assert len(found) == len(events)
    assert_only_wrong_events_are_lost(found, sound)


def test_a_stale_batch_takes_no_earlier_event_of_its_partition_out_of_order():
    sound = [watch(10 * n, f"u{n}") for n in range(8000)]
    stale = [watch(n - 3 * DAY, f"wrong{n}") for n in range(20_000)]
    found = merged([[*sound[:6000:2], *stale, *sound[6000::2]], sound[1::2]], 5000)
    assert [sent for sent in found if sent["user_id"][0] == "u"] == sound


def replay(trainer, name, events):
    pl.DataFrame(events, infer_schema_length=None).write_parquet(name)
    trainer.replay([name])
    return trainer.counts()


@pytest.mark.parametrize("seed", range(200, 215))
def test_from_one_sorted_log_after_another(seed):
    dice = random.Random(seed)
    timed = traffic(dice, dice.choice([10, 40]))
    first, second = timed[: len(timed) * 2 // 3], [sent for _, sent in timed[len(timed) * 2 // 3 :]]
    first = with_wrong_clocks(dice, first)
    with Trainer(configured(*SMALL, "retrieval.max_wait=1d", "ranker.max_wait=1d"), "model") as trainer:
        replay(trainer, "first.parquet", first)
        assert replay(trainer, "second.parquet", second)["accepted"] == len(first) + len(second)
        assert trainer.pipeline.clock.now == pytest.approx(second[-1]["ts"] * 1000, abs=600 * SECOND)


@pytest.mark.parametrize("hours", [(0, 12), (9, 12), (0, 36), (9, 120)])
def test_a_second_hosts_log_of_the_same_hours_is_refused_before_anything_is_learned(hours):
    def host(name, start, stop):
        return [watch(at, f"{name}{at % 53}") for at in range(start * HOUR, stop * HOUR, 20)]

    with Trainer(configured(*FEW_STEPS, "join.lateness=65m"), "model") as trainer:
        before = replay(trainer, "a.parquet", host("a", 0, 12))
        for _ in range(2):  # It is not marked as finished.
            with pytest.raises(InputError, match=r"b\.parquet.*too late.*together"):
                replay(trainer, "b.parquet", host("b", *hours))
        assert trainer.counts() == before
        stragglers = host("c", 12, 24) + host("c", -200, -196)
        assert replay(trainer, "c.parquet", stragglers)["too_late"] == 720


def test_a_second_hosts_log_of_the_last_day_is_learned_once():
    def host(name):
        return [watch(at, f"{name}{at % 53}") for at in range(0, 12 * HOUR, 20)]

    with Trainer(configured(*FEW_STEPS), "model") as trainer:
        replay(trainer, "a.parquet", host("a"))
        counts = replay(trainer, "b.parquet", host("b") + host("a")[:100])
    assert (counts["accepted"], counts["duplicate"], counts["too_late"]) == (4320, 100, 0)


@pytest.mark.parametrize(("count", "apart"), [(480, 30), (40, 60), (120_000, 0.01)])
def test_one_device_moves_no_time_however_much_it_sends(count, apart):
    config = configured()
    pipeline = Pipeline(config, print)
    pipeline.process(clean([watch(at, f"u{at % 53}") for at in range(0, DAY, 20)], config))
    ahead = (START + DAY + 2 * HOUR) * 1000 + pl.int_range(count) * int(apart * 1000)
    pipeline.process(clean(pl.select(ts=ahead, type=pl.lit("user"), user_id=pl.lit("wrong")), config))
    assert pipeline.clock.watermark <= pipeline.clock.now <= (START + DAY) * SECOND


def test_a_short_burst_closes_no_window_however_large_it_is():
    sound = [sent for _, sent in traffic(random.Random(0), 2)]
    burst = [shown(4000 + n / 100, f"wrong{n}", "x") for n in range(3000)]
    found, expected = (sample(events, KEEP_ALL).samples for events in (sound[:2000] + burst + sound[2000:], sound))
    columns = "ts", "user_id", "item_id", "watched", "late"
    assert found.filter(pl.col("item_id") != "x").select(columns).equals(expected.select(columns))


def test_what_is_not_too_late_is_still_known_as_a_duplicate_while_the_watermark_waits():
    day = [watch(10 * n, f"u{n}") for n in range(5000)]
    lull = [watch(50_000 + 200 * n, f"v{n}") for n in range(100)]
    counts = sample([*day, *lull, day[-1], lull[0], day[0]], "join.lateness=65m").counts
    assert (counts["accepted"], counts["duplicate"], counts["too_late"]) == (5100, 2, 1)


def test_what_a_wrong_clock_says_of_an_item_can_be_corrected():
    events = [
        *time_passes(0, 100),
        shown(20 * DAY, "wrong", channel="old", available=True),
        event("item", 110, None, channel="new", available=False),
        shown(111),
    ]
    config = configured()
    pipeline = Pipeline(config, print)
    pipeline.process(clean(events, config))
    assert pipeline.features.catalogue.table["items"]["withdrawn"][0]
    assert sample(events, KEEP_ALL).samples.filter(user_id="u")["channel"].to_list() == ["new"]


def test_training_and_serving_go_on_after_the_clock_has_gone_back():
    def watches(times, item):
        return [watch(at, f"u{n % 97}", item) for n, at in enumerate(times)]

    with Trainer(configured(*SMALL), "model") as trainer:
        trainer.feed(watches(range(0, DAY, 20), "old") + watches(range(20 * DAY, 20 * DAY + 2000, 20), "wrong"))
        assert trainer.pipeline.clock.now > (START + 20 * DAY) * SECOND
        steps = trainer.status()["steps"]["retrieval"]
        trainer.feed(watches(range(DAY, DAY + 4 * HOUR, 20), "new"))
        assert trainer.status()["steps"]["retrieval"] > steps + 40  # one for each five minutes
        found = trainer.recommender().retrieve(["stranger"], 3)
        assert found["item_id"][0] == "new" and found["score"].is_finite().all()


def test_chunks_and_restarts_change_nothing_that_wrong_clocks_do():
    cuts = range(0, 8000, 377)
    for seed in range(6):
        _, _, events = stream(seed)
        whole, pieces = sample(events), sample(events, cuts=cuts, restarts=cuts[::3])
        assert whole.samples.equals(pieces.samples) and whole.counts == pieces.counts
