"""The nearest-neighbour index over item vectors."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import faiss
import numpy as np

from nextwatch.core.changes import Changes, log_changes, new_log
from nextwatch.core.jit import Array
from nextwatch.core.products import products
from nextwatch.core.rows import regrown
from nextwatch.core.state import State, Stateful
from nextwatch.index_updater.inverted_lists import InvertedLists
from nextwatch.index_updater.partition import Partition
from nextwatch.index_updater.search import REMOVED, Found, best_of, exact, exact_among

DEPTH = 100  # `nprobe` is tuned for so many results
FEW = 20_000  # A filter that leaves no more than this is searched exactly.
SMALL_MOVE = 0.25  # the length of a vector's path
UNLOCKED = nullcontext()
_ROWS_AT_ONCE = 32768


class ItemIndex(Stateful):
    """Maximum inner product search over `vectors` [items, dimension], which can be replaced row by row.

    Search is exact until `rebuild` has made an inverted file (IVF) index, and goes on while that is built. Only the
    centroids and each row's list are stored. After a restore, the owner puts the vectors in again.
    """

    def __init__(self, dimension: int) -> None:
        self._vectors, self._size = np.zeros((0, dimension), np.float32), 0
        self.lists: InvertedLists | None = None
        self.nprobe, self._moved = 1, np.zeros(0, np.float32)
        self._log = new_log()
        self._building: tuple[Future[InvertedLists], Changes] | None = None
        self._published: Partition | None = None

    def __len__(self) -> int:
        return self._size

    @property
    def vectors(self) -> Array:
        return self._vectors[: self._size]

    @property
    def building(self) -> bool:
        return self._building is not None

    def put(self, rows: Array, vectors: Array, lock: AbstractContextManager[Any] = UNLOCKED) -> None:
        """Add or replace the vectors of these rows, which must be distinct. One that is not finite removes its row.

        `lock` is held only while the index is written to.
        """
        finite = np.isfinite(vectors.sum(axis=1, keepdims=True))
        vectors = vectors if finite.all() else np.where(finite, vectors, self._removed_vector())
        lists = self.lists.assign(rows, vectors, self._stays(rows, vectors)) if self.lists else rows
        with lock:
            self._write(rows, vectors)
            if self.lists:
                self.lists.put(rows, vectors, lists)

    def _stays(self, rows: Array, vectors: Array) -> Array:
        """Which rows have moved too little, since their lists were chosen, to be worth a search among all lists."""
        if len(self._moved) < self._size:
            self._moved = regrown(self._moved, len(self._vectors), 0, len(self._moved))
        stays = self.holds(rows) & (vectors[:, -1] > REMOVED / 2)
        held = rows[stays]
        moved = self._moved[held] + np.linalg.norm(vectors[stays] - self._vectors[held], axis=1)
        stays[stays] = near = moved < SMALL_MOVE
        self._moved[held] = moved * near
        return stays

    def remove(self, rows: Array) -> None:
        self.put(rows, np.tile(self._removed_vector(), (len(rows), 1)))

    def holds(self, rows: Array) -> Array:
        """Whether each of these rows has a vector."""
        held: Array = rows < self._size
        held[held] = self._vectors[rows[held], -1] > REMOVED / 2
        return held

    def _removed_vector(self) -> Array:
        return np.append(np.zeros(self._vectors.shape[1] - 1, np.float32), np.float32(REMOVED))

    def _write(self, rows: Array, vectors: Array) -> None:
        size = max(self._size, int(rows.max(initial=-1)) + 1)
        if size > len(self._vectors):
            self._vectors = regrown(self._vectors, size * 3 // 2, 0, self._size)
        self._vectors[self._size : size] = self._removed_vector()
        self._vectors[rows], self._size = vectors, size
        log_changes(self._log, rows)

    def search(self, queries: Array, k: int, allowed: Array | None = None) -> Found:
        """The best `k` rows for each of `queries` [queries, dimension], among those that `allowed` [items] marks.

        It finds fewer only if there are fewer.
        """
        queries = np.ascontiguousarray(queries, np.float32)
        count = self._size if allowed is None else int(np.count_nonzero(allowed))
        k = min(k, count)
        if not (self.lists and k and len(queries)) or (allowed is not None and count <= FEW):
            return self._exact(queries, k, allowed)
        nprobe = int(self.nprobe * max(k / DEPTH, 1) ** 0.5)
        # The lists' scores are rounded, so they nominate a few more than are wanted.
        rows = self.lists.nominate(queries, k + k // 16 + 8, nprobe, allowed)
        return best_of(products(queries, self._vectors, rows), rows, k)

    def _exact(self, queries: Array, k: int, allowed: Array | None) -> Found:
        if allowed is None:
            return exact(queries, self.vectors, k)
        return exact_among(queries, self.vectors, np.flatnonzero(allowed[: self._size]), k)

    @property
    def rebuilt(self) -> bool:
        """Whether new lists are waiting for `finish_rebuild`."""
        return self._building is not None and self._building[0].done()

    def rebuild(self, partition: Callable[[Array], Partition]) -> None:
        """In the background, partition the vectors and fill new inverted lists. `finish_rebuild` swaps them in."""
        worker = ThreadPoolExecutor(1, "index")
        self._building = worker.submit(_build, self.vectors, partition), Changes(self._log)
        worker.shutdown(wait=False)

    def finish_rebuild(self, wait: bool = False) -> bool:
        """Returns whether new lists came into use."""
        if not (self._building and (wait or self.rebuilt)):
            return False
        (built, changes), self._building = self._building, None
        self.lists = built.result()
        _fill(self.lists, self._vectors, changes.take(self._size))
        return True

    def state(self) -> State:
        if not self.lists:
            return {}
        return {"nprobe": np.asarray(self.nprobe), "list_of": self.lists.list_of, **self.lists.partition._asdict()}

    def restore(self, state: State) -> None:
        if state:
            self.nprobe = int(state["nprobe"])
            self.lists = InvertedLists(Partition(state["centroids"], state["anchors"]), state["list_of"])

    def delta(self) -> State:
        before, self._published = self._published, self.lists.partition if self.lists else None
        partition = self._published._asdict() if self._published and self._published is not before else {}
        return partition | {"nprobe": np.asarray(self.nprobe)} if self.lists else {}

    def delta_to(self, state: State) -> State:
        """A state without lists leaves these as they are: a trainer that has restarted will soon send new ones."""
        same = state and self.lists and np.array_equal(state["centroids"], self.lists.partition.centroids)
        return {"nprobe": state["nprobe"]} if same else state

    def patch(self, delta: State) -> None:
        self.nprobe = int(delta.get("nprobe", self.nprobe))
        if "centroids" in delta:
            self.rebuild(lambda _: Partition(delta["centroids"], delta["anchors"]))


def _build(vectors: Array, partition: Callable[[Array], Partition]) -> InvertedLists:
    """Runs while the vectors are being changed. `finish_rebuild` puts in again those that were."""
    faiss.omp_set_num_threads(1)  # for this thread alone
    lists = InvertedLists(partition(vectors))
    _fill(lists, vectors, np.arange(len(vectors)))
    return lists


def _fill(lists: InvertedLists, vectors: Array, rows: Array) -> None:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        if not threading.main_thread().is_alive():  # The process is waiting to exit.
            raise CancelledError
        some = rows[start : start + _ROWS_AT_ONCE]
        its_vectors = vectors[some]
        lists.put(some, its_vectors, lists.assign(some, its_vectors))
