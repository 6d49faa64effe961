"""nextwatch's two models on FBGEMM's fused tables. Ids are hashed into rows, and products run in bfloat16 here too."""

import itertools

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torch.nn.functional import cross_entropy, pad, softplus

from nextwatch.models.layers.devices import mixed_precision


class Table:
    def __init__(self, rows, dimension, spans):
        self._rows, self._spans, self.width = rows, list(spans), len(spans) * dimension
        self._bags = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, dimension, EmbeddingLocation.HOST, ComputeDevice.CPU)],
            feature_table_map=[0] * len(spans),
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.05,
            eps=0.1,
            pooling_mode=PoolingMode.MEAN,
        )

    def __call__(self, keys):
        parts = [keys[:, start:stop] for start, stop in self._spans]
        present = [part != 0 for part in parts]
        indices = np.concatenate([part[mask] for part, mask in zip(parts, present, strict=True)]) % self._rows
        offsets = np.concatenate([[0], *(mask.sum(axis=1) for mask in present)]).cumsum()
        return self._bags(torch.from_numpy(indices), torch.from_numpy(offsets))


class _Model:
    def __init__(self, inputs, numbers, outputs, rate):
        layers = [nn.Linear(*pair) for pair in itertools.pairwise([inputs + 4 * numbers, 256, 128, 64, outputs])]
        self.network = nn.Sequential(layers[0], *itertools.chain(*((nn.ReLU(), layer) for layer in layers[1:])))
        self._adam, self._knots = torch.optim.Adam(self.network.parameters(), rate, fused=True), None

    def forms(self, values):
        """Quantile, square, root and logarithm. The knots are fitted once."""
        values = torch.from_numpy(values).nan_to_num().T.contiguous()
        if self._knots is None:
            self._knots = values.quantile(torch.linspace(0, 1, 33), dim=1).T.contiguous()
        x = torch.searchsorted(self._knots, values) / 33
        return torch.cat([x, x * x, x.sqrt(), values.abs().log1p() / 10]).T

    def descend(self, loss):
        self._adam.zero_grad()
        loss.backward()
        self._adam.step()


class Towers(_Model):
    def __init__(self, layout, rows):
        start, lists = layout.history[0], dict(layout.lists)
        self._layout, self._items = layout, Table(rows, 64, layout.item.values())
        self._history = Table(rows, 64, [layout.history, (start, start + 1), lists.pop("recently_shown")])
        self._tokens = Table(rows, 16, (layout.profile | lists).values())
        super().__init__(self._history.width + self._tokens.width, len(layout.watch_values), 63 + 3, 0.001)

    def item_vectors(self, keys):
        return self._items(keys).view(len(keys), -1, 64).sum(dim=1)

    def step(self, batch, embeddings=True):
        """Against the batch's own items, and half as many uniform ones."""
        places, size = self._layout.places, batch.size
        keys = np.vstack([batch.keys[:, : places.profile], batch.keys[: size // 2, places.negative :]])
        _, firsts, columns = np.unique(keys[:, 0], return_index=True, return_inverse=True)
        log_q = np.log(np.pad(batch.head["popularity"], (0, size // 2))[firsts] + 1e-6)
        with torch.set_grad_enabled(embeddings):
            items, history, tokens = (
                self.item_vectors(keys[firsts]),
                self._history(batch.keys),
                self._tokens(batch.keys),
            )
        with mixed_precision(True):
            out = self.network(torch.cat([history, tokens, self.forms(batch.values)], dim=1))
            bypass = ((out[:, :3, None] + 1) * history.view(size, 3, 64)).sum(dim=1)
            scores = pad(out[:, 3:] + bypass[:, :-1], (0, 1), value=1) @ items.T
        self.descend(cross_entropy(scores - torch.from_numpy(log_q), torch.from_numpy(columns[:size]), reduction="sum"))


class Ranker(_Model):
    """Without nextwatch's calibration, weight averaging and guards against broken batches."""

    def __init__(self, layout, rows):
        self._table = Table(rows, 8, (layout.item | layout.profile | {"history": layout.history}).values())
        super().__init__(self._table.width, len(layout.impression_values), 2, 0.0004)

    def step(self, batch, embeddings=True):
        with torch.set_grad_enabled(embeddings):
            embedded = self._table(batch.keys)
        with mixed_precision(True):
            logits = self.network(torch.cat([embedded, self.forms(batch.values)], dim=1))
        weight, watched, seconds = (
            torch.from_numpy(batch.head[x].astype(np.float32)) for x in ("weight", "watched", "seconds")
        )
        chance, time = logits.float().T
        self.descend(
            (
                weight * softplus(chance)
                - watched * chance
                + 0.1 * (seconds * softplus(-time) + watched * softplus(time))
            ).sum()
        )
