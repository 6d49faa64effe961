"""Sends logs to a topic, as JSON in the public schema, keyed by user."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import kafka.errors
import polars as pl
from kafka import KafkaProducer

from nextwatch.core.errors import NextwatchError
from nextwatch.core.settings import SECOND
from nextwatch.core.threads import pipelined
from nextwatch.stream.normalise.serialise import as_json
from nextwatch.stream.schema import ACCEPTED, FILTERED, REJECTED
from nextwatch.stream.screening.dead_letters import dead_letters
from nextwatch.stream.settings import KafkaSettings
from nextwatch.stream.sources.kafka.client import Brokers, Unavailable
from nextwatch.stream.sources.kafka.sending import send_all

_OPTIONS = {"compression_type": "lz4", "batch_size": 2**18}

log = logging.getLogger(__name__)


def produce(frames: Iterable[pl.DataFrame], settings: KafkaSettings, topic: str, speed: float | None) -> dict[str, int]:
    """`speed` is stream seconds to a real second; None is as fast as it goes. Returns what became of the events."""
    counts: Counter[str] = Counter(events_read=0, sent=0, filtered=0, rejected=0)

    def as_messages(frame: pl.DataFrame) -> pl.DataFrame:
        good, rejected = frame.filter(_fate=ACCEPTED), frame.filter(_fate=REJECTED)
        filtered = int((frame["_fate"] == FILTERED).sum())
        counts.update(events_read=len(frame), sent=len(good), filtered=filtered, rejected=len(rejected))
        for letter in dead_letters(rejected[:5]).iter_rows(named=True):
            log.warning("%(source)s:%(position)d is not sent: %(reason)s", letter)
        owner = pl.coalesce(name for name in ("user_id", "item_id") if name in good.columns)
        return good.select(key=owner, value=as_json(good), ts="ts") if len(good) else good

    try:
        with Brokers(settings).connect(KafkaProducer, _OPTIONS) as producer:
            messages = filter(len, pipelined(as_messages, frames))
            for part in _paced(messages, speed) if speed else messages:
                send_all(producer, topic, part["key"], part["value"])
    except (Unavailable, kafka.errors.KafkaError) as error:
        raise NextwatchError(f"cannot produce to {topic!r} at {', '.join(settings.brokers)}: {error}") from None
    return dict(counts)


def _paced(frames: Iterable[pl.DataFrame], speed: float) -> Iterator[pl.DataFrame]:
    """The rows, each once its time has come. They are in order of time, and those that have none come first."""
    origin = None
    for frame in frames:
        if start := frame["ts"].null_count():
            yield frame[:start]
        while start < len(frame):
            began, first = origin = origin or (time.monotonic(), frame["ts"][start])
            time.sleep(max(began + (frame["ts"][start] - first) / SECOND / speed - time.monotonic(), 0))
            now = first + (time.monotonic() - began) * speed * SECOND
            stop = start + max(int((frame["ts"][start:] <= now).sum()), 1)
            yield frame[start:stop]
            start = stop
