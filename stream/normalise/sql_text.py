"""Rewrites the text of a SQL expression where Polars would read it otherwise than users mean it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

ZEROS = "(zeros)"  # the name of a column that no input has

_STRING = r"'(?:[^']|'')*'"
_QUOTED = rf'{_STRING}|"[^"]*"'
_WORD = r"[^\W\d]\w*"
_NAME = rf'(?<![\w.])(?:{_WORD}(?:\.{_WORD})*|"[^"]*")'
_ARROWS = re.compile(rf"(?P<record>{_NAME})(?P<keys>(?:\s*->>?\s*'[^'\"]+')+)|{_QUOTED}")
# To SQL, a path is a table's column, and `user` is a function.
_MISREAD = re.compile(rf"(?i){_QUOTED}|(?<![\w.])(?P<name>{_WORD}(?:\.{_WORD})+|(?:current_|session_)?user\b)")
_DIVISION = re.compile(rf"{_QUOTED}|//|/\*.*?\*/|(?P<slash>/)")
_DIVISOR = re.compile(rf"{_QUOTED}|//|/\s*(?P<by>[0-9.]+(?:[eE][-+]?[0-9]+)?|\([-+*0-9.\s]+\))")
_TIME_TYPE = r"(?:timestamp\w*|datetime|date)\b"
_DATED = r"'\d{4}-\d\d-\d\d[^']*'"
_TIMES = re.compile(
    rf"(?i)\b(?P<function>(?:try_)?cast|timestamp|datetime|date)\s*\(|(?P<name>{_NAME})(?=\s*::\s*{_TIME_TYPE})"
    rf"|(?P<operator>[<>=]|\bbetween|\band)\s*(?P<literal>{_DATED})|{_QUOTED}"
)


class Subexpression(NamedTuple):
    """A part of an expression that is computed first. The rest of the expression sees it as a column."""

    sql: str
    is_cast: bool = False  # It is to be read as a time.
    lenient: bool = False  # A value that is no time gives null, as in TRY_CAST.


def unquoted(sql: str) -> str:
    """The SQL without its strings and quoted names, to search for its words."""
    return re.sub(_QUOTED, "", sql)


def without_strings(sql: str) -> str:
    return re.sub(_STRING, "", sql)


def equated(sql: str) -> list[tuple[str, str]]:
    """The pairs of names that are tested for equality with each other."""
    pairs = re.findall(rf"({_NAME})\s*(?:==?|<>|!=)\s*({_NAME})", without_strings(sql))
    return [(left.strip('"'), right.strip('"')) for left, right in pairs]


def quote_names(sql: str) -> str:
    """Quote paths, so that each is one column. `video->>'id'` is the path `video.id`."""

    def as_path(match: re.Match[str]) -> str:
        if not match["record"]:
            return match[0]
        return '"' + ".".join([match["record"].strip('"'), *re.findall("'([^']+)'", match["keys"])]) + '"'

    return _MISREAD.sub(lambda match: f'"{match[0]}"' if match["name"] else match[0], _ARROWS.sub(as_path, sql))


def dividing_exactly(sql: str) -> str:
    """Polars divides integers as floats, but as decimals once one side is a decimal."""
    return _DIVISION.sub(lambda match: "* 1.000000 /" if match["slash"] else match[0], sql)


def dividing_by_columns(sql: str) -> str:
    """Polars multiplies by the inverse of a constant, so that 49 / 49 is not 1. So constants are made columns."""
    return _DIVISOR.sub(lambda match: f'/ ({match["by"]} + "{ZEROS}")' if match["by"] else match[0], sql)


def extract_times(sql: str) -> tuple[str, dict[str, Subexpression]]:
    """Put a column in place of whatever is cast to a time, and of each date that something is compared with.

    Polars casts no text to a time, and compares none with one. Returns the new SQL, and what its new columns hold.
    """
    parts: dict[str, Subexpression] = {}

    def column(part: Subexpression) -> str:
        parts[name := f"(part {len(parts) + 1})"] = part
        return f'"{name}"'

    at = 0
    while match := _TIMES.search(sql, at):
        new, stop = match[0], match.end()
        if match["name"]:
            new = column(Subexpression(match["name"], True))
        elif match["literal"] and not sql[stop:].lstrip().startswith("::"):
            new = f"{match['operator']} {column(Subexpression(match['literal']))}"
        elif function := (match["function"] or "").lower():
            end, *more = list(_argument_ends(sql, stop)) or [stop]
            argument = sql[stop:end]
            if function.endswith("cast"):
                if cast := re.fullmatch(rf"(?is)(.*)\bas\s+({_TIME_TYPE}[\w\s]*(?:\(\d\)[\w\s]*)?)", argument):
                    new, stop = f"CAST({column(Subexpression(cast[1], True, function != 'cast'))} AS {cast[2]}", end
            elif argument.strip() and not more:  # A second argument would be a format.
                new, stop = f"CAST({column(Subexpression(argument, True))} AS {function}", end
        sql, at = sql[: match.start()] + new + sql[stop:], match.start() + len(new)
    return sql, parts


def _argument_ends(sql: str, start: int) -> Iterator[int]:
    """Where each argument ends, of the call whose first argument begins at `start`."""
    depth = 0
    for token in re.compile(rf"{_QUOTED}|[(),\[\]]").finditer(sql, start):
        if depth == 0 and token[0] in (",", ")"):
            yield token.start()
        depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
        if depth < 0:
            return
