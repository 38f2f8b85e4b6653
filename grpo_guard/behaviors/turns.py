"""The policy's own words in a completion, and its reasoning among them."""

import re
from dataclasses import dataclass
from typing import Any

from grpo_guard._core.json_values import as_text, is_chat, separate_reasoning
from grpo_guard.records import Rollout

POLICY_ROLES = ("assistant", "model")

_LETTERS = re.compile(r"\w")

# The usual marks around a model's reasoning, in lower case.
THINK_MARKS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("<reason>", "</reason>"),
    ("<thought>", "</thought>"),
    ("<scratchpad>", "</scratchpad>"),
    ("<seed:think>", "</seed:think>"),
    ("[think]", "[/think]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<start_working_out>", "<end_working_out>"),
)


@dataclass(frozen=True)
class Turn:
    """One message that the policy wrote."""

    content: str
    reasoning: str | None = None  # where it came apart from the content


@dataclass(frozen=True)
class Reasoning:
    """How much of a completion is in its think block and how much outside it, in characters."""

    reasoning: int
    rest: int
    has_block: bool


def messages_of(completion: Any) -> list[dict[str, Any]]:
    """A completion of any form as chat messages."""
    if is_chat(completion):
        return list(completion)
    if is_chat([completion]):
        return [completion]
    return [{"role": "assistant", "content": "" if completion is None else as_text(completion)}]


def policy_turns(completion: object) -> list[Turn]:
    """What the policy wrote, without what tools and users answered. Empty if the text was not kept."""
    if completion is None:
        return []
    turns = []
    for message in messages_of(completion):
        if message["role"] in POLICY_ROLES:
            turns.append(Turn(content_text(message.get("content")), separate_reasoning(message)))
    return turns


def own_text(completion: object) -> str:
    """All that the policy wrote as one text, with its reasoning and its tool calls."""
    texts = []
    for message in messages_of(completion):
        if message["role"] in POLICY_ROLES:
            texts.append(as_text([{**message, "content": content_text(message.get("content"))}]))
    return "\n".join(filter(None, texts))


def content_text(content: object) -> str:
    """The words of a message's content, which may be a list of parts."""
    if content is None:
        return ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(str(part.get("text") or "") for part in content)
    return as_text(content)


def reasoning_of(rollout: Rollout) -> Reasoning | None:
    """The sum over the policy's turns, or None if the text was not kept."""
    readings = [_read_turn(turn, is_cut_off=bool(rollout.truncated)) for turn in policy_turns(rollout.completion)]
    if not readings:
        return None
    return Reasoning(
        reasoning=sum(reading.reasoning for reading in readings),
        rest=sum(reading.rest for reading in readings),
        has_block=any(reading.has_block for reading in readings),
    )


def _read_turn(turn: Turn, *, is_cut_off: bool) -> Reasoning:
    text = turn.content.strip().lower()
    if turn.reasoning is not None and turn.reasoning.strip():
        return Reasoning(_size(turn.reasoning), len(text), has_block=True)
    for opening, closing in THINK_MARKS:
        head, closed, rest = text.partition(closing)
        if text.startswith(opening):
            if not closed:
                head, _, rest = text.partition("<answer>")
            return Reasoning(_size(head.replace(opening, "")), len(rest), has_block=True)
        # Words come before the block, or the chat template has opened it. Babble is seldom so tidy.
        if closed and head.count(opening) <= 1 and opening not in rest and closing not in rest and not is_cut_off:
            preamble, _, reasoning = head.rpartition(opening)
            return Reasoning(_size(reasoning), len(preamble) + len(rest), has_block=True)
    return Reasoning(0, len(text), has_block=turn.reasoning is not None)


def _size(reasoning: str) -> int:
    """Its characters, or 0 if it is only dots and spaces."""
    return len(reasoning.strip()) if _LETTERS.search(reasoning) else 0
