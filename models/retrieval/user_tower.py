"""The built-in user tower."""

from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from nextwatch.core.state import FeatureAxis
from nextwatch.models.layers.embeddings import Bag
from nextwatch.models.layers.inputs import Batch, Shapes
from nextwatch.models.layers.mlp import MLP, Linear
from nextwatch.models.settings import RetrievalSettings

# The first inputs are the watch history, newest first, pooled at these scales. They use the item tower's embeddings.
SCALES = {
    "history.newest": Bag(0, 1),
    "history.previous": Bag(1, 2),
    "history.short": Bag(0, 8, decay=0.6),
    "history.medium": Bag(0, 24, decay=0.85),
    "history.long": Bag(0, 64, decay=0.97),
}
_FIRST_GATES = (1.0, 0.0, 1.0, 1.0, 2.0)  # So from the start, an item that is like those watched scores high.
POOLS = ("history", "last_watch", "recently_shown")  # The next inputs are items too, with embeddings of their own.
UNITS = 128


def _gated_sum(gates: Tensor, inputs: Tensor, dimension: int) -> Tensor:
    """The first vectors of `inputs`, each times its gate, without the element that is an item's bias."""
    vectors = inputs[:, : gates.shape[1] * dimension].view(*gates.shape, dimension)
    return (gates[:, :, None] * vectors).sum(dim=1)[:, :-1]


class OrderLayer(nn.Module):
    """Learns from the SCALES what follows what: a gated linear unit (SwiGLU), a linear layer and a gated sum.

    One product computes the inputs of all three. Only the sum is not zero at first.
    """

    def __init__(self, dimension: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self._dimension, self._widths = dimension, [UNITS, UNITS, dimension - 1, len(SCALES)]
        self.first = Linear(len(SCALES) * dimension, sum(self._widths), generator)
        self.last = Linear(UNITS, dimension - 1, generator)
        for part in (*self.last.parameters(), *(weights[2 * UNITS :] for weights in self.first.parameters())):
            nn.init.zeros_(part)
        self.first.bias.data[-len(SCALES) :] = torch.tensor(_FIRST_GATES)

    def forward(self, scales: Tensor) -> Tensor:
        values, switches, linear, gates = self.first(scales).split(self._widths, dim=1)
        return cast(Tensor, self.last(values * silu(switches)) + linear + _gated_sum(gates, scales, self._dimension))


class UserTower(MLP):
    """Returns [batch, dimension - 1]: the order layer over the SCALES, plus the paper's ReLU layers over the rest.

    The POOLS also bypass those layers, which give their gates, so a new item's embedding counts from its first step.
    """

    def __init__(self, shapes: Shapes, settings: RetrievalSettings, generator: torch.Generator | None = None) -> None:
        rest = {name: shape for name, shape in shapes.items() if name not in SCALES}
        super().__init__(rest, settings.layers, len(POOLS) + settings.outputs, generator)
        self._dimension, self.order = settings.dimension, OrderLayer(settings.dimension, generator)

    def parameter_axes(self, inputs: Sequence[Hashable], outputs: Sequence[Hashable]) -> dict[str, FeatureAxis]:
        return super().parameter_axes(inputs[self.order.first.in_features :], outputs)

    def forward(self, batch: Batch) -> Tensor:
        # The gradient of `split` is one copy, where that of two slices is two arrays of zeros and their sum.
        scales, rest = torch.split(batch.flat, [self.order.first.in_features, self.first.in_features], dim=1)
        gates, learned = torch.split(self.layers(rest), [len(POOLS), self._dimension - 1], dim=1)
        return cast(Tensor, self.order(scales) + learned + _gated_sum(gates + 1, rest, self._dimension))
