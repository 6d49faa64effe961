"""Merges the ranks' copies of the catalogue, the counters and the event counts. Each rank sees only its own users."""

from collections.abc import Callable, Sequence

import numpy as np

from nextwatch.core.jit import Array, kernel
from nextwatch.core.merging import Shared, SharedTable, Touched, add_rows, before, shares
from nextwatch.core.settings import NO_TIME
from nextwatch.core.state import State, joined, nest, unnest
from nextwatch.stream.features import counters, popularity
from nextwatch.stream.features.catalogue import COLUMNS, Catalogue, CatalogueArrays, claim_item
from nextwatch.stream.features.featurise import overlay, overlay_numbers
from nextwatch.stream.features.texts import packed, unpacked
from nextwatch.stream.screening.clock import is_far_ahead
from nextwatch.stream.screening.counts import EventCounts

Now = Callable[[], int]  # the stream's clock at the end of the round, which is the same on every rank


class SharedCatalogue(SharedTable[Catalogue]):
    """The ranks' activity counts are added. Each rank sends the attributes that it changed, and the newest win."""

    def __init__(self, catalogue: Catalogue, first_slots: Array, now: Now) -> None:
        super().__init__(catalogue)
        self._first_slots, self._now = first_slots[: catalogue.table["tokens"].shape[1]].copy(), now
        self._same_attribute = self._first_slots[:, None] == self._first_slots

    def _differences(self, touched: Touched) -> State:
        own, agreed = self.own, self.agreed
        items, tokens, numbers, counts = (own.table[name].take(touched.rows, axis=0) for name in COLUMNS)
        old_items, old_tokens, old_numbers, old_counts = (before(agreed.table[x], touched.agreed_rows) for x in COLUMNS)
        _bring_up_to(own.mixture, counts, self._now())
        _bring_up_to(agreed.mixture, old_counts, self._now())
        new = touched.agreed_rows < 0
        items["published"] *= items["published"] != old_items["published"]
        undecided = items[["decided", "withdrawn", "deleted"]] == old_items[["decided", "withdrawn", "deleted"]]
        items["decided"][undecided] = NO_TIME - 1  # older than anything, so it overrules no other rank
        changed = np.flatnonzero((tokens != old_tokens).any(axis=1))
        sent = np.zeros_like(tokens)  # A list is sent whole if any of it has changed.
        sent[changed] = tokens[changed] * ((tokens != old_tokens)[changed] @ self._same_attribute)
        return (
            own.names.pack(touched.rows)
            | self._new_texts(touched, tokens)
            | {
                "items": items,
                "tokens": sent,
                "numbers": np.where((numbers == old_numbers) & ~new[:, None], np.nan, numbers),
                "activity": counts["counts"] - old_counts["counts"],
                "mixture": own.mixture.copy(),
            }
        )

    def _new_texts(self, touched: Touched, tokens: Array) -> State:
        """The texts that this rank has changed, with what `Catalogue.keep_texts` needs to know of their items."""
        known, columns = np.flatnonzero(touched.agreed_rows >= 0), {}
        for name, column in self.own.texts.items():
            texts = column.read(touched.rows)
            same = texts.gather(known).eq_missing(self.agreed.texts[name].read(touched.agreed_rows[known]))
            columns[name] = texts.scatter(known[same.to_numpy()], None)
        changed = np.flatnonzero(np.any([texts.is_not_null().to_numpy() for texts in columns.values()], axis=0))
        update = {"described": touched.keys[changed], "described_tokens": tokens[changed]}
        for name, texts in columns.items():
            update |= nest(f"texts.{name}", packed(texts.gather(changed)))
        return update

    def _fold(self, updates: Sequence[State]) -> None:
        columns = [joined(updates, name) for name in ("keys", *COLUMNS)]
        self.agreed.table.touch(columns[0])
        catalogue = self.agreed.arrays(len(columns[0]))
        _fold_items(catalogue, np.argsort(columns[1]["updated"], kind="stable"), self._first_slots, tuple(columns))
        for one in updates:
            self.agreed.name(one["keys"], unpacked(one))
            texts = {name: unpacked(unnest(f"texts.{name}", one)) for name in self.agreed.texts}
            self.agreed.keep_texts(one["described"], one["described_tokens"], texts)
        mixture, mixtures = catalogue.mixture, joined(updates, "mixture")
        if (steps := mixtures["updates"] - mixture["updates"]).any():
            taken = shares(np.zeros_like(steps), steps / np.minimum(mixture["updates"] + 1, popularity.MEMORY))
            mixture["updates"] += steps.sum()
            for name in ("weights", "uniform"):
                moves = np.tensordot(taken, mixtures[name] - mixture[name], 1)
                mixture[name] = np.maximum(mixture[name] + moves, popularity.MIN_WEIGHT)


