"""How ranks that have each seen their own users come back to one catalogue, and one set of counters."""

from collections.abc import Callable, Sequence

import numpy as np

from nextwatch.core.jit import Array, kernel
from nextwatch.core.merging import Shared, SharedTable, Touched, add_rows, before, shares
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import State, joined
from nextwatch.stream.features import counters, popularity
from nextwatch.stream.features.catalogue import Catalogue, CatalogueArrays, packed, stock, unpacked
from nextwatch.stream.features.counters import Counters
from nextwatch.stream.features.featurise import overlay, overlay_numbers
from nextwatch.stream.screening.clock import is_far_ahead
from nextwatch.stream.screening.counts import EventCounts

Now = Callable[[], int]  # the stream's clock at the end of the round, which is the same on every rank


class SharedCatalogue(SharedTable[Catalogue]):
    """Heat adds up. Of the attributes, each rank sends those that it changed, and the newest win."""

    def __init__(self, catalogue: Catalogue, leads: Array, now: Now) -> None:
        super().__init__(catalogue)
        self._leads, self._now = leads[: catalogue.table["tokens"].shape[1]].copy(), now

    def _differences(self, touched: Touched) -> State:
        own, agreed = self.own.arrays(), self.agreed.arrays()
        items, tokens, numbers, heat = (column.take(touched.rows, axis=0) for column in own[1:5])
        old_items, old_tokens, old_numbers, old_heat = (before(column, touched.agreed_rows) for column in agreed[1:5])
        _bring_up_to(own.mixture, heat, self._now())
        _bring_up_to(agreed.mixture, old_heat, self._now())
        new = touched.agreed_rows < 0
        items["published"] *= items["published"] != old_items["published"]
        undecided = items[["decided", "withdrawn"]] == old_items[["decided", "withdrawn"]]
        items["decided"][undecided] = NO_TIME - 1  # older than anything, so it overrules no other rank
        changed = np.flatnonzero((tokens != old_tokens).any(axis=1))
        said = np.zeros_like(tokens)  # A list is sent whole if any of it has changed.
        said[changed] = tokens[changed] * ((tokens != old_tokens)[changed] @ (self._leads[:, None] == self._leads))
        return packed(self.own.names[touched.rows]) | {
            "items": items,
            "tokens": said,
            "numbers": np.where((numbers == old_numbers) & ~new[:, None], np.nan, numbers),
            "heat": heat["counts"] - old_heat["counts"],
            "mixture": own.mixture.copy(),
        }

    def _fold(self, updates: Sequence[State]) -> None:
        columns = [joined(updates, name) for name in ("keys", "items", "tokens", "numbers", "heat")]
        self.agreed.table.touch(columns[0])
        catalogue = self.agreed.arrays(len(columns[0]))
        _fold_items(catalogue, np.argsort(columns[1]["updated"], kind="stable"), self._leads, *columns)
        for one in updates:
            self.agreed.name(one["keys"], unpacked(one))
        mixture, mixtures = catalogue.mixture, joined(updates, "mixture")
        if (lessons := mixtures["lessons"] - mixture["lessons"]).any():
            taken = shares(np.zeros_like(lessons), lessons / np.minimum(mixture["lessons"] + 1, popularity.MEMORY))
            mixture["lessons"] += lessons.sum()
            for name in ("shares", "uniform"):
                moves = np.tensordot(taken, mixtures[name] - mixture[name], 1)
                mixture[name] = np.maximum(mixture[name] + moves, popularity.MIN_SHARE)


@kernel
def _bring_up_to(mixtures: Array, heat: Array, now: int) -> None:
    popularity.advance(mixtures[0], now)
    for one in heat:
        popularity.cool(one, mixtures[0].at)


@kernel
def _fold_items(
    catalogue: CatalogueArrays,
    order: Array,
    leads: Array,
    keys: Array,
    items: Array,
    tokens: Array,
    numbers: Array,
    gained: Array,
) -> None:
    mixture = catalogue.mixture[0]
    for i in order:
        row = stock(catalogue, keys[i])
        item, said, heat = catalogue.items[row], items[i], catalogue.heat[row]
        item.published, item.updated = said.published or item.published, max(item.updated, said.updated)
        overrules = said.withdrawn and said.decided >= NO_TIME and is_far_ahead(item.decided, mixture.clock)
        if said.decided >= item.decided or (overrules and not item.withdrawn):
            item.withdrawn, item.decided = said.withdrawn, said.decided
        overlay(catalogue.tokens[row], tokens[i], leads, 0, catalogue.tokens[row])
        overlay_numbers(catalogue.numbers[row], numbers[i], catalogue.numbers[row])
        popularity.cool(heat, mixture.at)
        earlier, item.arrived = said.arrived < item.arrived, min(said.arrived, item.arrived)
        for scale in range(popularity.SCALES):
            for signal in range(popularity.SIGNALS):
                gain = gained[i, scale, signal]
                if signal == popularity.ARRIVED:  # An item arrives once, when the first rank sees it.
                    gain = (gain - heat.counts[scale, signal]) * earlier
                heat.counts[scale, signal] = max(heat.counts[scale, signal] + gain, 0)
                mixture.counts[scale, signal] = max(mixture.counts[scale, signal] + gain, 0)


class SharedCounters(SharedTable[Counters]):
    def __init__(self, own: Counters, now: Now) -> None:
        super().__init__(own)
        self._now = now

    def _differences(self, touched: Touched) -> State:
        own, old = self.own.table["tallies"], before(self.agreed.table["tallies"], touched.agreed_rows)
        return {"sums": self._faded(own.take(touched.rows)) - self._faded(old)}

    def _fold(self, updates: Sequence[State]) -> None:
        rows, _ = self.agreed.table.claim(joined(updates, "keys"))
        tallies = self.agreed.table["tallies"]
        distinct, places = np.unique(rows, return_inverse=True)
        sums = self._faded(tallies.take(distinct))
        add_rows(sums, places, joined(updates, "sums"), shares(rows, joined(updates, "touches") / counters.MEMORY))
        kept = distinct >= 0
        _sums(tallies)[distinct[kept]], tallies["at"][distinct[kept]] = np.maximum(sums[kept], 0), self._now()

    def _faded(self, tallies: Array) -> Array:
        ages = np.where(tallies["at"] == NO_TIME, 0, np.maximum(self._now() - tallies["at"], 0))
        faded: Array = _sums(tallies) * np.exp2(-ages / counters.HALF_LIFE)[:, None]
        return faded


def _sums(tallies: Array) -> Array:
    """A view of all fields but the time."""
    return tallies.view((np.float64, tallies.itemsize // 8))[:, 1:]


class SharedCounts(Shared):
    def __init__(self, event_counts: EventCounts) -> None:
        self._event_counts, self._agreed = event_counts, event_counts.fates.copy()

    def local_update(self) -> State:
        return {"fates": self._event_counts.fates - self._agreed}

    def merge(self, updates: Sequence[State]) -> None:
        self._event_counts.fates[:] = self._agreed = self._agreed + sum(one["fates"] for one in updates)
