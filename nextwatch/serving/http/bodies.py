"""What requests and answers hold, and the limits on it."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Self

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, field_validator

from nextwatch.core.errors import InputError
from nextwatch.core.nesting import TOO_DEEP, check_shape
from nextwatch.options import Form, ItemOptions, RecommendOptions, RetrieveOptions, UserOptions, Worths

MAX_K, MAX_USERS, MAX_RESULTS, MAX_LIST, MAX_BODY = 1000, 1000, 100_000, 10_000, 2**20
MAX_USER_ID = 4096
_SMALL_BODY = 2**14  # takes a millisecond or two to read

Id = StrictStr | StrictInt
K = Annotated[int | None, Field(ge=1, le=MAX_K, description=ItemOptions.model_fields["k"].description)]

_reader = ThreadPoolExecutor(1, "read")


class _Body(Form):
    """The routes read it themselves, as FastAPI would do so on the event loop, and before it checks the token."""

    @classmethod
    def openapi(cls) -> dict[str, Any]:
        """The body's part of the OpenAPI document."""
        schema = cls.model_json_schema()
        schema = _inlined(schema, schema.pop("$defs", {}))
        return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}

    @classmethod
    async def parse(cls, request: Request) -> Self:
        text = await request.body()
        if len(text) <= _SMALL_BODY:
            return cls._parse(text)
        return await asyncio.wrap_future(_reader.submit(cls._parse, text))

    @classmethod
    def _parse(cls, text: bytes) -> Self:
        try:
            data = json.loads(text)
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        except ValueError as error:
            raise InputError(f"the body cannot be read as JSON: {error}") from None
        check_shape(data, MAX_LIST)
        return cls.read(data)

    def options(self) -> dict[str, Any]:
        """Those that were given, as keyword arguments for a `Recommender`."""
        return {name: getattr(self, name) for name in self.model_fields_set - {"user_ids", "item_id"}}


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """Without references, as a route has nowhere to put their definitions."""
    if isinstance(schema, list):
        return [_inlined(part, definitions) for part in schema]
    if not isinstance(schema, dict):
        return schema
    referred = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else {}
    return {key: _inlined(part, definitions) for key, part in (referred | schema).items() if key != "$ref"}


class ForUsers(_Body):
    user_ids: list[Id] = Field(max_length=MAX_USERS, fail_fast=True)  # An error for each would take seconds to build.

    @field_validator("user_ids")
    @classmethod
    def _check_lengths(cls, users: list[Id]) -> list[Id]:
        if any(len(str(user)) > MAX_USER_ID for user in users):  # Each result holds a copy.
            raise ValueError(f"a user's id may have at most {MAX_USER_ID} characters")
        return users


class Recommend(ForUsers, RecommendOptions):
    k: K = None


class Retrieve(ForUsers, RetrieveOptions):
    k: K = None


class UserVectors(ForUsers, UserOptions):
    pass


class Similar(_Body, ItemOptions):
    item_id: Id
    k: K = None


class Pair(BaseModel):
    """Further fields are attributes of the item, the user or the context, such as `scene`."""

    model_config = ConfigDict(extra="allow")
    user_id: Id
    item_id: Id


class Pairs(_Body):
    pairs: list[Pair] = Field(min_length=1, max_length=MAX_LIST, fail_fast=True)
    objectives: Worths = Field({})


class Prediction(BaseModel):
    """There is also `NAME_probability` for each action among the objectives."""

    model_config = ConfigDict(extra="allow")
    watch_probability: float | None
    expected_watch_seconds: float | None
    value: float | None


class Score(Prediction):
    known: bool = Field(description="False for an item that the model has never met.")


class _Described(BaseModel):
    """There is also each attribute that `fields` names."""

    model_config = ConfigDict(extra="allow")
    item_id: str


class Candidate(_Described):
    score: float


class Item(Prediction, Candidate):
    because: list[str] = Field([], description="With `explain`: the user's watches that are most like the item.")


class Neighbour(_Described):
    similarity: float


class UserItems[T](BaseModel):
    user_id: str
    items: list[T]


class UserVector(BaseModel):
    user_id: str
    vector: list[float]


class Answer(BaseModel):
    version: int
    pinned: int | None = Field(description="The version of the earlier weights in use, if the newest are not.")


class Items[T](Answer):
    items: list[T]


class Results[T](Answer):
    results: list[T]


class Scores(Answer):
    scores: list[Score]
