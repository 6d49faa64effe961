"""Kills the daemon and restarts the broker at random while events flow, then checks that each event counted once.

python -m benchmarks.faults [KILLS [RESTARTS]]
"""

import sys
import tempfile
from pathlib import Path

from harness.broker import new_broker
from harness.faults import run


def main(kills=100, restarts=5):
    with tempfile.TemporaryDirectory() as folder, new_broker() as broker:
        found, expected = run(broker, Path(folder), kills, restarts)
    for name in found:
        print(f"{name:12} sent {expected[name]:10} in the model {found[name]:10}")
    sys.exit(found != expected)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
