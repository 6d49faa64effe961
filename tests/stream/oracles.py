"""What each computed feature means, in plain Python. For a stream in time order, with a request id on every event."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

DAY = 86400
PRIOR = 3  # A lift or a rate starts from the baseline, with the weight of so many watches.


def dwell(seconds):
    return math.log(1 + seconds) ** 2


class Item(NamedTuple):
    id: str
    channel: str | None
    topic: str | None  # its first tag
    language: str | None
    duration: float | None
    published: float | None


class Engagement(NamedTuple):
    watches: float
    dwell: float


@dataclass
class Entry:
    """An impression, or a watch."""

    ts: float
    item: Item
    scene: str | None
    expected: Engagement | None = None  # of an impression: what it would yield from an average user
    seconds: float | None = None  # None for an impression that is unwatched so far
    was_shown: bool = True
    closed: bool = False


@dataclass
class User:
    language: str | None = None
    impressions: list = field(default_factory=list)
    watches: list = field(default_factory=list)
    searches: list = field(default_factory=list)  # of times and words


class Counter:
    """Each outcome decays the earlier ones: by half in 60 days, and by one part in 10,000 for each impression."""

    def __init__(self):
        self.at, self.sums = 0, [0.0] * 5

    def add(self, now, impressions, actual, baseline):
        decay = 0.5 ** ((now - self.at) / (60 * DAY)) * (1 - impressions / 10_000)
        new = [impressions, *actual, impressions * baseline.watches, impressions * baseline.dwell]
        self.at, self.sums = now, [old * decay + more for old, more in zip(self.sums, new, strict=True)]

    def average(self, prior):
        (impressions, *actual), imagined = self.sums[:3], PRIOR / prior.watches
        return Engagement(*((a + imagined * p) / (impressions + imagined) for a, p in zip(actual, prior, strict=True)))


def lifts(actual, expected, baseline):
    priors = PRIOR, PRIOR * baseline.dwell / baseline.watches
    return Engagement(*((a + p) / (e + p) for a, e, p in zip(actual, expected, priors, strict=True)))


# The impressions of all users that share a counter. Durations fall into two bands for each doubling.
COUNTERS = {
    "item": lambda item, scene: item.id,
    "item_scene": lambda item, scene: (item.id, scene),
    "channel": lambda item, scene: item.channel,
    "topic": lambda item, scene: item.topic,
    "duration_scene": lambda item, scene: (item.duration and round(2 * math.log2(1 + item.duration)), scene),
}


class Site:
    def __init__(self):
        self.users, self.counters = defaultdict(User), defaultdict(Counter)

    def baseline(self, scene):
        return self.counters["scene", scene].average(self.counters["site"].average(Engagement(0.2, 2.0)))

    def count(self, now, entry, impressions, actual):
        baseline = self.baseline(entry.scene)
        keys = [(name, key(entry.item, entry.scene)) for name, key in COUNTERS.items()]
        for key in [*keys, "site", ("scene", entry.scene)]:
            self.counters[key].add(now, impressions, actual, baseline)


class Moment:
    """What is known as a user is shown an item, or chooses it. The lists are newest first."""

    def __init__(self, site, user, ts, item, scene):
        self.site, self.ts, self.item, self.scene, self.language = site, ts, item, scene, user.language
        self.impressions = [entry for entry in reversed(user.impressions) if entry.ts < ts][:128]
        self.watches = [entry for entry in reversed(user.watches) if entry.ts < ts][:64]
        self.words = [word for at, word in reversed(user.searches) if at < ts]
        self.baseline = site.baseline(scene)

    def since(self, entries):
        return next((self.ts - entry.ts for entry in entries), None)

    def sums(self, counter):
        return self.site.counters[counter, COUNTERS[counter](self.item, self.scene)].sums

    def counter_lifts(self, counter):
        return lifts(self.sums(counter)[1:3], self.sums(counter)[3:], self.baseline)

    @cached_property
    def subsets(self):
        return {group: Statistics(self, belongs) for group, belongs in SUBSETS.items()}

    def likely(self, which):
        return self.baseline[which] * self.counter_lifts("item")[which] * self.subsets["user"].lifts[which]


# Which of a user's entries a subset holds.
SUBSETS = {
    "user": lambda m, entry: True,
    "user_scene": lambda m, entry: entry.scene == m.scene,
    "user_topic": lambda m, entry: m.item.topic and entry.item.topic == m.item.topic,
    "user_channel": lambda m, entry: m.item.channel and entry.item.channel == m.item.channel,
    "user_session": lambda m, entry: m.ts - entry.ts <= 1800,
    "user_day": lambda m, entry: m.ts - entry.ts <= DAY,
    "user_duration": lambda m, entry: (
        m.item.duration and entry.item.duration and 0.5 < entry.item.duration / m.item.duration < 2
    ),
}


class Statistics:
    """Watches are set against impressions only as far back as both are remembered, and only if they had one."""

    def __init__(self, m, belongs):
        start = max(
            [entries[-1].ts for entries, most in ((m.watches, 64), (m.impressions, 128)) if len(entries) == most] + [0]
        )
        self.impressions = [entry for entry in m.impressions if belongs(m, entry) and entry.ts >= start]
        self.watches = [entry for entry in m.watches if belongs(m, entry)]
        self.dwell = sum(dwell(entry.seconds) for entry in self.watches)
        self.whole_dwell = sum(dwell(entry.item.duration or entry.seconds) for entry in self.watches)
        chosen = [entry for entry in self.watches if entry.was_shown and entry.ts >= start]
        expected = [sum(entry.expected[which] for entry in self.impressions) for which in (0, 1)]
        self.lifts = lifts((len(chosen), sum(dwell(entry.seconds) for entry in chosen)), expected, m.baseline)


def unwatched_run(m):
    """The watches to be expected of the impressions since the item that was last watched was last shown."""
    ids = [entry.item.id for entry in m.impressions]
    stop = ids.index(m.watches[0].item.id) if m.watches and m.watches[0].item.id in ids else None
    return sum(entry.expected.watches for entry in m.impressions[:stop])


USER_STATS = {
    "impressions": lambda stats: len(stats.impressions),
    "watches": lambda stats: len(stats.watches),
    "watch_lift": lambda stats: stats.lifts.watches,
    "dwell_lift": lambda stats: stats.lifts.dwell,
    "dwell_per_watch": lambda stats: stats.dwell / len(stats.watches) if stats.watches else None,
    "completion": lambda stats: (stats.dwell + 10) / (stats.whole_dwell + 15),  # It starts at two thirds.
}
COUNTER_STATS = {
    "impressions": lambda m, counter: m.sums(counter)[0],
    "watch_lift": lambda m, counter: m.counter_lifts(counter).watches,
    "dwell_lift": lambda m, counter: m.counter_lifts(counter).dwell,
}
NUMBERS = {
    "seconds_since_watch": lambda m: m.since(m.watches),
    "seconds_since_impression": lambda m: m.since(m.impressions),
    "seconds_since_item_impression": lambda m: m.since(entry for entry in m.impressions if entry.item == m.item),
    "seconds_since_channel_watch": lambda m: m.since(m.subsets["user_channel"].watches),
    "previous_impressions": lambda m: sum(entry.item == m.item for entry in m.impressions),
    "known_watches": lambda m: len(m.watches),
    "known_impressions": lambda m: len(m.impressions),
    "days_since_upload": lambda m: m.item.published and (m.ts - m.item.published) / DAY,
    "same_language": lambda m: m.language and m.item.language and m.language == m.item.language,
    "hour_of_day": lambda m: m.ts % DAY / 3600,
    "scene_watch_rate": lambda m: m.baseline.watches,
    "scene_dwell": lambda m: m.baseline.dwell,
    "likely_watches": lambda m: m.likely(0),
    "likely_dwell_per_watch": lambda m: m.likely(1) / m.likely(0),
    "last_dwell": lambda m: dwell(m.watches[0].seconds) if m.watches else None,
    "unwatched_run": unwatched_run,
    **{f"{g}_{name}": lambda m, g=g, f=f: f(m.subsets[g]) for g in SUBSETS for name, f in USER_STATS.items()},
    **{f"{c}_{name}": lambda m, c=c, f=f: f(m, c) for c in COUNTERS for name, f in COUNTER_STATS.items()},
}
LISTS = {  # A sample holds the start of each.
    "history": lambda m: [entry.item.id for entry in m.watches],
    "recently_shown": lambda m: [entry.item.id for entry in m.impressions],
    "watched_topics": lambda m: [entry.item.topic for entry in m.watches],
    "watched_channels": lambda m: [entry.item.channel for entry in m.watches],
    "search_tokens": lambda m: m.words,
    "last_scene": lambda m: [entry.scene for entry in m.impressions or m.watches],
}


def moments(events, window):
    """Yields "impression" or "watch", and the moment of each such sample. A moment holds only until the next."""
    site, items, impressions, watches = Site(), {}, {}, {}
    for event in events:
        now, user, key = event["ts"] / 1000, site.users[event["user_id"]], (event.get("request_id"), event["item_id"])
        for entry in impressions.values():
            if not entry.closed and now > entry.ts + window:
                entry.closed = True
                site.count(now, entry, 1, Engagement(entry.seconds is not None, dwell(entry.seconds or 0)))
        if event["type"] == "item":
            known = (event[name] for name in ("language", "duration_seconds", "published_at"))
            items[event["item_id"]] = Item(event["item_id"], event["channel"], (event["tags"] or [None])[0], *known)
        user.language = event.get("user_language") or user.language
        user.searches += [(now, word) for word in event.get("query", "").split()]
        if event["type"] == "impression":
            yield "impression", (m := Moment(site, user, now, items[event["item_id"]], event["scene"]))
            lift = m.counter_lifts("item")
            expected = Engagement(min(m.baseline.watches * lift.watches, 1), m.baseline.dwell * lift.dwell)
            impressions[key] = Entry(now, m.item, m.scene, expected)
            user.impressions.append(impressions[key])
        if "watch_seconds" in event:
            seconds, shown = event["watch_seconds"], impressions.get(key)
            if key not in watches:  # A watch has the features of the moment when it was chosen.
                chosen = shown or Entry(now, items[event["item_id"]], event.get("scene"))
                yield "watch", Moment(site, user, chosen.ts, chosen.item, chosen.scene)
                watches[key] = Entry(now, chosen.item, chosen.scene, was_shown=bool(shown))
                user.watches.append(watches[key])
            if shown and shown.closed:
                site.count(now, shown, 0, Engagement(shown.seconds is None, dwell(seconds) - dwell(shown.seconds or 0)))
            watches[key].seconds = (shown or watches[key]).seconds = seconds
