"""A made-up video site whose ground truth is known."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np
import polars as pl

from nextwatch.core.jit import Array
from nextwatch.core.settings import SECOND, micros

TOPICS = ("cooking", "football", "jazz", "science", "travel", "gaming", "comedy", "history")
LANGUAGES, PLACES = ("en", "sv", "zh"), ("us", "se", "cn")
CHINESE = ("家常烹饪", "足球比赛", "爵士音乐", "科学实验", "旅行日记", "游戏攻略", "喜剧小品", "历史故事")
START = micros(datetime(2026, 1, 1, tzinfo=UTC).timestamp())
DAY = 86400 * SECOND
PAGE = 4  # impressions shown at once
FADE = DAY / 8  # An upload's spike falls to 1/e in this time.
DUPLICATES, DELAYED, LIKES, SEARCHES = 0.01, 0.01, 0.1, 0.05
_EVENTS_PER_PAGE = 6
_SHARE_BETA = 2  # The share of an item that is watched has a beta distribution.
_TIME = pl.Datetime("us", "UTC")

_COLUMNS: dict[str, pl.DataType | type[pl.DataType]] = {
    "ts": pl.Int64,
    **dict.fromkeys(("type", "user_id", "item_id", "request_id", "scene"), pl.String),
    "watch_seconds": pl.Float64,
    **dict.fromkeys(("action", "query", "channel", "language"), pl.String),
    "tags": pl.List(pl.String),
    "duration_seconds": pl.Float64,
    "published_at": pl.Int64,
    **dict.fromkeys(("user_language", "geo", "device"), pl.String),
}


class Site:
    """Generates a site's events: uploads, impressions, watches, likes and searches.

    `taste`, `user_language` and `activity` have the shape (users,). `channel`, `topic`, `language`, `appeal`,
    `duration` and `uploaded` have the shape (items,); an item has its channel's topic and language. Most items are
    there from the start, and the rest are uploaded over the first `days`.
    """

    def __init__(self, users: int, items: int, seed: int = 0, days: int = 1) -> None:
        random = self._random = np.random.default_rng(seed)
        shares = (0.6, 0.2, 0.2)
        self.taste, self.user_language = random.integers(len(TOPICS), size=users), random.choice(3, users, p=shares)
        self.activity = random.lognormal(0, 1.2, users)
        channels = max(items // 10, min(items, len(TOPICS)))
        self.channel = np.arange(items) % channels
        self.topic, self.language = self.channel % len(TOPICS), random.choice(3, channels, p=shares)[self.channel]
        self.appeal = random.normal(0, 0.5, items)
        self.duration = random.lognormal(4.5, 0.7, items).round() + 5
        spans = np.where(random.random(items) < 0.7, -30, days)
        self.uploaded = START + (spans * random.random(items) * DAY).astype(int)
        self.uploaded[0] = START - DAY
        self.item_ids = pl.select(pl.format("{}-{}", pl.Series(TOPICS)[self.topic], pl.int_range(items))).to_series()
        self.user_ids = pl.select(pl.format("u{}", pl.int_range(users))).to_series()
        self._clusters = self.topic * 3 + self.language
        self._by_cluster = np.argsort(self._clusters, kind="stable")
        self._cumulative_activity = self.activity.cumsum()

    def popularity(self, ts: int) -> Array:
        """In proportion to how often each item is shown at that time."""
        age = ts - self.uploaded
        return np.where(age >= 0, np.exp(2 * self.appeal) * (1 + 20 * np.exp(-np.maximum(age, 0) / FADE)), 0)

    def watch_probability(self, users: Array, items: Array) -> Array:
        liked, understood = self.taste[users] == self.topic[items], self.user_language[users] == self.language[items]
        return np.asarray(1 / (1 + np.exp(3.5 - 2 * liked - 1.2 * understood - self.appeal[items])))

    def expected_seconds(self, users: Array, items: Array) -> Array:
        """How long a watch lasts, on average."""
        return _seconds(self.duration[items], self._mean_share(users, items))

    def like_probability(self, users: Array, items: Array) -> Array:
        """The chance that a watch brings a like."""
        return _like_probability(self._mean_share(users, items))

    def _share_alpha(self, users: Array, items: Array) -> Array:
        return np.where(self.taste[users] == self.topic[items], 3, 1)

    def _mean_share(self, users: Array, items: Array) -> Array:
        alpha = self._share_alpha(users, items)
        return np.asarray(alpha / (alpha + _SHARE_BETA))

    def events(self, count: int) -> Iterator[pl.DataFrame]:
        """So many events over about a day, in order of arrival: some come twice, and some up to 20 minutes late."""
        slices = int(np.clip(count // 500, 1, max(96, count // 200_000)))
        pages = max((count - len(self.item_ids)) // _EVENTS_PER_PAGE // slices, 1)
        waiting = self.uploads(np.flatnonzero(self.uploaded < START)).with_columns(arrival="ts")
        start, length = START, DAY // slices
        while count > 0:
            stop = start + length
            uploads = self.uploads(np.flatnonzero((self.uploaded >= start) & (self.uploaded < stop)))
            new = [uploads.with_columns(arrival="ts"), self._delivered(self._traffic(start, stop, pages))]
            events = pl.concat([waiting, *new]).sort("arrival", maintain_order=True)
            arrived = events["arrival"].search_sorted(stop)
            waiting, start = events[arrived:], stop
            yield events[: min(arrived, count)].drop("arrival").cast({"ts": _TIME, "published_at": _TIME})
            count -= arrived

    def uploads(self, items: Array) -> pl.DataFrame:
        return _events(
            "item",
            ts=np.maximum(self.uploaded[items], START),
            item_id=self.item_ids[items],
            channel=pl.format("c{}", pl.Series(self.channel[items])),
            language=pl.Series(LANGUAGES)[self.language[items]],
            tags=pl.Series(TOPICS)[self.topic[items]].reshape((-1, 1)).arr.to_list() if len(items) else None,
            duration_seconds=self.duration[items],
            published_at=self.uploaded[items],
        )

    def profiles(self) -> pl.DataFrame:
        """A `user` event for each user, at the start."""
        users = np.arange(len(self.user_ids))
        return _events("user", ts=np.full(len(users), START), **self._profile(users))

    def impressions(self, users: Array, items: Array, ts: Array, **fields: object) -> pl.DataFrame:
        return _events("impression", ts=ts, item_id=self.item_ids[items], **self._profile(users), **fields)

    def reactions(self, shown: pl.DataFrame, users: Array, items: Array, watched: Array) -> pl.DataFrame:
        """The watches and likes that follow those impressions that are `watched`."""
        ts, share = shown["ts"].to_numpy(), self._random.beta(self._share_alpha(users, items), _SHARE_BETA)
        seconds = _seconds(self.duration[items], share).round(1)

        def follow_up(kind: str, which: Array, after: Array, **fields: object) -> pl.DataFrame:
            keys = shown.filter(which).select("user_id", "item_id", "request_id").to_dict()
            return _events(kind, ts=ts[which] + (after[which] * 1000).astype(int) * 1000, **keys, **fields)

        long, liked = watched & (seconds > 120), watched & (self._random.random(len(users)) < _like_probability(share))
        heartbeats = follow_up("watch", long, np.full(len(users), 60), watch_seconds=60)
        watches = follow_up("watch", watched, seconds, watch_seconds=seconds[watched])
        likes = follow_up("action", liked, seconds + 1, action=pl.lit("like"))
        return pl.concat([heartbeats, watches, likes])

    def _profile(self, users: Array) -> dict[str, pl.Series]:
        return {
            "user_id": self.user_ids[users],
            "user_language": pl.Series(LANGUAGES)[self.user_language[users]],
            "geo": pl.Series(PLACES)[self.user_language[users]],
            "device": pl.Series(["phone", "tv"])[users % 2],
        }

    def _traffic(self, start: int, stop: int, pages: int) -> pl.DataFrame:
        random = self._random
        viewers = np.searchsorted(self._cumulative_activity, random.random(pages) * self._cumulative_activity[-1])
        users, ts = viewers.repeat(PAGE), random.integers(start // 1000, stop // 1000, pages).repeat(PAGE) * 1000
        items = self.recommended(users, start)
        shown = self.impressions(
            users,
            items,
            ts,
            request_id=pl.format("r{}-{}", (start - START) // SECOND, pl.Series(np.arange(pages).repeat(PAGE))),
            scene=pl.Series(["home", "next"])[random.integers(2, size=pages).repeat(PAGE)],
        )
        distinct = shown.select(pl.struct("request_id", "item_id").is_first_distinct()).to_series().to_numpy()
        watched = distinct & (random.random(len(users)) < self.watch_probability(users, items))
        reactions = self.reactions(shown, users, items, watched)
        return pl.concat([shown.filter(distinct), reactions, self._searches(viewers, ts[::PAGE])])

    def recommended(self, users: Array, ts: int) -> Array:
        """What the site shows: by popularity, and half the time within the user's taste and language."""
        cumulative = np.concatenate([[0], self.popularity(ts)[self._by_cluster].cumsum()])
        edges = cumulative[np.searchsorted(self._clusters[self._by_cluster], np.arange(3 * len(TOPICS) + 1))]
        cluster = self.taste[users] * 3 + self.user_language[users]
        personal = (self._random.random(len(users)) < 0.5) & (edges[cluster + 1] > edges[cluster])
        low, high = np.where(personal, edges[cluster], 0), np.where(personal, edges[cluster + 1], cumulative[-1])
        return self._by_cluster[np.searchsorted(cumulative, self._random.uniform(low, high), "right") - 1]

    def _searches(self, viewers: Array, ts: Array) -> pl.DataFrame:
        asks = self._random.random(len(viewers)) < SEARCHES
        users = viewers[asks]
        queries = pl.Series([*(f"best {topic} videos" for topic in TOPICS), *CHINESE])
        asked = queries[self.taste[users] + len(TOPICS) * (self.user_language[users] == 2)]
        return _events("search", ts=np.maximum(ts[asks] - SECOND, START), user_id=self.user_ids[users], query=asked)

    def _delivered(self, events: pl.DataFrame) -> pl.DataFrame:
        random = self._random
        events = pl.concat([events, events.filter(random.random(len(events)) < DUPLICATES)])
        delays = random.integers(1200 * SECOND, size=len(events)) * (random.random(len(events)) < DELAYED)
        return events.with_columns(arrival=pl.col("ts") + delays)


def _seconds(duration: Array, share: Array) -> Array:
    return np.asarray(1 + duration * share)


def _like_probability(share: Array) -> Array:
    return np.asarray(LIKES * 2 * share)


def _events(kind: str, ts: Array, **fields: object) -> pl.DataFrame:
    given = {name: value if isinstance(value, pl.Expr) else pl.lit(value) for name, value in fields.items()}
    given |= {"ts": pl.col("ts"), "type": pl.lit(kind)}
    columns = {name: given.get(name, pl.lit(None)).cast(dtype) for name, dtype in _COLUMNS.items()}
    return pl.DataFrame({"ts": ts}).with_columns(**columns)
