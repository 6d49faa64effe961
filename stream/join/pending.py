"""Holds the features of impressions until the join gives their labels."""

from collections.abc import Sequence

import numpy as np

from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import Rows, SampleQueue, blank_rows, sample_axes
from nextwatch.core.state import FeatureAxis, Resharding, Scope, State, Stateful, record, stored
from nextwatch.stream.features.layout import Layout
from nextwatch.stream.join.delayed import DelayedLabels
from nextwatch.stream.join.disk.folder import SegmentFolder
from nextwatch.stream.join.forgotten import Forgotten
from nextwatch.stream.join.output import CLOSED, CORRECTED, DROPPED, FORGOTTEN, REPEATED
from nextwatch.stream.join.spilled import SpilledSamples
from nextwatch.stream.sampling.sampler import action_factor
from nextwatch.stream.settings import StreamSettings

_REPEAT = record(number=np.int64, user=np.int64)


class PendingSamples(Stateful):
    """Two queues of impression samples, as `Layout` describes them, each in order of arrival. Both spill to disk.

    A sample is featurised when it is shown, and waits in `_open` until its window closes. If the sampler keeps it, it
    is then labelled and emitted, and waits in `_kept`, in case a late watch corrects its label. `_repeats` has the
    numbers that further rows of an open impression gave. `_traffic` float64[3] totals the impressions, the watches,
    and the seconds of all but long videos, sampled or not.
    """

    _open: SampleQueue = stored("open", Scope.USER)
    _kept: SampleQueue = stored("kept", Scope.USER)
    _repeats: SampleQueue = stored("repeats", Scope.USER)
    _delayed: DelayedLabels = stored("delayed", Scope.USER)
    _traffic: Array = stored("traffic", Scope.USER)
    spilled_open: SpilledSamples = stored("spilled_open", Scope.USER)
    spilled_kept: SpilledSamples = stored("spilled_kept", Scope.USER)

    def __init__(self, settings: StreamSettings, layout: Layout, folder: SegmentFolder, forgotten: Forgotten) -> None:
        self._layout, self._forgotten, self._traffic = layout, forgotten, np.zeros(3)
        self._open, self._kept = (SampleQueue("number", **layout.blank_impressions(0)._asdict()) for _ in range(2))
        self._repeats = SampleQueue("number", **blank_rows(0, _REPEAT, 0, layout.places.event.values)._asdict())
        memory = settings.memory.join
        self._delayed = DelayedLabels(memory // 8, settings.input.max_watch_time)
        self.spilled_open, self.spilled_kept = (
            SpilledSamples(folder, queue, memory // 64, forgotten) for queue in (self._open, self._kept)
        )

    def feature_axes(self) -> dict[str, FeatureAxis]:
        given = FeatureAxis(self._layout.impression_values[: self._layout.places.event.values], np.nan)
        own = {"repeats.values": given, "delayed.head": FeatureAxis(self._layout.actions, bits=("acted",))}
        return sample_axes(self._layout.impression_axes, "open", "kept") | own

    def combine(self, selected: Sequence[State], resharding: Resharding) -> State:
        resharding.traffic = np.sum([state["traffic"] for state in selected], axis=0) / resharding.size
        return super().combine(selected, resharding) | {"traffic": resharding.traffic}

    def scrub_repeats(self) -> None:
        repeats = Rows(*self._repeats.live())
        repeats.anonymise(self._forgotten.among(repeats.head))

    def set_tower_scores(self, shown: Rows, scores: Array, released: Sequence[Rows]) -> None:
        """Write `scores` [shown, scores] into the samples `shown`, and into their copies here and in `released`."""
        if shown.size:
            columns, numbers = self._layout.tower_scores, shown.head["number"].copy()
            shown.values[:, columns] = scores
            edges = numbers[[0, -1]] + [0, 1]
            held = [Rows(*queue.live()).between(*queue.count_before(edges)) for queue in (self._open, self._kept)]
            for rows in (*held, *released):
                new = np.flatnonzero((edges[0] <= rows.head["number"]) & (rows.head["number"] < edges[1]))
                rows.values[np.ix_(new, columns)] = scores[np.searchsorted(numbers, rows.head["number"][new])]

    def process(self, outputs: Array, events: Rows, shown: Rows) -> Rows:
        """Queue `shown`, and return the samples and corrections that the outputs release, in order."""
        kinds, numbers = outputs["kind"], outputs["sample"]
        thinned = shown.head["thinned"]
        self._open.push(*(shown.take(np.flatnonzero(~thinned)) if thinned.any() else shown))
        self._note_repeats(outputs[kinds == REPEATED], events)
        closed = np.flatnonzero((kinds == CLOSED) & (outputs["audit"] > 0))
        fresh, found = self.spilled_open.samples(numbers[closed])
        closed = closed[found]
        self._keep(fresh, outputs.take(closed), events.head)
        self._drop_open(int(numbers[(kinds == CLOSED) | (kinds == DROPPED)].max(initial=0)))

        corrected = np.flatnonzero(kinds == CORRECTED)
        early, delayed = self._delayed.process(outputs, events.head, closed, self._durations(fresh), corrected)
        # A delayed sample comes after the outputs of the event that ends its wait.
        places = np.concatenate([closed, corrected, np.searchsorted(outputs["event"], delayed["event"], "right") - 1])
        labels = np.concatenate([outputs.take(closed), outputs.take(corrected), delayed])
        older, found = self.spilled_kept.samples(labels["sample"][len(closed) :])
        rows = np.concatenate([np.arange(len(closed)), len(closed) + found])
        order = np.argsort(places[rows], kind="stable")
        samples = Rows(*map(np.concatenate, zip(fresh, older, strict=True))).take(order) if older.size else fresh
        rows = rows[order]
        places = places[rows]
        _label(samples.head, labels.take(rows), events.head)
        samples.head["delayed"] = rows >= len(closed) + len(corrected)
        samples.head["early"] = np.isin(places, early) & ~samples.head["delayed"]
        samples.head["traffic"] = self._count_traffic(outputs, places)
        forgets = np.flatnonzero(kinds == FORGOTTEN)
        return self._with_notices(samples, places, forgets, outputs, events) if len(forgets) else samples

    def _durations(self, samples: Rows) -> Array:
        """Where a video's is not given, it is guessed from how long the counters expect a watch of it to be."""
        given, log_seconds = self._layout.durations(samples.values), self._layout.priors(samples.values)[:, 1]
        return np.where(np.isnan(given), 3 * np.expm1(log_seconds), given)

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
        watches, seconds = (
            outputs[name][counted] - 1.0 * late * outputs[f"earlier_{name}"][counted] for name in ("watched", "seconds")
        )
        gains = ~late, watches, seconds * ~outputs["long"][counted]
        totals: Array = np.vstack([self._traffic, np.transpose(gains)]).cumsum(axis=0)
        self._traffic = totals[-1].copy()
        return totals.take(np.searchsorted(counted, places, "right"), axis=0)

    def _note_repeats(self, repeats: Array, events: Rows) -> None:
        values = events.values[repeats["event"]]
        if (given := ~np.isnan(values).all(axis=1)).any():
            head = repeats[["sample", "user"]][given].astype(_REPEAT)
            self._repeats.push(head, np.zeros((len(head), 0), np.int64), values[given])

    def _keep(self, samples: Rows, outputs: Array, events: Array) -> None:
        """A number that an impression reports twice takes the larger value."""
        if not samples.size:
            return
        (head, _, values), numbers = self._repeats.live(), outputs["sample"]
        due = np.flatnonzero(head["number"] <= numbers[-1])
        rows = np.searchsorted(numbers, head["number"][due])
        found = numbers[rows] == head["number"][due]
        np.fmax.at(samples.values[:, : values.shape[1]], rows[found], values[due[found]])
        for name in ("damping", "unheard", "busy"):
            samples.head[name] = outputs[name]
        for name in ("weight", "audit"):  # The requests that thinning has left stand for all.
            samples.head[name] = outputs[name] / (1 - samples.head["thinning"])
        samples.head["at"] = events["now"][outputs["event"]]
        self._kept.push(*samples)

    def _drop_open(self, last: int) -> None:
        """Windows close in order, and `last` is the number of the latest that has."""
        self._open.drop(int(self._open.count_before(np.array([last + 1]))[0]))
        self._repeats.drop(int(np.append(self._repeats.live()[0]["number"] <= last, False).argmin()))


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
