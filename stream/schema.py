"""The event schema: its fields, and where each lies once events are arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nextwatch.core.errors import ConfigError
from nextwatch.core.hashing import key_of
from nextwatch.core.rows import Rows, blank_rows
from nextwatch.core.state import FeatureAxis, record
from nextwatch.stream.settings import StreamSettings

TYPES = ("impression", "watch", "action", "search", "item", "user")
IMPRESSION, WATCH, ACTION, SEARCH, ITEM, USER = range(6)
TICK, DRAIN = 6, 7  # Internal. TICK advances an idle stream by `ts`, and DRAIN closes every open window.

# What becomes of an event.
FATES = ("accepted", "duplicate", "filtered", "too_late", "rejected")
ACCEPTED, DUPLICATE, FILTERED, TOO_LATE, REJECTED = range(5)

UNSET, NO, YES = range(3)  # a flag that an event may leave out
DELETED, LISTED = 3, 4  # as `available`: a catalogue topic's tombstone, and its other messages, which undo only that

WIDTHS = {"category": 1, "number": 1, "list": 8, "text": 64, "vector": 64}  # slots, for each kind of attribute
QUERY_WIDTH = 12

EVENT = record(
    ts=np.int64,
    user=np.int64,
    item=np.int64,
    request=np.int64,
    merge_from=np.int64,  # a user whose history moves
    merge_into=np.int64,  # and to whom: the event's user, but see shuffle.py
    published=np.int64,  # 0 where absent
    actions=np.int64,  # a key of the list of actions, only to tell events apart
    now=np.int64,  # the stream's clock once this event has arrived
    watermark=np.int64,  # see clock.py
    seconds=np.float32,  # NaN where absent
    action_weight=np.float32,  # the largest weight among its actions; -1 where none has one
    scene_weight=np.float32,  # the weight of its scene
    incumbent_score=np.float32,  # NaN where absent
    acted=np.uint32,  # a bit for each of `Schema.actions` that it reports
    hides=np.bool_,  # it reports an action of `serving.hide_after`
    position=np.uint8,  # a bucket of its place on the page; 0 where absent
    kind=np.uint8,
    fate=np.uint8,
    watched=np.uint8,
    available=np.uint8,
    forget=np.uint8,
    catalogue=np.bool_,
    steady=np.bool_,  # no jump of the clock awaits agreement
)


@dataclass(frozen=True)
class Attribute:
    """A field that describes its owner, which is the item, the user or the context, and that the models get."""

    name: str
    kind: str
    owner: str
    slots: int | None = None  # if not those of its kind

    @property
    def width(self) -> int:
        return WIDTHS[self.kind] if self.slots is None else self.slots


# Kernels rely on this order: each owner's built-in attributes come first.
BUILT_IN = (
    Attribute("channel", "category", "item"),
    Attribute("language", "category", "item"),
    Attribute("tags", "list", "item"),
    Attribute("duration_seconds", "number", "item"),
    Attribute("user_language", "category", "user"),
    Attribute("geo", "category", "user"),
    Attribute("gender", "category", "user"),
    Attribute("device", "category", "user"),
    Attribute("age", "number", "user"),
    Attribute("scene", "category", "context"),
)
CHANNEL, LANGUAGE, FIRST_TAG = range(3)
DURATION = 0
OWNERS = ("item", "user", "context")

CORE_FIELDS = {
    "type": "category",
    "ts": "time",
    "user_id": "category",
    "item_id": "category",
    "request_id": "category",
    "merge_from": "category",
    "watched": "flag",
    "watch_seconds": "number",
    "action": "category",
    "actions": "list",
    "query": "text",
    "available": "flag",
    "forget": "flag",
    "published_at": "time",
}
# A log may mean something else by these names. So an unreadable value counts as absent, and a feature may have one.
OPTIONAL_FIELDS = {"position": "number", "incumbent_score": "number"}


class Offsets(NamedTuple):
    """Where each part of an event begins. Its keys are the item's, user's, context's and query's; values likewise."""

    user_keys: int
    context_keys: int
    query_keys: int
    user_values: int
    context_values: int
    values: int


class Schema:
    """The fields of an event: the built-in ones, and those that `[features]` adds.

    A batch of events is `Rows`: heads EVENT[n], keys int64[n, slots + QUERY_WIDTH] and values float32[n, numbers].
    Every attribute but a number takes slots of the keys. `spans` gives each attribute's slots, and `first_slots`
    gives for each slot the first slot of its attribute, whose key is 0 if the attribute is absent.
    """

    def __init__(self, settings: StreamSettings) -> None:
        self.kinds = CORE_FIELDS | {attribute.name: attribute.kind for attribute in BUILT_IN}
        if taken := self.kinds.keys() & settings.features.keys():
            raise ConfigError(f"features.{min(taken)}: that name belongs to a built-in field")
        own = [Attribute(name, feature.kind, feature.owner) for name, feature in sorted(settings.features.items())]
        if "title" not in settings.features:  # A feature may have that name, and then takes its place.
            own.insert(0, Attribute("title", "text", "item", settings.title_words))
        self.dimensions = {name: feature.dimension for name, feature in settings.features.items() if feature.dimension}
        self.kinds |= OPTIONAL_FIELDS | {attribute.name: attribute.kind for attribute in own}
        self.optional, self.actions = OPTIONAL_FIELDS.keys() - settings.features.keys(), settings.actions
        self.attributes = sorted([*BUILT_IN, *own], key=lambda attribute: OWNERS.index(attribute.owner))
        self.numbers = [attribute for attribute in self.attributes if attribute.kind == "number"]
        slots = [a for a in self.attributes if a.kind != "number" for _ in range(a.width)]
        self.spans = {a: (slots.index(a), slots.index(a) + a.width) for a in slots}
        self.first_slots = np.array([slots.index(a) for a in slots])
        self.number_salts = np.array([key_of(attribute.name) for attribute in self.numbers])

        def start(owner: str, attributes: list[Attribute]) -> int:
            return sum(OWNERS.index(a.owner) < OWNERS.index(owner) for a in attributes)

        self.offsets = Offsets(
            *(start("user", slots), start("context", slots), len(slots)),
            *(start("user", self.numbers), start("context", self.numbers), len(self.numbers)),
        )

    def axes(self, owner: str, tokens: str, numbers: str, start: int = 0) -> dict[str, FeatureAxis]:
        """The feature axes of two stored arrays: `tokens`, an owner's keys from slot `start` on, and its `numbers`."""
        slots = [(a.name, slot) for a in self.spans if a.owner == owner for slot in range(a.width)]
        names = [a.name for a in self.numbers if a.owner == owner]
        return {tokens: FeatureAxis(slots[start:]), numbers: FeatureAxis(names, np.nan)}

    def blank_events(self, size: int) -> Rows:
        return blank_rows(size, EVENT, self.offsets.query_keys + QUERY_WIDTH, self.offsets.values)
