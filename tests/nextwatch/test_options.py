"""Every option of a request, alone and combined, against a brute-force reference that knows only the events."""

import itertools
import random
from collections import defaultdict
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from harness.helpers import SMALL, START, configured, event, shown, time_passes, watch
from nextwatch import Config, Recommender, Trainer
from nextwatch.core.hashing import hash_text
from nextwatch.index_updater import index
from nextwatch.options import ItemOptions, RecommendOptions, RetrieveOptions, UserOptions
from nextwatch.serving import attribute_index

ITEMS, CANDIDATES = [f"v{n}" for n in range(1200)], 25
USERS = ["heavy", "stranger", *(f"u{n}" for n in range(30))]
VALUES = {
    "channel": [f"c{n}" for n in range(40)],
    "language": ["en", "sv", "zh"],
    "tags": ["jazz", "live", 'a "b"', "新闻", "x,y", "7"],
    "premium": [True, False],
    "duration_seconds": list(range(10, 900, 7)),
    "rating": [n / 10 for n in range(-20, 50)],
    "published_at": [datetime.fromtimestamp(START - 3600 * n, UTC) for n in range(100)],
    "title": [f"Nr. {n}: <b>Ünïcode</b>" for n in range(500)],
}
FEED = {
    "k": 8,
    "only": {"premium": {"not": [True]}, "language": ["en", "sv"]},
    "exclude": ITEMS[:50],
    "include_watched": False,
    "max_per": {"channel": 2},
    "boost": [{"only": {"tags": "live"}, "by": 2}],
    "objectives": {"like": 5},
    "fields": ["title"],
    "context": {"scene": "home"},
}


class Truth:
    """What the events have said so far."""

    def __init__(self):
        self.items, self.withdrawn = defaultdict(dict), set()
        self.watched, self.hidden, self.now = defaultdict(list), defaultdict(set), None

    def take(self, events):
        for one in events:
            self.now, user, item = datetime.fromtimestamp(one["ts"] / 1000, UTC), one["user_id"], one["item_id"]
            if item:
                self.items[item] |= {name: one[name] for name in VALUES if name in one}
            if "available" in one:
                self.withdrawn.add(item)
            if one.get("action") == "hide":
                self.hidden[user].add(item)
            elif one["type"] == "watch" or one.get("watched"):
                self.watched[user].append(item)
        return events

    def values(self, item, field):
        value = item if field == "item_id" else self.items[item].get(field, [])
        return value if isinstance(value, list) else [value]

    def matches(self, item, only):
        tests = {
            "in": lambda have, x: any(one in (x if isinstance(x, list) else [x]) for one in have),
            "not": lambda have, x: not any(one in x for one in have),
            "min": lambda have, x: any(one >= x for one in have),
            "max": lambda have, x: any(one <= x for one in have),
            "within": lambda have, x: any((self.now - one).total_seconds() <= int(x[:-1]) * 3600 for one in have),
        }
        return all(
            tests[operator](self.values(item, field), operand)
            for field, condition in only.items()
            for operator, operand in (condition if isinstance(condition, dict) else {"in": condition}).items()
        )

    def eligible(self, user, options):
        feed = FEED if "feed" in options else {}
        out = {*self.withdrawn, *self.hidden[user], options.get("after")}
        out |= {*options.get("exclude", []), *feed.get("exclude", [])}
        if feed or not options.get("include_watched"):
            out |= {*self.watched[user], *options.get("history", [])}
        filters = options.get("only", {}), feed.get("only", {})
        return {item for item in self.items.keys() - out if all(self.matches(item, only) for only in filters)}

    def fits(self, item, page, caps):
        return all(
            sum(value in self.values(other, field) for other in page) < most
            for field, most in caps
            for value in self.values(item, field)
        )


def described(draw, seconds, item):
    attributes = {name: draw.choice(values) for name, values in VALUES.items() if draw.random() < 0.9}
    attributes |= {"tags": draw.sample(VALUES["tags"], draw.randint(1, 3))} if "tags" in attributes else {}
    return event("item", seconds, None, item, **attributes)


