"""The join in plain Python, and in Quix Streams."""

import math
import random
import tempfile
from collections import defaultdict, deque

import numpy as np

from nextwatch.core.rows import Rows

WINDOW, HORIZON, SESSION, DAY, NEGATIVE_RATIO = 300_000, 3_600_000, 1_800_000, 86_400_000, 8


def _key(*parts):
    return 0 if parts[-1] is None else hash(parts)


def _padded(keys, width):
    return (*keys, *[0] * width)[:width]


class DictJoin:
    """Dedup, a windowed join with late corrections, negative sampling, and features in nextwatch's layout.

    It leaves out the clock's guards, the per-user samplers, the memory budgets and all but one scale of popularity.
    """

    def __init__(self, layout):
        self._layout, self._history = layout, layout.history[1] - layout.history[0]
        self._seen, self._expiring, self._open, self._impressions = set(), deque(), deque(), {}
        self._trails = defaultdict(lambda: (deque(maxlen=128), deque(maxlen=64)))
        self._counters, self._popularity = defaultdict(lambda: [0, 0, 0.0]), defaultdict(int)
        self._outcomes, self._dice = [1, 1], random.Random(0)
        self.items, self._known = {}, []

    def process(self, events):
        """The watches and the impressions to train on."""
        watches, samples = [], []
        for event in events:
            self._pass_time(event.ts, samples)
            identity = event.type, event.ts, event.user_id, event.item_id, event.request_id, event.watch_seconds
            if identity not in self._seen:
                self._seen.add(identity)
                self._expiring.append(identity)
                if event.type == "item":
                    self._announce(event)
                elif event.type == "impression":
                    self._show(event)
                elif event.type == "watch":
                    self._watch(event, watches, samples)
        return self._rows(self._layout.blank_watches, watches, ["popularity"]), self._rows(
            self._layout.blank_impressions, samples, ["weight", "watched", "seconds"]
        )

    @staticmethod
    def _rows(blank, samples, labels):
        rows = blank(len(samples))
        if not samples:
            return rows
        keys, values, *rest = zip(*samples, strict=True)
        for name, column in zip(labels, rest, strict=True):
            rows.head[name] = column
        return Rows(rows.head, np.array(keys, np.int64), np.array(values, np.float32))

    def _announce(self, event):
        tags = _padded([_key("tag", tag) for tag in event.tags], 8)
        bucket = _key("duration", int(2 * math.log2(1 + event.duration_seconds)))
        keys = (_key(event.item_id), _key(event.channel), _key(event.language), *tags, bucket)
        self.items[event.item_id] = keys, event.duration_seconds, event.published_at
        self._known.append(keys)

    def _item(self, event):
        return self.items.get(event.item_id) or (_padded([_key(event.item_id)], 12), math.nan, event.ts)

    def _user(self, event, watched):
        profile = (_key(event.user_language), _key(event.geo), 0, _key(event.device), _key(event.scene))
        return *profile, *_padded([step[1] for step in watched], self._history)

    def _show(self, event):
        (item, duration, published), ts, scene = self._item(event), event.ts, event.scene
        shown, watched = trails = self._trails[event.user_id]
        sums = [[0, 0, 0.0] for _ in range(7)]
        for kind, trail in enumerate(trails):
            for at, _, channel, topic, where, length, seconds in trail:
                members = (
                    True,
                    where == scene,
                    topic == item[3],
                    channel == item[1],
                    at >= ts - SESSION,
                    at >= ts - DAY,
                    duration / 2 < length < duration * 2,
                )
                for member, group in zip(members, sums, strict=True):
                    if member:
                        group[kind] += 1
                        group[2] += seconds
        same = [step[0] for step in shown if step[1] == item[0]]
        channel = next((step[0] for step in watched if step[2] == item[1]), math.nan)
        values = [duration, math.nan, *(ts - trail[0][0] if trail else math.nan for trail in trails), len(same)]
        values += [ts - channel, ts - same[0] if same else math.nan, ts - published, *[0] * 3, ts % DAY, *[0] * 4]
        for n, hits, time in sums:
            values += n, (hits + 1) / (n + 3), time / (n + 3), hits, time / (hits + 1), 0
        counters = [self._counters[key] for key in (item[0], (item[0], scene), item[1], item[3], (item[-1], scene))]
        for n, hits, time in counters:
            values += n, (hits + 1) / (n + 3), time / (n + 3)
        shown.appendleft((ts, item[0], item[1], item[3], scene, duration, 0))
        entry = {"keys": (*item, *self._user(event, watched)), "values": values, "counters": counters}
        self._impressions[event.user_id, event.item_id, event.request_id] = entry
        entry.update(ts=ts, seconds=None, weight=None)
        self._open.append(entry)

    def _watch(self, event, watches, samples):
        entry = self._impressions.get((event.user_id, event.item_id, event.request_id), {"seconds": None, "weight": 0})
        earlier, entry["seconds"] = entry["seconds"], max(entry["seconds"] or 0, event.watch_seconds)
        if entry["weight"]:
            samples.append((entry["keys"], entry["values"], 0, earlier is None, entry["seconds"] - (earlier or 0)))
        if earlier is None:
            (item, duration, _), (shown, watched) = self._item(event), self._trails[event.user_id]
            lists = [
                _padded([step[n] for step in trail], width)
                for trail, n, width in ((shown, 1, 16), (watched, 3, 8), (watched, 2, 8))
            ]
            keys = (
                *item,
                *self._user(event, watched),
                *lists[0],
                *lists[1],
                *lists[2],
                *[0] * 17,
                *self._dice.choice(self._known or [item]),
            )
            self._popularity[item[0]] += 1
            values = (
                math.nan,
                *(event.ts - x[0][0] if x else math.nan for x in (watched, shown)),
                len(watched),
                len(shown),
            )
            watches.append((keys, values, self._popularity[item[0]] / (self._outcomes[1] + 1000)))
            watched.appendleft((event.ts, item[0], item[1], item[3], event.scene, duration, event.watch_seconds))

    def _pass_time(self, now, samples):
        while self._open and self._open[0]["ts"] + WINDOW < now:
            entry = self._open.popleft()
            watched, seconds = entry["seconds"] is not None, entry["seconds"] or 0
            self._outcomes[watched] += 1
            for counter in entry.pop("counters"):
                counter[:] = counter[0] + 1, counter[1] + watched, counter[2] + seconds
            chance = 1 if watched else min(NEGATIVE_RATIO * self._outcomes[1] / self._outcomes[0], 1)
            entry["weight"] = 1 / chance if self._dice.random() < chance else 0
            if entry["weight"]:
                samples.append((entry["keys"], entry["values"], entry["weight"], watched, seconds))
        while self._expiring and self._expiring[0][1] + WINDOW + HORIZON < now:
            identity = self._expiring.popleft()
            self._seen.discard(identity)
            if identity[0] == "impression":
                self._impressions.pop(identity[2:5], None)


def quix(address, impressions, watches, count, started):
    """The interval join alone: no dedup, features or sampling. `started` is called at the first event."""
    from quixstreams import Application

    with tempfile.TemporaryDirectory() as state:
        app = Application(
            address,
            consumer_group=state.replace("/", ""),
            auto_offset_reset="earliest",
            state_dir=state,
            use_changelog_topics=False,
            loglevel="ERROR",
        )
        read, joined = [0], []

        def tally(_):
            read[0] += 1
            if read[0] == 1:
                started()
            if read[0] == count:
                app.stop()

        left, right = (
            app.dataframe(app.topic(name, timestamp_extractor=lambda value, *_: value["ts"])).update(tally)
            for name in (impressions, watches)
        )
        left.join_interval(right, how="left", on_merge="keep-right", forward_ms=WINDOW, grace_ms=HORIZON).update(
            joined.append
        )
        app.run()
    assert joined and read[0] >= count
