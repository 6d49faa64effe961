"""Feeds, up next, readable answers and export, through Python, HTTP and the command line. See also test_options.py."""

import json
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness import postgres
from harness.helpers import SMALL, configured, event, nextwatch, simulated, wait_for, watch
from harness.threads import on_ranks
from nextwatch import ConfigError, InputError, Recommender, Trainer
from nextwatch.options import UserOptions
from tests.conftest import or_skip
from tests.nextwatch.test_server import serving

HOME = 'feeds.home={k=4, only={published_at={min=2025-12-10T00:00:00Z}}, max_per={channel=1}, fields=["tags"]}'
OPTIONS = {
    "k": 6,
    "feed": "home",
    "only": {"language": {"not": ["zh"]}, "duration_seconds": {"min": 30}},
    "exclude": ["jazz-2", "jazz-10"],
    "history": ["cooking-0", "jazz-2"],
    "after": "jazz-18",
    "context": {"scene": "home"},
    "objectives": {"watch": 60},
    "boost": [{"only": {"tags": "travel"}, "by": 3}],
    "max_per": {"tags": 2},
    "fields": ["channel", "duration_seconds"],
    "include_watched": True,
    "explore": False,
    "explain": True,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("feeds") / "model"
    with Trainer(configured(*SMALL, HOME), folder) as trainer:
        trainer.feed(simulated(12_000, items=200))
    return folder


@pytest.fixture(scope="module")
def reader(model):
    return Recommender.open(model)


@pytest.fixture
def client(model):
    with serving(model.parent, "--workers", 1) as client:
        wait_for(lambda: client.health() == 200)
        yield client


def test_the_command_line_takes_every_option(model, reader):
    flags = []
    for name, value in OPTIONS.items():
        flag = "-k" if name == "k" else "--" + name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(flag if value else flag.replace("--", "--no-"))
        elif name in ("exclude", "history", "fields"):
            flags += [word for one in value for word in (flag, one)]
        else:
            flags += [flag, value if isinstance(value, str) else json.dumps(value)]
    expected = reader.recommend(["u1"], **OPTIONS).to_dicts()
    assert nextwatch("recommend", "u1", "-m", model, "--json", *flags).json == expected and len(expected) == 6
    [first, *_] = nextwatch("recommend", "u1", "-m", model, "--json", "--fields", "published_at").json
    assert first["published_at"].endswith("+00:00")
    result = nextwatch("recommend", "u1", "-m", model, "--only", "tags=jazz")
    assert result.status == 2 and "--only" in result.err and "JSON" in result.err


def test_http_takes_every_option(client, reader):
    narrow, user = {name: OPTIONS[name] for name in ("k", "only", "exclude", "fields")}, {"user_ids": ["u1"]}

    def same(items, frame):
        assert_frame_equal(pl.DataFrame(items), frame.drop("user_id", strict=False), check_dtypes=False, rel_tol=1e-3)

    same(client.ok("/recommend", user | OPTIONS)["results"][0]["items"], reader.recommend(["u1"], **OPTIONS))
    asked = {"feed": "home", "after": "jazz-2", "fields": "language", "explain": True}
    same(client.ok("/recommend", user_id="u1", **asked)["items"], reader.recommend(["u1"], **asked))
    same(client.ok("/retrieve", user | narrow)["results"][0]["items"], reader.retrieve(["u1"], **narrow))
    same(client.ok("/similar", {"item_id": "jazz-2"} | narrow)["items"], reader.similar("jazz-2", **narrow))
    same(client.ok("/similar", item_id="jazz-2", fields="tags")["items"], reader.similar("jazz-2", fields="tags"))
    [found] = client.ok("/user_vectors", user | {"after": "jazz-2"})["results"]
    assert found["vector"] == pytest.approx(reader.user_vectors(["u1"], after="jazz-2")["vector"][0], abs=1e-4)
    for path, body, query, words in [
        ("/recommend", None, {"user_id": "u1", "feed": "hmoe"}, "'hmoe' is none of home"),
        ("/recommend", user | {"max": 1}, {}, "'max' is none of"),
        ("/retrieve", {"user_ids": ["u"] * 501}, {}, "at most 100000"),
        ("/similar", {"item_id": "a", "k": 1001}, {}, "less than or equal to 1000"),
    ]:
        status, answer = client.ask(path, body, **query)
        assert status == 422 and words in answer["detail"]
    description = client.ok("/openapi.json")
    assert "within" in str(description["paths"]["/recommend"]["post"]) and "$defs" not in str(description)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"onyl": {}}, "'onyl' is none of .*only"),
        ({"only": {"title": "jazz"}}, "only: 'title' is none of channel, .*published_at, item_id"),
        ({"only": {"tags": {"gte": 1}}}, "only.tags: 'gte' is none of in, not, min, max, within"),
        ({"only": {"tags": {"min": 1}}}, "only.tags: 'min' is none of in, not$"),
        ({"only": {"duration_seconds": {"within": "1h"}}}, "'within' is none of in, not, min, max$"),
        ({"only": {"duration_seconds": {"min": "1 or 1=1"}}}, "'1 or 1=1' is not a valid duration_seconds"),
        ({"only": {"duration_seconds": {"min": float("nan")}}}, "not a valid duration_seconds"),
        ({"only": {"published_at": {"within": "2 days"}}}, "'2 days' is not a duration"),
        ({"only": {"published_at": {"max": "soon"}}}, "'soon' is not a valid published_at"),
        ({"only": {"duration_seconds": 123456789}}, "only.duration_seconds: numbers from 16,777,216 on are rounded"),
        ({"only": {"tags": {}}}, "only.tags: give values"),
        ({"only": {"tags": None}}, "only.tags: give values"),
        ({"max_per": {"duration_seconds": 1}}, "max_per: 'duration_seconds' is none of channel, language, tags$"),
        ({"max_per": {"channel": 0}}, "max_per.channel: .* 1"),
        ({"boost": [{"only": {"colour": "red"}, "by": 2}]}, "boost.only: 'colour' is none of"),
        ({"boost": [{"only": {}, "by": float("nan")}]}, "boost.0.by"),
        ({"boost": [{"only": {}, "by": 2}] * 17}, "at most 16"),
        ({"fields": ["geo"]}, "fields: 'geo' is none of channel, .*title"),
        ({"after": ["a", "b"]}, "not a valid item_id"),
    ],
)
def test_a_wrong_option_is_named_with_the_valid_ones(reader, options, words):
    with pytest.raises(InputError, match=words):
        reader.recommend(["u1"], **options)


