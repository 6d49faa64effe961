"""JSON has no header to check a source's rules against, so they are checked against its first messages."""

import logging
from collections.abc import Iterable

from nextwatch.core.jit import Array
from nextwatch.stream.normalise.columns import Columns
from nextwatch.stream.normalise.mapping import Formula
from nextwatch.stream.schema import FILTERED

ENOUGH = 200  # messages

log = logging.getLogger(__name__)


class Doubts:
    def __init__(self, source: str, formulas: Iterable[Formula], lists: Iterable[str]) -> None:
        self._source, self._unseen = source, {*(path for formula in formulas for path in formula.paths), *lists}
        self._events, self._all_filtered = 0, True

    def note(self, columns: Columns, fates: Array) -> None:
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
