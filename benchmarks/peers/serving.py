"""A plain server of the same models: FastAPI under uvicorn's workers, a FAISS IVF-Flat index, and the torch modules.

It answers one request at a time in each worker, and each worker loads its own copy. It borrows nextwatch's feature
store, input layers, centroids and nprobe. It neither explores nor follows new versions, which spares it work.
"""

import argparse
import os
import threading

import faiss
import numpy as np
import uvicorn
from fastapi import FastAPI

from nextwatch import Recommender
from nextwatch.core.hashing import key_of

CANDIDATES = 200


def flat_index(ours):
    centroids, rows = ours.lists.partition.centroids, np.flatnonzero(ours.lists.list_of >= 0)
    quantiser = faiss.IndexFlatIP(centroids.shape[1])
    quantiser.add(centroids)
    index = faiss.IndexIVFFlat(quantiser, centroids.shape[1], len(centroids), faiss.METRIC_INNER_PRODUCT)
    vectors, lists = ours.vectors[rows], ours.lists.list_of[rows].astype(np.int64)
    index.add_core(len(rows), *map(faiss.swig_ptr, (vectors, rows, lists)))
    index.nprobe = int(ours.nprobe * (CANDIDATES / 100) ** 0.5)
    return index


def application():
    served, app, lock = Recommender.open(os.environ["MODEL"]).served, FastAPI(), threading.Lock()
    features, towers, ranker = served.features, served.model.towers, served.model.ranker
    index = flat_index(served.model.indexer.index)
    del served.model.indexer

    @app.get("/recommend")
    def recommend(user_id: str, k: int = 10):
        with lock:
            request = features.schema.blank_events(1)
            request.head["user"] = key_of(user_id)
            vectors = towers.query_vectors(features.queries(request), block=1)
            [watched] = features.excluded(request.head["user"], np.array([True]))
            [scores], [rows] = index.search(vectors[:, 0], CANDIDATES + len(watched))
            kept = np.flatnonzero((rows >= 0) & ~np.isin(rows, watched))[:CANDIDATES]
            scores, rows, query_of = scores[kept], rows[kept], np.zeros(len(kept), np.int64)
            events = request.take(query_of)
            events.head["item"] = features.catalogue.table.owners[rows]
            pairs = features.pairs(events)
            pairs.values[:, features.layout.tower_scores] = towers.scores(pairs, vectors, query_of)
            chances, seconds = ranker.predictions(ranker.network.predict(ranker.network.inputs(pairs)[0]), pairs)[:2]
            best = np.argsort(-seconds)[:k]
            columns = features.catalogue.ids(rows[best]), *(x[best].tolist() for x in (scores, chances, seconds))
        names = "item_id", "score", "watch_probability", "expected_watch_seconds"
        items = [dict(zip(names, item, strict=True)) for item in zip(*columns, strict=True)]
        return {"version": served.version, "items": items}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", required=True)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    os.environ |= {"MODEL": args.m, "OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
    options = {"workers": os.process_cpu_count(), "log_level": "warning", "timeout_worker_healthcheck": 120}
    uvicorn.run("benchmarks.peers.serving:application", factory=True, port=args.port, **options)
