"""Several ranks against one, on the same events."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from harness.helpers import (
    FEW_STEPS,
    KEEP_ALL,
    assert_same_state,
    configured,
    copied,
    event,
    shown,
    simulated,
    time_passes,
    watch,
)
from harness.threads import on_ranks
from nextwatch import ConfigError, InputError, Recommender, Trainer
from nextwatch.core.changes import RING
from nextwatch.core.hashing import hash_text, key_of
from nextwatch.core.state import Scope, under
from nextwatch.core.team import rank_of
from nextwatch.models.layers.embeddings import Embeddings, EmbeddingTrainer
from nextwatch.models.merging import SharedEmbeddings
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.kept import roll_back
from nextwatch.stream.pipeline import Pipeline
from nextwatch.training import policy

RULES = (*FEW_STEPS, KEEP_ALL, "threads=1", "ranks.merge_every=500", "ranker.rehearsal=0.5")
USERS = [f"u{n}" for n in range(200)]


@pytest.fixture(scope="module")
def events():
    """With repeats, late watches, and some events that are bad or too late."""
    rows = simulated(15_000).with_row_index()
    spoilt = rows.with_columns(
        user_id=pl.when(pl.col("index") % 997 != 996).then("user_id"),
        ts=pl.col("ts") - pl.duration(hours=30 * (pl.col("index") % 1009 == 1008)),
    )
    return spoilt.drop("index")


def train(size, work, *rules, directory="model"):
    """The closed trainers, and what they learned from: each sample's item, history and outcome."""
    learned = []

    def rank(team):
        with Trainer(configured(*RULES, *rules), directory, team) as trainer:
            history = slice(*trainer.pipeline.features.layout.history)

            def note(samples):
                for rows, fields in ((samples.impressions, ["watched", "seconds", "late"]), (samples.watches, [])):
                    keys = (key.tobytes() for key in np.hstack([rows.keys[:, :1], rows.keys[:, history]]))
                    learned.extend(zip(keys, rows.head[["ts", *fields]].tolist(), strict=True))

            trainer.on_samples = note
            work(trainer)
        trainer.counted = trainer.status()
        return trainer

    return on_ranks(size, rank), learned


def feeding(events, drain=False):
    def work(trainer):
        for part in events.iter_slices(4000):
            trainer.feed(part)
        if drain:
            trainer.idle(Pipeline.drain)

    return work


def histories(directory):
    reader = Recommender.open(directory)
    return [reader.history(user) for user in USERS]


def counts(trainer):
    return {name: trainer.counted[name] for name in (*trainer.pipeline.counts(), "users", "items")}


