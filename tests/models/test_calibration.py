"""The calibration alone, behind a ranker that never learns, so that it has to follow every change itself."""

import numpy as np
import pytest

from nextwatch.core.settings import SECOND
from nextwatch.models.ranking.calibration import Calibration, sigmoid
from nextwatch.models.ranking.watch_time import YOUNG, WatchTimeCalibration

BATCH, DAY = 256, 86400
TAILS = {
    "lognormal": lambda dice: dice.lognormal(3, 1, BATCH),
    "pareto": lambda dice: 10 + 30 * dice.pareto(2.2, BATCH),
}


def served(per_day, days, tail="lognormal", watch_rate=None, seconds=None, like_rate=None):
    """Predicted and true totals [batches, 3] of watches, seconds and likes, in the second half, and the shifts.

    There are `per_day` impressions, about a tenth of them watched. The last three arguments are factors, by the day.
    """
    dice, calibration = np.random.default_rng(0), Calibration(["watch", "watch_seconds", "like"])
    traffic, rows, watch_time, unknown = np.zeros(3), [], WatchTimeCalibration(), np.full(BATCH, np.nan)
    for day in np.arange(0, days, BATCH / per_day):
        factors = [factor(day) if factor else 1 for factor in (watch_rate, seconds, like_rate)]
        appeal = dice.normal(-2.3, 0.5, BATCH)
        logits = np.stack([appeal, np.log(30 * sigmoid(appeal)), appeal - 0.5], axis=1)
        watched, liked = (dice.random(BATCH) < factors[n] * sigmoid(logits[:, n]) for n in (0, 2))
        outcomes = np.array([np.ones(BATCH), watched, factors[1] * watched * TAILS[tail](dice)])
        actual, now = np.array([*outcomes[1:].sum(axis=1), liked.sum()]), int(day * DAY * SECOND)
        predicted = sigmoid(logits + calibration.shifts).T
        predicted[1] = watch_time.calibrated(logits[:, 1], predicted[0], unknown)
        rows.append([predicted.sum(axis=1), actual, [*calibration.shifts[::2], watch_time.terms[0, 0]]])
        traffic += [BATCH, *actual[:2]]
        gained = calibration.observe(logits, np.ones(BATCH), traffic, actual[2:], now)
        watch_time.observe(logits[:, 1], unknown, outcomes, np.ones(BATCH), gained, now)
    return np.swapaxes(rows[len(rows) // 2 :], 0, 1)


def pcoc(*arguments, **factors):
    predicted, actual, _ = served(*arguments, **factors)
    return predicted.sum(axis=0) / actual.sum(axis=0)


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("factor", [0.6, 1.6])
@pytest.mark.parametrize("changed", ["watch_rate", "seconds", "like_rate"])
def test_a_small_site_is_calibrated_across_a_change_between_days(changed, factor, tail):
    change = {changed: lambda day: factor if day >= 4 else 1}
    assert pcoc(40_000, 8, tail, **change) == pytest.approx([1, 1, 1], abs=0.05)


def test_a_young_model_is_calibrated_while_traffic_drifts():
    assert pcoc(10_000, 4, seconds=lambda day: 0.85**day) == pytest.approx([1, 1, 1], abs=0.05)


def test_a_large_site_is_calibrated_across_a_change_within_the_day():
    assert pcoc(1_000_000, 1, seconds=lambda day: 0.6 if day >= 0.5 else 1) == pytest.approx([1, 1, 1], abs=0.04)


def test_steady_traffic_on_a_large_site_leaves_the_shifts_steady():
    *_, shifts = served(20_000_000, 0.05)
    assert shifts.std(axis=0).max() < 0.015


def by_length(power, longest_seen, hours=1):
    """Predicted over true seconds for a clip and a film. A watch lasts for that power of half the video's duration.

    The ranker takes every watch to last as long as an average one of a clip.
    """
    dice, watch_time, flat = np.random.default_rng(0), WatchTimeCalibration(), np.full(BATCH, np.log(0.2 * 100**power))
    for now in np.linspace(0, hours * 3600 * SECOND, 2000).astype(int):
        durations = np.where(dice.random(BATCH) < 0.05, 7200, dice.uniform(10, 600, BATCH))
        watched = dice.random(BATCH) < 0.2
        outcomes = np.array([np.ones(BATCH), watched, watched * (durations / 2) ** power * dice.uniform(0, 2, BATCH)])
        outcomes *= durations <= longest_seen
        watch_time.observe(flat, durations, outcomes, np.ones(BATCH), outcomes[2, durations < 1000].sum(), now)
    true = [np.mean((np.arange(10, 600) / 2) ** power), 3600**power]
    return watch_time.calibrated(flat[:2], np.full(2, 0.2), np.array([300, 7200])) / 0.2 / true


@pytest.mark.parametrize("power", [0.5, 1])
@pytest.mark.parametrize("longest_seen", [600, 7200])
def test_clips_and_films_are_both_calibrated_before_and_after_the_first_films_end(power, longest_seen):
    assert by_length(power, longest_seen) == pytest.approx([1, 1], abs=0.06)


def test_an_older_model_leaves_a_length_that_it_has_never_seen_to_the_ranker():
    _, film = by_length(1, 600, hours=2 * YOUNG / SECOND / 3600)
    assert film == pytest.approx(152 / 3600, rel=0.05)
