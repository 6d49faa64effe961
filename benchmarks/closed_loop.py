"""What each contestant's pages are truly worth, when it serves the simulated site and learns only from its own pages.

python -m benchmarks.closed_loop [--contestants NAME...] [--seeds SEED...] [--users N] [--items N] [--days N] ...
"""

import argparse
from functools import partial

import numpy as np

from harness.closed_loop.bandit import Bandit
from harness.closed_loop.contestants import OldSystem, Oracle, Trending
from harness.closed_loop.loop import run
from harness.closed_loop.served import Recommend, Retrieve
from harness.closed_loop.world import Size

LIKE_SECONDS = 1000  # makes a page's likes worth about as much as its seconds

CONTESTANTS = {
    "old-system": OldSystem,
    "trending": Trending,
    "bandit": Bandit,
    "retrieve": Retrieve,
    "no-exploration": partial(Recommend, explore=False),
    "recommend": Recommend,
    "like-objective": partial(Recommend, settings=[f"objectives.like={LIKE_SECONDS}"]),
    "oracle": Oracle,
}
HEADER = """\
| contestant | seconds a page: after takeover | settled | overall | best uploads found | likes a page, settled |
| --- | --- | --- | --- | --- | --- |"""
ROW = "| {} | {:.1f} | {:.1f} | {:.1f} | {:.0%} | {:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    for name, default in Size()._asdict().items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    size = Size(*(getattr(options, name) for name in Size._fields))
    if size.days < 2 or not 0 < size.pages_per_step <= size.users:
        parser.error("--days must be at least 2, and --pages-per-step from 1 to --users")
    print(HEADER)
    for name in options.contestants:
        results = [run(CONTESTANTS[name], size, seed) for seed in options.seeds]
        print(ROW.format(name, *np.mean(results, axis=0)), flush=True)


if __name__ == "__main__":
    main()
