"""The quality measures, each a function of a table of predictions and outcomes."""

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.evaluation.ordering import Requests, ordered_pairs
from nextwatch.evaluation.ratios import Ratio, Ratios

K = 20
NEW_FOR = 86400  # seconds
# A table of impressions has two columns for each action: its name after each of these.
TAKEN, PREDICTED = "taken:", "predicted:"

Figures = dict[str, float | None]  # A measure that has no data is None.


def values(ratios: Ratios) -> Figures:
    return {name: ratio.value for name, ratio in ratios.items()}


def retrieval(watches: pl.DataFrame) -> Ratios:
    """Recall@K and MRR, from `rank`, which is infinite past the top K, and `item_age`."""
    ranks, new, each = watches["rank"].to_numpy(), watches["item_age"].to_numpy() < NEW_FOR, np.ones(len(watches))
    hit = ranks <= K
    return {"recall": Ratio(hit, each), "mrr": Ratio(1 / ranks, each), "new_item_recall": Ratio(hit & new, new)}


def served(lists: pl.DataFrame) -> Ratios:
    """From the `items` of each list, how many of them are `new`, and the items that its user then `watched`."""
    items, watched = pl.col("items"), pl.col("watched")
    lengths = lists.select(items.list.len(), watched.list.len(), hits=items.list.set_intersection(watched).list.len())
    slots, watches, hits = (column.to_numpy() for column in lengths)
    return {"served_recall": Ratio(hits, watches), "served_new_share": Ratio(lists["new"].to_numpy(), slots)}


def items_served(lists: pl.DataFrame) -> int:
    return lists["items"].explode(empty_as_null=False).n_unique()


def of_watches(impressions: pl.DataFrame) -> Ratios:
    """From `watched`, its predicted `probability`, and the `value` by which a `request` is ordered."""
    watched, requests = impressions["watched"].to_numpy(), _requests(impressions)
    return {
        "auc": ordered_pairs(watched, impressions["probability"].to_numpy()),
        "auc_in_request": requests.auc(watched),
        "ndcg_in_request": requests.ndcg(watched),
    }


def of_time_and_actions(impressions: pl.DataFrame) -> Ratios:
    """From `seconds`, the `expected` seconds, `value`, and the columns of each action."""
    seconds = impressions["seconds"].to_numpy()
    ratios = {
        "time_ndcg_in_request": _requests(impressions).ndcg(seconds),
        "xauc": ordered_pairs(seconds, impressions["expected"].to_numpy()),
        "per_user_loss": per_user_loss(impressions),
    }
    for action in actions_in(impressions):
        ratios[f"{action}_auc"] = ordered_pairs(*(impressions[kind + action].to_numpy() for kind in (TAKEN, PREDICTED)))
    return ratios


def totals(impressions: pl.DataFrame) -> Ratios:
    """PCOC: predicted over true."""
    columns = {"pcoc": ("expected", "seconds"), "watch_pcoc": ("probability", "watched")}
    return {name: Ratio(impressions[x].to_numpy(), impressions[y].to_numpy()) for name, (x, y) in columns.items()}


def actions_in(impressions: pl.DataFrame) -> list[str]:
    return [name.removeprefix(PREDICTED) for name in impressions.columns if name.startswith(PREDICTED)]


def _requests(impressions: pl.DataFrame) -> Requests:
    return Requests(impressions["request"].to_numpy(), impressions["value"].to_numpy())


def concordance(actual: Array, predicted: Array) -> float | None:
    return ordered_pairs(actual, predicted).value


def per_user_loss(impressions: pl.DataFrame) -> Ratio:
    """The weighted per-user loss of Covington et al., with one user's hour for a page.

    Over all pairs of a watched and an unwatched impression, the share of watch time that was scored the lower.
    """
    page, rank = [pl.col("user"), pl.col("ts") // 3_600_000_000], pl.col("expected").rank(descending=True)
    seconds = pl.col("seconds").cast(pl.Float64) * pl.col("watched")
    pairs = impressions.select(
        lost=seconds * (rank.over(page) - rank.over(*page, "watched")),
        at_stake=seconds * (~pl.col("watched")).sum().over(page),
    )
    return Ratio(pairs["lost"].to_numpy(), pairs["at_stake"].to_numpy())


def calibration(impressions: pl.DataFrame, group: pl.Expr) -> list[dict[str, object]]:
    """Predicted against true watch time in each group, in the groups' order."""
    predicted, actual = (pl.col(name).cast(pl.Float64).mean() for name in ("expected", "seconds"))
    pcoc = pl.when(actual > 0).then(predicted / actual)
    table = impressions.group_by(group=group).agg(impressions=pl.len(), predicted=predicted, actual=actual, pcoc=pcoc)
    return table.sort("group", nulls_last=True).to_dicts()
