import gc
import os
import sys
import uuid
from pathlib import Path

import pytest

from harness import LITTLE_REHEARSAL
from harness.broker import Unavailable, new_broker
from harness.s3 import S3Server

TESTS = Path(__file__).parent
# These go in the environment, which reaches every `Config`, also those of wider fixtures and of other processes.
# The budget sizes the sketches, which would be most of every checkpoint of a small model.
CHEAP = {
    f"NEXTWATCH_{key.replace('.', '__').upper()}": value
    for key, value in (rule.split("=") for rule in (LITTLE_REHEARSAL, "memory.embeddings=8MB"))
}
# Files are handed to the workers in this order, and then the rest. So no worker ends alone with a long one, and at the
# start one compiles the kernels with bounds checks while the other compiles them without.
FIRST = ("test_bounds", "test_closed_loop", "test_torchrun", "test_daemon", "test_ranking", "test_kafka")

os.environ.update(CHEAP)
os.environ["PYTHONPATH"] = str(TESTS.parent)  # A command that a test starts runs this tree, whichever is installed.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):  # Each command would compile torch's source anew.
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(TESTS.parent / "build" / "bytecode")
    sys.dont_write_bytecode = False
os.fsync = lambda descriptor: None  # No test cuts the power. Commands in processes of their own still call it.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (*FIRST, item.path.stem).index(item.path.stem))
    gc.freeze()  # Collections then pass over all that was imported.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    os.environ.update(CHEAP)
    if item.get_closest_marker("quality") or item.path.is_relative_to(TESTS / "models"):
        for variable in CHEAP:
            del os.environ[variable]


def pytest_runtest_logreport(report):
    """A trainer's parts refer back to it, and the collector seldom runs by itself, as it does not count bytes."""
    if report.when == "call" and report.duration > 1:
        gc.collect()


def unavailable(reason):
    (pytest.fail if os.environ.get("NO_SKIPS") else pytest.skip)(reason)


def or_skip(make, *arguments):
    try:
        return make(*arguments)
    except Unavailable as reason:
        unavailable(str(reason))


def broker_or_skip(settings=None, listeners=()):
    return or_skip(new_broker, None, settings, listeners)


@pytest.fixture(scope="session")
def broker():
    with broker_or_skip() as running:
        yield running


@pytest.fixture
def new_topic(broker):
    def create(partitions=4, name=None, **settings):
        name = name or f"events-{uuid.uuid4().hex[:8]}"
        with broker.admin() as admin:
            admin.create_topics(
                {name: {"num_partitions": partitions, "replication_factor": 1, "configs": settings}},
                wait_for_metadata=True,
            )
        return name

    return create


@pytest.fixture(scope="session")
def s3_server():
    with or_skip(S3Server) as running:
        yield running


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The shared S3 server. Clients find it through the environment, also in the commands that a test starts."""
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable, value in s3_server.environment.items():
        monkeypatch.setenv(variable, value)
    return s3_server


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
