"""A cheap estimate of the built-in ranker, to find the few candidates that are worth ranking in full.

The candidates of one request have the same user, and are alike. Around their mean input the network is nearly linear,
so its tangent there orders them nearly as it does. That costs a product for each input in place of hundreds, and
nothing for the inputs that all candidates share.
"""

import numpy as np
from torch import nn

from nextwatch.core.jit import Array, vector_kernel
from nextwatch.core.products import products
from nextwatch.core.rows import Rows
from nextwatch.models.layers.devices import to_host
from nextwatch.models.layers.embeddings import bags
from nextwatch.models.layers.quantiles import FORMS
from nextwatch.models.ranking.ranker import Ranker

_SAMPLE = np.array([1, 3, 5, 7]) / 8  # where, among a request's candidates, those lie whose mean is taken


class FirstPass:
    def __init__(self, ranker: Ranker) -> None:
        self._ranker, self._item_bags = ranker, bags(ranker.layout.item.values())
        self._layers = [layer for layer in ranker.network.module.modules() if isinstance(layer, nn.Linear)]

    def predict(self, pairs: Rows, spans: Array) -> Array:
        """As `Ranker.predict`, for the pairs of `spans` [requests, 2]. Each is the start and stop of one request's."""
        ranker = self._ranker
        sample = spans[:, :1] + (np.diff(spans) * _SAMPLE).astype(np.int64)
        inputs = ranker.network.inputs(pairs.take(sample.ravel()))[0]
        at_mean, slopes = self._tangents(inputs.reshape(*sample.shape, -1).mean(axis=1))
        outputs = np.zeros((ranker.settings.outputs, pairs.size), np.float32)
        _add_products(ranker.embeddings.pool(pairs.keys, self._item_bags).pooled, spans, slopes, outputs)
        ranker.quantiles.project(pairs.values, spans, slopes[:, :, -FORMS * pairs.values.shape[1] :], outputs)
        for (start, stop), offset in zip(spans.tolist(), at_mean - outputs[:, sample].mean(axis=2).T, strict=True):
            outputs[:, start:stop] += offset[:, None]
        return ranker.predictions(outputs.T, pairs)

    def _tangents(self, inputs: Array) -> tuple[Array, Array]:
        """The outputs [requests, outputs] of a `RankingMLP`, and their slopes [requests, outputs, width]."""
        layers = [(to_host(layer.weight), to_host(layer.bias)) for layer in self._layers]
        count, units = self._ranker.settings.outputs, []
        for weights, bias in layers:
            units.append(products(inputs[:, : weights.shape[1]], weights) + bias)
            inputs = np.maximum(units[-1], 0)
        slopes = direct = np.tile(np.eye(count, dtype=np.float32), (len(inputs), 1, 1))
        for (weights, _), before in zip(layers[:0:-1], units[-2::-1], strict=True):
            slopes = _times(slopes, weights) * (before[:, None, : weights.shape[1]] > 0)
        # The first layer's last units are added to the outputs.
        return units[-1] + units[0][:, -count:], _times(np.concatenate([slopes, direct], axis=2), layers[0][0])


def _times(slopes: Array, weights: Array) -> Array:
    result = np.zeros((*slopes.shape[:2], weights.shape[1]), np.float32)
    _add_rows(slopes.reshape(-1, len(weights)), weights, result.reshape(-1, weights.shape[1]))
    return result


@vector_kernel
def _add_rows(factors: Array, rows: Array, sums: Array) -> None:
    """A matrix product that passes over the zeros of idle units."""
    for j, row in enumerate(rows):
        for i in range(len(sums)):
            factor, total = factors[i, j], sums[i]
            if factor != 0:
                for d in range(len(row)):
                    total[d] += factor * row[d]


@vector_kernel
def _add_products(items: Array, spans: Array, slopes: Array, outputs: Array) -> None:
    """The item's embeddings are the first inputs."""
    for request in range(len(spans)):
        for output, slope in enumerate(slopes[request]):
            for i in range(spans[request, 0], spans[request, 1]):
                item, total = items[i], np.float32(0)
                for d in range(len(item)):
                    total += item[d] * slope[d]
                outputs[output, i] += total
