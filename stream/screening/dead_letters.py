"""The events that could not be used, with the reason for each, and the file that keeps them."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import polars as pl

from nextwatch.core.files import replacing
from nextwatch.core.hashing import hash_text
from nextwatch.core.jit import Array
from nextwatch.stream.formats.letters import BASE64, searchable
from nextwatch.stream.normalise.serialise import as_json
from nextwatch.stream.settings import InputSettings

TOO_LATE_REASON = "too late: older than join.lateness, against the stream's watermark"
# What may be an id in a line that could not be parsed: text between quotes, a cell, a parameter, or a word.
_IDS = (r'[^"]+', r"[^,;|\t]+", r"[^=&]+", r"""[^\s,;|:=&?/"'{}\[\]]+""")

Users = Callable[[Array], Array]  # which of these keys are of the users in question

log = logging.getLogger(__name__)


def dead_letters(frame: pl.DataFrame) -> pl.DataFrame:
    absent = {name: pl.lit(None, pl.String) for name in ("_problem", "_raw", "user_id") if name not in frame.columns}
    return frame.with_columns(**absent).select(
        source=pl.col("_source").cast(pl.String),
        position="_position",
        reason=pl.col("_problem").fill_null(TOO_LATE_REASON),
        user_id="user_id",
        event=pl.col("_raw").fill_null(as_json(frame)),
    )


def mentions(texts: pl.Series, users: Users) -> Array:
    """Which texts have the id of one of these users in them."""
    if texts.str.starts_with(BASE64).any():
        texts = texts.map_elements(searchable, pl.String)
    if texts.str.contains(r"[\\%]").any():
        texts = texts.map_elements(_unescaped, pl.String)
    found = pl.concat_list(pl.col("id").str.extract_all(pattern) for pattern in _IDS)
    ids = texts.to_frame("id").select(found).with_row_index().explode("id")
    rows = ids["index"].to_numpy()[users(hash_text(ids["id"].str.strip_chars('" ')))]
    return np.isin(np.arange(len(texts)), rows)


def _unescaped(text: str) -> str:
    """As it would read once a URL, or JSON in any number of layers, was decoded."""
    text = re.sub(r"\\+u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), unquote(text))
    text = re.sub(r'\\+("?)', lambda escape: escape[1] or "\\", text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class DeadLetterFile:
    """JSON Lines. When half the size is used, the file becomes `NAME.1` and a new one begins."""

    def __init__(self, path: Path, settings: InputSettings) -> None:
        self.path, self._older, self._limit = path, Path(f"{path}.1"), settings.dead_letter_size // 2
        self._announced = False

    def __call__(self, letters: pl.DataFrame) -> None:
        if not self._announced:
            self._announced = True
            log.warning("events that cannot be used go to %s, such as: %s", self.path, letters["reason"][0])
        size = self.path.stat().st_size if self.path.exists() else 0
        lines: list[str] = []
        for letter in letters.iter_rows(named=True):
            line = json.dumps(letter) + "\n"
            if size and size + len(line) > self._limit:
                self._append(lines)
                self.path.replace(self._older)
                size, lines = 0, []
            size += len(line)
            lines.append(line)
        self._append(lines)

    def clear(self) -> None:
        for path in (self.path, self._older):
            path.unlink(missing_ok=True)

    def remove(self, users: Users) -> None:
        """Take out the letters of these users. A letter that names no user goes if it has one's id anywhere in it."""
        for path in filter(Path.exists, (self.path, self._older)):
            lines = pl.Series(path.read_text("ascii", "replace").splitlines(keepends=True), dtype=pl.String)
            named = lines.str.json_path_match("$.user_id")
            theirs, unnamed = users(hash_text(named)), named.is_null().to_numpy()
            events = lines.filter(unnamed).str.json_path_match("$.event")
            # A line that a crash has torn cannot be searched.
            theirs[unnamed] = mentions(events, users) | events.is_null().to_numpy()
            if theirs.any():
                with replacing(path) as unfinished:
                    unfinished.write_text(lines.filter(~theirs).str.join().item(), "ascii", "replace")

    def _append(self, lines: list[str]) -> None:
        with self.path.open("a", encoding="ascii") as file:
            file.writelines(lines)