def test_feeds_are_checked_at_the_start_and_a_server_may_replace_one(model):
    with pytest.raises(ConfigError, match=r"feeds\.home: 'onyl' is none of"):
        configured("feeds.home.onyl.tags='jazz'")
    with pytest.raises(ConfigError, match=r"feeds\.home: only: 'colour' is none of"):
        Trainer(configured(*SMALL, "feeds.home.only.colour='red'"), "new")
    own = Recommender.open(model, configured("feeds.home.k=2", "feeds.jazz.only.tags='jazz'"))
    assert own.recommend(["u1"], feed="home").shape == (2, own.recommend(["u1"]).width)
    assert own.recommend(["u1"], feed="jazz")["item_id"].str.starts_with("jazz").all()


def test_after_goes_before_the_users_own_watches(reader):
    features = reader._served.features

    def history_of(user, **options):
        batch = next(reader._batches([user], reader._planner.plan(UserOptions(**options))))[1]
        keys = features.queries(batch.events, batch.watches).keys[0, slice(*features.layout.history)]
        return features.catalogue.ids(features.catalogue.rows(keys)).to_list()[::-1]

    user = next(f"u{n}" for n in range(200) if 3 < len(reader.history(f"u{n}")) < 20)
    own = reader.history(user)
    assert history_of(user, after=own[0]) == [*own, own[0]] and history_of(user, after=own[-1]) == own
    assert history_of(user, after=own[0], history=own[1:3]) == [*own[1:3], own[0]]
    assert history_of(user, after=own[2], history=own[1:3]) == own[1:3]
    plain, after = (reader.recommend([user], 200, **options) for options in ({}, {"after": own[0]}))
    assert (plain.join(after, "item_id").select(pl.col("value") != pl.col("value_right")).mean()).item() > 0.9


