"""Answers `GET /recommend` without FastAPI, which would take a third as long as the model does."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from urllib.parse import parse_qsl

from fastapi import HTTPException
from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from nextwatch.core.errors import InputError
from nextwatch.options import RecommendOptions
from nextwatch.serving.http import answers, bodies
from nextwatch.serving.http.api import url_options, url_parameters
from nextwatch.serving.http.loader import ModelLoader

_ROUTE = SimpleNamespace(path="/recommend")
_PARAMETERS = {"scene", *url_parameters(RecommendOptions)}


class Shortcut:
    """ASGI middleware. It passes on any request that is to be refused, so that only the route has to say why."""

    def __init__(self, app: ASGIApp, loader: ModelLoader, admits: Callable[[str], bool]) -> None:
        self._app, self._loader, self._admits = app, loader, admits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == _ROUTE.path and scope.get("method") == "GET" and (body := await self._answer(scope)):
            scope["route"] = _ROUTE  # for the metrics
            headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})
        else:
            await self._app(scope, receive, send)

    async def _answer(self, scope: Scope) -> bytes | None:
        scheme, token = get_authorization_scheme_param(Headers(scope=scope).get("authorization"))
        given = parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True)
        user = dict(given).get("user_id")
        if user and self._loader.recommender and self._admits(token if scheme.lower() == "bearer" else ""):
            with contextlib.suppress(InputError, UnicodeError, HTTPException):
                if options := _options(tuple(pair for pair in given if pair[0] != "user_id")):
                    return answers.body("items", await self._loader.queue.ask(answers.pages, (user, options, False)))
        return None


@functools.lru_cache(256)
def _options(given: tuple[tuple[str, str], ...]) -> RecommendOptions | None:
    if not _PARAMETERS.issuperset(name for name, _ in given):
        return None
    options = url_options(dict(given) | {"fields": [value for name, value in given if name == "fields"]})
    return options if (options.k or 0) <= bodies.MAX_K else None
