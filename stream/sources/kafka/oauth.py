"""Gets the bearer tokens of SASL/OAUTHBEARER."""

import base64
import http.client
import json
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import kafka.errors
from kafka.net.sasl.oauth import AbstractTokenProvider

from nextwatch.core.errors import ConfigError
from nextwatch.stream.settings import OAuthSettings

TIMEOUT = 10  # seconds
RENEW_AFTER = 0.8  # of a token's life. The client logs in again at 85% of what is left, and must bring a newer one.


class NoToken(kafka.errors.KafkaConnectionError):  # type: ignore[misc]
    """The token endpoint is away. Any other kind of error would end kafka-python's background tasks."""


class TokenRefused(NoToken):
    """The credentials or the settings are wrong, so waiting will not help."""


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Provides tokens from a file that something else renews, or by the client credentials grant (RFC 6749, 4.4)."""

    def __init__(self, settings: OAuthSettings, cafile: str | Path | None, table: str = "kafka.oauth") -> None:
        """`table` is where the settings are, for messages."""
        given = list(map(bool, (settings.token_url, settings.client_id, settings.client_secret)))
        if any(given) if settings.token_file else not all(given):
            raise ConfigError(
                f"OAuth needs either {table}.token_file, or {table}.token_url, client_id and client_secret"
            )
        self._settings, self._table, self._trust = settings, table, ssl.create_default_context()
        if cafile:
            self._trust.load_verify_locations(cafile)
        self._token, self._good_until = "", 0.0

    def token(self) -> str:
        if self._settings.token_file:
            try:
                return self._settings.token_file.read_text(encoding="utf-8-sig").strip()
            except (OSError, UnicodeError) as error:
                raise TokenRefused(f"{self._table}.token_file cannot be read: {error}") from None
        if time.time() >= self._good_until:
            self._token, life = self._request()
            self._good_until = time.time() + RENEW_AFTER * life
        return self._token

    def extensions(self) -> dict[str, str]:
        return self._settings.extensions

    def expire(self) -> None:
        self._good_until = 0

    def _request(self) -> tuple[str, float]:
        """A token, and the seconds that it lasts."""
        settings, key = self._settings, f"{self._table}.token_url"
        assert settings.token_url and settings.client_id and settings.client_secret
        form = {"grant_type": "client_credentials"} | ({"scope": settings.scope} if settings.scope else {})
        request = urllib.request.Request(settings.token_url, urllib.parse.urlencode(form).encode())
        login = ":".join(map(urllib.parse.quote_plus, (settings.client_id, settings.client_secret.get_secret_value())))
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT, context=self._trust) as answer:
                grant = json.load(answer)
            return grant["access_token"], float(grant.get("expires_in") or 0)
        except urllib.error.HTTPError as error:  # Its body is left out, as it may repeat the secret.
            if error.code >= 500 or error.code in (408, 429):
                raise NoToken(f"{key} answers with status {error.code}") from None
            raise TokenRefused(
                f"{key} answers with status {error.code}; check it, client_id, client_secret and scope"
            ) from None
        except (OSError, http.client.HTTPException) as error:
            if isinstance(reason := getattr(error, "reason", error), ssl.SSLCertVerificationError):
                raise TokenRefused(f"{key}: {reason}") from None
            raise NoToken(f"no answer from {key} ({reason})") from None
        except ValueError, KeyError, TypeError:
            raise TokenRefused(f"{key} does not answer with JSON that has an access_token") from None
