import gc
import os
import uuid

import pytest

from harness.broker import Unavailable, new_broker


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
