"""All the requests that are made to the object store."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, Literal, cast

from nextwatch.core.buckets import BucketError, explaining_errors, open_bucket
from nextwatch.core.errors import ConfigError
from nextwatch.storage.remote.manifest import FILES, MANIFEST, SEGMENTS, Entry, Manifest, Segments
from nextwatch.storage.remote.threads import map_in_parallel

if TYPE_CHECKING:
    from obstore import UpdateVersion

RETRIES = 3  # These take about a second. Whoever must outlast an outage tries again, and says so meanwhile.
CONFLICTS = 50  # Only a trainer and `rollback` write the manifest, so this many in a row are no accident.
PART, MAX_PARTS, PARTS_AT_ONCE = 8 * 2**20, 10_000, 4  # S3 takes at most 10,000 parts, of at least 5 MiB.
GENTLE_RATE, GENTLE_TIME = 8e6, 300  # bytes a second, unless the file would then take more than so many seconds
SLOW_AFTER, SLOW_RATE = 3, 2e6  # A request is overdue after so many seconds, plus its size at so many bytes a second.


def _version_of(answer: Mapping[str, Any]) -> UpdateVersion:
    """S3 and Azure compare the one, and Google's store the other. obstore takes no None for either."""
    return cast("UpdateVersion", {name: answer[name] for name in ("e_tag", "version") if answer[name]})


class Bucket:
    """The objects of one model. `manifest` is the one last read or written here, or None if there was none."""

    def __init__(self, url: str) -> None:
        self.url, self._store = url.rstrip("/"), open_bucket(url, RETRIES)
        self.manifest: Manifest | None = None
        self.closed = False  # The trainer has closed, so uploads are broken off.
        self._version: UpdateVersion | None = None
        self.segments = functools.lru_cache(8)(self._read_segments)
        self._lock = threading.RLock()
        self._due: dict[object, float] = {}  # when each request that is under way should have ended

    def overdue_since(self) -> float:
        """By `time.monotonic`. It lies in the future unless a request is overdue."""
        return min(self._due.copy().values(), default=math.inf)

    def slowness(self) -> str | None:
        return f"{self.url} is slow to answer" if time.monotonic() > self.overdue_since() else None

    @contextlib.contextmanager
    def _request(self, size: int = 0, may_be_missing: bool = False) -> Iterator[Callable[[], None]]:
        """Gives a function to call on progress, which allows the request its time again."""

        def allow_time() -> None:
            self._due[request] = time.monotonic() + SLOW_AFTER + size / SLOW_RATE

        request = object()
        allow_time()
        try:
            with explaining_errors(self.url):
                yield allow_time
        except FileNotFoundError as error:
            if may_be_missing:
                raise
            raise BucketError(f"cannot use {self.url}: {str(error).partition(': ')[0]}") from None
        finally:
            del self._due[request]

    def read_manifest(self) -> Manifest | None:
        """One request, which transfers nothing if the manifest has not changed."""
        from obstore.exceptions import NotModifiedError

        with self._lock:
            known = self._version.get("e_tag") if self._version else None
            try:
                with self._request(may_be_missing=True), contextlib.suppress(NotModifiedError):
                    answer = self._store.get(MANIFEST, options={"if_none_match": known} if known else {})
                    version = _version_of(answer.meta)
                    self.manifest, self._version = Manifest.decode(bytes(answer.bytes()), self.url), version
            except FileNotFoundError:
                self.manifest = self._version = None
            return self.manifest

    def update(self, change: Callable[[Manifest | None], Manifest]) -> Manifest:
        """Replace the manifest by compare-and-swap. If it has changed meanwhile, `change` gets the new one.

        That may be the result of this very change, if the store made it but its answer was lost.
        """
        with self._lock:
            for _ in range(CONFLICTS):
                wanted = change(self.manifest)
                if version := self._write_if(wanted, self._version or "create"):
                    self.manifest, self._version = wanted, version
                    return wanted
                self.read_manifest()
        raise BucketError(f"cannot use {self.url}: it refuses each conditional write of {MANIFEST}")

    def check_conditions(self) -> None:
        """Some stores that speak S3 ignore the conditions of a write. There, two trainers would mix their models."""
        with self._lock:
            stale: UpdateVersion = {"e_tag": f'"{"0" * 32}"', "version": "1"}
            if self.manifest and (self._write_if(self.manifest, "create") or self._write_if(self.manifest, stale)):
                raise ConfigError(f"storage.remote: {self.url} ignores conditional writes, which nextwatch needs")

    def _write_if(self, manifest: Manifest, condition: UpdateVersion | Literal["create"]) -> UpdateVersion | None:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        with self._request(), contextlib.suppress(AlreadyExistsError, PreconditionError):  # 409 and 412
            return _version_of(self._store.put(MANIFEST, manifest.encode(), mode=condition))
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._request(len(data)):
            self._store.put(key, data, use_multipart=False)

    def _read_segments(self, checkpoint: Entry) -> Segments:
        with self._request():
            return SEGMENTS.validate_json(bytes(self._store.get(checkpoint.segments_key).bytes()))

    def upload(self, key: str, file: IO[bytes], can_wait: Callable[[], bool] = lambda: False) -> int:
        """Returns the size of the file. While it `can_wait`, a large one leaves most of the link to the others."""
        size = os.fstat(file.fileno()).st_size
        part = max(PART, math.ceil(size / MAX_PARTS))

        def parts(on_progress: Callable[[], None] = lambda: None) -> Iterator[bytes]:
            for start in range(0, size, part):
                until = time.monotonic() + min(part / GENTLE_RATE, GENTLE_TIME * part / size)
                while time.monotonic() < until and not self.closed and can_wait():
                    time.sleep(0.05)
                if self.closed:  # obstore then has the store drop the parts that it holds.
                    raise BucketError("the upload was broken off")
                on_progress()
                yield os.pread(file.fileno(), part, start)

        if size <= part:
            self.put(key, b"".join(parts()))
        else:
            with self._request(part * PARTS_AT_ONCE) as allow_time:
                self._store.put(
                    key, parts(allow_time), use_multipart=True, chunk_size=part, max_concurrency=PARTS_AT_ONCE
                )
        return size

    def download(self, key: str, file: IO[bytes], stop: int, start: int = 0) -> None:
        """Copy a range of an object to the same place in a file."""

        def fetch(first: int) -> None:
            length = min(PART, stop - first)
            with self._request(length, may_be_missing=True):
                data = self._store.get_range(key, start=first, length=length)
            with writing:
                file.seek(first)
                file.write(data)

        writing = threading.Lock()
        map_in_parallel(fetch, range(start, stop, PART), PARTS_AT_ONCE)
        file.flush()

    def keys(self) -> list[str]:
        """Of all files, whether or not the manifest lists them."""
        keys, pages = list[str](), iter(self._store.list(FILES, chunk_size=1000))
        while True:
            with self._request():
                if not (page := next(pages, None)):
                    return keys
            keys += [one["path"] for one in page]

    def delete(self, keys: list[str]) -> None:
        with self._request(len(keys) * 2**16), contextlib.suppress(FileNotFoundError):
            self._store.delete(keys)