@kernel
def _bring_up_to(mixtures: Array, activity: Array, now: int) -> None:
    popularity.advance(mixtures[0], now)
    for one in activity:
        popularity.decay(one, mixtures[0].at)


@kernel
def _fold_items(catalogue: CatalogueArrays, order: Array, first_slots: Array, columns: tuple[Array, ...]) -> None:
    (keys, items, tokens, numbers, gained), mixture = columns, catalogue.mixture[0]
    for i in order:
        row = claim_item(catalogue, keys[i])
        item, sent, activity = catalogue.items[row], items[i], catalogue.activity[row]
        item.published, item.updated = sent.published or item.published, max(item.updated, sent.updated)
        overrules = sent.withdrawn and sent.decided >= NO_TIME and is_far_ahead(item.decided, mixture.clock)
        if sent.decided >= item.decided or (overrules and not item.withdrawn):
            item.withdrawn, item.deleted, item.decided = sent.withdrawn, sent.deleted, sent.decided
        overlay(catalogue.tokens[row], tokens[i], first_slots, 0, catalogue.tokens[row])
        overlay_numbers(catalogue.numbers[row], numbers[i], catalogue.numbers[row])
        popularity.decay(activity, mixture.at)
        earlier, item.arrived = sent.arrived < item.arrived, min(sent.arrived, item.arrived)
        for scale in range(popularity.SCALES):
            for signal in range(popularity.SIGNALS):
                gain = gained[i, scale, signal]
                if signal == popularity.ARRIVED:  # An item arrives once, when the first rank sees it.
                    gain = (gain - activity.counts[scale, signal]) * earlier
                activity.counts[scale, signal] = max(activity.counts[scale, signal] + gain, 0)
                mixture.counts[scale, signal] = max(mixture.counts[scale, signal] + gain, 0)


class SharedCounters(SharedTable[counters.Counters]):
    """Each rank sends what it has added to each counter, decayed to the end of the round."""

    def __init__(self, own: counters.Counters, now: Now) -> None:
        super().__init__(own)
        self._now = now

    def _differences(self, touched: Touched) -> State:
        own, old = self.own.table["sums"], before(self.agreed.table["sums"], touched.agreed_rows)
        return {"sums": self._decayed(own.take(touched.rows)) - self._decayed(old)}

    def _fold(self, updates: Sequence[State]) -> None:
        rows, _ = self.agreed.table.claim(joined(updates, "keys"))
        table = self.agreed.table["sums"]
        distinct, places = np.unique(rows, return_inverse=True)
        sums = self._decayed(table.take(distinct))
        add_rows(sums, places, joined(updates, "sums"), shares(rows, joined(updates, "touches") / counters.MEMORY))
        kept = distinct >= 0
        _sums(table)[distinct[kept]], table["at"][distinct[kept]] = np.maximum(sums[kept], 0), self._now()

    def _decayed(self, rows: Array) -> Array:
        ages = np.where(rows["at"] == NO_TIME, 0, np.maximum(self._now() - rows["at"], 0))
        decayed: Array = _sums(rows) * np.exp2(-ages / counters.HALF_LIFE)[:, None]
        return decayed


def _sums(rows: Array) -> Array:
    """A view of all fields but the time."""
    return rows.view((np.float64, rows.itemsize // 8))[:, 1:]


class SharedCounts(Shared):
    def __init__(self, event_counts: EventCounts) -> None:
        self._event_counts, self._agreed = event_counts, event_counts.fates.copy()

    def local_update(self) -> State:
        return {"fates": self._event_counts.fates - self._agreed}

    def merge(self, updates: Sequence[State]) -> None:
        self._event_counts.fates[:] = self._agreed = self._agreed + sum(one["fates"] for one in updates)
