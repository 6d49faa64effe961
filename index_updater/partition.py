"""The coarse quantiser of the IVF index: k-means that assigns each item vector to an inverted list.

Trained vectors have uneven norms and a bias, so Euclidean distance says little. Here two vectors are close if real
queries give them similar scores. Half of the points for k-means are items that real queries find, and half are random.
"""

import math
from typing import NamedTuple

import faiss
import numpy as np

from nextwatch.core.jit import Array
from nextwatch.index_updater.search import REMOVED, exact, threads_for_pairs

POINTS_PER_LIST = 40
ITERATIONS = 8
OPTIMISM = 2  # Lists are ranked by their mean score, plus so many standard deviations of their items' scores.


class Partition(NamedTuple):
    centroids: Array  # [lists, dimension]: a query probes the lists whose centroids score best.
    anchors: Array  # [lists, dimension + 1]: a vector, with a 1 appended, belongs to the list whose anchor scores best.

    def assign(self, vectors: Array) -> Array:
        with threads_for_pairs(0):  # It runs beside training or serving, where a second thread would wait for a core.
            return exact(np.pad(vectors, ((0, 0), (0, 1)), constant_values=1), self.anchors, 1).rows[:, 0]


def train_partition(vectors: Array, queries: Array) -> Partition:
    """It uses `einsum` for products, because the process may fork meanwhile, and numpy's BLAS does not survive that."""
    random, lists = np.random.default_rng(0), int(math.sqrt(len(vectors)))
    half = lists * POINTS_PER_LIST // 2
    found = exact(queries, vectors, max(2 * half // len(queries), 1)).rows
    points = vectors[np.concatenate([random.choice(found.ravel(), half), random.integers(len(vectors), size=half)])]
    points = points[points[:, -1] > REMOVED / 2]
    whiten = _whitening(queries)
    white = np.einsum("ni,ij->nj", points, whiten)
    means = faiss.Kmeans(white.shape[1], min(lists, len(white)), niter=ITERATIONS, min_points_per_centroid=1)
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