@pytest.fixture(scope="module")
def single(events, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single")
    (trainer,), learned = train(1, feeding(events, drain=True), directory=directory)
    assert all(counts(trainer)[name] for name in ("duplicate", "too_late", "rejected"))
    assert any(outcome[-1] is True for _, outcome in learned)
    return trainer, sorted(learned), histories(directory)


def by_key(table, column):
    return table[column][: len(table)][np.argsort(table.owners)]


def test_three_ranks_make_the_samples_the_statistics_and_the_histories_of_one(events, single):
    alone, expected, known = single
    trainers, learned = train(3, feeding(events, drain=True))
    leader, features = trainers[0], (trainers[0].pipeline.features, alone.pipeline.features)
    assert sorted(learned) == expected and counts(leader) == counts(alone) and histories("model") == known
    assert leader.ranker.samples == alone.ranker.samples
    assert all(40 < len(trainer.pipeline.features.users.table) < 100 for trainer in trainers)

    chances = [one.items(np.argsort(one.catalogue.table.owners)) for one in features]
    assert (chances[0][0] == chances[1][0]).all() and chances[0][1] == pytest.approx(chances[1][1], rel=0.25)
    heat, its_heat = (one.catalogue.arrays().mixture["counts"][0, :3] for one in features)
    assert heat == pytest.approx(its_heat, rel=0.02)
    counted, its_counted = (by_key(one.counters.table, "sums")["impressions"] for one in features)
    assert counted == pytest.approx(its_counted, rel=0.02)

    letters = [pl.read_ndjson(one.directory.dead_letters).drop("event").rows() for one in (leader, alone)]
    assert letters[0] == letters[1]


@pytest.mark.parametrize("budgets", [(), ("memory.items=12kB", "memory.embeddings=20kB")])
def test_all_ranks_hold_the_same_model_even_while_rows_are_evicted(events, budgets):
    trainers, _ = train(3, feeding(events[:8000]), *budgets)
    shared = trainers[0].train_state.names_where(lambda piece: piece.scope is Scope.SHARED)
    first, *others = (under(shared, one.train_state.state()) for one in trainers)
    assert {"towers.items.table.weights", "ranker.network.first.weight", "pipeline.clock.state"} <= first.keys()
    for other in others:
        assert_same_state(first, other)
    for table in (trainers[0].towers.items.table, trainers[0].pipeline.features.catalogue.table):
        assert (table.find(table.owners) == np.arange(len(table))).all()
        assert bool(table.keys.meta["evicted"]) == bool(budgets)
    found = Recommender.open("model").recommend(USERS[:20], 5)
    assert len(found) == 100 and found["item_id"].is_in(events["item_id"].implode()).all()


def test_a_job_goes_on_with_another_number_of_ranks_as_if_it_had_not_stopped(events, single):
    alone, expected, known = single
    learned = []
    for size, part in zip((1, 2, 3, 1), events.iter_slices(3800), strict=True):
        trainers, more = train(size, feeding(part, drain=len(part) < 3800))
        learned += more
    assert sorted(learned) == expected and counts(trainers[0]) == counts(alone) and histories("model") == known
    assert trainers[0].ranker.samples == alone.ranker.samples


def test_events_that_come_again_after_a_change_of_ranks_are_duplicates():
    again = [*(watch(n, f"u{n}") for n in range(50)), event("item", 50, None, channel="c")]
    for size in (2, 3, 1):
        (leader, *_), _ = train(size, lambda trainer: trainer.feed(again))
    assert (leader.counted["accepted"], leader.counted["duplicate"]) == (51, 102)


@pytest.mark.parametrize("fork_above", [0, 2**40])
def test_a_replay_that_stops_and_goes_on_ends_with_the_same_state_bit_for_bit(events, fork_above, monkeypatch):
    monkeypatch.setattr(policy, "FORK_ABOVE", fork_above)
    events[:6000].write_parquet("log.parquet")
    whole, _ = train(2, lambda trainer: trainer.replay(["log.parquet"]), directory="whole")
    train(2, lambda trainer: trainer.replay(["log.parquet"], on_progress=lambda done, total: done < 3000))
    resumed, _ = train(2, lambda trainer: trainer.replay(["log.parquet"]))
    for first, second in zip(whole, resumed, strict=True):
        assert_same_state(first.train_state.state(), second.train_state.state())


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"junk")])
@pytest.mark.parametrize("size", [2, 1])
def test_one_damaged_part_takes_every_rank_back_to_the_checkpoint_before(events, damage, size):
    for part in events[:2000].iter_slices(1000):
        train(2, feeding(part))
    damage(ModelDirectory("model").checkpoints.path(2, rank=1))
    trainers, _ = train(size, lambda trainer: None)
    assert {trainer.pipeline.event_counts.events_read for trainer in trainers} == {1000}


def users_of(rank, size):
    return [user for user, home in zip(USERS, rank_of(hash_text(pl.Series(USERS)), size), strict=True) if home == rank]


def test_a_rank_with_no_traffic_keeps_time_and_gets_the_model():
    (quiet, *_), (busy, *_) = users_of(0, 2), users_of(1, 2)
    traffic = [shown(0, quiet), *(event("user", n, busy, None) for n in range(1, 800, 10))]
    (leader, other), learned = train(
        2, lambda trainer: trainer.feed(traffic), "ranks.merge_every=2", "ranker.max_wait=5m"
    )
    assert len(learned) == 1 and leader.counted["open_windows"] == 0
    assert other.ranker.samples == 1 and other.learner.batches == 0


def test_sightings_on_different_ranks_add_up_to_a_row():
    def work(trainer):
        for n in range(3):
            assert trainer.towers.items.table.find(np.array([key_of("a")])) < 0
            trainer.feed([watch(n, users_of(n, 3)[0])])
            trainer.idle(Pipeline.drain)

    trainers, _ = train(3, work, "retrieval.min_count=3")
    assert all(trainer.towers.items.table.find(np.array([key_of("a")])) >= 0 for trainer in trainers)


def test_attributes_that_reach_different_ranks_in_one_round_are_all_kept():
    first, second = users_of(0, 2)[0], users_of(1, 2)[0]

    def work(trainer):
        trainer.feed([event("item", 0, None, channel="old", language="sv", tags=["x", "y"], duration_seconds=5)])
        trainer.feed([shown(1, second, channel="new", tags=["z"]), shown(2, first, duration_seconds=9)])

    tables = [train(size, work, directory=f"{size}")[0][-1].pipeline.features.catalogue.table for size in (1, 2)]
    for column in ("tokens", "numbers"):
        assert by_key(tables[0], column).tolist() == by_key(tables[1], column).tolist()


