"""Reads the keys of Kafka records as text, in which a key that is a record becomes JSON."""

import json

import numpy as np
import polars as pl

from nextwatch.stream.formats.batch import nulls
from nextwatch.stream.formats.framing import Schemas, by_schema, id_sizes
from nextwatch.stream.formats.spans import Spans
from nextwatch.stream.formats.text import as_text

_ADVICE = "; if it has no schema, set the source's key_format"


def read_keys(keys: Spans, key_format: str | None, registry: Schemas | None) -> tuple[pl.Series, dict[int, str]]:
    """The keys, and by row, why some could not be read. Unless `key_format` says otherwise, a key may be framed."""
    sizes = keys.sizes()
    if key_format == "integer":
        fit = (sizes == 4) | (sizes == 8)
        numbers = [str(int.from_bytes(keys[row], signed=True)) if fit[row] else None for row in range(len(keys))]
        wrong = np.flatnonzero(~fit & (sizes > 0)).tolist()
        return pl.Series(numbers, dtype=pl.String), dict.fromkeys(wrong, "its key is not an integer of 4 or 8 bytes")
    if key_format == "text":
        return keys.text(sizes > 0), {}
    framed, binary = id_sizes(keys) > 0, keys.first_bytes() == 0
    texts = keys.text((sizes > 0) & ~framed & ~binary).clone()
    errors = dict.fromkeys(np.flatnonzero(binary & ~framed).tolist(), "it is not text")
    for rows, bodies, reader in by_schema(keys, np.flatnonzero(framed), registry or dict.fromkeys):
        if isinstance(reader, str):
            found, failures = nulls(len(rows)), dict.fromkeys(range(len(rows)), reader)
        else:
            found, failures = reader.texts(bodies) if reader else _from_json(bodies, bool(registry))
        texts = texts.scatter(rows, found)
        errors |= {int(rows[row]): failure for row, failure in failures.items()}
    return texts, {row: f"its key cannot be read: {error}{_ADVICE}" for row, error in errors.items()}


def _from_json(bodies: Spans, has_registry: bool) -> tuple[pl.Series, dict[int, str]]:
    texts, errors = list[str | None](), dict[int, str]()
    for row in range(len(bodies)):
        try:
            text = as_text(json.loads(bodies[row].decode()))
            texts.append(text and text.encode().decode())  # Half a surrogate pair fails here.
        except ValueError, RecursionError:
            texts.append(None)
            errors[row] = "it is not JSON" if has_registry else "it is not JSON, and kafka.schema_registry is not set"
    return pl.Series(texts, dtype=pl.String), errors
