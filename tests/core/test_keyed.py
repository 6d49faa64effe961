import numpy as np
import pytest

from harness.helpers import assert_same_state, copied
from nextwatch.core.changes import RING, Changes, log_changes, new_log
from nextwatch.models.layers.embeddings import Embeddings, EmbeddingTrainer


@pytest.mark.parametrize("seed", range(5))
def test_deltas_keep_a_copy_equal_through_growth_and_eviction(seed):
    random, (source, copy) = np.random.default_rng(seed), (Embeddings(4, 20_000) for _ in range(2))
    trainer, universe = EmbeddingTrainer(source, 0.1, 1, 1, seed), random.integers(1, 2**62, 600)
    for _ in range(60):
        trainer.admit(random.choice(universe, random.integers(300)))
        copy.patch(copied(source.delta()))
        assert_same_state(copy.state(), source.state())
        assert (copy.table.find(universe) == source.table.find(universe)).all()
    assert source.table.occupancy == 1 and source.table.keys.meta["evicted"] > 1000


def test_each_reader_of_a_log_gets_its_own_changes_or_all_rows_if_it_fell_behind():
    log = new_log()
    eager, lazy = Changes(log), Changes(log)
    for rows in ([5, 3, 5], [7] * (RING - 4), [9, 1, 9]):
        log_changes(log, np.array(rows))
        assert eager.take(10).tolist() == sorted(set(rows)) and not eager
    assert lazy.take(10).tolist() == list(range(10))
