"""Every computed feature against its oracle."""

import itertools
import math
import random
from collections import defaultdict

import numpy as np
import pytest

from harness.helpers import KEEP_ALL, START, clean, configured, event, sample, shown, time_passes, watch
from nextwatch.core.hashing import key_of
from nextwatch.stream.features.ranker_features import TOWER_SCORES
from nextwatch.stream.pipeline import Pipeline
from tests.stream import oracles

WINDOW, LENGTH = 3000, 120_000
# The short user_window keeps the busiest user from being damped as abnormal.
RULES = f"join.window={WINDOW}", "join.horizon=9000", "sampling.user_window=1h", "history=12", "objectives.like=1"
CONFIG = configured(KEEP_ALL, *RULES)
SCENES, LANGUAGES = ["home", "next", None], ["en", "sv", None]


def random_stream(dice):
    """Pages fall on whole hundreds of seconds, so that many share an instant or lie just a session or a day apart."""
    events = time_passes(0, LENGTH + 2 * WINDOW, WINDOW // 30)
    for n in range(25):
        attributes = {
            "channel": dice.choice(["c1", "c2", "c3", None]),
            "tags": dice.sample(["t1", "t2", "t3", "t4"], dice.randrange(3)),
            "language": dice.choice(LANGUAGES),
            "duration_seconds": dice.choice([None, 15, 30, 33, 60, dice.randrange(5, 900)]),
            "published_at": dice.choice([None, START - dice.randrange(10**7)]),
        }
        events.append(event("item", 0, None, f"v{n}", **attributes))
    events += [event("user", 0, f"u{n}", None, user_language=LANGUAGES[n % 3]) for n in range(6)]
    for page in range(190):
        # The first two users outgrow what is remembered: one in watches first, and one in impressions.
        number, at = dice.choices(range(6), [7, 7, 2, 1, 1, 0.5])[0], 100 * dice.randrange(20, LENGTH // 100)
        user, scene, all_shown = f"u{number}", dice.choice(SCENES), dice.random() < 0.85
        if dice.random() < 0.4:
            events.append(event("search", at, user, None, query=f"q{page} {dice.choice(['', 'jazz', 'live rock'])}"))
        for position, item in enumerate(dice.sample(range(25), dice.randint(1, 5)), 1):
            keys, watched = {"user": user, "item": f"v{item}", "request_id": f"r{page}"}, dice.random()
            if all_shown:
                outcome = {"watch_seconds": dice.randint(1, 99)} if watched < 0.05 else {}
                events.append(shown(at, **keys, scene=scene, position=position if page % 5 else None, **outcome))
                if dice.random() < 0.2:
                    events.append(event("action", at + dice.randrange(WINDOW * 3 // 2) + 0.25, **keys, action="like"))
            if 0.05 < watched < (0.8 if number == 0 else 0.3):
                delays = sorted({dice.choice([0, 100, dice.randrange(WINDOW * 3 // 2) + 0.5]) for _ in range(2)})
                delays[1:] = [delay // 1 + 0.5 for delay in delays[1:]]  # No progress report ties with a page.
                for delay, seconds in zip(delays, sorted(dice.sample(range(1, 500), 2)), strict=False):
                    events.append(watch(at + delay, **keys, watch_seconds=seconds, scene=None if all_shown else scene))
    return sorted(events, key=lambda sent: sent["ts"])


def computed(pipeline):
    """For each kind of sample, the place of each computed number, and the span of each computed list."""
    layout, attributes = pipeline.features.layout, {a.name for a in pipeline.features.schema.attributes} | {"item_id"}

    def places(values, keys):
        spans = defaultdict(list)
        for place, (_, name, _) in enumerate(keys):
            spans[name].append(place)
        numbers = {name: place for place, name in enumerate(values) if name not in {*attributes, *TOWER_SCORES}}
        return numbers, {name: span for name, span in spans.items() if name not in attributes}

    return {
        "impression": places(layout.impression_values, layout.impression_keys),
        "watch": places(layout.watch_values, layout.watch_keys),
    }


def test_every_computed_feature_has_an_oracle():
    numbers, lists = zip(*computed(Pipeline(CONFIG, print)).values(), strict=True)
    assert set().union(*numbers) == oracles.NUMBERS.keys()
    assert set().union(*lists) == oracles.LISTS.keys()


@pytest.mark.parametrize("seed", range(4))
def test_every_computed_feature_agrees_with_its_oracle(seed):
    dice = random.Random(seed)
    events, pipeline = random_stream(dice), Pipeline(CONFIG, pytest.fail)
    rows, places = {"impression": [], "watch": []}, computed(pipeline)
    for chunk in clean(events, CONFIG).iter_slices(dice.choice([37, 200, 10_000])):
        samples = pipeline.process(chunk)
        for kind, found in (("impression", samples.shown), ("watch", samples.watches)):
            rows[kind] += zip(found.keys.tolist(), found.values.tolist(), strict=True)

    numbers, keys_of = defaultdict(list), defaultdict(set)
    for kind, moment in oracles.moments(events, WINDOW):
        keys, values = rows[kind].pop(0)
        for name, place in places[kind][0].items():
            expected = oracles.NUMBERS[name](moment)
            numbers[kind, name].append((values[place], math.nan if expected is None else expected))
        for name, span in places[kind][1].items():
            keys_of[name] |= set(
                itertools.zip_longest(oracles.LISTS[name](moment)[: len(span)], [keys[n] for n in span])
            )
    assert rows == {"impression": [], "watch": []}

    for name, pairs in numbers.items():
        found, expected = np.array(pairs).T
        np.testing.assert_allclose(found, expected, rtol=1e-4, err_msg=str(name))
        assert np.nanstd(expected) > 0, name
    assert np.max(numbers["watch", "known_watches"]) == 64 and np.max(numbers["watch", "known_impressions"]) == 128
    for name, pairs in keys_of.items():  # Each text has one key, which is its own, and absence has 0.
        assert len(pairs) == len(dict(pairs)) == len({key for _, key in pairs}) > 2 and (None, 0) in pairs, name
    for name in ("history", "earlier_watches", "recently_shown", "search_tokens"):
        assert all(key == key_of(text) for text, key in keys_of[name] if text)


def test_a_watch_that_arrives_before_its_impression_does_not_give_itself_away():
    keys = {"item": "early", "request_id": "r"}
    events = [event("item", 0, None, item) for item in ("early", "other")] + time_passes(0, 100)
    events += [watch(101, **keys), shown(100, "v", "other"), shown(100, **keys)]
    other, early = sample(events, KEEP_ALL).samples.select("watched", "^.*_lift$").rows(named=True)
    assert (other.pop("watched"), early.pop("watched")) == (False, True) and early == pytest.approx(other)


def test_a_feature_may_have_the_name_of_a_computed_one():
    samples = sample([shown(0, trend_lift=7)], KEEP_ALL, "features.trend_lift={kind='number', owner='item'}").samples
    assert samples.select("trend_lift", "trend_lift.computed").row(0) == (7, 1)
