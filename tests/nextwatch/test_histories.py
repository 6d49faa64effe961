"""What is remembered of a user: all that they have watched, and the visit from before they logged in."""

import random
from collections import defaultdict

import pytest

from harness.helpers import SMALL, configured, event, watch
from harness.threads import on_ranks
from nextwatch import Recommender, Trainer
from nextwatch.core.hashing import key_of
from nextwatch.stream.features import users


def merge(seconds, member, visitor):
    return event("user", seconds, member, None, merge_from=visitor)


def forget(seconds, user):
    return event("user", seconds, user, None, forget=True)


def left_out(reader, user):
    return {*reader.item_vectors()["item_id"]} - {*reader.retrieve([user], 10_000)["item_id"]}


def test_watches_are_remembered_up_to_the_limit_and_erased_by_a_forget(monkeypatch):
    monkeypatch.setattr(users, "MAX_WATCHED", 1000)
    items = [f"v{n}" for n in range(1500)]
    with Trainer(configured(*SMALL), "model") as trainer:
        trainer.feed([watch(n, "fan", item) for n, item in enumerate(items)])
        assert {*items[-1000:]} <= left_out(trainer.recommender(), "fan") <= {*items[-1300:]}
        pages = trainer.pipeline.features.users.state()["pages"]
        assert pages.nbytes < 16 * len(items) and key_of(items[600]) in pages.view("int64")
        trainer.feed([forget(1500, "fan")])
    assert not left_out(Recommender.open("model"), "fan")
    assert not trainer.pipeline.features.users.state()["pages"].view("int64").any()


@pytest.mark.parametrize("ranks", [1, 3])
def test_merges_move_histories_in_order_however_they_chain(ranks):
    """Many merges and forgets fall within one round of the ranks, and some come twice."""
    draw, names, events = random.Random(0), [f"u{n}" for n in range(12)], []
    watched, hidden = defaultdict(list), defaultdict(set)
    for n in range(2400):
        (user, other), chance = draw.choices(names, k=2), draw.random()
        if chance < 0.012:
            events += [merge(n, user, other)] * draw.randint(1, 2)
            if user != other:
                watched[user] = sorted(watched[user] + watched.pop(other, []))
                hidden[user] |= hidden.pop(other, set())
        elif chance < 0.015:
            events.append(forget(n, user))
            watched[user], hidden[user] = [], set()
        elif chance < 0.04:
            item = draw.choice([*watched[other][-20:], (n, f"h{n}")])[1]
            events.append(event("action", n, user, item, action="hide"))
            hidden[user].add(item)
        else:
            events.append(watch(n, user, f"v{n}", merge_from=other))  # It counts only on a `user` event.
            watched[user].append((n, f"v{n}"))
    events += [merge(2400, "member", "u0"), forget(2401, "member"), merge(2402, "u1", "unknown")]
    watched["u0"], hidden["u0"] = [], set()
    assert max(map(len, watched.values())) > 300

    def train(team):
        with Trainer(configured(*SMALL, "threads=1", "ranks.merge_every=300"), "model", team) as trainer:
            trainer.feed(events)
            return trainer.counts()

    assert on_ranks(ranks, train)[0]["events_read"] == len(events)
    reader = Recommender.open("model")
    for user in [*names, "member"]:
        history = [item for _, item in watched[user] if item not in hidden[user]]
        assert reader.history(user)[-64:] == history[-64:]
        assert left_out(reader, user) == {*history, *hidden[user]}


def test_a_member_gets_the_list_of_their_visit():
    visit = [event("search", 0, "visitor", None, query="jazz"), event("impression", 1, "visitor", "b", watched=False)]
    others = [watch(2 + n / 10, f"u{n % 40}", f"v{n % 40 % 4 + 4 * (n % 7)}") for n in range(600)]
    with Trainer(configured(*SMALL, "retrieval.min_count=1"), "model") as trainer:
        trainer.feed([*visit, *others, watch(70, "visitor", "v1"), event("user", 71, "clock", None)])
        reader, features = trainer.recommender(), trainer.pipeline.features

        def inputs(user):
            requests = features.schema.blank_events(1)
            requests.head["user"] = key_of(user)
            return features.queries(requests).keys.tolist()

        before = inputs("visitor")
        trainer.feed([merge(71, "member", "visitor")])
        assert inputs("member") == before != inputs("visitor") == inputs("stranger")
        assert reader.history("member") == ["v1"]
