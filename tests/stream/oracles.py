"""What each computed feature means, in plain Python. For a stream in time order, with a request id on every event."""

import copy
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
    arrived: float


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
    position: int | None = None
    attention: float = 0  # what the user's earlier impressions of the item got
    own_attention: float = 0
    affinity: float = 1
    liked: bool = False


class Outcome:
    """What a user's closed impressions have yielded of one outcome, and what they were expected to."""

    def __init__(self):
        self.sums = {1000: [0, 0], 10: [0, 0]}  # actual and expected, by memory
        self.shown = [0, 0, 0]  # impressions, and the log lifts of their items and of those items' audiences

    def add(self, impressions, actual, expected, item_lift, audience_lift):
        for memory, sums in self.sums.items():
            decay = 1 - impressions / memory
            self.sums[memory] = [sums[0] * decay + actual, sums[1] * decay + impressions * expected]
        new = zip(self.shown, [1, math.log(item_lift), math.log(audience_lift)], strict=True)
        self.shown = [old * (1 - impressions / 1000) + impressions * more for old, more in new]

    def lift(self, memory, usual):
        return (self.sums[memory][0] + 5 * usual) / (self.sums[memory][1] + 5 * usual)

    def shown_lift(self, which):
        return math.exp(self.shown[which] / (self.shown[0] + 1))


@dataclass
class User:
    language: str | None = None
    impressions: list = field(default_factory=list)
    watches: list = field(default_factory=list)
    searches: list = field(default_factory=list)  # of times and words
    outcomes: dict = field(default_factory=lambda: defaultdict(Outcome))  # of "watch", "dwell" and "like"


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


# The priors of the factors that all users share.
FACTORS = {"scene": 0.5, "position": 3, "age": 20, "topic": 10, "channel": 5, "item": 2, "fatigue": 3}
HALF_LIVES = [120 * 4**n for n in range(8)]
HOURS, MORE_THAN_A_DAY = HALF_LIVES[3], HALF_LIVES[5]


class Popularity:
    """Decayed counts of each item's watches, impressions and arrival, and their mixture, which is learned by EM."""

    def __init__(self):
        starts = {"watched": 0.8, "shown": 0.1, "arrived": 0.05}
        self.weights = {(signal, life): weight / 8 for signal, weight in starts.items() for life in HALF_LIVES}
        self.counts, self.uniform, self.updates, self.now = {}, 0.05, 0, 0

    def advance(self, now):
        for counts in self.counts.values():
            for signal, life in counts:
                counts[signal, life] *= 0.5 ** ((now - self.now) / life)
        if now > self.now:
            self.before = copy.copy(self)  # Features read the totals and the weights from the start of their instant.
            self.before.counts = {item: dict(counts) for item, counts in self.counts.items()}
        self.now = now

    def add(self, item, signal, amount):
        for life in HALF_LIVES:
            self.counts.setdefault(item.id, dict.fromkeys(self.weights, 0))[signal, life] += amount

    def total(self, part):
        return sum(counts[part] for counts in self.counts.values())

    def parts(self, item, own_impression=0, shown_at=0):
        def count(signal, life):
            own = own_impression * 0.5 ** ((self.now - shown_at) / life) * (signal == "shown")
            return max(self.counts[item.id][signal, life] - own, 0)

        return {part: weight * count(*part) / (self.total(part) + 1) for part, weight in self.weights.items()}

    def learn(self, item, own_impression, shown_at):
        parts, uniform = self.parts(item, own_impression, shown_at), self.uniform / len(self.counts)
        total, self.updates = uniform + sum(parts.values()), self.updates + 1

        def moved(weight, part):
            return max(weight + (part / total - weight) / (self.updates + 50), 1e-4)

        self.weights = {part: moved(weight, parts[part]) for part, weight in self.weights.items()}
        self.uniform = moved(self.uniform, uniform)
        self.add(item, "watched", 1)

    def lift(self, item):
        parts = (
            weight * self.counts[item.id][x] / (self.before.total(x) + 1) for x, weight in self.before.weights.items()
        )
        return self.before.uniform + sum(parts) * len(self.counts)

    def watch_lift(self, item, life, by):
        expected = self.counts[item.id][by] / (self.before.total(by) + 1) * self.before.total(("watched", life))
        return (self.counts[item.id]["watched", life] + PRIOR) / (expected + PRIOR)


