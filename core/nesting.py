"""Limits on the shape of plain data. A frame's cost grows with the cube of its depth, and with rows times names."""

from typing import Any

from nextwatch.core.errors import InputError

MAX_DEPTH, MAX_NAMES = 16, 1000
TOO_DEEP = f"lists and objects may be nested at most {MAX_DEPTH} deep"


def check_shape(data: Any, max_list: int | None = None) -> None:
    """Refuse lists and dictionaries that are past the limits, in time linear in their size."""
    level, names = [data], set[Any]()
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [one for one in level if isinstance(one, (dict, list, tuple))]):
            return
        level = []
        for one in containers:
            if isinstance(one, dict):
                names.update(one)
                level += one.values()
            elif max_list and len(one) > max_list:
                raise InputError(f"a list may have at most {max_list} items")
            else:
                level += one
        if len(names) > MAX_NAMES:
            raise InputError(f"the fields may have at most {MAX_NAMES} distinct names")
    raise InputError(TOO_DEEP)
