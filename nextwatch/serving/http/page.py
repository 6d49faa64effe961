"""What the operator's page shows of one user or one item. Call these under the recommender's lock."""

from collections.abc import Iterable
from typing import Any

from nextwatch.serving.recommender import Recommender


def user_view(recommender: Recommender, user: str, feed: str | None) -> dict[str, Any]:
    """The user's watches, newest first, and their list in this feed, with the reasons for each item."""
    watches = recommender.history(user)[::-1]
    items = recommender.recommend([user], feed=feed, explain=True).drop("user_id").to_dicts()
    named = [*watches, *(name for item in items for name in (item["item_id"], *item["because"]))]
    return {"known": recommender.knows(user), "watches": watches, "items": items, "titles": _titles(recommender, named)}


def item_view(recommender: Recommender, item: str) -> dict[str, Any]:
    """The item's attributes, which are None if it is unknown, and the items most like it."""
    found, similar = recommender.items([item]).to_dicts(), recommender.similar(item)
    titles = _titles(recommender, similar["item_id"])
    return {"attributes": found[0] if found else None, "items": similar.to_dicts(), "titles": titles}


def _titles(recommender: Recommender, ids: Iterable[str]) -> list[tuple[str, Any]]:
    """Pairs of an id and its title. Items have no such attribute if a feature of users has taken the name."""
    items = recommender.items(dict.fromkeys(ids))
    return items.select("item_id", "title").drop_nulls().rows() if "title" in items.columns else []
