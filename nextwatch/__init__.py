"""A streaming trainer for YouTube-style recommenders."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nextwatch.config import Config
    from nextwatch.core.errors import ConfigError, InputError, NextwatchError
    from nextwatch.serving.recommender import Recommender
    from nextwatch.training.trainer import Trainer

__all__ = ["Config", "ConfigError", "InputError", "NextwatchError", "Recommender", "Trainer"]
_HOMES = {"Config": "config", "Recommender": "serving.recommender", "Trainer": "training.trainer"}


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes seconds to load, and `nextwatch --help` must not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'nextwatch' has no attribute {name!r}")
    was_enabled = gc.isenabled()
    gc.disable()  # Imports make many objects and no garbage, and the collector would search them again and again.
    try:
        return getattr(importlib.import_module(f"nextwatch.{_HOMES.get(name, 'core.errors')}"), name)
    finally:
        if was_enabled:
            gc.enable()
