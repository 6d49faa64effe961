"""The settings of the index."""

from pydantic import Field

from nextwatch.core.settings import Duration, Settings


class IndexSettings(Settings):
    exact_up_to: int = Field(100_000, ge=1000)
    recall: float = Field(0.97, gt=0, lt=1)
    sweep: Duration = Field(120, gt=0)
