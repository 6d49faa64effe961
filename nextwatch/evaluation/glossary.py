"""What each measure means, and why a model may have no figure for it, in the report's words."""

from typing import Any, NamedTuple

from nextwatch.evaluation.measures import K
from nextwatch.evaluation.tables import OF_LISTS


class Measure(NamedTuple):
    title: str
    meaning: str
    lacking: str  # why it has no value even though the model was judged


_NO_WATCH = "No watch was judged."
_NO_LIST = "No list was served: evaluate.lists is 0, or no request followed the warm-up."
_NO_MIXED_REQUEST = "No request has both a watched and an unwatched impression."
_MEASURES = {
    "recall": Measure(
        f"Recall@{K}", f"The share of watches whose item was in retrieval's top {K}. Higher is better.", _NO_WATCH
    ),
    "served_recall": Measure(
        f"Served recall@{K}",
        f"The share of watches whose item was among the {K} that would have been served. Higher is better.",
        "No watch followed the requests that were served. Raise evaluate.lists.",
    ),
    "mrr": Measure(
        f"MRR@{K}",
        f"Mean reciprocal rank: the mean of 1 over the watched item's place, or of 0 past {K}. Higher is better.",
        _NO_WATCH,
    ),
    "new_item_recall": Measure(
        "New-item recall",
        "Recall for the watches of items under a day old. Higher is better.",
        "No item under a day old was watched.",
    ),
    "served_new_share": Measure(
        "Served slots that are new", "The share of served places that went to items under a day old.", _NO_LIST
    ),
    "coverage": Measure(
        "Coverage", f"The share of the catalogue that was in retrieval's top {K} for anyone.", _NO_WATCH
    ),
    "served_coverage": Measure("Served coverage", "The share of the catalogue that was in any served list.", _NO_LIST),
    "auc": Measure(
        "AUC",
        "How often a watched impression was scored above an unwatched one. Chance is 0.5, and 1 is best.",
        "All judged impressions were watched, or none was.",
    ),
    "auc_in_request": Measure(
        "AUC in a request", "The same, but only among the impressions of one request.", _NO_MIXED_REQUEST
    ),
    "ndcg_in_request": Measure(
        "NDCG in a request",
        "Normalised discounted cumulative gain: how near the top a request's watched items were put. 1 is best.",
        _NO_MIXED_REQUEST,
    ),
    "time_ndcg_in_request": Measure(
        "Time NDCG in a request",
        "The same, with each item counting by the seconds that it was watched.",
        "No request has impressions that were watched for different times.",
    ),
    "xauc": Measure(
        "XAUC",
        "How often, of two impressions, the one watched longer was predicted so. Chance is 0.5, and 1 is best.",
        "All judged impressions were watched for the same time.",
    ),
    "per_user_loss": Measure(
        "Per-user loss",
        "The share of watch time scored below an unwatched impression of the same user and hour. Lower is better.",
        "No user has both watch time and an unwatched impression in one hour.",
    ),
    "pcoc": Measure(
        "PCOC, time", "Predicted watch time over true watch time, in total. 1 is best.", "There is no watch time."
    ),
    "watch_pcoc": Measure(
        "PCOC, watches",
        "Predicted watches over true watches, in total. 1 is best.",
        "No judged impression was watched.",
    ),
}


def explained(measure: str) -> Measure:
    """A measure that is not in the glossary is the AUC of an action."""
    action = measure.removesuffix("_auc")
    return _MEASURES.get(measure) or Measure(
        f"AUC of {action}",
        "How often an impression with this action was scored above one without. Chance is 0.5, and 1 is best.",
        f"The action {action} followed all of the judged impressions or none, or is not among this model's objectives.",
    )


def why_empty(results: dict[str, Any], model: str, measure: str) -> str:
    if model == "incumbent" and (measure in OF_LISTS or measure.endswith("pcoc")):
        return "The incumbent's scores only put the logged impressions in order."
    if measure in OF_LISTS:
        return (
            _NO_LIST if measure.startswith("served") and not results["judged"]["lists"] else explained(measure).lacking
        )
    if model == "trending":
        return "Trending has no ranker, so it predicts nothing."
    if not results["judged"]["impressions"]:
        return "No impression was judged: the log has none after the warm-up, or none before it to train the ranker."
    if model in ("hourly", "daily", "frozen") and all(
        value is None for name, value in results["models"][model].items() if name not in OF_LISTS
    ):
        return "This copy was made before the ranker had learned anything."
    return explained(measure).lacking
