"""The ways in which an input may spell a name."""

import re
from collections.abc import Iterable

_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
# Columns that nextwatch adds. They are not the same as an input's own `time` or `key`.
_ADDED = ("_time", "_key", "_headers", "_schema", "_index")


def canonical(name: str) -> str:
    """The form in which names are compared: `User ID`, `user-id`, `userId` and `user_id` all give `userid`."""
    return "_" * (name.partition(".")[0] in _ADDED) + _NOT_ALPHANUMERIC.sub("", name).lower()


class Spellings:
    """Looks up the names that an input has, ignoring case and punctuation."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_canonical: dict[str, list[str]] = {}
        for name in sorted(names):
            self._by_canonical.setdefault(canonical(name), []).append(name)

    def of(self, name: str) -> list[str]:
        """The input's spellings of `name`, the exact one first. A row takes the first of them that has a value."""
        found = self._by_canonical.get(canonical(name), [])
        return sorted(found, key=name.__ne__) if len(found) > 1 else found
