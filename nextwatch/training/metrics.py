"""The daemon's status over HTTP: `/metrics` for Prometheus, and `/healthz`."""

import contextlib
import json
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nextwatch.config import MetricsSettings
from nextwatch.console import bracketed
from nextwatch.core.errors import ConfigError
from nextwatch.storage.status import Status
from nextwatch.stream.schema import FATES

ALERTS = ("kafka", "stalled", "no_watches", "join_full", "drift", "held_back", "remote")
UNHEALTHY = {"kafka", "stalled"}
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
_TABLES = {
    "steps": (CounterMetricFamily, "model", "Batches learned."),
    "skipped_batches": (CounterMetricFamily, "model", "Batches skipped for a NaN or an exploding loss."),
    "loss": (GaugeMetricFamily, "model", "Mean loss of the latest batch."),
    "occupancy": (GaugeMetricFamily, "table", "Share of the memory budget in use. At 1, stale rows are evicted."),
    "index": (GaugeMetricFamily, "measure", "Sampled recall@100 of the index, and the share of it that a query reads."),
    "quality": (GaugeMetricFamily, "measure", "Rolling test-then-train quality; served_* is of the ranked list."),
    "events": (CounterMetricFamily, "fate", "What became of the events."),
    "alert": (GaugeMetricFamily, "name", "1 while the alert stands."),
}

log = logging.getLogger(__name__)


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for key, (name, meaning) in _GAUGES.items():
            if status[key] is not None:
                yield GaugeMetricFamily(f"nextwatch_{name}", meaning, status[key])
        fates, alerts = {fate: status[fate] for fate in FATES}, {name: name in status["alerts"] for name in ALERTS}
        for name, (kind, label, meaning) in _TABLES.items():
            family = kind(f"nextwatch_{name}", meaning, labels=[label])
            for key, value in (status | {"events": fates, "alert": alerts})[name].items():
                family.add_metric([key], value)
            yield family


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
            elif path == "/healthz":
                healthy = not UNHEALTHY & (alerts := status()["alerts"]).keys()
                code, kind = 200 if healthy else 503, "application/json"
                body = json.dumps({"healthy": healthy, "alerts": alerts}).encode()
            else:
                return self.send_error(404, "Try /metrics or /healthz")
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
