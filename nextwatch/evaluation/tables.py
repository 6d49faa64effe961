"""The results of `evaluate` as tables, for the terminal and for the report."""

import textwrap
from typing import Any

from nextwatch import console

Rows = list[dict[str, Any]]

OF_LISTS = ("recall", "served_recall", "mrr", "new_item_recall", "served_new_share", "coverage", "served_coverage")


def measure_groups(results: dict[str, Any]) -> list[list[str]]:
    """The measures of the lists, and those of the impressions."""
    return [list(OF_LISTS), [name for name in results["models"]["online"] if name not in OF_LISTS]]


def model_tables(results: dict[str, Any]) -> list[Rows]:
    """One for the lists and one for the impressions, without the rows and columns that have no figure."""
    models, tables = results["models"], []
    for measures in measure_groups(results):
        columns = [name for name in measures if any(row[name] is not None for row in models.values())]
        filled = {model: row for model, row in models.items() if any(row[name] is not None for name in columns)}
        tables.append([{"model": model} | {name: row[name] for name in columns} for model, row in filled.items()])
    return [table for table in tables if table]


def difference_table(results: dict[str, Any]) -> Rows:
    """A row for each measure, and a column for each model that the online one is compared with."""
    rivals = {model: row for model, row in results["differences"].items() if row}
    measures = [name for name in results["models"]["online"] if any(name in row for row in rivals.values())]
    return [{"measure": name} | {model: _cell(row.get(name)) for model, row in rivals.items()} for name in measures]


def _cell(one: dict[str, Any] | None) -> str | None:
    if one is None:
        return None
    if one["low"] is None:
        return f"{one['difference']:+.4f}"
    star = " *" if one["low"] > 0 or one["high"] < 0 else ""
    return f"{one['difference']:+.4f} +/- {one['high'] - one['difference']:.4f}{star}"


def print_results(results: dict[str, Any]) -> None:
    for table in model_tables(results):
        console.print_rows(table, False)
        print()
    if differences := difference_table(results):
        print(f"Online minus each other model, with {results['confidence']:.0%} intervals. Those with * leave out 0.")
        console.print_rows(differences, False)
        print()
    for name, rows in results["calibration"].items():
        if len(rows) > 1:
            console.print_rows([{name if key == "group" else key: x for key, x in row.items()} for row in rows], False)
            print()
    for note in results["notes"]:
        print(textwrap.fill(console.printable(note), 100, initial_indent="- ", subsequent_indent="  "))
