"""Objects in a bucket, seen as files in folders, so that logs are found and read there as they are on a disk."""

import contextlib
import dataclasses
import io
import re
import stat
from collections.abc import Buffer, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from nextwatch.core.buckets import BucketError, explaining_errors, open_bucket

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

PART = 16 * 2**20  # the bytes that are asked for in one request
RETRIES = 10


@contextlib.contextmanager
def unless_absent_or_forbidden() -> Iterator[None]:
    """Pass over a file or an object that does not exist, or that the user may not see."""
    try:
        yield
    except FileNotFoundError, NotADirectoryError, PermissionError:
        pass
    except BucketError as error:
        if not re.search(r"403 Forbidden|\((AccessDenied|Authorization\w+)\)", str(error)):
            raise


@dataclass
class _Bucket:
    """A store, and what its listings have shown so far. All is keyed by the parts of a path."""

    store: ObjectStore
    objects: dict[tuple[str, ...], ObjectMeta] = field(default_factory=dict)  # the first version seen of each
    folders: set[tuple[str, ...]] = field(default_factory=set)
    listings: dict[tuple[str, ...], set[str]] = field(default_factory=dict)  # the names in a folder
    walked: set[tuple[str, ...]] = field(default_factory=set)  # the folders that have been listed with all below them

    def note(self, metas: Iterable[ObjectMeta]) -> list[tuple[str, ...]]:
        """Keep these objects, and return their paths. Empty ones are left out, as they mark folders."""
        found = {tuple(meta["path"].split("/")): meta for meta in metas if meta["size"]}
        for parts, meta in found.items():
            self.objects.setdefault(parts, meta)
        return list(found)


@dataclass(frozen=True)
class BucketPath:
    """A key in a bucket, with the part of `Path`'s interface that finding logs needs."""

    root: str  # such as s3://bucket
    parts: tuple[str, ...]
    _bucket: _Bucket = field(compare=False, repr=False)

    @classmethod
    def of(cls, url: str) -> Self:
        scheme, _, rest = url.partition("://")
        name, *parts = rest.split("/")
        return cls(root := f"{scheme}://{name}", tuple(filter(None, parts)), _Bucket(open_bucket(root)))

    def __str__(self) -> str:
        return "/".join([self.root, *self.parts])

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, parts=(*self.parts, name))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parents(self) -> list[Self]:
        return [dataclasses.replace(self, parts=self.parts[:count]) for count in reversed(range(len(self.parts)))]

    def resolve(self) -> Self:
        return self

    @property
    def size(self) -> int:
        return self._bucket.objects[self.parts]["size"]

    @property
    def etag(self) -> str | None:
        """The store changes this whenever the object changes."""
        return self._bucket.objects[self.parts]["e_tag"]

    def mode(self) -> int:
        """S_IFDIR if there are objects below it, S_IFREG for an object, and otherwise 0."""
        bucket = self._bucket
        if not (self.parts in bucket.folders or self.parts in bucket.objects or self._is_unlisted()):
            # Whoever may read a prefix may not be allowed to ask for an object of its name. A listing then tells.
            with unless_absent_or_forbidden(), explaining_errors(str(self)):
                bucket.note([bucket.store.head(self._key)] if self.parts else [])
            if self.parts not in bucket.objects and self._listed(lambda: next(bucket.store.list(self._key), None)):
                bucket.folders.add(self.parts)
        return stat.S_IFDIR if self.parts in bucket.folders else stat.S_IFREG * (self.parts in bucket.objects)

    def iterdir(self) -> list[Self]:
        bucket = self._bucket
        if self.parts not in bucket.listings and not self._is_unlisted():
            listing = self._listed(lambda: bucket.store.list_with_delimiter(self._key))
            bucket.folders.update(folders := [tuple(key.split("/")) for key in listing["common_prefixes"]])
            below = [parts for parts in folders + bucket.note(listing["objects"]) if parts != self.parts]
            bucket.listings[self.parts] = {parts[-1] for parts in below}
        return [self / name for name in bucket.listings.get(self.parts, [])]

    def list_all(self) -> None:
        """List all that is below, which takes a request for each thousand objects in place of one for each folder."""
        bucket = self._bucket
        if not bucket.walked.isdisjoint(path.parts for path in [self, *self.parents]):
            return
        for parts in bucket.note(self._listed(lambda: bucket.store.list(self._key).collect())):
            for depth in range(len(self.parts), len(parts)):
                bucket.folders.add(parts[:depth])
                bucket.listings.setdefault(parts[:depth], set()).add(parts[depth])
        bucket.walked.add(self.parts)

    def read(self, start: int, stop: int) -> Buffer:
        """These bytes of the version that was listed. If the connection drops, obstore goes on from where it was."""
        with explaining_errors(str(self)):
            from obstore.exceptions import PreconditionError

            try:
                return self._bucket.store.get(
                    self._key, options={"range": (start, stop), "if_match": self.etag}
                ).bytes()
            except PreconditionError, FileNotFoundError:
                raise BucketError(f"{self} was changed or removed while logs were read; try again") from None

    @property
    def _key(self) -> str:
        return "/".join(self.parts)

    def _listed[T](self, listing: Callable[[], T], retries: int = RETRIES) -> T:
        """obstore repeats a request that fails, but not a listing whose answer is cut off."""
        try:
            with explaining_errors(str(self)):
                return listing()
        except BucketError as error:
            if not retries or "response body" not in str(error):
                raise
        return self._listed(listing, retries - 1)

    def _is_unlisted(self) -> bool:
        """Whether its folder has been listed, and did not have it."""
        return bool(self.parts) and self.name not in self._bucket.listings.get(self.parts[:-1], [self.name])


class ObjectReader(io.RawIOBase):
    """An object as a file that can seek. Each read is a request."""

    def __init__(self, path: BucketPath) -> None:
        self._path, self._at = path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._path.size)[whence]
        return self._at

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        if (count := min(len(view), self._path.size - self._at)) <= 0:
            return 0
        view[:count] = self._path.read(self._at, self._at + count)
        self._at += count
        return count
