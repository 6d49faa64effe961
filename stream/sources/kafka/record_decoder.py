"""Decodes Kafka records for one source: their values, and the time, key and headers if its rules use them."""

import numpy as np
import polars as pl
import pyarrow as pa

from nextwatch.core.jit import Array
from nextwatch.stream.formats.batch import DecodedBatch, Payloads
from nextwatch.stream.formats.binary import broken
from nextwatch.stream.formats.cell_columns import either
from nextwatch.stream.formats.framing import Schemas
from nextwatch.stream.formats.messages import MessageDecoder
from nextwatch.stream.formats.spans import Spans
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.settings import SourceSettings, StreamSettings
from nextwatch.stream.sources.kafka.keys import read_keys
from nextwatch.stream.sources.kafka.records import HEADERS, KEY, TIME, FetchedRecords
from nextwatch.stream.sources.kafka.tombstones import Tombstones

# Confluent's serialisers can put the framing into these headers instead of before the value and the key.
_VALUE_FRAMING, _KEY_FRAMING = b"__value_schema_id", b"__key_schema_id"


class RecordDecoder:
    """The positions in its batches are rows of the records that it is given. `rules` is the source's normaliser."""

    def __init__(self, settings: StreamSettings, topic: str, source: SourceSettings, registry: Schemas | None) -> None:
        self.rules, self._registry, self._key_format = (
            Normaliser(settings, topic, source, live=True),
            registry,
            source.key_format,
        )
        self._messages = MessageDecoder(settings.input, self.rules.projection, source, registry)
        self._is_bare = bool(source.schema_file)
        self._tombstones = Tombstones(settings, topic, source) if source.catalogue else None

    def values(self, records: FetchedRecords, with_unused: bool = False) -> list[DecodedBatch]:
        """All records but the tombstones of a catalogue. `with_unused` also decodes the fields that no rule uses."""
        deleted = records.heads["tombstone"]
        rows = np.flatnonzero(~deleted)
        batches = [] if self._tombstones or len(rows) == len(deleted) else [_refused(np.flatnonzero(deleted))]
        if not len(rows):
            return batches
        records = records.take(rows) if len(rows) < len(deleted) else records
        framed = None if self._is_bare else _with_framing(Spans.of(records.values), records, _VALUE_FRAMING)
        columns, errors = self._own_columns(records, self.rules)
        for batch in self._messages(records.values if framed is None else framed, with_unused):
            _add_columns(batch, columns)
            for row in np.flatnonzero(np.isin(batch.positions, list(errors))).tolist() if errors else ():
                batch.errors.setdefault(row, errors[batch.positions[row]])
            batch.positions = rows[batch.positions]
            batches.append(batch)
        return batches

    def withdrawals(self, records: FetchedRecords, traits: set[str]) -> list[pl.DataFrame]:
        """The tombstones of a catalogue, as clean events."""
        if not self._tombstones or not len(rows := np.flatnonzero(records.heads["tombstone"])):
            return []
        keys, errors = self._keys(deleted := records.take(rows))
        batch = self._tombstones.batch(keys, deleted.times(), traits)
        _add_columns(batch, self._own_columns(deleted, self._tombstones.rules)[0])
        batch.positions, batch.errors = rows, batch.errors | errors
        return [self._tombstones.rules.normalise(batch)]

    def _own_columns(self, records: FetchedRecords, rules: Normaliser) -> tuple[dict[str, pl.Series], dict[int, str]]:
        """Those that the rules use; and by row, why a key could not be read."""
        columns, errors, uses = dict[str, pl.Series](), dict[int, str](), rules.projection.includes
        if uses(TIME):
            columns[TIME] = records.times()
        if uses(KEY):
            columns[KEY], errors = self._keys(records)
        if uses(HEADERS):
            rows, names, values = records.headers()
            offsets = np.searchsorted(rows, np.arange(len(records.heads) + 1))
            entries = pl.DataFrame({"key": names.text(), "value": values.text()}).to_struct().to_arrow()
            columns[HEADERS] = pl.Series(pa.LargeListArray.from_arrays(offsets, entries))
        return columns, errors

    def _keys(self, records: FetchedRecords) -> tuple[pl.Series, dict[int, str]]:
        keys = records.keys()
        framed = None if self._key_format else _with_framing(keys, records, _KEY_FRAMING)
        return read_keys(keys if framed is None else Spans.of(framed), self._key_format, self._registry)


def _refused(rows: Array) -> DecodedBatch:
    batch = broken(dict.fromkeys(rows.tolist(), "the message is a tombstone, which only a catalogue topic can have"))
    batch.texts = [b""] * len(rows)
    return batch


def _with_framing(bodies: Spans, records: FetchedRecords, header: bytes) -> Payloads | None:
    """Each body after the framing that its record has in this header. None if no record has the header."""
    rows, names, values = records.headers()
    alike = np.flatnonzero(names.sizes() == len(header))
    if not len(alike) or (found := names.take(alike).groups().get(header)) is None:
        return None
    starts, stops, found = np.zeros(len(bodies), np.int64), np.zeros(len(bodies), np.int64), alike[found]
    starts[rows[found]], stops[rows[found]] = values.starts[found], values.stops[found]
    framing = Spans(values.data, starts, stops)
    return Payloads.of([framing[row] + bodies[row] for row in range(len(bodies))])


def _add_columns(batch: DecodedBatch, columns: dict[str, pl.Series]) -> None:
    """A message's own field of the same name wins."""
    for name, column in columns.items():
        own = [batch.frame[name]] if name in batch.frame.columns else []
        batch.frame = batch.frame.with_columns(either([*own, column.gather(batch.positions)]).alias(name))
