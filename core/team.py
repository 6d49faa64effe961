"""The processes that train one model together, and which of them holds each user."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.state import State

RANK_SHIFT = 48  # The bits of a user's key from this one up decide the rank. Hash tables use the low ones.


class Team:
    """A process group, as in torch.distributed. This class is the group of one; distributed/torchrun.py has the rest.

    Each method is a collective: every rank must call it, and in the same order.
    """

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """Rank 0 is the leader. It also does what is done only once, such as keeping the index and numbering files."""
        return self.rank == 0

    def all_gather[T](self, value: T) -> list[T]:
        """Each rank's value, in order of rank. It travels as JSON."""
        return [value]

    def all_gather_arrays(self, arrays: State) -> list[State]:
        """Each rank's arrays, in order of rank. They may differ only in length."""
        return [arrays]

    def all_to_all(self, messages: Sequence[bytes]) -> list[bytes]:
        """Send each rank its message, and get one from each."""
        return list(messages)

    def all_reduce(self, tensor: Any) -> None:
        """Replace a torch tensor by its sum over all ranks."""

    def broadcast[T](self, value: T) -> T:
        """The leader's value."""
        return self.all_gather(value)[0]

    def anyone(self, flag: bool) -> bool:
        return any(self.all_gather(bool(flag)))

    def everyone(self, flag: bool) -> bool:
        return all(self.all_gather(bool(flag)))

    def alike(self, value: object) -> bool:
        """Whether all ranks have the same value."""
        first, *others = self.all_gather(value)
        return all(other == first for other in others)

    def barrier(self) -> None:
        self.all_gather(None)


ALONE = Team()


def rank_of(users: Array, ranks: int) -> Array:
    """The partitioner: for each user's key, the rank that holds the user. Key 0, which is no user, goes to rank 0."""
    return np.asarray(((users >> RANK_SHIFT) & np.int64(0xFFFF)) % ranks)
