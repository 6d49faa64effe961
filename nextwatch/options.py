"""What a request may ask for. Python, HTTP, the command line and named feeds all take these definitions.

Only the form is checked here. `serving/plan.py` checks names and values against the model.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from nextwatch.core.errors import InputError
from nextwatch.core.settings import Duration

MAX_K, MAX_BOOSTS, MAX_BOOST = 10_000, 16, 1e6


def _listed(given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else [given]
    if type(None) in set(map(type, values)):
        raise ValueError("null is not a value")
    return values


Values = Annotated[list[Any], BeforeValidator(_listed)]  # One value stands for a list of one.
Names = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_listed)]
Worths = Annotated[dict[str, float], Field(description="What outcomes are worth in seconds, in place of the settings.")]


def reasons(errors: Sequence[Mapping[str, Any]]) -> str:
    """The first few of pydantic's errors, without their input."""
    parts = ((".".join(map(str, one["loc"]))[:80], one["msg"].removeprefix("Value error, ")) for one in errors[:5])
    return "; ".join(f"{place}: {reason}" if place else reason for place, reason in parts)


class Form(BaseModel):
    """Named values, of which a null counts as not given. An unknown name is refused with the valid ones."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, extra="forbid")

    @classmethod
    def read(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(reasons(error.errors())) from None

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        complete = all(name in given for name, field in fields.items() if field.is_required())
        if complete and (unknown := [name for name in given if name not in fields]):
            raise ValueError(f"{unknown[0]!r:.80} is none of {', '.join(fields)}")
        return {name: value for name, value in given.items() if value is not None}


class Condition(Form):
    """What one attribute must be. All its parts must hold."""

    any_of: Values | None = Field(None, alias="in")
    none_of: Values | None = Field(None, alias="not", description="It keeps items that lack the attribute.")
    min: Any = Field(None, description="A number or a time, inclusive.")
    max: Any = Field(None, description="A number or a time, inclusive.")
    within: Duration | None = Field(None, description='At most so long before the stream\'s clock, such as "48h".')

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("give values, or some of in, not, min, max, within")
        return self


def _as_condition(given: Any) -> Any:
    return given if isinstance(given, Mapping | Condition) else {"in": given}


Filter = dict[str, Annotated[Condition, BeforeValidator(_as_condition, json_schema_input_type=Condition | Any)]]


class Boost(Form):
    only: Filter
    by: float = Field(ge=1 / MAX_BOOST, le=MAX_BOOST)


class UserOptions(Form):
    """The options of `user_vectors`."""

    context: dict[str, Any] = Field({}, description="Attributes of the user and the context.")
    history: Values | None = Field(None, description="Items, oldest first, that replace the user's stored watches.")
    after: Any = Field(None, description="The item that is being watched.")


class ItemOptions(Form):
    """The options of `similar`."""

    k: int | None = Field(None, description="How many items to give.")
    only: Filter = Field({}, description="For item attributes and item_id, the allowed values or a condition.")
    exclude: Values = Field([], description="Items to leave out.")
    fields: Names = Field([], description="Item attributes to add to the answer.")

    @field_validator("k")
    @classmethod
    def _check_k(cls, k: int) -> int:
        if not 1 <= k <= MAX_K:
            raise ValueError(f"k must be from 1 to {MAX_K}")
        return k


class RetrieveOptions(UserOptions, ItemOptions):
    """The options of `retrieve`."""

    include_watched: bool | None = Field(None, description="Allow what the user has watched.")


class Feed(RetrieveOptions):
    """A `[feeds.NAME]` table."""

    objectives: Worths = {}
    explore: bool | None = Field(None, description="Give uncertain items a chance. On by default.")
    max_per: dict[str, Annotated[int, Field(ge=1)]] = Field({}, description="The most items with one value of a field.")
    boost: list[Boost] = Field([], max_length=MAX_BOOSTS, description="Filters, and factors for their items' value.")
    explain: bool | None = Field(None, description="Add `because`: the user's watches that are most like the item.")


class RecommendOptions(Feed):
    """The options of `recommend`."""

    feed: str | None = Field(None, description="Take options from [feeds.NAME]. Its filter can only be narrowed.")