@pytest.mark.parametrize("withdrawing", [0, 1])
def test_a_withdrawal_stands_though_another_rank_shows_the_item_at_that_instant(withdrawing):
    def work(trainer):
        trainer.feed([event("item", 0, None, available=True)])
        trainer.feed([shown(0, users_of(n, 2)[0], available=False if n == withdrawing else None) for n in range(2)])

    train(2, work)
    assert Recommender.open("model").recommend(["new"]).is_empty()


def test_a_round_sends_the_rows_touched_and_not_the_table():
    def sent(items):
        def work(trainer):
            trainer.feed(pl.select(ts=watch(0)["ts"], user_id=pl.int_range(items) % 9, item_id=pl.int_range(items)))
            trainer.idle(Pipeline.drain)
            trainer.team.bytes_shared = 0
            trainer.feed([watch(1, user) for user in USERS[:20]])
            trainer.idle(Pipeline.drain)

        return train(2, work, "retrieval.min_count=1", directory=f"{items}")[0][0].team.bytes_shared

    assert sent(10_000) < 1.2 * sent(1000)


def test_a_round_that_touches_more_rows_than_a_log_holds_still_sends_only_those():
    trainer = EmbeddingTrainer(Embeddings(4, 10**6), 0.1, 1, 0, 0)
    trainer.admit(np.arange(1, 1000))
    shared = SharedEmbeddings(trainer, 0)
    for _ in range(3):
        trainer.admit(np.full(RING // 2, 7))
        shared.note_changes()
    assert shared.local_update()["keys"].tolist() == [7]


def test_a_server_follows_the_users_of_every_rank_through_a_rollback(events):
    someone, readers = users_of(1, 2)[0], []

    def work(trainer):
        def check(test):
            trainer.publish()
            if trainer.team.leads:
                readers.append(readers[0] if readers else Recommender.open("model"))
                readers[0].refresh()
                assert test(readers[0])
            trainer.team.barrier()

        trainer.feed(events[:4000])
        check(lambda reader: reader.history(someone))
        kept, now = copied(trainer.towers.state()), {"ts": trainer.pipeline.clock.now // 1000 + 1000}
        trainer.feed([watch(0, someone, "fresh") | now])
        check(lambda reader: "fresh" in reader.history(someone))
        check(lambda reader: "fresh" not in reader.retrieve([someone], 500)["item_id"])
        trainer.feed([event("user", 0, someone, None, forget=True) | now])
        check(lambda reader: reader.history(someone) == [])
        trainer.feed(events[4000:6000])
        check(lambda reader: roll_back(ModelDirectory("model"), 1, trainer=True))
        trainer.jobs.run_due()
        assert_same_state(*({k: v for k, v in x.items() if "network" in k} for x in (kept, trainer.towers.state())))
        trainer.feed(events[6000:8000])

    trainers, _ = train(2, work, "publish.every=1d")
    assert_same_state(*(trainer.towers.items.state() for trainer in trainers))
    for trainer in trainers:
        features, requests = trainer.pipeline.features, trainer.pipeline.features.schema.blank_events(200)
        requests.head["user"], requests.head["item"] = hash_text(pl.Series(USERS)), key_of("jazz-2")
        served = Recommender.open("model")._served.features.pairs(requests)
        own = np.flatnonzero(rank_of(requests.head["user"], 2) == trainer.team.rank)
        np.testing.assert_equal(served.take(own)[1:], features.pairs(requests.take(own))[1:])


def test_ranks_that_differ_in_settings_directory_or_logs_are_refused():
    with pytest.raises(ConfigError, match="settings under 'join'"):
        on_ranks(2, lambda team: Trainer(configured(f"join.window={team.rank + 1}"), "model", team))
    with pytest.raises(ConfigError, match="settings under 'sources'"):
        on_ranks(2, lambda team: Trainer(configured(f"sources.a.topic=t{team.rank}"), "model", team))
    with pytest.raises(ConfigError, match="shared file system"):
        on_ranks(2, lambda team: Trainer(configured(), f"model-{team.rank}", team))
    for rank in range(2):
        pl.DataFrame(time_passes(0, 50 + 10 * rank)).write_parquet(f"{rank}.parquet")
    with pytest.raises(InputError, match="different logs"):
        train(2, lambda trainer: trainer.replay([f"{trainer.team.rank}.parquet"]))