class Site:
    def __init__(self):
        self.users, self.counters, self.popularity = defaultdict(User), defaultdict(Counter), Popularity()

    def cells(self, entry):
        """The counter of each factor that the impression says something of."""
        age = entry.ts - (entry.item.published or entry.item.arrived)
        cells = {
            "scene": [entry.scene],
            "position": entry.position and [entry.position, entry.scene],
            "age": [int(2 * math.log2(1 + age / 7200))],
            "topic": entry.item.topic and [entry.item.topic],
            "channel": entry.item.channel and [entry.item.channel],
            "item": [entry.item.id],
            "fatigue": entry.attention and [min(math.ceil(entry.attention), 11)],
        }
        return {name: self.counters["factor", name, *cell] for name, cell in cells.items() if cell}

    def factors(self, entry):
        found = {x: (c.sums[1] + FACTORS[x]) / (c.sums[3] + FACTORS[x]) for x, c in self.cells(entry).items()}
        return dict.fromkeys(FACTORS, 1) | found

    def like_rate(self, scene):
        return self.counters["like", "scene", scene].average(Engagement(0.02, 0.02))

    def lift(self, *key):
        return (self.counters[key].sums[1] + PRIOR) / (self.counters[key].sums[3] + PRIOR)

    def count_for_user(self, now, user, entry, name, impressions, actual, usual, item_lift):
        outcome, audience = user.outcomes[name], ("audience", name, entry.item.id)
        keenness = math.sqrt(outcome.lift(1000, usual))
        outcome.add(impressions, actual, usual * item_lift, item_lift, self.lift(*audience))
        if impressions:
            self.counters[audience].add(now, 1, (keenness, 0), Engagement(1, 0))

    def count_likes(self, now, user, entry, impressions, likes):
        keys = [(name, COUNTERS[name](entry.item, None)) for name in ("item", "channel", "topic")]
        rate = self.like_rate(entry.scene)
        self.count_for_user(now, user, entry, "like", impressions, likes, rate.watches, self.lift("like", *keys[0]))
        for key in [*keys, ("scene", entry.scene)]:
            self.counters["like", *key].add(now, impressions, (likes, likes), rate)

    def baseline(self, scene):
        return self.counters["scene", scene].average(self.counters["site"].average(Engagement(0.2, 2.0)))

    def count(self, now, user, entry, impressions, actual, likes=0):
        baseline, factors = self.baseline(entry.scene), self.factors(entry)
        in_position = Engagement(*(usual * factors["position"] for usual in baseline))
        sums = self.counters["item", entry.item.id].sums
        item_lifts = lifts(sums[1:3], sums[3:], in_position)
        for name, *numbers in zip(("watch", "dwell"), actual, in_position, item_lifts, strict=True):
            self.count_for_user(now, user, entry, name, impressions, *numbers)
        self.count_likes(now, user, entry, impressions, likes)
        for name, key in COUNTERS.items():
            self.counters[name, key(entry.item, entry.scene)].add(now, impressions, actual, in_position)
        for key in ["site", ("scene", entry.scene)]:
            self.counters[key].add(now, impressions, actual, baseline)
        expected = min(0.1 * math.prod(factors.values()) * entry.affinity, 1)
        for name, counter in self.cells(entry).items():
            others = expected / factors[name] / (factors["position"] if name == "scene" else 1)
            counter.add(now, impressions, actual, Engagement(others, 0))


