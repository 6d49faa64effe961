"""Holds an impression's features until its window closes and, if it is kept, until its horizon has passed."""

import numpy as np

from nextwatch.core.jit import Array, kernel
from nextwatch.core.rows import Queue, Rows
from nextwatch.core.state import Stateful
from nextwatch.stream.facts import CLOSED, CORRECTED, DROPPED, FORGOTTEN, REPEATED
from nextwatch.stream.layout import Layout


class WaitingRoom(Stateful):
    saved = ("_open", "_kept", "_traffic")

    def __init__(self, layout: Layout, budget: int) -> None:
        self._blank = layout.blank_impressions
        self._open, self._kept = Queue(*layout.blank_impressions(0)), Queue(*layout.blank_impressions(0))
        self._limit = max(1, budget // self._kept.row_bytes)
        self._traffic = np.zeros(3)

    def __len__(self) -> int:
        return len(self._open)

    @property
    def occupancy(self) -> float:
        return len(self._kept) / self._limit

    @property
    def oldest_event(self) -> int | None:
        """The place in the stream of the oldest impression that can still yield a sample."""
        return min((int(queue.live()[0]["event"][0]) for queue in (self._kept, self._open) if len(queue)), default=None)

    def samples(self) -> list[Rows]:
        """Views of all that it holds."""
        return [Rows(*queue.live()) for queue in (self._open, self._kept)]

    def process(self, facts: Array, events: Rows, shown: Rows, oldest: int) -> Rows:
        """The samples and corrections that the facts release, in order. Numbers below `oldest` are then let go."""
        kinds = facts["kind"]
        self._open.push(*shown)
        self._merge_repeats(facts[kinds == REPEATED], events)
        closings = np.flatnonzero((kinds == CLOSED) | (kinds == DROPPED))
        keep = np.flatnonzero((kinds[closings] == CLOSED) & (facts["audit"][closings] > 0))
        closed = closings[keep]
        self._keep(Rows(*self._open.live()).take(keep), facts.take(closed))
        self._open.drop(len(closings))

        kept = Rows(*self._kept.live())
        first_new = kept.size - len(closed)
        corrected = np.flatnonzero(kinds == CORRECTED)
        rows = _places(kept, facts["sample"][corrected])
        corrected, rows = corrected[rows >= 0], rows[rows >= 0]
        # The budget is applied as of each fact, so that the size of the chunk makes no difference.
        in_reach = first_new + np.searchsorted(closed, corrected) - rows <= self._limit
        released = np.concatenate([closed, corrected[in_reach]])
        order = np.argsort(released)
        samples = kept.take(np.concatenate([np.arange(first_new, kept.size), rows[in_reach]])[order])
        _label(samples.head, facts.take(released[order]), events.head["now"])
        samples.head["traffic"] = self._count_traffic(facts, released[order])
        self._kept.drop(int(_search(kept.head, np.array([oldest]))[0]))
        self._kept.drop(len(self._kept) - self._limit)
        forgets = np.flatnonzero(kinds == FORGOTTEN)
        return self._with_notices(samples, released[order], forgets, facts, events) if len(forgets) else samples

    def _with_notices(self, samples: Rows, places: Array, forgets: Array, facts: Array, events: Rows) -> Rows:
        """Put a row for each forgotten user among the samples. `places` and `forgets` are rows of `facts`."""
        notices = self._blank(len(forgets))
        notices.head["forget"], notices.head["user"] = True, facts["user"][forgets]
        notices.head["at"] = events.head["now"][facts["event"][forgets]]
        before = np.searchsorted(places, forgets)
        return Rows(*(np.insert(rows, before, more, axis=0) for rows, more in zip(samples, notices, strict=True)))

    def _count_traffic(self, facts: Array, places: Array) -> Array:
        """The totals as they stood after the facts at these places."""
        counted = np.flatnonzero(((facts["kind"] == CLOSED) | (facts["kind"] == CORRECTED)) & ~facts["unheard"])
        late = facts["kind"][counted] == CORRECTED
        news = [
            facts[name][counted] - 1.0 * late * facts[f"earlier_{name}"][counted] for name in ("watched", "seconds")
        ]
        totals: Array = np.vstack([self._traffic, np.transpose([~late, *news])]).cumsum(axis=0)
        self._traffic = totals[-1].copy()
        return totals.take(np.searchsorted(counted, places, "right"), axis=0)

    def _merge_repeats(self, repeats: Array, events: Rows) -> None:
        """A number that an impression reports twice takes the larger value."""
        if len(repeats):
            waiting, said = Rows(*self._open.live()), events.values[repeats["event"]]
            np.fmax.at(waiting.values[:, : said.shape[1]], _places(waiting, repeats["sample"]), said)

    def _keep(self, samples: Rows, facts: Array) -> None:
        for name in ("weight", "audit", "damping", "unheard"):
            samples.head[name] = facts[name]
        self._kept.push(*samples)


def _places(samples: Rows, numbers: Array) -> Array:
    """The row of each sample number, or -1."""
    rows = _search(samples.head, numbers)
    found = rows < samples.size
    found[found] = samples.head["number"][rows[found]] == numbers[found]
    return np.where(found, rows, -1)


def _search(heads: Array, numbers: Array) -> Array:
    rows = np.empty(len(numbers), np.int64)
    _bisect(heads, numbers.copy(), rows)
    return rows


@kernel
def _bisect(heads: Array, numbers: Array, rows: Array) -> None:
    """`np.searchsorted`, without the copy that it would make of the whole strided column."""
    for i, number in enumerate(numbers):
        low, high = 0, len(heads)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if heads[middle].number < number else (low, middle)
        rows[i] = low


def _label(heads: Array, facts: Array, clock: Array) -> None:
    heads["at"], heads["late"] = clock[facts["event"]], facts["kind"] == CORRECTED
    for prefix, told in (("", True), ("earlier_", heads["late"])):
        watched, boost = facts[f"{prefix}watched"], facts[f"{prefix}boost"]
        heads[f"{prefix}watched"], heads[f"{prefix}seconds"] = watched & told, facts[f"{prefix}seconds"] * told
        action = np.where(watched & (boost >= 0), boost, 1)
        heads[f"{prefix}emphasis"] = facts["favour"] * heads["damping"] * action * told