def test_because_names_watches_of_the_items_own_topic(reader):
    history = [f"{topic}-{n + 8 * m}" for n, topic in enumerate(["cooking", "football", "jazz"]) for m in range(2)]
    page = reader.recommend(["new"], 30, history=history, only={"tags": ["cooking", "football", "jazz"]}, explain=True)
    topics = (page["item_id"].str.head(4), page["because"].list.first().str.head(4))
    assert (topics[0] == topics[1]).mean() > 0.8 and page["because"].list.len().max() <= 3


def test_boosts_and_caps_hold_before_the_ranker_has_learned():
    with Trainer(configured(*SMALL), "model") as trainer:
        assert trainer.recommender().recommend(["u"], **OPTIONS | {"feed": None}).is_empty()
        assert trainer.recommender().item_vectors().is_empty()
        trainer.feed([watch(n, f"u{n}", f"v{n % 5 * (n % 2)}", channel=f"c{n % 5 * (n % 2) % 2}") for n in range(50)])
        trainer.feed([event("item", 50, None, "plain")])
        page = trainer.recommender().recommend(
            ["u"], boost=[{"only": {"item_id": "v3"}, "by": 1000}], max_per={"channel": 1}
        )
    assert page["item_id"].to_list() == ["v3", "v0", "plain"] and page["value"].is_null().all()


@pytest.mark.parametrize("ranks", [1, 2])
def test_fields_follow_the_newest_event_and_leave_with_their_item(ranks):
    rules = *SMALL, "threads=1", "memory.items=60kB", "features.score={kind='number', owner='item'}"
    feeds = [
        [watch(n / 100, f"u{n % 9}", f"old{n}", title="Gone", channel="gone") for n in range(100)],
        [watch(1 + n / 100, f"u{n % 9}", f"v{n}") for n in range(300)],
        [watch(10, "u1", "a", title="First", tags=["x", "y"]), watch(11, "u2", "b", title="Bee", score=0.1)],
        [watch(12, "u3", "a", title="Second"), event("item", 5, None, "a", title="Late", channel="fills a gap")],
        [watch(13, "u4", "b", title="BEE!"), watch(14, "u5", "c", title="é" * 5000)],
    ]

    def train(team):
        with Trainer(configured(*rules), "model", team) as trainer:
            for events in feeds:
                trainer.feed(events)

    on_ranks(ranks, train)
    items = Recommender.open("model").retrieve(["new"], fields=["title", "channel", "tags", "score"])
    found = {row[1]: row[3:] for row in items.rows() if not row[1].startswith("old")}
    assert found.pop("a") == ("Second", "fills a gap", ["x", "y"], None)
    assert found.pop("b") == ("BEE!", None, None, 0.1) and found.pop("c")[0] == "é" * 1000
    assert len(items) < 200 and {*found.values()} == {(None,) * 4} and items.columns[-1] == "item_score"


def test_pgvector_gives_our_top_ten_from_the_export(model, reader):
    programs, users = or_skip(postgres.find_programs), ["u1", "u2", "u3", "stranger"]
    assert nextwatch("export", "-m", model, "-o", "items.csv").status == 2 and not Path("items.csv").exists()
    count = nextwatch("export", "-m", model, "-o", "items.parquet", "--json").json["items"]
    items = pl.read_parquet("items.parquet")
    assert len(items) == count > 150 and (items["tags"].list.first() == items["item_id"].str.extract("(.*)-")).all()
    lines = "".join(f"{item}\t{vector}\t{x}\n" for item, vector, x in items["item_id", "vector", "language"].rows())
    with postgres.database(programs) as sql:
        sql("CREATE EXTENSION vector; CREATE TABLE items (item_id text, vector vector(16), language text);")
        sql(f"COPY items FROM STDIN;\n{lines}\\.\n")
        for user, vector in reader.user_vectors(users).rows():
            for where, only in (("true", {}), ("language = 'sv'", {"language": "sv"})):
                distance = f"vector <#> '{vector}'"
                found = sql(f"SELECT item_id, -({distance}) FROM items WHERE {where} ORDER BY {distance} LIMIT 10")
                ids, scores = zip(*(line.split("|") for line in found), strict=True)
                ours = reader.retrieve([user], 10, only=only, include_watched=True)
                assert list(ids) == ours["item_id"].to_list()
                assert list(map(float, scores)) == pytest.approx(ours["score"].to_list(), abs=1e-4)
