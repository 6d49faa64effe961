"""Makes the ranker wait for the outcome of a long video.

Its label is far from final when its window closes. Corrections would add up to the right label, but they come later,
and a network can tell their features from fresh ones, as by the hour of the day. It would learn that fresh videos go
unwatched and old ones never do. So it gets such a sample only once, when the video could have ended.
"""

from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.rows import SampleQueue
from nextwatch.core.settings import SECOND
from nextwatch.core.state import Resharding, State, record
from nextwatch.stream.join.output import CLOSED, FORGOTTEN, OUTPUT
from nextwatch.stream.schema import DRAIN

LONG, LONGEST_WAIT = 150, 4 * 3600  # seconds. A shorter video will have ended within the usual window.
_NEVER = np.iinfo(np.int64).max
_OUTCOME = ["scene_weight", "action_weight", "seconds", "acted", "watched"]
_WAITING = record(number=np.int64, user=np.int64, **{name: OUTPUT[name] for name in _OUTCOME})


class DelayedLabels(SampleQueue):
    """The outcome so far of each sample that waits, and when it is `due`. A row that is done is blank until it leaves.

    Beyond `budget` bytes, the oldest wait no longer.
    """

    def __init__(self, budget: int, max_watch_time: float) -> None:
        super().__init__("number", head=np.zeros(0, _WAITING), due=np.zeros(0, np.int64))
        self._limit, self._longest = max(budget // self.row_bytes, 1), min(max_watch_time, LONGEST_WAIT)

    def select(self, state: State, old_rank: int, resharding: Resharding) -> State:
        return self.rows_of(state, resharding.is_mine(state["head"]["user"]) & (state["due"] != _NEVER))

    def process(
        self, outputs: Array, events: Array, closed: Array, durations: Array, corrected: Array
    ) -> tuple[Array, Array]:
        """`closed` and `corrected` are rows of `outputs`, and `durations` are those of the closed ones' videos.

        Returns the rows of `outputs` that are early, and a CLOSED output for each sample whose wait ends, in order.
        """
        waits = (durations > LONG) & ~outputs["stated"][closed]
        closed, held = closed[waits], len(self)
        if not held and not len(closed):
            return closed, outputs[:0]
        began = outputs["event"][closed]
        wait = (np.minimum(durations[waits], self._longest) * SECOND).astype(np.int64)
        self.push(outputs[["sample", "user", *_OUTCOME]][closed].astype(_WAITING), events["now"][began] + wait)
        head, due = self.live()
        ending, ends = self._ends(events, held, began)

        def end_of(rows: Array) -> Array:
            places = np.searchsorted(ending, rows)
            return np.where(np.append(ending, -1)[places] == rows, np.append(ends, 0)[places], len(events))

        rows = self.find(outputs["sample"][corrected])
        early = (rows >= 0) & (due[rows] != _NEVER) & (outputs["event"][corrected] <= end_of(rows))
        head[_OUTCOME][rows[early]] = outputs[_OUTCOME][corrected[early]]

        forgets = outputs[["user", "event"]][outputs["kind"] == FORGOTTEN]
        theirs = np.flatnonzero(np.isin(head["user"], forgets["user"])) if len(forgets) else ending[:0]
        for row, end in zip(theirs.tolist(), end_of(theirs).tolist(), strict=True):
            at, start = forgets["event"][forgets["user"] == head["user"][row]], began[row - held] if row >= held else 0
            if ((start <= at) & (at <= end)).any():
                self._blank([row])

        order = np.argsort(ends, kind="stable")
        order = order[due[ending[order]] != _NEVER]
        released = np.zeros(len(order), OUTPUT)
        released[["sample", "user", *_OUTCOME]] = head[ending[order]]
        released["kind"], released["event"] = CLOSED, ends[order]
        self._blank(ending)
        if due[0] == _NEVER:
            self.drop(int(np.append(due == _NEVER, False).argmin()))
        return np.concatenate([closed, corrected[early]]), released

    def _ends(self, events: Array, held: int, began: Array) -> tuple[Array, Array]:
        """The rows whose wait ends among these events, and at which. Those from `held` on came at events `began`."""
        due, times = self.live()[1], np.where(events["kind"] == DRAIN, _NEVER - 1, events["now"])
        rows = np.union1d(np.flatnonzero(due <= times.max()), np.arange(max(len(self) - self._limit, 0)))
        ends = np.searchsorted(np.maximum.accumulate(times), due[rows])
        starts = np.append(began, 0)[np.where(rows >= held, rows - held, -1)]
        for n in np.flatnonzero(ends < starts).tolist():  # The clock has gone back since.
            ends[n] = starts[n] + np.append(times[starts[n] :] >= due[rows[n]], True).argmax()
        over = np.flatnonzero(rows < len(self) - self._limit)
        ends[over] = np.minimum(ends[over], np.append(began, 0)[np.maximum(rows[over] + self._limit - held, -1)])
        return rows[ends < len(events)], ends[ends < len(events)]

    def _blank(self, rows: Sequence[int] | Array) -> None:
        head, due = self.live()
        head[["user", *_OUTCOME]][rows], due[rows] = 0, _NEVER
