"""How a dead letter holds a message that is not text: as base64, from which its bytes can be had again."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

from nextwatch.stream.formats.batch import EXCERPT
from nextwatch.stream.formats.spans import Spans
from nextwatch.stream.formats.text import is_unicode

BASE64 = "base64:"  # comes before the bytes
_LONGEST_ID = 256  # bytes


class InBase64(Sequence[bytes]):
    """Messages as their dead letters show them. Of one that is longer than `limit`, only the start is kept."""

    def __init__(self, messages: Spans, limit: int) -> None:
        self._messages, self._limit = messages, limit

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, row: Any) -> Any:
        message = self._messages[row]
        return BASE64.encode() + base64.b64encode(message[: EXCERPT if len(message) > self._limit else None])


def is_binary(message: bytes) -> bool:
    text = message.decode(errors="surrogateescape")
    return not is_unicode(text) or any(letter < " " and letter not in "\t\r\n" for letter in set(text))


def searchable(event: str) -> str:
    """A letter's event as text in which to look for an id. Of a binary one, that is all that may be an id."""
    try:
        message = base64.b64decode(event.removeprefix(BASE64), validate=True) if event.startswith(BASE64) else None
    except ValueError:
        message = None
    return event if message is None else '"'.join([message.decode(errors="replace"), *set(_values(message))])


def _values(message: bytes) -> Iterator[str]:
    """The texts and integers that Avro or Protobuf could have written at any place, since the schema is unknown."""
    number = end = 0  # the variable-length integer that begins at `at`, and where it ends
    for at in reversed(range(len(message))):
        byte = message[at]
        number, end = ((byte & 0x7F | number << 7) % 2**64, end) if byte & 0x80 else (byte, at + 1)
        for value in (number, number // 2):  # Avro doubles what is not negative.
            yield str(value)
            if value <= _LONGEST_ID and (text := message[end : end + value].decode(errors="replace")).isprintable():
                yield text
