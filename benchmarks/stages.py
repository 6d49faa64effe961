"""Each stage's work, done by nextwatch and by its peers. Each function returns units of work a second."""

import contextlib
import tempfile
import threading
import time

import faiss
import msgspec
import numpy as np
import polars as pl

from benchmarks.peers import decoding, joining
from benchmarks.timing import best_of, seconds
from nextwatch import Config
from nextwatch.core.rows import Queue, Rows
from nextwatch.index_updater.index import ItemIndex
from nextwatch.index_updater.partition import train_partition
from nextwatch.stream.features.store import FeatureStore
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.pipeline import Pipeline
from nextwatch.stream.schema import ACCEPTED
from nextwatch.stream.settings import SourceSettings
from nextwatch.stream.sources.kafka.source import KafkaSource

ITEMS, BATCH, STEPS = 1_000_000, 1024, 100
STEP_RULES = [
    "history=50",
    *(
        f"{model}.{rule}"
        for model in ("retrieval", "ranker")
        for rule in (f"batch_size={BATCH}", "rehearsal=0", "min_count=1")
    ),
]


def _per_cpu_second(count, work):
    work()
    return count / min(seconds(work, time.process_time) for _ in range(2))


def decode_nextwatch(address, topic, count):
    def work():
        with contextlib.closing(KafkaSource(Config(kafka={"brokers": address}), [topic], {})) as source:
            assert sum((events["_fate"] == ACCEPTED).sum() for events in source.read_to_end()) == count

    return _per_cpu_second(count, work)


def decode_peer(address, topic, count, client):
    def work():
        assert sum(len(decoding.columns(events)["ts"]) for events in client(address, topic, count)) == count

    return _per_cpu_second(count, work)


def join_nextwatch(path):
    config = Config()
    events = Normaliser(config, "log", SourceSettings()).normalise(decode_frame(pl.read_parquet(path)))

    def work():
        assert sum(samples.impressions.size for samples in Pipeline(config, print).in_strides(events, 4096))

    return len(events) / best_of(2, work)


def join_dict(path):
    events = msgspec.convert(pl.read_parquet(path).to_dicts(), list[decoding.Event])
    join = joining.DictJoin(FeatureStore(Config()).layout)
    return len(events) / seconds(lambda: [join.process(events[n : n + 4096]) for n in range(0, len(events), 4096)])


def join_quix(address, impressions, watches, count):
    starts = []
    joining.quix(address, impressions, watches, count, lambda: starts.append(time.perf_counter()))
    return count / (time.perf_counter() - starts[0])


def _batches(layout, model):
    """Items with a long tail, each with a history of 50."""
    random, blank = np.random.default_rng(0), layout.blank_watches if model == "retrieval" else layout.blank_impressions
    keys, rows = random.integers(1, 2**62, ITEMS), blank(BATCH * STEPS)
    for span in (0, 1), layout.history:
        rows.keys[:, slice(*span)] = keys[(ITEMS * random.random((rows.size, span[1] - span[0])) ** 3).astype(int)]
    rows.values[:], rows.head["emphasis"] = random.exponential(10, rows.values.shape), 1
    if model == "retrieval":
        rows.keys[:, layout.places.negative] = random.choice(keys, rows.size)
        rows.head[["popularity", "negative_popularity", "catalogue"]] = 1e-5, 1e-6, ITEMS
    else:
        rows.head["weight"], rows.head["watched"] = 1, random.random(rows.size) < 0.2
        rows.head["seconds"], rows.head["number"] = 30 * rows.head["watched"], np.arange(rows.size)
    return keys, [rows.between(start, start + BATCH) for start in range(0, rows.size, BATCH)]


def step_nextwatch(model):
    from nextwatch.model import Learner, Model

    config = Config.load(None, STEP_RULES)
    features = FeatureStore(config)
    learner, (keys, batches) = (
        Learner(Model(config, features), config),
        _batches(features.layout, model),
    )
    part = learner.towers if model == "retrieval" else learner.ranker
    for table in (part._items, part._history) if model == "retrieval" else (part._embeddings,):
        table.admit(keys)
    rate = BATCH * STEPS / best_of(3, lambda: [part.learn(batch, 0) for batch in batches])
    assert part.optimiser.steps == 3 * STEPS
    return rate


