"""Takes from the pairs of a request only the fields that a model reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from nextwatch.core.errors import InputError
from nextwatch.stream.schema import Schema


def used_columns(pairs: Sequence[Mapping[str, Any]], schema: Schema) -> dict[str, list[Any]]:
    given = set[str]().union(*pairs)
    names = ["user_id", "item_id", *(attribute.name for attribute in schema.attributes)]
    columns = {name: [_flat(name, pair.get(name)) for pair in pairs] for name in names if name in given}
    for name, column in columns.items():
        if len({isinstance(value, list) for value in column if value is not None}) > 1:
            raise InputError(f"{name}: give a list in every pair, or in none")
    return columns


def _flat(name: str, value: Any, in_list: bool = False) -> Any:
    if isinstance(value, dict) or (in_list and isinstance(value, list)):
        raise InputError(f"{name}: give a value or a list of values, with nothing nested")
    if isinstance(value, list):
        return [_flat(name, one, True) for one in value]
    return str(value) if type(value) is int else value  # An int may be too long for any column.
