"""Decides how much the towers rehearse. It reads only the stream, so no result depends on the machine's speed."""

import numpy as np

from nextwatch.core.rows import Rows
from nextwatch.core.settings import NO_TIME, SECOND
from nextwatch.core.state import Stateful, stored
from nextwatch.models.settings import RetrievalSettings

FEWEST_PASSES, MOST_PASSES = 0.25, 16  # how often a watch is rehearsed
MANY_PASSES = 2  # From here on, rehearsal trains the embeddings too, and the buffer grows.
ALLOWANCE = 256  # rehearsed watches for each second of the stream, beyond the fewest
SAVED_UP = 3600 * ALLOWANCE  # the most that a quiet time leaves for a busy one
MAX_GAP = 0.3  # nats; with a wider generalisation gap, the towers are memorising
MAX_DRIFT = 0.4
SHORT_BUFFER, LONG_BUFFER = 2**17, 2**20  # watches
_WINDOW = 8192  # The newest watches, which stand for the present.


class Pacer(Stateful):
    """On a busy stream, watches are not rehearsed. They are rehearsed many times only while all of these hold:

    - They are scarce. A token bucket that fills with stream time pays for the passes.
    - The towers generalise: their gain on rehearsed watches is not far above that on new ones. A gain is how much
      lower their loss is than that of popularity alone.
    - Old watches are of items that are still watched, as with films and unlike news.
    """

    _tokens: float = stored("tokens")
    _filled_at: int = stored("filled_at")
    _new_gain: float = stored("new_gain")
    _rehearsed_gain: float = stored("rehearsed_gain")
    _drift: float = stored("drift")

    def __init__(self, settings: RetrievalSettings) -> None:
        self._settings, self._filled_at = settings, NO_TIME
        self._tokens = self._new_gain = self._drift = 0.0
        self._rehearsed_gain = 1.0  # What a young model memorises does lasting harm, so the gap starts wide.

    def observe_gain(self, gain: float, watches: int, passes: float) -> None:
        """`passes` is 0 for new watches. Both averages span the same part of the stream, so neither lags."""
        if passes:
            self._rehearsed_gain += _share(watches / passes) * (gain - self._rehearsed_gain)
        else:
            self._new_gain += _share(watches) * (gain - self._new_gain)

    def observe_drift(self, watches: Rows, rehearsed: Rows) -> None:
        """Drift is the share of their popularity that the `rehearsed` items have lost among the newest `watches`."""
        newest, items = np.sort(watches.keys[-_WINDOW:, 0]), rehearsed.keys[:, 0]
        popularity = (newest.searchsorted(items, "right") - newest.searchsorted(items)) / len(newest)
        drift = 1 - float(np.fmin(popularity / rehearsed.head["popularity"], 1).mean())
        self._drift += _share(rehearsed.size) * (drift - self._drift)

    def passes(self, watches: int, now: int, busy: bool) -> float:
        """How many older watches to rehearse for each of these new ones."""
        if self._settings.rehearsal is not None:
            return self._settings.rehearsal
        if busy:
            return 0
        elapsed = 0 if self._filled_at == NO_TIME else max(now - self._filled_at, 0) / SECOND
        self._tokens, self._filled_at = min(self._tokens + ALLOWANCE * elapsed, SAVED_UP), now
        if self._rehearsed_gain - self._new_gain > MAX_GAP or self._drift > MAX_DRIFT:
            return FEWEST_PASSES
        spent = min(self._tokens, (MOST_PASSES - FEWEST_PASSES) * watches)
        self._tokens -= spent
        return FEWEST_PASSES + spent / watches

    def trains_embeddings(self, passes: float) -> bool:
        chosen = self._settings.rehearse_embeddings
        return passes >= MANY_PASSES if chosen is None else chosen

    def buffer_size(self, held: int, passes: float) -> int:
        """Many passes over a short buffer would overfit it. So it grows with those, and otherwise saves the memory."""
        if not passes:
            return 0
        return self._settings.rehearsal_size or (LONG_BUFFER if passes >= MANY_PASSES else max(held, SHORT_BUFFER))


def _share(watches: float) -> float:
    """Their weight in a moving average."""
    return min(watches / _WINDOW, 1)
