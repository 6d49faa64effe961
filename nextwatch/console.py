"""What the commands print: results to standard output, progress and logs to standard error."""

import contextlib
import io
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


def printable(value: Any) -> str:
    """Users' text with its control characters spelled out, so that it cannot drive the terminal or forge a line."""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in ("-" if value is None else str(value)))


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def print_facts(facts: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts))
    else:
        _print_aligned(list(facts.items()))


def print_status(status: Mapping[str, Any], as_json: bool) -> None:
    """As text, each table of figures takes one line, and the alerts take one."""
    if not as_json:
        tables = {name: table for name, table in status.items() if isinstance(table, Mapping)}
        lines = {name: ", ".join(f"{key} {printable(x)}" for key, x in table.items()) for name, table in tables.items()}
        reasons = status.get("rejections", {})  # Release 0.1.0 did not store them.
        lines["rejections"] = "; ".join(f"{reason} ({count})" for reason, count in reasons.items()) or "none"
        lines["alerts"] = "; ".join(status["alerts"].values()) or "none"
        if status["stream_time"] is not None:
            lines["stream_time"] = iso_time(status["stream_time"])
        status = {**status, **lines}
    print_facts(status, as_json)


def print_rows(rows: Sequence[Mapping[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, default=datetime.isoformat))
    elif rows:
        _print_aligned([list(rows[0]), *(list(row.values()) for row in rows)])


def print_preview(preview: Mapping[str, Any]) -> None:
    """`preview` has the fields of a `Preview`. Each of its parts is a table."""

    def cut(value: Any, width: int) -> Any:
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | bool) else value
        return text[: width - 3] + "..." if isinstance(text, str) and len(text) > width else text

    counts = ", ".join(f"{count} {fate}" for fate, count in preview["counts"].items())
    print(printable(f"{preview['source']}: {preview['error'] or counts or 'it has no events'}"))
    fields = list(dict.fromkeys(name for row in preview["events"] for name in row["event"]))
    events = [[x["at"], x["fate"], *(cut(x["event"].get(name), 40) for name in fields)] for x in preview["events"]]
    rejections = [[x["count"], x["at"], x["reason"], cut(x["record"], 100)] for x in preview["rejections"]]
    unused = [[name, cut(value, 200)] for name, value in preview["unused"].items()]
    for header, rows in [
        (["at", "fate", *fields], events),
        (["rejected", "first at", "reason", "record"], rejections),
        (["unused column", "example"], unused),
    ]:
        if rows:
            print()
            _print_aligned([header, *rows])
    print()


def _print_aligned(rows: Sequence[Sequence[Any]]) -> None:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@contextlib.contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the work done and the total."""
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    output = Console(stderr=True, quiet=not shown)
    with Progress(*columns, console=output, redirect_stderr=shown, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


class _StderrHandler(logging.Handler):
    """Looks up standard error anew for each line, as a progress bar replaces it."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        when = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(record.created))
        fields = {"time": when, "level": record.levelname.lower(), "message": record.getMessage()}
        line = json.dumps(fields) if self._as_json else f"{when} {record.levelname} {printable(fields['message'])}"
        print(line, file=sys.stderr, flush=True)


def log_to_stderr(as_json: bool) -> None:
    logger = logging.getLogger("nextwatch")
    logger.handlers = [_StderrHandler(as_json)]
    logger.setLevel(logging.INFO)


@contextlib.contextmanager
def only_warnings(rank: int) -> Iterator[None]:
    """For the ranks other than the leader: print no results, and log only warnings, each with the rank."""

    def name_rank(record: logging.LogRecord) -> bool:
        record.msg = f"rank {rank}: {record.msg}"
        return record.levelno >= logging.WARNING

    for handler in logging.getLogger("nextwatch").handlers:
        handler.addFilter(name_rank)
    with contextlib.redirect_stdout(io.StringIO()):
        yield


def bracketed(host: str) -> str:
    """A host as it is written before a port."""
    return f"[{host}]" if ":" in host else host


def stop_on_signal() -> threading.Event:
    """The first SIGTERM or Ctrl-C sets the event. A second ends the process at once, which loses nothing stored."""
    stop = threading.Event()
    on_signals(stop.set)
    return stop


def on_signals(first: Callable[[], None], second: Callable[[], None] = lambda: None) -> None:
    """Call `first` at the first SIGTERM or Ctrl-C. At the second, call `second` and end the process.

    One stop may arrive twice, as systemd and `timeout` signal a whole group, and a launcher passes its own signal on.
    """
    repeat_within, began = 2 if "TORCHELASTIC_RUN_ID" in os.environ else 0.05, None  # seconds

    def handle(number: int, frame: object) -> None:
        nonlocal began
        if began is None:
            began = time.monotonic()
            first()
        elif time.monotonic() - began > repeat_within:
            second()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            os._exit(128 + number)  # The first process of a container is not ended by a signal.

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
