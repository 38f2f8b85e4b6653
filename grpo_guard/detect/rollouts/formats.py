"""Compares a completion with the format that its prompt asks for."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from grpo_guard._core.json_values import as_text, is_chat
from grpo_guard._core.quotes import quoted
from grpo_guard.behaviors.turns import THINK_MARKS, content_text

BOXED = "\\boxed{"
_HASHES = "####"  # GSM8K's mark before the answer
# A prompt that names one of these asks for it. Any other tag may be around its data, as <context> is.
_USUAL_TAGS = ("think", "thinking", "reasoning", "answer", "solution", "final_answer")
_MAX_MARKS = 8
_TAG = re.compile(r"<([A-Za-z][\w-]{0,30})>")
# What follows a tag that is shown as a form to fill in.
_BLANK = r"\s*(?:\.\.\.|…)\s*</{0}>|\s+(?:and\s+)?</{0}>\s+tags?\b|\s+tags?\b"
_NOT_A_FORMAT = ("tools", "tool_call", "tool_response")  # chat templates speak of these in the same way


@dataclass(frozen=True)
class Format:
    """What a prompt asks its completions to look like."""

    marks: tuple[str, ...]  # tags, and other marks of an answer, as the prompt spells them
    layout: tuple[str, ...] | None  # of the tags in its example, if it has one
    opened: str | None  # the mark of reasoning on which the prompt ends

    @classmethod
    def asked_by(cls, prompt: Any) -> "Format":
        text = prompt_text(prompt)
        opened = None
        for opening, _ in THINK_MARKS:
            if text.rstrip().lower().endswith(opening):
                opened = opening
        if opened is not None:
            text = text.rstrip()[: -len(opened)]
        marks = []
        for name in dict.fromkeys(_TAG.findall(text)):
            if name.lower() in _USUAL_TAGS or (name not in _NOT_A_FORMAT and _is_shown_blank(name, text)):
                marks += [f"<{name}>", f"</{name}>"]
        if BOXED in text:
            marks.append(BOXED)
        if re.search(r"""(?:after|with|by|format:?)\s+["'`]?####(?!#)""", text):  # and not a heading of Markdown
            marks.append(_HASHES)
        asked = tuple(marks[:_MAX_MARKS])
        return cls(asked, layout_of(text, asked), opened)


def has_variant(text: str, mark: str) -> bool:
    """Whether the text has the mark, if capitals and spaces are ignored."""
    return mark.lower() in "".join(text.lower().split())


def layout_of(text: str, marks: tuple[str, ...]) -> tuple[str, ...] | None:
    """The line breaks inside the last block of each tag, and the space between blocks. None if a block is missing."""
    blocks = []
    for opening, closing in pairwise(marks):
        if closing != f"</{opening[1:]}":
            continue
        end = text.rfind(closing)
        start = text.rfind(opening, 0, max(end, 0))
        if start < 0:
            return None
        blocks.append((start, end + len(closing), text[start + len(opening) : end]))
    blocks.sort()
    layout = []
    for _, _, inside in blocks:
        layout.append("\n" if inside.startswith("\n") else "")
        layout.append("\n" if inside.endswith("\n") else "")
    for (_, end, _), (start, _, _) in pairwise(blocks):
        layout.append(text[end:start])
    return tuple(layout) or None


def is_example(layout: tuple[str, ...] | None) -> bool:
    """Whether a prompt's tags show a layout: they have line breaks or several blocks, and no words between them."""
    if layout is None or "".join(layout).strip():
        return False
    return len(layout) > 2 or "\n" in layout


def shown(mark: str) -> str:
    """A mark for a finding. One that is not of the usual ones is the user's text."""
    if mark == BOXED:
        return "\\boxed{}"
    is_usual = mark.lower().strip("</>") in _USUAL_TAGS or any(mark in pair for pair in THINK_MARKS)
    return mark if is_usual or mark == _HASHES else quoted(mark)


def prompt_text(prompt: Any) -> str:
    """All of a prompt's text, without the roles of a chat."""
    if not is_chat(prompt):
        return as_text(prompt)
    return "\n".join(content_text(message.get("content")) for message in prompt)


def _is_shown_blank(name: str, text: str) -> bool:
    name = re.escape(name)
    return re.search(f"<{name}>(?:{_BLANK.format(name)})", text) is not None
