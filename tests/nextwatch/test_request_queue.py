import asyncio
import threading

from nextwatch.serving.http.request_queue import BATCH, MAX_LARGE, MAX_SMALL, RequestQueue


def after_a_busy_spell(ask_all):
    """The results of requests that all came while the queue's thread was busy."""

    async def main():
        queue, free = RequestQueue(), threading.Event()
        busy = asyncio.create_task(queue.run(threading.RLock(), free.wait, [10]))
        tasks = [asyncio.create_task(one) for one in ask_all(queue)]
        await asyncio.sleep(0)
        refused_at_once = [task.done() for task in tasks]
        free.set()
        await busy
        return await asyncio.gather(*tasks, return_exceptions=True), refused_at_once

    return asyncio.run(main())


def test_waiting_requests_share_a_batch():
    sizes, _ = after_a_busy_spell(
        lambda queue: map(queue.batched(lambda some: [len(some)] * len(some)), range(BATCH + 3))
    )
    assert sizes == [BATCH] * BATCH + [3] * 3


def test_only_the_request_at_fault_gets_the_error():
    results, _ = after_a_busy_spell(lambda queue: map(queue.batched(lambda some: [6 / n for n in some]), [3, 2, 0, 1]))
    assert isinstance(results.pop(2), ZeroDivisionError) and results == [2, 3, 6]


def test_past_the_limit_a_request_is_refused_at_once_and_large_ones_leave_room_for_small_ones():
    def ask_all(queue):
        yield from (queue.run(threading.RLock(), str, [1, 2]) for _ in range(MAX_LARGE + 1))
        yield from map(queue.batched(list), range(MAX_SMALL))  # The request that keeps the thread busy is small too.

    results, refused_at_once = after_a_busy_spell(ask_all)
    assert [n for n, refused in enumerate(refused_at_once) if refused] == [MAX_LARGE, MAX_LARGE + MAX_SMALL]
    for error in (results.pop(), results.pop(MAX_LARGE)):
        assert (error.status_code, error.headers) == (503, {"Retry-After": "1"})
    assert results == [["1", "2"]] * MAX_LARGE + list(range(MAX_SMALL - 1))
