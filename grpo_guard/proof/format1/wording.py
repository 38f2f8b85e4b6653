"""Figures and users' text as the summary spells them. It is apart from `report/text.py`, which is free to change."""

import re
from collections.abc import Sequence

MAX_CHARACTERS = 1500
MAX_RANGES = 8

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=//)|(?<=[wW]{3})\.")

UNVERIFIED_WEIGHTS = "The answers came from a server or engine whose weights the guard cannot vouch for."


def line(text: str, limit: int = MAX_CHARACTERS) -> str:
    short = text if len(text) <= limit else text[:limit] + "…"
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], short)


def inert(text: str) -> str:
    """For the middle of a line of Markdown, or a cell."""
    return _MARKUP.sub(lambda match: "\\" + match[0], line(text, 2 * MAX_CHARACTERS))


def figure(value: float) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value + 0.0:.3g}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def steps(ranges: Sequence[tuple[int, int]]) -> str:
    """Such as "steps 3, 7 to 9"."""
    shown = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in ranges[:MAX_RANGES])
    single = len(ranges) == 1 and ranges[0][0] == ranges[0][1]
    return f"step{'' if single else 's'} {shown}{' and more' if len(ranges) > MAX_RANGES else ''}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it also reads as plain text."""
    cells = [[inert(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
