"""What each computed feature means, in plain Python. For a stream in time order, with a request id on every event."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

DAY = 86400
PRIOR = 3  # A lift or a rate starts from what is usual, with the weight of so many watches.


def dwell(seconds):
    return math.log(1 + seconds) ** 2


class Item(NamedTuple):
    id: str
    channel: str | None
    topic: str | None  # its first tag
    language: str | None
    duration: float | None
    published: float | None


class Yield(NamedTuple):
    watches: float
    dwell: float


@dataclass
class Step:
    """An impression, or a watch."""

    ts: float
    item: Item
    scene: str | None
    expected: Yield | None = None  # of an impression: what it would yield from an average user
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
    """Each outcome fades the earlier ones: by half in 60 days, and by one part in 10,000 for each impression."""

    def __init__(self):
        self.at, self.sums = 0, [0.0] * 5

    def add(self, now, impressions, actual, usual):
        fade = 0.5 ** ((now - self.at) / (60 * DAY)) * (1 - impressions / 10_000)
        new = [impressions, *actual, impressions * usual.watches, impressions * usual.dwell]
        self.at, self.sums = now, [old * fade + more for old, more in zip(self.sums, new, strict=True)]

    def average(self, prior):
        (impressions, *actual), imagined = self.sums[:3], PRIOR / prior.watches
        return Yield(*((a + imagined * p) / (impressions + imagined) for a, p in zip(actual, prior, strict=True)))


def lifts(actual, expected, usual):
    priors = PRIOR, PRIOR * usual.dwell / usual.watches
    return Yield(*((a + p) / (e + p) for a, e, p in zip(actual, expected, priors, strict=True)))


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

    def usual(self, scene):
        return self.counters["scene", scene].average(self.counters["site"].average(Yield(0.2, 2.0)))

    def count(self, now, step, impressions, actual):
        usual = self.usual(step.scene)
        keys = [(name, key(step.item, step.scene)) for name, key in COUNTERS.items()]
        for key in [*keys, "site", ("scene", step.scene)]:
            self.counters[key].add(now, impressions, actual, usual)


class Moment:
    """What is known as a user is shown an item, or chooses it. The lists are newest first."""

    def __init__(self, site, user, ts, item, scene):
        self.site, self.ts, self.item, self.scene, self.language = site, ts, item, scene, user.language
        self.impressions = [step for step in reversed(user.impressions) if step.ts < ts][:128]
        self.watches = [step for step in reversed(user.watches) if step.ts < ts][:64]
        self.words = [word for at, word in reversed(user.searches) if at < ts]
        self.usual = site.usual(scene)

    def since(self, steps):
        return next((self.ts - step.ts for step in steps), None)

    def sums(self, counter):
        return self.site.counters[counter, COUNTERS[counter](self.item, self.scene)].sums

    def counter_lifts(self, counter):
        return lifts(self.sums(counter)[1:3], self.sums(counter)[3:], self.usual)

    @cached_property
    def habits(self):
        return {group: Habit(self, belongs) for group, belongs in GROUPS.items()}

    def likely(self, which):
        return self.usual[which] * self.counter_lifts("item")[which] * self.habits["user"].lifts[which]


# Which of a user's steps a group holds.
GROUPS = {
    "user": lambda m, step: True,
    "user_scene": lambda m, step: step.scene == m.scene,
    "user_topic": lambda m, step: m.item.topic and step.item.topic == m.item.topic,
    "user_channel": lambda m, step: m.item.channel and step.item.channel == m.item.channel,
    "user_session": lambda m, step: m.ts - step.ts <= 1800,
    "user_day": lambda m, step: m.ts - step.ts <= DAY,
    "user_duration": lambda m, step: (
        m.item.duration and step.item.duration and 0.5 < step.item.duration / m.item.duration < 2
    ),
}


class Habit:
    """Watches are set against impressions only as far back as both are remembered, and only if they had one."""

    def __init__(self, m, belongs):
        start = max(
            [steps[-1].ts for steps, most in ((m.watches, 64), (m.impressions, 128)) if len(steps) == most] + [0]
        )
        self.impressions = [step for step in m.impressions if belongs(m, step) and step.ts >= start]
        self.watches = [step for step in m.watches if belongs(m, step)]
        self.dwell = sum(dwell(step.seconds) for step in self.watches)
        self.whole_dwell = sum(dwell(step.item.duration or step.seconds) for step in self.watches)
        chosen = [step for step in self.watches if step.was_shown and step.ts >= start]
        expected = [sum(step.expected[which] for step in self.impressions) for which in (0, 1)]
        self.lifts = lifts((len(chosen), sum(dwell(step.seconds) for step in chosen)), expected, m.usual)


def unwatched_run(m):
    """The watches to be expected of the impressions since the item that was last watched was last shown."""
    ids = [step.item.id for step in m.impressions]
    stop = ids.index(m.watches[0].item.id) if m.watches and m.watches[0].item.id in ids else None
    return sum(step.expected.watches for step in m.impressions[:stop])


HABIT_STATS = {
    "impressions": lambda habit: len(habit.impressions),
    "watches": lambda habit: len(habit.watches),
    "watch_lift": lambda habit: habit.lifts.watches,
    "dwell_lift": lambda habit: habit.lifts.dwell,
    "dwell_per_watch": lambda habit: habit.dwell / len(habit.watches) if habit.watches else None,
    "completion": lambda habit: (habit.dwell + 10) / (habit.whole_dwell + 15),  # It starts at two thirds.
}
COUNTER_STATS = {
    "impressions": lambda m, counter: m.sums(counter)[0],
    "watch_lift": lambda m, counter: m.counter_lifts(counter).watches,
    "dwell_lift": lambda m, counter: m.counter_lifts(counter).dwell,
}
NUMBERS = {
    "seconds_since_watch": lambda m: m.since(m.watches),
    "seconds_since_impression": lambda m: m.since(m.impressions),
    "seconds_since_item_impression": lambda m: m.since(step for step in m.impressions if step.item == m.item),
    "seconds_since_channel_watch": lambda m: m.since(m.habits["user_channel"].watches),
    "previous_impressions": lambda m: sum(step.item == m.item for step in m.impressions),
    "known_watches": lambda m: len(m.watches),
    "known_impressions": lambda m: len(m.impressions),
    "days_since_upload": lambda m: m.item.published and (m.ts - m.item.published) / DAY,
    "same_language": lambda m: m.language and m.item.language and m.language == m.item.language,
    "hour_of_day": lambda m: m.ts % DAY / 3600,
    "scene_watch_rate": lambda m: m.usual.watches,
    "scene_dwell": lambda m: m.usual.dwell,
    "likely_watches": lambda m: m.likely(0),
    "likely_dwell_per_watch": lambda m: m.likely(1) / m.likely(0),
    "last_dwell": lambda m: dwell(m.watches[0].seconds) if m.watches else None,
    "unwatched_run": unwatched_run,
    **{f"{g}_{name}": lambda m, g=g, f=f: f(m.habits[g]) for g in GROUPS for name, f in HABIT_STATS.items()},
    **{f"{c}_{name}": lambda m, c=c, f=f: f(m, c) for c in COUNTERS for name, f in COUNTER_STATS.items()},
}
LISTS = {  # A sample holds the start of each.
    "history": lambda m: [step.item.id for step in m.watches],
    "recently_shown": lambda m: [step.item.id for step in m.impressions],
    "watched_topics": lambda m: [step.item.topic for step in m.watches],
    "watched_channels": lambda m: [step.item.channel for step in m.watches],
    "search_tokens": lambda m: m.words,
    "last_scene": lambda m: [step.scene for step in m.impressions or m.watches],
}


def moments(events, window):
    """Yields "impression" or "watch", and the moment of each such sample. A moment holds only until the next."""
    site, items, impressions, watches = Site(), {}, {}, {}
    for event in events:
        now, user, key = event["ts"] / 1000, site.users[event["user_id"]], (event.get("request_id"), event["item_id"])
        for step in impressions.values():
            if not step.closed and now > step.ts + window:
                step.closed = True
                site.count(now, step, 1, Yield(step.seconds is not None, dwell(step.seconds or 0)))
        if event["type"] == "item":
            facts = (event[name] for name in ("language", "duration_seconds", "published_at"))
            items[event["item_id"]] = Item(event["item_id"], event["channel"], (event["tags"] or [None])[0], *facts)
        user.language = event.get("user_language") or user.language
        user.searches += [(now, word) for word in event.get("query", "").split()]
        if event["type"] == "impression":
            yield "impression", (m := Moment(site, user, now, items[event["item_id"]], event["scene"]))
            lift = m.counter_lifts("item")
            expected = Yield(min(m.usual.watches * lift.watches, 1), m.usual.dwell * lift.dwell)
            impressions[key] = Step(now, m.item, m.scene, expected)
            user.impressions.append(impressions[key])
        if "watch_seconds" in event:
            seconds, shown = event["watch_seconds"], impressions.get(key)
            if key not in watches:  # A watch has the features of the moment when it was chosen.
                chosen = shown or Step(now, items[event["item_id"]], event.get("scene"))
                yield "watch", Moment(site, user, chosen.ts, chosen.item, chosen.scene)
                watches[key] = Step(now, chosen.item, chosen.scene, was_shown=bool(shown))
                user.watches.append(watches[key])
            if shown and shown.closed:
                site.count(now, shown, 0, Yield(shown.seconds is None, dwell(seconds) - dwell(shown.seconds or 0)))
            watches[key].seconds = (shown or watches[key]).seconds = seconds
