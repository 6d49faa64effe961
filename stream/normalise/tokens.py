"""Cuts text and vectors into tokens, which the models then embed and pool as they do the values of a list."""

import functools
import hashlib

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.stream.normalise.values import where
from nextwatch.stream.schema import WIDTHS

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_CHARACTERS = 1024  # of a text that are read
_PROJECTIONS = 512
_VECTORS_AT_ONCE = 1024


def tokens_of(kind: str, values: pl.Series) -> pl.Series:
    """The texts that become a field's keys: one for each of `values`, or a list. `values` has no nulls."""
    return tokenise(values) if kind == "text" else hash_vectors(values) if kind == "vector" else values


def tokenise(texts: pl.Series) -> pl.Series:
    """Lower-case words. Scripts without spaces give overlapping pairs of characters, which need no dictionary."""
    return texts.to_frame("text").select(_words()).to_series()


@functools.cache
def _words() -> pl.Expr:
    text = pl.col("text").str.head(_CHARACTERS).str.normalize("NFKC").str.to_lowercase()
    unspaced = f"[{_UNSPACED}]"
    words = text.str.extract_all(rf"[\p{{L}}\p{{N}}\p{{M}}--{unspaced}]+")
    pairs = text.str.extract_all(f"{unspaced}{{1,2}}")
    shifted = text.str.replace_all(f"{unspaced}({unspaced}*)", " $1").str.extract_all(f"{unspaced}{{2}}")
    return pl.concat_list(words, pairs, shifted)


def hash_vectors(vectors: pl.Series) -> pl.Series:
    """A winner-take-all hash: a vector's tokens name its largest random projections, each with its sign.

    The smaller the angle between two vectors, the more tokens they share. Vectors of different lengths share none,
    and one with no direction has none.
    """
    lengths, width = vectors.list.len().to_numpy(), WIDTHS["vector"]
    tokens = pl.Series(dtype=pl.List(pl.String)).extend_constant(None, 1)
    places = np.zeros(len(vectors), np.int64)
    for length in np.unique(lengths[lengths > 0]).tolist():
        (projections, names), alike = _projections(length), np.flatnonzero(lengths == length)
        for rows in np.split(alike, range(_VECTORS_AT_ONCE, len(alike), _VECTORS_AT_ONCE)):
            matrix = vectors.gather(rows).list.to_array(length).to_numpy().astype(np.float64)
            peaks = np.abs(matrix).max(axis=1, keepdims=True)
            # Sums of whole numbers are exact in any order, so neither the batch nor the processor changes a token.
            projected = np.rint(2**15 * matrix / np.where(peaks, peaks, 1)) @ projections
            largest = np.argsort(-np.abs(projected), axis=1, kind="stable")[:, :width]
            chosen = names.gather((2 * largest + (np.take_along_axis(projected, largest, axis=1) < 0)).ravel())
            places[rows] = len(tokens) + np.arange(len(rows))
            tokens.append(where(pl.Series(peaks[:, 0] > 0), chosen.reshape((-1, width)).arr.to_list()))
    return tokens.gather(places)


@functools.lru_cache(8)
def _projections(length: int) -> tuple[Array, pl.Series]:
    """[length, projections], and their tokens. Stored models depend on these, and numpy's generators may change."""
    noise = np.frombuffer(hashlib.shake_256(str(length).encode()).digest(length * _PROJECTIONS), np.uint8)
    names = pl.Series([f"{length}{sign}{n}" for n in range(_PROJECTIONS) for sign in "+-"])
    return 2.0 * noise.reshape(length, _PROJECTIONS) - 255, names
