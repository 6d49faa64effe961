"""Ranks as threads of one process, which start in no time. `tests/nextwatch/test_torchrun.py` has real ones."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from nextwatch.core.team import Team


class ThreadTeam(Team):
    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier
        self.bytes_shared = 0

    def _all(self, kind, value):
        self._slots[self.rank] = kind, copy.deepcopy(value)
        self._barrier.wait()
        kinds, values = zip(*self._slots, strict=True)
        self._barrier.wait()
        assert set(kinds) == {kind}, "the ranks are out of step"
        return list(values)

    def all_gather(self, value):
        return self._all("gather", json.loads(json.dumps(value)))

    def all_gather_arrays(self, arrays):
        self.bytes_shared += sum(array.nbytes for array in arrays.values())
        return self._all("share", arrays)

    def all_to_all(self, messages):
        return [sent[self.rank] for sent in self._all("swap", messages)]

    def all_reduce(self, tensor):
        tensor.copy_(sum(self._all("add", tensor)))


def on_ranks(size, work):
    """What `work(team)` returns on each rank."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=200)

    def run(rank):
        try:
            return work(ThreadTeam(rank, slots, barrier))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    for future in futures:  # The cause, rather than what it did to the others.
        if not isinstance(future.exception(), threading.BrokenBarrierError | None):
            future.result()
    return [future.result() for future in futures]
