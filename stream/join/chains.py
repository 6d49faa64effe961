"""A hash index over a queue, with separate chaining.

Each row links to the previous row of its hash bucket. A chain ends where it leaves the queue, so nothing is deleted.
"""

import numpy as np

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.core.rows import Queue


class Chains:
    """Indexes the first column of `queue` by its field `key`, keeping the links in its field `link`."""

    def __init__(self, queue: Queue, key: str, link: str) -> None:
        self._queue, self._key, self._link = queue, key, link
        self._heads = np.zeros(0, np.int64)

    def heads(self, extra: int) -> Array:
        """The newest row of each bucket, with room for `extra` more rows."""
        size = len(self._queue) + extra
        if size >= len(self._heads):
            self._heads = np.zeros(2 << size.bit_length(), np.int64)
            rows = self._queue.live()[0]
            links = np.empty(len(rows), np.uint32)
            _relink(self._heads, rows[self._key].copy(), self._queue.first, links)
            rows[self._link] = links
        return self._heads


@inner
def newest(heads: Array, key: int) -> int:
    return heads[key & (len(heads) - 1)]  # type: ignore[no-any-return]


@inner
def link(heads: Array, key: int, number: int) -> int:
    """Make row `number` the newest of its bucket. Returns its link: how far back the previous one lies."""
    gap = min(number - newest(heads, key), 2**32 - 1)
    heads[key & (len(heads) - 1)] = number
    return gap


@kernel
def _relink(heads: Array, keys: Array, first: int, links: Array) -> None:
    for i in range(len(keys)):
        links[i] = link(heads, keys[i], first + i)
