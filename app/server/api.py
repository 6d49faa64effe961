"""The routes that programs call."""

from collections.abc import Callable
from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Depends, HTTPException, Query, Request
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from nextwatch.core.errors import InputError
from nextwatch.recommender import Recommender
from nextwatch.server.follow import Following

MAX_K, MAX_USERS, MAX_RESULTS, MAX_LIST, MAX_BODY = 1000, 1000, 100_000, 10_000, 2**20

Id = StrictStr | StrictInt
Value = StrictStr | StrictInt | float | bool
K = Annotated[int, Query(ge=1, le=MAX_K)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Ask(_Body):
    user_ids: list[Id] = Field(max_length=MAX_USERS)
    k: int = Field(10, ge=1, le=MAX_K)
    context: dict[str, Value | list[Value] | None] = Field({}, description="Attributes of the user and the context.")
    only: dict[str, Value | Annotated[list[Value], Field(max_length=MAX_LIST)]] = Field(
        {}, description="For each item attribute, the values that are allowed."
    )
    exclude: list[Id] = Field([], max_length=MAX_LIST)
    history: list[Id] | None = Field(None, max_length=MAX_LIST, description="Oldest first; replaces the stored one.")
    include_watched: bool = False


class Pair(BaseModel):
    """Further fields are attributes of the item, the user or the context, such as `scene`."""

    model_config = ConfigDict(extra="allow")
    user_id: Id
    item_id: Id


class Pairs(_Body):
    pairs: list[Pair] = Field(min_length=1, max_length=MAX_LIST)


class Prediction(BaseModel):
    watch_probability: float | None
    expected_watch_seconds: float | None


class Item(Prediction):
    item_id: str
    score: float


class Neighbour(BaseModel):
    item_id: str
    similarity: float


class Answer(BaseModel):
    version: int
    pinned: int | None = Field(description="The version of the earlier weights in use, if the newest are not.")


class Items(Answer):
    items: list[Item]


class UserItems(BaseModel):
    user_id: str
    items: list[Item]


class Results(Answer):
    results: list[UserItems]


class Scores(Answer):
    scores: list[Prediction]


class Neighbours(Answer):
    items: list[Neighbour]


class History(Answer):
    items: list[str]


async def _refuse_unknown_parameters(request: Request) -> None:
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    if unknown := request.query_params.keys() - known:
        raise HTTPException(422, f"{min(unknown)!r} is not a parameter; there are: {', '.join(known) or 'none'}")


def routes(following: Following) -> APIRouter:
    router = APIRouter(dependencies=[Depends(_refuse_unknown_parameters)])

    def answer(field: str, work: Callable[[Recommender], Any]) -> dict[str, Any]:
        if (recommender := following.recommender) is None:
            raise HTTPException(503, following.trouble, {"Retry-After": "1"})
        try:
            with recommender.lock:
                return {"version": recommender.version, "pinned": recommender.pinned, field: work(recommender)}
        except InputError as error:
            raise HTTPException(422, str(error)) from None
        except UnicodeError as error:
            raise HTTPException(422, f"the request holds text that is not Unicode: {error}") from None

    @router.get("/recommend", response_model=Items)
    def recommend(user_id: str, k: K = 10, scene: str | None = None, include_watched: bool = False) -> Any:
        """One user's best items, by expected watch time."""
        wishes: dict[str, Any] = {"context": {"scene": scene} if scene else None, "include_watched": include_watched}
        return answer("items", lambda recommender: recommender.recommend([user_id], k, **wishes).to_dicts())

    @router.post("/recommend", response_model=Results)
    def recommend_many(ask: Ask) -> Any:
        """One result for each user, in their order."""
        if len(ask.user_ids) * ask.k > MAX_RESULTS:
            raise HTTPException(422, f"users times k may be at most {MAX_RESULTS}")

        def work(recommender: Recommender) -> list[dict[str, Any]]:
            users = recommender.user_ids(ask.user_ids)
            found = recommender.recommend(dict.fromkeys(users), **ask.model_dump(exclude={"user_ids"}))
            items = found.rows_by_key("user_id", named=True)
            return [{"user_id": user, "items": items.get(user, [])} for user in users]

        return answer("results", work)

    @router.post("/score", response_model=Scores)
    def score(body: Pairs) -> Any:
        """The ranker's predictions, in the order of the pairs."""
        pairs = [
            {name: str(x) if type(x) is int else x for name, x in pair.model_dump().items()} for pair in body.pairs
        ]
        return answer(
            "scores", lambda recommender: recommender.score(pairs).select(pl.col(Prediction.model_fields)).to_dicts()
        )

    @router.get("/similar", response_model=Neighbours)
    def similar(item_id: str, k: K = 10) -> Any:
        """The items whose vectors point the same way."""
        return answer("items", lambda recommender: recommender.similar(item_id, k).to_dicts())

    @router.get("/history", response_model=History)
    def history(user_id: str) -> Any:
        """What the user has recently watched, oldest first."""
        return answer("items", lambda recommender: recommender.history(user_id))

    return router
