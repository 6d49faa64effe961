"""The dense layers, and the guarded step that trains them."""

import contextlib
import itertools
import math
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from nextwatch.core.errors import ConfigError
from nextwatch.core.jit import Array
from nextwatch.core.state import FeatureAxis, State, Stateful, matching, stored

CPU = torch.device("cpu")
ROWS_PER_THREAD = 1024
EXPLOSION = 1000  # A loss so many times the usual one is not learned from.
CLIP = 5  # A gradient is cut to so many times the usual norm.
_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def labels(kind: str, names: Iterable[str], width: int) -> list[Hashable]:
    """Names for a run of inputs, by which their weights are found again when features come and go."""
    return [(kind, name, place) for name in names for place in range(width)]


class Network(nn.Module, Stateful):
    """ReLU layers, then a linear one. All weights are views of the one vector `flat`.

    A `shortcut` adds a linear function of the inputs, held in further units of the first layer.
    Such a network starts at zero. A tower must not: item rows do, and neither would ever get a gradient.
    """

    def __init__(
        self,
        inputs: Sequence[Hashable],
        layers: Sequence[int],
        outputs: int,
        seed: int,
        shortcut: bool = False,
        device: torch.device = CPU,
    ) -> None:
        super().__init__()
        self.labels, self._width, self.device = inputs, layers[0], device
        dice = torch.Generator().manual_seed(seed)
        self.first = _Linear(len(inputs), layers[0] + shortcut * outputs, dice)
        later = [_Linear(*pair, dice) for pair in itertools.pairwise([*layers, outputs])]
        self.rest = nn.Sequential(*itertools.chain(*((nn.ReLU(), layer) for layer in later)))
        if shortcut:
            for part in (*later[-1].parameters(), *(weights[self._width :] for weights in self.first.parameters())):
                nn.init.zeros_(part)
        self.to(device)
        self.flat = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(self.flat, self.parameters())

    def forward(self, inputs: Tensor) -> Tensor:
        units = self.first(inputs)
        if units.shape[1] == self._width:
            return cast(Tensor, self.rest(units))
        hidden, direct = units.tensor_split([self._width], dim=1)
        return cast(Tensor, self.rest(hidden) + direct)

    def tensor(self, array: Array) -> Tensor:
        """On the network's device; on the CPU, with no copy."""
        return torch.from_numpy(array).to(self.device)

    def predict(self, inputs: Array) -> Array:
        with torch.inference_mode(), threads_for(len(inputs)):
            return to_host(self(self.tensor(inputs)).float())

    def feature_axes(self) -> dict[str, FeatureAxis]:
        """A new input gets weights of zero, so it starts with no effect."""
        return {"first.weight": FeatureAxis(self.labels)}

    def state(self) -> State:
        return {name: to_host(weights) for name, weights in self.state_dict().items()}

    def restore(self, state: State) -> None:
        for name, weights in self.state_dict().items():
            weights.copy_(torch.tensor(matching(to_host(weights), state[name])))


class _Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, dice: torch.Generator) -> None:
        super().__init__(inputs, outputs)
        for weights in self.parameters():
            nn.init.uniform_(weights, -(inputs**-0.5), inputs**-0.5, dice)

    def reset_parameters(self) -> None:
        """Torch's own generator is left alone: other threads may be drawing from it."""


class Optimiser(Stateful):
    """Adam that lets no broken batch reach the weights."""

    steps: int = stored("steps")
    skipped: int = stored("skipped")
    _usual_loss: float = stored("usual_loss")
    _usual_norm: float = stored("usual_norm")

    def __init__(self, network: Network, rate: float) -> None:
        self.network, self._rate = network, rate
        self._parameters = list(network.parameters())
        self._moments = network.flat.new_zeros((2, len(network.flat)))
        self.steps = self.skipped = 0
        self.pace = 1.0
        self._usual_loss = self._usual_norm = 0.0

    def feature_axes(self) -> dict[str, FeatureAxis]:
        return {"first_layer": FeatureAxis(self.network.labels)}

    def state(self) -> State:
        inputs = self.network.first.weight
        first, others = np.split(to_host(self._moments), [inputs.numel()], axis=1)
        return super().state() | {"first_layer": first.reshape(2, *inputs.shape), "others": others}

    def restore(self, state: State) -> None:
        super().restore(state)
        moments = np.hstack([state["first_layer"].reshape(2, -1), state["others"]])
        self._moments = self.network.tensor(matching(to_host(self._moments), moments))

    def step(self, loss: Tensor, size: int, inputs: Sequence[Tensor]) -> list[Array] | None:
        """`loss` is summed over `size` samples. Returns its gradients for `inputs`, or None if the batch is skipped."""
        gradients = torch.autograd.grad(loss, [*inputs, *self._parameters])
        of_inputs = [to_host(gradient) for gradient in gradients[: len(inputs)]]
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
        first, second = self._moments
        adam(
            params=[self.network.flat],
            grads=[flat],
            exp_avgs=[first],
            exp_avg_sqs=[second],
            max_exp_avg_sqs=[],
            state_steps=[flat.new_full((), self.steps)],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._rate * self.pace,
            weight_decay=0,
            eps=1e-6,
            maximize=False,
        )
        self.steps += 1
        return of_inputs


def device_of(name: str) -> torch.device:
    """Under torchrun, "cuda" is each rank's own GPU."""
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise ConfigError(f"device: there is no {device}; torch finds {torch.cuda.device_count()} GPUs")
    return device


def to_host(tensor: Tensor) -> Array:
    """On the CPU, with no copy."""
    return tensor.detach().cpu().numpy()


def mixed_precision(wanted: bool) -> torch.autocast:
    """Matrix products in bfloat16, where the processor has it: three to four times as fast. Weights stay float32.

    Each new shape is compiled, which takes milliseconds, so it is for full batches only. A GPU stays in float32.
    """
    return torch.autocast("cpu", torch.bfloat16, enabled=wanted and _HAS_BFLOAT16, cache_enabled=False)


def threads_for(rows: int) -> contextlib.AbstractContextManager[None]:
    """Small products gain nothing from a second thread, and take many times longer if its core is busy."""
    return threads_at(min(max(rows // ROWS_PER_THREAD, 1), torch.get_num_threads()))


@contextlib.contextmanager
def threads_at(wanted: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    if wanted != usual:  # Each change empties torch's caches.
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if wanted != usual:
            torch.set_num_threads(usual)
