"""The settings of the models, and what they need to know of a sample's layout."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from nextwatch.core.settings import Duration, Settings

Width = Annotated[int, Field(ge=2, le=4096)]
Span = tuple[int, int]


class ModelSettings(Settings):
    module: str | None = None
    layers: list[Width] = Field([256, 128, 64], min_length=1, max_length=16)
    batch_size: int = Field(256, ge=1, le=16384)
    max_wait: Duration = Field(300, gt=0)
    learning_rate: float = Field(0.001, gt=0)
    embedding_rate: float = Field(0.05, gt=0)
    min_count: int = Field(2, ge=1, le=100)
    rehearsal: float = Field(0.25, ge=0, le=100)
    rehearsal_size: int = Field(131072, ge=1)
    mixed_precision: bool = True


class RetrievalSettings(ModelSettings):
    dimension: Width = 64
    token_dimension: Width = 16
    rehearse_embeddings: bool = False
    example_age: bool = True
    popularity_prior: bool = True


class RankerSettings(ModelSettings):
    dimension: Width = 8
    learning_rate: float = Field(0.0004, gt=0)
    rehearsal: float = Field(2, ge=0, le=100)
    loss: Literal["corrected", "paper"] = "corrected"


@dataclass(frozen=True)
class Inputs:
    """Ranges of a sample's keys. The item comes first, and its id first of all; the history runs newest first."""

    item: dict[str, Span]
    profile: dict[str, Span]
    history: Span
    shown: Span
    traces: dict[str, Span]
    negative: int  # where a second item begins
    watch_keys: Sequence[Hashable]  # a label for each key and each value of the two kinds of sample
    impression_keys: Sequence[Hashable]
    watch_values: list[str]
    impression_values: list[str]

    @property
    def item_width(self) -> int:
        return max(stop for _, stop in self.item.values())
