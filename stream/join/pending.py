"""Holds the features of impressions until the join gives their labels."""

from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import Rows, SampleQueue, sample_axes
from nextwatch.core.state import FeatureAxis, Resharding, Scope, State, Stateful, stored
from nextwatch.stream.features.layout import Layout
from nextwatch.stream.join.output import CLOSED, CORRECTED, DROPPED, FORGOTTEN, REPEATED
from nextwatch.stream.sampling.sampler import action_factor


class PendingSamples(Stateful):
    """Two queues of impression samples, as `Layout` describes them, each in order of arrival.

    A sample is featurised when it is shown, and waits in `_open` until its window closes. If the sampler keeps it, it
    is then labelled and emitted, and waits in `_kept` until the horizon, in case a late watch corrects its label.
    `_traffic` float64[3] totals the impressions, watches and seconds of the stream, sampled or not.
    """

    _open: SampleQueue = stored("open", Scope.USER)
    _kept: SampleQueue = stored("kept", Scope.USER)
    _traffic: Array = stored("traffic", Scope.USER)

    def __init__(self, layout: Layout, budget: int) -> None:
        self._layout = layout
        self._open, self._kept = (SampleQueue("number", **layout.blank_impressions(0)._asdict()) for _ in range(2))
        self._limit = max(1, budget // self._kept.row_bytes)
        self._traffic = np.zeros(3)

    def __len__(self) -> int:
        return len(self._open)

    @property
    def occupancy(self) -> float:
        return len(self._kept) / self._limit

    @property
    def oldest_event(self) -> int | None:
        """The offset in the stream of the oldest impression that can still yield a sample."""
        return min((int(queue.live()[0]["event"][0]) for queue in (self._kept, self._open) if len(queue)), default=None)

    def feature_axes(self) -> dict[str, FeatureAxis]:
        return sample_axes(self._layout.impression_axes, "open", "kept")

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        resharding.traffic = np.sum([state["traffic"] for state in selected], axis=0) / resharding.size
        return super().combine(selected, resharding) | {"traffic": resharding.traffic}

    def samples(self) -> list[Rows]:
        """Views of all that it holds."""
        return [Rows(*queue.live()) for queue in (self._open, self._kept)]

    def set_tower_scores(self, shown: Rows, scores: Array, released: Rows) -> None:
        """Write `scores` [shown, scores] into the newest samples, `shown`, and their copies here and in `released`."""
        if shown.size:
            columns, numbers = self._layout.tower_scores, shown.head["number"].copy()
            shown.values[:, columns] = scores
            newest = [rows.between(-shown.size, rows.size) for rows in self.samples()]
            for rows in (*newest, released):
                new = np.flatnonzero(rows.head["number"] >= numbers[0])
                rows.values[np.ix_(new, columns)] = scores[np.searchsorted(numbers, rows.head["number"][new])]

    def process(self, outputs: Array, events: Rows, shown: Rows, oldest: int) -> Rows:
        """Queue `shown`, and return the samples and corrections that the outputs release, in order.

        Samples whose number is below `oldest` can get no more corrections, and are then dropped.
        """
        kinds = outputs["kind"]
        self._open.push(*shown)
        self._merge_repeats(outputs[kinds == REPEATED], events)
        closings = np.flatnonzero((kinds == CLOSED) | (kinds == DROPPED))
        keep = np.flatnonzero((kinds[closings] == CLOSED) & (outputs["audit"][closings] > 0))
        closed = closings[keep]
        self._keep(Rows(*self._open.live()).take(keep), outputs.take(closed))
        self._open.drop(len(closings))

        kept = Rows(*self._kept.live())
        first_new = kept.size - len(closed)
        corrected = np.flatnonzero(kinds == CORRECTED)
        rows = self._kept.find(outputs["sample"][corrected])
        corrected, rows = corrected[rows >= 0], rows[rows >= 0]
        # The budget is applied as of each output, so that the size of the chunk makes no difference.
        in_reach = first_new + np.searchsorted(closed, corrected) - rows <= self._limit
        released = np.concatenate([closed, corrected[in_reach]])
        order = np.argsort(released)
        samples = kept.take(np.concatenate([np.arange(first_new, kept.size), rows[in_reach]])[order])
        _label(samples.head, outputs.take(released[order]), events.head)
        samples.head["traffic"] = self._count_traffic(outputs, released[order])
        self._kept.drop(int(self._kept.count_before(np.array([oldest]))[0]))
        self._kept.drop(len(self._kept) - self._limit)
        forgets = np.flatnonzero(kinds == FORGOTTEN)
        return self._with_notices(samples, released[order], forgets, outputs, events) if len(forgets) else samples

    def _with_notices(self, samples: Rows, places: Array, forgets: Array, outputs: Array, events: Rows) -> Rows:
        """Put a row for each forgotten user among the samples. `places` and `forgets` are rows of `outputs`."""
        notices = self._layout.blank_impressions(len(forgets))
        notices.head["forget"], notices.head["user"] = True, outputs["user"][forgets]
        notices.head["at"] = events.head["now"][outputs["event"][forgets]]
        before = np.searchsorted(places, forgets)
        return Rows(*(np.insert(rows, before, more, axis=0) for rows, more in zip(samples, notices, strict=True)))

    def _count_traffic(self, outputs: Array, places: Array) -> Array:
        """The totals as they stood after the outputs at these places."""
        counted = np.flatnonzero(((outputs["kind"] == CLOSED) | (outputs["kind"] == CORRECTED)) & ~outputs["unheard"])
        late = outputs["kind"][counted] == CORRECTED
        gains = [
            outputs[name][counted] - 1.0 * late * outputs[f"earlier_{name}"][counted] for name in ("watched", "seconds")
        ]
        totals: Array = np.vstack([self._traffic, np.transpose([~late, *gains])]).cumsum(axis=0)
        self._traffic = totals[-1].copy()
        return totals.take(np.searchsorted(counted, places, "right"), axis=0)

    def _merge_repeats(self, repeats: Array, events: Rows) -> None:
        """A number that an impression reports twice takes the larger value."""
        if len(repeats):
            waiting, repeated = Rows(*self._open.live()), events.values[repeats["event"]]
            np.fmax.at(waiting.values[:, : repeated.shape[1]], self._open.find(repeats["sample"]), repeated)

    def _keep(self, samples: Rows, outputs: Array) -> None:
        for name in ("weight", "audit", "damping", "unheard"):
            samples.head[name] = outputs[name]
        self._kept.push(*samples)


@kernel
def _label(heads: Array, outputs: Array, events: Array) -> None:
    """Give each sample its outcome, and a correction also the outcome that it replaces."""
    for n, output in enumerate(outputs):
        head, exposure = heads[n], output.scene_weight * heads[n].damping
        head.at, head.late = events[output.event].now, output.kind == CORRECTED
        head.watched, head.seconds, head.acted = output.watched, output.seconds, output.acted
        head.emphasis = exposure * (action_factor(output.action_weight) if head.watched else 1)
        if head.late:
            head.earlier_watched, head.earlier_seconds = output.earlier_watched, output.earlier_seconds
            head.earlier_acted = output.earlier_acted
            factor = action_factor(output.earlier_action_weight) if head.earlier_watched else 1
            head.earlier_emphasis = exposure * factor
