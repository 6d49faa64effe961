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
from nextwatch.evaluation.glossary import explained, why_empty
from nextwatch.evaluation.measures import K
from nextwatch.evaluation.tables import difference_table, measure_groups

_PLOTTED = ("recall", "served_recall", "new_item_recall", "auc", "auc_in_request", "xauc", "per_user_loss", "pcoc")


def write_report(results: dict[str, Any], path: Path) -> None:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    online = results["models"]["online"]
    page = templates.get_template("report.html").render(
        results,
        measures={name: explained(name) for name in online},
        tables=[_table(results, measures) for measures in measure_groups(results)],
        difference_table=difference_table(results),
        plots={name: _plot(results, name) for name in _PLOTTED if online[name] is not None},
        k=K,
    )
    with replacing(path) as unfinished:
        unfinished.write_text(page, encoding="utf-8")


def _table(results: dict[str, Any], measures: list[str]) -> dict[str, Any]:
    """Its measures; why each empty cell is so; and those reasons in order, by which they are numbered."""
    models = results["models"]
    cells = ((model, name) for name in measures for model, row in models.items() if row[name] is None)
    empty = {cell: why_empty(results, *cell) for cell in cells}
    return {"measures": measures, "empty": empty, "reasons": list(dict.fromkeys(empty.values()))}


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
