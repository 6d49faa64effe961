"""The routes that programs call."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic_core import to_json

from nextwatch.options import Form, ItemOptions, RecommendOptions
from nextwatch.serving.http import bodies
from nextwatch.serving.http.loader import ModelLoader
from nextwatch.serving.http.page import item_view, user_view
from nextwatch.serving.http.request_queue import RequestQueue
from nextwatch.serving.recommender import RETRIEVED, Recommender

USERS_AT_ONCE, PAIRS_AT_ONCE = 32, 2000  # A step of a large request, for which other requests may have to wait.

Route = Callable[..., Awaitable[Response]]
# The types of the options that a URL can hold, and how it does.
_IN_URL: dict[Any, Any] = {
    int | None: Annotated[int | None, Query(ge=1, le=bodies.MAX_K)],
    bool | None: bool | None,
    str | None: str | None,
    Any: str | None,
    list[str]: Annotated[list[str] | None, Query()],
}


def _with_options(form: type[Form]) -> Callable[[Route], Route]:
    """Give a route's `**options` as query parameters: those of `form` that are single values or lists of names."""

    def decorate(route: Route) -> Route:
        *own, _ = inspect.signature(route).parameters.values()
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_IN_URL[field.annotation])
            for name, field in form.model_fields.items()
            if field.annotation in _IN_URL
        ]
        vars(route)["__signature__"] = inspect.Signature([*own, *options])  # FastAPI reads the parameters from this.
        return route

    return decorate


async def _refuse_unknown_parameters(request: Request) -> None:
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    if unknown := request.query_params.keys() - known:
        raise HTTPException(422, f"{min(unknown)!r} is not a parameter; there are: {', '.join(known) or 'none'}")


def _in_parts(values: list[Any], size: int) -> list[list[Any]]:
    return [values[start : start + size] for start in range(0, max(len(values), 1), size)]


