import threading

import numpy as np
import pytest

from harness.helpers import copied
from nextwatch.index_updater.index import ItemIndex
from nextwatch.index_updater.settings import IndexSettings
from nextwatch.index_updater.tuning import Tuner

SIZE, DIMENSION = 40_000, 16


def items(count, seed=0):
    """In clusters, with uneven norms and a bias."""
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(200, DIMENSION))[random.integers(200, size=count)]
    vectors = (vectors + random.normal(0, 0.3, vectors.shape)) * random.lognormal(0, 0.3, (count, 1))
    vectors[:, -1] = random.normal(-12, 2, count)
    return vectors.astype(np.float32)


def queries(count, random=np.random.default_rng(1)):  # noqa: B008
    return np.pad(random.normal(size=(count, DIMENSION - 1)), ((0, 0), (0, 1)), constant_values=1).astype(np.float32)


def recall(index, vectors, allowed=None):
    asked = queries(200)
    scores = np.where(True if allowed is None else allowed, asked @ vectors.T, -np.inf)
    best = np.argpartition(-scores, 100, axis=1)[:, :100]
    return np.mean([np.isin(*pair).mean() for pair in zip(best, index.search(asked, 100, allowed).rows, strict=True)])


def tuned(vectors, **settings):
    index = ItemIndex(DIMENSION)
    index.put(np.arange(len(vectors)), vectors)
    tuner = Tuner(index, IndexSettings(**{"exact_up_to": 1000} | settings), queries)
    tuner.tune()
    tuner.finish_rebuild(wait=True)
    return index, tuner


@pytest.fixture(params=["exact", "approximate"])
def index(request):
    return tuned(items(SIZE), exact_up_to=SIZE if request.param == "exact" else 1000)[0]


def test_a_small_catalogue_is_searched_exactly():
    index, _ = tuned(items(1000))
    assert index.lists is None and recall(index, items(1000)) == 1


def test_the_search_effort_follows_the_recall_that_is_asked_for():
    vectors = items(SIZE)
    (low, low_tuner), (high, high_tuner) = tuned(vectors, recall=0.7), tuned(vectors)
    assert 0.65 < recall(low, vectors) < 0.85 and recall(high, vectors) > 0.95
    assert low_tuner.effort < high_tuner.effort < 0.15


def test_vectors_are_replaced_added_and_removed(index):
    asked = queries(1)
    first, second = index.search(asked, 2).rows[0]
    index.put(np.array([7, SIZE + 5]), np.vstack([index.vectors[first], index.vectors[second]]))
    index.remove(np.array([first, second]))
    assert index.search(asked, 2).rows[0].tolist() == [7, SIZE + 5]
    everything = index.search(asked, SIZE + 6).rows[0]
    assert sorted(everything[everything >= 0]) == sorted({*range(SIZE), SIZE + 5} - {first, second})


def test_a_vector_that_moves_by_small_steps_still_changes_its_list():
    index, _ = tuned(vectors := items(SIZE))
    rows, before = np.arange(500), index.lists.list_of[:500].copy()
    index.put(rows, vectors[:500] + np.float32(0.01))
    assert (index.lists.list_of[:500] == before).all()
    for step in np.linspace(vectors[:500], vectors[500:1000], 300):
        index.put(rows, step)
    assert (index.lists.list_of[:500] == index.lists.list_of[500:1000]).mean() > 0.8


@pytest.mark.parametrize("every", [2, 300])
def test_a_filter_still_gives_k_good_results(index, every):
    allowed = np.arange(SIZE) % every != 0 if every == 2 else np.arange(SIZE) % every == 0
    allowed[:1000] |= every == 2
    rows = index.search(queries(20), 100, allowed).rows
    assert (rows >= 0).all() and allowed[rows].all() and recall(index, items(SIZE), allowed) > 0.95


def test_the_lists_hold_each_row_once_however_rows_move_and_go():
    random, index = np.random.default_rng(2), tuned(items(5000))[0]
    for seed in range(20):
        rows = random.permutation(5000 + 100 * seed)
        index.put(rows[:1000], items(1000, seed))
        index.remove(rows[1000 : 1000 + 200 * seed])
        [found] = index.lists.nominate(queries(1), len(index), len(index.lists), None)
        assert sorted(found[found >= 0]) == np.flatnonzero(index.holds(np.arange(len(index)))).tolist()


def test_stale_centroids_are_retrained():
    index, tuner = tuned(items(SIZE))
    fresh, moved = tuner.effort, items(SIZE, seed=5)
    index.put(np.arange(SIZE), moved)
    for _ in range(8):
        tuner.tune()
    stale = tuner.effort
    assert tuner.finish_rebuild(wait=True) and tuner.effort < 1.5 * fresh < stale and recall(index, moved) > 0.95


def test_search_and_changes_go_on_during_a_rebuild_and_none_is_lost():
    index, go_on, asked = tuned(items(SIZE))[0], threading.Event(), queries(1)
    partition = index.lists.partition
    index.rebuild(lambda vectors: go_on.wait(60) and partition)
    best = index.search(asked, 1).rows[0]
    index.put(np.array([3 * SIZE]), index.vectors[best])
    index.remove(best)
    assert not index.finish_rebuild() and index.search(asked, 1).rows[0] == 3 * SIZE
    go_on.set()
    assert index.finish_rebuild(wait=True)
    found = index.search(asked, 100).rows[0]
    assert found[0] == 3 * SIZE and best not in found


def test_a_copy_takes_the_partition_from_a_state_or_a_delta():
    source, asked = tuned(items(SIZE))[0], queries(20)
    restored, patched = ItemIndex(DIMENSION), ItemIndex(DIMENSION)
    restored.restore(copied(source.state()))
    for copy in (restored, patched):
        copy.put(np.arange(SIZE), items(SIZE))
    patched.patch(source.delta())
    assert patched.finish_rebuild(wait=True) and "centroids" not in source.delta()
    assert (restored.search(asked, 50).rows == source.search(asked, 50).rows).all()
    assert (patched.search(asked, 50).rows == source.search(asked, 50).rows).all()
