"""What a filter adds to a call for one user, at a million items. It trains a model into FOLDER, unless it is there.

python -m benchmarks.filters FOLDER [ITEMS]

Each call has another user, and a filter that is drawn anew. Times are of the processor.
"""

import sys
import time
from pathlib import Path

import numpy as np

from nextwatch import Config, Recommender, Trainer
from nextwatch.options import RetrieveOptions
from nextwatch.simulation.site import LANGUAGES, TOPICS, Site

USERS, EVENTS, CALLS, CHECKED = 20_000, 600_000, 100, 10
HEAD = "filter", "items left", "median ms", "median against none", "mean against none", "recall@200"


def filters(site, random):
    """For each kind of filter, a function that draws one."""

    def between(share):
        low = random.uniform(0, 1 - share)
        return {"min": durations[int(low * len(durations))], "max": durations[int((low + share) * len(durations))]}

    def channels(count):
        return [f"c{n}" for n in random.integers(site.channel.max(), size=count)]

    durations = np.sort(site.duration)
    return {
        "none": dict,
        "one channel": lambda: {"channel": channels(1)},
        "a pool of 1,000 ids": lambda: {"item_id": site.item_ids[random.integers(len(durations), size=1000)].to_list()},
        "the last hour or so": lambda: {"published_at": {"within": random.uniform(1800, 3600)}},
        "2% by duration": lambda: {"duration_seconds": between(0.02)},
        "5% by duration": lambda: {"duration_seconds": between(0.05)},
        "one topic": lambda: {"tags": random.choice(TOPICS)},
        "the last 48 hours or so": lambda: {"published_at": {"within": random.uniform(47, 49) * 3600}},
        "90% by duration": lambda: {"duration_seconds": between(0.9)},
        "all but 10 channels": lambda: {"channel": {"not": channels(10)}},
        "language, age, duration, not a topic": lambda: {
            "language": random.choice(LANGUAGES),
            "published_at": {"within": "48h"},
            "duration_seconds": between(0.5),
            "tags": {"not": random.choice(TOPICS)},
        },
    }


def train(folder, site):
    """The index is built at the end, so that its centroids fit the trained vectors."""
    with Trainer(Config(publish={"every": "1d"}, index={"exact_up_to": 10**9}), folder) as trainer:
        for events in site.events(len(site.item_ids) + EVENTS):
            trainer.feed(events)
    with Trainer(Config(), folder) as trainer:
        trainer.model.indexer.finish()
        trainer.publish(whole=True)


def recall(recommender, items, user, only):
    """Of the 200 candidates, against an exact search. Also the share of the catalogue that the filter leaves."""
    mask = recommender._planner.filters.mask(RetrieveOptions(only=only).only)
    query = recommender.user_vectors([user])["vector"].to_numpy()[0]
    best = np.sort((items @ query)[mask])[-200:]
    found = recommender.retrieve([user], only=only, include_watched=True)["score"]
    return (found >= best[0] - 1e-4).sum() / len(best) if len(best) else 1, mask.mean()


def main(folder, items=1_000_000):
    site, random = Site(USERS, int(items)), np.random.default_rng(0)
    if not Path(folder).exists():
        train(folder, site)
    recommender, kinds = Recommender.open(folder), filters(site, random)
    spent = {title: [] for title in kinds}
    for draw in kinds.values():  # The first filter on an attribute indexes it.
        recommender.recommend(["u0"], only=draw())
    for _ in range(CALLS):  # in turn, so that all kinds meet the same load on the machine
        for title, draw in kinds.items():
            user, only, start = f"u{random.integers(USERS)}", draw(), time.process_time()
            recommender.recommend([user], only=only)
            spent[title].append(time.process_time() - start)
    index, rows = recommender._served.model.indexer.index, []
    vectors = index.vectors
    for title, draw in kinds.items():
        found, share = np.mean([recall(recommender, vectors, f"u{n}", draw()) for n in range(CHECKED)], axis=0)
        ratios = (f"{average(spent[title]) / average(spent['none']):.2f}" for average in (np.median, np.mean))
        rows.append((title, f"{share:.3%}", f"{1000 * np.median(spent[title]):.1f}", *ratios, f"{found:.2f}"))
    print(f"{len(vectors):,} items; a plain search probes {index.nprobe} of {len(index.lists or ())} lists")
    for row in [HEAD, ["---"] * len(HEAD), *rows]:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
