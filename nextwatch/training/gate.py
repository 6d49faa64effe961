"""The quality gate, which keeps broken weights from being served."""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nextwatch.core.state import Role, State, under
from nextwatch.model import Model
from nextwatch.storage.directory import ModelDirectory
from nextwatch.storage.kept import kept_weights

if TYPE_CHECKING:
    from nextwatch.evaluation.monitor import Monitor  # Only the daemon is to wait for SciPy and River to load.

NOT_FINITE = "the weights are not finite"

log = logging.getLogger(__name__)


class Hold(NamedTuple):
    """Why the trainer's weights are held back, and the version of the kept ones that are served instead, if any."""

    reason: str
    version: int | None


class QualityGate:
    """Holds the trainer's weights back while they are not finite, or while their rolling quality has collapsed.

    Training and publishing go on meanwhile, so histories and withdrawals stay fresh, but each version tells servers
    to use earlier weights. Only the leader's gate ever holds.

    `stored` is the hold of the checkpoint. One for poor quality waits for `resume`, as only a daemon could lift it.
    """

    def __init__(self, directory: ModelDirectory, stored: Sequence[Any] | None) -> None:
        self._directory, self._stored = directory, Hold(*stored) if stored else None
        self.held = self._stored if self._stored and self._stored.reason == NOT_FINITE else None

    def resume(self) -> None:
        self.held = self._stored

    def clear(self) -> None:
        """Lift any hold, as the weights have been replaced. Nothing else lifts one for weights that are not finite."""
        self.held = self._stored = None

    def hold(self, reason: str, good_until: float = math.inf) -> None:
        """Have servers use the newest weights kept by the time `good_until` events were read, or else the oldest."""
        if not self.held:
            kept = kept_weights(self._directory)
            fitting = [one for one in kept if one.events <= good_until] or kept[-1:]
            self.held = Hold(reason, fitting[0].version if fitting else None)
            log.error("%s, so servers stay with earlier weights", reason)
        elif reason == NOT_FINITE:
            self.held = self.held._replace(reason=reason)

    def check_finite(self, model: Model, state: State) -> None:
        """`state` is what is about to be published of `model`: all of it, or a delta."""
        weights = under(model.names_where(lambda piece: piece.role is Role.WEIGHTS), state).values()
        if not all(np.isfinite(array.sum()) for array in weights if array.dtype.kind == "f"):
            self.hold(NOT_FINITE)

    def check_quality(self, monitor: Monitor) -> None:
        """Hold the weights back if their quality has collapsed, and release them once it has recovered."""
        if collapse := monitor.collapse():
            self.hold(*collapse)
        elif self.held and monitor.has_measured(self.held.reason):
            self.held = None
            log.info("quality has recovered, and servers follow the trainer again")