def step_fbgemm(model):
    from benchmarks.peers import learning

    layout = FeatureStore(Config.load(None, STEP_RULES)).layout
    part, (_, batches) = (
        (learning.Towers if model == "retrieval" else learning.Ranker)(layout, ITEMS),
        _batches(layout, model),
    )
    return BATCH * STEPS / best_of(3, lambda: [part.step(batch) for batch in batches])


def daemon_nextwatch(address, topic, warm_topic, count):
    from nextwatch import Trainer
    from nextwatch.training.daemon import Daemon

    def work(name):
        config = Config(kafka={"brokers": address}, metrics={"port": 0})
        with tempfile.TemporaryDirectory() as folder, Trainer(config, folder) as trainer:
            Daemon(trainer, [name]).run(threading.Event(), until_caught_up=True)
        return trainer.status()["events_read"]

    work(warm_topic)  # loads the compiled loops
    start = time.perf_counter()
    assert work(topic) == count
    return count / (time.perf_counter() - start)


def daemon_peer(address, topic, count):
    """It reads one partition, as it cannot merge them by time. It rebuilds its index every minute, and at the end."""
    import torch

    from benchmarks.peers import learning
    from nextwatch.models.retrieval.pacing import FEWEST_PASSES, SHORT_BUFFER
    from nextwatch.models.settings import RankerSettings, RetrievalSettings

    config, random = Config(), np.random.default_rng(0)
    layout = FeatureStore(config).layout
    models = learning.Towers(layout, 200_000), learning.Ranker(layout, 200_000)
    join, memories = (
        joining.DictJoin(layout),
        [Queue(**blank(0)._asdict()) for blank in (layout.blank_watches, layout.blank_impressions)],
    )
    learned, owed = [0, 0], [0.0, 0.0]
    rehearsals = RetrievalSettings(rehearsal=FEWEST_PASSES, rehearsal_size=SHORT_BUFFER), RankerSettings(rehearsal=1)

    def rebuild():
        with torch.no_grad():
            faiss.IndexFlatIP(64).add(models[0].item_vectors(np.array([x[0] for x in join.items.values()])).numpy())
        return time.perf_counter()

    start = rebuilt = time.perf_counter()
    for events in decoding.confluent(address, topic, count, partitions=1):
        for n, (samples, settings) in enumerate(zip(join.process(events), rehearsals, strict=True)):
            memory, size = memories[n], settings.batch_size
            memory.push(*samples)
            rows, dropped = Rows(*memory.live()), memory.first - 1
            while learned[n] + size <= dropped + rows.size:
                models[n].step(rows.between(learned[n] - dropped, learned[n] - dropped + size))
                learned[n], owed[n] = learned[n] + size, owed[n] + settings.rehearsal
                while owed[n] >= 1:
                    models[n].step(rows.take(random.integers(learned[n] - dropped, size=size)), embeddings=False)
                    owed[n] -= 1
            memory.drop(len(memory) - settings.rehearsal_size)
        rebuilt = rebuild() if time.perf_counter() - rebuilt > 60 else rebuilt
    rebuild()
    return count / (time.perf_counter() - start)


def _vectors(count, random):
    centres = np.random.default_rng(0).standard_normal((5000, 64), np.float32)
    return centres[random.integers(5000, size=count)] + random.standard_normal((count, 64), np.float32) / 3


def refresh_nextwatch():
    random, index = np.random.default_rng(1), ItemIndex(64)
    index.put(np.arange(ITEMS), _vectors(ITEMS, random))
    index.rebuild(lambda vectors: train_partition(vectors, _vectors(512, random)))
    index.finish_rebuild(wait=True)
    changes = [(random.choice(ITEMS, ITEMS // 100, replace=False), _vectors(ITEMS // 100, random)) for _ in range(5)]
    return len(changes) / seconds(lambda: [index.put(*change) for change in changes])


def refresh_faiss():
    vectors, index = (
        _vectors(ITEMS, np.random.default_rng(1)),
        faiss.index_factory(64, "IVF1000,Flat", faiss.METRIC_INNER_PRODUCT),
    )
    return 1 / seconds(lambda: (index.train(vectors), index.add(vectors)))
