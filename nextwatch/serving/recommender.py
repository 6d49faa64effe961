"""Answers from a model: retrieve, leave out what is not eligible, rank."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nextwatch.config import Config
from nextwatch.core.errors import InputError
from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.core.nesting import check_shape
from nextwatch.core.rows import Rows
from nextwatch.serving.follower import Follower, Servable
from nextwatch.storage.directory import ModelDirectory
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.requests import RequestReader, used_columns

MAX_K = 10_000
_PAIRS_AT_ONCE = 16384  # bounds the memory of a large batch
_FEW_EXCLUDED = 500  # More than this are masked, and not fetched only to be dropped.
_SIMILAR_CANDIDATES = 500

Filter = Mapping[str, Any]


class _RequestOptions(NamedTuple):
    """What a request says besides its users."""

    allowed: Array | None  # a mask of the catalogue
    excluded: Array  # rows of the catalogue
    history: Array | None  # keys, newest first
    include_watched: bool


class _Candidates(NamedTuple):
    """Retrieved items, best first for each request. Each array has the shape (candidates,)."""

    request: Array  # which of the requests it is for
    rows: Array  # its row in the catalogue
    scores: Array


class Recommender:
    """Two-stage recommendation: the towers and the index retrieve candidates, and the ranker orders them.

    Get one from `Recommender.open` or `Trainer.recommender`. It never changes the model.
    Threads may share an opened one. Each call answers from one version, and so do all calls in `with its.lock`.
    """

    def __init__(self, served: Servable, prepare: Callable[[], None] = lambda: None) -> None:
        """`prepare` is called before each search, to bring the index up to date."""
        self._served, self._prepare = served, prepare
        self._requests = RequestReader(served.config, served.features.schema)
        self.lock, self._refreshing = threading.RLock(), threading.Lock()

    @classmethod
    def open(cls, path: str | Path, config: Config | None = None) -> "Recommender":
        """The newest version published in a model directory. Of `config`, only `serving` and the modules count."""
        return cls(Follower(ModelDirectory(path), config))

    @property
    def version(self) -> int:
        return self._served.version

    @property
    def pinned(self) -> int | None:
        """The version of the earlier weights in use, after a rollback or while the trainer's are held back."""
        return self._served.weights

    def refresh(self, briefly: bool = False) -> bool:
        """Catch up with the trainer. Returns whether anything changed. `briefly` leaves a long job for later calls."""
        with self._refreshing:
            before, version = self._served, self.version
            served = before.caught_up(self.lock, briefly)
            if served is not before:
                with self.lock:
                    self._served, self._requests = served, RequestReader(served.config, served.features.schema)
            return served is not before or served.version != version

    def retrieve(
        self,
        users: Iterable[Any],
        k: int = 200,
        *,
        context: Filter | None = None,
        only: Filter | None = None,
        exclude: Iterable[Any] = (),
        history: Iterable[Any] | None = None,
        include_watched: bool = False,
    ) -> pl.DataFrame:
        """`user_id`, `item_id` and `score`: each user's best `k` by the towers and the index alone."""
        with self.lock:
            ids, requests = self._requests.users(users, context)
            options = self._options(only, exclude, history, include_watched)
            return pl.concat(self._table(ids, found) for found in self._search(requests, _checked(k), options))

    def score(self, pairs: Any, *, keep_unused: bool = True) -> pl.DataFrame:
        """`pairs`, with `watch_probability` and `expected_watch_seconds` added.

        Without `keep_unused`, `pairs` is a list of dictionaries, and fields that the model does not read are left out.
        """
        pairs = pairs if keep_unused else used_columns(pairs, self._served.features.schema)
        check_shape(pairs)
        raw = decode_frame(pairs)
        with self.lock:
            return raw.frame.with_columns(_columns(self._rank(self._requests.pairs(raw))))

    def recommend(
        self,
        users: Iterable[Any],
        k: int = 10,
        *,
        context: Filter | None = None,
        only: Filter | None = None,
        exclude: Iterable[Any] = (),
        history: Iterable[Any] | None = None,
        include_watched: bool = False,
    ) -> pl.DataFrame:
        """Retrieve candidates, then keep each user's best `k` by expected watch time."""
        with self.lock:
            ids, requests = self._requests.users(users, context)
            options, parts = self._options(only, exclude, history, include_watched), []
            for found in self._search(requests, max(_checked(k), self._served.config.serving.candidates), options):
                pairs = requests.take(found.request)
                pairs.head["item"] = self._served.features.catalogue.table.owners[found.rows]
                predictions = self._rank(pairs, options.history)
                best = np.lexsort((-np.nan_to_num(predictions[1]), found.request))[_positions(found.request) < k]
                chosen = _Candidates(*(column[best] for column in found))
                parts.append(self._table(ids, chosen, *_columns(predictions[:, best])))
            return pl.concat(parts)

    def similar(self, item: Any, k: int = 10) -> pl.DataFrame:
        """`item_id` and `similarity`, the cosine of the item vectors. Empty if nothing is known of the item."""
        with self.lock:
            self._prepare()
            catalogue, indexer = self._served.features.catalogue, self._served.model.indexer
            own = catalogue.table.find(hash_text(self._requests.ids("item_id", [item])))
            query = indexer.vectors(own[own >= 0])
            query = query[query[:, :-1].any(axis=1)]
            query[:, :-1], query[:, -1] = 100 * _unit_vectors(query), 1  # so long that popularity has little say
            rows = indexer.index.search(query, _checked(k) + _SIMILAR_CANDIDATES).rows.ravel()
            rows = rows[(rows >= 0) & (rows != own[0])]
            cosines = (_unit_vectors(indexer.vectors(rows)) @ _unit_vectors(query).T).ravel()
            best = np.argsort(-cosines, kind="stable")[:k]
            return pl.DataFrame([catalogue.ids(rows[best]), pl.Series("similarity", cosines[best])])

    def history(self, user: Any) -> list[str]:
        """What the user has recently watched, oldest first."""
        with self.lock:
            features = self._served.features
            rows = features.catalogue.table.find(features.watched(self._requests.users([user])[1].head["user"]))
            return features.catalogue.ids(rows[rows >= 0][::-1]).to_list()

    def user_ids(self, users: Iterable[Any]) -> list[str]:
        """As results spell them: 42, 42.0 and "42" are one id."""
        return self._requests.ids("user_id", users).to_list()

    def _options(
        self, only: Filter | None, exclude: Iterable[Any], history: Iterable[Any] | None, include_watched: bool
    ) -> _RequestOptions:
        table = self._served.features.catalogue.table
        keys = None if history is None else self._requests.item_keys(history)[::-1].copy()
        unwanted = [self._requests.item_keys(exclude), *([] if keys is None or include_watched else [keys])]
        excluded = table.find(np.concatenate(unwanted))
        excluded = excluded[excluded >= 0]
        if not only and len(excluded) <= _FEW_EXCLUDED:
            return _RequestOptions(None, excluded, keys, include_watched)
        allowed = np.ones(len(table), bool)
        allowed[excluded] = False
        for field, wanted in (only or {}).items():
            (start, stop), wanted_keys = self._requests.item_filter(field, wanted)
            allowed &= np.isin(table["tokens"][: len(table), start:stop], wanted_keys).any(axis=1)
        return _RequestOptions(allowed, excluded[:0], keys, include_watched)

    def _search(self, requests: Rows, k: int, options: _RequestOptions) -> Iterator[_Candidates]:
        """Retrieve the best `k` eligible items for each request, a batch of requests at a time."""
        self._prepare()
        features, model, step = self._served.features, self._served.model, max(_PAIRS_AT_ONCE // k, 1)
        for start in range(0, max(requests.size, 1), step):
            some = requests.between(start, start + step)
            vectors = model.towers.user_vectors(features.queries(some, options.history))
            watched = features.watched(some.head["user"])[:, : 0 if options.include_watched else None]
            scores, rows = model.indexer.search(vectors, k + watched.shape[1] + len(options.excluded), options.allowed)
            seen = features.catalogue.table.find(watched)
            # One number for each pair of request and row, so that all requests are looked up at once.
            offsets = np.arange(some.size)[:, None] * len(features.catalogue)
            unwanted = _isin(rows + offsets, (seen + offsets)[seen >= 0]) | _isin(rows, options.excluded)
            eligible = (rows >= 0) & ~unwanted
            kept = eligible & (eligible.cumsum(axis=1) <= k)
            yield _Candidates(start + kept.nonzero()[0], rows[kept], scores[kept])

    def _rank(self, pairs: Rows, history: Array | None = None) -> Array:
        """The shape is (2, pairs): the watch probability, and the expected seconds. NaN if the ranker is untrained."""
        ranker, predictions = self._served.model.ranker, np.full((2, pairs.size), np.nan, np.float32)
        for start in range(0, pairs.size if ranker.samples else 0, _PAIRS_AT_ONCE):
            stop = start + _PAIRS_AT_ONCE
            inputs = self._served.features.pairs(pairs.between(start, stop), history)
            predictions[:, start:stop] = ranker.predict(inputs)
        return predictions

    def _table(self, users: pl.Series, found: _Candidates, *more: pl.Series) -> pl.DataFrame:
        items = self._served.features.catalogue.ids(found.rows)
        return pl.DataFrame([users.gather(found.request), items, pl.Series("score", found.scores), *more])


def _columns(predictions: Array) -> list[pl.Series]:
    names = ("watch_probability", "expected_watch_seconds")
    return [pl.Series(name, column, nan_to_null=True) for name, column in zip(names, predictions, strict=True)]


def _checked(k: int) -> int:
    if not 1 <= k <= MAX_K:
        raise InputError(f"k must be from 1 to {MAX_K}, not {k}")
    return k


def _positions(groups: Array) -> Array:
    """Each element's place within its run of a sorted array."""
    return np.asarray(np.arange(len(groups)) - np.searchsorted(groups, groups))


def _isin(numbers: Array, others: Array) -> Array:
    """Like `np.isin`, which would make a table as large as the catalogue."""
    ordered = np.append(np.sort(others), np.iinfo(np.int64).max)
    return np.asarray(ordered[np.searchsorted(ordered, numbers)] == numbers)


def _unit_vectors(vectors: Array) -> Array:
    """Item vectors without their bias, scaled to length 1."""
    return np.asarray(vectors[:, :-1] / np.linalg.norm(vectors[:, :-1], axis=1, keepdims=True).clip(min=1e-12))
