"""The cache of machine code, in a small copy of the package, as an install would leave it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from nextwatch import core

PROGRAM = """
import sys
import numpy as np
from nextwatch.caller import shifted
print(shifted(np.zeros(9)[:2], int(sys.argv[1])), "cached" if shifted.stats.cache_hits else "compiled")
"""
CALLER = """
from nextwatch.callee import shift
from nextwatch.core.jit import kernel

@kernel
def shifted(numbers, place):
    return shift(numbers[place])
"""
CALLEE = """
from nextwatch.constants import STEP
from nextwatch.core.jit import inner

@inner
def shift(number):
    return number + STEP
"""


@pytest.fixture(autouse=True)
def package():
    Path("nextwatch/core").mkdir(parents=True)
    for source in Path(core.__file__).parent.glob("*.py"):
        Path("nextwatch/core", source.name).write_text(source.read_text())
    for name, text in {"__init__": "", "caller": CALLER, "callee": CALLEE, "constants": "STEP = 1"}.items():
        Path(f"nextwatch/{name}.py").write_text(text)


def run(place=0, **variables):
    """The last line that the program prints."""
    command = sys.executable, "-B", "-c", PROGRAM, str(place)
    variables = {"HOME": f"{Path.cwd()}/home", "PYTHONPYCACHEPREFIX": sys.pycache_prefix or ""} | variables
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    return (done.stderr + done.stdout).splitlines()[-1]


def kept(folder="."):
    return list(Path(folder).rglob("*.nbc"))


def test_a_change_in_another_file_is_compiled_and_old_code_does_not_pile_up():
    assert [run(), run()] == ["1.0 compiled", "1.0 cached"]
    Path("nextwatch/callee.py").write_text(CALLEE.replace("+", "-"))
    assert run() == "-1.0 compiled"
    Path("nextwatch/constants.py").write_text("STEP = 2")
    assert run() == "-2.0 compiled" and len(kept()) == 2


def test_bounds_checks_get_code_of_their_own_in_the_folder_that_is_named():
    assert run(5, NUMBA_CACHE_DIR="named") == "1.0 compiled"
    assert run(5, NUMBA_CACHE_DIR="named", NUMBA_BOUNDSCHECK="1").startswith("IndexError")
    assert len(kept("named")) == len(kept()) == 2


def test_it_runs_wherever_it_can_write_or_not():
    for blocked in ("nextwatch/__pycache__", "nextwatch/core/__pycache__"):  # A file stops even root.
        Path(blocked).touch()
    assert run(HOME="/dev/null") == "1.0 compiled" and not kept()
    assert run() == "1.0 compiled" and len(kept("home")) == 1


def test_code_that_is_cut_short_or_of_another_user_is_not_run():
    run()
    os.truncate(kept()[0], 100)
    assert run() == "1.0 compiled"
    if os.geteuid() == 0:
        os.chown(kept()[0], 54321, -1)
        assert run() == "1.0 compiled"
