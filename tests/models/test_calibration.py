"""The calibration alone, behind a ranker that never learns, so that it has to follow every change itself."""

import numpy as np
import pytest

from nextwatch.core.settings import SECOND
from nextwatch.models.ranking.calibration import Calibration, sigmoid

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
    traffic, rows = np.zeros(3), []
    for day in np.arange(0, days, BATCH / per_day):
        factors = [factor(day) if factor else 1 for factor in (watch_rate, seconds, like_rate)]
        appeal = dice.normal(-2.3, 0.5, BATCH)
        logits = np.stack([appeal, np.log(30 * sigmoid(appeal)), appeal - 0.5], axis=1)
        watched, liked = (dice.random(BATCH) < factors[n] * sigmoid(logits[:, n]) for n in (0, 2))
        actual = np.array([watched.sum(), factors[1] * watched @ TAILS[tail](dice), liked.sum()])
        shifted = logits + calibration.shifts
        predicted = np.where([False, True, False], np.exp(shifted), sigmoid(shifted)).sum(axis=0)
        rows.append([predicted, actual, calibration.shifts.copy()])
        traffic += [BATCH, *actual[:2]]
        calibration.observe(logits, np.ones(BATCH), traffic, actual[2:], int(day * DAY * SECOND))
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
