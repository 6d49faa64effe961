"""The ways in which an input may spell a name."""

import re
from collections.abc import Iterable

_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


def plain(name: str) -> str:
    """`User ID`, `user-id` and `userId` are all `user_id`."""
    return _NOT_ALPHANUMERIC.sub("", name).lower()


class Spellings:
    """Of an input's names. A row that has a name in several spellings takes the first that has a value."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_plain: dict[str, list[str]] = {}
        for name in sorted(names):
            self._by_plain.setdefault(plain(name), []).append(name)

    def of(self, name: str) -> list[str]:
        """The exact spelling comes first."""
        found = self._by_plain.get(plain(name), [])
        return sorted(found, key=name.__ne__) if len(found) > 1 else found
