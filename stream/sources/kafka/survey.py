"""Asks the brokers which partitions there are and where they end, without holding up the caller.

It has a client of its own, because a broker enforces a quota by muting the connection that fetches.
"""

import math
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import kafka.errors
from kafka import KafkaConsumer, TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.protocol.consumer import OffsetSpec

from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.stream.settings import KafkaSettings
from nextwatch.stream.sources.kafka.batches import in_whole_fetches
from nextwatch.stream.sources.kafka.client import WAIT_MS, Absent, Brokers
from nextwatch.stream.sources.kafka.login import PATIENCE

EVERY = 0.5  # seconds between surveys
MOMENT = 0.1  # seconds that the caller waits for one

Offsets = dict[TopicPartition, int]

_OPTIONS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",
    "isolation_level": "read_committed",
    "fetch_max_wait_ms": 100,
    "reconnect_backoff_max_ms": 2000,
}


class Topic(NamedTuple):
    id: str | None
    partitions: list[TopicPartition]  # none if it does not exist, or is forbidden
    forbidden: bool


class Survey(NamedTuple):
    topics: dict[str, Topic]
    starts: Offsets | None  # only if they were asked for
    stable: Offsets  # the last stable offsets: where the first open transaction begins, or else the end
    ends: Offsets


class Surveyor:
    """`reader` is the consumer to fetch with, and `asker` the one that surveys. Both exist after the first survey."""

    def __init__(self, settings: KafkaSettings, topics: Collection[str]) -> None:
        self.brokers, self._group, self._topics = Brokers(settings), settings.group, topics
        self.reader: Any = None
        self.asker: Any = None
        self.absence: str | None = None
        self._pending: Future[Survey] | None = None
        self._connections: set[Any] = set()
        self._ended, self._heard, self._failing = -math.inf, time.monotonic(), False

    @property
    def overdue(self) -> bool:
        """The last survey is too old to say that nothing more has come."""
        return self._failing or (self._pending is not None and time.monotonic() - self._heard > WAIT_MS / 1000)

    def news(self, with_starts: bool) -> Survey | None:
        """Begins a survey when one is due. Returns each once, when it is done."""
        if self._pending is None and time.monotonic() - self._ended >= EVERY:
            self._pending = Future()
            self._restart_patience()
            threading.Thread(target=self._run, args=(self._pending, with_starts), name="survey", daemon=True).start()
            wait([self._pending], MOMENT)
        if self._pending and self._pending.done():
            done, self._pending, self._ended, self._failing = self._pending, None, time.monotonic(), True
            try:
                survey = done.result()
            except Absent as absence:
                self.absence = str(absence)
            except kafka.errors.KafkaError as error:
                self.raise_if_lasting(error)
            else:
                self.absence, self._failing = None, False
                return survey
        if (self._pending or self._failing) and time.monotonic() - self._heard > PATIENCE:
            self.absence = self.absence or f"no answer from {self.brokers.name}"
        return None

    def raise_if_lasting(self, error: Exception) -> None:
        if not getattr(error, "retriable", False):
            raise NextwatchError(f"{self.brokers.name}: {error}") from None

    def close(self) -> None:
        def close_clients(_: object = None) -> None:
            for client in filter(None, (self.reader, self.asker)):
                client.close(autocommit=False, timeout_ms=WAIT_MS)

        if self._pending:
            self._pending.add_done_callback(close_clients)
        else:
            close_clients()

    def _restart_patience(self) -> None:
        """After a failure only a whole survey counts, or one partition without a leader would never be reported."""
        if not self._failing:
            self._heard = time.monotonic()

    def _run(self, result: Future[Survey], with_starts: bool) -> None:
        try:
            self._connect()
            try:
                survey = self._survey(with_starts)
            except Exception as error:  # A login may fail with the errors of its mechanism's own library.
                self.brokers.check()
                if isinstance(error, kafka.errors.SaslAuthenticationFailedError):  # The check has just logged in.
                    raise kafka.errors.KafkaConnectionError() from None
                raise
            result.set_result(survey)
        except Exception as error:
            result.set_exception(error)

    def _connect(self) -> None:
        self.asker = self.asker or self.brokers.connect(KafkaConsumer, _OPTIONS | {"group_id": self._group})
        self._restart_patience()
        self.reader = self.reader or in_whole_fetches(self.brokers.connect(KafkaConsumer, _OPTIONS))
        self._restart_patience()
        # The reader would knock in silence for ever if it lost a connection after the credentials had gone bad.
        connections = {connection for connection in list(self.reader._manager._conns.values()) if connection.connected}
        if self._connections - connections:
            self.brokers.check()
        self._connections = connections

    def _survey(self, with_starts: bool) -> Survey:
        topics = _describe(self.asker, self._topics)
        partitions = [partition for topic in topics.values() for partition in topic.partitions]
        starts = self._offsets(partitions, OffsetSpec.EARLIEST) if with_starts else None
        # In this order, the stable offset is the lower one only if a transaction is open.
        ends = self._offsets(partitions, OffsetSpec.LATEST)
        stable = self._offsets(partitions, OffsetSpec.LATEST, "read_committed")
        return Survey(topics, starts, stable, {p: max(ends[p], stable[p]) for p in partitions})

    def _offsets(self, partitions: list[TopicPartition], which: Any, isolation: str = "read_uncommitted") -> Offsets:
        self._restart_patience()
        fetcher = Fetcher(self.asker._client, self.asker._subscription, isolation_level=isolation)
        found = fetcher.offsets_by_times(dict.fromkeys(partitions, which), 1000 * PATIENCE)
        if None in found.values():
            raise kafka.errors.LeaderNotAvailableError()
        return {partition: answer.offset for partition, answer in found.items()}


def _describe(consumer: Any, topics: Collection[str]) -> dict[str, Topic]:
    """This uses kafka-python's insides: its public calls can wait for ever, and hide a topic's id."""
    cluster, manager = consumer._cluster, consumer._manager
    for topic in topics:
        try:
            cluster.add_topic(topic)
        except ValueError as error:
            raise ConfigError(str(error)) from None
    for _ in range(2):  # The first answer may be to a request that was under way.
        consumer._net.run(manager.wait_for, manager.call_soon(cluster.refresh_metadata), 1000 * PATIENCE)
        if all(map(cluster.partitions_for_topic, topics)):
            break

    def describe(topic: str) -> Topic:
        identity, numbers = cluster.topic_id(topic), sorted(cluster.partitions_for_topic(topic) or ())
        partitions = [TopicPartition(topic, number) for number in numbers]
        return Topic(identity and str(identity), partitions, topic in cluster.unauthorized_topics)

    return {topic: describe(topic) for topic in topics}
