"""The served list, judged by the simulator's ground truth while it learns from its own pages."""

from functools import partial

import numpy as np
import polars as pl
import pytest

from harness.closed_loop.bandit import Bandit
from harness.closed_loop.contestants import OldSystem, Oracle, Trending
from harness.closed_loop.loop import run
from harness.closed_loop.served import Recommend
from harness.closed_loop.world import ATTENTION, FATIGUE, SLOTS, Size, World
from harness.helpers import SMALL

pytestmark = pytest.mark.quality

SIZE = Size(users=600, items=2000, days=2, pages_per_step=30)
SETTINGS = (*SMALL, "serving.candidates=100")  # for speed


def result_of(contestant, **options):
    return run(partial(contestant, **options), SIZE, seed=0)


@pytest.fixture(scope="module")
def served():
    return result_of(Recommend, settings=SETTINGS)


@pytest.fixture(scope="module")
def baselines():
    return [result_of(OldSystem), result_of(Trending)]


def test_the_served_list_beats_the_old_system_and_trending(served, baselines):
    for baseline in baselines:
        assert served.early_seconds > 1.3 * baseline.early_seconds
        assert served.settled_seconds > 1.3 * baseline.settled_seconds


def test_the_served_list_stays_below_the_oracle(served):
    oracle = result_of(Oracle)
    assert served.early_seconds < oracle.early_seconds and served.overall_seconds < oracle.overall_seconds


def test_exploration_finds_more_of_the_best_uploads(served):
    assert served.best_uploads_found > result_of(Recommend, settings=SETTINGS, explore=False).best_uploads_found + 0.05


def test_the_bandit_is_a_stronger_baseline_than_the_others(baselines):
    assert result_of(Bandit).overall_seconds > 1.3 * max(baseline.overall_seconds for baseline in baselines)


def test_the_expected_seconds_and_likes_are_what_the_viewers_draw():
    world, expected = World(Size(users=3000, items=200, days=1, pages_per_step=2000), seed=0), np.zeros(2)
    for _ in range(20):
        users = world.visitors()
        pages = OldSystem(world).pages(users)
        expected += len(users) * np.array(world.expected(users, pages))
        world.show(users, pages)
    world.now = world.end  # so that the last watches have ended
    events = world.take_events()
    watches = events.filter(type="watch").group_by("request_id", "item_id").agg(pl.max("watch_seconds"))
    assert watches["watch_seconds"].sum() == pytest.approx(expected[0], rel=0.03)
    assert len(events.filter(action="like")) == pytest.approx(expected[1], rel=0.08)


def test_viewers_look_at_the_top_tire_of_what_they_pass_over_and_watch_nothing_twice():
    world, users = World(Size(users=20_000, items=20), seed=0), np.arange(20_000)
    pages = np.tile(np.flatnonzero(world.site.uploaded < world.now)[:SLOTS], (len(users), 1))
    before = world.watch_probability(users, pages)
    world.show(users, pages)
    watched, left = world.watched[users[:, None], pages], world.watch_probability(users, pages) / before
    tired = np.isclose(left, FATIGUE)
    assert (watched | tired).mean(axis=0) == pytest.approx(ATTENTION, abs=0.02)
    assert watched.any() and not left[watched].any() and (left[~watched & ~tired] == 1).all()
