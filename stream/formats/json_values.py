"""Finds the objects in JSON that does not have one on each line: an array, indented objects, or objects end to end."""

import json
import re
from collections.abc import Callable, Iterator

_GAP = re.compile(r"[\s,\[\]\ufeff]*")  # what may stand between two objects
_ARRAY_START = re.compile(r"\[\s*[{\[\]]")
_FIRST_KEY = re.compile(r'\{\s*("[^"\\]*")')
_OVERLAP = 1024  # characters; a search across two reads must see a whole key
_decode = json.JSONDecoder().raw_decode


def is_one_per_line(start: str) -> bool:
    """Whether text that begins so is JSON Lines. Its first line may be broken."""
    line = start.partition("\n")[0].strip()
    if _ARRAY_START.match(start) or line in ("[", "{"):
        return False
    if not line.startswith("{"):  # such as the end of a line that log rotation has cut, or a banner
        return "}{" not in line
    try:
        return _decode(start)[1] == len(line)
    except ValueError, RecursionError:
        return "}{" not in line


def split_objects(text: str, read: Callable[[int], str], limit: int) -> Iterator[str]:
    """The text of each object in `text` and in what `read` gives after it.

    A broken object reaches to where another seems to begin. Of one that is longer than `limit`, the end may be lost.
    """
    at, ended, sound = 0, False, ""
    while (at := _GAP.match(text, at).end()) < len(text) or not ended:  # type: ignore[union-attr]
        if not ended and len(text) - at <= limit:
            text, at, ended = text[at:] + (more := read(limit + _OVERLAP)), 0, not more
            continue
        try:
            end = _decode(text, at)[1]
        except ValueError, RecursionError:
            pass
        else:
            yield (sound := text[at:end])
            at = end
            continue
        boundary = _boundary(_FIRST_KEY.match(sound) or _FIRST_KEY.match(text, at))
        found = boundary.search(text, at + 1)
        yield text[at : found.start() if found else None].rstrip(", \t\n")
        while not found and (more := read(limit + _OVERLAP)):
            found = boundary.search(text := text[-_OVERLAP:] + more)
        if not found:
            return
        at = found.start()


def _boundary(first_key: re.Match[str] | None) -> re.Pattern[str]:
    """An object begins where it cannot be part of another, or where it has the first key that its neighbour has."""
    alike = rf"|\{{\s*{re.escape(first_key[1])}\s*:" if first_key else ""
    return re.compile(r"(?<=[}\n])\{" + alike)


def whole_objects(line: bytes) -> list[bytes]:
    """The objects of a line that holds nothing else; otherwise the line itself."""
    objects = []
    for piece in split_objects(line.decode(errors="surrogateescape"), lambda size: "", len(line)):
        try:
            if not isinstance(json.loads(piece), dict):
                return [line]
        except ValueError, RecursionError:
            return [line]
        objects.append(piece.encode(errors="surrogateescape"))
    return objects or [line]
