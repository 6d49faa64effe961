"""The Python interface to a model. It reads a call's arguments, and makes frames of what `steps.py` finds."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nextwatch.config import Config
from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.core.nesting import check_shape
from nextwatch.index_updater.search import Found
from nextwatch.indexer import STRIDE
from nextwatch.options import ItemOptions, RecommendOptions, RetrieveOptions, UserOptions
from nextwatch.serving import similarity
from nextwatch.serving.follower import Follower, Servable
from nextwatch.serving.objectives import Objectives
from nextwatch.serving.plan import Plan, Planner
from nextwatch.serving.shaping import Scored
from nextwatch.serving.steps import Batch, Steps
from nextwatch.storage.opening import open_model
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.requests import RequestReader, used_columns

RETRIEVED = 200  # by default
_PAIRS_AT_ONCE, _USERS_AT_ONCE = 16384, 512  # They bound the memory of a large batch.

Columns = dict[str, pl.Series | Array]
Item = dict[str, Any]


class Recommender:
    """Two-stage recommendation: the towers and the index retrieve candidates, and the ranker orders them.

    Get one from `Recommender.open` or `Trainer.recommender`. It never changes the model.
    Threads may share an opened one. Each call answers from one version, and so do all calls in `with its.lock`.
    The `options` of each method are the fields of a class in `nextwatch.options`.
    """

    def __init__(self, served: Servable, prepare: Callable[[], None] = lambda: None) -> None:
        """`prepare` is called before each call that searches, to bring the index up to date."""
        self._prepare, self.lock, self._refreshing = prepare, threading.RLock(), threading.Lock()
        self._use(served, self.lock)

    def _use(self, served: Servable, lock: AbstractContextManager[Any]) -> None:
        reader = RequestReader(served.config, served.features.schema)
        planner = Planner(served, reader)
        planner.check_feeds()
        with lock:
            self._served, self._reader, self._planner = served, reader, planner
            self._steps = Steps(served, planner.filters)

    @classmethod
    def open(cls, path: str | Path, config: Config | None = None) -> Recommender:
        """The newest version published in a model directory, or at a URL such as `s3://bucket/prefix`.

        Of `config`, `serving`, `feeds` and modules count.
        """
        return cls(Follower(open_model(path), config))

    @property
    def version(self) -> int:
        return self._served.version

    @property
    def pinned(self) -> int | None:
        """The version of the earlier weights in use, after a rollback or while the trainer's are held back."""
        return self._served.weights

    @property
    def feeds(self) -> list[str]:
        """The names that the option `feed` takes."""
        return list(self._served.config.feeds)

    @property
    def served(self) -> Servable:
        return self._served

    def refresh(self, briefly: bool = False, lock: AbstractContextManager[Any] | None = None) -> bool:
        """Catch up with the trainer. Returns whether anything changed. `briefly` leaves a long job for later calls.

        The model is changed under `lock`, for a caller that has other readers of it than this object.
        """
        with self._refreshing:
            before, version, lock = self._served.name, self.version, lock or self.lock
            while (served := self._served.caught_up(lock, briefly)) is not self._served:
                self._use(served, lock)
            return (served.name, served.version) != (before, version)

    def prepare(self) -> None:
        """Do now what the first call on a new version would have to."""
        with self.lock:
            self._prepare()
            self._steps.explorer.follow()

    def recommend(self, users: Iterable[Any], k: int | None = None, **options: Any) -> pl.DataFrame:
        """Each user's page of `k` items, 10 by default, in the order of their `value`. See `RecommendOptions`."""
        asked = RecommendOptions.read(options | {"k": k})
        with self.lock:
            self._prepare()
            plan = self._planner.plan(asked)
            return pl.concat(self._pages(ids, plan, self._steps.recommend(x)) for ids, x in self._batches(users, plan))

    def recommend_each(self, requests: Sequence[tuple[Any, RecommendOptions]]) -> list[tuple[str, list[Item]]]:
        """For each pair of a user and their options: their id as results spell it, and what `recommend` would give."""
        with self.lock:
            self._prepare()
            ids = self._reader.ids("user_id", [user for user, _ in requests])
            plans = self._planner.plans([options for _, options in requests])
            step = min((_users_at_once(plan) for plan in plans), default=1)
            users, pages = hash_text(ids), []
            for some in (slice(start, start + step) for start in range(0, len(plans), step)):
                pages += self._steps.recommend(self._steps.batch(users[some], plans[some]))
            return list(zip(ids.to_list(), self._items(users, plans, pages), strict=True))

    def retrieve(self, users: Iterable[Any], k: int | None = None, **options: Any) -> pl.DataFrame:
        """Each user's best `k`, 200 by default, by the `score` of the towers alone. See `RetrieveOptions`."""
        asked = RetrieveOptions.read(options | {"k": k})
        with self.lock:
            self._prepare()
            plan = self._planner.plan(asked)._replace(candidates=asked.k or RETRIEVED, exploration=0)
            found = ((ids, self._steps.candidates(batch)) for ids, batch in self._batches(users, plan))
            return pl.concat(_frame(_owners(ids, lists) | self._table(lists, plan.fields, {})) for ids, lists in found)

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
            goals, asked = Objectives(self._served.config, objectives), self._reader.pairs(raw)
            parts = []
            for start in range(0, max(asked.size, 1), _PAIRS_AT_ONCE):
                some = asked.between(start, start + _PAIRS_AT_ONCE)
                requests, request_of = self._reader.distinct(some)
                parts.append(self._steps.predict(some, towers.query_vectors(features.queries(requests)), request_of))
            known = features.catalogue.table.find(asked.head["item"]) >= 0
            predictions = np.hstack(parts)
            answer = _frame(goals.columns(predictions, goals.values(predictions)) | {"known": known})
            return raw.frame.with_columns(answer) if keep_pairs else answer

    def similar(self, item: Any, k: int | None = None, **options: Any) -> pl.DataFrame:
        """`item_id` and `similarity`, the cosine of the item vectors; empty for an unknown item. See `ItemOptions`."""
        asked = ItemOptions.read(options | {"k": k})
        with self.lock:
            self._prepare()
            plan, catalogue = self._planner.plan(asked), self._served.features.catalogue
            own = catalogue.rows(self._reader.item_keys([item]))
            cosines, rows = similarity.nearest(self._served.model.indexer, own, plan.k, plan.eligible)
            return _frame(self._described(rows, {"similarity": cosines}, plan.fields))

    def user_vectors(self, users: Iterable[Any], **options: Any) -> pl.DataFrame:
        """`user_id` and `vector`, whose product with an item's vector is the `score`. See `UserOptions`."""
        asked = UserOptions.read(options)
        with self.lock:
            batches = self._batches(users, self._planner.plan(asked))
            return pl.concat(pl.DataFrame([ids, _vectors(batch.vectors[:, 0])]) for ids, batch in batches)

    def item_vectors(self) -> pl.DataFrame:
        """`item_id`, `vector` and the attributes of each item that can be recommended."""
        with self.lock:
            self._prepare()
            indexer, parts = self._served.model.indexer, []
            available = np.flatnonzero(indexer.index.holds(np.arange(len(indexer.index))))
            for rows in np.split(available, range(STRIDE, len(available), STRIDE)):
                vectors = _vectors(indexer.vectors(rows))
                parts.append(_frame(self._described(rows, {"vector": vectors}, self._planner.fields)))
            return pl.concat(parts)

    def history(self, user: Any) -> list[str]:
        """What the user has recently watched, oldest first."""
        with self.lock:
            features = self._served.features
            rows = features.catalogue.rows(features.watched(hash_text(self._reader.ids("user_id", [user]))[0]))
            return features.catalogue.ids(rows[::-1]).to_list()

    def knows(self, user: Any) -> bool:
        """Whether the model holds anything of this user."""
        with self.lock:
            return self._served.features.knows(hash_text(self._reader.ids("user_id", [user]))[0])

    def items(self, items: Iterable[Any]) -> pl.DataFrame:
        """`item_id`, `available` and the attributes of those of these items that the model knows."""
        with self.lock:
            catalogue = self._served.features.catalogue
            rows = catalogue.rows(self._reader.item_keys(list(items)))
            available = ~catalogue.table["items"]["withdrawn"][rows]
            return _frame(self._described(rows, {"available": available}, self._planner.fields))

    def user_ids(self, users: Iterable[Any]) -> list[str]:
        """As results spell them: 42, 42.0 and "42" are one id."""
        return self._reader.ids("user_id", users).to_list()

    def page_size(self, options: RecommendOptions) -> int:
        """The `k` of these options, which may be their feed's."""
        return self._planner.page_size(options)

    def _batches(self, users: Iterable[Any], plan: Plan) -> Iterator[tuple[pl.Series, Batch]]:
        """There is at least one batch, so an empty answer has columns."""
        ids, step = self._reader.ids("user_id", users), _users_at_once(plan)
        for start in range(0, max(len(ids), 1), step):
            some = ids[start : start + step]
            yield some, self._steps.batch(hash_text(some), [plan] * len(some))

    def _items(self, users: Array, plans: list[Plan], pages: list[Scored]) -> list[list[Item]]:
        """Each request's page, as dictionaries. Requests with the same plan share their columns."""
        alike, items = defaultdict(list), dict[int, list[Item]]()
        for i, plan in enumerate(plans):
            alike[id(plan)].append(i)
        for which in alike.values():
            columns = self._columns(users[which], plans[which[0]], [pages[i] for i in which])
            rows = (dict(zip(columns, row, strict=True)) for row in zip(*map(_listed, columns.values()), strict=True))
            items |= {i: list(itertools.islice(rows, len(pages[i].rows))) for i in which}
        return [items[i] for i in range(len(pages))]

    def _pages(self, users: pl.Series, plan: Plan, pages: list[Scored]) -> pl.DataFrame:
        return _frame(_owners(users, pages) | self._columns(hash_text(users), plan, pages))

    def _columns(self, users: Array, plan: Plan, pages: list[Scored]) -> Columns:
        none = np.zeros((0, self._served.model.ranker.settings.outputs), np.float32)
        predictions = np.concatenate([none, *(page.predictions for page in pages)])
        values = np.concatenate([none[:, 0], *(page.values for page in pages)], dtype=np.float32)
        columns: Columns = {**plan.objectives.columns(predictions.T, values)}
        if plan.explain:
            requests = zip(users, pages, strict=True)
            because = [ids for user, page in requests for ids in self._because(user, plan, page.rows)]
            columns["because"] = pl.Series(because, dtype=pl.List(pl.String))
        return self._table(pages, plan.fields, columns)

    def _because(self, user: int, plan: Plan, rows: Array) -> list[list[str]]:
        features, catalogue = self._served.features, self._served.features.catalogue
        keys = np.concatenate([plan.watches, *([] if plan.replaces_watches else [features.watched(user)])])
        watched = catalogue.rows(keys[: features.users.longest])
        watched = watched[np.sort(np.unique(watched, return_index=True)[1])]
        reasons = similarity.reasons(self._served.model.indexer, rows, watched)
        return [catalogue.ids(some).to_list() for some in reasons]

    def _table(self, lists: Sequence[Found | Scored], fields: list[str], more: Columns) -> Columns:
        rows = np.concatenate([np.zeros(0, np.int64), *(one.rows for one in lists)])
        scores = np.concatenate([np.zeros(0, np.float32), *(one.scores for one in lists)])
        return self._described(rows, {"score": scores} | more, fields)

    def _described(self, rows: Array, more: Columns, fields: list[str]) -> Columns:
        """`item_id`, `more` and `fields`. An attribute that has the name of one of `more` becomes `item_NAME`."""
        catalogue = self._served.features.catalogue
        attributes = {f"item_{name}" if name in more else name: catalogue.readable(name, rows) for name in fields}
        return {"item_id": catalogue.ids(rows), **more, **attributes}


def _users_at_once(plan: Plan) -> int:
    return min(max(_PAIRS_AT_ONCE // (plan.candidates * (1 + len(plan.boosts))), 1), _USERS_AT_ONCE)


def _owners(users: pl.Series, lists: Sequence[Found | Scored]) -> Columns:
    return {"user_id": users.gather(np.repeat(np.arange(len(lists)), [len(one.rows) for one in lists]))}


def _frame(columns: Mapping[str, pl.Series | Array]) -> pl.DataFrame:
    return pl.DataFrame([pl.Series(name, column, nan_to_null=True) for name, column in columns.items()])


def _listed(column: pl.Series | Array) -> list[Any]:
    """As a frame would give it."""
    return column.to_list() if isinstance(column, pl.Series) else [x if x == x else None for x in column.tolist()]


def _vectors(vectors: Array) -> pl.Series:
    return pl.Series("vector", vectors, pl.Array(pl.Float32, vectors.shape[1]))
