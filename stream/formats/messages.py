"""Chooses the format of each message in a topic: by its source's schema file, by its framing, or else as text."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from nextwatch.core.errors import ConfigError
from nextwatch.core.jit import Array
from nextwatch.stream.formats.avro import avro_reader
from nextwatch.stream.formats.batch import DecodedBatch, Payloads, Projection, too_large
from nextwatch.stream.formats.binary import BadSchema, BinaryReader, broken
from nextwatch.stream.formats.decoder import Decoder
from nextwatch.stream.formats.framing import Schema, Schemas, by_schema, id_sizes, id_text, protobuf_file
from nextwatch.stream.formats.json_values import split_objects
from nextwatch.stream.formats.letters import InBase64, is_binary
from nextwatch.stream.formats.spans import Spans
from nextwatch.stream.settings import InputSettings, SourceSettings

_MAY_BEGIN_ARRAY = list(b"[ \t\r\n\xef")  # The last begins a byte-order mark.
_NEEDS_SCHEMA = "if it is Avro or Protobuf, set kafka.schema_registry or the source's schema_file"


class MessageDecoder:
    """Decodes the messages of one source. `registry` finds the schemas of framed messages, if there is one."""

    def __init__(
        self, settings: InputSettings, projection: Projection, source: SourceSettings, registry: Schemas | None
    ) -> None:
        self._text, self._projection = Decoder(settings, projection, source), projection
        self._limit, self._is_json = settings.max_event_size, not source.columns
        self._registry, self._bare, self._file = registry, None, None
        if source.schema_file:
            self._bare, self._file = _open_schema(source.schema_file, source.message_type)
        elif source.format in ("avro", "protobuf") and not registry:
            raise ConfigError(f'a topic with format = "{source.format}" needs kafka.schema_registry or a schema_file')

    def __call__(self, payloads: Payloads, with_unused: bool = False) -> list[DecodedBatch]:
        """A batch or more for each schema. Positions are rows of `payloads`, so an array's events share one."""
        messages = Spans.of(payloads)
        framed = id_sizes(messages) > 0
        if self._bare and not self._file:  # Bare Avro may well begin as framing does.
            framed[:] = False
        if not self._bare and not framed.any():
            return list(self._decode_text(payloads, np.arange(len(payloads)), messages))
        oversized = messages.sizes() > self._limit
        errors = dict.fromkeys(np.flatnonzero(oversized).tolist(), too_large(self._limit))
        bare = np.flatnonzero(~framed & ~oversized)
        groups = [(bare, messages.take(bare), self._bare)] if len(bare) else []
        batches: list[DecodedBatch] = []
        for rows, bodies, reader in (*groups, *by_schema(messages, np.flatnonzero(framed & ~oversized), self._schemas)):
            if isinstance(reader, str):
                errors |= dict.fromkeys(rows.tolist(), reader)
            elif reader is None:
                batches += self._decode_text(bodies.payloads(), rows, messages)
            else:
                decoded = reader.read(bodies, self._projection, with_unused)
                batches += [self._placed(batch, rows, messages) for batch in decoded]
        return [*batches, self._placed(broken(errors), np.arange(len(messages)), messages)] if errors else batches

    def _schemas(self, ids: Collection[bytes]) -> dict[bytes, Schema]:
        """With no registry, all ids stand for the source's Protobuf file, if it has one, and otherwise for JSON."""
        return dict(self._registry(ids)) if self._registry else dict.fromkeys(ids, self._file)

    def _placed(self, batch: DecodedBatch, rows: Array, messages: Spans) -> DecodedBatch:
        """Give a binary batch its positions among all the messages, and their bytes for dead letters."""
        batch.positions = rows[batch.positions]
        own = messages.take(batch.positions)
        if (np.diff(batch.positions) > 0).all():  # The events of an array would each repeat all of it.
            batch.texts = InBase64(own, self._limit)  # type: ignore[assignment]
        if batch.errors and self._bare and not self._file:
            for row in batch.errors.keys() & np.flatnonzero(id_sizes(own)).tolist():
                batch.errors[row] += "; if it names its schema, set kafka.schema_registry in place of schema_file"
        return batch

    def _decode_text(self, bodies: Payloads, rows: Array, messages: Spans) -> Iterator[DecodedBatch]:
        maybe = np.flatnonzero(np.isin(Spans.of(bodies).first_bytes(), _MAY_BEGIN_ARRAY) & self._is_json).tolist()
        arrays = {row: events for row in maybe if (events := _events(bodies[row], self._limit)) is not None}
        if arrays:
            pieces = [arrays[row] if row in arrays else [bodies[row]] for row in range(len(bodies))]
            bodies, split = Payloads.of([piece for some in pieces for piece in some]), set(rows[list(arrays)])
            rows = rows.repeat(list(map(len, pieces)))
        if not len(rows):
            return
        batch = self._text.decode_messages(bodies, rows)
        whole = {row: messages[rows[row]] for row in batch.errors if not arrays or rows[row] not in split}
        if binary := {row: message for row, message in whole.items() if is_binary(message)}:
            batch.texts = [batch.text_of(row) for row in range(len(rows))]
            for row, message in binary.items():
                batch.texts[row] = InBase64(messages, self._limit)[rows[row]]
                batch.errors[row] = self._explained(batch.errors[row], message)
        yield batch

    def _explained(self, error: str, message: bytes) -> str:
        """The reason for a binary message that was taken for text, with the setting that may be missing."""
        if not error.startswith("not a JSON event"):
            return error
        if size := id_sizes(Spans.of(Payloads.of([message])))[0]:
            missing = f"it names schema {id_text(message[:size])} and is not JSON: set kafka.schema_registry"
            return error if self._registry else missing
        return f"{error}; it names no schema in the registry" if self._registry else f"{error}; {_NEEDS_SCHEMA}"


def _events(message: bytes, limit: int) -> list[bytes] | None:
    """The items of a JSON array, as they were written. None for any other message, a broken array included."""
    text = message.decode("utf-8-sig", "surrogateescape").lstrip()
    try:
        if len(message) > limit or not text.startswith("[") or json.loads(text) is None:
            return None
    except ValueError, RecursionError:
        return None
    return [item.encode(errors="surrogateescape") for item in split_objects(text, lambda size: "", len(text))]


def _open_schema(path: Path, message_type: str | None) -> tuple[BinaryReader, Schema]:
    """The reader for bare messages; and for Protobuf, all of the file's types."""
    try:
        content = path.read_bytes()
        if path.suffix.lower() in (".avsc", ".json"):
            return avro_reader(content.decode(json.detect_encoding(content))), None
        types = protobuf_file().open(path)
        return types.by_name(message_type), types
    except (OSError, UnicodeError, BadSchema) as error:
        raise ConfigError(f"schema_file {path}: {error}") from None
