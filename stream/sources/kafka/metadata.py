"""Refreshes the topics' partitions and their offsets in the background, so that reading is never held up.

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
from nextwatch.stream.sources.kafka.client import WAIT_MS, Brokers, Unavailable
from nextwatch.stream.sources.kafka.login import TIMEOUT

REFRESH_INTERVAL = 0.5  # seconds
MOMENT = 0.1  # seconds that the caller waits for a refresh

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


class Metadata(NamedTuple):
    """What one refresh has found out about the topics and their partitions."""

    topics: dict[str, Topic]
    starts: Offsets | None  # the log start offsets, if they were asked for
    stable: Offsets  # the last stable offsets: where the first open transaction begins, or else the end
    ends: Offsets  # the high watermarks


NO_METADATA = Metadata({}, None, {}, {})


class Cluster:
    """Owns the two Kafka clients, and refreshes `Metadata` on a thread.

    `consumer` fetches records. `control` asks for metadata and commits offsets. Both exist after the first refresh.
    `outage` says why the brokers cannot be used, while that is so.
    """

    def __init__(self, settings: KafkaSettings, topics: Collection[str]) -> None:
        self.brokers, self._group, self._topics = Brokers(settings), settings.group, topics
        self.consumer: Any = None
        self.control: Any = None
        self.outage: str | None = None
        self._pending: Future[Metadata] | None = None
        self._connections: set[Any] = set()
        self._ended_at, self._answered_at, self._failing = -math.inf, time.monotonic(), False

    @property
    def is_stale(self) -> bool:
        """Whether the last metadata is too old to show that no more records have come."""
        return self._failing or (self._pending is not None and time.monotonic() - self._answered_at > WAIT_MS / 1000)

    def poll(self, with_starts: bool) -> Metadata | None:
        """Starts a refresh when one is due. Returns each result once, when it is ready, and otherwise None."""
        if self._pending is None and time.monotonic() - self._ended_at >= REFRESH_INTERVAL:
            self._pending = Future()
            self._reset_timeout()
            threading.Thread(target=self._run, args=(self._pending, with_starts), name="refresh", daemon=True).start()
            wait([self._pending], MOMENT)
        if self._pending and self._pending.done():
            done, self._pending, self._ended_at, self._failing = self._pending, None, time.monotonic(), True
            try:
                metadata = done.result()
            except Unavailable as error:
                self.outage = str(error)
            except kafka.errors.KafkaError as error:
                self.raise_if_lasting(error)
            else:
                self.outage, self._failing = None, False
                return metadata
        if (self._pending or self._failing) and time.monotonic() - self._answered_at > TIMEOUT:
            self.outage = self.outage or f"no answer from {self.brokers.name}"
        return None

    def raise_if_lasting(self, error: Exception) -> None:
        if not getattr(error, "retriable", False):
            raise NextwatchError(f"{self.brokers.name}: {error}") from None

    def close(self) -> None:
        def close_clients(_: object = None) -> None:
            for client in filter(None, (self.consumer, self.control)):
                client.close(autocommit=False, timeout_ms=WAIT_MS)

        if self._pending:
            self._pending.add_done_callback(close_clients)
        else:
            close_clients()

    def _reset_timeout(self) -> None:
        """After a failure only a whole refresh resets it, or a partition without a leader would never be reported."""
        if not self._failing:
            self._answered_at = time.monotonic()

    def _run(self, result: Future[Metadata], with_starts: bool) -> None:
        try:
            self._connect()
            try:
                metadata = self._refresh(with_starts)
            except Exception as error:  # A login may fail with the errors of its mechanism's own library.
                self.brokers.check()
                if isinstance(error, kafka.errors.SaslAuthenticationFailedError):  # The check has just logged in.
                    raise kafka.errors.KafkaConnectionError() from None
                raise
            result.set_result(metadata)
        except Exception as error:
            result.set_exception(error)

    def _connect(self) -> None:
        self.control = self.control or self.brokers.connect(KafkaConsumer, _OPTIONS | {"group_id": self._group})
        self._reset_timeout()
        self.consumer = self.consumer or in_whole_fetches(self.brokers.connect(KafkaConsumer, _OPTIONS))
        self._reset_timeout()
        # The consumer would silently retry for ever if it lost a connection after the credentials had gone bad.
        connections = {one for one in list(self.consumer._manager._conns.values()) if one.connected}
        if self._connections - connections:
            self.brokers.check()
        self._connections = connections

    def _refresh(self, with_starts: bool) -> Metadata:
        topics = _describe(self.control, self._topics)
        partitions = [partition for topic in topics.values() for partition in topic.partitions]
        starts = self._offsets(partitions, OffsetSpec.EARLIEST) if with_starts else None
        # In this order, the stable offset is the lower one only if a transaction is open.
        ends = self._offsets(partitions, OffsetSpec.LATEST)
        stable = self._offsets(partitions, OffsetSpec.LATEST, "read_committed")
        return Metadata(topics, starts, stable, {p: max(ends[p], stable[p]) for p in partitions})

    def _offsets(self, partitions: list[TopicPartition], which: Any, isolation: str = "read_uncommitted") -> Offsets:
        self._reset_timeout()
        fetcher = Fetcher(self.control._client, self.control._subscription, isolation_level=isolation)
        found = fetcher.offsets_by_times(dict.fromkeys(partitions, which), 1000 * TIMEOUT)
        if None in found.values():
            raise kafka.errors.LeaderNotAvailableError()
        return {partition: answer.offset for partition, answer in found.items()}


def _describe(consumer: Any, topics: Collection[str]) -> dict[str, Topic]:
    """This uses kafka-python's internals, as its public calls can wait for ever, and hide a topic's id."""
    cluster, manager = consumer._cluster, consumer._manager
    for topic in topics:
        try:
            cluster.add_topic(topic)
        except ValueError as error:
            raise ConfigError(str(error)) from None
    for _ in range(2):  # The first answer may be to a request that was under way.
        consumer._net.run(manager.wait_for, manager.call_soon(cluster.refresh_metadata), 1000 * TIMEOUT)
        if all(map(cluster.partitions_for_topic, topics)):
            break

    def describe(topic: str) -> Topic:
        identity, numbers = cluster.topic_id(topic), sorted(cluster.partitions_for_topic(topic) or ())
        partitions = [TopicPartition(topic, number) for number in numbers]
        return Topic(identity and str(identity), partitions, topic in cluster.unauthorized_topics)

    return {topic: describe(topic) for topic in topics}
