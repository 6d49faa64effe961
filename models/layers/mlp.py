"""The multilayer perceptron that the built-in user tower and ranker are made of."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from nextwatch.core.state import FeatureAxis
from nextwatch.models.layers.inputs import Batch, Shapes


class MLP(nn.Module):
    """ReLU layers and then a linear one, over all the inputs of a batch. Returns [batch, outputs].

    `skip` adds a linear function of the inputs to the output, computed by extra units of the first layer. The output
    then starts at zero. A tower's must not: item embeddings do, and neither of the two would ever get a gradient.
    """

    def __init__(
        self, shapes: Shapes, layers: Sequence[int], outputs: int, generator: torch.Generator | None, skip: bool = False
    ) -> None:
        super().__init__()
        self._width, self.outputs = layers[0], outputs
        self.first = Linear(sum(map(math.prod, shapes.values())), layers[0] + skip * outputs, generator)
        later = [Linear(*pair, generator) for pair in itertools.pairwise([*layers, outputs])]
        self.rest = nn.Sequential(*itertools.chain(*((nn.ReLU(), layer) for layer in later)))
        if skip:
            for part in (*later[-1].parameters(), *(weights[self._width :] for weights in self.first.parameters())):
                nn.init.zeros_(part)

    def parameter_axes(self, inputs: Sequence[Hashable], outputs: Sequence[Hashable]) -> dict[str, FeatureAxis]:
        """The labels of each parameter's rows and columns, given those of the inputs and outputs."""
        layers = {name: layer for name, layer in self.named_modules() if isinstance(layer, Linear)}
        axes: dict[str, FeatureAxis] = {}
        for name, layer in layers.items():
            rows: Sequence[Hashable] = outputs if layer is self.rest[-1] else range(layer.out_features)
            if layer is self.first and layer.out_features > self._width:
                rows = [*range(self._width), *outputs]
            columns = inputs if layer is self.first else range(layer.in_features)
            axes |= {f"{name}.weight": FeatureAxis(columns, rows=rows), f"{name}.bias": FeatureAxis(rows)}
        return axes

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(batch.flat)

    def layers(self, inputs: Tensor) -> Tensor:
        units = self.first(inputs)
        if units.shape[1] == self._width:
            return cast(Tensor, self.rest(units))
        hidden, direct = torch.split(units, [self._width, self.outputs], dim=1)
        return cast(Tensor, self.rest(hidden) + direct)


class Linear(nn.Linear):
    """A linear layer whose first weights come from the given generator."""

    def __init__(self, inputs: int, outputs: int, generator: torch.Generator | None) -> None:
        super().__init__(inputs, outputs)
        for weights in self.parameters():
            nn.init.uniform_(weights, -(inputs**-0.5), inputs**-0.5, generator)

    def reset_parameters(self) -> None:
        """Torch's global generator is left alone: other threads may be drawing from it."""
