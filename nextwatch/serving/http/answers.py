"""What the workers compute. They write the JSON too, which spares the server's one event loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import polars as pl
from pydantic_core import to_json

from nextwatch.options import RecommendOptions
from nextwatch.serving.recommender import Recommender

Entries = Callable[[Recommender, Any], list[Any]]


class Part(NamedTuple):
    """Of an answer, as JSON without the brackets."""

    head: bytes  # `version` and `pinned`
    entries: bytes


def body(field: str, *parts: Part) -> bytes:
    return b'{%b,"%b":[%b]}' % (parts[0].head, field.encode(), b",".join(part.entries for part in parts))


def _parts(recommender: Recommender, lists: list[list[Any]]) -> list[Part]:
    head = to_json({"version": recommender.version, "pinned": recommender.pinned})[1:-1]
    return [Part(head, to_json(entries, inf_nan_mode="null")[1:-1]) for entries in lists]


def each(entries: Entries, recommender: Recommender, requests: list[Any]) -> list[Part]:
    return _parts(recommender, [entries(recommender, request) for request in requests])


def pages(recommender: Recommender, requests: list[tuple[Any, RecommendOptions, bool]]) -> list[Part]:
    """Each request is a user, their options, and whether their items are to be in a result that names them."""
    found = zip(recommender.recommend_each([request[:2] for request in requests]), requests, strict=True)
    return _parts(recommender, [[_result(*page)] if named else page[1] for page, (*_, named) in found])


def _result(user: str, items: list[Any]) -> dict[str, Any]:
    return {"user_id": user, "items": items}


def recommended(options: dict[str, Any], recommender: Recommender, ids: list[Any]) -> list[Any]:
    asked = RecommendOptions.model_construct(**options)  # They have been checked.
    return [_result(*page) for page in recommender.recommend_each([(user, asked) for user in ids])]


def retrieved(options: dict[str, Any], recommender: Recommender, ids: list[Any]) -> list[Any]:
    users = recommender.user_ids(ids)
    items = recommender.retrieve(dict.fromkeys(users), **options).rows_by_key("user_id", named=True)
    return [_result(user, items.get(user, [])) for user in users]


def rows(method: Callable[..., pl.DataFrame], options: dict[str, Any], recommender: Recommender, of: Any) -> list[Any]:
    return method(recommender, of, **options).to_dicts()


def view(function: Callable[..., Any], recommender: Recommender, arguments: tuple[Any, ...]) -> list[Any]:
    return [function(recommender, *arguments)]


WARM_UP = pages, [("first request", RecommendOptions(), False)]
