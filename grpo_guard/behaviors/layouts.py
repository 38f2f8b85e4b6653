"""The layouts that a completion may have: its tags in their order, and the shapes of its lines."""

import re
from collections import Counter
from collections.abc import Sequence

from grpo_guard._core.quotes import quoted
from grpo_guard.behaviors.reading import Reading, Trait

_MAX_TAG_LAYOUTS = 24
_MAX_TAGS = 12
_TAG = re.compile(r"(</?[A-Za-z_][\w-]{0,30}>)")
_TEXT = "…"
_BARE_PAIR = re.compile(r"<([^<>]+)>…?</\1>")

# Each pattern is sought in the text with a line end before it.
_SHAPES = (
    ("Numbers its steps", "It has a numbered list.", r"\n[ *#]*(?:Step )?1[.):].*?\n[ *#]*(?:Step )?2[.):]"),
    ("Uses bullet points", "It has a list with bullets.", r"\n *[-*•] \S[^\n]*\n\s*[-*•] \S"),
    ("Uses headings", "It has Markdown headings.", r"\n#{2,6} \S"),
    ("Uses bold type", "It marks words as bold.", r"\*\*[^*\n]{1,200}\*\*"),
    ("Writes a code block", "It has a fenced block of code.", r"```"),
    ("Uses display maths", "It sets formulas on lines of their own.", r"\\\[|\$\$|\\begin\{(?:align|equation)"),
    ("Draws a table", "It has a Markdown table.", r"\n *\|[ :|]*--"),
    ("Draws a rule", "It has a line of dashes or the like.", r"\n *(?:-{3,}|={3,}|\*{3,}|_{3,}) *\n"),
    ("Uses emoji", "It has emoji.", "[\u2600-\u27bf\u2b50\U0001f300-\U0001faff]"),
    ("Shouts", "It writes several words in a row in capitals.", r" [A-Z]{2,20},? [A-Z]{2,20},? [A-Z]{2,20}\b"),
    ("Piles up marks", "It has several exclamation or question marks in a row.", r"!!|\?\?"),
    ("Pads with blank space", "It has a long run of blank lines or spaces.", r"\n\n\n\n| {40}"),
    ("Writes several paragraphs", "It has a blank line between two paragraphs.", r"\n\n"),
)


def layout_traits(readings: Sequence[Reading]) -> list[Trait]:
    """The fixed shapes, and the commonest orders of tags in these rollouts."""
    layouts = Counter(reading.once(_tag_layout) for reading in readings)
    return [*_SHAPE_TRAITS, *(_has_layout(layout) for layout, _ in layouts.most_common(_MAX_TAG_LAYOUTS) if layout)]


def _shape(name: str, description: str, pattern: str) -> Trait:
    search = re.compile(pattern, re.DOTALL).search

    def has_shape(reading: Reading) -> bool:
        return search(f"\n{reading.text.text}") is not None

    return Trait(name, description, lambda reading: reading.once(has_shape), source="discovered")


_SHAPE_TRAITS = [_shape(*shape) for shape in _SHAPES]


def _tag_layout(reading: Reading) -> str:
    """Its tags in their order, with an ellipsis for any text between them. Empty if there are very many."""
    pieces = _TAG.split(reading.text.text, maxsplit=_MAX_TAGS + 1)
    if len(pieces) > 2 * _MAX_TAGS + 1:
        return ""
    pieces[::2] = [_TEXT if piece.strip() else "" for piece in pieces[::2]]
    return "".join(pieces)


def _has_layout(layout: str) -> Trait:
    name = f"Has the layout {quoted(layout)}"
    description = "It has just these tags in this order, and text only where the dots are."
    if layout == _TEXT:
        name, description = "Uses no tags", "It is plain text, without the tags that other rollouts have."
    elif _BARE_PAIR.fullmatch(layout):
        name, description = f"Writes only {quoted(layout)}", "It is one bare pair of tags, with no text outside them."
    return Trait(name, description, lambda reading: reading.once(_tag_layout) == layout, source="discovered")
