import random

import numpy as np
import pytest

from nextwatch.core.rows import BASE, NEXT, Queue


@pytest.mark.parametrize("seed", range(20))
def test_a_queue_keeps_its_rows_and_reserves_zeroed_room(seed):
    dice, queue, expected = random.Random(seed), Queue(pairs=np.zeros((0, 2), np.int64)), []
    for _ in range(300):
        size = dice.randrange(2 + seed**2)
        queue.reserve(size)
        room = queue.columns[0][queue.span[NEXT] - queue.span[BASE] :]
        assert len(room) >= size and not room.any()
        rows = [[queue.next + n] * 2 for n in range(size)]
        queue.push(np.array(rows, np.int64).reshape(-1, 2))
        dropped = dice.randrange(len(queue) + 1)
        queue.drop(dropped)
        expected = [*expected, *rows][dropped:]
        assert queue.live()[0].tolist() == expected
