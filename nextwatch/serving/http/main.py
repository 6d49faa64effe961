"""Puts the server together: who may ask, the limits, the operator's routes, and the socket."""

import contextlib
import gc
import importlib.metadata
import ipaddress
import logging
import secrets
import socket
import sys
import threading
import time
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import joblib
import prometheus_client as prom
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nextwatch.config import Config
from nextwatch.console import bracketed
from nextwatch.core.errors import ConfigError, InputError, NextwatchError
from nextwatch.options import reasons
from nextwatch.serving.http.api import routes
from nextwatch.serving.http.bodies import MAX_BODY
from nextwatch.serving.http.loader import ModelLoader, plotted
from nextwatch.serving.http.request_queue import RequestQueue
from nextwatch.serving.http.shortcut import Shortcut

_HERE = Path(__file__).parent
_POLICY = {"Content-Security-Policy": "default-src 'self'; style-src 'unsafe-inline'; frame-ancestors 'none'"}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)  # seconds
_TOO_LARGE = f"the body may be at most {MAX_BODY} bytes"

log = logging.getLogger(__name__)


def serve(
    path: str | Path, config: Config, host: str, port: int, no_token: bool, stop: threading.Event, workers: int | None
) -> None:
    """This process speaks HTTP and follows the trainer. `workers` others compute the answers."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        guarded = config.serving.token is not None or no_token
        if not (guarded or ipaddress.ip_address(address[0]).is_loopback):
            raise ConfigError(
                f"--host {host} would show users' histories to anyone who can reach it. "
                "Set NEXTWATCH_SERVING__TOKEN, or give --no-token."
            )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise NextwatchError(f"cannot listen on {bracketed(host)}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    name, registry = bracketed(host), prom.CollectorRegistry()
    loader = ModelLoader(path, config, workers or joblib.cpu_count())  # It heeds a container's quota.
    app: ASGIApp = Shortcut(_build_app(loader, config, registry), loader, partial(_admits, config))
    if not guarded:  # Else a web page could reach this port under a name of its own.
        app = TrustedHostMiddleware(app, allowed_hosts=[name, "localhost", "127.0.0.1", "[::1]"])
    log.info("listening on http://%s:%d", name, listener.getsockname()[1])
    options = uvicorn.Config(
        _TimingMiddleware(app, registry),
        log_level="warning",
        access_log=False,
        proxy_headers=False,  # Nothing reads the caller's address.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=5,
    )
    gc.freeze()  # Else a body of many small lists has the collector go through all of torch, again and again.
    sys.setswitchinterval(0.0005)  # The thread that applies a version would wait 5 ms each time that it needs the GIL.

    class Server(uvicorn.Server):
        """Stops by the same rules as the other commands."""

        @contextlib.contextmanager
        def capture_signals(self) -> Generator[None]:
            yield

        async def on_tick(self, counter: int) -> bool:
            return stop.is_set() or await super().on_tick(counter)

    Server(options).run([listener])


def _admits(config: Config, token: str) -> bool:
    wanted = config.serving.token
    return not wanted or secrets.compare_digest(token.encode(), wanted.get_secret_value().encode())


def _build_app(loader: ModelLoader, config: Config, registry: prom.CollectorRegistry) -> FastAPI:
    async def authorise(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not _admits(config, given.credentials if given else ""):
            raise HTTPException(401, "give the header `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"})

    app = FastAPI(
        title="nextwatch",
        version=importlib.metadata.version("nextwatch"),
        lifespan=loader.lifespan,
        docs_url=None,  # Both would run scripts from the internet where they can read histories.
        redoc_url=None,
        max_body_size=MAX_BODY,
        exception_handlers=dict.fromkeys((RequestValidationError, InputError, UnicodeError), _explain),
    )
    for router in (routes(loader), _operator_routes(loader, registry)):
        app.include_router(router, dependencies=[Depends(authorise)])

    @app.get("/healthz")
    async def health(response: Response) -> dict[str, Any]:
        """200 while there is a version to answer from, and a worker to answer."""
        response.status_code = 200 if loader.queue.ready else 503
        return {"healthy": loader.queue.ready > 0, "following": loader.trouble is None}

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return FileResponse(_HERE / "page.html", headers=_POLICY)

    @app.get("/page.js", include_in_schema=False)
    def script() -> Response:
        return FileResponse(_HERE / "page.js")

    return app


def _operator_routes(loader: ModelLoader, registry: prom.CollectorRegistry) -> APIRouter:
    router = APIRouter()
    prom.ProcessCollector(registry=registry)
    registry.register(_WorkerCollector(loader.queue))
    version = prom.Gauge("nextwatch_serving_version", "The version that is served.", registry=registry)
    version.set_function(lambda: loader.recommender.version if loader.recommender else 0)
    following = prom.Gauge("nextwatch_serving_following", "0 while newer versions cannot be loaded.", registry=registry)
    following.set_function(lambda: loader.trouble is None)

    @router.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """This server's figures, for Prometheus."""
        return Response(prom.generate_latest(registry), media_type=prom.CONTENT_TYPE_LATEST)

    @router.get("/status")
    def status() -> dict[str, Any]:
        """What the page shows."""
        served, timeline = loader.recommender, list(loader.timeline)
        trainer, alerts = loader.trainer_status()
        return {
            "version": served and served.version,
            "pinned": served and served.pinned,
            "feeds": served.feeds if served else [],
            "trouble": loader.trouble,
            "alerts": alerts,
            "trainer": trainer,
            "present": plotted(trainer),
            "timeline": timeline[:: -(len(timeline) // 300 + 1)][::-1],
        }

    return router


class _WorkerCollector(Collector):
    def __init__(self, queue: RequestQueue) -> None:
        self._queue = queue

    def collect(self) -> Iterator[prom.Metric]:
        yield GaugeMetricFamily("nextwatch_serving_workers", "Workers that can answer.", self._queue.ready)
        yield CounterMetricFamily("nextwatch_worker_restarts", "Workers that were replaced.", self._queue.restarts)
        families: dict[str, prom.Metric] = {}
        for number, worker in list(self._queue.workers.items()):
            for one in prom.ProcessCollector(
                "nextwatch_worker", partial(int, worker.process.pid), registry=None
            ).collect():
                family = families.setdefault(one.name, prom.Metric(one.name, one.documentation, one.type))
                family.samples += [sample._replace(labels={"worker": str(number)}) for sample in one.samples]
        yield from families.values()


async def _explain(request: Request, error: Exception) -> Response:
    detail = str(error)
    if isinstance(error, RequestValidationError):
        detail = reasons([one | {"loc": one["loc"][1:]} for one in error.errors()])
    elif isinstance(error, UnicodeError):
        detail = f"the request holds text that is not Unicode: {error}"
    if len(detail) > 1000:  # It quotes the input.
        detail = f"{detail[:500]}...{detail[-500:]}"
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, 422)


class _TimingMiddleware:
    """Times each request, and makes the refusal of a large body name the limit."""

    def __init__(self, app: ASGIApp, registry: prom.CollectorRegistry) -> None:
        self._app = app
        name, labels = "nextwatch_request_seconds", ("route", "status")
        self._seconds = prom.Histogram(name, "Time to answer.", labels, registry=registry, buckets=_BUCKETS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 0

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, route = message["status"], getattr(scope.get("route"), "path", "other")
                self._seconds.labels(route, status).observe(time.perf_counter() - start)
                if status == 413:
                    await JSONResponse({"detail": _TOO_LARGE}, 413)(scope, receive, send)
            if status != 413:
                await send(message)

        await self._app(scope, receive, sending)
