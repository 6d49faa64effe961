"""What one row of the results was judged on, and the differences between two rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from nextwatch.evaluation import measures
from nextwatch.evaluation.measures import PREDICTED, TAKEN
from nextwatch.evaluation.ratios import Jackknife, Ratios

_OUTCOMES = ("item_age", "watched", "seconds")


@dataclass(frozen=True)
class Judged:
    """One model's predictions, with their outcomes. Each table is in order of time, and names a sample by its `key`."""

    watches: pl.DataFrame
    lists: pl.DataFrame
    impressions: pl.DataFrame
    calibrated: bool = True  # False for scores that only give an order

    @property
    def tables(self) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
        return self.watches, self.lists, self.impressions

    @cached_property
    def ratios(self) -> tuple[Ratios, Ratios, Ratios]:
        """The measures of each of the tables."""
        ranking = measures.of_watches(self.impressions) | measures.of_time_and_actions(self.impressions)
        totals = measures.totals(self.impressions) if self.calibrated else {}
        return measures.retrieval(self.watches), measures.served(self.lists), ranking | totals

    def figures(self) -> measures.Figures:
        return {name: ratio.value for ratios in self.ratios for name, ratio in ratios.items()}

    def between(self, start: int, stop: int) -> Judged:
        return self._with([table.filter(pl.col("ts").is_between(start, stop, "left")) for table in self.tables])

    def incumbent(self) -> Judged:
        """The impressions that have an `incumbent_score`, which takes the place of every prediction."""
        predicted = [
            "probability",
            "expected",
            "value",
            *(PREDICTED + x for x in measures.actions_in(self.impressions)),
        ]
        scored = self.impressions.drop_nulls("incumbent_score")
        scored = scored.with_columns(pl.col("incumbent_score").alias(name) for name in predicted)
        return Judged(self.watches.clear(), self.lists.clear(), scored, calibrated=False)

    def paired(self, other: Judged) -> tuple[Judged, Judged]:
        """Both, cut down to the samples that they share, and both with the outcomes that this one has."""
        mine, theirs = zip(*map(_paired, self.tables, other.tables, strict=True), strict=True)
        return self._with(list(mine)), other._with(list(theirs))

    def differences(self, other: Judged) -> dict[str, dict[str, Any]]:
        """For each measure that both have: this one's less the other's, with its confidence interval."""
        differences = {}
        for table, others, ratios, rivals in zip(self.tables, other.tables, self.ratios, other.ratios, strict=True):
            if not len(others):
                continue
            jackknife = Jackknife(table["user"].to_numpy())
            for name, ratio in ratios.items():
                if name in rivals and (own := ratio.value) is not None and (rival := rivals[name].value) is not None:
                    difference, margin = own - rival, jackknife.margin(ratio, rivals[name])
                    low, high = (None, None) if margin is None else (difference - margin, difference + margin)
                    differences[name] = {"difference": difference, "low": low, "high": high}
        return differences

    def _with(self, tables: list[pl.DataFrame]) -> Judged:
        """Itself if nothing has changed, so that its measures need not be taken again."""
        if all(new.equals(old) for new, old in zip(tables, self.tables, strict=True)):
            return self
        return replace(self, watches=tables[0], lists=tables[1], impressions=tables[2])


def _paired(first: pl.DataFrame, second: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    if not first["key"].equals(second["key"]):
        first, second = (table.filter(pl.col("key").is_first_distinct()) for table in (first, second))
        first = first.filter(pl.col("key").is_in(second["key"].implode()))
        second = first.select("key").join(second, "key", maintain_order="left").select(second.columns)
    # Another join may have waited longer for a late watch.
    outcomes = [column for column in first if column.name in _OUTCOMES or column.name.startswith(TAKEN)]
    return first, second.with_columns(column for column in outcomes if column.name in second.columns)
