"""Numbers, sparklines and users' text, made safe and readable in Markdown and in a terminal."""

import math
import re
from collections.abc import Sequence

MAX_SHOWN_CHARACTERS = 700
# Smaller than any learning rate or score: what is left of a 0 after rounding or a long decay.
NEGLIGIBLE = 1e-12
BARS = "▁▂▃▄▅▆▇█"

# Terminal escapes, line separators, direction overrides and lone surrogates. Tab and newline are not here.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# An underscore inside a word is no markup, and reward functions' names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def printable(text: str) -> str:
    """The text with each character that could steer a terminal or a reader's eye spelt out as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int = MAX_SHOWN_CHARACTERS) -> str:
    """Printable, cut at `limit`, and with its line ends shown as arrows."""
    return printable(cut(text, limit)).replace("\n", "↵").replace("\t", " ")


def cut(text: str, limit: int) -> str:
    """The first `limit` characters, and an ellipsis if there were more."""
    if len(text) <= limit:
        return text
    return text[:limit] + "…"


def two_ends(text: str, limit: int) -> str:
    """The text, or if it has over `limit` characters its start and its end."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} … {text[-half:]}"


def prose(text: str) -> str:
    """A sentence for Markdown, with all markup escaped, as it may quote a name or a message from the user."""
    return _MARKUP.sub(lambda match: "\\" + match[0], one_line(text))


def code(value: object, limit: int = MAX_SHOWN_CHARACTERS) -> str:
    """A value as a code span of Markdown, which nothing in it can close."""
    text = one_line(str(value), limit)
    if not text.strip():
        return "(empty)"
    ticks = "`" * (_longest_backticks(text) + 1)
    if "`" in text:
        return f"{ticks} {text} {ticks}"
    return f"{ticks}{text}{ticks}"


def cell(value: object, limit: int = 60) -> str:
    """A code span in a table. Renderers disagree about an escaped bar there, so it becomes a broken one."""
    return code(str(value).replace("|", "¦"), limit)


def block(text: str, limit: int = MAX_SHOWN_CHARACTERS) -> str:
    """Text as a fenced block of Markdown, which nothing in it can close. A line under it says how much was cut."""
    shown = printable(cut(text, limit))
    fence = "`" * max(3, _longest_backticks(shown) + 1)
    fenced = f"{fence}text\n{shown}\n{fence}"
    if len(text) > limit:
        fenced += f"\n({len(text) - limit:,} more characters are in the JSON file.)"
    return fenced


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, padded so that it reads as plain text. The last column is not, as it holds the long cells."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    widths[-1] = max(3, len(header[-1]))
    rule = ["-" * width for width in widths]
    lines = []
    for row in (header, rule, *rows):
        cells = map(str.ljust, row, widths)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def number(value: float | None) -> str:
    """Three significant digits, or a whole number from a thousand to ten million."""
    if value is None:
        return "n/a"
    if not math.isfinite(value):
        return "not finite"
    if 0 < abs(value) < NEGLIGIBLE:
        return "about 0"
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}"  # adding 0 takes the sign off -0


def percent(share: float | None) -> str:
    """A share from 0 to 1 as a whole percentage."""
    if share is None:
        return "n/a"
    return f"{share:.0%}"


def enumeration(items: Sequence[str], conjunction: str) -> str:
    """A list as a sentence has it, such as "a, b or c". There must be an item."""
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"


def first_few(names: Sequence[str], limit: int) -> str:
    """Names with commas between them, and an ellipsis for those past `limit`."""
    if len(names) > limit:
        names = [*names[:limit], "..."]
    return ", ".join(names)


def count_of(count: int, noun: str) -> str:
    """A count with its noun, such as "1 step" or "2,000 steps"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    """In seconds, minutes, or hours and minutes."""
    if seconds < 10:
        return f"{seconds:.2g} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min"


def sparkline(values: Sequence[float | None], limits: tuple[float, float] | None = None) -> str:
    """A character for each value, from the lowest to the highest or between `limits`. A gap is a space.

    A range under 2% of the values is drawn flat, so that rounding is not shown as a trend.
    """
    if limits is None:
        known = [value for value in values if value is not None]
        limits = (min(known, default=0.0), max(known, default=0.0))
    low, high = limits
    span = max(high - low, 0.02 * max(abs(low), abs(high))) or 1.0
    line = ""
    for value in values:
        if value is None:
            line += " "
        else:
            height = _within_0_and_1((value - low) / span)
            line += BARS[round(height * (len(BARS) - 1))]
    return line


def bar(share: float, width: int = 20) -> str:
    """A progress bar of `width` characters."""
    filled = round(_within_0_and_1(share) * width)
    return "█" * filled + "░" * (width - filled)


def _within_0_and_1(share: float) -> float:
    return min(max(share, 0.0), 1.0)
