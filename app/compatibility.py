"""Which settings a stored model can change."""

from typing import Any

from nextwatch.config import Config
from nextwatch.core.errors import ConfigError

# These decide the shape or the meaning of stored arrays.
FIXED = (
    "features",
    "history",
    "retrieval.dimension",
    "retrieval.token_dimension",
    "retrieval.layers",
    "retrieval.popularity_prior",
    "ranker.dimension",
    "ranker.layers",
)


def check_compatible(stored: dict[str, Any], config: Config) -> None:
    given = config.model_dump(mode="json")
    for name in FIXED:
        before, now = stored, given
        for part in name.split("."):
            before, now = before[part], now[part]
        if before != now:
            raise ConfigError(
                f"{name} is {now!r}, but this model was trained with {before!r}, and that setting cannot change. "
                "Set it back, or train in a new directory."
            )
