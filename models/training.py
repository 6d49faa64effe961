"""What the trainers of the towers and of the ranker have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows, SampleQueue
from nextwatch.core.state import Role, Scope, Stateful, stored
from nextwatch.models.batching import Batcher, Due
from nextwatch.models.layers.devices import mixed_precision, threads_for
from nextwatch.models.layers.embeddings import EmbeddingTrainer
from nextwatch.models.layers.network import Network
from nextwatch.models.layers.optimiser import Optimiser

AVERAGING = 0.005  # how far each step moves the served network towards the trained one


class ModelTrainer(Stateful, ABC):
    """Online training with rehearsal (experience replay): each batch is learned as it comes, along with older samples.

    Each new sample earns some samples of credit, which are spent on draws from the replay buffer. A copy of the
    network is trained, and the served one is its exponential moving average, which evens out the noise of each step.
    """

    _network: Network = stored("network", Scope.SHARED)
    optimiser: Optimiser = stored("optimiser", Scope.LOCAL)
    _batcher: Batcher = stored("batcher", Scope.USER, Role.STREAM)
    _replay: SampleQueue = stored("rehearsal", Scope.USER, Role.STREAM)
    _batches: int = stored("batches", Scope.LOCAL)
    _credit: float = stored("credit", Scope.LOCAL)
    loss: float = stored("loss", Scope.LOCAL)
    tables: Sequence[EmbeddingTrainer]

    def __init__(self, served: Network, empty: Rows, replay: SampleQueue) -> None:
        self.settings, self._seed, self._served, self._replay = served.settings, served.seed, served, replay
        self._network = Network(type(served.module), served.inputs, served.settings, served.seed, served.device)
        self.optimiser = Optimiser(self._network, self.settings.learning_rate)
        self._batcher = Batcher(empty, self.settings, self._forget)
        self._batches, self._credit, self.loss = 0, 0.0, 0.0

    def learn(
        self, samples: Rows, now: int, flush: bool = False, before: Callable[[Due], None] = lambda due: None
    ) -> None:
        """Train on each batch that is due at the stream time `now`, after calling `before`.

        With `flush`, a partial batch is due too.
        """
        with threads_for(self.settings.batch_size):
            for batch, due in self._batcher.batches(self._usable(samples), now, flush):
                before(due)
                self._learn_batch(batch, due.time, np.random.default_rng([self._seed, self._batches]))
                self._batches += 1

    def clear_rehearsal(self) -> None:
        self._replay.drop(len(self._replay))
        self._replay.reserve(0)  # This gives its memory back.

    def _usable(self, samples: Rows) -> Rows:
        return samples

    def _average(self, least: float = 0) -> None:
        """After a step, move the served network by at least that share. A young one changes fast, and moves further."""
        self._served.flat.lerp_(self._network.flat, max(AVERAGING, least, 5 / (self.optimiser.steps + 4)))
        self._served.set_buffers(self._network.buffers())

    def _precision(self, size: int) -> torch.autocast:
        return mixed_precision(self.settings.mixed_precision and size == self.settings.batch_size)

    @abstractmethod
    def _learn_batch(self, batch: Rows, now: int, random: np.random.Generator) -> None: ...

    @abstractmethod
    def _forget(self, users: Array) -> None:
        """Erase what the replay buffer holds of these users."""
