"""The results of `evaluate` as one HTML file that needs no network and runs no script."""

import base64
import io
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from nextwatch.core.files import replacing
from nextwatch.evaluation.measures import K
from nextwatch.evaluation.tables import difference_table, model_tables

TITLES = {
    "recall": f"Recall@{K}",
    "served_recall": f"Served recall@{K}",
    "mrr": f"MRR@{K}",
    "new_item_recall": "New-item recall",
    "served_new_share": "Served slots that are new",
    "coverage": "Coverage",
    "served_coverage": "Served coverage",
    "auc": "AUC",
    "auc_in_request": "AUC in a request",
    "ndcg_in_request": "NDCG in a request",
    "time_ndcg_in_request": "Time NDCG in a request",
    "xauc": "XAUC",
    "per_user_loss": "Per-user loss",
    "pcoc": "PCOC, time",
    "watch_pcoc": "PCOC, watches",
}
_PLOTTED = ("recall", "served_recall", "new_item_recall", "auc", "auc_in_request", "xauc", "per_user_loss", "pcoc")


def write_report(results: dict[str, Any], path: Path) -> None:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    plots = {TITLES[name]: _plot(results, name) for name in _PLOTTED if results["models"]["online"][name] is not None}
    actions = {name: f"AUC of {name.removesuffix('_auc')}" for name in results["models"]["online"]}
    tables = {"model_tables": model_tables(results), "difference_table": difference_table(results)}
    with replacing(path) as unfinished:
        page = templates.get_template("report.html").render(results | tables, titles=actions | TITLES, plots=plots, k=K)
        unfinished.write_text(page, encoding="utf-8")


def _plot(results: dict[str, Any], measure: str) -> str:
    """An SVG image, in base 64."""
    figure = Figure(figsize=(5.4, 3), layout="constrained")
    axes = figure.subplots()
    for number, model in enumerate(results["models"]):
        rows = [row for row in results["over_time"] if row["model"] == model and row[measure] is not None]
        if rows:
            times: Any = [datetime.fromisoformat(row["from"]) for row in rows]
            style: Any = {"linewidth": 2.4, "zorder": 3} if model == "online" else {"linewidth": 1.1}
            axes.plot(times, [row[measure] for row in rows], f"C{number}.-", label=model, markersize=3, **style)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))  # type: ignore[no-untyped-call]
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()
