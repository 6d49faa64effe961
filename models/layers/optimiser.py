"""The optimiser of the dense layers."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from nextwatch.core.jit import Array
from nextwatch.core.state import FeatureAxis, State, Stateful, matching, stored
from nextwatch.models.layers.devices import to_host
from nextwatch.models.layers.network import Network

EXPLOSION = 1000  # A batch whose loss is so many times the usual one is skipped.
CLIP = 5  # A gradient is clipped to so many times the usual norm.


class Gradients(NamedTuple):
    flat: Tensor  # of the network's parameters
    of_inputs: list[Array]
    loss: float  # per sample
    norm: float  # of `flat`
    finite: bool


class Optimiser(Stateful):
    """Adam with gradient clipping, which skips a batch whose loss explodes or is not finite.

    Its moments are [2, parameters], in the order of the network's `flat`. Call `forward`, and then `step`.
    """

    steps: int = stored("steps")
    skipped: int = stored("skipped")
    _usual_loss: float = stored("usual_loss")
    _usual_norm: float = stored("usual_norm")

    def __init__(self, network: Network, rate: float) -> None:
        self.network, self.rate = network, rate
        self._moments = network.flat.new_zeros((2, len(network.flat)))
        self.steps = self.skipped = 0
        self._usual_loss = self._usual_norm = 0.0

    def feature_axes(self) -> dict[str, FeatureAxis]:
        """The moments follow the parameters, which lie end to end."""
        axes = self.network.feature_axes().items()
        places = (itertools.product([name], axis.rows or [0], axis.labels) for name, axis in axes)
        return {"moments": FeatureAxis(list(itertools.chain(*places)))} if axes else {}

    def state(self) -> State:
        return super().state() | {"moments": to_host(self._moments)}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._moments = self.network.tensor(matching(to_host(self._moments), state["moments"]).copy())

    def forward(self, inputs: Tensor) -> Tensor:
        self._buffers_before = [buffer.clone() for buffer in self.network.buffers()]
        return self.network(inputs, self.steps + self.skipped)

    def step(self, loss: Tensor, size: int, inputs: Sequence[Tensor]) -> list[Array] | None:
        """`loss` is summed over `size` samples. Returns its gradients for `inputs`, or None if the batch is skipped."""
        gradients = self.gradients(loss, size, inputs)
        return gradients.of_inputs if self.apply(gradients) else None

    def gradients(self, loss: Tensor, size: int, inputs: Sequence[Tensor]) -> Gradients:
        """The first half of a step. It changes nothing, so several threads may run it at once."""
        gradients = torch.autograd.grad(loss, [*inputs, *self.network.parameters], materialize_grads=True)
        of_inputs = [to_host(gradient) for gradient in gradients[: len(inputs)]]
        flat = self.network.flatten(gradients[len(inputs) :])
        mean, norm = loss.item() / size, flat.norm().item()
        finite = math.isfinite(mean + norm + sum(float(gradient.sum()) for gradient in of_inputs))
        return Gradients(flat, of_inputs, mean, norm, finite)

    def apply(self, gradients: Gradients, share: float = 1, weight_decay: float = 0) -> bool:
        """The second half of a step, at this `share` of the learning rate. Returns false if the batch is skipped."""
        flat, mean, norm, finite = gradients.flat, abs(gradients.loss), gradients.norm, gradients.finite
        limit, window = EXPLOSION * max(self._usual_loss, 1), min(self.steps + 1, 100)
        if finite:
            self._usual_loss += (min(mean, limit) - self._usual_loss) / window  # A lasting change is soon usual.
        if not finite or mean > limit:
            self.skipped += 1
            self.network.set_buffers(self._buffers_before)
            return False
        allowed = min(norm, CLIP * self._usual_norm) if self.steps > 20 and self._usual_norm else norm
        self._usual_norm += (allowed - self._usual_norm) / window
        if allowed < norm:
            flat *= allowed / norm
        adam(
            params=[self.network.flat],
            grads=[flat],
            exp_avgs=[self._moments[0]],
            exp_avg_sqs=[self._moments[1]],
            max_exp_avg_sqs=[],
            state_steps=[flat.new_full((), self.steps)],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.rate * share,
            weight_decay=weight_decay,
            decoupled_weight_decay=True,
            eps=1e-6,
            maximize=False,
        )
        self.steps += 1
        return True
