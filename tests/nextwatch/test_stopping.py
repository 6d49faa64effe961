"""What a second signal does."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.helpers import background, wait_for

PROGRAM = """
import time
from nextwatch.console import stop_on_signal
stop = stop_on_signal()
print("running", flush=True)
stop.wait()
print("stopping", flush=True)
time.sleep(20)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_ends_a_slow_stop(number):
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True) as process:
        for state in ("running\n", "stopping\n"):
            assert process.stdout.readline() == state
            time.sleep(0.2)
            process.send_signal(number)
        assert process.wait() == -number


def test_a_rank_takes_a_signal_that_its_launcher_repeats_for_the_same_stop():
    rank = os.environ | {"TORCHELASTIC_RUN_ID": "job"}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True, env=rank) as process:
        for state in ("running\n", "stopping\n"):
            assert process.stdout.readline() == state
            time.sleep(0.2)
            process.terminate()
        time.sleep(2)
        assert process.poll() is None
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_sigterm_leaves_no_half_written_output():
    with background("simulate", "-o", "day.jsonl", "--events", 10**7, "--users", 1000, "--items", 1000) as process:
        wait_for(lambda: list(Path().glob(".day*")))
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert [path.name for path in Path().iterdir()] == ["log.txt"]
