"""Trains on users and items that never come back, and checks that memory and disk level off at their budgets.

python -m benchmarks.soak [EVENTS]
"""

import sys
import tempfile
from pathlib import Path

from harness.soak import is_flat, run


def main(total=50_000_000):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for row in run(Path(folder), total):
            rows.append(row)
            full = sum(share >= 1 for share in row[3].values())
            sizes = f"memory {row[1] / 1e6:5.0f} MB  disk {row[2] / 1e6:5.0f} MB"
            print(f"{row[0]:11,} events  {sizes}  {full} of {len(row[3])} tables full", flush=True)
    _, memory, disks, _ = zip(*rows, strict=True)
    sys.exit(not (is_flat(memory) and is_flat(disks)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
