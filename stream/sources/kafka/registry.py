"""Gets schemas from a registry that speaks Confluent's API, on a thread, so that the daemon is never held up."""

import base64
import http.client
import json
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Collection
from concurrent.futures import Future, wait
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.stream.formats.binary import BadSchema
from nextwatch.stream.formats.framing import Schema, compile_schema, id_text
from nextwatch.stream.settings import KafkaSettings, RegistryLoginSettings
from nextwatch.stream.sources.kafka.client import SECOND_TRY, Unavailable
from nextwatch.stream.sources.kafka.metadata import MOMENT
from nextwatch.stream.sources.kafka.oauth import TIMEOUT, NoToken, TokenProvider, TokenRefused

MAX_REFERENCES = 1000  # of one schema, direct or not
MAX_ANSWER = 2**24  # bytes
ASK_AGAIN_AFTER = 60  # seconds for which a schema that cannot be used is remembered as such

_LOGIN = "kafka.schema_registry_login"
_NOT_FOUND = (40401, 40402, 40403)  # the error codes for a subject, a version and a schema
_UNUSED_ID = f"schemas/ids/{2**31 - 1}"  # Any registry knows this path, and answers that it has no such schema.
_CLOUD_HEADERS = {"logicalCluster": "target-sr-cluster", "identityPoolId": "Confluent-Identity-Pool-Id"}


class SchemasPending(Exception):
    """The messages cannot be decoded yet. `trouble` says why, unless the registry has only just been asked."""

    def __init__(self, trouble: str | None) -> None:
        self.trouble = trouble


