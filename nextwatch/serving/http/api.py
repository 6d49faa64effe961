"""The routes that programs call."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic_core import to_json

from nextwatch.serving.http import bodies
from nextwatch.serving.http.loader import ModelLoader
from nextwatch.serving.http.request_queue import RequestQueue
from nextwatch.serving.recommender import Recommender

USERS_AT_ONCE, PAIRS_AT_ONCE = 32, 2000  # A step of a large request, for which other requests may have to wait.

K = Annotated[int, Query(ge=1, le=bodies.MAX_K)]


async def _refuse_unknown_parameters(request: Request) -> None:
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    if unknown := request.query_params.keys() - known:
        raise HTTPException(422, f"{min(unknown)!r} is not a parameter; there are: {', '.join(known) or 'none'}")


def _in_parts(values: list[Any], size: int) -> list[list[Any]]:
    return [values[start : start + size] for start in range(0, max(len(values), 1), size)]


def routes(loader: ModelLoader) -> APIRouter:
    router, queue = APIRouter(dependencies=[Depends(_refuse_unknown_parameters)]), RequestQueue()

    async def answer(field: str, parts: Sequence[Any], work: Callable[[Recommender, Any], list[Any]]) -> Response:
        """`field` lists what `work` gives for each part. Each step writes its own JSON, which spares the event loop."""
        if (recommender := loader.recommender) is None:
            raise HTTPException(503, loader.trouble, {"Retry-After": "1"})

        def step(part: Any) -> tuple[bytes, bytes]:
            head = to_json({"version": recommender.version, "pinned": recommender.pinned, field: []})
            return head.removesuffix(b"]}"), to_json(work(recommender, part), inf_nan_mode="null")[1:-1]

        heads, entries = zip(*await queue.run(recommender.lock, step, parts), strict=True)
        return Response(heads[0] + b",".join(entries) + b"]}", media_type="application/json")

    @router.get("/recommend", response_model=bodies.Items)
    async def recommend(
        user_id: str, k: K = 10, scene: str | None = None, include_watched: bool = False, explore: bool = True
    ) -> Response:
        """One user's best items, by their value."""

        def work(recommender: Recommender, user: str) -> list[Any]:
            context = {"scene": scene} if scene else None
            found = recommender.recommend([user], k, context=context, include_watched=include_watched, explore=explore)
            return found.drop("user_id").to_dicts()

        return await answer("items", [user_id], work)

    @router.post("/recommend", response_model=bodies.Results, openapi_extra=bodies.Ask.openapi())
    async def recommend_many(request: Request) -> Response:
        """One result for each user, in their order."""
        ask = await bodies.Ask.parse(request)
        if len(ask.user_ids) * ask.k > bodies.MAX_RESULTS:
            raise HTTPException(422, f"users times k may be at most {bodies.MAX_RESULTS}")
        if any(len(str(user)) > bodies.MAX_USER_ID for user in ask.user_ids):  # Each result holds a copy.
            raise HTTPException(422, f"a user's id may have at most {bodies.MAX_USER_ID} characters")
        options = {name: value for name, value in ask if name != "user_ids"}

        def work(recommender: Recommender, ids: list[Any]) -> list[Any]:
            users = recommender.user_ids(ids)
            items = recommender.recommend(dict.fromkeys(users), **options).rows_by_key("user_id", named=True)
            return [{"user_id": user, "items": items.get(user, [])} for user in users]

        return await answer("results", _in_parts(ask.user_ids, USERS_AT_ONCE), work)

    @router.post("/score", response_model=bodies.Scores, openapi_extra=bodies.Pairs.openapi())
    async def score(request: Request) -> Response:
        """The ranker's predictions, in the order of the pairs."""
        ask = await bodies.Pairs.parse(request)

        def work(recommender: Recommender, pairs: list[bodies.Pair]) -> list[Any]:
            asked = [dict(iter(pair)) for pair in pairs]
            return recommender.score(asked, objectives=ask.objectives, keep_pairs=False).to_dicts()

        return await answer("scores", _in_parts(ask.pairs, PAIRS_AT_ONCE), work)

    @router.get("/similar", response_model=bodies.Neighbours)
    async def similar(item_id: str, k: K = 10) -> Response:
        """The items whose vectors point the same way."""
        return await answer("items", [item_id], lambda recommender, item: recommender.similar(item, k).to_dicts())

    @router.get("/history", response_model=bodies.History)
    async def history(user_id: str) -> Response:
        """What the user has recently watched, oldest first."""
        return await answer("items", [user_id], Recommender.history)

    return router
