"""How every stateful part is saved and restored: as a flat dictionary of arrays."""

from typing import Any, ClassVar

import numpy as np

from nextwatch.core.errors import NextwatchError
from nextwatch.core.jit import Array

State = dict[str, Array]


class Stateful:
    """Lists in `saved` the attributes that make up its state: numbers, arrays and other stateful parts."""

    saved: ClassVar[tuple[str, ...]] = ()

    def state(self) -> State:
        """Views, not copies: they hold only until the part next changes."""
        return self._collect("state")

    def restore(self, state: State) -> None:
        self._hand_out("restore", state)

    def delta(self) -> State:
        """What a server's copy needs in order to catch up from the previous call."""
        return self._collect("delta") if self.saved else self.state()

    def patch(self, delta: State) -> None:
        return self._hand_out("patch", delta) if self.saved else self.restore(delta)

    def _collect(self, how: str) -> State:
        state: State = {}
        for name in self.saved:
            value = getattr(self, name)
            state |= nest(name, getattr(value, how)()) if isinstance(value, Stateful) else {name: np.asarray(value)}
        return state

    def _hand_out(self, how: str, state: State) -> None:
        for name in self.saved:
            value = getattr(self, name)
            if isinstance(value, Stateful):
                getattr(value, how)(unnest(name, state))
            elif isinstance(value, np.ndarray):
                setattr(self, name, matching(value, state[name]).copy())
            else:
                setattr(self, name, state[name].item())


def nest(name: str, state: State) -> State:
    return {f"{name}.{key}": value for key, value in state.items()}


def unnest(name: str, state: State) -> State:
    return {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(f"{name}.")}


def matching(expected: Array, stored: Array) -> Array:
    """`stored`, once it is sure to have the rows that the code expects. Kernels check no bounds."""
    if (stored.dtype, stored.shape[1:]) != (expected.dtype, expected.shape[1:]):
        raise NextwatchError(
            f"the stored state has rows of {stored.dtype}{stored.shape[1:]}, not {expected.dtype}{expected.shape[1:]}"
        )
    return stored


def record(**fields: Any) -> np.dtype[Any]:
    """A structured type, from field names and their types."""
    return np.dtype(list(fields.items()))