class SchemaRegistry:
    """Finds schemas by their ids. A schema never changes, so each is fetched once."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._client = _Client(settings)
        self._known: dict[bytes, Schema] = {}
        self._pending: Future[None] | None = None
        self._trouble: str | None = None
        self._answered_at = self._cleared_at = time.monotonic()

    def __call__(self, ids: Collection[bytes]) -> dict[bytes, Schema]:
        """Raises `SchemasPending` if they do not come within a moment. The caller then tries again."""
        if missing := [one for one in ids if one not in self._known]:
            if self._pending is None:
                self._pending, self._answered_at = Future(), time.monotonic()
                threading.Thread(target=self._run, args=(self._pending, missing), name="registry", daemon=True).start()
            wait([self._pending], MOMENT)
        if self._pending and self._pending.done():
            done, self._pending = self._pending, None
            try:
                self._trouble = done.result()
            except Unavailable as error:
                self._trouble = str(error)
        if any(one not in self._known for one in missing):
            is_slow = time.monotonic() - self._answered_at > TIMEOUT
            raise SchemasPending(self._trouble or (f"no answer from {self._client.name}" if is_slow else None))
        return {one: self._known[one] for one in ids}

    def forget_failures(self) -> None:
        """Now and then, so that a schema which is registered or restored later is found. Call it between fetches."""
        if self._pending is None and time.monotonic() - self._cleared_at > ASK_AGAIN_AFTER:
            self._known = {one: schema for one, schema in self._known.items() if not isinstance(schema, BadSchema)}
            self._cleared_at = time.monotonic()

    def _run(self, result: Future[None], ids: list[bytes]) -> None:
        try:
            try:
                self._fetch_all(ids, is_last_try=False)
            except Unavailable, NextwatchError:
                self._client.renew_token()
            # A node of the registry may be restarting, or may not yet have heard of a schema that is brand new.
            if missing := [one for one in ids if one not in self._known]:
                time.sleep(SECOND_TRY)
                self._fetch_all(missing, is_last_try=True)
            result.set_result(None)
        except Exception as error:
            result.set_exception(error)

    def _fetch_all(self, ids: list[bytes], is_last_try: bool) -> None:
        for one in ids:
            try:
                self._known[one] = self._fetch(one)
            except BadSchema as error:
                if is_last_try:
                    self._known[one] = BadSchema(str(error))  # The error itself would keep its frames alive.
            except OSError as error:  # protoc needs a process and some files.
                raise Unavailable(f"schema {id_text(one)} cannot be compiled now: {error}") from None
            self._answered_at = time.monotonic()

    def _fetch(self, schema_id: bytes) -> Schema:
        def follow(schema: dict[str, Any]) -> None:
            for reference in schema.get("references") or ():
                if (name := reference["name"]) not in seen:
                    seen.add(name)
                    if len(seen) > MAX_REFERENCES:
                        raise BadSchema(f"it has more than {MAX_REFERENCES} references")
                    # A subject may be deleted while messages still refer to it.
                    path = f"subjects/{quote(reference['subject'], '')}/versions/{int(reference['version'])}"
                    follow(referenced := self._client.get(f"{path}?deleted=true", f"its reference {name!r:.80}"))
                    references[name] = referenced["schema"]

        seen, references = set[str](), dict[str, str]()
        found = self._client.get(f"schemas/{'guids' if schema_id[0] else 'ids'}/{id_text(schema_id)}", "it")
        kind = found.get("schemaType") or "AVRO"
        try:
            if kind != "JSON":
                follow(found)
        except KeyError, TypeError, ValueError, RecursionError:
            raise BadSchema("its references are malformed") from None
        return compile_schema(kind, found["schema"], references)


class _Client:
    """Makes requests to the first of the registry's URLs that answers. No message of its has a credential in it."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._login = login = settings.schema_registry_login
        self._urls = [_checked(url.strip()) for entry in settings.schema_registry for url in entry.split(",")]
        self.name = f"the schema registry at {', '.join(map(_public, self._urls))}"
        self._trust, self._tokens = _trust(login), None
        if login.oauth != type(login.oauth)():
            self._tokens = TokenProvider(login.oauth, login.cafile, f"{_LOGIN}.oauth")
        if bool(login.username) != bool(login.password):
            raise ConfigError(f"{_LOGIN} needs both a username and a password")

    def renew_token(self) -> None:
        if self._tokens:
            self._tokens.expire()

    def get(self, path: str, what: str) -> dict[str, Any]:
        """An answer with a `schema`. Raises `BadSchema` if there is none, and `Unavailable` if it is worth waiting."""
        for _ in self._urls:
            try:
                return self._get(self._urls[0], path, what)
            except Unavailable as error:
                failure, self._urls = error, [*self._urls[1:], self._urls[0]]
        raise failure

    def _get(self, url: SplitResult, path: str, what: str) -> dict[str, Any]:
        name, credentials = f"the schema registry at {_public(url)}", self._credentials(url)

        def ask(path: str) -> tuple[int, dict[str, Any]]:
            return self._send(f"{_public(url)}/{path}", credentials)

        try:
            status, answer = ask(path)
            is_absent = _is_absent(status, answer)
            # A broken message may seem to name a GUID or a huge id, for which a registry may know no path at all. A
            # wrong URL or a proxy gives the same status, so see whether a registry is there, and then ask once more.
            if status in (400, 404) and not is_absent and _is_absent(*ask(_UNUSED_ID)):
                status, answer = ask(path)
                is_absent = status in (400, 404)
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
            if isinstance(reason, ssl.SSLCertVerificationError):
                raise NextwatchError(f"{name}: {reason}; see {_LOGIN}.cafile") from None
            raise Unavailable(f"no answer from {name} ({reason})") from None
        except ValueError:  # Its own message would show the header.
            raise NextwatchError(f"{_LOGIN}: the token or an extension cannot be sent in a header") from None
        if status == 200 and isinstance(answer.get("schema"), str):
            return answer
        if is_absent:
            raise BadSchema(f"the registry does not have {what}")
        if status in (401, 403):
            raise NextwatchError(f"{name} refuses the login with status {status}; check {_LOGIN}")
        if status >= 500 or status in (408, 429):
            raise Unavailable(f"{name} answers with status {status}")
        raise Unavailable(f"{name} gives no schema for {path}, with status {status}; check kafka.schema_registry")

    def _send(self, url: str, headers: dict[str, str]) -> tuple[int, dict[str, Any]]:
        """The status, and the body if it is a JSON object."""
        request = urllib.request.Request(url)
        for header, value in headers.items():
            request.add_unredirected_header(header, value)
        try:
            response = urllib.request.urlopen(request, timeout=TIMEOUT, context=self._trust)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            body = response.read(MAX_ANSWER)
        try:
            answer = json.loads(body)
        except ValueError, RecursionError:
            answer = None
        return response.status, answer if isinstance(answer, dict) else {}

    def _credentials(self, url: SplitResult) -> dict[str, str]:
        if self._tokens:
            try:
                token, extensions = self._tokens.token(), self._tokens.extensions()
            except NoToken as error:
                raise (NextwatchError if isinstance(error, TokenRefused) else Unavailable)(*error.args) from None
            named = {_CLOUD_HEADERS.get(name, name): value for name, value in extensions.items()}
            return named | {"Authorization": f"Bearer {token}"}
        if self._login.password:
            pair = f"{self._login.username}:{self._login.password.get_secret_value()}"
        elif url.username:
            pair = unquote(f"{url.username}:{url.password or ''}")
        else:
            return {}
        return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _is_absent(status: int, answer: dict[str, Any]) -> bool:
    return status == 404 and answer.get("error_code") in _NOT_FOUND


def _checked(text: str) -> SplitResult:
    """A slash in a password would make part of it the host, and so show it in messages. That is refused too."""
    try:
        url = urlsplit(text)
        if (
            url.scheme in ("http", "https")
            and url.hostname
            and url.port != 0
            and text.count("@") == url.netloc.count("@")
        ):
            return url
    except ValueError:
        pass
    raise ConfigError("kafka.schema_registry must be a URL such as https://registry:8081")


def _public(url: SplitResult) -> str:
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"


def _trust(login: RegistryLoginSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context()
        if login.cafile:
            context.load_verify_locations(login.cafile)
        if login.certfile:
            # Without a password, OpenSSL would wait at the terminal for that of an encrypted key.
            password = login.key_password.get_secret_value() if login.key_password else ""
            context.load_cert_chain(login.certfile, login.keyfile, password)
    except OSError as error:
        raise ConfigError(f"{_LOGIN}: TLS cannot be set up from cafile, certfile and keyfile: {error}") from None
    return context
