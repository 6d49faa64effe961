"""A segment's index: a sorted int64 for each row, made of 31 bits of its key's hash, a tag, and the row's place.

A tag is a few bits of a second key. It tells apart the rows of one key, and 0 matches any. So few bits give some false
matches, which the caller must drop.
"""

import numpy as np

from nextwatch.core.jit import Array, inner, kernel

MAX_ROWS = 2**20
_TAGS = 2**12
_GUESSES = 3


def _hashed(keys: Array) -> Array:
    return (keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(33)).astype(np.int64)


def index_of(keys: Array, tags: Array | int, rows: Array) -> Array:
    """Not yet sorted."""
    return np.asarray(_hashed(keys) << 32 | tags % _TAGS * MAX_ROWS | rows)


def rows_in(index: Array) -> Array:
    return index % MAX_ROWS


def search(index: Array, keys: Array, tags: Array | None = None) -> Array:
    """The rows that may have one of these keys with its tag, in order."""
    starts, stops = np.zeros((2, len(keys)), np.int64)
    if len(index):
        _find_runs(index, _hashed(keys), starts, stops)
    hits = np.flatnonzero(stops > starts)
    if not len(hits):
        return hits
    tags = np.zeros(len(hits), np.int64) if tags is None else tags[hits] % _TAGS
    _, firsts = np.unique(starts[hits] * _TAGS + tags, return_index=True)
    starts, lengths = starts[hits[firsts]], (stops - starts)[hits[firsts]]
    found = index[np.arange(lengths.sum()) + np.repeat(starts + lengths - lengths.cumsum(), lengths)]
    wanted, own = np.repeat(tags[firsts], lengths), found // MAX_ROWS % _TAGS
    return np.unique(rows_in(found[(wanted == own) | (wanted == 0) | (own == 0)]))


@kernel
def _find_runs(index: Array, hashes: Array, starts: Array, stops: Array) -> None:
    """Interpolation search. Hashes are spread evenly, so a few guesses come close, and read few pages of the file."""
    size = len(index)
    for i in range(len(hashes)):
        starts[i] = hashes[i] * size >> 31
    for _ in range(_GUESSES):  # One guess for all keys at a time lets their reads from memory overlap.
        for i in range(len(hashes)):
            starts[i] = min(max(starts[i] + ((hashes[i] - (index[starts[i]] >> 32)) * size >> 31), 0), size - 1)
    for i in range(len(hashes)):
        starts[i] = _first_from(index, hashes[i], starts[i])
        stops[i] = _first_from(index, hashes[i] + 1, min(starts[i], size - 1))


@inner
def _first_from(index: Array, hashed: int, guess: int) -> int:
    """The first place with this hash or a larger one: an exponential search from `guess`, and then a binary one."""
    low, high, step = guess, guess, 1
    while low > 0 and index[low - 1] >> 32 >= hashed:
        low, high, step = max(low - step, 0), low, 2 * step
    while high < len(index) and index[high] >> 32 < hashed:
        low, high, step = high + 1, min(high + step, len(index)), 2 * step
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if index[middle] >> 32 < hashed else (low, middle)
    return low