class Moment:
    """What is known as a user is shown an item, or chooses it. The lists are newest first."""

    def __init__(self, site, user, ts, item, scene):
        self.site, self.ts, self.item, self.scene, self.language = site, ts, item, scene, user.language
        self.remembered = [entry for entry in reversed(user.impressions) if entry.ts < ts][:512]
        self.impressions, self.outcomes = self.remembered[:128], user.outcomes
        self.repeats = [entry for entry in self.remembered if entry.item == item]
        self.attention = self.repeats[0].attention + self.repeats[0].own_attention if self.repeats else 0
        self.unplaced = Entry(ts, item, scene, attention=self.attention)
        self.factors = site.factors(self.unplaced)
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

    @cached_property
    def affinity(self):
        """The user's own factors. Each expects what those before it have explained."""
        full = [
            entries[-1].ts for entries, most in ((self.watches, 64), (self.remembered, 512)) if len(entries) == most
        ]
        factors = {}
        for group, prior in (("user", 10), ("user_topic", 1.5), ("user_channel", 2)):
            watches, impressions = (
                [entry for entry in entries if SUBSETS[group](self, entry) and entry.ts >= max(full, default=0)]
                for entries in (self.watches, self.remembered)
            )
            expected = sum(entry.expected.watches for entry in impressions) * math.prod(factors.values())
            factors[group] = (sum(entry.was_shown for entry in watches) + prior) / (expected + prior)
        return factors

    def like_lift(self, counter):
        return self.site.lift("like", counter, COUNTERS[counter](self.item, None))

    def like_last_watch(self, attribute):
        own, last = getattr(self.item, attribute), self.watches and getattr(self.watches[0].item, attribute)
        return own == last if own and last else None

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
    "seconds_since_item_impression": lambda m: m.since(m.repeats),
    "seconds_since_channel_watch": lambda m: m.since(m.subsets["user_channel"].watches),
    "previous_impressions": lambda m: len(m.repeats),
    "previous_attention": lambda m: m.attention,
    "known_watches": lambda m: len(m.watches),
    "seconds_between_watches": lambda m: m.watches[0].ts - m.watches[1].ts if len(m.watches) > 1 else None,
    "watches_in_half_hour": lambda m: sum(m.ts - entry.ts < 1800 for entry in m.watches),
    "mean_watch_dwell": lambda m: sum(dwell(one.seconds) for one in m.watches) / len(m.watches) if m.watches else None,
    "known_impressions": lambda m: len(m.impressions),
    "days_since_upload": lambda m: m.item.published and (m.ts - m.item.published) / DAY,
    "days_since_upload_or_arrival": lambda m: (m.ts - (m.item.published or m.item.arrived)) / DAY,
    "same_language": lambda m: m.language and m.item.language and m.language == m.item.language,
    "hour_of_day": lambda m: m.ts % DAY / 3600,
    "scene_watch_rate": lambda m: m.baseline.watches,
    "scene_dwell": lambda m: m.baseline.dwell,
    "likely_watches": lambda m: m.likely(0),
    "likely_dwell_per_watch": lambda m: m.likely(1) / m.likely(0),
    "last_dwell": lambda m: dwell(m.watches[0].seconds) if m.watches else None,
    "unwatched_run": unwatched_run,
    "last_watch_same_topic": lambda m: m.like_last_watch("topic"),
    "last_watch_same_channel": lambda m: m.like_last_watch("channel"),
    "popularity_lift": lambda m: m.site.popularity.lift(m.item),
    "trend_lift": lambda m: m.site.popularity.watch_lift(m.item, HOURS, ("watched", MORE_THAN_A_DAY)),
    "lately_watch_lift": lambda m: m.site.popularity.watch_lift(m.item, HOURS, ("shown", HOURS)),
    "today_watch_lift": lambda m: m.site.popularity.watch_lift(m.item, MORE_THAN_A_DAY, ("shown", MORE_THAN_A_DAY)),
    **{f"{x}_factor": lambda m, x=x: m.affinity[x] for x in ("user", "user_topic", "user_channel")},
    **{f"{x}_factor": lambda m, x=x: m.factors[x] for x in ("age", "item", "fatigue")},
    "channel_factor": lambda m: m.factors["topic"] * m.factors["channel"],
    "all_factors": lambda m: math.prod([*m.factors.values(), *m.affinity.values()]) / m.factors["scene"],
    "item_factor_watches": lambda m: m.site.cells(m.unplaced)["item"].sums[1],
    "like.scene_rate": lambda m: m.site.like_rate(m.scene).watches,
    **{f"like.{x}_lift": lambda m, x=x: m.like_lift(x) for x in ("item", "channel", "topic")},
    "like.user_count": lambda m: m.outcomes["like"].sums[1000][0],
    "like.user_lift": lambda m: m.outcomes["like"].lift(1000, m.site.like_rate(m.scene).watches),
    "like.user_recent_lift": lambda m: m.outcomes["like"].lift(10, m.site.like_rate(m.scene).watches),
    **{
        f"{prefix}shown_{name}_lift": lambda m, x=prefix[:-1], n=n: m.outcomes[x].shown_lift(n)
        for prefix in ("watch_", "dwell_", "like.")
        for n, name in enumerate(("item", "audience"), 1)
    },
    **{f"{g}_{name}": lambda m, g=g, f=f: f(m.subsets[g]) for g in SUBSETS for name, f in USER_STATS.items()},
    **{f"{c}_{name}": lambda m, c=c, f=f: f(m, c) for c in COUNTERS for name, f in COUNTER_STATS.items()},
}
LISTS = {  # A sample holds the start of each.
    "history": lambda m: [entry.item.id for entry in m.watches],
    "earlier_watches": lambda m: [entry.item.id for entry in m.watches[12:]],  # after the history of 12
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
        site.popularity.advance(now)
        for owner, entry in impressions.values():
            if not entry.closed and now > entry.ts + window:
                entry.closed = True
                actual = Engagement(entry.seconds is not None, dwell(entry.seconds or 0))
                site.count(now, owner, entry, 1, actual, entry.liked)
        if event["type"] == "item":
            known = [*(event[name] for name in ("language", "duration_seconds", "published_at")), now]
            items[event["item_id"]] = Item(event["item_id"], event["channel"], (event["tags"] or [None])[0], *known)
            site.popularity.add(items[event["item_id"]], "arrived", 1)
        user.language = event.get("user_language") or user.language
        user.searches += [(now, word) for word in event.get("query", "").split()]
        if event["type"] == "impression":
            yield "impression", (m := Moment(site, user, now, items[event["item_id"]], event["scene"]))
            entry = Entry(now, m.item, m.scene, position=event["position"], attention=m.attention)
            factors, lift = site.factors(entry), m.counter_lifts("item")
            known = any(site.cells(entry)["scene"].sums)
            chance = min(0.1 * math.prod(factors.values()), 1) if known else m.baseline.watches
            entry.expected = Engagement(
                chance, chance * m.baseline.dwell * lift.dwell / m.baseline.watches / lift.watches
            )
            entry.own_attention, entry.affinity = factors["position"], math.prod(m.affinity.values())
            impressions[key] = user, entry
            user.impressions.append(entry)
            site.popularity.add(m.item, "shown", entry.own_attention)
        shown = impressions[key][1] if key in impressions else None
        if event["type"] == "action" and shown:
            shown.liked = True
            if shown.closed:
                site.count(now, user, shown, 0, Engagement(0, 0), likes=1)
        if "watch_seconds" in event:
            seconds = event["watch_seconds"]
            if key not in watches:  # A watch has the features of the moment when it was chosen.
                chosen = shown or Entry(now, items[event["item_id"]], event.get("scene"))
                yield "watch", Moment(site, user, chosen.ts, chosen.item, chosen.scene)
                watches[key] = Entry(now, chosen.item, chosen.scene, was_shown=bool(shown))
                user.watches.append(watches[key])
                site.popularity.learn(chosen.item, site.factors(shown)["position"] if shown else 0, chosen.ts)
            if shown and shown.closed:
                gain = Engagement(shown.seconds is None, dwell(seconds) - dwell(shown.seconds or 0))
                site.count(now, user, shown, 0, gain)
            watches[key].seconds = (shown or watches[key]).seconds = seconds
