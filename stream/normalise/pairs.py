"""Takes from the pairs of a request only the fields that a model reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from nextwatch.core.errors import InputError
from nextwatch.stream.schema import Schema


def used_columns(pairs: Sequence[Mapping[str, Any]], schema: Schema) -> dict[str, list[Any]]:
    given = set[str]().union(*pairs)
    names = ["user_id", "item_id", *(attribute.name for attribute in schema.attributes)]
    return {name: [_flat(name, pair.get(name)) for pair in pairs] for name in names if name in given}


def _flat(name: str, value: Any) -> Any:
    if any(isinstance(one, (dict, list)) for one in (value if isinstance(value, list) else [value])):
        raise InputError(f"{name}: give a value or a list of values, with nothing nested")
    return value
