"""`nextwatch serve`, in a process of its own, beside a trainer in this one."""

import contextlib
import http.client
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest

from harness.broker import free_port
from harness.helpers import SMALL, background, configured, event, nextwatch, simulated, wait_for, watch
from nextwatch import InputError, Trainer
from nextwatch.options import RecommendOptions
from nextwatch.serving import steps
from nextwatch.storage.kept import roll_back

MARKUP = "<img src=x onerror=alert(1)>"
PAIR = {"user_id": "u1", "item_id": "jazz-2"}
LARGEST = {"user_ids": [f"u{n % 200}" for n in range(1000)], "k": 100}


def nested(depth):
    return {"in": nested(depth - 1)} if depth else 1


class Client:
    def __init__(self, port):
        self.port = port

    def ask(self, path, body=None, headers=None, **query):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            headers = {"Content-Type": "application/json"} | (headers or {})
            connection.request("GET" if body is None else "POST", f"{path}?{urlencode(query)}", data, headers)
            response = connection.getresponse()
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()

    def ok(self, path, body=None, **query):
        status, answer = self.ask(path, body, **query)
        assert status == 200, answer
        return answer

    def health(self):
        with contextlib.suppress(ConnectionError):
            return self.ask("/healthz")[0]


@contextlib.contextmanager
def serving(folder, *flags, **options):
    client = Client(free_port())
    with background(
        "serve", "-m", folder / "model", "--port", client.port, *flags, log=folder / "log.txt", **options
    ) as server:
        wait_for(lambda: client.health() or server.poll() is not None)
        client.process = server
        yield client
        server.terminate()
        assert server.wait(10) == 0


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with serving(folder, "--workers", 2) as client:
        assert client.health() == 503 and client.ask("/recommend", user_id="u1")[0] == 503
        with Trainer(configured(*SMALL, "publish.every=1d", "objectives.like=30"), folder / "model") as trainer:
            trainer.feed(simulated(40_000))
            trainer.publish()
            trainer.jobs.report()
            wait_for(lambda: "nextwatch_serving_workers 2.0" in client.ok("/metrics"))
            yield client, trainer


@pytest.fixture
def client(site):
    return site[0]


@pytest.fixture
def trainer(site):
    return site[1]


