import time


def seconds(work, clock=time.perf_counter):
    start = clock()
    work()
    return clock() - start


def best_of(count, work):
    return min(seconds(work) for _ in range(count))


def report(name, value, unit=""):
    print(
        f"{name:48} {value:,.0f}" if value >= 100 or isinstance(value, int) else f"{name:48} {value:.3g}",
        unit,
        flush=True,
    )
