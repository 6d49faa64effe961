"""Where each feature lies in a sample, and the heads of the two kinds of sample.

Keys of an impression: item | profile and context | history.
Keys of a watch: the same | traces | a negative item, drawn uniformly from the catalogue.
An item is its id, its categories, and a bucket for each of its numbers.
"""

from typing import NamedTuple

import numpy as np

from nextwatch.core.errors import ConfigError
from nextwatch.core.rows import Rows, blank_rows
from nextwatch.core.state import record
from nextwatch.stream.schema import Offsets, Schema

Spans = dict[str, tuple[int, int]]

RECENT_SHOWN, RECENT_TOPICS, RECENT_SEARCHES = 16, 8, 16
TRACES = {
    "recently_shown": RECENT_SHOWN,
    "watched_topics": RECENT_TOPICS,
    "watched_channels": RECENT_TOPICS,
    "search_tokens": RECENT_SEARCHES,
    "last_scene": 1,
}
COLUMNS = ("history", "weight", "emphasis", "late", "earlier_seconds", "earlier_emphasis")  # of the samples file
LENGTHS = ("known_watches", "known_impressions")

RECENCY = ("seconds_since_watch", "seconds_since_impression")
PAIR = (
    "previous_impressions",
    "seconds_since_channel_watch",
    "seconds_since_item_impression",
    "days_since_upload",
    "same_language",
    "scene_watch_rate",
    "scene_dwell",
    "hour_of_day",
    "likely_watches",
    "likely_dwell_per_watch",
    "last_dwell",
    "unwatched_run",
)
USER_GROUPS = ("user", "user_scene", "user_topic", "user_channel", "user_session", "user_day", "user_duration")
USER_STATS = ("impressions", "watch_lift", "dwell_lift", "watches", "dwell_per_watch", "completion")
COUNTERS = ("item", "item_scene", "channel", "topic", "duration_scene")
COUNTER_STATS = ("impressions", "watch_lift", "dwell_lift")

IMPRESSION_SAMPLE = record(
    number=np.int64,  # rises in order of arrival; a correction has the number of the sample it corrects
    event=np.int64,  # the impression's place in the whole stream
    user=np.int64,
    ts=np.int64,
    at=np.int64,  # the stream's clock when it was released
    seconds=np.float32,  # the outcome so far
    emphasis=np.float32,
    earlier_seconds=np.float32,  # the outcome that a correction replaces; zeros in any other row
    earlier_emphasis=np.float32,
    weight=np.float32,  # 0 for a sample that is only for calibration
    audit=np.float32,
    damping=np.float32,
    traffic=(np.float64, 3),  # all impressions, watches and seconds of the stream so far, sampled or not
    watched=np.bool_,
    earlier_watched=np.bool_,
    late=np.bool_,
    unheard=np.bool_,  # its watch may have been lost in an outage
    forget=np.bool_,  # no impression, but the word that this user is to be forgotten
)
WATCH_SAMPLE = record(
    ts=np.int64,
    at=np.int64,
    user=np.int64,
    chosen=np.int64,  # when its impression was shown, or else `ts`
    repeat=np.bool_,  # an action has changed the weight of a watch that had its sample before
    forget=np.bool_,  # no watch, but the word that this user is to be forgotten
    item_age=np.float32,  # seconds since the item was published, or else first seen
    emphasis=np.float32,  # in a repeat, the change, which may be negative
    popularity=np.float32,  # the item's chance just before this watch
    negative_popularity=np.float32,
    catalogue=np.float32,  # the number of items that the negative was drawn from
)


class Places(NamedTuple):
    """The layout, as kernels need it."""

    event: Offsets
    profile: int
    history: int
    traces: int
    negative: int


def _spans(start: int, widths: dict[str, int]) -> Spans:
    ends = start + np.cumsum(list(widths.values()))
    return {name: (int(end) - width, int(end)) for (name, width), end in zip(widths.items(), ends, strict=True)}


def _labels(part: str, spans: Spans) -> list[tuple[str, str, int]]:
    return [(part, name, slot) for name, (start, stop) in spans.items() for slot in range(stop - start)]


class Layout:
    def __init__(self, schema: Schema, history: int) -> None:
        offsets = schema.offsets
        item = {"item_id": 1} | {a.name: a.width for a in schema.spans if a.owner == "item"}
        item |= {a.name: 1 for a in schema.numbers if a.owner == "item"}
        profile = sum(item.values())
        history_start = profile + offsets.query_keys - offsets.user_keys
        traces = history_start + history
        self.places = Places(offsets, profile, history_start, traces, traces + sum(TRACES.values()))
        self.item = _spans(0, item)
        self.profile = _spans(profile, {a.name: a.width for a in schema.spans if a.owner != "item"})
        self.history = (history_start, traces)
        self.traces = _spans(traces, TRACES)
        self.impression_values = [a.name for a in schema.numbers] + [*RECENCY, *PAIR]
        self.impression_values += [f"{group}_{stat}" for group in USER_GROUPS for stat in USER_STATS]
        self.impression_values += [f"{counter}_{stat}" for counter in COUNTERS for stat in COUNTER_STATS]
        self.watch_values = [a.name for a in schema.numbers if a.owner != "item"] + [*RECENCY, *LENGTHS]
        self.impression_keys = _labels("", self.item | self.profile | {"history": self.history})
        self.watch_keys = self.impression_keys + _labels("", self.traces) + _labels("negative", self.item)
        computed = {*COLUMNS, *TRACES, *LENGTHS, *self.impression_values[len(schema.numbers) :]}
        if taken := computed & schema.kinds.keys():
            raise ConfigError(f"features.{min(taken)}: nextwatch computes a feature of that name; rename it with --map")

    def blank_impressions(self, size: int) -> Rows:
        return blank_rows(size, IMPRESSION_SAMPLE, self.places.traces, len(self.impression_values))

    def blank_watches(self, size: int) -> Rows:
        return blank_rows(size, WATCH_SAMPLE, self.places.negative + self.places.profile, len(self.watch_values))
