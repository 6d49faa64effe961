"""The settings of the models, and what they need to know of a sample's layout."""

from typing import Annotated, ClassVar, Literal, Protocol

from pydantic import Field, PrivateAttr

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.core.settings import Duration, Settings
from nextwatch.core.state import FeatureAxis

Width = Annotated[int, Field(ge=2, le=4096)]
Span = tuple[int, int]
Spans = dict[str, Span]


class ModelSettings(Settings):
    table: ClassVar[str]  # its name in the settings

    module: str | None = None
    layers: list[Width] = Field([256, 128, 64], min_length=1, max_length=16)
    batch_size: int = Field(256, ge=1, le=16384)
    max_wait: Duration = Field(300, gt=0)
    learning_rate: float
    embedding_rate: float = Field(0.05, gt=0)
    min_count: int = Field(2, ge=1, le=100)
    mixed_precision: bool = True
    rehearsal: float | None = Field(None, ge=0, le=100)

    @property
    def outputs(self) -> int:
        """The width of what the module returns."""
        raise NotImplementedError


class RetrievalSettings(ModelSettings):
    table = "retrieval"

    dimension: Width = 64
    token_dimension: Width = 16
    learning_rate: float = Field(0.0006, gt=0)
    rehearsal_size: int | None = Field(None, ge=1)
    rehearse_embeddings: bool | None = None
    example_age: bool = True
    popularity_prior: bool = True

    @property
    def outputs(self) -> int:
        return self.dimension - 1


class RankerSettings(ModelSettings):
    table = "ranker"

    dimension: Width = 8
    learning_rate: float = Field(0.0004, gt=0)
    rehearsal_size: int = Field(131072, ge=1)
    loss: Literal["corrected", "paper"] = "corrected"
    _actions: list[str] = PrivateAttr([])

    def with_actions(self, actions: list[str]) -> RankerSettings:
        """For a ranker that has an output for each of these actions too."""
        settings = self.model_copy()
        settings._actions = actions
        return settings

    @property
    def output_names(self) -> list[str]:
        return ["watch", "watch_seconds", *self._actions]

    @property
    def outputs(self) -> int:
        return len(self.output_names)


class Layout(Protocol):
    """Where each feature lies in a sample. The stream's own layout is one of these.

    A span is a range of a sample's keys. The item's come first, beginning with its id, and the history runs newest
    first. A watch ends with the keys of a second item, its uniform negative.
    """

    item: Spans
    profile: Spans
    history: Span
    lists: Spans
    watch_values: list[str]  # the name of each value, in the two kinds of sample
    impression_values: list[str]
    watch_axes: dict[str, FeatureAxis]
    impression_axes: dict[str, FeatureAxis]
    tower_scores: Array  # the values of an impression that `Towers.scores` gives
    actions: list[str]  # one for each bit of an impression's `acted`

    def durations(self, values: Array) -> Array: ...

    def priors(self, values: Array) -> Array: ...
    def blank_watches(self, size: int) -> Rows: ...
    def blank_impressions(self, size: int) -> Rows: ...
