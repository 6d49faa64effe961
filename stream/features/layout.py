"""The two kinds of sample, and where each feature lies in them."""

from typing import Any

import numpy as np

from nextwatch.core.errors import ConfigError
from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows, blank_rows
from nextwatch.core.state import FeatureAxis, record
from nextwatch.stream.features.counters import PRIOR_WATCHES
from nextwatch.stream.features.featurise import Places
from nextwatch.stream.features.offsets import spans
from nextwatch.stream.features.outcomes import action_numbers
from nextwatch.stream.features.ranker_features import RANKER_NUMBERS, TOWER_SCORES
from nextwatch.stream.features.tower_features import TOWER_LISTS, TOWER_NUMBERS
from nextwatch.stream.schema import DURATION, Schema

COLUMNS = ("history", "weight", "emphasis", "late", "earlier_seconds", "earlier_emphasis")  # of the samples file

_READ_BY_NAME = ("previous_impressions", "likely_watches")
_PRIORS_FROM = (
    *("all_factors", "scene_watch_rate", "scene_dwell", "item_watch_lift", "item_dwell_lift"),
    *("duration_scene_watch_lift", "duration_scene_dwell_lift", "item_factor_watches"),
)

# The features that this code computes. Snapshots record them, so that later code can fit a stored model to its own.
Computed = dict[str, Any]
COMPUTED: Computed = {"ranker_numbers": RANKER_NUMBERS, "tower_numbers": TOWER_NUMBERS, "tower_lists": TOWER_LISTS}

IMPRESSION_SAMPLE = record(
    number=np.int64,  # rises in order of arrival; a correction has the number of the sample it corrects
    event=np.int64,  # the impression's place in the whole stream
    user=np.int64,
    ts=np.int64,
    at=np.int64,  # the stream's clock when it was released
    seconds=np.float32,  # the outcome so far
    emphasis=np.float32,  # scene weight x action weight x damping
    acted=np.uint32,  # a bit for each of `Layout.actions` that the user took
    earlier_seconds=np.float32,  # the outcome that a correction replaces; zeros in any other row
    earlier_acted=np.uint32,
    earlier_emphasis=np.float32,
    weight=np.float32,  # 0 for a sample that is only for calibration
    audit=np.float32,  # its weight in the calibration
    damping=np.float32,  # below 1 for an abnormally active user
    traffic=(np.float64, 3),  # the stream's totals so far; see stream/join/pending.py
    position=np.uint8,  # a bucket of its place on the page; 0 if unknown
    watched=np.bool_,
    earlier_watched=np.bool_,
    late=np.bool_,
    early=np.bool_,  # its video may still be playing, so the ranker waits; see stream/join/delayed.py
    delayed=np.bool_,  # it stands for its early rows, once the wait is over
    unheard=np.bool_,  # its watch may have been lost in an outage
    busy=np.bool_,  # For these three, see stream/join/output.py.
    thinned=np.bool_,
    thinning=np.float32,
    forget=np.bool_,  # not a sample, but a notice that this user is to be forgotten
)
WATCH_SAMPLE = record(
    event=np.int64,  # the watch's place in the whole stream
    ts=np.int64,
    at=np.int64,
    user=np.int64,
    chosen=np.int64,  # when its impression was shown, or else `ts`
    busy=np.bool_,  # see stream/join/output.py
    repeat=np.bool_,  # an action has changed the weight of a watch that had its sample before
    forget=np.bool_,  # not a sample, but a notice that this user is to be forgotten
    item_age=np.float32,  # seconds since the item was published, or else first seen
    emphasis=np.float32,  # in a repeat, the change, which may be negative
    popularity=np.float32,  # the item's probability of being watched next, just before this watch
    negative_popularity=np.float32,
    catalogue=np.float32,  # the number of items that the negative was drawn from
)


def _labels(part: str, features: dict[str, tuple[int, int]]) -> list[tuple[str, str, int]]:
    return [(part, name, slot) for name, (start, stop) in features.items() for slot in range(stop - start)]


