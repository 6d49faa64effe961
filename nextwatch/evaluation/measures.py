"""The quality metrics, each a function of a table of predictions and outcomes. One that has no data is None."""

import numpy as np
import polars as pl
from scipy.stats import kendalltau

from nextwatch.core.jit import Array

K = 20
NEW_FOR = 86400  # seconds

Figures = dict[str, float | None]


def retrieval(watches: pl.DataFrame) -> Figures:
    """Recall@K and MRR, from `rank`, which is infinite past the top K, and `item_age`."""
    hit = pl.col("rank") <= K
    new = hit.filter(pl.col("item_age") < NEW_FOR)
    figures = watches.select(recall=hit.mean(), mrr=(1 / pl.col("rank")).mean(), new_item_recall=new.mean())
    return figures.row(0, named=True)


def ranking(impressions: pl.DataFrame) -> Figures:
    """AUC, XAUC and calibration, from the predicted `probability` and `expected`, and `watched` and `seconds`."""
    return {
        "auc": concordance(impressions["watched"].to_numpy(), impressions["probability"].to_numpy()),
        "xauc": concordance(impressions["seconds"].to_numpy(), impressions["expected"].to_numpy()),
        "per_user_loss": per_user_loss(impressions),
        "pcoc": ratio(impressions["expected"], impressions["seconds"]),
        "watch_pcoc": ratio(impressions["probability"], impressions["watched"]),
    }


def ratio(predicted: pl.Series, actual: pl.Series) -> float | None:
    total = float(actual.cast(pl.Float64).sum())
    return float(predicted.cast(pl.Float64).sum()) / total if total else None


def concordance(actual: Array, predicted: Array) -> float | None:
    """Of the pairs whose true values differ, the share put in the right order; a tie is half right.

    For a yes or no, that is the AUC. It follows from Kendall's tau-b, which takes O(n log n).
    """
    differing, distinguished = _unequal_pairs(actual), _unequal_pairs(predicted)
    if not differing:
        return None
    surplus = kendalltau(actual, predicted).statistic * np.sqrt(differing * distinguished) if distinguished else 0
    return float(0.5 + surplus / differing / 2)


def _unequal_pairs(values: Array) -> float:
    ties = np.unique(values, return_counts=True)[1].astype(float)
    return float(ties @ (len(values) - ties)) / 2


def per_user_loss(impressions: pl.DataFrame) -> float | None:
    """The weighted per-user loss of Covington et al., with one user's hour for a page.

    Over all pairs of a watched and an unwatched impression, the share of watch time that was scored the lower.
    """
    page, rank = [pl.col("user"), pl.col("ts") // 3_600_000_000], pl.col("expected").rank(descending=True)
    pairs = impressions.with_columns(
        lost=rank.over(page) - rank.over(*page, "watched"), negatives=(~pl.col("watched")).sum().over(page)
    ).filter("watched")
    return ratio(pairs["seconds"] * pairs["lost"], pairs["seconds"] * pairs["negatives"])


def calibration(impressions: pl.DataFrame, group: pl.Expr) -> list[dict[str, object]]:
    """Predicted against true watch time in each group, in the groups' order."""
    predicted, actual = (pl.col(name).cast(pl.Float64).mean() for name in ("expected", "seconds"))
    pcoc = pl.when(actual > 0).then(predicted / actual)
    table = impressions.group_by(group=group).agg(impressions=pl.len(), predicted=predicted, actual=actual, pcoc=pcoc)
    return table.sort("group", nulls_last=True).to_dicts()
