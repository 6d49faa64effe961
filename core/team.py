"""The ranks that train one model together. This is the team of one; `ranks/torchrun.py` has that of several.

Each method is a collective: every rank must call it, and in the same order.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.state import State

T = TypeVar("T")
HOME_BITS = 48  # The bits of a user's key from this one up decide the rank. Tables hash by the low ones.


class Team:
    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """The leader also does what is done only once: it keeps the index, and names each file."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Each rank's value, in order of rank. It travels as JSON."""
        return [value]

    def all_gather_arrays(self, arrays: State) -> list[State]:
        """Each rank's arrays. They may differ only in length."""
        return [arrays]

    def all_to_all(self, messages: Sequence[bytes]) -> list[bytes]:
        """Send each rank its message, and get one from each."""
        return list(messages)

    def all_reduce(self, tensor: Any) -> None:
        """Replace a torch tensor by the sum of each rank's."""

    def broadcast(self, value: T) -> T:
        return self.all_gather(value)[0]

    def anyone(self, flag: bool) -> bool:
        return any(self.all_gather(bool(flag)))

    def everyone(self, flag: bool) -> bool:
        return all(self.all_gather(bool(flag)))

    def alike(self, value: object) -> bool:
        first, *others = self.all_gather(value)
        return all(other == first for other in others)

    def barrier(self) -> None:
        self.all_gather(None)


ALONE = Team()


def home_of(users: Array, ranks: int) -> Array:
    """The rank that holds each of these users' keys. Key 0, which is no user, goes to the leader."""
    homes: Array = ((users >> HOME_BITS) & np.int64(0xFFFF)) % ranks
    return homes
