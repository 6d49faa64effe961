"""Divides item vectors into lists, so that a query need look at only a few.

Trained vectors have uneven norms and a bias, so plain distance says little. Here two vectors are close if real
queries give them like scores, and half of the lists are spent on the items that real queries find.
"""

import math
from typing import NamedTuple

import faiss
import numpy as np

from nextwatch.core.jit import Array
from nextwatch.index_updater.search import GONE, exact

POINTS_PER_LIST = 40
ROUNDS = 8
OPTIMISM = 2  # A list is probed by its mean score, plus so many standard deviations of its items' scores.


class Partition(NamedTuple):
    centroids: Array  # A query probes the lists whose centroids score best.
    anchors: Array  # A vector, with a 1 appended, belongs to the list whose anchor scores best.

    def assign(self, vectors: Array) -> Array:
        return exact(np.pad(vectors, ((0, 0), (0, 1)), constant_values=1), self.anchors, 1).rows[:, 0]


def train_partition(vectors: Array, queries: Array) -> Partition:
    """It may run beside a fork, which numpy's BLAS does not survive; hence `einsum`."""
    random, lists = np.random.default_rng(0), int(math.sqrt(len(vectors)))
    half = lists * POINTS_PER_LIST // 2
    found = exact(queries, vectors, max(2 * half // len(queries), 1)).rows
    points = vectors[np.concatenate([random.choice(found.ravel(), half), random.integers(len(vectors), size=half)])]
    points = points[points[:, -1] > GONE / 2]
    whiten = _whitening(queries)
    white = np.einsum("ni,ij->nj", points, whiten)
    means = faiss.Kmeans(white.shape[1], min(lists, len(white)), niter=ROUNDS, min_points_per_centroid=1)
    means.train(white)
    squares, members = means.assign(white)
    anchors = np.einsum("cj,ij->ci", means.centroids, whiten)
    centroids = np.einsum("cj,ji->ci", means.centroids, np.linalg.inv(whiten))
    counts = np.bincount(members, minlength=len(centroids)).clip(min=1)
    centroids[:, -1] += OPTIMISM * np.sqrt(np.bincount(members, squares, len(centroids)) / counts)
    return Partition(centroids, np.column_stack([anchors, -(means.centroids**2).sum(axis=1) / 2]))


def _whitening(queries: Array) -> Array:
    """After this map, the squared distance of two vectors is the mean squared difference of their scores."""
    moments = np.einsum("ni,nj->ij", queries, queries, dtype=np.float64) / len(queries)
    ridge = 1e-3 * np.trace(moments) / len(moments) * np.eye(len(moments))
    return np.linalg.cholesky(moments + ridge).astype(np.float32)
