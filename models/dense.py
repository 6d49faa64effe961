"""The dense layers, and the guarded step that trains them."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from nextwatch.core.jit import Array
from nextwatch.core.state import State, Stateful, matching

EXPLOSION = 1000  # A loss so many times the usual one is not learned from.
CLIP = 5  # A gradient is cut to so many times the usual norm.


class Network(nn.Sequential, Stateful):
    """ReLU layers, then a linear one that starts at zero. All weights are views of the one vector `flat`."""

    def __init__(self, inputs: int, layers: Sequence[int], outputs: int, seed: int) -> None:
        widths = [inputs, *layers]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            hidden = [(nn.Linear(*pair), nn.ReLU(inplace=True)) for pair in itertools.pairwise(widths)]
            last = nn.Linear(widths[-1], outputs)
        nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)
        super().__init__(*itertools.chain(*hidden), last)
        self.flat = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(self.flat, self.parameters())

    def predict(self, inputs: Array) -> Array:
        with torch.inference_mode():
            outputs: Array = self(torch.from_numpy(inputs)).numpy()
        return outputs

    def state(self) -> State:
        return {name: weights.numpy() for name, weights in self.state_dict().items()}

    def restore(self, state: State) -> None:
        for name, weights in self.state().items():
            weights[:] = matching(weights, state[name])


class Optimiser(Stateful):
    """Adam that lets no broken batch reach the weights."""

    saved = ("_moments", "steps", "skipped", "_usual_loss", "_usual_norm")

    def __init__(self, network: Network, rate: float, decay: float) -> None:
        self._network, self._rate, self._decay = network, rate, decay
        self._parameters = list(network.parameters())
        self._moments = np.zeros((2, len(network.flat)), np.float32)
        self.steps = self.skipped = 0
        self._usual_loss = self._usual_norm = 0.0

    def step(self, loss: Tensor, size: int, inputs: Sequence[Tensor]) -> list[Array] | None:
        """`loss` is summed over `size` samples. Returns its gradients for `inputs`, or None if the batch is skipped."""
        gradients = torch.autograd.grad(loss, [*inputs, *self._parameters])
        of_inputs = [gradient.numpy() for gradient in gradients[: len(inputs)]]
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients[len(inputs) :]])
        mean, norm = abs(loss.item()) / size, flat.norm().item()
        if not math.isfinite(mean + norm + sum(float(gradient.sum()) for gradient in of_inputs)):
            self.skipped += 1
            return None
        limit = EXPLOSION * max(self._usual_loss, 1)
        memory = min(self.steps + 1, 100)
        self._usual_loss += (min(mean, limit) - self._usual_loss) / memory  # A lasting change is soon usual.
        if mean > limit:
            self.skipped += 1
            return None
        allowed = min(norm, CLIP * self._usual_norm) if self.steps > 20 and self._usual_norm else norm
        self._usual_norm += (allowed - self._usual_norm) / memory
        if allowed < norm:
            flat *= allowed / norm
        first, second = torch.from_numpy(self._moments)
        adam(
            params=[self._network.flat],
            grads=[flat],
            exp_avgs=[first],
            exp_avg_sqs=[second],
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(float(self.steps))],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._rate,
            weight_decay=self._decay,
            decoupled_weight_decay=True,
            eps=1e-6,
            maximize=False,
        )
        self.steps += 1
        return of_inputs


def leaf(array: Array) -> Tensor:
    return torch.from_numpy(array).requires_grad_()
