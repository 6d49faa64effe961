"""Checks the rules of a source that has no header against its first messages."""

import logging
from collections.abc import Iterable

from nextwatch.core.jit import Array
from nextwatch.stream.normalise.columns import Columns
from nextwatch.stream.schema import FILTERED

ENOUGH = 200  # messages

log = logging.getLogger(__name__)


class MappingCheck:
    """Warns if one of `paths` is in none of a source's first messages, or if `where` leaves out all of those."""

    def __init__(self, source: str, paths: Iterable[str]) -> None:
        self._source, self._unseen, self._events, self._all_filtered = source, set(paths), 0, True

    def observe(self, columns: Columns, fates: Array) -> None:
        if self._events >= ENOUGH:
            return
        self._events += len(fates)
        self._all_filtered &= bool((fates == FILTERED).all())
        self._unseen = {path for path in self._unseen if (found := columns.get(path)) is None or not found.count()}
        if self._events >= ENOUGH:
            for path in sorted(self._unseen):
                log.warning("%s: none of the first %d events has %r; is it misspelt?", self._source, self._events, path)
            if self._all_filtered:
                log.warning("%s: `where` has left out all of the first %d events", self._source, self._events)
