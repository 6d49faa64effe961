"""Kills the daemon at random while events flow, then checks that each event counted once.

python -m benchmarks.faults [KILLS [RESTARTS [WIPES [OUTAGES [RATE]]]]]

Some kills come with a restart of the broker, a wipe of the daemon's disk, or an outage of the S3 server.
RATE is in events a second. A daemon must catch up before each kill, so a higher one makes the run much longer.
"""

import sys
import tempfile
from pathlib import Path

from harness.broker import new_broker
from harness.faults import run
from harness.s3 import S3Server


def main(kills=100, restarts=5, wipes=20, outages=5, rate=200):
    with tempfile.TemporaryDirectory() as folder, new_broker() as broker, S3Server() as store, store.for_a_long_run():
        found, expected = run(broker, Path(folder), kills, restarts, store, wipes, outages, rate)
    for name in found:
        print(f"{name:12} sent {expected[name]:10} in the model {found[name]:10}")
    sys.exit(found != expected)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
