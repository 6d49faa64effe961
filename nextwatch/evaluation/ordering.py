"""How well scores order outcomes: over all samples, or within each request. Every array is [samples]."""

import numpy as np

from nextwatch.core.jit import Array, inner, kernel
from nextwatch.evaluation.ratios import Ratio


def ordered_pairs(actual: Array, predicted: Array) -> Ratio:
    """Of the pairs whose true values differ, the share put in the right order; a tie is half right.

    For a yes or no, that is the AUC. It takes O(n log n).
    """
    _, levels, ties = np.unique(actual, return_inverse=True, return_counts=True)
    ranks, order = np.unique(predicted, return_inverse=True)[1], np.argsort(levels, kind="stable")
    surplus, size = np.zeros(len(actual), np.int64), len(actual)
    _add_surplus(order, levels, ranks, np.zeros(size + 1, np.int64), surplus)
    _add_surplus(order[::-1].copy(), levels, size - 1 - ranks, np.zeros(size + 1, np.int64), surplus)
    differing = size - ties[levels]
    return Ratio((differing + surplus) / 2, differing, degree=2)


@kernel
def _add_surplus(order: Array, levels: Array, ranks: Array, tree: Array, surplus: Array) -> None:
    """For each sample: of those on the levels before its own, how many more rank below it than above it.

    `tree` is a Fenwick tree, which counts the ranks of those samples.
    """
    counted = 0
    for i in order:
        while levels[order[counted]] != levels[i]:
            node = ranks[order[counted]] + 1
            while node < len(tree):
                tree[node] += 1
                node += node & -node
            counted += 1
        surplus[i] += _count_below(tree, ranks[i]) - (counted - _count_below(tree, ranks[i] + 1))


@inner
def _count_below(tree: Array, rank: int) -> int:
    count = 0
    while rank:
        count += tree[rank]
        rank &= rank - 1
    return count


class Requests:
    """Impressions, put in order of their scores within each request. Tied ones share their places evenly.

    Its measures are means over those requests whose outcomes differ, since any order of the others is as good.
    """

    def __init__(self, keys: Array, scores: Array) -> None:
        _, self._request, self._sizes = np.unique(keys, return_inverse=True, return_counts=True)
        self._before, self._through = self._places(scores)

    def auc(self, watched: Array) -> Ratio:
        sizes, watches = self._sizes[self._request], self._total(watched)
        below = sizes - (self._before + self._through + 1) / 2
        # By the sum of ranks: of the impressions below a watched one, on average half of the other watches are too.
        return self._mean(watched * (below - (watches - 1) / 2), watched * (sizes - watches))

    def ndcg(self, gains: Array) -> Ratio:
        before, through = self._places(gains)
        differ = through - before < self._sizes[self._request]
        actual, ideal = self._discounts(self._before, self._through), self._discounts(before, through)
        return self._mean(gains * actual, gains * ideal * differ)

    def _places(self, scores: Array) -> tuple[Array, Array]:
        """For each impression, how many of its request score higher, and how many at least as high."""
        size = len(scores)
        keys = self._request * size + (size - 1 - np.unique(scores, return_inverse=True)[1])
        _, tie, tied = np.unique(keys, return_inverse=True, return_counts=True)
        through = tied.cumsum()[tie] - (self._sizes.cumsum() - self._sizes)[self._request]
        return through - tied[tie], through

    def _discounts(self, before: Array, through: Array) -> Array:
        summed = np.append(0, np.cumsum(1 / np.log2(2 + np.arange(self._sizes.max(initial=0)))))
        return np.asarray((summed[through] - summed[before]) / (through - before))

    def _total(self, values: Array) -> Array:
        """For each impression, the sum over its request."""
        return np.asarray(np.bincount(self._request, values)[self._request])

    def _mean(self, parts: Array, wholes: Array) -> Ratio:
        """Scale each request to count once, or not at all if its `wholes` are 0."""
        totals = self._total(wholes)
        scale = np.where(totals > 0, totals, np.inf)
        return Ratio(parts / scale, wholes / scale)