def _axes(keys: list[tuple[str, str, int]], values: list[str]) -> dict[str, FeatureAxis]:
    return {"keys": FeatureAxis(keys), "values": FeatureAxis(values, np.nan)}


class Layout:
    """The columns of a batch of samples, which is `Rows` of keys int64[n, keys] and values float32[n, values].

    An impression sample trains the ranker, and a watch sample the towers:

        impression keys:    item | profile and context | history
        watch keys:         item | profile and context | history | TOWER_LISTS | a uniform negative item
        impression values:  the numbers of the item, the user and the context | RANKER_NUMBERS | those of each action
        watch values:       the numbers of the user and the context | TOWER_NUMBERS

    An item is its id, its categories, and a bucket for each of its numbers. A layout for other `computed` features
    than the present ones only labels the arrays of a stored model: kernels cannot fill it.
    """

    def __init__(self, schema: Schema, history: int, computed: Computed) -> None:
        offsets, lists = schema.offsets, computed["tower_lists"]
        item = {"item_id": 1} | {a.name: a.width for a in schema.spans if a.owner == "item"}
        item |= {a.name: 1 for a in schema.numbers if a.owner == "item"}
        profile = sum(item.values())
        history_start = profile + offsets.query_keys - offsets.user_keys
        lists_start = history_start + history
        self.places = Places(offsets, profile, history_start, lists_start, lists_start + sum(lists.values()))
        self.item = spans(item)
        self.profile = spans({a.name: a.width for a in schema.spans if a.owner != "item"}, profile)
        self.history = (history_start, lists_start)
        self.lists = spans(lists, lists_start)
        self.actions, given = schema.actions, [a.name for a in schema.numbers]
        self.impression_values = given + [
            # A stored model may have a feature of its own whose name a later release came to compute.
            f"{name}.computed" if name in schema.kinds else name
            for name in computed["ranker_numbers"] + action_numbers(self.actions)
        ]
        self.tower_scores = len(given) + np.array([RANKER_NUMBERS.index(name) for name in TOWER_SCORES])
        self._priors_from = len(given) + np.array([RANKER_NUMBERS.index(name) for name in _PRIORS_FROM])
        self.watch_values = [a.name for a in schema.numbers if a.owner != "item"] + computed["tower_numbers"]
        self.impression_keys = _labels("", self.item | self.profile | {"history": self.history})
        self.watch_keys = self.impression_keys + _labels("", self.lists) + _labels("negative", self.item)
        acted = {"head": FeatureAxis(self.actions, bits=("acted", "earlier_acted"))}
        self.impression_axes = _axes(self.impression_keys, self.impression_values) | acted
        self.watch_axes = _axes(self.watch_keys, self.watch_values)
        if taken := {*COLUMNS, *_READ_BY_NAME, *computed["tower_numbers"], *lists} & schema.kinds.keys():
            raise ConfigError(f"features.{min(taken)}: nextwatch computes a feature of that name; rename it with --map")

    def durations(self, values: Array) -> Array:
        """Of the impressions' videos, or NaN."""
        return values[:, DURATION]

    def priors(self, values: Array) -> Array:
        """[impressions, 2]: what the counters expect, as logs. These are a watch's lift, and the seconds that it lasts.

        An item that has had few watches is taken to be like others of its duration.
        """
        lift, rate, dwell, item_watch, item_dwell, like_watch, like_dwell, watches = values[:, self._priors_from].T
        unknown = PRIOR_WATCHES / (watches + PRIOR_WATCHES)
        typical = dwell / rate * (item_dwell / item_watch + unknown * (like_dwell / like_watch - 1))
        priors: Array = np.nan_to_num(np.column_stack([np.log(lift), np.sqrt(typical.clip(min=0))]))
        return priors

    def blank_impressions(self, size: int) -> Rows:
        return blank_rows(size, IMPRESSION_SAMPLE, self.places.lists, len(self.impression_values))

    def blank_watches(self, size: int) -> Rows:
        return blank_rows(size, WATCH_SAMPLE, self.places.negative + self.places.profile, len(self.watch_values))