def happen(client, trainer, *events):
    trainer.feed([one | {"ts": trainer.pipeline.clock.now // 1000 + 1} for one in events])
    trainer.publish()
    wait_for(lambda: client.ok("/history", user_id="u")["version"] == trainer.publisher.version, 10)


def ids(items):
    return [item["item_id"] for item in items]


def test_a_request_can_weigh_the_objectives_and_turn_exploration_off(client, trainer):
    options = {"objectives": {"like": 5000, "watch_seconds": 0}, "explore": False}
    expected = trainer.recommender().recommend(["u1"], **options).drop("user_id").to_dicts()
    items = client.ok("/recommend", {"user_ids": ["u1"]} | options)["results"][0]["items"]
    assert items == [pytest.approx(item) for item in expected]
    greedy = trainer.recommender().recommend(["u1"], explore=False)["item_id"].to_list()
    assert ids(client.ok("/recommend", user_id="u1", explore="false")["items"]) == greedy != ids(items)
    asked = {"pairs": [PAIR, PAIR | {"item_id": "never met"}], "objectives": options["objectives"]}
    scores = client.ok("/score", asked)["scores"]
    assert [score["known"] for score in scores] == [True, False]
    assert scores[0]["value"] == pytest.approx(5000 * scores[0]["like_probability"], rel=1e-5)
    for objectives in ({"share": 1}, {"like": "much"}, {"like": 1e300}):
        status, answer = client.ask("/recommend", {"user_ids": ["u1"], "objectives": objectives})
        assert status == 422 and "objectives" in str(answer)


def test_http_answers_as_python_does_and_changes_nothing(client, trainer):
    files = {path: path.stat().st_mtime_ns for path in trainer.directory.path.rglob("*")}
    expected = trainer.recommender().recommend(["u1"], 7).drop("user_id").to_dicts()
    answer = client.ok("/recommend", user_id="u1", k=7)
    assert answer["version"] == trainer.publisher.version and answer["items"] == [pytest.approx(x) for x in expected]
    pairs = [{"user_id": "u1", "item_id": item} for item in ids(expected)]
    seconds = [score["expected_watch_seconds"] for score in client.ok("/score", {"pairs": pairs})["scores"]]
    assert seconds == pytest.approx([item["expected_watch_seconds"] for item in expected], rel=1e-4)
    assert files == {path: path.stat().st_mtime_ns for path in trainer.directory.path.rglob("*")}


def test_a_batch_keeps_its_order_its_filters_and_its_ids_as_text(client):
    ask = {"user_ids": ["u2", 42, "007", "42.0"], "k": 3, "only": {"tags": ["jazz"]}, "context": {"scene": "home"}}
    results = client.ok("/recommend", ask)["results"]
    assert [(result["user_id"], len(result["items"])) for result in results] == [
        (x, 3) for x in ("u2", "42", "007", "42")
    ]
    best = ids(results[0]["items"])
    assert all(item.startswith("jazz") for item in best)
    assert ids(client.ok("/recommend", ask | {"exclude": best[:1]})["results"][0]["items"])[:2] == best[1:]


@pytest.mark.parametrize("topic", ["jazz", "cooking"])
def test_a_history_from_the_caller_steers_the_answer(client, trainer, topic):
    history = trainer.recommender().retrieve(["new"], 4, only={"tags": topic})["item_id"].to_list()
    found = ids(client.ok("/recommend", {"user_ids": ["new"], "k": 5, "history": history})["results"][0]["items"])
    assert not {*found} & {*history} and found != ids(client.ok("/recommend", user_id="new", k=5)["items"])
    with_it, without = (trainer.recommender().retrieve(["new"], 100, history=h) for h in (history, []))
    both = with_it.join(without, "item_id")
    gains = (both["score"] - both["score_right"]), both["item_id"].str.starts_with(topic)
    assert gains[0].filter(gains[1]).mean() > gains[0].filter(~gains[1]).mean()


def test_similar_items_share_a_topic(client):
    found = ids(client.ok("/similar", item_id="jazz-2", k=5)["items"])
    assert len(found) == 5 and "jazz-2" not in found and all(item.startswith("jazz") for item in found)
    assert client.ok("/similar", item_id="unheard of")["items"] == []


def test_watches_and_withdrawals_reach_the_server(client, trainer):
    first, second = ids(client.ok("/recommend", user_id="u5", k=2)["items"])
    happen(client, trainer, watch(0, "u5", first), event("item", 0, None, second, available=False))
    found = ids(client.ok("/recommend", user_id="u5", k=30)["items"])
    assert client.ok("/history", user_id="u5")["items"][-1] == first
    assert len(found) == 30 and not {first, second} & {*found}


def test_every_answer_is_of_one_version_while_versions_fly_by(client, trainer):
    answers, batches, truth, stop = [], [], {}, threading.Event()

    def keep_asking():
        while not stop.is_set():
            answers.append(client.ask("/recommend", user_id="u1"))
            batches.append(client.ok("/recommend", {"user_ids": ["u1"] * 200}))

    def remember():
        truth[trainer.publisher.version] = trainer.recommender().recommend(["u1"]).drop("user_id").to_dicts()

    remember()
    asker = threading.Thread(target=keep_asking)
    asker.start()
    try:
        for round in range(40):
            happen(client, trainer, *(watch(0, f"v{round}-{n}", f"jazz-{2 + 10 * (n % 3)}") for n in range(256)))
            remember()
    finally:
        stop.set()
        asker.join()
    assert {status for status, _ in answers} == {200} and len({answer["version"] for _, answer in answers}) > 20
    for _, answer in answers:
        assert answer["items"] == [pytest.approx(item) for item in truth[answer["version"]]]
    for batch in batches:
        assert batch["results"][-1]["items"] == [pytest.approx(item) for item in truth[batch["version"]]]


@pytest.mark.parametrize(
    ("path", "body", "query", "status", "words"),
    [
        ("/recommend", None, {"user_id": "u", "k": 1001}, 422, "k: Input should be less than or equal to 1000"),
        ("/recommend", None, {"user_id": ""}, 422, "not a valid user_id"),
        ("/recommend", None, {"user_id": "u", "exclude": "a"}, 422, "'exclude' is not a parameter"),
        ("/recommend", {"user_ids": ["u"] * 1001}, {}, 422, "at most 1000 items"),
        ("/recommend", {"user_ids": ["u"] * 1000, "k": 101}, {}, 422, "at most 100000"),
        ("/recommend", {"user_ids": ["u"], "only": {"colour": "red"}}, {}, 422, "'colour' is none of"),
        ("/recommend", {"user_ids": ["u"], "context": {"geo": ["a", 1]}}, {}, 422, "geo"),
        ("/recommend", {"user_ids": ["\ud800"]}, {}, 422, "not Unicode"),
        ("/recommend", {"user_ids": ["u" * 10**6], "k": 1000}, {}, 422, "at most 4096 characters"),
        ("/recommend", {"users": ["u"]}, {}, 422, "user_ids: Field required"),
        ("/recommend", "{", {}, 422, "JSON"),
        ("/score", {"pairs": [{"user_id": 1, "item_id": 2, "age": "old"}]}, {}, 422, "'old' is not a number"),
        ("/score", {"pairs": [{"user_id": 1, "item_id": 2, "age": {"a": [1]}}]}, {}, 422, "age"),
        ("/score", {"pairs": ["x" * 2**20]}, {}, 413, "at most 1048576 bytes"),
        ("/score", {"pairs": [PAIR | {"unused": nested(14)}]}, {}, 422, "at most 16 deep"),
        pytest.param("/score", "[" * 500_000, {}, 422, "at most 16 deep", id="brackets"),
        ("/score", {"pairs": [PAIR | {f"n{n}": 1} for n in range(4000)]}, {}, 422, "at most 1000 distinct names"),
        ("/score", {"pairs": [PAIR | {"tags": [["a"]]}]}, {}, 422, "tags: give a value or a list of values"),
        ("/score", {"pairs": [PAIR | {"age": "x" * 10**6}]}, {}, 422, "is not a number"),
        ("/recommend", {"user_ids": [], "context": {"geo": [1] * 10_001}}, {}, 422, "at most 10000 items"),
        ("/recommend", {"user_ids": [], "only": {f"n{n}": [None] * 9999 for n in range(17)}}, {}, 422, "only.n0"),
        pytest.param("/recommend", '{"k": ' + "9" * 10**6 + "}", {}, 422, "digits", id="digits"),
    ],
)
def test_a_wrong_request_gets_a_4xx_that_names_the_cause(client, path, body, query, status, words):
    found, answer = client.ask(path, body, **query)
    assert found == status and words in answer["detail"] and len(answer["detail"]) < 1100


def test_unused_fields_of_any_type_change_nothing(client):
    odd = [nested(13), [1, "a", [None]], "text", 10**400, {"in": []}]
    pairs = [PAIR | {"keys": value} for value in odd] + [PAIR | {f"n{n}": [n]} for n in range(990)]
    assert client.ok("/score", {"pairs": pairs})["scores"] == client.ok("/score", {"pairs": [PAIR] * 995})["scores"]


@pytest.mark.parametrize("pairs", [[PAIR | {"unused": nested(100)}], [PAIR | {f"n{n}": 1} for n in range(1001)]])
def test_python_refuses_the_same_shapes_without_waiting_for_the_lock(trainer, pairs):
    with ThreadPoolExecutor() as pool, trainer.recommender().lock:
        assert isinstance(pool.submit(trainer.recommender().score, pairs).exception(10), InputError)


def test_a_pair_is_scored_alike_beside_values_of_other_types(client):
    odd = {"tags": ["jazz"], "geo": True, "age": 30}, {"tags": "jazz,live", "geo": 1.5, "age": "61"}, {"geo": 10**40}
    alone = [client.ok("/score", {"pairs": [PAIR | one]})["scores"][0] for one in odd]
    assert client.ok("/score", {"pairs": [PAIR | one for one in odd]})["scores"] == [
        pytest.approx(score, rel=1e-4) for score in alone
    ]


def test_large_requests_are_answered_in_full_and_in_order(client, trainer):
    results = client.ok("/recommend", LARGEST)["results"]
    assert [result["user_id"] for result in results] == LARGEST["user_ids"]
    assert ids(results[-1]["items"])[:10] == ids(client.ok("/recommend", user_id="u199")["items"])
    pairs = [{"user_id": f"u{n % 199}", "item_id": "jazz-2", "age": n % 90} for n in range(10_000)]
    seconds = [score["expected_watch_seconds"] for score in client.ok("/score", {"pairs": pairs})["scores"]]
    assert seconds == pytest.approx(trainer.recommender().score(pairs)["expected_watch_seconds"].to_list(), rel=1e-4)


def test_small_requests_and_health_pass_a_queue_of_large_ones(client):
    large = {"user_ids": LARGEST["user_ids"][:96], "k": 100}
    with ThreadPoolExecutor(60) as pool:  # more than the threads that FastAPI has for routes
        queue = [pool.submit(client.ok, "/recommend", large) for _ in range(60)]
        wait_for(lambda: sum(one.done() for one in queue) >= 2)
        for path, query in {"/healthz": {}, "/metrics": {}, "/status": {}, "/recommend": {"user_id": "u1"}}.items():
            client.ok(path, **query)
        assert sum(one.done() for one in queue) < 30
    assert all(len(one.result()["results"]) == 96 for one in queue)


def test_an_answer_is_the_same_whatever_shares_its_batch(client):
    options = [{}, {"k": 3, "explain": True}, {"fields": ["tags"], "max_per": {"channel": 1}}, {"only": {"colour": 1}}]
    bodies = [{"user_ids": [f"u{n}"]} | options[n % 4] for n in range(96)]
    alone = [client.ask("/recommend", body) for body in bodies]
    with ThreadPoolExecutor(48) as pool:
        assert list(pool.map(client.ask, ["/recommend"] * len(bodies), bodies)) == alone
    assert [status for status, _ in alone] == [200, 200, 200, 422] * 24


def test_a_batch_gives_each_request_what_recommend_does(trainer):
    recommender = trainer.recommender()
    options = [{}, {"after": "jazz-2", "explain": True}, {"only": {"item_id": []}}, {"context": {"scene": "home"}}]
    requests = [(f"u{n}", options[n % 4]) for n in range(20)]
    found = recommender.recommend_each([(user, RecommendOptions(**one)) for user, one in requests])
    assert found == [(user, recommender.recommend([user], **x).drop("user_id").to_dicts()) for user, x in requests]


def test_the_first_pass_leaves_the_lists_as_they_would_be_without_it(trainer, monkeypatch):
    users, ranked, real = [f"u{n}" for n in range(200)], [], trainer.ranker.predict
    monkeypatch.setattr(trainer.ranker, "predict", lambda pairs: ranked.append(pairs.size) or real(pairs))
    quick, few = trainer.recommender().recommend(users), sum(ranked)
    monkeypatch.setattr(steps, "is_long", lambda plan, candidates: False)
    full = trainer.recommender().recommend(users)
    both = quick.join(full, ["user_id", "item_id"])
    assert few < (sum(ranked) - few) / 2 and len(both) > 0.99 * len(full)
    assert both["value"].to_list() == pytest.approx(both["value_right"].to_list(), rel=1e-5)


def test_the_short_way_to_a_page_reads_a_url_as_the_long_way_does(client):
    query = {"user_id": "4.0", "k": "3", "scene": "home", "fields": "tags", "after": "jazz-2", "explore": "no"}
    body = {
        "user_ids": [4],
        "k": 3,
        "context": {"scene": "home"},
        "fields": "tags",
        "after": "jazz-2",
        "explore": False,
    }
    assert client.ok("/recommend", **query)["items"] == client.ok("/recommend", body)["results"][0]["items"]
    assert [client.ask("/recommend", **query | {name: "?"})[0] for name in ("k", "fields", "feed")] == [422] * 3


def test_workers_map_the_model_and_follow_a_rollback(client, trainer):
    happen(client, trainer, *(watch(0, f"many-{n}", "jazz-2") for n in range(20_000)))  # The tables grow.
    for worker in psutil.Process(client.process.pid).children():
        assert sum(one.size for one in worker.memory_maps() if "memfd:nextwatch" in one.path) > 20_000 * 8 * 44
    before = client.ok("/recommend", user_id="many-7")
    roll_back(trainer.directory, kept := trainer.directory.weights.numbers()[-1], trainer=False)
    wait_for(lambda: client.ok("/recommend", user_id="u1")["pinned"] == kept)
    with ThreadPoolExecutor(8) as pool:
        pinned = list(pool.map(lambda _: client.ok("/recommend", user_id="many-7"), range(40)))
    assert pinned == [pinned[0]] * 40 and pinned[0]["items"] != before["items"]
    trainer.directory.pin.clear()
    wait_for(lambda: client.ok("/recommend", user_id="many-7") == before)


def test_a_worker_that_is_killed_loses_no_request_and_is_replaced(client):
    expected, [victim, _] = client.ok("/recommend", user_id="u1"), psutil.Process(client.process.pid).children()
    victim.suspend()  # So it has requests in hand when it dies.
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(client.ok, "/recommend", user_id="u1") for _ in range(100)]
        wait_for(lambda: sum(one.done() for one in answers) > 90)
        assert not all(one.done() for one in answers) and client.health() == 200
        victim.kill()
    assert [one.result() for one in answers] == [expected] * 100
    wait_for(lambda: "nextwatch_serving_workers 2.0" in client.ok("/metrics"))
    metrics = client.ok("/metrics")
    assert "nextwatch_worker_restarts_total 1.0" in metrics and metrics.count("process_cpu_seconds_total{worker=") == 2


def test_a_second_signal_ends_a_server_that_waits_for_a_caller_and_its_workers_end_too():
    port = free_port()
    with background("serve", "-m", "model", "--port", port, "--workers", 1) as server:
        wait_for(Client(port).health)
        [worker] = psutil.Process(server.pid).children()
        with socket.create_connection(("127.0.0.1", port)) as caller:
            caller.sendall(b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
            for _ in range(2):
                time.sleep(0.5)
                server.terminate()
            assert server.wait(10) == -signal.SIGTERM
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_the_interface_is_described_and_measured(client):
    assert {"/recommend", "/score", "/similar", "/healthz", "/metrics"} <= client.ok("/openapi.json")["paths"].keys()
    body = client.ok("/openapi.json")["paths"]["/score"]["post"]["requestBody"]["content"]["application/json"]
    assert body["schema"]["properties"]["pairs"]["items"]["required"] == ["user_id", "item_id"]
    client.ok("/recommend", user_id="u1")
    assert 'nextwatch_request_seconds_count{route="/recommend",status="200"}' in client.ok("/metrics")


def test_without_a_token_only_loopback_and_its_names_are_served(client):
    result = nextwatch("serve", "-m", "model", "--host", "0.0.0.0")
    assert result.status == 2 and "NEXTWATCH_SERVING__TOKEN" in result.err
    assert client.ask("/history", headers={"Host": "elsewhere.example"}, user_id="u1")[0] == 400


def test_a_token_guards_all_that_tells_of_users(trainer, tmp_path):
    Path("model").symlink_to(trainer.directory.path)
    with serving(tmp_path, "--workers", 1, env=os.environ | {"NEXTWATCH_SERVING__TOKEN": "8675309"}) as guarded:
        wait_for(lambda: guarded.health() == 200)
        user, item = {"user_id": "u1"}, {"item_id": "a"}
        for path, query in {
            "/recommend": user,
            "/history": user,
            "/similar": item,
            "/status": {},
            "/metrics": {},
        }.items():
            codes = [
                guarded.ask(path, headers={"Authorization": given}, **query)[0]
                for given in ("", "Bearer wrong", "Bearer 8675309")
            ]
            assert codes == [401, 401, 200]
    assert "8675309" not in Path("log.txt").read_text()


def test_odd_but_valid_requests_are_answered(client):
    assert client.ok("/recommend", {"user_ids": []})["results"] == []
    assert (
        len(
            client.ok("/recommend", {"user_ids": [10**40], "context": {"geo": 10**40, "age": 30}})["results"][0][
                "items"
            ]
        )
        == 10
    )
    assert len(client.ok("/score", {"pairs": [{"user_id": 1, "item_id": 2, "geo": 10**40}]})["scores"]) == 1
