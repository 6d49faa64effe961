import itertools

import numpy as np
import polars as pl
import pytest

from nextwatch.evaluation import measures
from nextwatch.evaluation.ordering import Requests, ordered_pairs
from nextwatch.evaluation.ratios import PERIODS, Jackknife, Ratio


@pytest.mark.parametrize("seed", range(3))
def test_concordance_is_the_share_of_pairs_in_order(seed):
    actual, predicted = np.random.default_rng(seed).integers([[2 + 3 * seed], [7]], size=(2, 60))
    pairs = [
        (p > q) + (p == q) / 2
        for (a, p), (b, q) in itertools.permutations(zip(actual, predicted, strict=True), 2)
        if a > b
    ]
    assert measures.concordance(actual, predicted) == pytest.approx(np.mean(pairs))
    assert measures.concordance(actual, 0 * predicted) == 0.5 and measures.concordance(0 * actual, predicted) is None


def test_the_per_user_loss_is_the_share_of_watch_time_that_was_outscored():
    table = pl.DataFrame(
        {"user": [1, 1, 1, 1, 2], "expected": [4.0, 3, 2, 1, 9], "seconds": [10, 0, 30, 0, 0], "ts": 0}
    )
    assert measures.per_user_loss(table.with_columns(watched=pl.col("seconds") > 0)).value == 30 / (2 * 10 + 2 * 30)


@pytest.mark.parametrize("seed", range(3))
def test_auc_and_ndcg_in_a_request_are_means_over_requests_and_over_the_orders_of_ties(seed):
    dice = np.random.default_rng(seed)
    keys, scores, seconds = dice.integers(40, size=110), dice.integers(3, size=110), dice.choice([0, 0, 5, 40], 110)

    def dcg(gains):
        return sum(gain / np.log2(place + 2) for place, gain in enumerate(gains))

    aucs, ndcgs = [], []
    for rows in (np.flatnonzero(keys == key) for key in set(keys)):
        aucs.append(measures.concordance(seconds[rows] > 0, scores[rows]))
        if len(set(seconds[rows])) > 1:
            orders = [sorted(order, key=lambda row: -scores[row]) for order in itertools.permutations(rows)]
            ndcgs.append(np.mean([dcg(seconds[order]) for order in orders]) / dcg(sorted(seconds[rows])[::-1]))
    requests = Requests(keys, scores)
    assert requests.auc(seconds > 0).value == pytest.approx(np.mean([auc for auc in aucs if auc is not None]))
    assert requests.ndcg(seconds).value == pytest.approx(np.mean(ndcgs))
    assert Requests(np.arange(110), scores).ndcg(seconds).value is None


def test_served_recall_counts_each_watch_and_the_new_share_each_slot():
    lists = pl.DataFrame({"items": [[1, 2], [2, 3], []], "watched": [[2, 7, 8], [], [1]], "new": [1, 2, 0]})
    assert measures.values(measures.served(lists)) == {"served_recall": 1 / 4, "served_new_share": 3 / 4}
    assert measures.items_served(lists) == 3


MEASURES = {
    "recall": lambda requests, watched, scores: Ratio(watched & (scores > 1), watched),
    "auc": lambda requests, watched, scores: ordered_pairs(watched, scores),
    "auc_in_request": lambda requests, watched, scores: Requests(requests, scores).auc(watched),
    "ndcg_in_request": lambda requests, watched, scores: Requests(requests, scores).ndcg(watched),
}


def two_models(dice, measure, pages, users, by_user, by_period):
    """The first is better on average, but by how much varies with the user and the period. Some users are busy."""
    activity = dice.lognormal(0, 1.2, users)
    requests, who = np.arange(pages).repeat(4), dice.choice(users, pages, p=activity / activity.sum()).repeat(4)
    watched, periods = dice.random(4 * pages) < 0.3, requests * PERIODS // pages
    lead = 0.3 + dice.normal(0, by_user, users)[who] + dice.normal(0, by_period, PERIODS)[periods]
    noise = dice.normal(size=4 * pages)
    scores = (noise + dice.normal(0, 0.3, 4 * pages) + watched * skill for skill in (0.7 + lead, 0.7))
    return who, *(MEASURES[measure](requests, watched, one) for one in scores)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize(("by_user", "by_period"), [(0, 0), (0.7, 0), (0.5, 0.3)])
def test_intervals_hold_the_true_difference_95_times_in_100(measure, by_user, by_period):
    dice, differences, margins = np.random.default_rng(0), [], []
    for _ in range(400):
        users, first, second = two_models(dice, measure, 1000, 200, by_user, by_period)
        if (margin := Jackknife(users).margin(first, second)) is not None:
            differences.append(first.value - second.value)
            margins.append(margin)
    coverage = np.mean(np.abs(differences - np.mean(differences)) <= margins)
    assert len(margins) > 380 and 0.925 <= coverage <= 0.995


def test_a_difference_that_rests_on_a_few_users_or_a_few_watches_has_no_interval():
    dice = np.random.default_rng(0)
    watched, first, second = dice.random(1000) < 0.5, *dice.random((2, 1000))
    pair = ordered_pairs(watched, first), ordered_pairs(watched, second)
    assert Jackknife(np.arange(1000) % 5).margin(*pair) is None and Jackknife(np.arange(1000) % 50).margin(*pair) > 0
    once = np.arange(1000) == 7
    assert Jackknife(np.arange(1000)).margin(ordered_pairs(once, first), ordered_pairs(once, second)) is None
