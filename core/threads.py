"""Overlaps two steps of a loop. It pays where both are in compiled code, which does not hold the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def pipelined[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As `map`, but another thread applies the function to each item, in order, while this one gets the next."""
    with ThreadPoolExecutor(1, "pipelined") as pool:
        running: list[Future[R]] = []
        for item in items:
            finished = [future.result() for future in running]
            running = [pool.submit(function, item)]
            yield from finished
        yield from (future.result() for future in running)
