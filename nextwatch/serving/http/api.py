"""The routes that programs call."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from nextwatch.options import Form, ItemOptions, RecommendOptions
from nextwatch.serving.http import answers, bodies
from nextwatch.serving.http.loader import ModelLoader
from nextwatch.serving.http.page import item_view, user_view
from nextwatch.serving.recommender import RETRIEVED, Recommender

USERS_AT_ONCE, PAIRS_AT_ONCE = 16, 2000  # A step of a large request, for which other requests may have to wait.

Route = Callable[..., Awaitable[Response]]
# The types of the options that a URL can hold, and how it does.
_IN_URL: dict[Any, Any] = {
    int | None: Annotated[int | None, Query(ge=1, le=bodies.MAX_K)],
    bool | None: bool | None,
    str | None: str | None,
    Any: str | None,
    list[str]: Annotated[list[str] | None, Query()],
}


def url_parameters(form: type[Form]) -> dict[str, Any]:
    """The options of `form` that are single values or lists of names, with their annotations for FastAPI."""
    return {name: _IN_URL[x.annotation] for name, x in form.model_fields.items() if x.annotation in _IN_URL}


def _with_options(form: type[Form]) -> Callable[[Route], Route]:
    """Give a route's `**options` as query parameters."""

    def decorate(route: Route) -> Route:
        *own, _ = inspect.signature(route).parameters.values()
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in url_parameters(form).items()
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


def _response(field: str, *parts: answers.Part) -> Response:
    return Response(answers.body(field, *parts), media_type="application/json")


def url_options(given: dict[str, Any]) -> RecommendOptions:
    """From the parameters of `GET /recommend`, but for the user."""
    options = {name: value for name, value in given.items() if name != "scene"}
    return RecommendOptions.read(options | {"context": {"scene": scene} if (scene := given.get("scene")) else None})


def routes(loader: ModelLoader) -> APIRouter:
    router = APIRouter(dependencies=[Depends(_refuse_unknown_parameters)])

    async def answer(field: str, parts: Sequence[Any], entries: Callable[..., list[Any]], *first: Any) -> Response:
        """`field` lists what `entries(*first, recommender, part)` gives for each part."""
        loader.loaded()
        return _response(
            field, *await loader.queue.ask_in_parts(partial(answers.each, partial(entries, *first)), parts)
        )

    async def page(user: Any, options: RecommendOptions, named: bool) -> Response:
        loader.loaded()
        return _response("results" if named else "items", await loader.queue.ask(answers.pages, (user, options, named)))

    async def for_users(ask: bodies.ForUsers, k: int, entries: Callable[..., list[Any]]) -> Response:
        if len(ask.user_ids) * k > bodies.MAX_RESULTS:
            raise HTTPException(422, f"users times k may be at most {bodies.MAX_RESULTS}")
        return await answer("results", _in_parts(ask.user_ids, USERS_AT_ONCE), entries, ask.options())

    @router.get("/recommend", response_model=bodies.Items[bodies.Item])
    @_with_options(RecommendOptions)
    async def recommend(user_id: str, scene: str | None = None, **options: Any) -> Response:
        """One user's best items, by their value."""
        return await page(user_id, url_options(options | {"scene": scene}), named=False)

    @router.post(
        "/recommend",
        response_model=bodies.Results[bodies.UserItems[bodies.Item]],
        openapi_extra=bodies.Recommend.openapi(),
    )
    async def recommend_many(request: Request) -> Response:
        """One result for each user, in their order."""
        ask = await bodies.Recommend.parse(request)
        if len(ask.user_ids) == 1:
            return await page(ask.user_ids[0], RecommendOptions.model_construct(**ask.options()), named=True)
        return await for_users(ask, loader.loaded().page_size(ask), answers.recommended)

    @router.post(
        "/retrieve",
        response_model=bodies.Results[bodies.UserItems[bodies.Candidate]],
        openapi_extra=bodies.Retrieve.openapi(),
    )
    async def retrieve(request: Request) -> Response:
        """Each user's best items by the towers alone."""
        ask = await bodies.Retrieve.parse(request)
        return await for_users(ask, ask.k or RETRIEVED, answers.retrieved)

    @router.post(
        "/user_vectors", response_model=bodies.Results[bodies.UserVector], openapi_extra=bodies.UserVectors.openapi()
    )
    async def user_vectors(request: Request) -> Response:
        """Queries for the item vectors that `nextwatch export` writes."""
        ask = await bodies.UserVectors.parse(request)
        return await for_users(ask, 1, partial(answers.rows, Recommender.user_vectors))

    @router.post("/score", response_model=bodies.Scores, openapi_extra=bodies.Pairs.openapi())
    async def score(request: Request) -> Response:
        """The ranker's predictions, in the order of the pairs."""
        ask = await bodies.Pairs.parse(request)
        parts = _in_parts([vars(pair) | (pair.model_extra or {}) for pair in ask.pairs], PAIRS_AT_ONCE)
        options = {"objectives": ask.objectives, "keep_pairs": False}
        return await answer("scores", parts, answers.rows, Recommender.score, options)

    @router.get("/similar", response_model=bodies.Items[bodies.Neighbour])
    @_with_options(ItemOptions)
    async def similar(item_id: str, **options: Any) -> Response:
        """The items whose vectors point the same way."""
        return await answer("items", [item_id], answers.rows, Recommender.similar, options)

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
        return await answer("results", [(user_id, feed)], answers.view, user_view)

    @router.get("/page/item", include_in_schema=False)
    async def page_item(item_id: str) -> Response:
        return await answer("results", [(item_id,)], answers.view, item_view)

    return router