def _json(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def _head(recommender: Recommender) -> bytes:
    return _json({"version": recommender.version, "pinned": recommender.pinned})[1:-1]


def _response(head: bytes, field: str, entries: bytes) -> Response:
    return Response(b'{%b,"%b":[%b]}' % (head, field.encode(), entries), media_type="application/json")


def routes(loader: ModelLoader) -> APIRouter:
    router, queue = APIRouter(dependencies=[Depends(_refuse_unknown_parameters)]), RequestQueue()

    def loaded() -> Recommender:
        if loader.recommender is None:
            raise HTTPException(503, loader.trouble, {"Retry-After": "1"})
        return loader.recommender

    async def answer(field: str, parts: Sequence[Any], work: Callable[[Recommender, Any], list[Any]]) -> Response:
        """`field` lists what `work` gives for each part. Each step writes its own JSON, which spares the event loop."""
        recommender = loaded()

        def step(part: Any) -> tuple[bytes, bytes]:
            return _head(recommender), _json(work(recommender, part))[1:-1]

        heads, entries = zip(*await queue.run(recommender.lock, step, parts), strict=True)
        return _response(heads[0], field, b",".join(entries))

    @queue.batched
    def page(requests: list[tuple[Any, RecommendOptions]]) -> list[tuple[bytes, str, list[Any]]]:
        """For each user with their options: the head of the answer, their id, and their items."""
        recommender = loaded()
        with recommender.lock:
            head, users = _head(recommender), recommender.user_ids([user for user, _ in requests])
            return [(head, *pair) for pair in zip(users, recommender.recommend_each(requests), strict=True)]

    async def for_users(ask: bodies.ForUsers, work: Callable[[Recommender, Any], list[Any]]) -> Response:
        return await answer("results", _in_parts(ask.user_ids, USERS_AT_ONCE), work)

    async def lists(ask: bodies.ForUsers, k: int, method: Callable[..., pl.DataFrame]) -> Response:
        if len(ask.user_ids) * k > bodies.MAX_RESULTS:
            raise HTTPException(422, f"users times k may be at most {bodies.MAX_RESULTS}")

        def work(recommender: Recommender, ids: list[Any]) -> list[Any]:
            users = recommender.user_ids(ids)
            items = method(recommender, dict.fromkeys(users), **ask.options()).rows_by_key("user_id", named=True)
            return [{"user_id": user, "items": items.get(user, [])} for user in users]

        return await for_users(ask, work)

    @router.get("/recommend", response_model=bodies.Items[bodies.Item])
    @_with_options(RecommendOptions)
    async def recommend(user_id: str, scene: str | None = None, **options: Any) -> Response:
        """One user's best items, by their value."""
        asked = RecommendOptions.read(options | {"context": {"scene": scene} if scene else None})
        head, _, items = await page((user_id, asked))
        return _response(head, "items", _json(items)[1:-1])

    @router.post(
        "/recommend",
        response_model=bodies.Results[bodies.UserItems[bodies.Item]],
        openapi_extra=bodies.Recommend.openapi(),
    )
    async def recommend_many(request: Request) -> Response:
        """One result for each user, in their order."""
        ask = await bodies.Recommend.parse(request)
        if len(ask.user_ids) == 1:
            head, user, items = await page((ask.user_ids[0], RecommendOptions.read(ask.options())))
            return _response(head, "results", _json({"user_id": user, "items": items}))
        return await lists(ask, ask.k or loaded().page_size(ask), Recommender.recommend)

    @router.post(
        "/retrieve",
        response_model=bodies.Results[bodies.UserItems[bodies.Candidate]],
        openapi_extra=bodies.Retrieve.openapi(),
    )
    async def retrieve(request: Request) -> Response:
        """Each user's best items by the towers alone."""
        ask = await bodies.Retrieve.parse(request)
        return await lists(ask, ask.k or RETRIEVED, Recommender.retrieve)

    @router.post(
        "/user_vectors", response_model=bodies.Results[bodies.UserVector], openapi_extra=bodies.UserVectors.openapi()
    )
    async def user_vectors(request: Request) -> Response:
        """Queries for the item vectors that `nextwatch export` writes."""
        ask = await bodies.UserVectors.parse(request)
        return await for_users(ask, lambda recommender, ids: recommender.user_vectors(ids, **ask.options()).to_dicts())

    @router.post("/score", response_model=bodies.Scores, openapi_extra=bodies.Pairs.openapi())
    async def score(request: Request) -> Response:
        """The ranker's predictions, in the order of the pairs."""
        ask = await bodies.Pairs.parse(request)

        def work(recommender: Recommender, pairs: list[bodies.Pair]) -> list[Any]:
            asked = [dict(iter(pair)) for pair in pairs]
            return recommender.score(asked, objectives=ask.objectives, keep_pairs=False).to_dicts()

        return await answer("scores", _in_parts(ask.pairs, PAIRS_AT_ONCE), work)

    @router.get("/similar", response_model=bodies.Items[bodies.Neighbour])
    @_with_options(ItemOptions)
    async def similar(item_id: str, **options: Any) -> Response:
        """The items whose vectors point the same way."""
        return await answer("items", [item_id], lambda recommender, x: recommender.similar(x, **options).to_dicts())

    @router.post("/similar", response_model=bodies.Items[bodies.Neighbour], openapi_extra=bodies.Similar.openapi())
    async def similar_filtered(request: Request) -> Response:
        """The same, with a filter."""
        ask = await bodies.Similar.parse(request)
        return await similar(ask.item_id, **ask.options())

    @router.get("/history", response_model=bodies.Items[str])
    async def history(user_id: str) -> Response:
        """What the user has recently watched, oldest first."""
        return await answer("items", [user_id], Recommender.history)

    @router.get("/page/user", include_in_schema=False)
    async def page_user(user_id: str, feed: str | None = None) -> Response:
        return await answer("results", [user_id], lambda recommender, x: [user_view(recommender, x, feed)])

    @router.get("/page/item", include_in_schema=False)
    async def page_item(item_id: str) -> Response:
        return await answer("results", [item_id], lambda recommender, x: [item_view(recommender, x)])

    return router
