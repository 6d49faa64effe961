"""Release 0.1.0, from this repository's history, to measure today's code against. It uses the same libraries."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT, ROOT = "00b9f2d", Path(__file__).parent.parent
FOLDERS = {"app": "", "core": "core", "index_updater": "index_updater", "models": "models", "stream": "stream"}
COMMAND = (sys.executable, "-P", "-m", "nextwatch")  # Without -P, the present folder's code would be run.


@functools.cache
def environment():
    """The variables under which COMMAND is that release. Its files are kept, with its compiled code, in build/."""
    site = ROOT / "build" / COMMIT
    if not site.exists():
        site.parent.mkdir(exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=site.parent))
        for folder, name in FOLDERS.items():
            archive = subprocess.check_output(["git", "archive", f"{COMMIT}:{folder}"], cwd=ROOT)
            (target := partial / "nextwatch" / name).mkdir()
            subprocess.run(["tar", "-x", "-C", target], input=archive, check=True)
        partial.rename(site)
    return os.environ | {"PYTHONPATH": str(site)}


def today():
    """The variables under which COMMAND is this checkout's code."""
    return os.environ | {"PYTHONPATH": str(ROOT)}