def first_events(draw):
    events = [described(draw, n / 2, item) for n, item in enumerate(ITEMS[:1150])]
    for n in range(3000):
        outcome = {"watched": True, "watch_seconds": draw.randint(5, 99), "actions": ["like"] * (n % 2)}
        outcome = outcome if draw.random() < 0.4 else {"watched": False}
        events.append(shown(600 + n / 4, draw.choice(USERS[2:]), draw.choice(ITEMS[:1100]), **outcome))
    events += [watch(1350 + n / 4, "heavy", item) for n, item in enumerate(draw.sample(ITEMS[:1100], 700))]
    return events + time_passes(1530, 1900)


def later_events(draw, seconds, count):
    """Uploads, edits, withdrawals, watches and hides."""
    events = [described(draw, seconds + n / 100, item) for n, item in enumerate(draw.sample(ITEMS, count))]
    events += [event("item", seconds + 3, None, item, available=False) for item in draw.sample(ITEMS[:1100], 5)]
    events += [watch(seconds + 4, user, draw.choice(ITEMS[:1100])) for user in USERS[2:]]
    return events + [event("action", seconds + 5, user, draw.choice(ITEMS), action="hide") for user in USERS[2:] * 3]


def draw_filter(draw):
    only = {}
    for field in draw.sample(sorted({*VALUES, "item_id"} - {"title"}), draw.choice([1, 1, 2, 3])):
        values = [*ITEMS, "never met"] if field == "item_id" else VALUES[field]
        some = draw.sample(values, draw.choice([1, len(values) // 20 + 1, len(values) // 2]))
        forms = [some, some[0], {"not": some}, {"in": some, "not": some[:1]}]
        if field in ("duration_seconds", "rating", "published_at"):
            low, high = sorted(draw.sample(values, 2))
            forms += [{"min": low}, {"max": high}, {"min": low, "max": high}, {"min": low, "not": some}]
        if field == "published_at":
            forms += [{"within": f"{draw.randint(1, 90)}h"}, {"within": "48h", "min": low, "max": high}] * 2
        only[field] = draw.choice(forms)
    return only


OPTIONS = {
    "k": lambda draw: draw.choice([1, 5, 30, 60]),
    "only": draw_filter,
    "exclude": lambda draw: draw.sample(ITEMS, draw.choice([1, 200, 900])),
    "include_watched": lambda draw: True,
    "history": lambda draw: draw.sample(ITEMS[:1100], draw.choice([0, 3, 100])),
    "after": lambda draw: draw.choice(ITEMS[:1100]),
    "context": lambda draw: {"scene": "search", "age": 30},
    "objectives": lambda draw: draw.choice([{"like": 100}, {"watch": -60}]),
    "explore": lambda draw: True,
    "max_per": lambda draw: {x: draw.randint(1, 3) for x in draw.choices(["channel", "language", "tags"], k=2)},
    "boost": lambda draw: [{"only": draw_filter(draw), "by": draw.choice([0.2, 1.5, 50])} for _ in range(2)],
    "fields": lambda draw: draw.sample(list(VALUES), 3),
    "explain": lambda draw: True,
    "feed": lambda draw: "home",
}


def requests(draw, combined, alone=False):
    assert OPTIONS.keys() == RecommendOptions.model_fields.keys()
    mixes = (["only"] * (n % 2) + draw.sample(list(OPTIONS), 6) for n in range(combined))
    for names in [*([name] for name in OPTIONS if alone), *mixes]:
        options = {name: OPTIONS[name](draw) for name in names}
        yield draw.choice([*USERS, *["heavy"] * 8]), {"explore": False} | options


def by_item(frame, column):
    return dict(zip(frame["item_id"], frame[column], strict=True))


def check_recommend(reader, truth, user, options, exact):
    """Returns the share of the reference's page that was served."""
    feed, page = FEED if "feed" in options else {}, reader.recommend([user], **options)
    k, eligible = options.get("k", feed.get("k", 10)), truth.eligible(user, options)
    caps = [*options.get("max_per", {}).items(), *feed.get("max_per", {}).items()]
    boosts = [*options.get("boost", []), *feed.get("boost", [])]
    same_user = {name: options.get(name) for name in ("history", "after")}
    same_user |= {name: feed.get(name, {}) | options.get(name, {}) for name in ("context", "objectives")}
    everything = reader.recommend([user], 10_000, include_watched=True, explore=False, **same_user)
    scores, values = by_item(everything, "score"), by_item(everything, "value")
    for boost in boosts:
        for item in (item for item in eligible if truth.matches(item, boost["only"])):
            values[item] *= boost["by"] if values[item] > 0 else 1 / boost["by"]

    served = page["item_id"].to_list()
    assert len(set(served)) == len(served) <= k and set(served) <= eligible
    assert all(truth.fits(item, served[:n], caps) for n, item in enumerate(served))
    assert len(served) == k or not any(truth.fits(item, served, caps) for item in eligible - {*served})
    assert page["value"].is_sorted(descending=True)
    assert page["value"].to_list() == pytest.approx([values[item] for item in served], rel=1e-3, abs=1e-3)
    check_fields(truth, page, [*feed.get("fields", []), *options.get("fields", [])])
    assert ("because" in page.columns) == ("explain" in options)
    if "explain" in options:
        watched = {*options.get("history", {*truth.watched[user]} - truth.hidden[user]), options.get("after")} - {None}
        for item, because in zip(served, page["because"].to_list(), strict=True):
            assert {*because} <= watched - {item} and bool(because) == bool(watched - {item})

    expected, left, depth = [], sorted(eligible, key=scores.get, reverse=True), max(k, CANDIDATES)
    while left and len(expected) < k:
        candidates = {*left[:depth]}
        for only in (boost["only"] for boost in boosts if boost["by"] > 1):
            candidates |= {*itertools.islice((item for item in left if truth.matches(item, only)), depth)}
        for item in sorted(candidates, key=values.get, reverse=True):
            expected += [item] * (len(expected) < k and truth.fits(item, expected, caps))
        left = [item for item in left if item not in candidates and truth.fits(item, expected, caps)]
    if options["explore"]:
        return None
    if exact:  # Values are compared, as two items may tie.
        best = sorted(map(values.get, expected), reverse=True)
        assert page["value"].to_list() == pytest.approx(best, rel=1e-3, abs=1e-3)
    return len({*served} & {*expected}) / len(expected) if expected else None


def check_fields(truth, page, fields):
    assert [name for name in page.columns if name in VALUES] == list(dict.fromkeys(fields))
    for field in fields:
        known = [truth.items[item].get(field) for item in page["item_id"]]
        assert page[field].to_list() == [str(x).lower() if isinstance(x, bool) else x for x in known]


def check_best(found, column, scores, k, exact):
    """`scores` has all eligible items. Returns the share of the best that was found."""
    best = sorted(scores.values(), reverse=True)[:k]
    assert found["item_id"].is_unique().all() and len(found) == len(best)
    assert found[column].to_list() == pytest.approx([scores[item] for item in found["item_id"]], abs=1e-4)
    assert not exact or found[column].to_list() == pytest.approx(best, abs=1e-4)
    return (found[column] >= best[-1] - 1e-4).mean() if best else None


def check_retrieve(reader, truth, vectors, user, options, exact):
    options = {name: options[name] for name in options if name in RetrieveOptions.model_fields}
    [query] = reader.user_vectors([user], **{x: options.get(x) for x in UserOptions.model_fields})["vector"].to_numpy()
    found = reader.retrieve([user], **options)
    check_fields(truth, found, options.get("fields", []))
    scores = {item: vectors[item] @ query for item in truth.eligible(user, options)}
    return check_best(found, "score", scores, options.get("k", 200), exact)


def check_similar(reader, truth, directions, item, options):
    """The index only nominates, so the result is the best for certain only if all eligible items are nominated."""
    options = {name: options[name] for name in options if name in ItemOptions.model_fields}
    found = reader.similar(item, **options)
    check_fields(truth, found, options.get("fields", []))
    cosines = {other: directions[other] @ directions[item] for other in truth.eligible(None, options) - {item}}
    return check_best(found, "similarity", cosines, options.get("k", 10), len(cosines) <= 500)


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "approximate"])
def test_every_option_alone_and_combined(exact, monkeypatch):
    monkeypatch.setattr(index, "FEW", 50)  # Else any filter of so small a catalogue is searched exactly.
    monkeypatch.setattr(attribute_index, "_STALE_SHARE", 1 / 20)
    draw, truth, shares = random.Random(exact), Truth(), defaultdict(list)
    features = {"premium": {"kind": "category", "owner": "item"}, "rating": {"kind": "number", "owner": "item"}}
    rules = f"serving.candidates={CANDIDATES}", "objectives.like=10", f"index.exact_up_to={5000 if exact else 1000}"
    with Trainer(Config.load(None, [*SMALL, *rules], features=features, feeds={"home": FEED}), "model") as trainer:
        trainer.feed(truth.take(first_events(draw)))
        trainer.model.indexer.finish()
        trainer.publish(whole=True)
        reader = Recommender.open("model")
        assert bool(reader._served.model.indexer.index.lists) != exact and trainer.ranker.samples
        for seconds, edits in ((1910, 0), (1920, 30), (1930, 150)):  # The edits are too few to merge, and then enough.
            trainer.feed(truth.take(later_events(draw, seconds, edits)))
            trainer.publish()
            reader.refresh()
            exported = reader.item_vectors()
            assert {*exported["item_id"]} == truth.items.keys() - truth.withdrawn
            vectors = dict(zip(exported["item_id"], exported["vector"].to_numpy(), strict=True))
            directions = {x: vector[:-1] / np.linalg.norm(vector[:-1]).clip(1e-12) for x, vector in vectors.items()}
            placed = [item for item, direction in directions.items() if direction.any()]
            for user, options in requests(draw, 15, alone=not edits):
                shares["recommend"].append(check_recommend(reader, truth, user, options, exact))
                shares["retrieve"].append(check_retrieve(reader, truth, vectors, user, options, exact))
                shares["similar"].append(check_similar(reader, truth, directions, draw.choice(placed), options))
        check_a_batch_of_different_options(reader, list(requests(draw, 10)))
    for name, found in shares.items():
        assert pl.Series(found, dtype=pl.Float64).mean() > 0.9, name


def check_a_batch_of_different_options(reader, asked):
    plans = [reader._planner.plan(RecommendOptions.read(options)) for _, options in asked]
    batch = reader._steps.batch(hash_text(pl.Series([user for user, _ in asked])), plans)
    for (user, options), page in zip(asked, reader._steps.recommend(batch), strict=True):
        assert page.values == pytest.approx(reader.recommend([user], **options)["value"].to_numpy(), rel=1e-3, abs=1e-3)


def test_max_per_counts_every_value_of_a_long_list():
    items = [event("item", 0, None, item, tags=[*(f"{item}{n}" for n in range(9)), "shared"]) for item in "abc"]
    with Trainer(configured(*SMALL), "model") as trainer:
        trainer.feed([*items, event("item", 0, None, "d", tags=["other"])])
        page = trainer.recommender().recommend(["u"], max_per={"tags": 2})["item_id"]
    assert len(page) == 3 and "d" in page


def test_a_filter_sees_every_value_of_a_long_list():
    tags = [f"t{n}" for n in range(20)]
    with Trainer(configured(*SMALL), "model") as trainer:

        def found(condition):
            return set(trainer.recommender().retrieve(["u"], only={"tags": condition})["item_id"])

        trainer.feed([event("item", 0, None, item, tags=tags[:n]) for item, n in (("a", 3), ("b", 8), ("c", 20))])
        assert found(["t7"]) == {"b", "c"} and found(["t8"]) == {"c"} and found({"not": ["t19"]}) == {"a", "b"}
        trainer.feed([event("item", 1, None, item, tags=tags[:n]) for item, n in (("b", 20), ("c", 9))])
        assert found(["t8"]) == {"b", "c"} and found({"not": ["t19"]}) == {"a", "c"}
