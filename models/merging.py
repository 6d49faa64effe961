"""How ranks that have each learned from their own users come back to one model."""

from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.merging import Shared, SharedTable, Touched, add_rows, differences, shares
from nextwatch.core.state import State, joined
from nextwatch.core.team import Team
from nextwatch.models.layers.dense import Network, Optimiser
from nextwatch.models.layers.embeddings import FLOOR, Embeddings, EmbeddingTrainer
from nextwatch.models.layers.quantiles import Quantiles
from nextwatch.models.ranking.ranker import Ranker

SETTLING = 100  # A row that is touched so often in a round has gone most of the way that it will.
PACE = 0.5  # Each of N ranks takes 1 / N of the steps, so Adam's rate is raised by this power of N.


class SharedEmbeddings(SharedTable[Embeddings]):
    """Also pools the sightings of keys that have no row yet, so that `min_count` is of the whole stream."""

    def __init__(self, trainer: EmbeddingTrainer, rank: int) -> None:
        super().__init__(trainer.embeddings)
        self._trainer, self._rank = trainer, rank
        self._sighted = trainer.sighted = list[Array]()

    def _differences(self, touched: Touched) -> State:
        own, agreed, sighted = self.own.table, self.agreed.table, np.concatenate([touched.keys[:0], *self._sighted])
        self._sighted.clear()
        return {
            "weights": differences(own["weights"], agreed["weights"], touched),
            "squares": differences(own["squares"][:, None], agreed["squares"][:, None], touched),
            "sighted": sighted,
        }

    def _fold(self, updates: Sequence[State]) -> None:
        table = self.agreed.table
        rows, new = table.claim(joined(updates, "keys"))
        # Each change to a new row holds its random start, so those are averaged.
        scales = shares(rows, np.where(new, np.inf, joined(updates, "touches") / SETTLING))
        squares, gained = table["squares"], joined(updates, "squares")
        alone = np.maximum(squares[rows] + gained[:, 0], 0)
        add_rows(squares[:, None], rows, gained, scales)
        squares[rows] = np.maximum(squares[rows], 0)
        # Adagrad would have taken shorter steps, had it known of the other ranks' gradients.
        scales *= np.where(new, 1, np.sqrt(np.minimum((alone + FLOOR) / (squares[rows] + FLOOR), 1)))
        start = 0
        for rank, one in enumerate(updates):
            stop = start + len(one["keys"])
            add_rows(table["weights"], rows[start:stop], one["weights"], scales[start:stop])
            start = stop
            if rank != self._rank:
                self._trainer.hear_of(one["sighted"])


class SharedLayers(Shared):
    """Networks are averaged by the steps that each rank took. The quantiles are those of the busiest rank."""

    def __init__(self, optimiser: Optimiser, networks: Sequence[Network], quantiles: Quantiles, team: Team) -> None:
        self._optimiser, self._quantiles, self._team = optimiser, quantiles, team
        self._weights, self._steps = [network.flat for network in networks], optimiser.steps
        optimiser.pace = team.size**PACE

    def local_update(self) -> State:
        steps, self._steps = self._optimiser.steps - self._steps, self._optimiser.steps
        return self._quantiles.delta() | {"steps": np.array([steps]), "ever": np.array([self._steps])}

    def merge(self, updates: Sequence[State]) -> None:
        self._quantiles.patch(updates[int(joined(updates, "ever").argmax())])
        steps = joined(updates, "steps")
        for weights in self._weights if steps.any() else ():
            weights *= float(steps[self._team.rank] / steps.sum())
            self._team.all_reduce(weights)


class SharedCalibration(Shared):
    """Each rank calibrates to its own users, who are a fair draw, and the results are averaged."""

    def __init__(self, ranker: Ranker, optimiser: Optimiser) -> None:
        self._ranker, self._optimiser, self._samples = ranker, optimiser, ranker.samples

    def local_update(self) -> State:
        ranker = self._ranker
        return {
            "offsets": np.array([[ranker.base, ranker.calibration.shifts]]),
            "samples": np.array([ranker.samples - self._samples]),
            "steps": np.array([self._optimiser.steps]),
        }

    def merge(self, updates: Sequence[State]) -> None:
        ranker, steps = self._ranker, joined(updates, "steps")
        ranker.samples = self._samples = self._samples + int(joined(updates, "samples").sum())
        if steps.any():
            ranker.base[:], ranker.calibration.shifts[:] = np.average(joined(updates, "offsets"), 0, steps)
