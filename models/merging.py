"""Local SGD: each rank trains on its own users, and after each round their models are merged into one."""

from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.merging import Shared, SharedTable, Touched, add_rows, differences, shares
from nextwatch.core.state import State, joined, nest, unnest
from nextwatch.core.team import Team
from nextwatch.models.layers.devices import to_host
from nextwatch.models.layers.embeddings import EPSILON, Embeddings, EmbeddingTrainer
from nextwatch.models.layers.network import Network
from nextwatch.models.layers.optimiser import Optimiser
from nextwatch.models.layers.quantiles import Quantiles
from nextwatch.models.ranking.ranker import Ranker

CONVERGED = 100  # After so many updates in a round, a row has nearly converged, so the ranks' changes are averaged.
RATE_SCALING = 0.5  # Each of N ranks takes 1 / N of the steps, so Adam's rate is raised by this power of N.


class SharedEmbeddings(SharedTable[Embeddings]):
    """Merges an embedding table. Keys that have no row yet are exchanged too, so `min_count` spans all ranks."""

    def __init__(self, trainer: EmbeddingTrainer, rank: int) -> None:
        super().__init__(trainer.embeddings)
        self._trainer, self._rank = trainer, rank
        self._unadmitted = trainer.unadmitted = list[Array]()

    def _differences(self, touched: Touched) -> State:
        own, agreed, unadmitted = (
            self.own.table,
            self.agreed.table,
            np.concatenate([touched.keys[:0], *self._unadmitted]),
        )
        self._unadmitted.clear()
        return {
            "weights": differences(own["weights"], agreed["weights"], touched),
            "squares": differences(own["squares"][:, None], agreed["squares"][:, None], touched),
            "unadmitted": unadmitted,
        }

    def _fold(self, updates: Sequence[State]) -> None:
        table = self.agreed.table
        rows, new = table.claim(joined(updates, "keys"))
        # Each change to a new row holds its random start, so those are averaged.
        scales = shares(rows, np.where(new, np.inf, joined(updates, "touches") / CONVERGED))
        squares, gained = table["squares"], joined(updates, "squares")
        alone = np.maximum(squares[rows] + gained[:, 0], 0)
        add_rows(squares[:, None], rows, gained, scales)
        squares[rows] = np.maximum(squares[rows], 0)
        # Adagrad would have taken shorter steps, had it known of the other ranks' gradients.
        scales *= np.where(new, 1, np.sqrt(np.minimum((alone + EPSILON) / (squares[rows] + EPSILON), 1)))
        start = 0
        for rank, one in enumerate(updates):
            stop = start + len(one["keys"])
            add_rows(table["weights"], rows[start:stop], one["weights"], scales[start:stop])
            start = stop
            if rank != self._rank:
                self._trainer.count_remote(one["unadmitted"])


class SharedLayers(Shared):
    """Parameters are averaged, weighted by each rank's steps. Quantiles and buffers are those of the busiest rank."""

    def __init__(self, optimiser: Optimiser, networks: Sequence[Network], quantiles: Quantiles, team: Team) -> None:
        self._optimiser, self._quantiles, self._team = optimiser, quantiles, team
        self._networks, self._steps = networks, optimiser.steps
        optimiser.rate = optimiser.network.settings.learning_rate * team.size**RATE_SCALING

    def local_update(self) -> State:
        steps, self._steps = self._optimiser.steps - self._steps, self._optimiser.steps
        buffers = {str(n): to_host(buffer).flatten() for n, buffer in enumerate(self._optimiser.network.buffers())}
        counts = {"steps": np.array([steps]), "ever": np.array([self._steps])}
        return self._quantiles.delta() | nest("buffers", buffers) | counts

    def merge(self, updates: Sequence[State]) -> None:
        busiest, steps = updates[int(joined(updates, "ever").argmax())], joined(updates, "steps")
        self._quantiles.patch(busiest)
        for network in self._networks if steps.any() else ():
            network.flat *= float(steps[self._team.rank] / steps.sum())
            self._team.all_reduce(network.flat)
            network.set_buffers([network.tensor(buffer.copy()) for buffer in unnest("buffers", busiest).values()])


class SharedCalibration(Shared):
    """Each rank calibrates to its own users, who are a random sample of all, and the results are averaged."""

    def __init__(self, ranker: Ranker, optimiser: Optimiser) -> None:
        self._ranker, self._optimiser, self._samples = ranker, optimiser, ranker.samples

    def local_update(self) -> State:
        ranker = self._ranker
        return {
            "offsets": np.array([[ranker.base, ranker.calibration.shifts]]),
            "watch_time": ranker.watch_time.terms[None].copy(),
            "samples": np.array([ranker.samples - self._samples]),
            "steps": np.array([self._optimiser.steps]),
        }

    def merge(self, updates: Sequence[State]) -> None:
        ranker, steps = self._ranker, joined(updates, "steps")
        ranker.samples = self._samples = self._samples + int(joined(updates, "samples").sum())
        if steps.any():
            ranker.base[:], ranker.calibration.shifts[:] = np.average(joined(updates, "offsets"), 0, steps)
            ranker.watch_time.terms[:] = np.average(joined(updates, "watch_time"), 0, steps)
