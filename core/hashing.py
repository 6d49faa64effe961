"""Stable 64-bit keys: FNV-1a over UTF-8, finished with the SplitMix64 mixer. Key 0 means "absent".

Stored models depend on these exact values, so the algorithm lives here and not in a library.
"""

from typing import Any

import numpy as np
import polars as pl

from nextwatch.core.jit import Array, inner, kernel


@inner
def mix(first: Any, second: Any) -> int:
    """Combine two integers into a key; their order matters."""
    x = np.uint64(first) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(second)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31))) or 1  # type: ignore[return-value]


@inner
def draw(seed: int, key: int) -> float:
    """A pseudo-random number in [0, 1) that depends only on its arguments."""
    return (mix(seed, key) & (2**53 - 1)) / 2**53


def hash_text(texts: pl.Series, salt: int = 0) -> Array:
    """The key of each text; 0 for a null or an empty one."""
    keys = np.zeros(len(texts), np.int64)
    if texts.null_count() < len(texts):
        column = texts.rechunk().to_arrow()
        valid, offsets, data = column.buffers()
        _hash_all(_view(data, np.uint8), _view(offsets, np.int64)[column.offset :], salt, keys)
        if column.null_count:  # Arrow allows a null to have bytes.
            keys *= np.unpackbits(_view(valid, np.uint8), bitorder="little")[column.offset :][: len(keys)]
    return keys


def key_of(text: str) -> int:
    return int(hash_text(pl.Series([text]))[0])


def _view(buffer: Any, dtype: type) -> Array:
    view: Array = np.frombuffer(buffer, dtype)
    view.flags.writeable = False  # Buffers vary in this, and each variant would be compiled anew.
    return view


@kernel
def _hash_all(data: Array, offsets: Array, salt: int, keys: Array) -> None:
    for i in range(len(keys)):
        if offsets[i] < offsets[i + 1]:
            x = np.uint64(0xCBF29CE484222325)
            for at in range(offsets[i], offsets[i + 1]):
                x = (x ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
            keys[i] = mix(salt, x)
