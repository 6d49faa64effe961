"""Sends logs to a topic, as JSON in the public schema, keyed by user."""

import logging
import time
from collections import Counter
from collections.abc import Iterable

import kafka.errors
import polars as pl
from kafka import KafkaProducer

from nextwatch.core.errors import NextwatchError
from nextwatch.core.settings import SECOND
from nextwatch.stream.normalise.serialise import as_json
from nextwatch.stream.schema import ACCEPTED, FILTERED, REJECTED
from nextwatch.stream.screening.dead_letters import dead_letters
from nextwatch.stream.settings import KafkaSettings
from nextwatch.stream.sources.kafka.client import Brokers, Unavailable

_OPTIONS = {"compression_type": "lz4", "linger_ms": 20}

log = logging.getLogger(__name__)


def produce(frames: Iterable[pl.DataFrame], settings: KafkaSettings, topic: str, speed: float | None) -> dict[str, int]:
    """`speed` is stream seconds to a real second; None is as fast as it goes. Returns what became of the events."""
    counts: Counter[str] = Counter(events_read=0, sent=0, filtered=0, rejected=0)
    failures: list[Exception] = []
    origin: tuple[float, float] | None = None
    try:
        with Brokers(settings).connect(KafkaProducer, _OPTIONS) as producer:
            for frame in frames:
                good, rejected = frame.filter(_fate=ACCEPTED), frame.filter(_fate=REJECTED)
                filtered = int((frame["_fate"] == FILTERED).sum())
                counts.update(events_read=len(frame), sent=len(good), filtered=filtered, rejected=len(rejected))
                for letter in dead_letters(rejected[:5]).iter_rows(named=True):
                    log.warning("%(source)s:%(position)d is not sent: %(reason)s", letter)
                for key, message, ts in _messages(good):
                    if speed and ts is not None:
                        origin = origin or (time.monotonic(), ts / SECOND)
                        time.sleep(max(origin[0] + (ts / SECOND - origin[1]) / speed - time.monotonic(), 0))
                    producer.send(topic, message, key).add_errback(failures.append)
                producer.flush()  # The producer's own buffer has no bound.
                if failures:
                    raise failures[0]
    except (Unavailable, kafka.errors.KafkaError) as error:
        raise NextwatchError(f"cannot produce to {topic!r} at {', '.join(settings.brokers)}: {error}") from None
    return dict(counts)


def _messages(events: pl.DataFrame) -> Iterable[tuple[bytes, bytes, int | None]]:
    owner = pl.coalesce(name for name in ("user_id", "item_id") if name in events.columns)
    return events.select(key=owner.cast(pl.Binary), message=as_json(events).cast(pl.Binary), ts="ts").iter_rows()
