"""Runs one contestant in one world, and judges its pages by the ground truth."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from harness.closed_loop.contestants import Contestant, OldSystem
from harness.closed_loop.world import STEP, Size, World
from nextwatch.simulation.site import DAY, START

TAKEOVER = START + DAY
EARLY, SETTLED = DAY // 8, DAY // 2  # the spans after the takeover and before the end
BEST = 0.2  # the share of the uploads that count as the best
REACH = 1 / 3  # An upload has been found when this share of its audience has been shown it.


class Result(NamedTuple):
    """Seconds and likes are expected values for a page, so the luck of the judged pages' own draws is not in them."""

    early_seconds: float
    settled_seconds: float
    overall_seconds: float  # Viewers run out of items, so what a contestant earns early it cannot earn later.
    best_uploads_found: float
    settled_likes: float


def run(enter: Callable[[World], Contestant], size: Size, seed: int) -> Result:
    """The old system serves the first day, and the contestant the rest."""
    world, steps = World(size, seed), []
    old_system = OldSystem(world)
    with contextlib.closing(enter(world)) as contestant:
        while world.now < world.end:
            contestant.learn(world.take_events())
            users = world.visitors()
            pages = (old_system if world.now < TAKEOVER else contestant).pages(users)
            steps.append(world.expected(users, pages))
            world.show(users, pages)
    seconds, likes = np.transpose(steps[(TAKEOVER - START) // STEP :])
    early, settled = slice(EARLY // STEP), slice(-SETTLED // STEP, None)
    found = best_uploads_found(world)
    return Result(seconds[early].mean(), seconds[settled].mean(), seconds.mean(), found, likes[settled].mean())


def best_uploads_found(world: World) -> float:
    """Judges the uploads that came after the takeover and before the settled span, so that each had time to be found.

    An upload's audience is the viewers of its topic and language who came after it. The best uploads are those that a
    first look by such a viewer gives the most seconds.
    """
    site, users = world.site, np.arange(world.size.users)[:, None]
    uploads = np.flatnonzero((site.uploaded > TAKEOVER) & (site.uploaded < world.end - SETTLED))
    audience = (site.taste[users] == site.topic[uploads]) & (site.user_language[users] == site.language[uploads])
    audience &= world.last_visit[users] >= site.uploaded[uploads]
    seconds = (audience * site.watch_probability(users, uploads) * site.expected_seconds(users, uploads)).max(axis=0)
    found = (audience & world.shown[:, uploads]).sum(axis=0) >= REACH * audience.sum(axis=0)
    return float(found[seconds > np.quantile(seconds, 1 - BEST)].mean())
