"""The queue, with workers that are coroutines. test_server.py has real ones."""

import asyncio

from nextwatch.serving.http.request_queue import BATCH, MAX_LARGE, MAX_SMALL, RequestQueue
from nextwatch.serving.http.worker import answer


class Inline:
    ready, description = False, ()

    async def connect(self):
        pass

    async def call(self, description, work, requests):
        self.description = description
        await asyncio.sleep(0)
        return answer(work, description, requests) if work else []


def with_queue(use, workers=1):
    async def main():
        queue = RequestQueue(workers, -1)
        queue.resume(())
        queue.workers = {number: Inline() for number in range(workers)}
        feeding = [asyncio.create_task(queue._feed(worker)) for worker in queue.workers.values()]
        while queue.ready < len(feeding):
            await asyncio.sleep(0)
        return await use(queue)

    return asyncio.run(asyncio.wait_for(main(), 20))


def after_a_pause(ask_all, workers=1):
    """The results of requests that all came while the queue was paused."""

    async def use(queue):
        await queue.pause()
        tasks = [asyncio.create_task(one) for one in ask_all(queue)]
        await asyncio.sleep(0)
        refused_at_once = [task.done() for task in tasks]
        queue.resume([b"next"])
        return await asyncio.gather(*tasks, return_exceptions=True), refused_at_once

    return with_queue(use, workers)


def sizes(version, requests):
    return [len(requests)] * len(requests)


def versions(version, requests):
    return [version] * len(requests)


def echo(version, requests):
    return requests


def test_waiting_requests_share_a_batch_and_the_workers_share_the_requests():
    found, _ = after_a_pause(lambda queue: (queue.ask(sizes, n) for n in range(BATCH + 3)))
    assert found == [BATCH] * BATCH + [3] * 3
    assert after_a_pause(lambda queue: (queue.ask(sizes, n) for n in range(12)), workers=3)[0] == [4] * 12


def test_only_the_request_at_fault_gets_the_error():
    results = answer(lambda _, some: [6 / n for n in some], None, [3, 2, 0, 1])
    assert "ZeroDivisionError" in str(results.pop(2)) and results == [2, 3, 6]


def test_a_new_version_waits_for_a_large_request_and_small_ones_do_not():
    async def use(queue):
        large = asyncio.create_task(queue.ask_in_parts(versions, range(50)))
        await asyncio.sleep(0)
        pausing = asyncio.create_task(queue.pause())
        assert [await queue.ask(versions, n) for n in range(3)] == [()] * 3 and not (large.done() or pausing.done())
        await pausing
        queue.resume([b"next"])
        assert await large == [()] * 50 and await queue.ask(versions, 0) == [b"next"]

    with_queue(use, workers=2)


def test_past_the_limit_a_request_is_refused_at_once_and_large_ones_leave_room_for_small_ones():
    def ask_all(queue):
        yield from (queue.ask_in_parts(echo, [1, 2]) for _ in range(MAX_LARGE + 1))
        yield from (queue.ask(echo, n) for n in range(MAX_SMALL + 1))

    results, refused_at_once = after_a_pause(ask_all)
    assert [n for n, refused in enumerate(refused_at_once) if refused] == [MAX_LARGE, MAX_LARGE + MAX_SMALL + 1]
    for error in (results.pop(), results.pop(MAX_LARGE)):
        assert (error.status_code, error.headers) == (503, {"Retry-After": "1"})
    assert results == [[1, 2]] * MAX_LARGE + list(range(MAX_SMALL))
