"""Holds a torch module, built in or the user's own, so that it can be trained, stored and served."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from nextwatch.core.errors import ConfigError
from nextwatch.core.jit import Array
from nextwatch.core.state import FeatureAxis, Role, State, Stateful, Stored, stored
from nextwatch.models.layers.devices import CPU, seeded, threads_for, to_host
from nextwatch.models.layers.inputs import Batch, InputLayer
from nextwatch.models.layers.mlp import MLP
from nextwatch.models.settings import ModelSettings, RankerSettings


def module_class(settings: ModelSettings, built_in: type[nn.Module]) -> type[nn.Module]:
    """The class that the `module` setting names. It is imported, so the settings must not be a model directory's."""
    try:
        found = pkgutil.resolve_name(settings.module) if settings.module else built_in
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{settings.table}.module: {error}. Write MODULE:CLASS, and check PYTHONPATH") from None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ConfigError(f"{settings.table}.module: {settings.module} is no subclass of torch.nn.Module")
    return found


class Network(Stateful):
    """The dense part of a model: a module that maps the input layer's [batch, width] to [batch, outputs].

    Its trainable parameters are views of the one vector `flat`, so that one operation updates or averages them all.
    Its stored state is the module's `state_dict`.
    """

    def __init__(
        self, kind: type[nn.Module], inputs: InputLayer, settings: ModelSettings, seed: int, device: torch.device
    ) -> None:
        self.inputs, self.device, self.settings, self.seed = inputs, device, settings, seed
        shapes = {name: columns.shape for name, columns in inputs.columns.items()}
        if settings.module:
            self._build_users_module(lambda: kind(shapes, settings))
        else:
            self.module = kind(shapes, settings, torch.Generator().manual_seed(seed)).to(device)
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        self.flat = self.flatten(self.parameters).detach()
        nn.utils.vector_to_parameters(self.flat, self.parameters)
        state = self.module.state_dict()
        self._buffers = [name for name, _ in self.module.named_buffers() if name in state]
        self._finite = [name for name, tensor in state.items() if tensor.isfinite().all()]

    def _build_users_module(self, build: Callable[[], nn.Module]) -> None:
        """It is tried on a batch of zeros, so that a mistake in it shows before anything is trained."""
        setting, wanted = f"{self.settings.table}.module", [2, self.settings.outputs]
        try:
            with seeded(self.seed, CPU):
                self.module = build().to(self.device, torch.float32)
            with torch.no_grad():
                shape = list(self(self.tensor(np.zeros((2, len(self.inputs.labels)), np.float32))).shape)
        except KeyError as error:
            raise ConfigError(f"{setting}: there is no input {error}, only {', '.join(self.inputs.columns)}") from error
        if shape != wanted:
            raise ConfigError(f"{setting}: for a batch of 2, it must return the shape {wanted}, not {shape}")

    def __call__(self, inputs: Tensor, step: int | None = None) -> Tensor:
        """With the number of a training `step`, the module runs in training mode, with a seed for that step."""
        batch = Batch(inputs, self.inputs.columns)
        if not self.settings.module:  # The built-in modules have no modes and draw nothing, so they need no lock.
            return cast(Tensor, self.module(batch))
        with seeded(self.seed + (step or 0), self.device):
            # Batch normalisation cannot train on a single sample, and a quiet stream has such batches.
            return cast(Tensor, self.module.train(step is not None and len(inputs) > 1)(batch))

    def predict(self, inputs: Array, block: int | None = None) -> Array:
        """The last bits of a matrix product depend on its shape. With `block`, each has that many rows, so that a row's
        result does not depend on how many others come with it.
        """
        outputs, size = np.empty((len(inputs), self.settings.outputs), np.float32), block or max(len(inputs), 1)
        with torch.no_grad(), threads_for(size):
            for start in range(0, len(inputs), size):
                part = inputs[start : start + size]
                padded = part if len(part) == size else part.take(np.arange(size), axis=0, mode="clip")
                outputs[start : start + size] = to_host(self(self.tensor(padded)).float())[: len(part)]
        return outputs

    def tensor(self, array: Array) -> Tensor:
        """The array on the network's device. On the CPU, the two share their memory."""
        return torch.from_numpy(array).to(self.device)

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """One vector of a tensor for each parameter, such as their gradients."""
        return torch.cat([tensor.reshape(-1) for tensor in tensors] or [torch.zeros(0, device=self.device)])

    def buffers(self) -> list[Tensor]:
        """The state that the module changes itself, such as the running means of batch normalisation."""
        return [self.module.get_buffer(name) for name in self._buffers]

    def set_buffers(self, values: Sequence[Tensor]) -> None:
        for buffer, value in zip(self.buffers(), values, strict=True):
            buffer.detach().copy_(value.detach().view_as(buffer))

    def names_where(self, wanted: Callable[[Stored], bool]) -> list[str]:
        """A tensor that starts out infinite, such as an attention mask, is not among the weights that are guarded."""
        return self._finite if wanted(stored("weights", role=Role.WEIGHTS)) else []

    def feature_axes(self) -> dict[str, FeatureAxis]:
        """A new input or output gets weights of zero. In a user's module, nothing says which weights belong to one."""
        if self.settings.module:
            return {}
        module, settings = cast(MLP, self.module), self.settings
        outputs = settings.output_names if isinstance(settings, RankerSettings) else range(module.outputs)
        return module.parameter_axes(self.inputs.labels, outputs)

    def state(self) -> State:
        return {name: to_host(tensor) for name, tensor in self.module.state_dict().items()}

    def restore(self, state: State) -> None:
        try:
            self.module.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
        except RuntimeError as error:
            advice = "If its code, features or objectives have changed, change them back, or train in a new directory"
            raise ConfigError(f"{self.settings.table}.module does not fit its weights. {advice}. {error}") from None
