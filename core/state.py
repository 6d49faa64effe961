"""How the stateful parts are stored: each declares its own state, and the whole is one flat dictionary of arrays.

    class Dedup(Stateful):
        _seen: Queue = stored("seen", Scope.USER)

From these declarations follow checkpoints, the deltas that servers get, resharding, the fitting of a model to changed
features, rewinding and the guard against weights that are not finite.
"""

import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nextwatch.core.errors import NextwatchError
from nextwatch.core.jit import Array
from nextwatch.core.shared import copy_of

State = dict[str, Array]  # by dotted name


class Scope(enum.Enum):
    """Whose a piece of state is, when several ranks train one model."""

    USER = enum.auto()  # It is of the rank's own users, and follows them when the number of ranks changes.
    SHARED = enum.auto()  # It is the same on every rank.
    LOCAL = enum.auto()  # It is a rank's own running estimate, for which another rank's would do.


class Role(enum.Enum):
    WEIGHTS = enum.auto()  # Answers are computed from it, so it must be finite.
    STREAM = enum.auto()  # It holds the learner's place in the stream, so it is neither kept with weights nor rewound.


@dataclass
class Stored:
    name: str
    scope: Scope | None
    role: Role | None
    budget: str | None
    attribute: str = field(init=False)

    def __set_name__(self, owner: type[Stateful], attribute: str) -> None:
        self.attribute, owner.declared = attribute, (*owner.declared, self)


def stored(name: str, scope: Scope | None = None, role: Role | None = None, budget: str | None = None) -> Any:
    """Declare that an attribute, which is a number, an array or a stateful part, is stored under `name`.

    What is declared of a part holds for all that is in it; a part with no `scope` declares that piece by piece.
    `budget` names the `memory` setting that bounds it.
    """
    return Stored(name, scope, role, budget)


class FeatureAxis(NamedTuple):
    """An axis of a stored array that has places for each feature or objective. A new one's are filled with `absent`."""

    labels: Sequence[Hashable]
    absent: float = 0
    axis: int = -1
    rows: Sequence[Hashable] | None = None  # the labels of the first axis, if that follows the objectives too
    bits: Sequence[str] = ()  # In an array of records, the places are the bits of these fields.


@dataclass
class Resharding:
    """One rank's view of a change in the number of ranks. A part may leave here what later parts need."""

    rank: int
    size: int
    is_mine: Callable[[Array], Array]  # of users' keys
    source: int  # the old rank whose shared and local state this one takes over
    renumber: Sequence[Callable[[Array], Array]] = ()  # for each old rank, the new numbers of its impressions
    traffic: Array | None = None  # this rank's share of the totals of impressions, watches and seconds


class Diverged(Exception):
    """No delta leads to that state, such as one with fewer rows."""


class Stateful:
    """A part with state. One that holds arrays in another form than attributes overrides `state` and `restore`."""

    declared: ClassVar[tuple[Stored, ...]] = ()

    def state(self) -> State:
        """Views, not copies: they hold only until the part next changes."""
        return self._collect(lambda part: part.state())

    def restore(self, state: State) -> None:
        self._hand_out(state, lambda part, own: part.restore(own))

    def delta(self) -> State:
        """What a server's copy needs in order to catch up from the previous call."""
        return self._collect(lambda part: part.delta()) if self.declared else self.state()

    def delta_to(self, state: State) -> State:
        """The delta that leads from this copy to a whole `state`. It changes nothing, and may raise `Diverged`."""
        delta = dict(state)
        for one, value in self._pieces():
            if isinstance(value, Stateful):
                delta |= nest(one.name, value.delta_to(unnest(one.name, state)))
        return delta

    def patch(self, delta: State) -> None:
        return self._hand_out(delta, lambda part, own: part.patch(own)) if self.declared else self.restore(delta)

    def feature_axes(self) -> dict[str, FeatureAxis]:
        """By stored name, the arrays that have a place for each feature. A part that has such adds its own."""
        parts = ((one.name, value) for one, value in self._pieces() if isinstance(value, Stateful))
        return {f"{name}.{key}": axis for name, part in parts for key, axis in part.feature_axes().items()}

    def names_where(self, wanted: Callable[[Stored], bool]) -> list[str]:
        """The stored names of the pieces that are declared so, for `under`."""
        names = []
        for one, value in self._pieces():
            inner = value.names_where(wanted) if isinstance(value, Stateful) else []
            names += [one.name] if wanted(one) else [f"{one.name}.{name}" for name in inner]
        return names

    def select(self, state: State, old_rank: int, resharding: Resharding) -> State:
        """The first step of resharding: what this rank needs of an old rank's state."""
        selected: State = {}
        for one, value in self._pieces():
            if isinstance(value, Stateful) and one.scope in (None, Scope.USER):
                selected |= nest(one.name, value.select(unnest(one.name, state), old_rank, resharding))
            elif one.scope is Scope.USER or old_rank == resharding.source:
                selected |= under([one.name], state)
        return selected

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        """The second step: make one state of those. Arrays that are of users are put end to end."""
        state: State = {}
        for one, value in self._pieces():
            if isinstance(value, Stateful) and one.scope in (None, Scope.USER):
                state |= nest(one.name, value.combine([unnest(one.name, part) for part in selected], resharding))
            elif one.scope is Scope.USER:
                state[one.name] = joined(selected, one.name)
            else:
                state |= under([one.name], selected[resharding.source])
        return state

    def _pieces(self) -> Iterator[tuple[Stored, Any]]:
        return ((one, getattr(self, one.attribute)) for one in self.declared)

    def _collect(self, of_part: Callable[[Stateful], State]) -> State:
        state: State = {}
        for one, value in self._pieces():
            state |= nest(one.name, of_part(value)) if isinstance(value, Stateful) else {one.name: np.asarray(value)}
        return state

    def _hand_out(self, state: State, to_part: Callable[[Stateful, State], None]) -> None:
        for one, value in self._pieces():
            if isinstance(value, Stateful):
                to_part(value, unnest(one.name, state))
            elif isinstance(value, np.ndarray):
                setattr(self, one.attribute, copy_of(matching(value, state[one.name])))
            else:
                setattr(self, one.attribute, state[one.name].item())


def nest(name: str, state: State) -> State:
    return {f"{name}.{key}": value for key, value in state.items()}


def unnest(name: str, state: State) -> State:
    return {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(f"{name}.")}


def under(names: Sequence[str], state: State) -> State:
    """The arrays that have one of these names, or belong to a part that has."""
    prefixes = tuple(f"{name}." for name in names)
    return {key: value for key, value in state.items() if f"{key}.".startswith(prefixes)}


def joined(states: Sequence[State], name: str) -> Array:
    return np.concatenate([state[name] for state in states])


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
