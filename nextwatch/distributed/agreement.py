"""What the ranks of one job must have in common before they begin."""

import secrets
from typing import Any

from nextwatch.config import Config
from nextwatch.core.errors import ConfigError
from nextwatch.storage.directory import ModelDirectory

_PER_NODE: Any = dict.fromkeys(("threads", "kafka", "metrics", "log"), True) | {"sources": {"__all__": {"files"}}}


def check_agreement(config: Config, directory: ModelDirectory) -> None:
    """Raise unless all ranks have the same settings, and see the same directory. The leader must hold its lock."""
    team, device = directory.team, config.device.partition(":")[0]
    settings = team.all_gather(config.model_dump(mode="json", exclude=_PER_NODE) | {"device": device})
    if differing := {name for one in settings for name in one if one[name] != settings[0][name]}:
        raise ConfigError(f"the ranks differ in the settings under {min(differing)!r}; give all the same")
    token = secrets.token_hex(8)
    if team.leads:
        directory.lock.write_text(token)
    token = team.broadcast(token)
    if not team.everyone(directory.lock.is_file() and directory.lock.read_text() == token):
        raise ConfigError(f"{directory.path} is not the same directory on every node; put it on a shared file system")
