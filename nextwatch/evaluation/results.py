"""The results of `evaluate`, as its JSON holds them."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nextwatch.config import Config
from nextwatch.console import iso_time
from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.settings import SECOND
from nextwatch.evaluation import measures, notes
from nextwatch.evaluation.against import differing_settings
from nextwatch.evaluation.backtest import Backtest, Findings
from nextwatch.evaluation.judged import Judged
from nextwatch.evaluation.ratios import CONFIDENCE, PERIODS
from nextwatch.stream.sources.files.replay import Replay

_DURATIONS = (15, 30, 60, 120, 300, 600, 1800)


class Run(NamedTuple):
    """A config, and the log as that config reads it."""

    config: Config
    replay: Replay


def evaluate(on_progress: Callable[[int, int], None], run: Run, against: Run | None = None) -> dict[str, Any]:
    """The two configs run one after the other, so that only one is in memory."""
    if against and against.replay.traffic != run.replay.traffic:
        raise ConfigError(
            f"--against: both configs must read the same events, but the first finds {run.replay.traffic} usable ones "
            f"and the second {against.replay.traffic}. Give them the same sources, map and input."
        )
    total = run.replay.total + (against.replay.total if against else 0)
    found = Backtest(*run).run(lambda done: on_progress(done, total))
    rows, sizes = found.judged, {name: (found.covered[name], found.items) for name in found.judged}
    if against:
        other = Backtest(*against, rivals=False).run(lambda done: on_progress(run.replay.total + done, total))
        online, rival = rows["online"].paired(other.judged["online"])
        rows = {name: online.paired(row)[1] for name, row in rows.items()} | {"against": rival}
        sizes["against"] = other.covered["online"], other.items
    if len((incumbent := rows["online"].incumbent()).impressions):
        rows = rows | {"incumbent": incumbent}
    results = found.counts | _tabulated(rows, sizes, found)
    if against:
        results["differing_settings"] = differing_settings(run.config, against.config)
    return results | {"notes": notes.on(results, run.config)}


def _tabulated(rows: dict[str, Judged], sizes: dict[str, tuple[int, int]], found: Findings) -> dict[str, Any]:
    online = rows["online"]
    times = np.sort(np.concatenate([online.watches["ts"], online.impressions["ts"]]))
    if not len(times):
        raise InputError("there is nothing to judge: no watch or impression follows the warm-up")
    edges = np.unique([*times[np.arange(PERIODS) * len(times) // PERIODS], times[-1] + 1]).tolist()
    figures = {name: row.figures() | _coverage(row, *sizes.get(name, (0, 0))) for name, row in rows.items()}
    blank = dict.fromkeys(measure for row in figures.values() for measure in row)
    too_short = notes.too_short(found.refreshes, edges[-1] - edges[0])
    compared = {name: online.paired(row) for name, row in rows.items() if name not in ("online", *too_short)}
    return {
        "judged": _counts(online) | {"from": iso_time(edges[0] / SECOND), "to": iso_time(edges[-1] / SECOND)},
        "models": {name: blank | row for name, row in figures.items()},
        "confidence": CONFIDENCE,
        "differences": {name: own.differences(rival) for name, (own, rival) in compared.items()},
        "refreshes": found.refreshes,
        "too_short": too_short,
        "calibration": _calibration(online.impressions, found.scenes),
        "over_time": [
            {"model": name, "from": iso_time(start / SECOND)} | blank | row.between(start, stop).figures()
            for name, row in rows.items()
            for start, stop in itertools.pairwise(edges)
        ],
    }


def _counts(judged: Judged) -> dict[str, int]:
    watches, lists, impressions = judged.tables
    return {
        "watches": len(watches),
        "impressions": len(impressions),
        "incumbent_impressions": impressions["incumbent_score"].count(),
        "lists": len(lists),
        "list_watches": int(lists["watched"].list.len().sum()),
    }


def _coverage(judged: Judged, retrieved: int, items: int) -> measures.Figures:
    return {
        "coverage": retrieved / items if len(judged.watches) else None,
        "served_coverage": measures.items_served(judged.lists) / items if len(judged.lists) else None,
    }


def _calibration(impressions: pl.DataFrame, scene_names: dict[int, str]) -> dict[str, Any]:
    bounds = itertools.pairwise((0, *_DURATIONS))
    labels = [*(f"{low}-{high} s" for low, high in bounds), f"over {_DURATIONS[-1]} s"]
    busiest = impressions["scene"].value_counts().sort("count", "scene", descending=True)["scene"][:12]
    scenes = {key: scene_names[key] for key in busiest if key in scene_names}
    band = pl.sum_horizontal(pl.col("duration") > bound for bound in _DURATIONS)
    groups = {
        "decile": (pl.col("expected").rank("ordinal").cast(pl.Int64) - 1) * 10 // pl.len() + 1,
        "duration": pl.when(pl.col("duration").is_not_null()).then(
            band.replace_strict(dict(enumerate(labels)), return_dtype=pl.Enum(labels))
        ),
        "scene": pl.col("scene").replace_strict(scenes, default=None, return_dtype=pl.String),
    }
    return {name: measures.calibration(impressions, group) for name, group in groups.items()}
