"""What the results cannot show, in words."""

from collections.abc import Iterator
from typing import Any

from nextwatch.config import Config
from nextwatch.core.settings import SECOND
from nextwatch.evaluation.backtest import STALE_MODELS

LOGGED_RECALL = (
    "Recall counts only what the log's users watched, out of what your present system showed them. It can show that a "
    "list is stale or broken. It cannot show that a list is better: a good item that was never shown counts as a miss, "
    "and a list ordered by watch time gives up recall on purpose. Only an A/B test can show that."
)
POSITION_BIAS = (
    "Position bias favours the incumbent: users watch what it put on top partly because it was on top, and nextwatch "
    "scores without position. Against that, the incumbent chose what was shown, so the bad items that it rightly left "
    "out earn it nothing. The intervals cover neither bias."
)
_HOUR = 3600 * SECOND


def too_short(refreshes: dict[str, int], span: int) -> dict[str, str]:
    """The copies for which the judged `span` of the log is too short, each with the reason."""
    reasons = {}
    for name, count in refreshes.items():
        if not count:
            reasons[name] = "its refresh never took place, so it is the same as frozen"
        elif span < STALE_MODELS[name]:
            reasons[name] = f"only {span / _HOUR:.2g} hours were judged, so it never grew as stale as it would"
    return reasons


def on(results: dict[str, Any], config: Config) -> list[str]:
    return [*_gaps(results), *_rivals(results, config), LOGGED_RECALL]


def _gaps(results: dict[str, Any]) -> Iterator[str]:
    judged, online = results["judged"], results["models"]["online"]
    for name, reason in results["too_short"].items():
        yield f"The log is too short for the {name} model: {reason}."
    for name in results["refreshes"]:
        if (row := results["differences"].get(name)) and not any(one["difference"] for one in row.values()):
            yield f"The {name} model is the same as online. Each step of this log may be as long as its period."
    if any(one["low"] is None for row in results["differences"].values() for one in row.values()):
        yield "A difference that has no interval rests on too few users to mean anything."
    if judged["lists"] and not judged["list_watches"]:
        yield "No watch followed the requests that were served, so there is no served recall. Raise evaluate.lists."
    if judged["impressions"]:
        if online["auc_in_request"] is None:
            yield "No request has both a watched and an unwatched impression, so order within one cannot be judged."
        for name in online:
            if name.endswith("_auc") and all(row[name] is None for row in results["models"].values()):
                yield f"There is no {name}: that action followed none of the judged impressions, or all of them."


def _rivals(results: dict[str, Any], config: Config) -> Iterator[str]:
    if (settings := results.get("differing_settings")) is not None:
        yield (
            f"The against model differs in {', '.join(settings) or 'no setting'}. Each config was trained once: "
            "compare with another seed to see how much that alone changes."
        )
    scored, impressions = results["judged"]["incumbent_impressions"], results["judged"]["impressions"]
    if scored:
        yield POSITION_BIAS
    elif "incumbent_score" in set(config.map).union(*(source.map for source in config.sources.values())):
        yield "There is no incumbent: none of the judged impressions has an incumbent_score."
    if 0 < scored < impressions:
        yield (
            f"Only {scored:,} of the {impressions:,} impressions have an incumbent_score. The incumbent's figures, and "
            "both sides of its differences, are of those alone."
        )
