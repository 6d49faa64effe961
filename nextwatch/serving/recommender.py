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
from nextwatch.serving.exploration import Explorer, strength_of
from nextwatch.serving.follower import Follower, Servable
from nextwatch.serving.objectives import Objectives
from nextwatch.storage.directory import ModelDirectory
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.requests import RequestReader, used_columns

MAX_K = 10_000
_PAIRS_AT_ONCE, _USERS_AT_ONCE = 16384, 512  # They bound the memory of a large batch.
_FEW_EXCLUDED = 500  # More than this are masked, and not fetched only to be dropped.
_SIMILAR_CANDIDATES = 500

Filter = Mapping[str, Any]


class _RequestOptions(NamedTuple):
    """What a request says besides its users."""

    allowed: Array | None  # a mask of the catalogue
    excluded: Array  # rows of the catalogue
    history: Array | None  # keys, newest first
    include_watched: bool
    exploration: float


class _Candidates(NamedTuple):
    """Retrieved items, request by request. Each array has the shape (candidates,)."""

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
        self._prepare, self.lock, self._refreshing = prepare, threading.RLock(), threading.Lock()
        self._use(served)

    def _use(self, served: Servable) -> None:
        self._served, self._explorer = served, Explorer(served.features, served.model.towers, served.config.seed)
        self._requests = RequestReader(served.config, served.features.schema)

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
                    self._use(served)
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
            options = self._options(only, exclude, history, include_watched, explore=False)
            batches = _batches(ids, requests, _checked(k))
            return pl.concat(self._table(some_ids, self._search(some, k, options)[0]) for some_ids, some in batches)

    def score(
        self, pairs: Any, *, objectives: Mapping[str, float] | None = None, keep_pairs: bool = True
    ) -> pl.DataFrame:
        """`pairs`, with the ranker's predictions, their `value`, and whether the item is `known`.

        Without `keep_pairs`, `pairs` is a list of dictionaries, and the answer has only the new columns.
        """
        pairs = pairs if keep_pairs else used_columns(pairs, self._served.features.schema)
        check_shape(pairs)
        raw = decode_frame(pairs)
        with self.lock:
            features, towers = self._served.features, self._served.model.towers
            goals, asked = Objectives(self._served.config, objectives), self._requests.pairs(raw)
            parts = []
            for start in range(0, max(asked.size, 1), _PAIRS_AT_ONCE):
                some = asked.between(start, start + _PAIRS_AT_ONCE)
                requests, request_of = self._requests.distinct(some)
                parts.append(self._rank(some, towers.query_vectors(features.queries(requests)), request_of))
            known = pl.Series("known", features.catalogue.table.find(asked.head["item"]) >= 0)
            answer = pl.DataFrame([*goals.columns(np.hstack(parts)), known])
            return raw.frame.with_columns(answer) if keep_pairs else answer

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
        objectives: Mapping[str, float] | None = None,
        explore: bool = True,
    ) -> pl.DataFrame:
        """Retrieve candidates, rank them, and give each user `k` of them in the order of their `value`.

        Those are the best by `value`, but that with `explore` an uncertain item may take the place of a better one.
        """
        with self.lock:
            ids, requests = self._requests.users(users, context)
            options = self._options(only, exclude, history, include_watched, explore)
            goals, parts = Objectives(self._served.config, objectives), []
            candidates = max(_checked(k), self._served.config.serving.candidates)
            for some_ids, some in _batches(ids, requests, candidates):
                found, vectors = self._search(some, candidates, options)
                pairs = some.take(found.request)
                pairs.head["item"] = self._served.features.catalogue.table.owners[found.rows]
                predictions = self._rank(pairs, vectors, found.request, options.history)
                page = self._page(found, pairs.head["user"], goals.values(predictions), k, options.exploration)
                chosen = _Candidates(*(column[page] for column in found))
                parts.append(self._table(some_ids, chosen, *goals.columns(predictions[:, page])))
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
        self,
        only: Filter | None,
        exclude: Iterable[Any],
        history: Iterable[Any] | None,
        include_watched: bool,
        explore: bool,
    ) -> _RequestOptions:
        exploration = strength_of(self._served.config.serving.exploration * explore, self._served.model.ranker.samples)
        table = self._served.features.catalogue.table
        keys = None if history is None else self._requests.item_keys(history)[::-1].copy()
        unwanted = [self._requests.item_keys(exclude), *([] if keys is None or include_watched else [keys])]
        excluded = table.find(np.concatenate(unwanted))
        excluded = excluded[excluded >= 0]
        if not only and len(excluded) <= _FEW_EXCLUDED:
            return _RequestOptions(None, excluded, keys, include_watched, exploration)
        allowed = np.ones(len(table), bool)
        allowed[excluded] = False
        for field, wanted in (only or {}).items():
            (start, stop), wanted_keys = self._requests.item_filter(field, wanted)
            allowed &= np.isin(table["tokens"][: len(table), start:stop], wanted_keys).any(axis=1)
        return _RequestOptions(allowed, excluded[:0], keys, include_watched, exploration)

    def _search(self, requests: Rows, k: int, options: _RequestOptions) -> tuple[_Candidates, Array]:
        """The best `k` eligible items for each request, then some to explore. Also the `Towers.query_vectors`."""
        self._prepare()
        features, model, users = self._served.features, self._served.model, requests.head["user"]
        vectors = model.towers.query_vectors(features.queries(requests, options.history))
        keys = [features.hidden(users), *([] if options.include_watched else [features.watched(users)])]
        excluded = np.broadcast_to(options.excluded, (requests.size, len(options.excluded)))
        unwanted, queries = np.hstack([features.catalogue.table.find(np.hstack(keys)), excluded]), vectors[:, 0].copy()
        scores, rows = model.indexer.search(queries, k + unwanted.shape[1], options.allowed)
        # One number for each pair of request and row, so that all requests are looked up at once.
        offsets = np.arange(requests.size)[:, None] * len(features.catalogue)
        eligible = (rows >= 0) & ~_isin(rows + offsets, (unwanted + offsets)[unwanted >= 0])
        rows = np.where(eligible & (eligible.cumsum(axis=1) <= k), rows, -1)
        if options.exploration:
            taken = np.hstack([unwanted, rows])
            more = self._explorer.candidates(queries, users, taken, options.allowed, options.exploration)
            scores, rows = np.hstack([scores, more.scores]), np.hstack([rows, more.rows])
        return _Candidates((rows >= 0).nonzero()[0], rows[rows >= 0], scores[rows >= 0]), vectors

    def _page(self, found: _Candidates, users: Array, values: Array, k: int, exploration: float) -> Array:
        """Which `k` candidates each request gets, best first. The better half go by their value alone."""
        order, places = np.lexsort((-np.nan_to_num(values), found.request)), _places(found.request)
        if not exploration:
            return order[places < k]
        optimistic = self._explorer.optimistic(values, users, found.rows, exploration)[order]
        optimistic[places < k / 2] = np.inf
        return order[np.sort(np.lexsort((-optimistic, found.request))[places < k])]

    def _rank(self, pairs: Rows, vectors: Array, query_of: Array, history: Array | None = None) -> Array:
        """`Model.predict`, or NaN if the ranker is untrained."""
        features, model = self._served.features, self._served.model
        if not model.ranker.samples:
            return np.full((model.ranker.settings.outputs, pairs.size), np.nan, np.float32)
        return model.predict(features.pairs(pairs, history), vectors, query_of)

    def _table(self, users: pl.Series, found: _Candidates, *more: pl.Series) -> pl.DataFrame:
        items = self._served.features.catalogue.ids(found.rows)
        return pl.DataFrame([users.gather(found.request), items, pl.Series("score", found.scores), *more])


def _batches(ids: pl.Series, requests: Rows, candidates: int) -> Iterator[tuple[pl.Series, Rows]]:
    step = min(max(_PAIRS_AT_ONCE // candidates, 1), _USERS_AT_ONCE)
    for start in range(0, max(requests.size, 1), step):
        yield ids[start : start + step], requests.between(start, start + step)


def _checked(k: int) -> int:
    if not 1 <= k <= MAX_K:
        raise InputError(f"k must be from 1 to {MAX_K}, not {k}")
    return k


def _places(groups: Array) -> Array:
    """Each element's place within its run of a sorted array."""
    return np.asarray(np.arange(len(groups)) - np.searchsorted(groups, groups))


def _isin(numbers: Array, others: Array) -> Array:
    """Like `np.isin`, which would make a table as large as the catalogue."""
    ordered = np.append(np.sort(others), np.iinfo(np.int64).max)
    return np.asarray(ordered[np.searchsorted(ordered, numbers)] == numbers)


def _unit_vectors(vectors: Array) -> Array:
    """Item vectors without their bias, scaled to length 1."""
    return np.asarray(vectors[:, :-1] / np.linalg.norm(vectors[:, :-1], axis=1, keepdims=True).clip(min=1e-12))
