"""Opening an object store by its URL: Amazon S3 and its like, Google Cloud Storage, or Azure Blob Storage."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from nextwatch.core.errors import ConfigError, NextwatchError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, ObjectStore, RetryConfig, S3Credential

SCHEMES = ("s3://", "gs://", "az://")


class BucketError(NextwatchError):
    """A request to an object store failed."""


def is_url(location: object) -> bool:
    """Whether a location is in an object store. A `Path` never is, as it drops one of the two slashes."""
    return str(location).startswith(SCHEMES)


def open_bucket(url: str, retries: int = 10) -> ObjectStore:
    """The objects below `s3://bucket/prefix`, `gs://bucket/prefix` or `az://container/prefix`. It makes no request.

    Credentials, region and endpoint come from where each cloud's own tools look for them.
    """
    if not (parts := re.fullmatch(r"(s3|gs|az)://([\w.-]+)(?:/(.*))?", url)):
        # The URL is not repeated, as what is wrong with it may be a password.
        raise ConfigError("a bucket is named like s3://bucket/prefix, gs://... or az://..., without credentials")
    scheme, bucket, prefix = parts.groups()
    if not all(map(importlib.util.find_spec, ["obstore", "botocore"] if scheme == "s3" else ["obstore"])):
        raise ConfigError(f"{url} needs the extra `cloud`: pip install 'nextwatch[cloud]'")
    from obstore.store import from_url

    # Plain HTTP is used only if the endpoint that the user sets says so. The timeout must allow for a large part.
    client: ClientConfig = {"allow_http": True, "timeout": "5m", "read_timeout": "30s"}
    retry: RetryConfig = {"max_retries": retries, "backoff": {"max_backoff": timedelta(seconds=2)}}
    with explaining_errors(url):
        options = _aws_options() if scheme == "s3" else {}
        quoted = f"{scheme}://{bucket}/{quote(prefix or '')}"  # Else a `#` or a `?` would end the prefix.
        return from_url(quoted, client_options=client, retry_config=retry, **options)


def _aws_options() -> dict[str, Any]:
    """obstore reads only the environment. botocore also knows the profiles and single sign-on of `~/.aws`."""
    from botocore.exceptions import BotoCoreError  # type: ignore[import-untyped]
    from botocore.session import get_session  # type: ignore[import-untyped]

    session = get_session()
    try:
        region = session.get_config_variable("region")
    except BotoCoreError as error:
        raise ConfigError(str(error)) from None
    return {"credential_provider": partial(_aws_credentials, session)} | ({"default_region": region} if region else {})


def _aws_credentials(session: Any) -> S3Credential:
    if not (credentials := session.get_credentials()):
        raise NextwatchError("no AWS credentials were found; for a public bucket, set AWS_SKIP_SIGNATURE=true")
    key, secret, token, *_ = credentials.get_frozen_credentials()
    expires_at = datetime.now(UTC) + timedelta(minutes=9)  # botocore renews any that have less than ten minutes left.
    return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expires_at}


@contextlib.contextmanager
def explaining_errors(url: str) -> Iterator[None]:
    """Turn obstore's errors into a `BucketError` of one line. A missing object stays a `FileNotFoundError`."""
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, ValueError, OSError) as error:
        message = str(error).partition("\n\nDebug source")[0]
        if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in message:
            raise
        raise BucketError(f"cannot use {url}: {_cause(message, str(error))}") from None


def _cause(message: str, details: str) -> str:
    """The rest of a store's answer can repeat the request with its session token, so only its message is kept."""
    if answer := re.search(r"<Code>(.*?)</Code>.*?<Message>(.*?)(\n|</Message>)", message, re.DOTALL):
        return f"{answer[2]} ({answer[1]})"
    message = re.sub(r"\?\S*", "", " ".join(message.split()))  # An Azure URL's query can hold a signature.
    system = re.search(r'Os \{[^}]*message: "(.*?)"', details)
    return message[:500] + (f" ({system[1]})" if system else "")
