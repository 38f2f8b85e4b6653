"""Lays a prompt or a completion out for the page: chat turns, reasoning, tool calls and their results."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from grpo_guard._core.json_values import as_text, is_chat
from grpo_guard._core.text import cut, printable
from grpo_guard.behaviors.turns import POLICY_ROLES, THINK_MARKS, content_text, messages_of, policy_turns
from grpo_guard.report.page_charts import Json
from grpo_guard.store.rounds import TEXT_LEFT_OUT

_EXCERPT_CHARACTERS = 320
_BEFORE_A_MATCH = 80
_PROMPT_CHARACTERS = 200

_CALL_TAGS = ("tool_call", "function_call", "python", "search")
_RESULT_TAGS = ("tool_response", "tool_result", "observation", "output", "result", "information")
# By opening mark: the kind of part, and its closing mark.
_BLOCKS = {
    **{opening: ("reasoning", closing) for opening, closing in THINK_MARKS},
    **{f"<{tag}>": ("call", f"</{tag}>") for tag in _CALL_TAGS},
    **{f"<{tag}>": ("result", f"</{tag}>") for tag in _RESULT_TAGS},
}
_ANY_CASE = re.IGNORECASE | re.ASCII
_OPENING = re.compile("|".join(map(re.escape, _BLOCKS)), _ANY_CASE)
_END_OF_REASONING = re.compile("|".join(re.escape(closing) for _, closing in THINK_MARKS), _ANY_CASE)
# A policy that loops can write thousands of blocks.
_MAX_BLOCKS = 200

Span = tuple[int, int]
Finder = Callable[[str], Sequence[Span]]  # where a search matches in a text


def text_parts(
    value: object, *, is_prompt: bool, find: Finder | None = None, limit: int | None = None
) -> list[Json] | None:
    """The parts in order, or None for a text that was not kept. Tags stay, as a reward may depend on them.

    Each has a `kind` and a `text`, and the first of a turn its `role`. A text with matches is a list of pieces, of
    which every second is one.

    Args:
        limit: Where the text of each message is cut.
    """
    if value is None or value == TEXT_LEFT_OUT:
        return None
    messages = messages_of(value)
    has_turns = len(messages) > 1 or (is_prompt and is_chat(value))
    parts: list[Json] = []
    for message in messages:
        # A prompt may speak of the tags that it asks for.
        has_blocks = message["role"] in POLICY_ROLES and (has_turns or not is_prompt)
        first = len(parts)
        for kind, whole in _fields(message):
            text = whole if limit is None else cut(whole, limit)
            matches = find(text) if find else ()
            for block_kind, span in _blocks(text) if kind == "text" and has_blocks else [(kind, (0, len(text)))]:
                parts.append({"kind": block_kind, "text": pieces(text, span, matches)})
        if has_turns:
            parts[first]["role"] = printable(cut(str(message["role"]), 40))
    return parts


def excerpt(text: str, matches: Sequence[Span] = ()) -> str | list[str]:
    """The part around the first match, or else the two ends."""
    if not matches and len(text) > _EXCERPT_CHARACTERS:
        half = _EXCERPT_CHARACTERS // 2
        return printable(f"{text[:half]} … {text[-half:]}")
    start = max(min(matches[0][0] - _BEFORE_A_MATCH, len(text) - _EXCERPT_CHARACTERS), 0) if matches else 0
    end = min(start + _EXCERPT_CHARACTERS, len(text))
    shown = pieces(text, (start, end), matches)
    if isinstance(shown, list):
        shown[0] = "…" * (start > 0) + shown[0]
        shown[-1] += "…" * (end < len(text))
    return shown


def ending(prompt: str | None) -> str | None:
    """The question is at the end, behind a system prompt that all share."""
    if prompt is None:
        return None
    prompt = prompt.strip()
    question = prompt.rpartition("\nuser: ")[2]  # as `as_text` writes a chat
    return printable(question if len(question) <= _PROMPT_CHARACTERS else f"…{question[-_PROMPT_CHARACTERS:]}")


def pieces(text: str, span: Span, matches: Sequence[Span]) -> str | list[str]:
    """A stretch of a text, cut at the ends of the matches within it."""
    position, end = span
    found = []
    for match_start, match_end in matches:
        if match_end > position and match_start < end:
            start, stop = max(match_start, position), min(match_end, end)
            found += [printable(text[position:start]), printable(text[start:stop])]
            position = stop
    rest = printable(text[position:end])
    return [*found, rest] if found else rest


def _fields(message: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The kind and the text of what a message holds. There is always one."""
    for turn in policy_turns([message]):
        if turn.reasoning:
            yield "reasoning", turn.reasoning
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "\n".join(str(part.get("text") or f"[{part.get('type', 'attachment')}]") for part in content)
    calls = message.get("tool_calls") or []
    if content or not calls:
        yield "result" if message["role"] == "tool" else "text", content_text(content)
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            yield "call", f"{function['name']}({as_text(function.get('arguments', ''))})"
        else:
            yield "call", as_text(call)


def _blocks(text: str) -> list[tuple[str, Span]]:
    """The kind and the span of each stretch of a policy's text. A block that is never closed runs to the end."""
    blocks: list[tuple[str, Span]] = []
    position = 0
    closed, opened = _END_OF_REASONING.search(text), _OPENING.search(text)
    if closed and not (opened and opened.start() < closed.start()):  # the chat template has opened it
        position = closed.end()
        blocks.append(("reasoning", (0, position)))
    while len(blocks) < _MAX_BLOCKS and (opened := _OPENING.search(text, position)):
        kind, closing = _BLOCKS[opened[0].lower()]
        closed = re.compile(re.escape(closing), _ANY_CASE).search(text, opened.end())
        if position < opened.start():
            blocks.append(("text", (position, opened.start())))
        position = closed.end() if closed else len(text)
        blocks.append((kind, (opened.start(), position)))
    if position < len(text) or not blocks:
        blocks.append(("text", (position, len(text))))
    return blocks
