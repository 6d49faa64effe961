"""An item that nobody has been shown is placed by its words or its vector."""

import importlib
import shlex

import numpy as np
import polars as pl
import pytest

from harness.helpers import SMALL, START, as_flags, configured, nextwatch
from nextwatch import Recommender, Trainer
from tests.conftest import unavailable

TOPICS, OLD, NEW, USERS = 4, 10_000, 40, 200  # With many impressions of each item, its counters would tell all.
IDS = np.arange(OLD + NEW)
TOPIC, BRIEF = IDS % TOPICS, IDS // TOPICS % 2  # User n likes topic n % TOPICS, and soon stops a brief item.


def impressions(count, items):
    random = np.random.default_rng(0)
    users, shown = random.integers(USERS, size=count), random.integers(items, size=count)
    watched = random.random(count) < np.where(users % TOPICS == TOPIC[shown], 0.9, 0.02)
    seconds = watched * np.where(BRIEF[shown], 10, 100)
    return pl.DataFrame({"ts": START + np.arange(count), "user_id": users, "item_id": shown, "watch_seconds": seconds})


def titles(topics, lengths, separator):
    return [separator.join([topics[TOPIC[n]], f"{n}", lengths[BRIEF[n]]]) for n in IDS]


def vectors():
    random = np.random.default_rng(0)
    directions = random.normal(size=(TOPICS + 2, 96))
    return directions[TOPIC] + directions[TOPICS + BRIEF] + random.normal(size=(len(IDS), 96))


CONTENT = {
    "title": titles(["Live jazz", "Football goals", "Easy cooking", "Chess openings"], ["(full)", "(teaser)"], " "),
    "about": titles(["爵士音乐会", "足球比赛", "ทำอาหาร", "チェス入門"], ["完整", "预告"], ""),
    "embedding": vectors(),
}
FEATURES = {"about": "text", "embedding": "vector"}


@pytest.fixture(scope="module", params=CONTENT)
def served(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("cold")
    rules = [f'features.{name}={{kind="{FEATURES[name]}", owner="item"}}'] if name in FEATURES else []
    items = pl.DataFrame({"item_id": IDS, name: CONTENT[name]}).with_columns(type=pl.lit("item"))
    events = impressions(30_000, OLD).with_columns(watched=pl.col("watch_seconds") > 0)
    with Trainer(configured(*SMALL, *rules, "ranker.learning_rate=0.005"), folder) as trainer:
        trainer.feed(items[:OLD].with_columns(ts=START))
        trainer.feed(events)
        trainer.feed(items[OLD:].with_columns(ts=events["ts"].max()))
    return Recommender.open(folder)


def topics_of(ids):
    return TOPIC[ids.cast(int).to_numpy()]


def test_new_items_are_retrieved_for_those_who_like_their_topic(served):
    found = served.retrieve(range(40), NEW // TOPICS, exclude=range(OLD))
    assert (topics_of(found["item_id"]) == topics_of(found["user_id"])).mean() > 0.8


def test_a_new_item_is_similar_to_those_of_its_topic(served):
    assert np.mean([topics_of(served.similar(item)["item_id"]) == TOPIC[item] for item in IDS[OLD:]]) > 0.8


def test_the_ranker_tells_how_long_a_new_item_will_be_watched(served):
    """The towers see no seconds, so the ranker must read the content itself."""
    scores = served.score({"user_id": TOPIC[OLD:], "item_id": IDS[OLD:]})
    seconds = (scores["expected_watch_seconds"] / scores["watch_probability"]).to_numpy()
    assert seconds[BRIEF[OLD:] == 0].mean() > 2 * seconds[BRIEF[OLD:] == 1].mean()


KNOWN = [
    ["Miles Davis plays trumpet", "Late goal wins the cup final", "How to bake sourdough bread", "NASA lands on Mars"],
    ["Blues guitar solo", "Best penalty saves", "Quick pasta dinner", "Rings of Saturn"],
    ["Piano concerto in full", "Arsenal beat Chelsea", "Chicken curry recipe", "Inside black holes"],
]
UNSEEN = [
    ["A saxophone melody", "Soccer striker scores", "Cooking vegetable soup", "Astronauts orbiting a planet"],
    ["Jazz band performs live", "Premier League highlights", "Homemade pizza dough", "Telescope finds distant galaxy"],
    ["Violin sonata", "Goalkeeper stops a free kick", "Spicy noodles for lunch", "Jupiter's icy moons"],
]


def test_the_example_places_titles_that_share_no_word_with_any_other():
    try:
        example = importlib.import_module("examples.embed_titles")
    except ModuleNotFoundError as error:
        unavailable(f"{error}; install the examples extra")
    names = [*np.ravel(KNOWN), *np.ravel(UNSEEN), None]
    pl.DataFrame({"item_id": IDS[: len(names)], "title": names}).write_csv("videos.csv")
    impressions(8000, np.size(KNOWN)).filter(pl.col("watch_seconds") > 0).write_csv("log.csv")
    embed, replay = (shlex.split(line) for line in example.__doc__.splitlines()[2:])
    example.main(*embed[2:])
    assert nextwatch(*replay[1:], *as_flags(*SMALL), "--json").json["rejected"] == 0
    served = Recommender.open("model")
    known = {"item_id": list(range(np.size(KNOWN)))}
    unseen = np.size(KNOWN) + np.arange(np.size(UNSEEN))
    nearest = pl.concat(served.similar(item, 1, only=known) for item in unseen)
    # A vector is hashed to 64 tokens, which can lose a faint likeness. By chance, a quarter would be right.
    assert (topics_of(nearest["item_id"]) == TOPIC[unseen]).mean() >= 0.75
