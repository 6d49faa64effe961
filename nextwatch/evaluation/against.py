"""The second config of `evaluate --against`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nextwatch.config import Config, merge, read_settings


def load_against(path: Path, first: Config, assignments: Sequence[str]) -> Config:
    """A config of its own, not a change to the first. Where it is silent, `--set` holds and it reads the log alike."""
    own = read_settings(path)
    reading = first.model_dump(include={"map", "input", *([] if "sources" in own else ["sources"])})
    lacking = first.features.keys() - Config.load(None, assignments, **own).features.keys()
    for rules in (reading, *reading.get("sources", {}).values()):
        rules["map"] = {field: sql for field, sql in rules["map"].items() if field not in lacking}
    return Config.load(None, assignments, **merge(reading, own) | {"evaluate": first.evaluate.model_dump()})


def differing_settings(first: Config, second: Config) -> list[str]:
    return list(_differing(first.model_dump(), second.model_dump()))


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(first.keys() | second.keys()):
        one, other = first.get(name), second.get(name)
        if isinstance(one, Mapping) and isinstance(other, Mapping):
            yield from (f"{name}.{inner}" for inner in _differing(one, other))
        elif one != other:
            yield name
