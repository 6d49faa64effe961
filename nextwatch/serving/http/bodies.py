"""What requests and answers hold, and the limits on it."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Self, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, ValidationError, WithJsonSchema

from nextwatch.core.errors import InputError
from nextwatch.core.nesting import TOO_DEEP, check_shape

MAX_K, MAX_USERS, MAX_RESULTS, MAX_LIST, MAX_BODY = 1000, 1000, 100_000, 10_000, 2**20
MAX_USER_ID = 4096
_SMALL_BODY = 2**14  # takes a millisecond or two to read

T = TypeVar("T")
Id = StrictStr | StrictInt
Value = StrictStr | StrictInt | float | bool
Many = Annotated[list[T], Field(fail_fast=True)]  # An error for each entry would take seconds to build.
Worths = dict[str, Annotated[float, Field(strict=True)]]
_WORTHS = "What outcomes are worth in seconds, in place of the settings."

_reader = ThreadPoolExecutor(1, "read")


class _Body(BaseModel):
    """The routes read it themselves, as FastAPI would do so on the event loop, and before it checks the token."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def openapi(cls) -> dict[str, Any]:
        """The body's part of the OpenAPI document."""
        return {"requestBody": {"required": True, "content": {"application/json": {"schema": cls.model_json_schema()}}}}

    @classmethod
    async def parse(cls, request: Request) -> Self:
        text = await request.body()
        if len(text) <= _SMALL_BODY:
            return cls._read(text)
        return await asyncio.wrap_future(_reader.submit(cls._read, text))

    @classmethod
    def _read(cls, text: bytes) -> Self:
        try:
            data = json.loads(text)
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        except ValueError as error:
            raise InputError(f"the body cannot be read as JSON: {error}") from None
        check_shape(data, MAX_LIST)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(reasons(error.errors())) from None


def reasons(errors: Sequence[Mapping[str, Any]]) -> str:
    """The first few of pydantic's errors, without their input."""
    return "; ".join(f"{'.'.join(map(str, one['loc'])) or 'body'}: {one['msg']}" for one in errors[:5])


class Ask(_Body):
    user_ids: Many[Id] = Field(max_length=MAX_USERS)
    k: int = Field(10, ge=1, le=MAX_K)
    context: dict[str, Value | Many[Value] | None] = Field({}, description="Attributes of the user and the context.")
    only: dict[str, Value | Annotated[Many[Value], Field(max_length=MAX_LIST)]] = Field(
        {}, description="For each item attribute, the values that are allowed."
    )
    exclude: Many[Id] = Field([], max_length=MAX_LIST)
    history: Many[Id] | None = Field(None, max_length=MAX_LIST, description="Oldest first; replaces the stored one.")
    include_watched: bool = False
    objectives: Worths = Field({}, description=_WORTHS)
    explore: bool = True


class Pair(BaseModel):
    """Further fields are attributes of the item, the user or the context, such as `scene`."""

    model_config = ConfigDict(extra="allow")
    user_id: Id
    item_id: Id


class Pairs(_Body):
    # The schema is in place, as `openapi` has nowhere to put one that is referred to.
    pairs: Many[Annotated[Pair, WithJsonSchema(Pair.model_json_schema())]] = Field(min_length=1, max_length=MAX_LIST)
    objectives: Worths = Field({}, description=_WORTHS)


class Prediction(BaseModel):
    """There is also `NAME_probability` for each action among the objectives."""

    model_config = ConfigDict(extra="allow")
    watch_probability: float | None
    expected_watch_seconds: float | None
    value: float | None


class Score(Prediction):
    known: bool = Field(description="False for an item that the model has never met.")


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
    scores: list[Score]


class Neighbours(Answer):
    items: list[Neighbour]


class History(Answer):
    items: list[str]
