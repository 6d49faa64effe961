"""The daemon's status over HTTP: `/metrics` for Prometheus, and `/healthz` and `/livez` for probes."""

import contextlib
import json
import logging
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nextwatch.config import MetricsSettings
from nextwatch.console import bracketed
from nextwatch.core.errors import ConfigError
from nextwatch.storage.status import Status
from nextwatch.stream.schema import FATES

ALERTS = ("kafka", "stalled", "no_watches", "join_full", "join_damaged", "items_full", "drift", "held_back", "remote")
# The alerts that fail each probe. A restart mends no broker, so `/livez` does not mind Kafka.
_PROBES = {"/healthz": {"kafka", "stalled"}, "/livez": {"stalled"}}
_GAUGES = {
    "lag": ("lag_messages", "Messages at the broker that have not been learned from."),
    "events_per_second": ("events_per_second", "Events read lately."),
    "watermark_delay": ("watermark_delay_seconds", "How far the stream's clock is behind the wall clock."),
    "checkpoint_age": ("checkpoint_age_seconds", "Time since the newest checkpoint."),
    "publish_age": ("publish_age_seconds", "Time since the newest published version."),
    "open_windows": ("open_windows", "Impressions that wait for their outcome."),
    "version": ("version", "The newest published version."),
    "pinned": ("pinned_version", "The weights that `rollback` has pinned servers to."),
    "users": ("users", "Users with state."),
    "items": ("items", "Items in the catalogue."),
}
_COUNTERS = {
    "events": ("fate", "What became of the events since this process began."),
    "steps": ("model", "Batches learned since this process began."),
    "skipped_batches": ("model", "Batches skipped for a NaN or an exploding loss since this process began."),
}
_LABELLED_GAUGES = {
    "loss": ("model", "Mean loss of the latest batch."),
    "occupancy": ("table", "Share of the memory budget in use. At 1, stale rows are evicted."),
    "index": ("measure", "Sampled recall@100 of the index, and the share of it that a query reads."),
    "quality": ("measure", "Rolling test-then-train quality; served_* is of the ranked list."),
    "alert": ("name", "1 while the alert stands."),
}

log = logging.getLogger(__name__)


def _counts(status: Status) -> Counter[tuple[str, str]]:
    """The model's totals, by the counter's name and the value of its label."""
    tables = status | {"events": {fate: status[fate] for fate in FATES}}
    return Counter({(name, key): count for name in _COUNTERS for key, count in tables[name].items()})


class _StatusCollector(Collector):
    """Its counters begin at zero and only rise, unlike the model's totals, which a crash sets back to a checkpoint.

    Prometheus takes any fall for a restart from zero, so `rate` would count the model's whole life once more.
    """

    def __init__(self, status: Callable[[], Status]) -> None:
        self._status, self._lock = status, threading.Lock()
        self._seen, self._risen = _counts(status()), Counter[tuple[str, str]]()

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            status = self._status()
            counts = _counts(status)
            self._seen, self._risen = counts, self._risen + (counts - self._seen)  # Subtraction stops at zero.
        for name, (label, meaning) in _COUNTERS.items():
            risen = {key: self._risen[name, key] for counter, key in counts if counter == name}
            yield _labelled(CounterMetricFamily(f"nextwatch_{name}", meaning, labels=[label]), risen)
        for key, (name, meaning) in _GAUGES.items():
            if status[key] is not None:
                yield GaugeMetricFamily(f"nextwatch_{name}", meaning, status[key])
        tables = status | {"alert": {name: name in status["alerts"] for name in (*ALERTS, *status["alerts"])}}
        for name, (label, meaning) in _LABELLED_GAUGES.items():
            yield _labelled(GaugeMetricFamily(f"nextwatch_{name}", meaning, labels=[label]), tables[name])


def _labelled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]) -> Metric:
    for key, value in values.items():
        family.add_metric([key], value)
    return family


@contextlib.contextmanager
def serving_metrics(settings: MetricsSettings, status: Callable[[], Status]) -> Iterator[str]:
    """Serve from a background thread, and yield the server's address."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                code, kind, body = 200, CONTENT_TYPE_LATEST, generate_latest(registry)
            elif path in _PROBES:
                healthy = not _PROBES[path] & (alerts := status()["alerts"]).keys()
                code, kind = 200 if healthy else 503, "application/json"
                body = json.dumps({"healthy": healthy, "alerts": alerts}).encode()
            else:
                return self.send_error(404, "Try /metrics, /healthz or /livez")
            self.send_response(code)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Scrapes are not logged."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET

    try:
        server = Server((settings.host, settings.port), Handler)
    except OSError as error:
        if settings.model_fields_set:
            raise ConfigError(
                f"metrics: cannot listen on {bracketed(settings.host)}:{settings.port}: {error}"
            ) from None
        log.warning("port %d is taken, so the metrics get another; set metrics.port", settings.port)
        server = Server((settings.host, 0), Handler)
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{bracketed(settings.host)}:{server.server_port}"
        finally:
            server.shutdown()
