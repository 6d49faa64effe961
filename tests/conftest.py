import gc
import os
import uuid
from pathlib import Path

import pytest

from harness import LITTLE_REHEARSAL
from harness.broker import Unavailable, new_broker

TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = str(TESTS.parent)  # A command that a test starts runs this tree, whichever is installed.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """The environment reaches every `Config`, also those of wider fixtures and of other processes."""
    key, value = LITTLE_REHEARSAL.split("=")
    os.environ[variable := f"NEXTWATCH_{key.replace('.', '__').upper()}"] = value
    if item.get_closest_marker("quality") or item.path.is_relative_to(TESTS / "models"):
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


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
