import numpy as np
import polars as pl
import pytest

from harness.helpers import SMALL, START, assert_same_state, configured
from nextwatch import Trainer
from nextwatch.core.rows import Rows
from nextwatch.core.settings import SECOND
from nextwatch.models.retrieval.pacing import FEWEST_PASSES, LONG_BUFFER, MOST_PASSES, SHORT_BUFFER, Pacer
from nextwatch.models.settings import RetrievalSettings
from nextwatch.stream.features.layout import WATCH_SAMPLE


def generalising(**settings):
    pacer = Pacer(RetrievalSettings(**settings))
    pacer.observe_gain(0, 10_000, passes=1)
    return pacer


def passes_at(rate, **settings):
    pacer = generalising(**settings)
    return [pacer.passes(256, int(n * 256 / rate * SECOND), False) for n in range(100)][-1]


def test_passes_follow_the_rate_of_watches_unless_they_are_set():
    assert passes_at(1) == MOST_PASSES
    assert passes_at(128) == pytest.approx(2.25)
    assert passes_at(100_000) == pytest.approx(FEWEST_PASSES, abs=0.01)
    assert passes_at(1, rehearsal=0) == 0 and passes_at(100_000, rehearsal=3) == 3


def test_a_burst_after_a_quiet_month_gets_only_an_hour_of_allowance():
    pacer = generalising()
    pacer.passes(1, 0, False)
    extra = sum(pacer.passes(10_000, 30 * 86400 * SECOND, False) - FEWEST_PASSES for _ in range(100))
    assert 10_000 * extra == pytest.approx(3600 * 256)


def test_the_buffer_grows_only_while_it_is_gone_over_many_times():
    pacer = Pacer(RetrievalSettings())
    assert pacer.buffer_size(0, 12) == LONG_BUFFER and pacer.buffer_size(0, 0.3) == SHORT_BUFFER
    assert pacer.buffer_size(200_000, 0.3) == 200_000
    assert Pacer(RetrievalSettings(rehearsal_size=50)).buffer_size(200_000, 12) == 50


def watches(items, users):
    return pl.DataFrame({"ts": START + np.arange(len(items)), "user_id": users, "item_id": items})


def trained(events, *rules, folder="model"):
    trainer = Trainer(configured(*SMALL, *rules), folder)
    trainer.feed(events)
    return trainer


def passes_at_the_end(items, users):
    """Over the last twenty batches of a stream with a watch a second."""
    events = watches(items, users)
    with trained(events[:-5120]) as trainer:
        before = trainer.status()["steps"]["retrieval"]
        trainer.feed(events[-5120:])
        return (trainer.status()["steps"]["retrieval"] - before) / 20 - 1


def test_rehearsal_goes_on_where_there_is_a_pattern():
    turn = np.arange(20_000)
    assert passes_at_the_end((turn % 200 + turn // 200) % 101, turn % 200) > MOST_PASSES - 1


def test_rehearsal_stops_where_it_would_memorise_noise():
    turn = np.arange(40_000)
    assert passes_at_the_end(np.random.default_rng(0).integers(2000, size=len(turn)), turn % 2000) < 2


def test_rehearsal_stops_where_the_items_turn_over():
    turn = np.arange(45_000)
    assert passes_at_the_end(turn // 100, turn) < 1


@pytest.mark.parametrize(("shift", "passes"), [(0, MOST_PASSES), (50, FEWEST_PASSES)])
def test_drift_alone_stops_rehearsal(shift, passes):
    head = np.zeros(10_000, WATCH_SAMPLE)
    head["popularity"], items = 0.01, np.arange(len(head))[:, None] % 100
    pacer = generalising()
    pacer.observe_drift(Rows(head, items + shift, None), Rows(head, items, None))
    assert [pacer.passes(1, now * SECOND, False) for now in (0, 1)][-1] == passes


def test_a_second_thread_changes_nothing():
    events = watches(np.arange(3000) % 47, np.arange(3000) % 300)
    one, two = (
        trained(events, f"threads={n}", "retrieval.rehearsal=4", folder=f"model{n}").towers.state() for n in (1, 2)
    )
    assert_same_state(one, two)
